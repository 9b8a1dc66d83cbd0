"""Parses the dates that a user gives on the command line."""

import re
from datetime import date

from toponode.errors import NodeError
from toponode_model.utils.dates import parse_dicom_date

_YEAR_LAST_PATTERN = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})")


def parse_date_option(option_name: str, value: str) -> date:
    """Parse an ISO or DICOM date. Raises NodeError, which names `option_name`, for any other."""
    if parsed_date := parse_dicom_date(value):
        return parsed_date
    if match := _YEAR_LAST_PATTERN.fullmatch(value.strip()):
        first, second, year = (group.zfill(2) for group in match.groups())
        day_first = parse_dicom_date(year + second + first)
        month_first = parse_dicom_date(year + first + second)
        if day_first and month_first and day_first != month_first:
            raise NodeError(
                f"{option_name} {value} is ambiguous. "
                f"Write {_format_suggestion(day_first)}, or {_format_suggestion(month_first)}."
            )
    raise NodeError(f"{option_name} {value!r} is not a date. Write it as 2024-01-31 or 20240131.")


def _format_suggestion(suggested_date: date) -> str:
    return f"{suggested_date} for {suggested_date:%B} {suggested_date.day}"
