"""Tests a change of bundle, a shadow bundle, and the replacement and withdrawal of reports."""

import shutil
from datetime import timedelta

import pytest

from tests.support.bundles import copy_demo_bundle
from tests.support.images import (
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
    save_dicom_file,
)
from tests.support.polling import wait_until
from tests.support.validators import collect_validation_errors
from toponode.admin.job_actions import JobActions
from toponode.reports.report_reader import extract_sr_text
from toponode.settings.loader import load_settings
from toponode_db.queue import retention
from toponode_db.reasons import ReasonCode
from toponode_model.manifest import Calibration


@pytest.fixture
def newer_bundle(tmp_path):
    """Return the bundle "newer", whose probabilities differ from the demo bundle's."""
    return copy_demo_bundle(tmp_path / "newer", calibration=Calibration(temperature=3))


def wait_for_primary_bundle(node, bundle_name):
    wait_until(lambda: node.get_audit_details("model.primary")[-1]["bundle"] == bundle_name)


@pytest.mark.process
@pytest.mark.slow
def test_reload_switches_only_to_working_bundle_while_images_arrive(node, newer_bundle, tmp_path):
    node.start().send(*(create_topogram() for _ in range(10)))
    node.configure(model={"bundle": newer_bundle}).reload()
    assert node.send(*(create_topogram() for _ in range(10))) == [0] * 10
    wait_for_primary_bundle(node, "newer")

    corrupt_bundle = shutil.copytree(newer_bundle, tmp_path / "corrupt")
    for graph_path in corrupt_bundle.glob("*.onnx"):
        graph_path.write_text("not an ONNX graph")
    node.configure(model={"bundle": corrupt_bundle}).reload()
    wait_until(lambda: "The earlier model stays" in node.log)
    node.send(create_topogram())

    jobs = node.wait_until_idle(21)
    assert {job.attempts for job in jobs} == {1}
    assert jobs[0].result.bundle == "demo"
    assert jobs[-1].result.bundle == "newer"


@pytest.mark.slow
def test_reclassified_report_replaces_predecessor_after_approval(
    node, pacs, newer_bundle, tmp_path
):
    node.configure(pacs.build_destination_settings()).start().send(
        create_topogram(), create_topogram()
    )
    node.wait_until_idle(2)
    node.stop()
    node.configure(pacs.build_destination_settings(), model={"bundle": newer_bundle}).start()

    node.run_command("queue", "retry", 1)

    job, _ = node.wait_until_idle(2)
    assert job.result.bundle == "newer"
    assert len(pacs.stored) == 4
    assert [delivery.state for delivery in job.deliveries] == ["withheld", "withheld"]
    for delivery in job.deliveries:
        assert delivery.reason_code == ReasonCode.RECLASSIFIED
        assert "--deliver" in delivery.reason

    node.run_command("queue", "retry", 1, 2, "--deliver")

    node.wait_until_idle(2)
    assert len(pacs.stored) == 8
    old_report = pacs.stored[0]
    new_report = pacs.stored[4]
    predecessor_series = new_report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    (predecessor,) = predecessor_series.ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == old_report.SOPInstanceUID
    assert new_report.SOPInstanceUID != old_report.SOPInstanceUID
    assert "replaces any earlier one" in extract_sr_text(new_report)
    assert collect_validation_errors(save_dicom_file(new_report, tmp_path / "new.dcm")) == []


def test_shadow_result_is_stored_but_not_sent(node, pacs, newer_bundle):
    node.configure(pacs.build_destination_settings(), model={"shadow": newer_bundle}).start()

    node.send(create_topogram("small"))

    (job,) = node.wait_until_idle(1)
    assert job.result.bundle == "demo"
    assert job.shadow.bundle == "newer"
    assert job.shadow.probabilities != job.result.probabilities
    assert len(pacs.offered) == 2
    assert not any(b"newer" in report_bytes for report_bytes in pacs.offered)


def test_queue_retract_withdraws_only_delivered_reports_after_purge(node, pacs):
    reported_image = create_topogram()
    node.configure(pacs.build_destination_settings()).start().send(reported_image)
    node.wait_until_idle(1)
    retention.purge_old_files(node.database, timedelta())
    pacs.stop()  # The second job's reports stay undelivered.
    node.send(create_topogram())
    wait_until(lambda: node.list_jobs()[1].state == "done")

    withdrawn_reports = node.run_json_command("queue", "retract", 1, 2)
    pacs.start()
    node.wait_until_idle(2)

    assert {report["job_id"] for report in withdrawn_reports} == {1}
    new_reports = pacs.stored[2:]
    assert [report.Modality for report in new_reports] == ["KO", "SR", "OT"]
    assert {report.PatientID for report in new_reports} == {reported_image.PatientID}


def test_queue_retract_is_final_even_if_another_job_id_is_unknown(node):
    supine, prone = create_phantom_study().scan_topograms()
    misfiled_image = copy_with_attributes(supine, PatientID="WRONG")
    node.start().send(supine, misfiled_image)
    node.wait_until_idle(2)

    retract_result = node.run_command("queue", "retract", 9, 2, expect_success=False)
    node.send(misfiled_image, prone)

    assert "Job 9 is not in the queue" in retract_result.stderr
    assert [job.state for job in node.wait_until_idle(3)] == ["done", "skipped", "done"]
    node.run_command("queue", "release", 2, expect_success=False)
    node.run_command("queue", "retry", 2, expect_success=False)


def test_retry_compares_result_with_loaded_bundle(node, pacs, newer_bundle):
    node.configure(pacs.build_destination_settings(research_archive=False)).start()
    actions_with_old_settings = JobActions(node.database, load_settings(node.config), "console")
    node.configure(model={"bundle": newer_bundle}).reload()
    wait_for_primary_bundle(node, "newer")
    node.send(create_topogram())
    node.wait_until_idle(1)

    retry_result = actions_with_old_settings.run_action("retry", 1)

    assert retry_result.job.state == "done"
    assert len(node.get_audit_details("result")) == 1
