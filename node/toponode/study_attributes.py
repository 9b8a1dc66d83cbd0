"""Converts between a DICOM header and the patient and study attributes that the queue stores."""

import contextlib

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR, keyword_for_tag

from toponode_db.records import Study
from toponode_model.dicom import get_text

_MAX_TEXT_LENGTH = 256  # The longest conformant value of these attributes has 194 characters.

# The attributes that an operator or a later image can correct.
_CORRECTABLE_KEYWORDS = "PatientID", "IssuerOfPatientID", "PatientName", "AccessionNumber"
STUDY_KEYWORDS = *_CORRECTABLE_KEYWORDS, "StudyInstanceUID", "StudyDate", "StudyDescription"

# Maps a correctable attribute to the attributes that are omitted from a report once it has been
# corrected, because they may still describe the former patient or order.
_DEPENDENT_KEYWORDS = {
    "PatientID": ("PatientBirthDate", "PatientSex", "IssuerOfPatientIDQualifiersSequence"),
    "AccessionNumber": ("RequestAttributesSequence", "RequestedProcedureID"),
}


def get_truncated_text(header: Dataset, keyword: str) -> str:
    """Return an attribute's text as the queue stores it: truncated, and without NUL characters."""
    return get_text(header, keyword)[:_MAX_TEXT_LENGTH].replace("\0", "")


def read_study_attributes(header: Dataset, sender: str) -> Study:
    """Return the patient and study attributes of `header`, as sent by the AE title `sender`."""
    return Study(
        sender=sender,
        study_instance_uid=get_truncated_text(header, "StudyInstanceUID"),
        patient_id=get_truncated_text(header, "PatientID"),
        issuer_of_patient_id=get_truncated_text(header, "IssuerOfPatientID"),
        patient_name=get_truncated_text(header, "PatientName"),
        accession_number=get_truncated_text(header, "AccessionNumber"),
        study_date=get_truncated_text(header, "StudyDate"),
        study_description=get_truncated_text(header, "StudyDescription"),
    )


def find_corrected_attributes(study: Study, source: Dataset) -> dict[str, str]:
    """Return the correctable values of `study` that differ from those of `source`, by keyword."""
    values = _get_values_by_keyword(study)
    return {
        keyword: values[keyword]
        for keyword in _CORRECTABLE_KEYWORDS
        if get_truncated_text(source, keyword) != values[keyword]
    }


def build_corrected_header(study: Study, source: Dataset | None) -> Dataset:
    """Return the header that supplies a report's patient and study attributes.

    This is the header of the image `source` with the current values of `study`, or `source` itself
    if none differs. If retention has removed the image, it has only the attributes of `study`.
    """
    if source is None:
        header = Dataset()
        new_values = _get_values_by_keyword(study)
    else:
        new_values = find_corrected_attributes(study, source)
        if not new_values:
            return source
        header = _copy_unaffected_attributes(source, set(new_values))
    for keyword, value in new_values.items():
        vr = dictionary_VR(keyword)
        header.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    return header


def _get_values_by_keyword(study: Study) -> dict[str, str]:
    return {
        "StudyInstanceUID": study.study_instance_uid,
        "PatientID": study.patient_id,
        "IssuerOfPatientID": study.issuer_of_patient_id,
        "PatientName": study.patient_name,
        "AccessionNumber": study.accession_number,
        "StudyDate": study.study_date,
        "StudyDescription": study.study_description,
    }


def _copy_unaffected_attributes(source: Dataset, corrected_keywords: set[str]) -> Dataset:
    """Copy the standard attributes of `source` that no correction affects, except Pixel Data."""
    omitted_keywords = {"PixelData", *corrected_keywords}
    for keyword in corrected_keywords:
        omitted_keywords.update(_DEPENDENT_KEYWORDS.get(keyword, ()))
    header = Dataset()
    for tag in list(source.keys()):
        keyword = keyword_for_tag(tag)  # Empty for a private tag.
        if keyword and keyword not in omitted_keywords:
            with contextlib.suppress(Exception):  # pydicom parses an element on first access.
                header.add(source[tag])
    return header
