"""Builds the rejection note, which asks an archive to hide reports (IHE IOCM)."""

from collections.abc import Sequence
from datetime import datetime

from highdicom.ko import KeyObjectSelection, KeyObjectSelectionDocument
from pydicom import Dataset
from pydicom.sr.coding import Code

from toponode.reports import report_text
from toponode.reports.encoding import create_uid
from toponode.reports.instance import build_contributing_equipment, build_stubs, complete_instance
from toponode.reports.patient_study import ReferencedInstance

_SERIES_NUMBER = 9003
_DOCUMENT_TITLE = Code("113037", "DCM", "Rejected for Patient Safety Reasons")


def build_key_object_selection(
    rejected_instances: Sequence[ReferencedInstance], patient_study: Dataset, content_time: datetime
) -> KeyObjectSelectionDocument:
    """Build the TID 2010 document that lists `rejected_instances`."""
    stubs = build_stubs(rejected_instances, patient_study)
    note = KeyObjectSelectionDocument(
        evidence=stubs,
        content=KeyObjectSelection(
            _DOCUMENT_TITLE, stubs, description=report_text.REJECTION_DESCRIPTION
        ),
        series_instance_uid=create_uid(),
        series_number=_SERIES_NUMBER,
        series_description=report_text.REJECTION_SERIES_DESCRIPTION,
        sop_instance_uid=create_uid(),
        instance_number=1,
        manufacturer=report_text.PRODUCT_NAME,
        contributing_equipment=build_contributing_equipment(manifest=None),
    )
    note.ContinuityOfContent = "SEPARATE"
    # highdicom gives each reference a concept name, which TID 2010 forbids (rows 8 to 10).
    for item in note.ContentSequence:
        if "ReferencedSOPSequence" in item:
            del item.ConceptNameCodeSequence
    complete_instance(note, patient_study, content_time)
    return note
