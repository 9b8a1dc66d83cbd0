"""Reads the scanner, site, study date and patient demographics from a DICOM header."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from typing import Self

from pydicom import Dataset

from toponode_model.dicom import get_scanner_name, get_text
from toponode_model.evaluation_record import Origin
from toponode_model.utils.dates import parse_dicom_date

_MAX_SITE_COUNT = 10
_MAX_SITE_NAME_LENGTH = 64
_DAYS_PER_YEAR = 365.25


@dataclass(frozen=True)
class ImageMetadata:
    """The header attributes by which a cohort is described and divided into subgroups."""

    scanner: str = ""
    site: str = ""  # Institution Name.
    study_date: date | None = None
    age_years: int | None = None
    sex: str = ""

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        """Read the attributes from `header`. A missing attribute gives an empty value."""
        study_date = parse_dicom_date(get_text(header, "StudyDate"))
        return cls(
            get_scanner_name(header),
            get_text(header, "InstitutionName")[:_MAX_SITE_NAME_LENGTH],
            study_date,
            _get_age_years(header, study_date) or None,  # De-identification can set it to 0.
            get_text(header, "PatientSex").upper()[:1],
        )


def _get_age_years(header: Dataset, study_date: date | None) -> int | None:
    """Return Patient's Age, or else the age that follows from Patient's Birth Date."""
    if match := re.fullmatch(r"(\d{1,3}) ?Y?", get_text(header, "PatientAge").upper()):
        return int(match[1])
    birth_date = parse_dicom_date(get_text(header, "PatientBirthDate"))
    if study_date and birth_date:
        return int((study_date - birth_date).days / _DAYS_PER_YEAR)
    return None


def summarize_origin(image_metadata: Collection[ImageMetadata]) -> Origin:
    """Return the sites of the images, and the months of the first and the last study."""
    site_names = sorted({metadata.site for metadata in image_metadata if metadata.site})
    study_dates = sorted(metadata.study_date for metadata in image_metadata if metadata.study_date)
    first_and_last_dates = study_dates[:1] + study_dates[-1:]
    return Origin(
        sites=tuple(site_names[:_MAX_SITE_COUNT]),
        months=tuple(f"{study_date:%Y-%m}" for study_date in first_and_last_dates),
    )
