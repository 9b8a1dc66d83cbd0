"""Tests the final state of the job for each kind of topogram, in a running node."""

from unittest.mock import patch

import numpy as np
import pytest
from pydicom import uid
from structlog.testing import capture_logs

from tests.support.bundles import copy_demo_bundle
from tests.support.images import (
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
    transcode_image,
)
from tests.support.polling import wait_until
from toponode.worker.loop import WorkerLoop
from toponode_db.reasons import ReasonCode
from toponode_model.classifier import Classifier
from toponode_model.enums import View


@pytest.mark.process
def test_node_sends_two_reports_into_each_topograms_study(node, pacs):
    images = [create_topogram(label) for label in ("none", "small", "large")]

    node.configure(pacs.build_destination_settings()).start().send(*images)

    results = [(job.result.verdict, job.result.size) for job in node.wait_until_idle(3)]
    assert results == [("no_polyp_found", None), ("polyp_found", "small"), ("polyp_found", "large")]
    expected_reports = [
        (modality, image.PatientID, image.StudyInstanceUID)
        for image in images
        for modality in ("SR", "OT")
    ]
    stored_reports = [
        (report.Modality, report.PatientID, report.StudyInstanceUID) for report in pacs.stored
    ]
    assert stored_reports == expected_reports
    assert node.stop() == 0
    assert "Phantom^" not in node.log


def test_worker_records_reason_for_invalid_image_then_continues(node, pacs):
    valid_image = create_topogram("large")
    invalid_images_by_reason = {
        "cannot be decoded": create_topogram(PixelData=bytes(64)),
        "no Pixel Data": create_topogram(PixelData=None),
        "Study Instance UID": create_topogram(StudyInstanceUID=None),
        "blank": copy_with_attributes(create_topogram(), np.zeros((400, 400), np.int16)),
        "too short": copy_with_attributes(
            create_topogram(), valid_image.pixel_array[100:116, 100:116]
        ),
    }

    node.configure(pacs.build_destination_settings()).start().send(
        *invalid_images_by_reason.values(), valid_image
    )

    *invalid_jobs, valid_job = node.wait_until_idle(6)
    for expected_reason, job in zip(invalid_images_by_reason, invalid_jobs, strict=True):
        assert expected_reason in job.reason
        assert expected_reason in node.log
    outcomes = [job.result.verdict if job.result else job.state for job in invalid_jobs]
    assert outcomes == ["failed", "failed", "failed", "not_assessed", "not_assessed"]
    assert valid_job.result.verdict == "polyp_found"


def test_worker_skips_lateral_or_duplicate_image(node, tmp_path):
    phantom_study = create_phantom_study()
    frontal = phantom_study.scan_topogram()
    lateral = phantom_study.scan_topogram(view=View.LATERAL)
    transcoded_duplicate = transcode_image(frontal, uid.JPEGLosslessSV1, tmp_path)
    duplicate_with_new_uid = copy_with_attributes(frontal, SOPInstanceUID="2.25.1")

    node.start().send(frontal, lateral, transcoded_duplicate, duplicate_with_new_uid)

    jobs = node.wait_until_idle(4)
    assert [job.state for job in jobs] == ["done", "skipped", "skipped", "skipped"]
    assert jobs[1].reason_code == ReasonCode.OTHER_VIEW
    assert "lateral" in jobs[1].reason
    assert jobs[2].reason_code == ReasonCode.SAME_PIXELS
    assert "Job 1" in jobs[2].reason


def test_held_job_is_classified_after_release(node):
    node.start().send(create_topogram(StudyDescription="CT chest"))
    assert node.wait_until_idle(1)[0].state == "held"
    assert "queue release" in node.log

    node.run_command("queue", "release", 1)

    assert node.wait_until_idle(1)[0].state == "done"


