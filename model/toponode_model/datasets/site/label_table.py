"""Reads a site's label table: the patient or study that each row identifies, and its label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from toponode_model.datasets.labels import (
    LABEL_SYNTAX_HINT,
    ParsedLabel,
    combine_labels,
    is_numeric_code,
    parse_label,
    parse_size,
    refine_label,
)
from toponode_model.datasets.table import Row, TableLayout, normalize_heading, read_table
from toponode_model.enums import Label
from toponode_model.errors import DatasetError


class KeyColumn(StrEnum):
    """The columns that identify a row's images, from the most specific to the least specific."""

    STUDY_UID = "study UID"
    ACCESSION_NUMBER = "accession number"
    PATIENT_ID = "patient ID"


# A column that is headed just "ID" is the Patient ID, but only if there is no key column.
_GENERIC_ID_COLUMN = "ID"
_LABEL_COLUMN = "label"
_SIZE_MM_COLUMN = "size mm"
_SIZE_CM_COLUMN = "size cm"
_UNITS_BY_SIZE_COLUMN = {_SIZE_MM_COLUMN: "mm", _SIZE_CM_COLUMN: "cm"}

_SIZE_HEADING_STEMS = [
    f"{qualifier}{subject}{measure}"
    for qualifier in ("", "max", "largest")
    for subject in ("", "polyp", "lesion")
    for measure in ("size", "diameter")
] + ["largestpolyp"]
# The normalized alternative headings of each column, separated by spaces.
_COLUMN_ALIASES = {
    KeyColumn.STUDY_UID: "studyinstanceuid studyiuid",
    KeyColumn.ACCESSION_NUMBER: "accession accessionno accessionnr accessionnum accessionid acc "
    "accno accnum",
    KeyColumn.PATIENT_ID: "patient patientids patientenid patientnumber patientno patientnr patid "
    "pid mrn medicalrecordnumber subject subjectid tciapatientid tcianumber",
    _GENERIC_ID_COLUMN: "",
    _LABEL_COLUMN: "labels class category polyp polyps polypfound polyppresent haspolyp polypyn "
    "polypyesno polypclass polypstatus finding findings result diagnosis outcome groundtruth",
    _SIZE_MM_COLUMN: " ".join(
        f"{stem}{unit}" for stem in _SIZE_HEADING_STEMS for unit in ("", "mm", "inmm")
    ),
    _SIZE_CM_COLUMN: " ".join(
        f"{stem}{unit}" for stem in _SIZE_HEADING_STEMS for unit in ("cm", "incm")
    ),
}

# The normalized heading of a numbered size column, such as "polyp2sizemm", mentions a size, and
# consists of one ordinal among words from a fixed list.
_MENTIONS_SIZE = r"(?=.*(?:size|diameter|(?:polyp|lesion)(?!s).*[mc]m))"
_ORDINAL = r"(?:[1-9]|1\d(?![mc]m))(?:st|nd|rd|th)?|first|second|third|fourth|fifth|sixth|other"
_HEADING_WORDS = r"(?:polyps?|lesions?|sizes?|diameter|max|largest|of|no|nr|in|[mc]m)*"
_NUMBERED_SIZE_PATTERN = re.compile(
    rf"{_MENTIONS_SIZE}{_HEADING_WORDS}(?:{_ORDINAL}){_HEADING_WORDS}"
)


def _match_numbered_size_column(heading: str) -> str | None:
    """Match a heading such as "Polyp 2 size (mm)", but not "Polyps > 6 mm", which is a count."""
    normalized_heading = normalize_heading(heading)
    if re.search("[<>≤≥+]", heading) or not _NUMBERED_SIZE_PATTERN.fullmatch(normalized_heading):
        return None
    return _SIZE_CM_COLUMN if "cm" in normalized_heading else _SIZE_MM_COLUMN


_LAYOUT = TableLayout(
    {name: frozenset(aliases.split()) for name, aliases in _COLUMN_ALIASES.items()},
    required_groups=(
        (*KeyColumn, _GENERIC_ID_COLUMN),
        (_LABEL_COLUMN, _SIZE_MM_COLUMN, _SIZE_CM_COLUMN),
    ),
    remedy="Give one column the heading 'patient ID', 'accession number' or 'study UID', "
    "and another the heading 'label' or 'size mm'.",
    match_repeated_column=_match_numbered_size_column,
)


