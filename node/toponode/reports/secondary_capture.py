"""Builds the Secondary Capture, which shows a study's result as an image."""

import numpy as np
from highdicom import CoordinateSystemNames, PhotometricInterpretationValues
from highdicom.sc import ConversionTypeValues, SCImage
from PIL import Image
from pydicom import Dataset

from toponode.reports import report_text
from toponode.reports.capture_layout import draw_result_page, draw_withdrawal_page
from toponode.reports.encoding import build_dataset
from toponode.reports.instance import build_contributing_equipment, complete_instance
from toponode.reports.patient_study import get_instance_uids
from toponode.reports.report_input import ReportInput, Revision
from toponode_model.dicom import get_text
from toponode_model.manifest import Manifest

_SERIES_NUMBER = 9002
_MAX_COMMENT_LENGTH = 10240  # PS3.5 6.2, LT.


def build_result_capture(report_input: ReportInput, patient_study: Dataset) -> SCImage:
    """Build the capture that shows the study's result above its topograms."""
    page = draw_result_page(report_input)
    capture = _build_capture(page, report_input.revision, patient_study, report_input.manifest)
    capture.ImageComments = report_text.format_full_text(report_input)[:_MAX_COMMENT_LENGTH]
    if sources := report_input.sources:
        capture.SourceImageSequence = [
            build_dataset(
                ReferencedSOPClassUID=uids.sop_class_uid,
                ReferencedSOPInstanceUID=uids.sop_instance_uid,
            )
            for uids in map(get_instance_uids, sources)
        ]
    # The rendered text identifies no patient, so Burned In Annotation (PS3.3 C.7.6.1) depends only
    # on the topograms. It is omitted if their values are inconclusive.
    declared_values = {get_text(source, "BurnedInAnnotation").upper() for source in sources}
    if "YES" in declared_values:
        capture.BurnedInAnnotation = "YES"
    elif declared_values <= {"NO"}:
        capture.BurnedInAnnotation = "NO"
    return capture


def build_withdrawal_capture(revision: Revision, patient_study: Dataset) -> SCImage:
    """Build the capture that says "Result withdrawn". It shows no topogram."""
    capture = _build_capture(draw_withdrawal_page(revision), revision, patient_study, manifest=None)
    capture.ImageComments = " ".join(report_text.format_withdrawal_summary(revision).split())
    capture.BurnedInAnnotation = "NO"
    return capture


def _build_capture(
    page: Image.Image, revision: Revision, patient_study: Dataset, manifest: Manifest | None
) -> SCImage:
    capture = SCImage(
        pixel_array=np.asarray(page),
        photometric_interpretation=PhotometricInterpretationValues.RGB,
        bits_allocated=8,
        coordinate_system=CoordinateSystemNames.PATIENT,
        patient_orientation=("L", "F"),  # Required by highdicom, and emptied below.
        study_instance_uid=patient_study.StudyInstanceUID,
        series_instance_uid=revision.capture_series_uid,
        series_number=_SERIES_NUMBER,
        series_description=report_text.CAPTURE_SERIES_DESCRIPTION,
        sop_instance_uid=revision.derive_uid("sc"),
        instance_number=revision.instance_number,
        manufacturer=report_text.PRODUCT_NAME,
        contributing_equipment=build_contributing_equipment(manifest),
    )
    # The page as a whole has no orientation. Each topogram has its own orientation markers.
    capture.PatientOrientation = []
    capture.ConversionType = ConversionTypeValues.WSD.value
    capture.BodyPartExamined = "COLON"
    capture.DerivationDescription = report_text.format_provenance(manifest)
    complete_instance(capture, patient_study, revision.content_time)
    return capture
