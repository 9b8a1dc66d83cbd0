"""Reads a database's schema revision, and runs the Alembic migrations."""

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect, text

from toponode_db import schema
from toponode_db.errors import StorageError

if TYPE_CHECKING:
    from alembic.config import Config

MIGRATIONS_DIRECTORY = Path(__file__).parents[1] / "migrations"


def load_revision(connection: Connection) -> str | None:
    """Return the schema revision, or None if the database is empty.

    Raise `StorageError` for the schema of a later release. Every command calls this function, so
    it avoids the cost of importing Alembic.
    """
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str = connection.execute(text("SELECT version_num FROM alembic_version")).scalar_one()
    if revision > schema.REVISION:
        raise StorageError(
            f"The database has schema revision {revision}, but this release supports revisions up "
            f"to {schema.REVISION}. Upgrade Toponode, or restore a backup that this release made."
        )
    return revision


def build_alembic_config(connection: Connection) -> Config:
    """Return an Alembic configuration that runs this package's migrations on `connection`."""
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    # Alembic passes the value to ConfigParser, which treats "%" as interpolation.
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    return config


def upgrade_schema(connection: Connection, revision: str) -> None:
    """Migrate the database to `revision` in the open transaction of `connection`."""
    from alembic import command

    command.upgrade(build_alembic_config(connection), revision)
