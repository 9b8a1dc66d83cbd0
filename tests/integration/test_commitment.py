"""Tests storage commitment with a scripted PACS that responds on the request's association."""

import threading
from datetime import timedelta
from io import BytesIO

from pydicom import Dataset
from pydicom.uid import ComprehensiveSRStorage
from pynetdicom import build_context, build_role, evt
from pynetdicom.dimse_primitives import N_EVENT_REPORT
from pynetdicom.dsutils import encode
from sqlalchemy import select

from tests.support.images import create_topogram
from tests.support.polling import wait_until
from toponode.delivery import timing
from toponode.delivery.commitment import (
    STORAGE_COMMITMENT_SOP_CLASS,
    STORAGE_COMMITMENT_SOP_INSTANCE,
)
from toponode.dimse.status_codes import SUCCESS
from toponode_db import schema
from toponode_db.queue import storage_commitment

NO_SUCH_OBJECT_INSTANCE = 0x0112
ALL_COMMITTED_EVENT_TYPE_ID = 1
FAILURES_EXIST_EVENT_TYPE_ID = 2


def enable_commitment(pacs, handle_request):
    """Restart `pacs` with storage commitment, and with `handle_request` as its N-ACTION handler."""
    pacs.stop()
    pacs.entity.add_supported_context(STORAGE_COMMITMENT_SOP_CLASS)
    pacs.handlers = [(evt.EVT_N_ACTION, handle_request)]
    pacs.start()


def commit_only_structured_reports(event):
    """Accept a request, and then send a result that commits the SRs and fails all other objects."""
    request = event.action_information
    result = Dataset()
    result.TransactionUID = request.TransactionUID
    result.ReferencedSOPSequence = []
    result.FailedSOPSequence = []
    for item in request.ReferencedSOPSequence:
        if item.ReferencedSOPClassUID == ComprehensiveSRStorage:
            result.ReferencedSOPSequence.append(item)
        else:
            item.FailureReason = NO_SUCH_OBJECT_INSTANCE
            result.FailedSOPSequence.append(item)
    # The delay lets pynetdicom send the N-ACTION response first.
    arguments = build_event_report(result), event.context.context_id
    threading.Timer(0.1, event.assoc.dimse.send_msg, arguments).start()
    return SUCCESS, None


def build_event_report(result):
    message = N_EVENT_REPORT()
    message.MessageID = 1
    message.EventTypeID = (
        FAILURES_EXIST_EVENT_TYPE_ID if result.FailedSOPSequence else ALL_COMMITTED_EVENT_TYPE_ID
    )
    message.AffectedSOPClassUID = STORAGE_COMMITMENT_SOP_CLASS
    message.AffectedSOPInstanceUID = STORAGE_COMMITMENT_SOP_INSTANCE
    message.EventInformation = BytesIO(encode(result, is_implicit_vr=True, is_little_endian=True))
    return message


def get_delivery_states(node):
    return [delivery.state for job in node.list_jobs() for delivery in job.deliveries]


def wait_for_unsupported_commitment_reason(node):
    wait_until(lambda: "commitment = false" in str(node.list_jobs()[0].deliveries))


def test_uncommitted_report_fails_after_three_sends(node, pacs):
    enable_commitment(pacs, commit_only_structured_reports)
    node.configure(pacs.build_destination_settings(commitment=True)).start().send(create_topogram())
    wait_until(lambda: get_delivery_states(node) == ["committed", "failed"])
    assert "0x0112" in node.list_jobs()[0].deliveries[1].reason
    assert [dataset.Modality for dataset in pacs.stored] == ["SR", "OT", "OT", "OT"]


def test_unsupported_commitment_degrades_health_until_disabled(node, pacs):
    node.configure(pacs.build_destination_settings(commitment=True)).start().send(create_topogram())
    wait_for_unsupported_commitment_reason(node)
    assert get_delivery_states(node) == ["sent", "sent"]
    assert node.wait_for_conditions("reports_stuck")

    node.configure(pacs.build_destination_settings()).reload()
    node.wait_for_conditions()


def test_missing_commitment_result_degrades_health_then_times_out(node, pacs, monkeypatch):
    monkeypatch.setattr(timing, "INITIAL_COMMITMENT_DELAY_SECONDS", 0.1)
    enable_commitment(pacs, lambda event: (SUCCESS, None))
    node.configure(pacs.build_destination_settings(commitment=True)).start().send(create_topogram())
    assert "does not answer" in node.wait_for_conditions("reports_stuck")

    monkeypatch.setattr(timing, "DELIVERY_TIMEOUT", timedelta())
    node.wait_for_conditions("reports_failed")


def test_listener_accepts_only_commitment_from_a_destination(node, pacs):
    node.configure(pacs.build_destination_settings(commitment=True)).start()
    contexts = [
        build_context(STORAGE_COMMITMENT_SOP_CLASS),
        build_context(create_topogram().SOPClassUID),
    ]
    association = node.associate(
        contexts, "PACS", ext_neg=[build_role(STORAGE_COMMITMENT_SOP_CLASS, scp_role=True)]
    )
    assert [context.abstract_syntax for context in association.accepted_contexts] == [
        STORAGE_COMMITMENT_SOP_CLASS
    ]
    association.release()

    other_host_association = node.associate(contexts, "PACS", bind_address=("127.0.0.2", 0))
    assert other_host_association.is_rejected


def test_superseded_report_is_not_resent_after_failed_commitment(node, pacs):
    node.configure(pacs.build_destination_settings(commitment=True)).start().send(create_topogram())
    wait_for_unsupported_commitment_reason(node)
    with node.database.read() as connection:
        transaction_uids = connection.scalars(select(schema.deliveries.c.transaction_uid)).all()
    node.run_command("queue", "retry", 1, "--reclassify", "--deliver")
    wait_until(lambda: len(pacs.stored) == 4)

    failure_codes = {dataset.SOPInstanceUID: NO_SUCH_OBJECT_INSTANCE for dataset in pacs.stored}
    for transaction_uid in transaction_uids:
        storage_commitment.record_commitment_result(
            node.database, transaction_uid, [], failure_codes
        )
    node.wait_until_idle(1)
    assert len(pacs.offered) == 4
    assert node.get_audit_details("delivery.withheld")
