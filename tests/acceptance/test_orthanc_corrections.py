"""Corrects patient merges and misfiled studies in a real Orthanc with the shipped Lua script."""

from typing import NamedTuple

import pytest

from tests.support.images import encode_dicom_file
from tests.support.orthanc import FORWARDING_SCRIPT
from tests.support.polling import wait_until
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    WITHDRAWN_HEADLINE,
    create_topogram_pair,
    get_headline,
)
from toponode.service.demo import LOOPBACK


class InstanceSummary(NamedTuple):
    """An instance in Orthanc. Only SRs and captures have a headline."""

    patient_id: str
    modality: str
    report_headline: str = ""


@pytest.fixture
def archive(start_orthanc, node):
    """Return an Orthanc with the two topograms and the two reports of the patient "OLD"."""
    modalities = {"toponode": ["TOPONODE", LOOPBACK, node.port]}
    archive = start_orthanc(
        lua=FORWARDING_SCRIPT, DicomModalities=modalities, OverwriteInstances=True
    )
    destination = archive.build_destination_settings(research_archive=True)
    node.configure(destination, senders=[{"ae_title": "ORTHANC"}], wait_seconds=900)
    node.start()
    for image in create_topogram_pair("none", "large", PatientID="OLD"):
        archive.send_request("/instances", encode_dicom_file(image))
    wait_until(lambda: len(archive.request_json("/instances")) == 4)
    node.wait_until_idle(2)
    return archive


def summarize_instances(archive):
    summaries = []
    for instance in archive.download_datasets():
        report_headline = get_headline(instance) if instance.Modality in ("SR", "OT") else ""
        summaries.append(InstanceSummary(instance.PatientID, instance.Modality, report_headline))
    return sorted(summaries)


def build_positive_study_summaries(patient_id):
    """Return the expected instances of a study with two topograms and a large polyp."""
    return [
        InstanceSummary(patient_id, "CT"),
        InstanceSummary(patient_id, "CT"),
        InstanceSummary(patient_id, "OT", LARGE_POLYP_HEADLINE),
        InstanceSummary(patient_id, "SR", LARGE_POLYP_HEADLINE),
    ]


def reassign_study(archive, new_patient_id, *, keep_uids):
    """Copy the only patient's instances to `new_patient_id`, and delete the originals."""
    [orthanc_patient_id] = archive.request_json("/patients")
    uid_keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
    modification = {
        "Replace": {"PatientID": new_patient_id, "PatientName": f"{new_patient_id}^X"},
        "Keep": uid_keywords if keep_uids else [],
        "Force": True,
    }
    archive.send_request(f"/patients/{orthanc_patient_id}/modify", modification)
    archive.send_request(f"/patients/{orthanc_patient_id}", method="DELETE")


def test_merge_leaves_orthanc_unchanged(archive, node):
    reassign_study(archive, "KEPT", keep_uids=True)
    assert [job.identity_status for job in node.wait_until_idle(4)] == ["disputed"] * 4
    instance_ids_before_merge = sorted(archive.request_json("/instances"))

    node.run_command("queue", "merge", 3, "--patient", "KEPT")
    node.wait_until_idle(4)

    assert sorted(archive.request_json("/instances")) == instance_ids_before_merge
    assert summarize_instances(archive) == build_positive_study_summaries("KEPT")


def test_retraction_deletes_positive_reports_but_not_topograms(archive, node):
    [positive_job] = [job for job in node.list_jobs() if job.result.verdict == "polyp_found"]

    node.run_command("queue", "retract", positive_job.id)
    node.wait_until_idle(2)

    wait_until(lambda: len(archive.request_json("/instances")) == 5)
    summaries = summarize_instances(archive)
    assert [summary.modality for summary in summaries] == ["CT", "CT", "KO", "OT", "SR"]
    assert LARGE_POLYP_HEADLINE not in [summary.report_headline for summary in summaries]


@pytest.mark.parametrize("keep_uids", [True, False])
def test_retraction_of_misfiled_study_reports_on_correct_patient(archive, node, keep_uids):
    # The administrator moves only the images, because the reports name the wrong patient.
    for series in archive.request_json("/series?expand"):
        if series["MainDicomTags"]["Modality"] != "CT":
            archive.send_request(f"/series/{series['ID']}", method="DELETE")
    reassign_study(archive, "RIGHT", keep_uids=keep_uids)
    assert [job.identity_status for job in node.wait_until_idle(4)] == ["disputed"] * 4

    node.run_command("queue", "retract", 1)
    node.wait_until_idle(4)

    assert summarize_instances(archive) == [
        InstanceSummary("OLD", "KO"),
        InstanceSummary("OLD", "OT", WITHDRAWN_HEADLINE),
        InstanceSummary("OLD", "SR", WITHDRAWN_HEADLINE),
        *build_positive_study_summaries("RIGHT"),
    ]
