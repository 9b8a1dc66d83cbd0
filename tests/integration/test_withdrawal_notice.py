"""A destination that holds a retracted result gets a replacement, or else "Result withdrawn"."""

from datetime import UTC, datetime, timedelta

import pytest
from pydicom.uid import CTImageStorage

from tests.support.images import copy_with_attributes, create_topogram
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    SENDER_AE_TITLES,
    SUPINE_ONLY_HEADLINE,
    WITHDRAWN_HEADLINE,
    create_topogram_in_study,
    create_topogram_pair,
    get_headline,
    get_headlines,
)
from toponode.reports.report_reader import extract_sr_text
from toponode_db.queue import erasure, retention

OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000
PATIENT_ID = "P1"


@pytest.fixture
def reported_site(site, pacs):
    """Return a node that has delivered "Polyp found" for jobs 1 (no polyp) and 2 (large polyp)."""
    site.configure(pacs.build_destination_settings())
    return site.send(
        *create_topogram_pair("none", "large", PatientID=PATIENT_ID)
    ).run_worker_and_deliver()


def get_modalities(pacs):
    return [dataset.Modality for dataset in pacs.stored]


def get_first_headlines(pacs):
    """Return the headline that a viewer opens first, for the SR and for the capture series."""
    return [
        get_headline(
            min(
                (dataset for dataset in pacs.stored if dataset.Modality == modality),
                key=lambda dataset: dataset.InstanceNumber,
            )
        )
        for modality in ("SR", "OT")
    ]


def get_erasure_obstacle(site):
    return erasure.find_patient_data(site.database, PATIENT_ID).obstacle


@pytest.mark.both_databases
def test_full_retraction_sends_note_and_then_notice(reported_site, pacs):
    reported_site.run_command("queue", "retract", 1, 2)
    reported_site.run_worker_and_deliver().run_worker_and_deliver()

    assert get_modalities(pacs) == ["SR", "OT", "KO", "SR", "OT"]
    assert get_first_headlines(pacs) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]
    first_sr, first_capture, _, notice_sr, notice_capture = pacs.stored
    assert notice_sr.SeriesInstanceUID == first_sr.SeriesInstanceUID
    assert notice_capture.SeriesInstanceUID == first_capture.SeriesInstanceUID
    assert notice_sr.PatientID == PATIENT_ID
    assert "Revision 2, " in extract_sr_text(notice_sr)
    summary_items = notice_sr.ContentSequence[0].ContentSequence
    assert [item.ValueType for item in summary_items] == ["TEXT"]
    assert "CurrentRequestedProcedureEvidenceSequence" not in notice_sr
    assert "SourceImageSequence" not in notice_capture
    deliveries = reported_site.run_json_command("queue", "show", 2)["deliveries"]
    assert [delivery["report"] for delivery in deliveries[-2:]] == [
        "sr_withdrawal",
        "sc_withdrawal",
    ]


def test_partial_retraction_sends_replacement_and_no_notice(reported_site, pacs):
    reported_site.run_command("queue", "retract", 2)
    reported_site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, SUPINE_ONLY_HEADLINE]
    assert "Revision 2, " in extract_sr_text(pacs.stored[-2])
    assert reported_site.run_json_command("queue", "show", 1)["study_verdict"] == "incomplete"
    assert ",incomplete," in reported_site.run_command("queue", "list", "--csv").stdout


def test_retraction_of_undelivered_result_sends_nothing(site, pacs):
    site.configure(pacs.build_destination_settings()).send(
        *create_topogram_pair("large")
    ).run_worker()

    site.run_command("queue", "retract", 1, 2)
    site.run_worker_and_deliver()

    assert pacs.stored == []


def test_retraction_of_requeued_jobs_sends_notice(reported_site, pacs):
    reported_site.run_command("queue", "retry", 1, "--reclassify")

    reported_site.run_command("queue", "retract", 1, 2)
    reported_site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, WITHDRAWN_HEADLINE]


def test_retraction_after_retention_sends_notice(reported_site, pacs):
    assert retention.purge_old_files(reported_site.database, timedelta()) == 2

    reported_site.run_command("queue", "retract", 1, 2)
    reported_site.run_worker_and_deliver()

    assert get_first_headlines(pacs) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]


