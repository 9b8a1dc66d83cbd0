"""Parses labels and polyp sizes as people write them, and combines several labels into one.

Text that could have more than one meaning is never guessed: it is parsed as unresolved, with a
reason that the user can act on.
"""

import math
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from toponode_model.datasets.table import normalize_heading
from toponode_model.enums import Label

MIN_SMALL_POLYP_MM = 6
MIN_LARGE_POLYP_MM = 10
LABEL_SYNTAX_HINT = "Write none, small, large, polyp, or a size such as 8 mm."
# Cells that have no value.
MISSING_VALUE_TEXTS = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null"}

_MIN_IMPLAUSIBLE_SIZE_MM = 99  # Tables use 99 and 999 as codes for a missing value.
_MM_PER_UNIT = {"mm": 1, "cm": 10}

_SPELLINGS_BY_LABEL = {
    Label.NONE: "none no n false negative neg normal absent notdetected nopolyp nopolyps "
    "nopolypfound nopolypsfound polypnotfound nonpolyp nein non negativ falsch faux",
    Label.POLYP: "polyp polyps yes y true positive pos present detected found polypfound "
    "polypsfound ja oui si positiv wahr vrai",
    Label.SMALL: "small smallpolyp smallpolyps",
    Label.LARGE: "large largepolyp largepolyps",
}
_LABELS_BY_SPELLING = {
    spelling: label
    for label, spellings in _SPELLINGS_BY_LABEL.items()
    for spelling in spellings.split()
}

# Matches spaces, underscores and hyphens next to a letter. The hyphen of "6-9" is kept.
_WORD_SEPARATOR_PATTERN = re.compile(r"[\s_]|(?<=[a-z])-(?=\w)|-(?=[a-z])")
# Matches the gap between two numbers, as in "6, 12 mm".
_NUMBER_LIST_PATTERN = re.compile(r"\d[.,]?\s+\d")

# The remaining patterns match lowercase text from which the word separators have been removed.
_NUMBER = r"\d+(?:[.,]\d+)?(?:e\+\d+)?"
_SIZE_PATTERN = re.compile(
    rf"""
    (?:polyps?)?
    (?P<above>>=?|≥)? (?P<below><=?|≤)?
    (?P<first>{_NUMBER}) (?:(?:-|–|to)(?P<second>{_NUMBER}))?
    (?P<plus>\+)? (?P<unit>[mc]m)? (?P<or_more>\+|or(?:more|larger))?
    (?:polyps?)?
    """,
    re.VERBOSE,
)
_APPROXIMATION_PREFIX_PATTERN = re.compile(
    r"^(?:[~≈]|(?:about|approx(?:imately)?|ca|circa)\.?)(?=\d)"
)
# Matches "8 x 6 mm", but not "2 x 0.8 cm", where the first number may be a count of polyps.
_DIMENSIONS_PATTERN = re.compile(
    rf"(?![1-3][x×*]0)(?:{_NUMBER}(?:mm(?=.*mm$)|cm(?=.*cm$))?[x×*])+{_NUMBER}(?P<unit>[mc]m)?"
)
# Matches "7,12", which in millimeters could be a decimal number or a list of two sizes.
_DECIMAL_OR_LIST_PATTERN = re.compile(r"\d,[1-4]\d")


@dataclass(frozen=True)
class Unresolved:
    """A label or an ID that cannot be resolved. `reason` gives the cause and the remedy."""

    reason: str


ParsedLabel = Label | Unresolved

POLYP_TOO_SMALL = Unresolved(
    f"The polyp is, or may be, smaller than {MIN_SMALL_POLYP_MM} mm, so it belongs to no class."
)
LABEL_CONFLICT = Unresolved(
    "The labels conflict: both polyp and no polyp. Remove the incorrect label."
)

# A polyp of unknown size ranks above a small polyp, because it may be larger.
_LABELS_BY_DECREASING_SIZE: tuple[ParsedLabel, ...] = (
    Label.LARGE,
    Label.POLYP,
    Label.SMALL,
    POLYP_TOO_SMALL,
)


def is_numeric_code(text: str) -> bool:
    """Return True if `text` is a number other than 0 or 1, without a unit.

    If a column contains such a code, the meaning of its 0 and 1 is unknown too.
    """
    return bool(re.fullmatch(rf"-?{_NUMBER}", text.lower())) and _parse_binary_flag(text) is None


