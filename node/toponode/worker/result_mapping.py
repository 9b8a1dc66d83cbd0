"""Converts the model's values to the database's records."""

from pydicom import Dataset

from toponode.reports.acquisition import get_patient_position
from toponode.reports.report_input import SourceImage
from toponode.reports.report_text import format_source_label
from toponode_db.records import Pixels, Result
from toponode_model.assessment import Assessment
from toponode_model.classifier import Classifier
from toponode_model.dicom import get_scanner_name, get_text
from toponode_model.enums import Verdict


def build_pixel_record(image: SourceImage) -> Pixels:
    """Build the record by which the queue recognizes the same pixels in another job.

    A blank or de-identified image does not identify its patient, so it opens no dispute.
    """
    topogram = image.topogram
    is_deidentified = get_text(image.source, "PatientIdentityRemoved").upper() == "YES"
    is_identifying = not (topogram.is_blank or is_deidentified)
    return Pixels(topogram.pixel_digest, topogram.view, is_identifying)


def build_result(classifier: Classifier, source: Dataset, assessment: Assessment) -> Result:
    """Build the stored result of `source`, with the bundle and the runtime that produced it."""
    manifest = classifier.manifest
    runtime = assessment.runtime or classifier.runtime.name
    scores = assessment.probabilities
    attention = assessment.attention if assessment.verdict is Verdict.POLYP_FOUND else None
    return Result(
        verdict=assessment.verdict.value,
        reason=assessment.reason,
        size=assessment.size,
        probabilities={label.value: score for label, score in scores.items()} if scores else None,
        distance=assessment.distance,
        image_label=format_source_label(source),
        bundle=manifest.name,
        bundle_checksum=manifest.checksum,
        graph_checksum=classifier.get_graph_checksum(runtime),
        runtime=runtime,
        validated=manifest.is_validated_for(get_scanner_name(source)),
        position=get_patient_position(source),
        attention=attention.as_json() if attention else None,
        is_partial=assessment.is_partial,
        fingerprint=manifest.fingerprint,
    )
