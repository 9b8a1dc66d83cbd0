"""SQL constructs that compile differently for SQLite and for PostgreSQL."""

from typing import Any

from sqlalchemy import Connection, FunctionElement, Table, func, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler


class Unindexed(FunctionElement[Any]):
    """Wraps a column so that SQLite's query planner does not use an index for it."""

    inherit_cache = True


@compiles(Unindexed, "sqlite")
def _compile_unindexed_for_sqlite(element: Unindexed, compiler: SQLCompiler, **options: Any) -> str:
    # The unary plus operator keeps the value, but disqualifies the term from index use.
    return "+" + compiler.process(element.clauses, **options)


@compiles(Unindexed, "postgresql")
def _compile_unindexed_for_postgres(
    element: Unindexed, compiler: SQLCompiler, **options: Any
) -> str:
    # PostgreSQL needs no hint, because its planner has statistics.
    return compiler.process(element.clauses, **options)


class IdList(FunctionElement[int]):
    """A subquery that expands one comma-separated string of IDs into rows."""

    inherit_cache = True


@compiles(IdList, "sqlite")
def _compile_id_list_for_sqlite(element: IdList, compiler: SQLCompiler, **options: Any) -> str:
    parameter = compiler.process(element.clauses, **options)
    return f"(SELECT value FROM json_each('[' || {parameter} || ']'))"


@compiles(IdList, "postgresql")
def _compile_id_list_for_postgres(element: IdList, compiler: SQLCompiler, **options: Any) -> str:
    parameter = compiler.process(element.clauses, **options)
    # Pages are in descending ID order too, so the outer query can stop at its LIMIT.
    return f"(SELECT DISTINCT unnest(string_to_array({parameter}, ',')::bigint[]) ORDER BY 1 DESC)"


def has_planner_statistics(connection: Connection) -> bool:
    """Return True if the query planner estimates how many rows a condition matches."""
    return connection.dialect.name == "postgresql"


def advance_id_sequence(connection: Connection, table: Table, last_id: int) -> None:
    """Make `table` assign IDs above `last_id` after rows were inserted with explicit IDs.

    SQLite does this automatically.
    """
    if connection.dialect.name == "postgresql":
        sequence_name = func.pg_get_serial_sequence(table.name, "id")
        connection.execute(select(func.setval(sequence_name, last_id)))