def test_conflicting_image_withholds_earlier_reports_until_release(node, pacs):
    pacs.stop()  # The reports must still be undelivered when the conflicting images arrive.
    earlier_images = [create_topogram() for _ in range(3)]
    node.configure(pacs.build_destination_settings()).start().send(*earlier_images)
    wait_until(lambda: len([job for job in node.list_jobs() if job.deliveries]) == 3)

    node.send(
        copy_with_attributes(earlier_images[0], earlier_images[0].pixel_array + 1),
        copy_with_attributes(earlier_images[1], PatientID="OTHER"),
        create_topogram(StudyInstanceUID=earlier_images[2].StudyInstanceUID),
    )

    jobs = node.wait_until_idle(6)
    earlier_jobs = jobs[:3]
    conflicting_jobs = jobs[3:]
    assert {delivery.state for job in earlier_jobs for delivery in job.deliveries} == {"withheld"}
    assert {job.state for job in conflicting_jobs} == {"held"}
    assert "with other pixels" in conflicting_jobs[0].reason
    assert "Study Instance UID under another" in conflicting_jobs[1].reason
    assert "Study Instance UID under another" in conflicting_jobs[2].reason

    pacs.start()
    assert "still withheld" in node.run_command("queue", "retry", 1, expect_success=False).stderr
    node.run_command("queue", "release", 1, 5)

    node.wait_until_idle(6)
    first_patient_id = earlier_images[0].PatientID
    reported_patient_ids = [report.PatientID for report in pacs.stored]
    assert reported_patient_ids == [first_patient_id, first_patient_id, "OTHER", "OTHER"]


def test_serve_refuses_data_directory_of_running_node(node):
    node.start()

    second_serve = node.run_command_in_subprocess("serve", expect_success=False)

    assert "Another `toponode serve`" in second_serve.stderr


def test_held_job_shows_new_dispute_in_its_reason(node):
    chest_image = create_topogram(StudyDescription="CT chest")
    other_patient_image = create_topogram(StudyInstanceUID=chest_image.StudyInstanceUID)

    node.start().send(chest_image, other_patient_image)

    for job in node.wait_until_idle(2):
        assert "another patient" in job.reason


def test_worker_classifies_corrected_resend(node):
    large_polyp_image = create_topogram("large")
    small_polyp_image = create_topogram("small")
    wrong_spacing_image = copy_with_attributes(
        large_polyp_image, PixelSpacing=[0.1, 0.1], SOPInstanceUID="2.25.1"
    )
    truncated_image = copy_with_attributes(
        small_polyp_image, PatientID=None, StudyInstanceUID=None, PixelData=None
    )

    node.start().send(wrong_spacing_image, truncated_image, large_polyp_image, small_polyp_image)

    sizes = [job.result.size if job.result else None for job in node.wait_until_idle(4)]
    assert sizes == [None, None, "large", "small"]


def test_resend_releases_held_job_once_settings_accept_its_study(node):
    chest_image = create_topogram(StudyDescription="CT chest")
    node.start().send(chest_image)
    node.stop()

    node.configure(studies="all").start().send(chest_image)

    assert node.wait_until_idle(1)[0].state == "done"


def test_wrong_character_set_never_alters_patient_name_or_id(node, pacs):
    utf8_name = "ÖZTÜRK^ŞEKİL".encode()
    undeclared_utf8_image = create_topogram(PatientName=utf8_name)
    invalid_utf8_image = create_topogram(SpecificCharacterSet="ISO_IR 192", PatientID=b"\xc5S1234")

    node.configure(pacs.build_destination_settings()).start().send(
        undeclared_utf8_image, invalid_utf8_image
    )

    _, invalid_utf8_job = node.wait_until_idle(2)
    assert "character set" in invalid_utf8_job.reason
    structured_report_bytes, capture_bytes = pacs.offered
    assert utf8_name in structured_report_bytes
    assert utf8_name in capture_bytes


def test_worker_logs_the_runtime_of_each_bundle(site, tmp_path):
    settings = site.configure(model={"shadow": copy_demo_bundle(tmp_path / "shadow")}).settings

    def create_classifier(bundle, _):
        classifier = Classifier(bundle, "onnx")
        classifier.runtime.name = f"runtime of {bundle.manifest.name}"
        return classifier

    with patch("toponode.worker.loop.Classifier", create_classifier), capture_logs() as events:
        WorkerLoop(settings, lambda: "worker").close()

    runtimes = {event["role"]: event["runtime"] for event in events if "runtime" in event}
    assert runtimes == {"primary": "runtime of demo", "shadow": "runtime of shadow"}
