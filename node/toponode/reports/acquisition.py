"""Reads a topogram's patient position, acquisition time and UTC offset."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone

from pydicom import Dataset

from toponode_model.dicom import get_text
from toponode_model.utils.dates import normalize_dicom_time, parse_dicom_date

# PS3.3 C.7.3.1.1.2: the first two letters say only which end enters the scanner first.
_PATIENT_POSITION_PATTERN = re.compile(r"[HFLRAP]F(S|P|DR|DL)")
_POSITION_NAMES = {"S": "supine", "P": "prone", "DR": "right decubitus", "DL": "left decubitus"}
_UTC_OFFSET_PATTERN = re.compile(r"([+-]?)(\d\d):?([0-5]\d)", re.ASCII)
_MIN_UTC_OFFSET = timedelta(hours=-12)  # PS3.5 6.2, DT.
_MAX_UTC_OFFSET = timedelta(hours=14)
# A DT value: YYYYMMDD, the time of day, and an optional UTC offset.
_DATE_TIME_PATTERN = re.compile(r".{8}(?P<time>[^+-]*)(?P<offset>.*)", re.DOTALL)
_HOURS_AND_MINUTES_LENGTH = len("HHMM")


def get_patient_position(source: Dataset) -> str | None:
    """Return "supine", "prone" or a decubitus, or None if Patient Position is not recognized."""
    match = _PATIENT_POSITION_PATTERN.fullmatch(get_text(source, "PatientPosition").upper())
    return _POSITION_NAMES[match[1]] if match else None


def get_report_utc_offset(header: Dataset) -> timezone:
    """Return the UTC offset for a report that copies Study Date and Study Time from `header`.

    If `header` declares no offset, the scanner is assumed to be in the node's time zone. The
    offset is then the one of the study's date, so that all of the study's reports share it.
    """
    if declared_offset := _get_declared_utc_offset(header):
        return declared_offset
    study_date = parse_dicom_date(get_text(header, "StudyDate")) or date.today()
    study_time = _parse_time(normalize_dicom_time(get_text(header, "StudyTime")) or "12")
    local_offset = datetime.combine(study_date, study_time).astimezone().utcoffset() or timedelta()
    return timezone(timedelta(minutes=round(local_offset / timedelta(minutes=1))))


def format_acquisition_time(source: Dataset, utc_offset: timezone | None = None) -> str | None:
    """Return the acquisition time of `source` as HH:MM or HH:MM:SS, or None if it has none.

    A time with a known UTC offset is converted to `utc_offset`, which defaults to the offset
    that `source` declares.
    """
    source_offset = _get_declared_utc_offset(source)
    date_time_digits, date_time_offset = _split_acquisition_date_time(source)
    candidates = (
        (get_text(source, "AcquisitionTime"), source_offset),
        (date_time_digits, date_time_offset or source_offset),
        (get_text(source, "ContentTime"), source_offset),
        (get_text(source, "SeriesTime"), source_offset),
    )
    for value, value_offset in candidates:
        digits = normalize_dicom_time(value)[:6]
        if len(digits) < _HOURS_AND_MINUTES_LENGTH:
            continue
        acquired_at = datetime.combine(date(2000, 1, 1), _parse_time(digits), value_offset or UTC)
        target_offset = utc_offset or source_offset
        if value_offset and target_offset:
            acquired_at = acquired_at.astimezone(target_offset)
        has_seconds = len(digits) > _HOURS_AND_MINUTES_LENGTH
        return f"{acquired_at:%H:%M:%S}" if has_seconds else f"{acquired_at:%H:%M}"
    return None


def _get_declared_utc_offset(source: Dataset) -> timezone | None:
    """Return Timezone Offset From UTC, or else the offset within Acquisition DateTime."""
    declared_offset = _parse_utc_offset(get_text(source, "TimezoneOffsetFromUTC"))
    return declared_offset or _split_acquisition_date_time(source)[1]


def _split_acquisition_date_time(source: Dataset) -> tuple[str, timezone | None]:
    match = _DATE_TIME_PATTERN.fullmatch(get_text(source, "AcquisitionDateTime"))
    if not match:
        return "", None
    return match["time"], _parse_utc_offset(match["offset"])


def _parse_utc_offset(value: str) -> timezone | None:
    """Parse `+HHMM` or `-HHMM`. Some scanners write a colon, or omit the plus sign."""
    match = _UTC_OFFSET_PATTERN.fullmatch(value)
    if not match:
        return None
    sign, hours, minutes = match.groups()
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    if sign == "-":
        offset = -offset
    return timezone(offset) if _MIN_UTC_OFFSET <= offset <= _MAX_UTC_OFFSET else None


def _parse_time(digits: str) -> time:
    return datetime.strptime(digits[:6].ljust(6, "0"), "%H%M%S").time()