def test_notice_goes_only_to_destination_without_replacement(site, pacs, exit_stack):
    other_pacs = exit_stack.enter_context(Pacs("other"))
    site.configure(
        pacs.build_destination_settings(),
        other_pacs.build_destination_settings(senders=[SENDER_AE_TITLES[1]], reports=["sr"]),
    )
    supine, prone = create_topogram_pair("none", "large")
    site.send(supine).send(prone, calling=SENDER_AE_TITLES[1]).run_worker_and_deliver()

    site.run_command("queue", "retract", 2)
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, SUPINE_ONLY_HEADLINE]
    assert get_headlines(other_pacs) == [LARGE_POLYP_HEADLINE, WITHDRAWN_HEADLINE]
    assert get_modalities(other_pacs) == ["SR", "KO", "SR"]


def test_withheld_replacement_follows_notice_as_newer_revision(reported_site, pacs):
    reported_site.run_command("queue", "retry", 1, "--reclassify")  # Its result needs an approval.
    reported_site.run_worker_and_deliver()
    reported_site.run_command("queue", "retract", 2)
    reported_site.run_worker_and_deliver()
    assert get_first_headlines(pacs) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]

    reported_site.run_command("queue", "retry", 1, "--deliver")
    reported_site.run_worker_and_deliver()

    assert get_first_headlines(pacs) == [SUPINE_ONLY_HEADLINE, SUPINE_ONLY_HEADLINE]


def test_new_topogram_after_notice_is_the_newest_revision(site, pacs):
    first_topogram = create_topogram("small")
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        first_topogram
    ).run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    site.send(create_topogram_in_study(first_topogram, "large")).run_worker_and_deliver()

    assert get_first_headlines(pacs) == [LARGE_POLYP_HEADLINE, LARGE_POLYP_HEADLINE]


def test_notice_is_not_withheld_from_destination_that_became_clinical(reported_site, pacs):
    reported_site.configure(pacs.build_destination_settings(research_archive=False))

    reported_site.run_command("queue", "retract", 2)
    reported_site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, WITHDRAWN_HEADLINE]


def test_notice_waits_for_deferred_note(reported_site, pacs):
    pacs.respond_to_store = lambda event: OUT_OF_RESOURCES if event.dataset.Modality == "KO" else 0
    reported_site.run_command("queue", "retract", 1, 2)
    reported_site.run_worker_and_deliver()
    assert get_modalities(pacs) == ["SR", "OT"]

    pacs.respond_to_store = lambda event: 0
    reported_site.run_worker_and_deliver()

    assert get_modalities(pacs) == ["SR", "OT", "KO", "SR", "OT"]


def test_notice_is_sent_although_note_is_refused(reported_site, pacs):
    pacs.respond_to_store = lambda event: CANNOT_UNDERSTAND if event.dataset.Modality == "KO" else 0

    reported_site.run_command("queue", "retract", 1, 2)
    reported_site.run_worker_and_deliver()

    assert get_first_headlines(pacs) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]


@pytest.mark.parametrize(
    ("job_ids", "expected_headline"), [([1, 2], WITHDRAWN_HEADLINE), ([2], SUPINE_ONLY_HEADLINE)]
)
def test_erasure_waits_for_the_revision_after_a_retraction(
    reported_site, pacs, job_ids, expected_headline
):
    reported_site.run_command("queue", "retract", *job_ids)
    reported_site.deliver()  # The note arrives before the worker has reviewed the study.
    assert get_erasure_obstacle(reported_site)
    reported_site.run_worker()
    assert get_erasure_obstacle(reported_site)

    reported_site.deliver()

    assert get_erasure_obstacle(reported_site) is None
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, expected_headline]


@pytest.mark.parametrize("is_notice_built", [False, True])
def test_give_up_abandons_notice_and_allows_erasure(reported_site, pacs, is_notice_built):
    reported_site.run_command("queue", "retract", 1, 2)
    if is_notice_built:
        reported_site.run_worker()

    reported_site.run_command("queue", "retract", "--give-up", 1)

    assert get_erasure_obstacle(reported_site) is None
    reported_site.run_worker_and_deliver()
    assert get_modalities(pacs) == ["SR", "OT"]


@pytest.mark.parametrize(
    ("job_ids", "expected_headline"), [([1, 2], WITHDRAWN_HEADLINE), ([2], SUPINE_ONLY_HEADLINE)]
)
def test_renamed_destination_ends_with_current_result(
    reported_site, pacs, job_ids, expected_headline
):
    reported_site.configure(pacs.build_destination_settings(name="renamed"))
    reported_site.run_command("queue", "retract", *job_ids)
    reported_site.run_worker_and_deliver()

    reported_site.run_command("queue", "retry", "--stranded")
    reported_site.run_worker_and_deliver()

    assert get_first_headlines(pacs) == [expected_headline, expected_headline]
    assert get_erasure_obstacle(reported_site) is None


