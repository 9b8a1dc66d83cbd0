"""Formats values for display. The templates use these functions as Jinja filters."""

import re
from datetime import UTC, datetime

from markupsafe import Markup, escape

from toponode.reports import report_text
from toponode_db.records import Result
from toponode_db.report_kind import ReportKind
from toponode_model.enums import Label, Verdict
from toponode_model.utils.text import pluralize

_SECONDS_BY_AGE_UNIT = {"days": 86_400, "hours": 3600, "min": 60}  # The longest unit is first.
_REPORT_NAMES = {"sr": "Structured Report", "sc": "Secondary Capture", "ko": "Rejection note"}


def format_age(timestamp: datetime) -> str:
    """Return the time since `timestamp`, in the longest unit of which at least two have passed."""
    age_seconds = int(max(0, (datetime.now(UTC) - timestamp).total_seconds()))
    for unit_name, unit_seconds in _SECONDS_BY_AGE_UNIT.items():
        if age_seconds >= 2 * unit_seconds:
            return f"{age_seconds // unit_seconds} {unit_name}"
    return f"{age_seconds} s"


def format_timestamp(timestamp: datetime) -> str:
    """Return `timestamp` in the server's time zone, with the zone's abbreviation."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def format_capped_count(count: int, cap: int) -> str:
    """Return `count` with thousands separators, and with "+" if counting stopped at `cap`."""
    return f"{count:,}+" if count == cap else f"{count:,}"


def format_quantity(count: int, noun: str, irregular_plural: str = "") -> str:
    """Return `count`, with thousands separators, and the singular or plural of `noun`."""
    if irregular_plural and count != 1:
        return f"{count:,} {irregular_plural}"
    return f"{count:,} {pluralize(count, noun)}"


def format_identifier(identifier: object) -> str:
    """Return an identifier such as "polyp_found" with spaces in place of its underscores."""
    return str(identifier).replace("_", " ")


def format_person_name(person_name: str) -> str:
    """Return a DICOM person name as "Family, Given Middle", for each of its component groups."""
    return "=".join(
        group.rstrip("^").replace("^", ", ", 1).replace("^", " ")
        for group in person_name.split("=")
    )


def format_result_headline(result: Result) -> str:
    """Return one topogram's verdict and polyp size, with the same text as in the reports."""
    size = Label(result.size) if result.size else None
    return report_text.format_headline(Verdict(result.verdict), size, is_partial=result.is_partial)


def format_report_kind(kind: ReportKind) -> str:
    """Return the display name of `kind`, such as "Structured Report, de-identified"."""
    parts = [_REPORT_NAMES[kind.partition("_")[0]]]
    if kind.is_withdrawal_notice:
        parts.append("“Result withdrawn”")
    if kind.is_deidentified:
        parts.append("de-identified")
    return ", ".join(parts)


def format_inline_code(text: str) -> Markup:
    """Escape `text`, and wrap each span between backticks in a <code> element."""
    return Markup(re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(text)))
