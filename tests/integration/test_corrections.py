"""Disputes, retractions, merges and corrected patient details, on a stepped node."""

import csv
import io
import shutil
from datetime import timedelta

import numpy as np
import pytest

from tests.support.images import (
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
    save_dicom_file,
)
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    NO_POLYP_HEADLINE,
    PRONE_ONLY_HEADLINE,
    SUPINE_ONLY_HEADLINE,
    WITHDRAWN_HEADLINE,
    create_topogram_in_study,
    create_topogram_pair,
    get_headlines,
    get_patient_headlines,
    get_withdrawn_uids,
)
from tests.support.validators import run_dciodvfy, run_dsrdump
from toponode.admin.drift import load_model_status
from toponode.admin.health import get_health
from toponode.admin.preconditions import get_available_actions
from toponode.reports.report_reader import extract_sr_text
from toponode_db.errors import StateError
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import retention

# A job's state and identity status. The earlier party to a dispute is classified, the later held.
UNDISPUTED = ("done", "unquestioned")
EARLIER_PARTY = ("done", "disputed")
LATER_PARTY = ("held", "disputed")


@pytest.fixture
def site(site, pacs):
    return site.configure(pacs.build_destination_settings())


def copy_to_patient(patient_id, *images, new_uids=False, **attributes):
    """Return copies of `images` under another patient, optionally with new, derived UIDs."""
    copies = []
    for image in images:
        changes = {"PatientID": patient_id, "PatientName": f"{patient_id}^X"}
        if new_uids:
            for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
                changes[keyword] = f"{image.get(keyword)[:60]}.7"
        copies.append(copy_with_attributes(image, **changes | attributes))
    return copies


def get_job_statuses(site):
    return [(job.state, job.identity_status) for job in site.list_jobs()]


def get_instance_uids(reports):
    return {report.SOPInstanceUID for report in reports}


# Each function takes a study's topograms, and returns objects that put the study in dispute.
CONFLICT_FACTORIES = {
    "queued topogram": lambda images: copy_to_patient("RIGHT", images[0]),
    "held topogram": lambda images: copy_to_patient(
        "RIGHT", images[0], StudyDescription="CT chest"
    ),
    "dropped slice": lambda images: copy_to_patient(
        "RIGHT", *create_phantom_study().scan_slices(1), StudyInstanceUID=images[0].StudyInstanceUID
    ),
    "same pixels": lambda images: copy_to_patient("RIGHT", *images, new_uids=True),
    "same pixels, held": lambda images: copy_to_patient(
        "RIGHT", *images, new_uids=True, StudyDescription="CT chest"
    ),
    "same image UIDs": lambda images: copy_to_patient("RIGHT", *images, StudyInstanceUID="2.25.1"),
    "other issuer": lambda images: copy_to_patient("WRONG", images[0], IssuerOfPatientID="SOUTH"),
}


