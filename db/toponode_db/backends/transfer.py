"""Copies every row from one database into an empty one, for any backends and schema revision."""

import warnings

from sqlalchemy import JSON, Connection, MetaData, Table, insert, select

from toponode_db.backends.expressions import advance_id_sequence
from toponode_db.backends.revisions import load_revision, upgrade_schema
from toponode_db.errors import StorageError

_BATCH_ROW_COUNT = 2000
_BLOB_BATCH_ROW_COUNT = 8  # Each row of the table "blobs" is a whole DICOM file.
_TARGET_NOT_EMPTY_MESSAGE = (
    "The database at database_url is not empty. Create an empty database, and do not start a node "
    "on it before the transfer."
)


def transfer_tables(source: Connection, target: Connection) -> dict[str, int]:
    """Create the schema of `source` in `target`, copy all rows, and return each table's row count.

    Rows keep their IDs, so the audit trail's hash chain remains valid.
    """
    revision = load_revision(source)
    assert revision, "The source database has no schema."
    if load_revision(target) not in (None, revision):
        raise StorageError(_TARGET_NOT_EMPTY_MESSAGE)
    upgrade_schema(target, revision)
    source_tables = _reflect_tables(source)
    target_tables = _reflect_tables(target)
    if any(target.execute(select(table.c.id).limit(1)).first() for table in target_tables.values()):
        raise StorageError(_TARGET_NOT_EMPTY_MESSAGE)
    return {
        name: _copy_rows(source, source_tables[name], target, target_table)
        for name, target_table in target_tables.items()
    }


def _reflect_tables(connection: Connection) -> dict[str, Table]:
    """Return the tables by name, each after the tables that its foreign keys refer to."""
    metadata = MetaData()
    # SQLAlchemy warns about expression indexes, which the migrations have already created.
    with warnings.catch_warnings(action="ignore"):
        metadata.reflect(connection, only=lambda name, _: name != "alembic_version")
    for table in metadata.tables.values():
        for column in table.c:
            if isinstance(column.type, JSON):
                column.type = JSON(none_as_null=True)  # Keeps SQL NULL from becoming JSON null.
    return {table.name: table for table in metadata.sorted_tables}


def _copy_rows(
    source: Connection, source_table: Table, target: Connection, target_table: Table
) -> int:
    batch_size = _BLOB_BATCH_ROW_COUNT if source_table.name == "blobs" else _BATCH_ROW_COUNT
    batch_query = select(source_table).order_by(source_table.c.id).limit(batch_size)
    row_count = 0
    last_id = 0
    while rows := source.execute(batch_query.where(source_table.c.id > last_id)).mappings().all():
        target.execute(insert(target_table), [dict(row) for row in rows])
        row_count += len(rows)
        last_id = rows[-1]["id"]
    if last_id:
        advance_id_sequence(target, target_table, last_id)
    return row_count
