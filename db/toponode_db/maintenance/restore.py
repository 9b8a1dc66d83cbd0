"""Fills an empty database from a SQLite file, to restore a backup or to move to PostgreSQL."""

from contextlib import closing
from pathlib import Path

from sqlalchemy import delete

from toponode_db import schema
from toponode_db.backends.sqlite.backend import OpenMode, SqliteBackend
from toponode_db.backends.transfer import transfer_tables
from toponode_db.database import SQLITE_FILE_NAME, open_backend
from toponode_db.errors import StorageError
from toponode_db.maintenance.backup import write_file_atomically
from toponode_db.maintenance.migrate import MOVED_FILE_NAME, open_database
from toponode_db.queue.operator_actions import hold_restored_jobs


def restore_backup(backup_path: Path, data_directory: Path, url: str | None = None) -> int:
    """Restore a backup, and return the number of jobs whose reports now need approval.

    An existing database is never overwritten, because it may contain data that the backup lacks.
    """
    if any(data_directory.glob(f"{SQLITE_FILE_NAME}*")):
        raise StorageError(
            f"data_dir ({data_directory}) already contains a database. Stop the node, and rename "
            "that directory before you restore."
        )
    with closing(SqliteBackend(backup_path, OpenMode.READ_ONLY)) as source:
        _check_integrity(source)
        if url:
            _transfer_to_postgres(source, data_directory, url)
        else:
            write_file_atomically(data_directory / SQLITE_FILE_NAME, source.copy_to)
    with open_database(data_directory, url) as database:
        with database.write() as transaction:
            # Sessions and API tokens may have been revoked after the backup was made.
            transaction.connection.execute(delete(schema.keys))
        return hold_restored_jobs(database, "node")


def move_to_postgres(data_directory: Path, url: str) -> dict[str, int]:
    """Transfer the SQLite database to `url` atomically, and return each table's row count.

    The SQLite file is then renamed to `MOVED_FILE_NAME`.
    """
    sqlite_path = data_directory / SQLITE_FILE_NAME
    moved_path = data_directory / MOVED_FILE_NAME
    if not sqlite_path.exists():
        raise StorageError(f"There is no SQLite database {sqlite_path} to move. Check data_dir.")
    if moved_path.exists():
        raise StorageError(
            f"{moved_path} already exists, and the move would overwrite it. Move that file to "
            "another directory."
        )
    with closing(SqliteBackend(sqlite_path, OpenMode.EXCLUSIVE)) as source:
        if source.is_node_running():
            raise StorageError(f"`toponode serve` is using {data_directory}. Stop it first.")
        # In exclusive mode, the first write takes a file lock that lasts until the backend closes.
        with source.write():
            pass
        _check_integrity(source)
        row_counts = _transfer_to_postgres(source, data_directory, url)
        sqlite_path.rename(moved_path)
    return row_counts


def _check_integrity(source: SqliteBackend) -> None:
    if not source.is_intact():
        raise StorageError(
            f"{source.name} is corrupt, or is not a Toponode database. Use another backup."
        )


def _transfer_to_postgres(source: SqliteBackend, data_directory: Path, url: str) -> dict[str, int]:
    with (
        closing(open_backend(data_directory, url)) as target,
        target.write() as (target_connection, _),
        source.read() as source_connection,
    ):
        return transfer_tables(source_connection, target_connection)
