"""Builds storage commitment requests and records their results, as the SCU (PS3.4 Annex J).

A delivery becomes `committed` when its destination confirms that it has stored the report.
"""

import json
from collections.abc import Sequence

import structlog
from pydicom import Dataset
from pydicom.uid import UID, generate_uid
from pynetdicom import evt

from toponode import IMPLEMENTATION_UID
from toponode.dimse.status_codes import PROCESSING_FAILURE, SUCCESS
from toponode.system.redaction import describe_error
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.queue import storage_commitment
from toponode_db.records import DeliveryState
from toponode_model.dicom import get_numbers, get_sequence_items, get_text

log = structlog.get_logger()

# The Storage Commitment Push Model SOP Class.
STORAGE_COMMITMENT_SOP_CLASS = UID("1.2.840.10008.1.20.1")
# The only SOP Instance of that class.
STORAGE_COMMITMENT_SOP_INSTANCE = UID("1.2.840.10008.1.20.1.1")
REQUEST_ACTION_TYPE_ID = 1

_AUDIT_ACTOR = "courier"
_TEST_TRANSACTION_UID_PREFIX = f"{IMPLEMENTATION_UID}.1."
_TEST_RESULT_AUDIT_ACTION = "test.committed"
# Limits on the size of the audit event, whose values come from the peer.
_MAX_UID_LENGTH = 64
_MAX_AUDITED_UID_COUNT = 9


def create_test_transaction_uid() -> str:
    """Create a Transaction UID whose prefix marks a request for the test study.

    The test study has no deliveries, so its result is stored in the audit trail instead.
    """
    return generate_uid(_TEST_TRANSACTION_UID_PREFIX)


def find_test_result(database: Database, transaction_uid: str) -> set[str] | None:
    """Return the test study's committed SOP Instance UIDs, or None if no result has arrived."""
    for event in audit.iter_events(
        database, audit.AuditFilter(actions=[_TEST_RESULT_AUDIT_ACTION])
    ):
        detail = json.loads(event.detail)
        if detail["request"] == transaction_uid:
            return set(detail["kept"])
    return None


def build_request(transaction_uid: str, references: Sequence[tuple[str, str]]) -> Dataset:
    """Build an N-ACTION's Action Information from pairs of SOP Class and SOP Instance UID."""
    request = Dataset()
    request.TransactionUID = transaction_uid
    request.ReferencedSOPSequence = []
    for sop_class_uid, sop_instance_uid in references:
        item = Dataset()
        item.ReferencedSOPClassUID = sop_class_uid
        item.ReferencedSOPInstanceUID = sop_instance_uid
        request.ReferencedSOPSequence.append(item)
    return request


def handle_commitment_result(event: evt.Event, database: Database) -> tuple[int, None]:
    """Record the commitment result in an N-EVENT-REPORT, and return the response for pynetdicom.

    The result arrives on the request's association, or on one that the destination opens.
    """
    try:
        job_ids_by_state = _record_result(database, event.event_information)
    except Exception as error:  # The deliveries stay `sent`, so the request will be repeated.
        log.error("commitment not recorded", reason=describe_error(error))
        return PROCESSING_FAILURE, None
    for state, job_ids in job_ids_by_state.items():
        if state is DeliveryState.COMMITTED:
            log.info("reports committed", jobs=sorted(set(job_ids)))
        else:
            reason = (
                "The destination's storage commitment result lists the reports as failed. "
                "Run `toponode queue show JOB_ID` for the failure reason."
            )
            log.warning(f"reports {state}", jobs=sorted(set(job_ids)), reason=reason)
    return SUCCESS, None


def _record_result(database: Database, result: Dataset) -> dict[DeliveryState, list[int]]:
    """Store a commitment result, and return the affected job IDs by new delivery state."""
    committed_uids = {
        get_text(item, "ReferencedSOPInstanceUID")
        for item in get_sequence_items(result, "ReferencedSOPSequence")
    }
    failure_codes_by_uid = {}
    for item in get_sequence_items(result, "FailedSOPSequence"):
        failure_code = max(get_numbers(item, "FailureReason"), default=PROCESSING_FAILURE)
        failure_codes_by_uid[get_text(item, "ReferencedSOPInstanceUID")] = int(failure_code)
    transaction_uid = get_text(result, "TransactionUID")
    if transaction_uid.startswith(_TEST_TRANSACTION_UID_PREFIX):
        audit.record_standalone_event(
            database,
            _AUDIT_ACTOR,
            _TEST_RESULT_AUDIT_ACTION,
            request=transaction_uid[:_MAX_UID_LENGTH],
            kept=sorted(committed_uids - failure_codes_by_uid.keys())[:_MAX_AUDITED_UID_COUNT],
        )
    return storage_commitment.record_commitment_result(
        database, transaction_uid, committed_uids, failure_codes_by_uid
    )
