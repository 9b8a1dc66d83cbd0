"""Extracts a report's patient and study attributes from a source that may be malformed.

Only the attributes that an archive files a report by, or that a viewer labels it with, are copied.
Errors in the rest of the source's header therefore cannot invalidate a report.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.datadict import dictionary_description
from pydicom.uid import CTImageStorage

from toponode.reports import value_sanitizer
from toponode.reports.character_set import set_character_set
from toponode.reports.encoding import build_dataset
from toponode_db.records import OfferedReport, Report
from toponode_model.dicom import get_sequence_items, get_text, get_text_values
from toponode_model.errors import ImageError
from toponode_model.utils.dates import normalize_dicom_time

type _Sanitizers = Mapping[str, Callable[[str], str]]

# Looser than PS3.5 9.1, because archives accept a UID with a leading zero in a component.
_UID_PATTERN = re.compile(r"[0-9][0-9.]{0,63}")
_UNIVERSAL_ENTITY_ID_TYPES = ("DNS", "EUI64", "ISO", "URI", "UUID", "X400", "X500")


def _validate_identifier(value: str) -> str:
    """Return `value` unchanged, even if it is invalid: a repair could match another patient."""
    if "\N{REPLACEMENT CHARACTER}" in value:
        raise ImageError(
            "The image's Patient ID or Accession Number cannot be decoded with its Specific "
            "Character Set, so a report could be filed under the wrong patient or order. "
            "Correct the sender's character set."
        )
    return value


def _sanitize_universal_entity_id_type(value: str) -> str:
    return value.upper() if value.upper() in _UNIVERSAL_ENTITY_ID_TYPES else ""


_TYPE_2_SANITIZERS: _Sanitizers = {
    "PatientName": value_sanitizer.sanitize_person_name,
    "PatientID": _validate_identifier,
    "PatientBirthDate": value_sanitizer.sanitize_date,
    "PatientSex": value_sanitizer.sanitize_sex,
    "StudyDate": value_sanitizer.sanitize_date,
    "StudyTime": normalize_dicom_time,
    "ReferringPhysicianName": value_sanitizer.sanitize_person_name,
    "StudyID": value_sanitizer.sanitize_short_string,
    "AccessionNumber": _validate_identifier,
}
_OPTIONAL_SANITIZERS: _Sanitizers = {
    "IssuerOfPatientID": value_sanitizer.sanitize_long_string,
    "StudyDescription": value_sanitizer.sanitize_long_string,
    "PatientAge": value_sanitizer.sanitize_age,
    "PatientSize": value_sanitizer.sanitize_quantity,
    "PatientWeight": value_sanitizer.sanitize_quantity,
}
_LOCAL_ENTITY_SANITIZERS: _Sanitizers = {
    "LocalNamespaceEntityID": value_sanitizer.sanitize_long_string
}
_UNIVERSAL_ENTITY_SANITIZERS: _Sanitizers = {
    "UniversalEntityID": value_sanitizer.sanitize_long_string,
    "UniversalEntityIDType": _sanitize_universal_entity_id_type,
}
_CODE_SANITIZERS: _Sanitizers = {
    "CodeValue": value_sanitizer.sanitize_code,
    "CodingSchemeDesignator": value_sanitizer.sanitize_code,
    "CodeMeaning": value_sanitizer.sanitize_long_string,
}


@dataclass(frozen=True)
class InstanceUids:
    """The UIDs that a reference to a SOP instance needs."""

    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str


type ReferencedInstance = InstanceUids | Report | OfferedReport


def get_instance_uids(source: Dataset) -> InstanceUids:
    """Return the UIDs of the topogram `source`. Raise ImageError if one is missing or invalid."""
    return InstanceUids(
        sop_class_uid=CTImageStorage,
        series_instance_uid=_get_required_uid(source, "SeriesInstanceUID"),
        sop_instance_uid=_get_required_uid(source, "SOPInstanceUID"),
    )


def build_patient_study_dataset(source: Dataset, report_text: str = "") -> Dataset:
    """Build the decoded and valid patient and study attributes of a report on `source`.

    The character set also covers `report_text`. The result shares no element with `source`. Raise
    ImageError if an archive could not file the report.
    """
    patient_study = _sanitize_present_attributes(source, _OPTIONAL_SANITIZERS)
    type_2_values = {
        keyword: sanitize(get_text(source, keyword))
        for keyword, sanitize in _TYPE_2_SANITIZERS.items()
    }
    sequences = {
        "IssuerOfPatientIDQualifiersSequence": _get_complete_items(
            source, "IssuerOfPatientIDQualifiersSequence", _UNIVERSAL_ENTITY_SANITIZERS
        )[:1],
        "IssuerOfAccessionNumberSequence": _get_accession_number_issuer(source),
        "ProcedureCodeSequence": _get_complete_items(
            source, "ProcedureCodeSequence", _CODE_SANITIZERS
        ),
        "RequestAttributesSequence": _get_requested_procedures(source),
    }
    patient_study.update(
        build_dataset(
            StudyInstanceUID=_get_required_uid(source, "StudyInstanceUID"),
            **type_2_values,
            **{keyword: sequence for keyword, sequence in sequences.items() if sequence},
        )
    )
    patient_study.update(_get_deidentification_attributes(source))
    set_character_set(patient_study, source, report_text)
    return patient_study


def _get_required_uid(source: Dataset, keyword: str) -> str:
    uid = get_text(source, keyword)
    if not _UID_PATTERN.fullmatch(uid):
        problem = "not a UID (at most 64 digits and dots)" if uid else "missing"
        raise ImageError(
            f"The image's {dictionary_description(keyword)} is {problem}, so an archive could not "
            "file a report on it. Send the scanner's original image."
        )
    return uid


def _get_accession_number_issuer(source: Dataset) -> list[Dataset]:
    """Return the issuer's local name, universal name or both (PS3.3 Table 10-17), as one item."""
    issuer = Dataset()
    for sanitizers in (_LOCAL_ENTITY_SANITIZERS, _UNIVERSAL_ENTITY_SANITIZERS):
        for item in _get_complete_items(source, "IssuerOfAccessionNumberSequence", sanitizers)[:1]:
            issuer.update(item)
    return [issuer] if issuer else []


