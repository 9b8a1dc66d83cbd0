"""Reusable SQL expressions and statements that work on both backends."""

from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Executable, Table, Text, func, insert, type_coerce

from toponode_db.backends.expressions import IdList, Unindexed
from toponode_db.database import Transaction


def suppress_index(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Return the value of `column` in a form for which SQLite does not use an index."""
    return type_coerce(Unindexed(column), column.type)


def build_id_filter(column: ColumnElement[Any], ids: Iterable[int]) -> ColumnElement[bool]:
    """Return the condition that `column` is one of `ids`.

    The IDs are bound as one string, because there can be more than a statement's parameter limit.
    """
    return column.bool_op("IN")(IdList(",".join(map(str, ids))))


def aggregate_as_text(column: ColumnElement[Any]) -> ColumnElement[str]:
    """Return an aggregate of the values of `column` as one comma-separated string.

    One string is much faster to fetch than one row for each value.
    """
    return func.coalesce(func.aggregate_strings(column.cast(Text), ","), "")


def parse_ids(text: str) -> list[int]:
    """Parse a comma-separated string of IDs, which may be empty."""
    return [int(token) for token in text.split(",") if token]


def build_time_range_conditions(
    column: ColumnElement[Any], since: datetime | None, before: datetime | None
) -> list[ColumnElement[bool]]:
    """Return the conditions for `since <= column < before`, omitting a bound that is None."""
    conditions = []
    if since:
        conditions.append(column >= since)
    if before:
        conditions.append(column < before)
    return conditions


def build_case_insensitive_match(column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """Return the condition that `column` equals `text`, ignoring letter case.

    SQLite's lower() converts only ASCII, so the upper and lower case of `text` are compared too.
    """
    variants = {text, text.upper(), text.lower()}
    return func.lower(column).in_([func.lower(variant) for variant in variants])


@cache
def _build_insert_statement(table: Table) -> Executable:
    return insert(table).returning(table.c.id)


def insert_row(transaction: Transaction, table: Table, **values: object) -> int:
    """Insert one row with the column values `values` into `table`, and return its ID."""
    result = transaction.connection.execute(_build_insert_statement(table), values)
    row_id: int = result.scalar_one()
    return row_id
