"""Reads named columns from a CSV file or a workbook that a person has saved.

The header may be below title rows, and a column may have one of several headings.
"""

import csv
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from toponode_model.errors import DatasetError
from toponode_model.utils.csv_writer import unescape_cell
from toponode_model.utils.extras import require_extra

_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROW_COUNT = 50
_MIN_INEXACT_INTEGER = 1e15  # A spreadsheet keeps only 15 digits of a number.

_Cells = list[str]


@dataclass(frozen=True)
class TableLayout:
    """The columns of one kind of table."""

    # The alternative headings, normalized, of each column name.
    column_aliases: Mapping[str, Collection[str]]
    # Groups of column names. A header must contain at least one column from each group.
    required_groups: Sequence[Collection[str]]
    # The remedy in the error message if no header is found.
    remedy: str
    # Maps the heading of a repeatable column, such as "Polyp 2 size", to a column name.
    match_repeated_column: Callable[[str], str | None] = lambda heading: None


@dataclass(frozen=True)
class Row:
    """One row below a table's header."""

    number: int  # Counted from 1, as a spreadsheet shows it.
    cells: Mapping[str, str]  # By column name, for the layout's columns that the header contains.
    repeated_cells: Sequence[tuple[str, str]]  # The column name and the text of each.

    @property
    def is_blank(self) -> bool:
        """Whether every column of the layout is empty in this row."""
        return not any(self.cells.values()) and not any(text for _, text in self.repeated_cells)


def normalize_heading(heading: str) -> str:
    """Keep only letters and digits, in lowercase, so that "Patient_ID" equals "patient id"."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", heading).casefold()))


def is_rounded_id(identifier: str) -> bool:
    """Return True if a spreadsheet has rounded a long numeric ID to a form like 1.23457E+11."""
    return bool(re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", identifier))


def read_table(path: Path, layout: TableLayout) -> list[Row]:
    """Return the rows below the header, omitting blank rows and repetitions of the header.

    Raise DatasetError if the file cannot be read, or if its columns are ambiguous.
    """
    grid = _read_grid(path, layout)
    header_index = _find_header_index(grid, layout)
    if header_index is None:
        raise DatasetError(f"{path} has no header row that is recognized. {layout.remedy}")
    header = grid[header_index]
    column_indices = _get_column_indices(path, header, layout)
    repeated_columns = {
        index: name
        for index, heading in enumerate(header)
        if (name := layout.match_repeated_column(heading))
    }
    rows = []
    for row_number, cells in enumerate(grid[header_index + 1 :], header_index + 2):
        if any(cells[len(header) :]):
            raise DatasetError(
                f"{path}, row {row_number}: there are more cells than headings. Give each column a "
                "heading, and put quotation marks around a value that contains the delimiter."
            )
        row = _build_row(row_number, cells, column_indices, repeated_columns)
        if not row.is_blank and cells != header:
            rows.append(row)
    return rows


def _build_row(
    row_number: int,
    cells: _Cells,
    column_indices: Mapping[str, int],
    repeated_columns: Mapping[int, str],
) -> Row:
    """Select the layout's columns from `cells`, which may be shorter than the header."""
    return Row(
        row_number,
        {
            name: cells[index] if index < len(cells) else ""
            for name, index in column_indices.items()
        },
        [(name, cells[index]) for index, name in repeated_columns.items() if index < len(cells)],
    )


def _match_columns(cells: _Cells, layout: TableLayout) -> dict[str, list[int]]:
    """Return the indices of the cells that could be each column's heading.

    A column's own name takes precedence over its aliases.
    """
    headings = [normalize_heading(cell) for cell in cells]
    indices_by_name = {}
    for name, aliases in layout.column_aliases.items():
        normalized_name = normalize_heading(name)
        accepted_headings = [normalized_name] if normalized_name in headings else aliases
        indices = [index for index, heading in enumerate(headings) if heading in accepted_headings]
        if indices:
            indices_by_name[name] = indices
    return indices_by_name


def _find_header_index(grid: Sequence[_Cells], layout: TableLayout) -> int | None:
    """Return the index of the first row that has all of the headings that `layout` requires."""
    for row_index, cells in enumerate(grid[:_HEADER_SEARCH_ROW_COUNT]):
        column_names = {*_match_columns(cells, layout), *map(layout.match_repeated_column, cells)}
        if all(column_names.intersection(group) for group in layout.required_groups):
            return row_index
    return None