@pytest.mark.parametrize("conflict", CONFLICT_FACTORIES)
def test_dispute_withholds_unsent_reports(site, pacs, conflict):
    wrong_images = [
        copy_with_attributes(image, IssuerOfPatientID="NORTH")
        for image in create_topogram_pair("large", PatientID="WRONG")
    ]
    site.send(*wrong_images).run_worker()

    site.send(
        *CONFLICT_FACTORIES[conflict](wrong_images)
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    statuses = get_job_statuses(site)
    assert statuses[:2] == [EARLIER_PARTY, EARLIER_PARTY]
    assert set(statuses[2:]) <= {LATER_PARTY}
    assert not pacs.offered
    assert "job disputed" in str(site.log_events)
    for job in site.run_json_command("queue", "list"):
        assert job["reason_code"] == "disputed"
        assert "another patient" in job["reason"]
        assert job["study_verdict"] is None
    assert "still withheld" in site.run_command("queue", "retry", 1, expect_success=False).stderr


@pytest.mark.parametrize("copy_kind", ["blank", "de-identified"])
@pytest.mark.parametrize("first_arrival", ["original", "copy"])
def test_non_identifying_pixels_cause_no_dispute(site, copy_kind, first_arrival):
    original = create_topogram()
    if copy_kind == "blank":
        original = copy_with_attributes(original, np.zeros_like(original.pixel_array))
        (copy,) = copy_to_patient("OTHER", original, new_uids=True)
    else:
        (copy,) = copy_to_patient("OTHER", original, new_uids=True, PatientIdentityRemoved="YES")
    images = [original, copy] if first_arrival == "original" else [copy, original]

    site.send(*images).run_worker_and_deliver()

    assert get_job_statuses(site) == [UNDISPUTED, UNDISPUTED]


def test_image_held_by_dispute_still_causes_dispute_by_pixels(site, pacs):
    first_image = create_topogram(PatientID="FIRST")
    site.send(
        first_image, *copy_to_patient("SECOND", create_topogram_in_study(first_image, "large"))
    ).run_worker()
    (third_image,) = copy_to_patient("THIRD", create_topogram("small"))
    (held_copy,) = copy_to_patient(
        "SECOND",
        third_image,
        StudyInstanceUID=first_image.StudyInstanceUID,
        SOPInstanceUID="2.25.9",
    )
    site.send(held_copy)

    site.send(third_image).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert site.list_jobs()[3].identity_status == "disputed"
    assert get_headlines(pacs) == []


@pytest.mark.parametrize("wait_seconds", [0, 900])
def test_study_gets_no_new_reports_while_one_image_is_disputed(site, pacs, wait_seconds):
    supine, prone = create_topogram_pair("large", PatientID="WRONG")
    wrong_images = (supine, prone, create_topogram_in_study(supine))
    right_images = copy_to_patient("RIGHT", *wrong_images, new_uids=True)
    site.configure(pacs.build_destination_settings(), wait_seconds=wait_seconds).send(
        *wrong_images
    ).run_worker_and_deliver()

    site.send(
        right_images[0]
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert get_patient_headlines(pacs) == [("WRONG", LARGE_POLYP_HEADLINE)]
    assert not any(job["study_verdict"] for job in site.run_json_command("queue", "list"))
    assert "until job 1's dispute is resolved" in site.run_command("queue", "show", 2).stdout
    assert (
        "dispute is resolved" in site.run_command("queue", "retry", 2, expect_success=False).stderr
    )
    assert retention.purge_old_files(site.database, timedelta()) == 0

    site.send(*right_images[1:]).run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()
    assert get_patient_headlines(pacs) == [
        ("WRONG", LARGE_POLYP_HEADLINE),
        ("WRONG", WITHDRAWN_HEADLINE),
        ("RIGHT", LARGE_POLYP_HEADLINE),
    ]


def assert_retraction_is_final(site, withdrawn_uids):
    """Assert that no further action on the retracted jobs 1 and 2 changes any job."""
    expected_jobs = site.list_jobs()
    repeated_stdout = site.run_command("queue", "retract", 1, 2).stdout
    assert all(uid in repeated_stdout for uid in withdrawn_uids)
    assert "was sent" in repeated_stdout
    for action in ("retry", "resend", "release"):
        assert "retracted" in site.run_command("queue", action, 1, expect_success=False).stderr
    assert site.run_worker_and_deliver().list_jobs() == expected_jobs


@pytest.mark.both_databases
@pytest.mark.parametrize("new_uids", [False, True])
def test_retract_withdraws_whole_party_and_releases_other(site, pacs, tmp_path, new_uids):
    wrong_images = create_topogram_pair("large", PatientID="WRONG")
    site.send(*wrong_images).run_worker_and_deliver()
    site.send(*copy_to_patient("RIGHT", *wrong_images, new_uids=new_uids)).run_worker_and_deliver()
    sent_uids = get_instance_uids(pacs.stored)
    assert all(uid in site.list_jobs()[2].reason for uid in sent_uids)

    stdout = site.run_command("queue", "retract", 2).stdout
    site.run_worker_and_deliver()

    assert "Retracted jobs 1, 2." in stdout
    assert all(uid in stdout for uid in sent_uids)
    assert get_patient_headlines(pacs) == [
        ("WRONG", LARGE_POLYP_HEADLINE),
        ("WRONG", WITHDRAWN_HEADLINE),
        ("RIGHT", LARGE_POLYP_HEADLINE),
    ]
    assert get_withdrawn_uids(pacs) == sent_uids
    assert get_job_statuses(site) == [("done", "retracted")] * 2 + [UNDISPUTED] * 2
    (rejection_note,) = [report for report in pacs.stored if report.Modality == "KO"]
    assert rejection_note.PatientID == "WRONG"
    assert rejection_note.ConceptNameCodeSequence[0].CodeValue == "113037"
    note_path = save_dicom_file(rejection_note, tmp_path / "note.dcm")
    assert run_dciodvfy(note_path) == []
    assert run_dsrdump(note_path) == []

    assert_retraction_is_final(site, sent_uids)
    assert len(pacs.offered) == 7


def test_job_held_as_not_colonography_stays_held_after_dispute(site):
    wrong_image = create_topogram(PatientID="WRONG")
    site.send(wrong_image, *copy_to_patient("RIGHT", wrong_image, StudyDescription="CT chest"))
    site.run_worker_and_deliver()

    site.run_command("queue", "retract", 1)

    right_job = site.run_worker_and_deliver().list_jobs()[1]
    assert right_job.state == "held"
    assert right_job.identity_status == "unquestioned"
    assert right_job.reason_code == "not_colonography"


def test_late_image_of_retracted_party_is_held_without_affecting_other(site, pacs):
    supine, prone = create_topogram_pair(PatientID="WRONG")
    site.send(supine, *copy_to_patient("RIGHT", supine, prone)).run_worker_and_deliver()
    site.run_command("queue", "retract", 1)

    site.send(prone).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert get_job_statuses(site)[1:] == [UNDISPUTED, UNDISPUTED, LATER_PARTY]
    assert get_patient_headlines(pacs) == [("RIGHT", NO_POLYP_HEADLINE)]
    assert (
        "already confirmed" in site.run_command("queue", "release", 4, expect_success=False).stderr
    )


def test_corrected_study_after_retraction_is_not_disputed(site, pacs):
    wrong_images = create_topogram_pair(PatientID="WRONG")
    site.send(*wrong_images).run_worker_and_deliver()
    site.run_command("queue", "retract", 1, 2)

    site.send(*copy_to_patient("RIGHT", *wrong_images)).run_worker_and_deliver()

    assert get_patient_headlines(pacs)[1:] == [
        ("WRONG", WITHDRAWN_HEADLINE),
        ("RIGHT", NO_POLYP_HEADLINE),
    ]


def test_resent_retracted_image_is_held_until_released(site, pacs):
    image = create_topogram()
    site.send(image).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    site.run_command("queue", "retract", 1)

    site.send(image, copy_with_attributes(image, ImageComments="again")).run_worker_and_deliver()

    retracted_job, resent_job = site.list_jobs()
    assert retracted_job.identity_status == "retracted"
    assert resent_job.state == "held"
    assert "retracted" in resent_job.reason
    assert [report.Modality for report in pacs.stored] == ["SR", "OT", "KO", "SR", "OT"]

    site.run_command("queue", "release", 2)
    site.run_worker_and_deliver()
    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE, WITHDRAWN_HEADLINE, SUPINE_ONLY_HEADLINE]


def test_report_never_quotes_verdict_of_conflicting_image(site, pacs):
    right_image = create_topogram()
    wrong_image = create_topogram_in_study(
        right_image, "large", SOPInstanceUID=right_image.SOPInstanceUID
    )
    site.send(wrong_image).run_worker().expire_study_waits().run_worker()
    site.send(right_image).run_worker()
    assert get_job_statuses(site) == [EARLIER_PARTY, LATER_PARTY]
    assert "other pixels" in site.list_jobs()[1].reason

    site.run_command("queue", "release", 2)
    site.run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [SUPINE_ONLY_HEADLINE]
    assert not any(b"Polyp found" in dicom_file for dicom_file in pacs.offered)


def test_retracting_positive_image_replaces_study_result(site, pacs):
    site.send(*create_topogram_pair("large")).run_worker_and_deliver()

    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, PRONE_ONLY_HEADLINE]
    assert get_withdrawn_uids(pacs) == get_instance_uids(pacs.stored[:2])
    new_sr = next(report for report in pacs.stored[2:] if report.Modality == "SR")
    assert "supine" not in extract_sr_text(new_sr)
    assert new_sr.SeriesInstanceUID == pacs.stored[0].SeriesInstanceUID


