"""Writes CSV files whose text cells a spreadsheet cannot interpret as formulas."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import batched, chain
from pathlib import Path

_ESCAPE_CHARACTER = "'"
# The escape character is itself escaped, so that the escaping is reversible.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", _ESCAPE_CHARACTER)
_ROWS_PER_CHUNK = 500


def _escape_cell(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_ESCAPED_PREFIXES):
        return f"{_ESCAPE_CHARACTER}{cell}"
    return cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe with which this module escapes a cell that resembles a formula."""
    return cell.removeprefix(_ESCAPE_CHARACTER)


def iter_csv_chunks(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Yield `header` and `rows` as CSV text in chunks, so that memory use stays constant."""
    for batch in batched(chain([header], rows), _ROWS_PER_CHUNK, strict=False):
        chunk = StringIO()
        csv.writer(chunk).writerows(map(_escape_cell, row) for row in batch)
        yield chunk.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `path` as UTF-8 CSV."""
    with path.open("w", newline="", encoding="utf-8") as stream:
        stream.writelines(iter_csv_chunks(header, rows))