def test_deidentified_revisions_disclose_no_time(site, exit_stack):
    archive = exit_stack.enter_context(
        Pacs("archive", (*REPORT_STORAGE_SOP_CLASSES, CTImageStorage))
    )
    site.configure(archive.build_destination_settings(deidentify=True))
    site.send(create_topogram("large", TimezoneOffsetFromUTC="+0900", PatientID=PATIENT_ID))
    site.expire_study_waits().run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    assert get_modalities(archive) == ["CT", "SR", "OT", "KO", "SR", "OT"]
    assert get_first_headlines(archive) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]
    assert len({dataset.PatientID for dataset in archive.stored} - {PATIENT_ID}) == 1
    assert "Revision 1. " in archive.stored[2].ImageComments
    assert "Revision 2. " in archive.stored[5].ImageComments
    current_year = str(datetime.now(UTC).year)
    for dataset in archive.stored:
        assert "TimezoneOffsetFromUTC" not in dataset
        for element in dataset.iterall():
            if element.VR in ("DA", "DT", "LT", "UT", "ST"):
                assert current_year not in str(element.value)


@pytest.mark.both_databases
def test_study_sent_again_after_erasure_continues_its_revisions(site, pacs):
    topograms = create_topogram_pair("none", "large", PatientID=PATIENT_ID)
    site.configure(pacs.build_destination_settings()).send(*topograms).run_worker_and_deliver()
    site.run_command("queue", "retract", 1, 2)
    site.run_worker_and_deliver()
    site.run_command("erase", "--patient", PATIENT_ID, "--yes")

    site.send(*topograms).run_worker_and_deliver()

    assert get_first_headlines(pacs) == [LARGE_POLYP_HEADLINE, LARGE_POLYP_HEADLINE]
    assert "Revision 3, " in extract_sr_text(pacs.stored[-2])
    assert len({dataset.SOPInstanceUID for dataset in pacs.stored}) == len(pacs.stored)


def test_refused_replacement_is_followed_by_notice_until_it_is_retried(reported_site, pacs):
    def refuse_replacement(event):
        is_replacement = (
            event.dataset.Modality != "KO" and get_headline(event.dataset) == SUPINE_ONLY_HEADLINE
        )
        return CANNOT_UNDERSTAND if is_replacement else 0

    pacs.respond_to_store = refuse_replacement
    reported_site.run_command("queue", "retract", 2)
    reported_site.run_worker_and_deliver()
    assert get_erasure_obstacle(reported_site)
    reported_site.run_worker_and_deliver()
    assert get_first_headlines(pacs) == [WITHDRAWN_HEADLINE, WITHDRAWN_HEADLINE]

    pacs.respond_to_store = lambda event: 0
    reported_site.run_command("queue", "retry", "--failed")
    reported_site.run_worker_and_deliver()

    assert get_first_headlines(pacs) == [SUPINE_ONLY_HEADLINE, SUPINE_ONLY_HEADLINE]


def test_notice_is_not_sent_after_a_newer_result(site, pacs):
    first_topogram = create_topogram("small")
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        first_topogram
    ).run_worker_and_deliver()
    pacs.respond_to_store = lambda event: OUT_OF_RESOURCES if event.dataset.Modality == "KO" else 0
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()
    site.send(create_topogram_in_study(first_topogram, "large")).run_worker_and_deliver()

    pacs.respond_to_store = lambda event: 0
    site.run_worker_and_deliver()

    assert get_headlines(pacs)[1:] == [LARGE_POLYP_HEADLINE]
    assert {delivery.reason_code for delivery in site.list_jobs()[0].deliveries[-2:]} == {
        "replaced"
    }


def test_deidentified_notice_does_not_hide_another_patient_without_id(site, exit_stack):
    archive = exit_stack.enter_context(
        Pacs("archive", (*REPORT_STORAGE_SOP_CLASSES, CTImageStorage))
    )
    wrong_topogram = create_topogram("large", PatientID="", PatientName="Wrong^Patient")
    site.configure(archive.build_destination_settings(deidentify=True), wait_seconds=0).send(
        wrong_topogram
    ).run_worker_and_deliver()
    site.send(
        copy_with_attributes(wrong_topogram, PatientName="Right^Patient")
    ).run_worker_and_deliver()

    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    newest_headlines = {
        dataset.PatientID: get_headline(dataset)
        for dataset in archive.stored
        if dataset.Modality == "SR"
    }
    assert sorted(newest_headlines.values()) == [LARGE_POLYP_HEADLINE, WITHDRAWN_HEADLINE]
