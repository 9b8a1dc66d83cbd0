"""Parses DA and TM values (PS3.5 section 6.2), with or without the separators of ACR-NEMA."""

import re
from datetime import date

_DATE_PATTERN = re.compile(
    r"(?P<year>[12]\d{3})(?P<separator>[./-]?)(?P<month>\d\d)(?P=separator)(?P<day>\d\d)", re.ASCII
)
# The groups are hours, minutes, seconds and the fraction. All but the first are optional.
_TIME_PATTERN = re.compile(
    r"([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-5]\d)(?:(\.\d{1,6})\d*)?)?)?", re.ASCII
)


def parse_dicom_date(value: str) -> date | None:
    """Parse a date that starts with the year, or return None if `value` is not such a date.

    Other orders are rejected because they are ambiguous: 03/04/1999 can be in March or in April.
    """
    match = _DATE_PATTERN.fullmatch(value.strip())
    if match is None:
        return None
    try:
        return date(int(match["year"]), int(match["month"]), int(match["day"]))
    except ValueError:
        return None


def normalize_dicom_time(value: str) -> str:
    """Return `value` as HHMMSS.FFFFFF with only the components it has, or "" if it is invalid."""
    match = _TIME_PATTERN.fullmatch(value)
    return "".join(match.groups("")) if match else ""


def parse_seconds_since_midnight(value: str) -> int | None:
    """Return the whole seconds since midnight of the time `value`, or None if it is invalid."""
    normalized_time = normalize_dicom_time(value)
    if not normalized_time:
        return None
    digits = normalized_time.ljust(6, "0")
    return int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:6])