def test_retraction_causes_new_revision_with_unchanged_result(site, pacs):
    site.send(*create_topogram_pair("large", "large")).run_worker_and_deliver()

    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, LARGE_POLYP_HEADLINE]


def test_retracting_duplicate_retracts_job_with_same_pixels(site, pacs):
    supine, prone = create_topogram_pair("large")
    site.send(supine, prone).run_worker_and_deliver()
    site.send(copy_with_attributes(supine, PatientName="Right^Name")).run_worker_and_deliver()

    stdout = site.run_command("queue", "retract", 3).stdout
    site.run_worker_and_deliver()

    assert stdout.startswith("Retracted jobs 1, 3.")
    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, PRONE_ONLY_HEADLINE]
    assert len(get_withdrawn_uids(pacs)) == 2


def test_retracted_verdict_is_absent_from_lists_exports_and_metrics(site):
    site.send(
        create_topogram("large")
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    site.run_command("feedback", "add", 1, "large")

    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    table = site.run_command("queue", "list").stdout
    assert "retracted" in table
    for text in ("done", "polyp_found", "pacs: sent"):
        assert text not in table
    (csv_row,) = csv.DictReader(io.StringIO(site.run_command("queue", "list", "--csv").stdout))
    assert csv_row["state"] == "retracted"
    assert csv_row["identity"] == "retracted"
    assert csv_row["deliveries"] == "pacs: withdrawn/note sent/withdrawal sent"
    for column in ("verdict", "size", "study_verdict"):
        assert csv_row[column] == ""
    job = site.run_json_command("queue", "show", 1)
    for key in ("verdict", "probabilities", "study_verdict"):
        assert job[key] is None
    assert site.run_json_command("queue", "list", "--verdict", "polyp_found") == []
    assert site.run_json_command("feedback", "show")["with_polyps"]["flagged"] == 0
    assert len(site.run_command("feedback", "export").stdout.splitlines()) == 1
    assert load_model_status(site.database).site_distribution.images == 0


def test_retry_withheld_skips_retracted_jobs(site):
    site.send(*create_topogram_pair()).run_worker()
    site.run_command("queue", "retract", 1, 2)

    assert "no such jobs" in site.run_command("queue", "retry", "--withheld").stdout


def test_refused_rejection_note_stays_failed_until_retried_or_given_up(site, pacs):
    site.send(*create_topogram_pair(), *create_topogram_pair()).run_worker_and_deliver()
    pacs.respond_to_store = lambda event: 0xA900
    site.run_command("queue", "retract", 1, 2, 3, 4)
    site.run_worker_and_deliver()

    for action in ("retract", "resend", "deliver"):
        list(site.actions.run_bulk_action(action, [1, 3]))
    assert "has failed" in site.run_command("queue", "retract", 1).stdout
    assert [job.deliveries[-1].state for job in site.list_jobs()] == ["failed"] * 4
    assert get_available_actions(site.list_jobs()[0]) == ["retry", "give_up"]

    site.run_command("queue", "retract", "--give-up", 3)
    pacs.respond_to_store = lambda event: 0
    site.run_command("queue", "retry", "--failed")
    site.run_worker_and_deliver()
    assert get_withdrawn_uids(pacs) == get_instance_uids(pacs.stored[:2])
    assert site.list_jobs()[2].deliveries[-1].reason_code == "given_up"


def test_retry_stranded_redirects_reports_to_renamed_destination(site, pacs):
    site.send(*create_topogram_pair("large")).run_worker_and_deliver()
    site.send(*create_topogram_pair()).run_worker()
    site.configure(pacs.build_destination_settings(name="main"))
    site.run_command("queue", "retract", 1, 2)
    site.run_worker_and_deliver()
    health_before = get_health(site.database, site.settings)
    assert "reports_stuck" in health_before.conditions
    assert "5 reports wait for pacs" in health_before.problems[-1]

    site.run_command("queue", "retry", "--stranded")
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [LARGE_POLYP_HEADLINE, WITHDRAWN_HEADLINE, NO_POLYP_HEADLINE]
    assert get_withdrawn_uids(pacs) == get_instance_uids(pacs.stored[:2])
    assert "reports_stuck" not in get_health(site.database, site.settings).conditions


def test_stranded_rejection_note_is_not_redirected_to_barred_destination(site, pacs):
    site.send(*create_topogram_pair()).run_worker_and_deliver()
    site.configure(pacs.build_destination_settings(name="clinic", research_archive=False))
    site.run_command("queue", "retract", 1, 2)

    stderr = site.run_command("queue", "retry", 1, expect_success=False).stderr
    site.run_worker_and_deliver()

    assert "Restore that name" in stderr
    assert len(pacs.offered) == 2


@pytest.mark.both_databases
@pytest.mark.parametrize("job_id", [1, 3], ids=["former patient", "surviving patient"])
def test_merge_with_same_uids_transfers_study_without_resending(site, pacs, job_id):
    former_images = create_topogram_pair("large", PatientID="OLD")
    site.send(*former_images).run_worker_and_deliver()
    site.run_command("feedback", "add", 1, "large")
    site.send(*copy_to_patient("KEPT", *former_images)).run_worker_and_deliver()
    assert (
        "neither side"
        in site.run_command("queue", "merge", 1, "--patient", "KPET", expect_success=False).stderr
    )

    site.run_command("queue", "merge", job_id, "--patient", "KEPT")

    merged_jobs = site.run_worker_and_deliver().list_jobs()
    assert {(job.study.patient_id, job.identity_status) for job in merged_jobs} == {
        ("KEPT", "unquestioned")
    }
    assert [job.state for job in merged_jobs] == ["done", "done", "skipped", "skipped"]
    assert "already" in site.run_command("queue", "merge", job_id, "--patient", "KEPT").stdout
    assert site.run_worker_and_deliver().list_jobs() == merged_jobs
    assert len(pacs.offered) == 2
    assert site.run_json_command("feedback", "show")["with_polyps"]["flagged"] == 1

    # Later images and reports all carry the surviving patient.
    site.send(
        copy_with_attributes(former_images[0], ImageComments="stale"),
        create_topogram_in_study(former_images[0]),
    ).run_worker_and_deliver()
    assert {job.study.patient_name for job in site.list_jobs()} == {"KEPT^X"}
    site.run_command("queue", "resend", 1)
    site.run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()
    assert {report.PatientID for report in pacs.stored[2:]} == {"KEPT"}
    assert get_withdrawn_uids(pacs) == get_instance_uids(pacs.stored[:4])


@pytest.mark.parametrize("conflict", ["queued topogram", "dropped slice", "same pixels"])
def test_merge_rebuilds_unsent_reports_under_surviving_patient(site, pacs, conflict):
    former_images = create_topogram_pair("large", PatientID="OLD", PatientBirthDate="19500101")
    site.send(*former_images).run_worker()
    site.send(*CONFLICT_FACTORIES[conflict](former_images)).run_worker_and_deliver()

    site.run_command("queue", "merge", 1, "--patient", "RIGHT")
    site.run_worker_and_deliver()
    site.send(
        create_topogram_in_study(former_images[0], "large")
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    assert [(report.Modality, report.PatientID, report.PatientName) for report in pacs.stored] == [
        ("SR", "RIGHT", "RIGHT^X"),
        ("OT", "RIGHT", "RIGHT^X"),
    ]


def test_merge_with_new_uids_fails_until_positive_image_arrives(site, pacs):
    former_negative, former_positive = create_topogram_pair("none", "large", PatientID="OLD")
    surviving_negative, surviving_positive = copy_to_patient(
        "KEPT", former_negative, former_positive, new_uids=True
    )
    site.send(former_negative).run_worker()
    site.send(surviving_negative).run_worker()
    site.send(former_positive).run_worker_and_deliver()

    stderr = site.run_command("queue", "merge", 1, "--patient", "KEPT", expect_success=False).stderr
    assert "image of job 3 has not arrived" in stderr
    assert get_job_statuses(site) == [EARLIER_PARTY, LATER_PARTY, UNDISPUTED]

    site.send(surviving_positive).run_worker_and_deliver()
    site.run_command("queue", "merge", 1, "--patient", "KEPT")
    site.run_worker_and_deliver()
    assert get_patient_headlines(pacs) == [("KEPT", LARGE_POLYP_HEADLINE)]


def test_merge_withholds_other_studies_of_former_patient(site, pacs):
    first_study = create_topogram_pair(PatientID="OLD")
    second_study = create_topogram_pair("large", PatientID="OLD")
    site.send(*first_study).run_worker_and_deliver()
    site.send(*second_study, *copy_to_patient("KEPT", *first_study)).run_worker()

    site.run_command("queue", "merge", 1, "--patient", "KEPT")
    site.run_worker_and_deliver()
    assert site.list_jobs()[2].deliveries[0].reason_code == "former_patient"

    site.send(*copy_to_patient("KEPT", *second_study)).run_worker_and_deliver()
    site.run_command("queue", "merge", 3, "--patient", "KEPT")
    site.run_worker_and_deliver()
    assert get_patient_headlines(pacs) == [
        ("OLD", NO_POLYP_HEADLINE),
        ("KEPT", LARGE_POLYP_HEADLINE),
    ]


@pytest.mark.parametrize("conflict", ["dropped slice", "same pixels"])
def test_release_also_decides_later_conflicts_between_same_studies(site, pacs, conflict):
    create_conflict = CONFLICT_FACTORIES[conflict]
    images = create_topogram_pair("large", PatientID="FIRST")
    site.send(*images).run_worker()
    site.send(*create_conflict(images)).run_worker_and_deliver()

    assert site.run_command("queue", "release", 1).stdout == "Released jobs 1, 2.\n"
    site.run_worker_and_deliver().restart()
    site.send(*create_conflict(images))
    late_image = create_topogram_in_study(images[0], "large")
    site.send(late_image, *create_conflict([late_image])).run_worker_and_deliver()

    assert get_patient_headlines(pacs) == [("FIRST", LARGE_POLYP_HEADLINE)]
    released_jobs = [job for job in site.list_jobs() if job.study.patient_id == "FIRST"]
    assert {(job.state, job.identity_status) for job in released_jobs} == {("done", "vouched")}
    assert "already" in site.run_command("queue", "release", 1).stdout


def test_release_fails_until_vouched_other_party_is_retracted(site, pacs):
    images = create_topogram_pair(PatientID="ONE")
    site.send(*images, *copy_to_patient("TWO", *images)).run_worker_and_deliver()
    site.run_command("queue", "release", 1)

    assert "release" not in get_available_actions(site.list_jobs()[2])
    with pytest.raises(StateError, match="job 1, which an operator has already confirmed"):
        site.actions.run_action("release", 3)

    site.run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()
    assert get_patient_headlines(pacs) == [
        ("ONE", NO_POLYP_HEADLINE),
        ("ONE", WITHDRAWN_HEADLINE),
        ("TWO", NO_POLYP_HEADLINE),
    ]
    assert len(get_withdrawn_uids(pacs)) == 2


def test_release_reports_at_most_one_of_many_patients_with_same_study_uid(site, pacs):
    # The number of patients exceeds `MAX_CONFLICTING_PARTIES`.
    site.send(
        *[create_topogram(StudyInstanceUID="2.25.1") for _ in range(13)]
    ).run_worker_and_deliver()
    site.run_command("queue", "release", 13)

    assert "already confirmed" in str(next(site.actions.run_bulk_action("release", [1])).problems)
    list(site.actions.run_bulk_action("release", [12]))
    site.run_worker_and_deliver()

    assert len(get_patient_headlines(pacs)) <= 1


@pytest.mark.parametrize(
    ("keyword", "json_key", "new_value"),
    [("PatientName", "patient_name", "Тест^Верно"), ("AccessionNumber", "accession_number", "A2")],
)
def test_corrected_detail_survives_stale_resend(site, pacs, keyword, json_key, new_value):
    supine, prone = create_topogram_pair("large")
    corrected = copy_with_attributes(
        supine, SpecificCharacterSet="ISO_IR 192", **{keyword: new_value}
    )
    site.send(supine, prone).run_worker()

    site.send(corrected).deliver()
    assert not pacs.offered
    site.run_worker_and_deliver()
    site.send(supine, copy_with_attributes(prone, ImageComments="stale")).run_worker_and_deliver()

    assert {job[json_key] for job in site.run_json_command("queue", "list")} == {new_value}
    assert [str(report.get(keyword)) for report in pacs.stored] == [new_value, new_value]
    assert len(site.run_json_command("queue", "list", "--search", new_value)) == 4


def test_corrected_name_does_not_resend_delivered_reports(site, pacs):
    supine, prone = create_topogram_pair()
    site.configure(
        pacs.build_destination_settings(),
        pacs.build_destination_settings(name="clinic", research_archive=False),
    )
    site.send(supine, prone).run_worker_and_deliver()

    site.send(copy_with_attributes(supine, PatientName="Right^Name")).run_worker_and_deliver()

    assert len(pacs.offered) == 2


def test_restored_reports_need_operator_approval(site, pacs, tmp_path):
    site.send(
        *create_topogram_pair("large", PatientID="WRONG"),
        *create_topogram_pair(),
        create_topogram(),
    ).run_worker()
    site.send(*create_topogram_pair())
    backup_path = tmp_path / "copy.sqlite"
    site.run_command("backup", backup_path)
    site.run_command("queue", "retract", 1, 2)
    site.running_components.close()
    site.database.close()
    shutil.rmtree(site.database.data_directory)

    assert "7 jobs now wait for your approval" in site.run_command("restore", backup_path).stdout
    site.database = open_database(site.database.data_directory)
    site.configure(
        pacs.build_destination_settings()
    ).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    assert not pacs.offered

    site.run_command("queue", "retract", 1, 2)
    site.run_command("queue", "retry", "--withheld", "--reason", "restored", "--deliver")
    site.run_worker_and_deliver()
    assert sorted(get_headlines(pacs)) == [
        SUPINE_ONLY_HEADLINE,
        NO_POLYP_HEADLINE,
        NO_POLYP_HEADLINE,
    ]
