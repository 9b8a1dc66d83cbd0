"""The backend for PostgreSQL 14 or later, through psycopg."""

import time
from collections.abc import Collection
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, override

import psycopg
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Connection, create_engine, text

from toponode_db.backends.base import BUSY_TIMEOUT_SECONDS, Backend, Lock, Topic, Wakeup
from toponode_db.backends.postgres import remedies
from toponode_db.backends.postgres.locks_and_notify import (
    AdvisoryLock,
    LockMode,
    PostgresWakeup,
    compute_lock_key,
    get_channel_name,
)
from toponode_db.backends.postgres.url import parse_database_url
from toponode_db.backends.sqlite.backend import OpenMode, SqliteBackend
from toponode_db.backends.transfer import transfer_tables
from toponode_db.errors import StorageError

_MIN_SERVER_VERSION = 140000  # libpq's encoding of version 14.0.

# The TCP options are set on both ends, so that each detects a dead peer in about 20 seconds. The
# server then releases that peer's locks.
_DEFAULT_CONNECTION_OPTIONS: dict[str, Any] = {
    "application_name": "toponode",
    "client_encoding": "UTF8",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
# With the default planner settings, PostgreSQL scans all jobs to find a few. The last statement
# makes commits durable, and leaves a stricter value of synchronous_commit unchanged.
_CONFIGURE_SESSION = f"""
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 3; SET tcp_user_timeout = 20000;
    SET lock_timeout = {round(1000 * BUSY_TIMEOUT_SECONDS)};
    SET jit = off; SET random_page_cost = 1.1; SET enable_mergejoin = off;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
# The timeout takes the write lock away from a node that freezes, so that the others can continue.
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '15s'"
)
_ACQUIRE_WRITE_LOCK = (
    f"SELECT clock_timestamp() FROM pg_advisory_xact_lock({compute_lock_key('write')})"
)
_COUNT_LOCK_OWNERS = text(
    "SELECT count(*) FROM pg_locks JOIN pg_database ON pg_database.oid = database WHERE granted "
    "AND locktype = 'advisory' AND datname = current_database() AND classid = 0 AND objid = :key"
)


def _get_role_lock_name(role: str | None) -> str:
    """Return the name of the lock that all nodes with `role` hold in shared mode.

    Every node also holds the lock for `role=None`, whatever its roles.

    Never change these names: an upgrade uses them to detect a running node of an earlier release.
    """
    return f"role {role}"


class PostgresBackend(Backend):
    """The PostgreSQL database at `url`.

    Timestamps come from the server's clock, so that all nodes agree on when a lease expires.
    """

    is_shared = True
    _lock_remedy = remedies.LOCK_REMEDY

    def __init__(self, url: str) -> None:
        target = parse_database_url(url)
        self._connection_options = _DEFAULT_CONNECTION_OPTIONS | target.options
        engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",  # Each transaction sends its own BEGIN statement.
            hide_parameters=True,  # Parameters can contain patient names.
            pool_pre_ping=True,
            pool_size=2,
            max_overflow=-1,
        )
        self._synchronize_clock(datetime.now(UTC))  # An estimate until the first transaction.
        super().__init__(target.display_name, engine)

    @override
    def get_current_time(self) -> datetime:
        """Return the server's time, extrapolated from the start of the latest transaction."""
        return self._monotonic_epoch + timedelta(seconds=time.monotonic())

    @override
    def create_wakeup(self, topic: Topic) -> Wakeup:
        """Subscribe to the NOTIFY channel of `topic`."""
        return PostgresWakeup(self._connect, topic)

    @override
    def create_lock(self, name: str, timeout_seconds: float = 0) -> Lock:
        """Return an exclusive advisory lock."""
        return AdvisoryLock(
            self._connect,
            self._translate_error,
            names=[name],
            mode=LockMode.EXCLUSIVE,
            timeout_seconds=timeout_seconds,
        )

    @override
    def create_node_lock(self, roles: Collection[str]) -> Lock:
        """Return shared advisory locks, because several nodes can have the same role."""
        names = [_get_role_lock_name(role) for role in (*roles, None)]
        return AdvisoryLock(self._connect, self._translate_error, names=names, mode=LockMode.SHARED)

    @override
    def is_node_running(self, role: str | None = None) -> bool:
        """Return True if any session holds the advisory lock of `role`."""
        key = compute_lock_key(_get_role_lock_name(role))
        with self.read() as connection:
            return bool(connection.scalar(_COUNT_LOCK_OWNERS, {"key": key}))

    @override
    def copy_to(self, path: Path) -> None:
        """Copy the rows of one snapshot into a new SQLite database at `path`."""
        with (
            self.read() as source,
            closing(SqliteBackend(path, OpenMode.EXCLUSIVE)) as target_backend,
            target_backend.write() as (target, _),
        ):
            transfer_tables(source, target)

    @override
    def checkpoint(self) -> None:
        """Do nothing, because the server runs its own checkpoints."""

    @override
    def reclaim_free_space(self) -> None:
        """Do nothing, because the server's autovacuum reclaims deleted rows."""

    @override
    def scrub_tables(self, table_names: Collection[str]) -> None:
        """Rewrite the tables, and replace the planner statistics, which contain sampled values."""
        with self._open_connection() as connection:
            connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {', '.join(table_names)}")

    @override
    def _begin_read(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        self._synchronize_clock(connection.exec_driver_sql("SELECT clock_timestamp()").scalar_one())

    @override
    def _begin_write(self, connection: Connection) -> datetime:
        connection.exec_driver_sql(_BEGIN_WRITE)
        server_time: datetime = connection.exec_driver_sql(_ACQUIRE_WRITE_LOCK).scalar_one()
        self._synchronize_clock(server_time)
        return server_time.astimezone(UTC)

    @override
    def _commit(self, connection: Connection, topics: Collection[Topic]) -> None:
        for topic in topics:
            connection.exec_driver_sql(f"NOTIFY {get_channel_name(topic)}")
        connection.commit()

    @override
    def _get_remedy(self, error: Exception) -> str:
        return remedies.get_remedy(error)

    def _synchronize_clock(self, server_time: datetime) -> None:
        """Store the server time that corresponds to 0 on this machine's monotonic clock."""
        self._monotonic_epoch = server_time.astimezone(UTC) - timedelta(seconds=time.monotonic())

    def _connect(self) -> psycopg.Connection:
        connection = psycopg.connect(autocommit=True, **self._connection_options)
        version = connection.info.server_version
        encoding = connection.info.parameter_status("server_encoding")
        if version < _MIN_SERVER_VERSION or encoding != "UTF8":
            connection.close()
            raise StorageError(
                f"The database {self.name} has encoding {encoding} on PostgreSQL "
                f"{version // 10000}, but Toponode requires UTF8 on PostgreSQL 14 or later. "
                "Create it with: createdb --encoding UTF8 --template template0 NAME"
            )
        connection.adapters.register_dumper(str, _NulReplacingDumper)
        connection.execute(_CONFIGURE_SESSION)
        return connection


class _NulReplacingDumper(StrDumperUnknown):
    """Replaces NUL characters in string parameters, because PostgreSQL's text type rejects them.

    A NUL in a DICOM attribute must not prevent the image from being stored.
    """

    @override
    def dump(self, value: str) -> Any:
        return super().dump(value.replace("\0", "\N{REPLACEMENT CHARACTER}"))
