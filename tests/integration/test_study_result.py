"""Tests the single result of a study: its content, when it is built, and where it is sent."""

import signal
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from tests.support.bundles import copy_demo_bundle
from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    NO_POLYP_HEADLINE,
    PRONE_ONLY_HEADLINE,
    SUPINE_ONLY_HEADLINE,
    create_topogram_in_study,
    create_topogram_pair,
    get_headline,
    get_headlines,
)
from toponode.reports.report_reader import extract_sr_text
from toponode_db.errors import StudyChangedError
from toponode_db.queue import jobs, leases, retention, retrievals, study_review
from toponode_db.queue.jobs import MAX_ATTEMPTS
from toponode_db.queue.studies import end_position_wait
from toponode_db.reasons import ReasonCode
from toponode_model.enums import View
from toponode_model.manifest import Calibration

SMALL_POLYP_HEADLINE = "Polyp found, small (6 to 9 mm)"


@pytest.fixture
def site(site, pacs):
    """Return the stepped node, with `pacs` as its research destination."""
    return site.configure(pacs.build_destination_settings())


def copy_with_blank_pixels(image):
    return copy_with_attributes(image, np.zeros_like(image.pixel_array))


def copy_with_truncated_pixels(image):
    return copy_with_attributes(image, PixelData=bytes(8))


# Combining the results of a study's images


@pytest.mark.both_databases
def test_negative_supine_and_positive_prone_give_one_positive_result(site, pacs):
    supine, prone = create_topogram_pair("none", "large")
    site.send(supine).run_worker_and_deliver()
    assert not pacs.offered

    site.send(prone).run_worker_and_deliver()

    structured_report, capture = pacs.stored
    assert get_headline(structured_report) == LARGE_POLYP_HEADLINE
    assert get_headline(capture) == LARGE_POLYP_HEADLINE
    assert "Found in 1 of 2" in extract_sr_text(structured_report)
    supine_job, prone_job = site.run_json_command("queue", "list")
    assert supine_job["verdict"] == "no_polyp_found"
    assert prone_job["verdict"] == "polyp_found"
    assert supine_job["study_verdict"] == "polyp_found"
    assert prone_job["study_verdict"] == "polyp_found"
    assert supine_job["deliveries"] == prone_job["deliveries"]
    assert len(supine_job["deliveries"]) == 2
    assert supine_job["reports_due_at"] is None


@pytest.mark.parametrize(
    "copy_with_defect",
    [copy_with_blank_pixels, copy_with_truncated_pixels],
    ids=["not assessed", "failed"],
)
def test_frontal_topogram_without_verdict_makes_negative_result_incomplete(
    site, pacs, copy_with_defect
):
    supine, prone = create_topogram_pair()

    site.send(
        supine, copy_with_defect(prone)
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE]
    assert "1 topogram gave no verdict" in extract_sr_text(pacs.stored[0])


def test_result_stays_complete_despite_laterals_or_corrected_failure(site, pacs):
    phantom_study = create_phantom_study()
    supine, prone = phantom_study.scan_topograms()
    lateral = phantom_study.scan_topogram(view=View.LATERAL)
    truncated_lateral = copy_with_truncated_pixels(phantom_study.scan_topogram(view=View.LATERAL))

    site.send(
        supine, lateral, truncated_lateral, copy_with_truncated_pixels(prone), prone
    ).run_worker_and_deliver()

    assert [job.state for job in site.list_jobs()] == [
        "done",
        "skipped",
        "failed",
        "failed",
        "done",
    ]
    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]


def test_expired_held_image_makes_result_incomplete(site, pacs):
    supine, prone = create_topogram_pair()
    site.send(
        supine, prone, create_topogram_in_study(supine, "large", StudyDescription="CT chest")
    ).run_worker_and_deliver()
    retention.schedule_expiry(site.database, timedelta(), timedelta())
    assert retention.expire_held_jobs(site.database)

    site.run_worker_and_deliver()

    assert get_headlines(pacs) == ["Incomplete: 2 of 3 topograms, no polyp found"]


def test_queue_show_warns_about_scores_of_unassessed_image(site):
    image = create_topogram("large")
    scrambled_pixels = image.pixel_array[::-1, ::-1] % 97

    site.send(copy_with_attributes(image, scrambled_pixels)).run_worker_and_deliver()

    assert "raw scores, not to be trusted: none" in site.run_command("queue", "show", 1).stdout


