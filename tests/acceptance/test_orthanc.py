"""Sends images to the node with DCMTK, and checks the reports that a real Orthanc receives."""

from collections import Counter

import pytest
from pydicom import dcmread

from tests.support import images
from tests.support.polling import wait_until
from tests.support.subprocesses import run_dcmtk
from tests.support.validators import collect_validation_errors
from toponode.service.demo import LOOPBACK
from toponode_db.queue import studies

FORWARD_EVERYTHING_SCRIPT = """
function OnStoredInstance(id)
  SendToModality(id, 'toponode')
end
"""
EXPECTED_SAMPLE_STATES = {
    "siemens-prone-frontal": "done",
    "siemens-padded-frontal": "done",
    "toshiba-frontal": "done",
    "ge-chest-jpeg-lossless": "done",
    "siemens-padded-lateral": "skipped",
    "toshiba-lateral-rotated": "skipped",
    "siemens-qa-phantom-lateral": "skipped",
}


def run_storescu(node, *paths):
    run_dcmtk("storescu", "+sd", "-xs", "-aec", "TOPONODE", LOOPBACK, node.port, *paths)


def process_samples(node, samples):
    """Start `node`, send it every sample file, and return the jobs of the nine topograms."""
    node.start()
    run_storescu(node, samples / "topograms", samples / "other")
    return node.wait_until_idle(9)


def download_valid_reports(archive, output_directory):
    """Return the instances in `archive`, after asserting that the validators accept each one."""
    reports = []
    for index, file_bytes in enumerate(archive.download_files()):
        report_path = output_directory / f"{index}.dcm"
        report_path.write_bytes(file_bytes)
        assert collect_validation_errors(report_path) == []
        reports.append(dcmread(report_path))
    return reports


def get_sample_states(jobs, samples):
    """Map the name of each sample topogram to the state of its job."""
    states_by_uid = {job.sop_instance_uid: job.state for job in jobs}
    return {
        path.stem: states_by_uid[dcmread(path).SOPInstanceUID]
        for path in (samples / "topograms").iterdir()
    }


@pytest.mark.slow
def test_research_archive_receives_valid_reports_on_samples(
    node, start_orthanc, samples_directory, tmp_path
):
    archive = start_orthanc()
    node.configure(archive.build_destination_settings(research_archive=True), studies="all")

    jobs = process_samples(node, samples_directory)

    run_dcmtk("echoscu", "-aet", "STORESCU", "-aec", "TOPONODE", LOOPBACK, node.port)
    sample_states = get_sample_states(jobs, samples_directory)
    # These two samples have the same pixels, so the one that arrives second is skipped.
    duplicate_states = {sample_states.pop("philips-strip"), sample_states.pop("philips-strip-twin")}
    assert duplicate_states == {"done", "skipped"}
    assert sample_states == EXPECTED_SAMPLE_STATES
    done_jobs = [job for job in jobs if job.state == "done"]
    assert {job.result.verdict for job in done_jobs} == {"not_assessed"}
    assert Counter(
        (report.Modality, report.PatientID, report.StudyInstanceUID)
        for report in download_valid_reports(archive, tmp_path)
    ) == Counter(
        (modality, job.study.patient_id, job.study.study_instance_uid)
        for job in done_jobs
        for modality in ("SR", "OT")
    )

    # Orthanc must file each topogram under the same patient and study as its reports.
    for name, state in EXPECTED_SAMPLE_STATES.items():
        if state == "done":
            archive.send_request(
                "/instances", (samples_directory / "topograms" / f"{name}.dcm").read_bytes()
            )
    assert len(archive.request_json("/studies")) == 5
    assert len(archive.request_json("/patients")) == 5
    assert "Sample" not in node.log  # Part of the samples' patient names.


def test_clinical_archive_receives_no_report_on_samples(node, start_orthanc, samples_directory):
    archive = start_orthanc()
    node.configure(archive.build_destination_settings(), studies="all")

    jobs = process_samples(node, samples_directory)

    assert [delivery.state for job in jobs for delivery in job.deliveries] == ["withheld"] * 10
    assert archive.download_files() == []


@pytest.mark.slow
def test_default_settings_hold_every_sample_topogram(node, samples_directory):
    assert {job.state for job in process_samples(node, samples_directory)} == {"held"}


@pytest.mark.parametrize(
    ("character_set", "patient_name"),
    [
        ("ISO_IR 100", "Prüfung^Éssai"),
        ("ISO_IR 144", "Тест^Фантом"),
        (["", "ISO 2022 IR 87"], "Shiken^Mokei=試験^模型=しけん^もけい"),
        ("ISO_IR 192", "Prøve^测试"),
    ],
    ids=["Latin-1", "Cyrillic", "Japanese", "UTF-8"],
)
@pytest.mark.slow
def test_reports_preserve_non_ascii_patient_name(
    node, start_orthanc, tmp_path, character_set, patient_name
):
    archive = start_orthanc()
    node.configure(archive.build_destination_settings(research_archive=True))
    node.start()
    image = images.create_topogram(
        "small", SpecificCharacterSet=character_set, PatientName=patient_name
    )

    run_storescu(node, images.save_dicom_file(image, tmp_path / "in.dcm"))

    [job] = node.wait_until_idle(1)
    assert job.study.patient_name == patient_name
    reports = download_valid_reports(archive, tmp_path)
    assert [report.PatientName for report in reports] == [patient_name] * 2


@pytest.mark.slow
def test_reports_forwarded_back_by_orthanc_cause_no_loop(node, start_orthanc):
    modalities = {"toponode": ["TOPONODE", LOOPBACK, node.port]}
    archive = start_orthanc(lua=FORWARD_EVERYTHING_SCRIPT, DicomModalities=modalities)
    destination = archive.build_destination_settings(research_archive=True)
    node.configure(destination, senders=[{"ae_title": "ORTHANC"}], wait_seconds=900)
    node.start()
    phantom_study = images.create_phantom_study("large")

    for image in (*phantom_study.scan_topograms(), *phantom_study.scan_slices(3)):
        archive.send_request("/instances", images.encode_dicom_file(image))

    first_job, _ = node.wait_until_idle(2)
    # The node counts and discards the three slices and its own two reports.
    wait_until(lambda: studies.load_study_counts(node.database, first_job.study_id).others == 3 + 2)
    wait_until(
        lambda: {job["State"] for job in archive.request_json("/jobs?expand")} == {"Success"}
    )
    assert len(node.wait_until_idle(2)) == 2
    modality_counts = Counter(instance.Modality for instance in archive.download_datasets())
    assert modality_counts == {"CT": 5, "SR": 1, "OT": 1}