def _get_column_indices(path: Path, header: _Cells, layout: TableLayout) -> dict[str, int]:
    """Return the index of each column in `header`. Raise DatasetError if several match."""
    indices_by_name = _match_columns(header, layout)
    for name, indices in indices_by_name.items():
        if len(indices) > 1:
            headings = " and ".join(repr(header[index]) for index in indices)
            raise DatasetError(
                f"{path}: the columns {headings} could each be the {name}. "
                f"Give only the correct column the heading '{name}'."
            )
    return {name: indices[0] for name, indices in indices_by_name.items()}


def _read_grid(path: Path, layout: TableLayout) -> list[_Cells]:
    """Return the text of every cell, or an empty grid if the file has no header for `layout`."""
    try:
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            return _read_workbook(path, layout)
        return _read_csv(path, layout)
    except OSError as error:
        raise DatasetError(
            f"{path} cannot be read: {error.strerror or error}. Check its name and permissions."
        ) from error


def _read_csv(path: Path, layout: TableLayout) -> list[_Cells]:
    """Parse the file with the first delimiter that gives a header."""
    # With errors="replace", a character in another encoding damages only its own cell.
    content = path.read_text(encoding="utf-8-sig", errors="replace")
    is_utf16 = "\0" in content[:4]
    if is_utf16:
        raise DatasetError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8', or as XLSX.")
    for delimiter in _DELIMITERS:
        if _find_header_index(_preview_csv(content, delimiter), layout) is not None:
            return _parse_csv(path, content, delimiter)
    return []


def _preview_csv(content: str, delimiter: str) -> list[_Cells]:
    """Parse the first rows leniently, because `delimiter` may be the wrong one."""
    grid = []
    with suppress(csv.Error):
        for cells in islice(
            _iter_csv_rows(content, delimiter, strict=False), _HEADER_SEARCH_ROW_COUNT
        ):
            grid.append(cells)
    return grid


def _parse_csv(path: Path, content: str, delimiter: str) -> list[_Cells]:
    grid = []
    try:
        for cells in _iter_csv_rows(content, delimiter, strict=True):
            grid.append(cells)
    except csv.Error as error:
        raise DatasetError(
            f"{path}, row {len(grid) + 1}: a quotation mark is not closed, or is followed by text. "
            "Correct the cell, or save the table again from a spreadsheet."
        ) from error
    return grid


def _iter_csv_rows(content: str, delimiter: str, *, strict: bool) -> Iterator[_Cells]:
    reader = csv.reader(
        StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for cells in reader:
        yield list(map(_normalize_cell, cells))


def _read_workbook(path: Path, layout: TableLayout) -> list[_Cells]:
    """Read the only sheet that has a header. Raise DatasetError if several sheets have one."""
    with require_extra("train", "Reading a workbook"):
        from python_calamine import CalamineError, CalamineWorkbook
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=False)
                for name in workbook.sheet_names
            ]
    except CalamineError as error:
        raise DatasetError(
            f"{path} is damaged, has a password, or is not a workbook. "
            "Save it again as XLSX or as 'CSV UTF-8'."
        ) from error
    matching_grids = {}
    for sheet in sheets:
        grid = [list(map(_normalize_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
        if _find_header_index(grid, layout) is not None:
            matching_grids[sheet.name] = grid
    if len(matching_grids) > 1:
        raise DatasetError(
            f"{path}: the sheets {' and '.join(map(repr, matching_grids))} could each be the "
            "table. Put all rows on one sheet, and remove the other sheets."
        )
    return next(iter(matching_grids.values()), [])


def _normalize_cell(cell: object) -> str:
    """Return the text of `cell`, without padding or a spreadsheet's escape characters."""
    if isinstance(cell, float) and cell.is_integer():
        # Scientific notation lets is_rounded_id() detect an ID that has lost digits.
        return str(int(cell)) if abs(cell) < _MIN_INEXACT_INTEGER else f"{cell:E}"
    text = str(cell).strip().strip("\0\u200b\ufeff")
    # To preserve leading zeros in a spreadsheet, exports write ="007" and people type '007.
    if text.startswith('="') and text.endswith('"'):
        return text[2:-1]
    return unescape_cell(text)