# Waiting for the second patient position


def test_waiting_study_shows_its_due_time(site):
    site.send(create_topogram()).run_worker_and_deliver()

    (job,) = site.run_json_command("queue", "list")
    due_at = datetime.fromisoformat(job["reports_due_at"])
    assert timedelta(seconds=800) < due_at - datetime.now(UTC) <= timedelta(seconds=900)
    assert job["study_verdict"] is None
    expected_text = f"waits for a second position until {due_at.astimezone():%Y-%m-%d %H:%M:%S}"
    assert expected_text in str(site.log_events)
    assert expected_text in site.run_command("queue", "list").stdout
    assert expected_text in site.run_command("queue", "show", 1).stdout


def test_study_wait_survives_restart(site, pacs):
    (job_before_restart,) = site.send(create_topogram()).run_worker_and_deliver().list_jobs()

    (job_after_restart,) = site.restart().run_worker_and_deliver().list_jobs()

    assert job_after_restart.reports_due_at is not None
    assert job_after_restart.reports_due_at == job_before_restart.reports_due_at
    assert not pacs.offered
    site.expire_study_waits().run_worker_and_deliver()
    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE]


def test_shorter_wait_setting_applies_to_waiting_study(site, pacs):
    site.send(create_topogram()).run_worker_and_deliver()

    site.configure(pacs.build_destination_settings(), wait_seconds=0).run_worker_and_deliver()

    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE]


@pytest.mark.process
def test_node_killed_during_wait_reports_once(node, pacs):
    node.configure(pacs.build_destination_settings(), wait_seconds=3600).start().send(
        create_topogram("large")
    )
    wait_until(lambda: "study waits" in node.log)
    node.stop(signal.SIGKILL)

    node.configure(pacs.build_destination_settings(), wait_seconds=3).start()
    node.wait_until_idle(1)

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]
    assert len(pacs.offered) == 2


@pytest.mark.parametrize(("first_position", "second_position"), [("HFS", "FFP"), ("HFP", "FFDL")])
def test_second_position_ends_wait(site, pacs, first_position, second_position):
    first_image = create_topogram(PatientPosition=first_position)

    site.send(
        first_image, create_topogram_in_study(first_image, PatientPosition=second_position)
    ).run_worker_and_deliver()

    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]
    site.expire_study_waits().run_worker_and_deliver()
    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]


@pytest.mark.parametrize(
    ("second_position", "expected_headline"),
    [
        ("FFS", SUPINE_ONLY_HEADLINE),
        (None, "Incomplete: supine and an unstated position, no polyp found"),
    ],
)
def test_repeated_or_missing_position_does_not_end_wait(
    site, pacs, second_position, expected_headline
):
    supine = create_topogram(PatientPosition="HFS")

    site.send(
        supine, create_topogram_in_study(supine, PatientPosition=second_position)
    ).run_worker_and_deliver()

    assert get_headlines(pacs) == []
    site.expire_study_waits().run_worker_and_deliver()
    assert get_headlines(pacs) == [expected_headline]


def test_study_with_queued_job_is_not_reported(site, pacs):
    supine, prone = create_topogram_pair()
    site.send(supine, prone)
    site.worker.job_processor.process_jobs(jobs.claim_jobs(site.database, 2))

    site.send(create_topogram_in_study(supine, "large"))

    assert not study_review.find_due_studies(site.database, "", 9)
    site.run_worker_and_deliver()
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]


def test_queue_release_releases_whole_study_without_wait(site, pacs):
    site.send(
        *create_topogram_pair(StudyDescription="CT chest"),
        create_topogram(StudyDescription="CT chest"),
    ).run_worker_and_deliver()

    release_output = site.run_command("queue", "release", 1, 2, 3).stdout
    site.run_worker_and_deliver()

    assert release_output == "Released jobs 1, 2.\nReleased job 3.\n"
    assert get_headlines(pacs) == [NO_POLYP_HEADLINE, SUPINE_ONLY_HEADLINE]


def test_queue_retry_ends_wait(site, pacs):
    site.send(create_topogram()).run_worker_and_deliver()

    retry_output = site.run_command("queue", "retry", 1).stdout
    site.run_worker_and_deliver()

    assert "will be built now" in retry_output
    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE]


