"""Tests that each destination gets each report once, or that the delivery records the reason."""

import signal
import threading
from unittest.mock import patch

import pytest
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage
from pynetdicom import evt

from tests.support.images import create_topogram
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.stepped_node import create_topogram_pair
from toponode.delivery.response_status import check_dimse_status
from toponode.dimse.errors import RefusedError, TransientError
from toponode.dimse.status_codes import OUT_OF_RESOURCES, SUCCESS
from toponode.reports.build import build_reports

DATA_SET_MISMATCH = 0xA900


def get_delivery_states(node):
    return [delivery.state for job in node.list_jobs() for delivery in job.deliveries]


@pytest.mark.process
def test_retry_after_sigkill_sends_identical_bytes(node, pacs):
    pacs.respond_to_store = lambda event: OUT_OF_RESOURCES
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    wait_until(lambda: len(pacs.offered) >= 2 and "0xA700" in node.log)
    node.stop(signal.SIGKILL)

    pacs.respond_to_store = lambda event: SUCCESS
    node.start().wait_until_idle(1)
    assert len(pacs.stored) == 2
    assert len(set(pacs.offered)) == 2


def test_reports_are_sent_when_outage_ends(node, pacs):
    pacs.stop()
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    wait_until(lambda: "does not respond" in str(node.list_jobs()[0].deliveries[-1:]))

    pacs.start()
    node.wait_until_idle(1)
    assert get_delivery_states(node) == ["sent", "sent"]


def test_hung_destination_delays_no_other_destination(node, pacs, exit_stack):
    hung_pacs = exit_stack.enter_context(Pacs("stuck"))
    release_event = threading.Event()

    def respond_when_released(event):
        release_event.wait(120)
        return SUCCESS

    hung_pacs.respond_to_store = respond_when_released
    node.configure(
        hung_pacs.build_destination_settings(), pacs.build_destination_settings()
    ).start()
    node.send(create_topogram(), create_topogram())
    wait_until(lambda: len(pacs.stored) == 4)
    assert not hung_pacs.stored
    release_event.set()


@pytest.mark.parametrize(("is_pacs_up", "expected_association_count"), [(True, 1), (False, 0)])
def test_worker_preconnects_once_after_a_sent_report(
    site, pacs, is_pacs_up, expected_association_count
):
    association_requests = []

    def count_associations_during_build():
        """Report a study, and run the delivery worker twice while its reports are being built."""
        initial_count = len(association_requests)
        counts = []

        def deliver_then_build(report_input):
            site.deliver()
            site.deliver()
            counts.append(len(association_requests) - initial_count)
            return build_reports(report_input)

        with patch("toponode.worker.study_reporter.build_reports", deliver_then_build):
            site.send(*create_topogram_pair()).run_worker()
        return counts

    pacs.stop()
    pacs.handlers = [(evt.EVT_REQUESTED, association_requests.append)]
    site.configure(pacs.start().build_destination_settings())
    assert count_associations_during_build() == [0]
    site.deliver()

    if not is_pacs_up:
        pacs.stop()
    assert count_associations_during_build() == [expected_association_count]
    is_outage_logged = any(entry["event"] == "destination down" for entry in site.log_events)
    assert is_outage_logged == (not is_pacs_up)

    if not is_pacs_up:
        pacs.start()
    site.deliver()
    assert get_delivery_states(site) == ["sent"] * 8
    assert len(pacs.offered) == 4


def test_report_is_resent_after_aborted_association(node, pacs):
    def abort_first_request(event):
        if len(pacs.offered) == 1:
            event.assoc.abort()
            return None
        return SUCCESS

    pacs.respond_to_store = abort_first_request
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    node.wait_until_idle(1)
    assert len(pacs.offered) == 3
    assert len(pacs.stored) == 2


def test_refused_report_fails_with_peer_comment_until_retried(node, pacs):
    refusal = Dataset()
    refusal.Status = DATA_SET_MISMATCH
    refusal.ErrorComment = "Mismatch: Secret^Name"
    pacs.respond_to_store = lambda event: refusal
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    (job,) = node.wait_until_idle(1)
    assert get_delivery_states(node) == ["failed", "failed"]
    for delivery in job.deliveries:
        assert "Mismatch" in delivery.reason
    log_and_audit_text = node.log + str(node.run_json_command("queue", "show", 1)["events"])
    assert "0xA900" in log_and_audit_text
    assert "Secret" not in log_and_audit_text

    pacs.respond_to_store = lambda event: SUCCESS
    node.run_command("queue", "retry", "--failed")
    node.wait_until_idle(1)
    assert len(pacs.offered) == 4
    assert len(set(pacs.offered)) == 2


def test_pacs_without_sr_support_gets_only_the_capture(node, exit_stack):
    pacs = exit_stack.enter_context(Pacs(classes=[SecondaryCaptureImageStorage]))
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    sr_delivery, capture_delivery = node.wait_until_idle(1)[0].deliveries
    assert sr_delivery.state == "failed"
    assert 'reports = ["sc"]' in sr_delivery.reason
    assert capture_delivery.state == "sent"

    node.configure(pacs.build_destination_settings(reports=["sc"]))
    node.run_command("queue", "retry", "--failed")
    assert get_delivery_states(node) == ["withheld", "sent"]


def test_withheld_report_needs_new_settings_and_explicit_retry(node, pacs):
    node.configure(pacs.build_destination_settings(research_archive=False)).start()
    assert "research_archive = true" in node.log
    node.send(create_topogram())
    node.wait_until_idle(1)
    assert "still withheld" in node.run_command("queue", "retry", 1, expect_success=False).stderr
    node.stop()

    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    node.wait_until_idle(2)
    assert get_delivery_states(node) == ["withheld", "withheld", "sent", "sent"]

    node.run_command("queue", "retry", 2, "--withheld", "--yes")
    node.wait_until_idle(2)
    assert len(pacs.offered) == 4


def test_pending_report_is_withheld_when_destination_becomes_clinical(node, pacs):
    pacs.stop()
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())
    wait_until(lambda: get_delivery_states(node))
    node.stop()

    pacs.start()
    node.configure(pacs.build_destination_settings(research_archive=False)).start().wait_until_idle(
        1
    )
    assert get_delivery_states(node) == ["withheld", "withheld"]
    assert not pacs.offered


@pytest.mark.parametrize("status", [0x0000, 0xB000, 0xB006, 0xB007, 0x0111])
def test_check_dimse_status_accepts_stored_report(status):
    assert check_dimse_status(status, "pacs") is None


@pytest.mark.parametrize("status", [0xA700, 0xA7FF, 0x0110])
def test_check_dimse_status_defers_transient_failure(status):
    with pytest.raises(TransientError):
        check_dimse_status(status, "pacs")


@pytest.mark.parametrize("status", [0xA900, 0xC000, 0x0122, 0x0124, 0xFF00])
def test_check_dimse_status_refuses_permanent_failure(status):
    with pytest.raises(RefusedError):
        check_dimse_status(status, "pacs")