def parse_label(text: str) -> ParsedLabel | None:
    """Parse a class name, a yes or no value, or a size with a unit. Return None for no value."""
    has_no_symbols = re.fullmatch(r"[\w\s.-]+", text)  # "polyp?" must not be parsed as "polyp".
    if has_no_symbols and (label := _LABELS_BY_SPELLING.get(normalize_heading(text))):
        return label
    return _parse_binary_flag(text) or parse_size(text, default_unit=None)


def parse_size(text: str, default_unit: str | None) -> ParsedLabel | None:
    """Parse a polyp size or a range of sizes as a class. Return None for no value.

    `default_unit` is "mm" or "cm" if the column's heading gives the unit of a bare number.
    """
    normalized_text = unicodedata.normalize("NFKC", text).casefold()
    compact_text = _WORD_SEPARATOR_PATTERN.sub("", normalized_text)
    if compact_text in MISSING_VALUE_TEXTS:
        return None
    if compact_text in _LABELS_BY_SPELLING:
        return _LABELS_BY_SPELLING[compact_text]
    size_text = _select_longest_dimension(_APPROXIMATION_PREFIX_PATTERN.sub("", compact_text))
    match = _SIZE_PATTERN.fullmatch(size_text)
    unit = (match["unit"] or default_unit) if match else None
    if not match or not unit or _NUMBER_LIST_PATTERN.search(normalized_text):
        return Unresolved(f"The label {text!r} is not recognized. {LABEL_SYNTAX_HINT}")
    if unit == "mm" and _DECIMAL_OR_LIST_PATTERN.fullmatch(match["first"]):
        return Unresolved(
            f"The size {text!r} could be one number or two. Write only the largest size."
        )
    return _classify_size_match(match, unit, text)


def _select_longest_dimension(size_text: str) -> str:
    """Reduce dimensions such as "8x6mm" to "8mm". Return any other text unchanged."""
    match = _DIMENSIONS_PATTERN.fullmatch(size_text)
    if not match:
        return size_text
    numbers: list[str] = re.findall(_NUMBER, size_text)
    return f"{max(numbers, key=_parse_decimal)}{match['unit'] or ''}"


def _classify_size_match(match: re.Match[str], unit: str, original_text: str) -> ParsedLabel:
    """Return the class that contains every size that a match of `_SIZE_PATTERN` allows."""
    first_mm = _parse_decimal(match["first"]) * _MM_PER_UNIT[unit]
    second_mm = _parse_decimal(match["second"] or match["first"]) * _MM_PER_UNIT[unit]
    if max(first_mm, second_mm) >= _MIN_IMPLAUSIBLE_SIZE_MM:
        return Unresolved(
            f"The size {original_text!r} is too large for a polyp, and may be a code for a missing "
            f"value. {LABEL_SYNTAX_HINT}"
        )
    if match["above"] or match["plus"] or match["or_more"]:
        second_mm = math.inf
    min_mm = 0 if match["below"] else min(first_mm, second_mm)
    max_mm = max(first_mm, second_mm)
    if max_mm == 0:
        return Label.NONE
    if min_mm < MIN_SMALL_POLYP_MM:
        return POLYP_TOO_SMALL
    if min_mm >= MIN_LARGE_POLYP_MM:
        return Label.LARGE
    return Label.SMALL if max_mm < MIN_LARGE_POLYP_MM else Label.POLYP


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_binary_flag(text: str) -> Label | None:
    """Parse 0 as no polyp and 1 as a polyp. Return None for any other text."""
    match = re.fullmatch(r"([01])(?:[.,]0+)?", text)
    if not match:
        return None
    return Label.POLYP if match[1] == "1" else Label.NONE


def refine_label(label: ParsedLabel | None, size: ParsedLabel | None) -> ParsedLabel | None:
    """Combine the label and the size of one row. The size must not contradict the label."""
    if label is None or size is None or label == size:
        return label or size
    if label is Label.POLYP and size is not Label.NONE:
        return size
    if isinstance(label, Unresolved):
        return label
    if isinstance(size, Unresolved) and size != POLYP_TOO_SMALL:
        return size
    return Unresolved("The label and the size conflict. Correct one of them.")


def combine_labels(labels: Collection[ParsedLabel]) -> ParsedLabel:
    """Return the label of the largest polyp among `labels`, which describe one study.

    The result is unresolved if any label was not recognized, or if only some say "no polyp".
    """
    for label in labels:
        if isinstance(label, Unresolved) and label != POLYP_TOO_SMALL:
            return label
    if Label.NONE in labels:
        return Label.NONE if len(set(labels)) == 1 else LABEL_CONFLICT
    return min(labels, key=_LABELS_BY_DECREASING_SIZE.index)