def _get_requested_procedures(source: Dataset) -> list[Dataset]:
    """Return one item for each distinct valid Requested Procedure ID.

    The standard puts the ID in Request Attributes Sequence, and some scanners at the top level.
    """
    procedure_ids = dict.fromkeys(
        value_sanitizer.sanitize_code(get_text(item, "RequestedProcedureID"))
        for item in (*get_sequence_items(source, "RequestAttributesSequence"), source)
    )
    return [
        build_dataset(RequestedProcedureID=procedure_id)
        for procedure_id in procedure_ids
        if procedure_id and "\N{REPLACEMENT CHARACTER}" not in procedure_id
    ]


def _get_deidentification_attributes(source: Dataset) -> Dataset:
    """Return the source's claim of de-identification, which needs a method (PS3.3 C.7.1.1)."""
    attributes = Dataset()
    if get_text(source, "PatientIdentityRemoved").upper() == "YES":
        methods = map(
            value_sanitizer.sanitize_long_string, get_text_values(source, "DeidentificationMethod")
        )
        if method_names := [method for method in methods if method]:
            attributes.DeidentificationMethod = method_names
        if method_codes := _get_complete_items(
            source, "DeidentificationMethodCodeSequence", _CODE_SANITIZERS
        ):
            attributes.DeidentificationMethodCodeSequence = method_codes
        if attributes:
            attributes.PatientIdentityRemoved = "YES"
    if get_text(source, "LongitudinalTemporalInformationModified") == "MODIFIED":
        attributes.LongitudinalTemporalInformationModified = "MODIFIED"
    return attributes


def _get_complete_items(source: Dataset, keyword: str, sanitizers: _Sanitizers) -> list[Dataset]:
    """Return the items of sequence `keyword` that have every attribute in `sanitizers`.

    The items' other attributes are omitted.
    """
    sanitized_items = (
        _sanitize_present_attributes(item, sanitizers)
        for item in get_sequence_items(source, keyword)
    )
    return [item for item in sanitized_items if len(item) == len(sanitizers)]


def _sanitize_present_attributes(source: Dataset, sanitizers: _Sanitizers) -> Dataset:
    values = {
        keyword: sanitize(get_text(source, keyword)) for keyword, sanitize in sanitizers.items()
    }
    return build_dataset(**{keyword: value for keyword, value in values.items() if value})
