"""Opens a database, and creates or migrates its schema if necessary."""

from datetime import UTC, datetime
from pathlib import Path

from toponode_db import audit, schema
from toponode_db.backends.revisions import load_revision, upgrade_schema
from toponode_db.database import SQLITE_FILE_NAME, Database
from toponode_db.errors import NoDatabaseError, StorageError
from toponode_db.maintenance.backup import write_backup

# The name of the SQLite file after `toponode move` has transferred it.
MOVED_FILE_NAME = "moved.sqlite"


def open_database(data_directory: Path, url: str | None = None, *, create: bool = True) -> Database:
    """Open the database at the current schema revision, backing up and migrating an older one.

    If no database exists and `create` is False, raise `NoDatabaseError` instead of creating one.
    """
    # This check comes first because constructing a Database creates the SQLite file.
    if not create and not url and not (data_directory / SQLITE_FILE_NAME).exists():
        raise _build_no_database_error(f"data_dir ({data_directory})")
    database = Database(data_directory, url)
    with database.read() as connection:
        revision = load_revision(connection)
    if not create and not revision:
        database.close()
        setting_name = "database_url" if url else "data_dir"
        raise _build_no_database_error(f"{setting_name} ({database.backend.name})")
    if revision != schema.REVISION:
        _migrate_schema(database, revision)
    return database


def list_database_copies(data_directory: Path) -> list[Path]:
    """Return the copies of the database that a migration or `toponode move` has left behind."""
    return sorted(
        {*data_directory.glob("*schema-*.sqlite*"), *data_directory.glob(f"{MOVED_FILE_NAME}*")}
    )


def _build_no_database_error(location: str) -> NoDatabaseError:
    return NoDatabaseError(
        f"There is no database at {location}. Check that setting, or run `toponode serve` to "
        "create the database."
    )


def _migrate_schema(database: Database, old_revision: str | None) -> None:
    """Migrate from `old_revision` after a backup, or create the tables if it is None."""
    backup_path = _back_up_before_migration(database, old_revision) if old_revision else None
    with database.write() as transaction:
        if load_revision(transaction.connection) == schema.REVISION:
            return  # Another process has migrated the database in the meantime.
        upgrade_schema(transaction.connection, schema.REVISION)
        if old_revision:
            audit.record_event(
                transaction,
                "node",
                "migrated",
                before=old_revision,
                after=schema.REVISION,
                backup=str(backup_path),
            )


def _back_up_before_migration(database: Database, revision: str) -> Path:
    if database.backend.is_node_running():
        raise StorageError(
            f"The database cannot be migrated from schema revision {revision} while an earlier "
            "release is using it. Stop every `toponode serve`, and then run this command again."
        )
    backup_path = (
        database.data_directory / f"schema-{revision}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.sqlite"
    )
    write_backup(database, backup_path)
    return backup_path
