"""Implements `doctor --send`: sends a phantom study with its reports to one destination."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime

from pydicom import Dataset
from pydicom.filewriter import correct_ambiguous_vr
from pynetdicom import evt

from toponode.delivery import commitment
from toponode.delivery.clients import create_client
from toponode.delivery.cstore import CStoreClient
from toponode.errors import NodeError
from toponode.reports import report_text
from toponode.reports.build import build_reports
from toponode.reports.encoding import build_dataset, create_uid, encode_instance
from toponode.reports.report_input import (
    ImageResult,
    ReportInput,
    Revision,
    SourceImage,
    StudyResult,
)
from toponode.settings.enums import Role
from toponode.settings.schema import Destination, DicomDestination, Settings
from toponode.worker.result_mapping import build_result
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.records import TEST_PATIENT_ID, Report
from toponode_db.report_kind import ReportKind
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
from toponode_model.enums import Label
from toponode_model.phantom.scanner import UNSEEN_SEED, PhantomStudy
from toponode_model.topogram import read_topogram

TEST_PATIENT_NAME = "TOPONODE TEST^NOT A PATIENT"
COMMITMENT_TIMEOUT_SECONDS = 30.0
_OBJECT_NAMES = {ReportKind.TOPOGRAM: "topogram", "sr": "SR", "sc": "capture"}
_SERIES_DESCRIPTIONS = {
    "sr": report_text.SR_SERIES_DESCRIPTION,
    "sc": report_text.CAPTURE_SERIES_DESCRIPTION,
}


def send_test_study(
    database: Database, settings: Settings, actor: str, destination_name: str
) -> Iterator[str]:
    """Send the test study, and yield a progress message for the operator after each step."""
    destination = _get_destination(settings, destination_name)
    topograms = _create_test_topograms()
    report_input = _classify_with_demo_bundle(topograms)
    instances = [
        encode_instance(ReportKind.TOPOGRAM, correct_ambiguous_vr(topogram, is_little_endian=True))
        for topogram in topograms
    ]
    instances += [item for item in build_reports(report_input) if item.kind in destination.reports]
    study_uid = topograms[0].StudyInstanceUID
    audit.record_standalone_event(
        database, actor, "test.sent", destination=destination_name, study=study_uid
    )
    handlers: list[evt.EventHandlerType] = [
        (evt.EVT_N_EVENT_REPORT, commitment.handle_commitment_result, [database])
    ]
    with closing(create_client(destination, settings.listen.ae_title, handlers)) as client:
        yield (
            f"The test patient is {TEST_PATIENT_NAME}, with Patient ID {TEST_PATIENT_ID}.\n"
            f"To remove it afterwards, delete that patient at {destination_name}; the study's UID "
            f"is {study_uid}. The node keeps nothing of it, even if it is forwarded back."
        )
        for instance in instances:
            client.send(instance)
            yield f"{destination_name} stored the {_OBJECT_NAMES[instance.kind]}."
        if isinstance(destination, DicomDestination) and destination.commitment:
            assert isinstance(client, CStoreClient)
            _wait_for_commitment(database, client, instances, destination_name)
            yield f"{destination_name} has committed to all {len(instances)}."
    series_names = " and ".join(f'"{_SERIES_DESCRIPTIONS[kind]}"' for kind in destination.reports)
    headline = report_text.format_study_headline(report_input.study)
    yield (
        "In the viewer, open today's study of that patient. Beside two topograms of a phantom, "
        f'look for {series_names}, headed "{headline}".'
    )


def _get_destination(settings: Settings, name: str) -> Destination:
    for destination in settings.destinations:
        if destination.name == name:
            return destination
    names = ", ".join(destination.name for destination in settings.destinations) or "none"
    raise NodeError(f"There is no destination {name}. The settings have: {names}.")


def _create_test_topograms() -> list[Dataset]:
    """Create a phantom's two topograms, dated now, under the test patient and new UIDs."""
    topograms = PhantomStudy(Label.LARGE, 2, UNSEEN_SEED).scan_topograms()
    now = datetime.now()
    study_attributes = {
        "PatientName": TEST_PATIENT_NAME,
        "PatientID": TEST_PATIENT_ID,
        "AccessionNumber": TEST_PATIENT_ID,
        "StudyDescription": "TEST, not a patient: CT colonography phantom",
        "StudyInstanceUID": create_uid(),
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
        "AcquisitionDate": f"{now:%Y%m%d}",
    }
    for topogram in topograms:
        topogram.update(
            build_dataset(
                **study_attributes, SeriesInstanceUID=create_uid(), SOPInstanceUID=create_uid()
            )
        )
    return topograms


def _classify_with_demo_bundle(sources: Sequence[Dataset]) -> ReportInput:
    """Classify `sources` with the demo bundle, since a site's model would not assess phantoms."""
    classifier = Classifier(open_bundle(), "onnx")
    images = [SourceImage(source, read_topogram(source)) for source in sources]
    assessments = classifier.assess([image.topogram for image in images])
    image_results = [
        ImageResult(build_result(classifier, image.source, assessment), image)
        for image, assessment in zip(images, assessments, strict=True)
    ]
    study = StudyResult([image_result.result for image_result in image_results])
    return ReportInput(study, image_results, classifier.manifest, Revision(header=sources[0]))


def _wait_for_commitment(
    database: Database, client: CStoreClient, instances: Sequence[Report], destination_name: str
) -> None:
    """Request storage commitment, and raise NodeError unless every instance is committed.

    The response may go to the running node, so it is read from the audit trail.
    """
    transaction_uid = commitment.create_test_transaction_uid()
    references = [(instance.sop_class_uid, instance.sop_instance_uid) for instance in instances]
    client.request_commitment(transaction_uid, references)
    deadline = time.monotonic() + COMMITMENT_TIMEOUT_SECONDS
    while (committed_uids := commitment.find_test_result(database, transaction_uid)) is None:
        if time.monotonic() > deadline:
            if database.backend.is_node_running(Role.RECEIVER):
                remedy = "Configure the node's address there."
            else:
                remedy = "Start the node, which receives the response."
            raise NodeError(
                f"{destination_name} did not answer the request for commitment. {remedy}"
            )
        time.sleep(0.1)
    if missing_uids := {instance.sop_instance_uid for instance in instances} - committed_uids:
        raise NodeError(
            f"{destination_name} refused storage commitment for {len(missing_uids)} of "
            f"{len(instances)} instances. See its log."
        )