def test_unsent_negative_result_is_not_sent_while_study_waits_with_polyp(site, pacs):
    negative_image = create_topogram()
    site.send(negative_image).run_worker().expire_study_waits().run_worker()

    site.send(create_topogram_in_study(negative_image, "large")).run_worker_and_deliver()

    assert get_headlines(pacs) == []
    site.expire_study_waits().run_worker_and_deliver()
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]


# Images that arrive after the study has been reported


def test_late_image_gives_new_revision_only_if_result_changes(site, pacs):
    supine, prone = create_topogram_pair()
    site.send(supine).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    site.send(prone).run_worker_and_deliver()
    for label in ("none", "small", "large", "small"):
        site.send(create_topogram_in_study(supine, label)).run_worker_and_deliver()

    assert get_headlines(pacs) == [
        SUPINE_ONLY_HEADLINE,
        NO_POLYP_HEADLINE,
        SMALL_POLYP_HEADLINE,
        LARGE_POLYP_HEADLINE,
    ]
    structured_reports = pacs.stored[::2]
    captures = pacs.stored[1::2]
    assert [report.InstanceNumber for report in structured_reports] == [999, 998, 997, 996]
    assert [capture.InstanceNumber for capture in captures] == [999, 998, 997, 996]
    assert len({report.SeriesInstanceUID for report in pacs.stored}) == 2
    *earlier_reports, latest_report = structured_reports
    (predecessor_series,) = latest_report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    predecessor_uids = [
        reference.ReferencedSOPInstanceUID for reference in predecessor_series.ReferencedSOPSequence
    ]
    assert predecessor_uids == [report.SOPInstanceUID for report in earlier_reports]
    delivered_uids = {job.deliveries[0].sop_instance_uid for job in site.list_jobs()}
    assert delivered_uids == {latest_report.SOPInstanceUID}


def test_reports_replaced_before_delivery_are_not_sent(site, pacs):
    supine, prone = create_topogram_pair()
    site.send(supine, prone).run_worker()

    site.send(create_topogram_in_study(supine, "large")).run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]
    assert len(pacs.offered) == 2


def test_new_revision_counts_polyp_in_purged_image(site, pacs):
    supine, prone = create_topogram_pair("small")
    site.send(supine, prone).run_worker_and_deliver()
    retention.purge_old_files(site.database, timedelta())

    site.send(create_topogram_in_study(supine)).run_worker_and_deliver()
    site.send(create_topogram_in_study(supine, "large")).run_worker_and_deliver()

    assert get_headlines(pacs) == [SMALL_POLYP_HEADLINE, LARGE_POLYP_HEADLINE]
    assert "Found in 2 of 4" in extract_sr_text(pacs.stored[2])


@pytest.mark.parametrize(
    "changed_attributes", [{}, {"ImageComments": "forwarded"}], ids=["same bytes", "same pixels"]
)
def test_duplicate_from_second_sender_reaches_its_destination(
    site, pacs, exit_stack, changed_attributes
):
    forwarder_pacs = exit_stack.enter_context(Pacs("other"))
    site.configure(
        pacs.build_destination_settings(senders=["STORESCU"]),
        forwarder_pacs.build_destination_settings(senders=["FORWARDER"]),
    )
    supine, prone = create_topogram_pair("large")
    site.send(supine, prone).run_worker_and_deliver()
    assert not forwarder_pacs.offered

    site.send(
        copy_with_attributes(supine, **changed_attributes), calling="FORWARDER"
    ).run_worker_and_deliver()

    assert forwarder_pacs.offered == pacs.offered
    assert get_headlines(forwarder_pacs) == [LARGE_POLYP_HEADLINE]
    assert site.run_json_command("queue", "dropped") == []


def test_backfill_sends_nothing_for_study_received_live(site, pacs):
    images = create_topogram_pair("large")
    site.send(*images).run_worker_and_deliver()
    site.configure(pacs.build_destination_settings(name="added since"))

    for image in images:
        retrieval = retrievals.Retrieval(
            source="pacs",
            study_instance_uid=image.StudyInstanceUID,
            series_instance_uid=image.SeriesInstanceUID,
            instances=1,
            live=False,
            deliver=False,
        )
        retrievals.begin_retrieval(site.database, "test", retrieval)
        site.send(image, calling="FORWARDER")
    end_position_wait(site.database, images[0].StudyInstanceUID)
    site.run_worker_and_deliver()

    assert site.list_jobs()[0].deliveries[-1].reason_code == ReasonCode.PAST_STUDY
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]


