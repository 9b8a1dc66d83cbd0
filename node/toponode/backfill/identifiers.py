"""Builds the identifiers of Study Root queries and retrieves (PS3.4 C.6.2).

No query requests the patient's name.
"""

import re

from pydicom import Dataset

from toponode.backfill.date_range import DateRange
from toponode.errors import NodeError

_STUDY_RETURN_KEYS = (
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "PatientID",  # Needed to skip the studies of a patient who has opted out.
    "IssuerOfPatientID",
    "StudyDescription",
    "ProcedureCodeSequence",
    # This must not become a matching key. Orthanc applies its match limit before it filters by
    # modality, so a truncated result would be shorter than the limit, and would go undetected.
    "ModalitiesInStudy",
    "NumberOfStudyRelatedSeries",
    "NumberOfStudyRelatedInstances",
)
_SERIES_RETURN_KEYS = (
    "SeriesInstanceUID",
    "Modality",
    "SeriesDescription",
    "ProtocolName",
    "PerformedProcedureStepDescription",
    "RequestAttributesSequence",
    "NumberOfSeriesRelatedInstances",
)
_IMAGE_RETURN_KEYS = ("SOPInstanceUID", "SOPClassUID", "ImageType", "NumberOfFrames")


def build_date_query(date_range: DateRange) -> Dataset:
    """Return a query for the studies in `date_range`."""
    return _build_identifier(
        "STUDY",
        _STUDY_RETURN_KEYS,
        StudyDate=date_range.study_date_key,
        StudyTime=date_range.study_time_key,
    )


def build_accession_query(accession_number: str) -> Dataset:
    """Return a query that matches at least the studies with `accession_number`.

    DICOM cannot escape an asterisk or a backslash, so the wildcard "?" replaces each. The caller
    must compare the accession number of each match.
    """
    if not accession_number or not accession_number.isprintable():
        raise NodeError(
            f"--accession {accession_number!r} is not an accession number. "
            "Give a value that is not empty and has only printable characters."
        )
    matching_value = re.sub(r"[*\\]", "?", accession_number)
    query = _build_identifier("STUDY", _STUDY_RETURN_KEYS, AccessionNumber=matching_value)
    if not matching_value.isascii():
        query.SpecificCharacterSet = "ISO_IR 192"
    return query


def build_series_query(study_uid: str) -> Dataset:
    """Return a query for the series of one study."""
    return _build_identifier("SERIES", _SERIES_RETURN_KEYS, StudyInstanceUID=study_uid)


def build_image_query(study_uid: str, series_uid: str) -> Dataset:
    """Return a query for the images of one series."""
    return _build_identifier(
        "IMAGE", _IMAGE_RETURN_KEYS, StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid
    )


def build_retrieve_identifier(
    study_uid: str, series_uid: str, image_uid: str | None = None
) -> Dataset:
    """Return the identifier that retrieves one image, or the whole series without `image_uid`."""
    level = "SERIES"
    matching_keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
    if image_uid is not None:
        level = "IMAGE"
        matching_keys["SOPInstanceUID"] = image_uid
    assert all(matching_keys.values())  # An empty key would match everything.
    return _build_identifier(level, (), **matching_keys)


def _build_identifier(level: str, return_keys: tuple[str, ...], **matching_keys: str) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    for keyword, value in (dict.fromkeys(return_keys) | matching_keys).items():
        setattr(identifier, keyword, value)
    return identifier
