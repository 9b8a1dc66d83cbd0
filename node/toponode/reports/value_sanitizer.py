"""Makes a value valid for its value representation (PS3.5 6.2), or empty if it is ambiguous.

Each docstring gives the value representation in parentheses, such as (LO).
"""

import re

from toponode_model.utils.dates import parse_dicom_date

# 0x80 to 0x9F are kept: in a source that misstates its character set, they are parts of letters.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]+")
_AGE_PATTERN = re.compile(r"(\d{1,3}) ?([DWMY])", re.ASCII)
_QUANTITY_PATTERN = re.compile(r"\+?(\d+\.?\d*|\.\d+)([Ee][+-]?\d{1,2})?", re.ASCII)
_SEX_CODES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_MAX_NAME_GROUP_COUNT = 3
_MAX_NAME_COMPONENT_COUNT = 5


def sanitize_long_string(value: str) -> str:
    """Return `value` as one line of at most 64 characters (LO)."""
    return _truncate_to_line(value, 64)


def sanitize_short_string(value: str) -> str:
    """Return `value` as one line of at most 16 characters (SH)."""
    return _truncate_to_line(value, 16)


def sanitize_code(value: str) -> str:
    """Return `value` if it is a valid SH value, else "". A truncated code would be another code."""
    return value if value == sanitize_short_string(value) else ""


def sanitize_person_name(value: str) -> str:
    """Return the first of the names in `value`, with at most 3 groups of 5 components (PN).

    Surplus components are joined to the fifth.
    """
    groups = value.split("\\")[0].split("=")[:_MAX_NAME_GROUP_COUNT]
    sanitized_groups = []
    for group in groups:
        *leading_components, last_component = group.split("^", _MAX_NAME_COMPONENT_COUNT - 1)
        components = [*leading_components, last_component.replace("^", " ")]
        sanitized_groups.append(sanitize_long_string("^".join(components)))
    return "=".join(sanitized_groups)


def sanitize_date(value: str) -> str:
    """Return `value` as YYYYMMDD (DA), or "" unless it is a date with the year first."""
    parsed_date = parse_dicom_date(value)
    return f"{parsed_date:%Y%m%d}" if parsed_date else ""


def sanitize_age(value: str) -> str:
    """Return `value` as three digits and a unit (AS), or "" if it has no unit."""
    match = _AGE_PATTERN.fullmatch(value.upper())
    return f"{match[1]:0>3}{match[2]}" if match else ""


def sanitize_quantity(value: str) -> str:
    """Return a weight or a height (DS), or "" for 0, which scanners write for a missing value."""
    return f"{float(value):g}" if _QUANTITY_PATTERN.fullmatch(value) and float(value) else ""


def sanitize_sex(value: str) -> str:
    """Return "M", "F" or "O", or "" if `value` means none of them."""
    return _SEX_CODES.get(value.upper(), "")


def _truncate_to_line(value: str, max_length: int) -> str:
    line = _CONTROL_CHARACTERS.sub(" ", value).replace("\\", "/").strip(" ")
    return line[:max_length].rstrip(" ")
