"""Access to the database that the settings `data_dir` and `database_url` select."""

from importlib import import_module

from toponode.settings.enums import Role
from toponode.settings.schema import Settings
from toponode_db.database import Database, is_node_running
from toponode_db.maintenance import migrate
from toponode_model.utils.extras import require_extra


def get_database_url(settings: Settings) -> str | None:
    """Return the PostgreSQL URL including its password, or None for SQLite.

    If the extra `postgres` is required but missing, raise an error that says how to install it.
    """
    if not settings.database_url:
        return None
    with require_extra("postgres", "database_url"):
        import_module("psycopg")
    return settings.database_url.get_secret_value()


def open_database(settings: Settings, *, create: bool = True) -> Database:
    """Open and migrate the database. If none exists, create it only if `create` is True."""
    return migrate.open_database(settings.data_dir, get_database_url(settings), create=create)


def is_role_running(settings: Settings, role: Role) -> bool:
    """Return True if a node with `role` is running on the database."""
    return is_node_running(settings.data_dir, get_database_url(settings), role)