# A change of bundle within a study


def test_validated_report_does_not_quote_unvalidated_verdict(site, pacs, tmp_path):
    clinical_destination = pacs.build_destination_settings(research_archive=False)
    site.configure(clinical_destination).send(
        *create_topogram_pair("large", "large")
    ).run_worker_and_deliver()
    always_negative_bundle = copy_demo_bundle(
        tmp_path / "good", validated=True, threshold=0.999, calibration=Calibration(temperature=20)
    )
    site.configure(clinical_destination, model={"bundle": always_negative_bundle})

    site.run_command("queue", "retry", 1, "--deliver")
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]
    assert not any(b"Polyp found" in report_bytes for report_bytes in pacs.offered)
    assert {job.result.bundle for job in site.list_jobs()} == {"good"}


@pytest.mark.parametrize(
    ("is_purged", "expected_headline", "expected_bundle_name"),
    [(False, LARGE_POLYP_HEADLINE, "good"), (True, PRONE_ONLY_HEADLINE, "demo")],
    ids=["stored", "purged"],
)
def test_image_from_previous_bundle_is_reclassified_unless_purged(
    site, pacs, tmp_path, is_purged, expected_headline, expected_bundle_name
):
    clinical_destination = pacs.build_destination_settings(research_archive=False)
    supine, prone = create_topogram_pair("large")
    site.configure(clinical_destination).send(
        supine
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    if is_purged:
        retention.purge_old_files(site.database, timedelta())
    validated_bundle = copy_demo_bundle(tmp_path / "good", validated=True, threshold=0.6)
    site.configure(clinical_destination, model={"bundle": validated_bundle})

    site.send(prone).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert get_headlines(pacs) == [expected_headline]
    assert site.list_jobs()[0].result.bundle == expected_bundle_name


def test_revision_that_omits_polyp_of_purged_image_requires_approval(site, pacs, tmp_path):
    supine, prone = create_topogram_pair("large")
    site.send(supine, prone).run_worker_and_deliver()
    assert retention.purge_old_files(site.database, timedelta())
    other_bundle = copy_demo_bundle(tmp_path / "other", threshold=0.6)
    site.configure(pacs.build_destination_settings(), model={"bundle": other_bundle})

    site.send(
        create_topogram_in_study(supine)
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE]
    assert site.list_jobs()[2].deliveries[0].reason_code == ReasonCode.RECLASSIFIED
    site.run_command("queue", "retry", 3, "--deliver")
    site.run_worker_and_deliver()
    assert get_headlines(pacs)[1].startswith("Incomplete")


# Worker crashes and concurrent workers


def test_study_that_crashes_worker_fails_without_blocking_others(site, pacs, monkeypatch):
    site.send(*create_topogram_pair())
    with monkeypatch.context() as crash_patch:
        crash_patch.setattr("toponode.worker.study_reporter.build_reports", lambda _: sys.exit())
        for _ in range(MAX_ATTEMPTS):
            with pytest.raises(SystemExit):
                site.run_worker()
            leases.recover_leases(site.database, "The worker stopped.", "worker")

    site.send(*create_topogram_pair("large")).run_worker_and_deliver()

    reason_codes = [job.reason_code for job in site.list_jobs()]
    assert reason_codes == [ReasonCode.KEEPS_FAILING, ReasonCode.KEEPS_FAILING, None, None]
    site.run_command("queue", "retry", "--failed")
    site.run_worker_and_deliver()
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, NO_POLYP_HEADLINE]


def test_confirm_current_reports_rejects_second_worker(site):
    supine, prone = create_topogram_pair()
    site.send(supine, prone).run_worker_and_deliver()
    end_position_wait(site.database, supine.StudyInstanceUID)
    (first_worker_study,) = study_review.find_due_studies(site.database, "first worker", 1)
    (second_worker_study,) = study_review.find_due_studies(site.database, "second worker", 1)

    def confirm_reports(due_study):
        study_review.confirm_current_reports(
            site.database, due_study, [1, 2], lambda _: [], lambda _: None
        )

    confirm_reports(first_worker_study)

    with pytest.raises(StudyChangedError):
        confirm_reports(second_worker_study)