@dataclass(frozen=True)
class LabelRow:
    """One parsed row of a label table."""

    number: int
    ids: Mapping[KeyColumn, str]  # The IDs that are filled in, the most specific first.
    label: ParsedLabel | None  # None if the label and the sizes are blank.


def read_label_table(path: Path) -> list[LabelRow]:
    """Read the table at `path`. Raise DatasetError if it is empty or structurally ambiguous."""
    rows = read_table(path, _LAYOUT)
    if not rows:
        raise DatasetError(f"{path} has headings but no rows. Add a row for each patient or study.")
    _reject_numeric_codes(path, rows)
    label_rows = [LabelRow(row.number, _get_ids(row), _parse_row_label(row)) for row in rows]
    _reject_continuation_rows(path, label_rows)
    _reject_row_numbers_as_ids(path, rows)
    return label_rows


def _reject_numeric_codes(path: Path, rows: Sequence[Row]) -> None:
    for row in rows:
        label_text = row.cells.get(_LABEL_COLUMN, "")
        if is_numeric_code(label_text):
            raise DatasetError(
                f"{path}, row {row.number}: the label {label_text!r} could be a class, a count or "
                f"a size. {LABEL_SYNTAX_HINT} If the column contains sizes, give it the heading "
                "'size mm'."
            )


def _reject_continuation_rows(path: Path, label_rows: Sequence[LabelRow]) -> None:
    """Reject a labeled row without an ID that follows a row with an ID, as merged cells produce.

    Such a row describes another polyp of the same patient, so skipping it could miss the largest.
    """
    for previous_row, row in pairwise(label_rows):
        if previous_row.ids and not row.ids and isinstance(row.label, Label):
            raise DatasetError(
                f"{path}, row {row.number}: the label has no patient or study. "
                "Fill in the ID on every row, or remove the row."
            )


def _reject_row_numbers_as_ids(path: Path, rows: Sequence[Row]) -> None:
    """Reject a table whose only ID column is a generic one that contains 1, 2, 3 and so on."""
    if len(rows) <= 2 or any(column in rows[0].cells for column in KeyColumn):
        return
    if all(row.cells[_GENERIC_ID_COLUMN] == str(number) for number, row in enumerate(rows, 1)):
        raise DatasetError(
            f"{path}: the column 'ID' appears to contain row numbers. "
            "Give the column that identifies the patients the heading 'patient ID'."
        )


def _get_ids(row: Row) -> dict[KeyColumn, str]:
    ids = {column: row.cells[column] for column in KeyColumn if column in row.cells}
    if not ids:
        ids = {KeyColumn.PATIENT_ID: row.cells[_GENERIC_ID_COLUMN]}
    return {column: value for column, value in ids.items() if value}


def _parse_row_label(row: Row) -> ParsedLabel | None:
    """Combine the row's label with the largest of its sizes."""
    sizes = _parse_row_sizes(row)
    polyp_sizes = [size for size in sizes if size and size is not Label.NONE]
    # Only the first size can mean "no polyp". A later 0 means that there is no further polyp.
    largest_size = combine_labels(polyp_sizes) if polyp_sizes else next(iter(sizes), None)
    return refine_label(parse_label(row.cells.get(_LABEL_COLUMN, "")), largest_size)


def _parse_row_sizes(row: Row) -> list[ParsedLabel | None]:
    """Return the size from the main size columns, if any, followed by the numbered sizes."""
    sizes = []
    if _SIZE_MM_COLUMN in row.cells or _SIZE_CM_COLUMN in row.cells:
        size_from_mm = parse_size(row.cells.get(_SIZE_MM_COLUMN, ""), "mm")
        size_from_cm = parse_size(row.cells.get(_SIZE_CM_COLUMN, ""), "cm")
        sizes.append(refine_label(size_from_mm, size_from_cm))
    for column, size_text in row.repeated_cells:
        sizes.append(parse_size(size_text, _UNITS_BY_SIZE_COLUMN[column]))
    return sizes
