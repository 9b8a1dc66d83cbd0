"""The backend for SQLite, in write-ahead log (WAL) mode with an fsync at every commit."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, override

import apsw
from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.pool import ConnectionPoolEntry

from toponode_db.backends.base import BUSY_TIMEOUT_SECONDS, Backend, Lock, Topic, Wakeup
from toponode_db.backends.revisions import load_revision
from toponode_db.backends.sqlite import driver
from toponode_db.backends.sqlite.locks import DirectoryLock, UncontendedLock, is_directory_locked
from toponode_db.backends.sqlite.notify import PipeWakeup, notify_subscribers
from toponode_db.errors import CorruptDatabaseError, StorageError

# These take effect only before the first table exists. Without auto_vacuum, a file never shrinks.
_NEW_DATABASE_PRAGMAS = ("page_size = 16384", "auto_vacuum = INCREMENTAL")
# Without journal_size_limit, a WAL that has grown never shrinks.
_SHARED_MODE_PRAGMAS = ("journal_mode = WAL", f"journal_size_limit = {64 << 20}")
_EXCLUSIVE_MODE_PRAGMAS = ("locking_mode = EXCLUSIVE", "journal_mode = DELETE")
# Reading schema_version makes SQLite open the WAL and shared-memory files.
_COMMON_PRAGMAS = (
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = ON",
    "schema_version",
)

_VACUUM_BATCH_PAGES = 2048
_CHECKPOINT_THRESHOLD_PAGES = 100  # At 1,000 pages, SQLite would checkpoint during a commit.
# After a VACUUM, the WAL contains the whole database, and a running node may be checkpointing it.
_WAL_TRUNCATION_TIMEOUT_SECONDS = 300.0
_WAL_TRUNCATION_RETRY_DELAY_SECONDS = 0.2

_LOCK_REMEDY = "Close any other program that has the database open."
_CORRUPTION_REMEDY = (
    "Recover it as docs/faults.md describes, or restore a backup, and check its disk."
)
_DEFAULT_REMEDY = "Check that this user can write to the file and to its directory."
# APSW has one exception class for each of SQLite's primary result codes.
_REMEDIES_BY_ERROR_TYPE: dict[type[Exception], str] = {
    apsw.FullError: "Free some space on its disk.",
    apsw.IOError: "Check that its disk works and has free space.",
    apsw.BusyError: _LOCK_REMEDY,
    apsw.LockedError: _LOCK_REMEDY,
    apsw.CorruptError: _CORRUPTION_REMEDY,
    apsw.NotADBError: "Restore it from a backup, or set data_dir to another directory.",
}


class OpenMode(Enum):
    """How a SQLite file is opened."""

    SHARED = auto()  # For reading and writing, concurrently with other processes.
    READ_ONLY = auto()
    EXCLUSIVE = auto()  # Locks other processes out until it is closed, and leaves no WAL file.


class _FileId(NamedTuple):
    device: int
    inode: int


class SqliteBackend(Backend):
    """The SQLite database at `path`, which is created unless `mode` is read-only."""

    is_shared = False
    _lock_remedy = _LOCK_REMEDY

    def __init__(self, path: Path, mode: OpenMode = OpenMode.SHARED) -> None:
        _check_sqlite_version()
        is_read_only = mode is OpenMode.READ_ONLY
        if not is_read_only:
            _create_database_file(path)
        self._path = path
        self._mode = mode
        self._file_ids = {path: _get_file_id(path)}
        self._wakeup_directory = path.with_name("wakeups")
        # SQLite abandons a checkpoint immediately if another one is running.
        self._checkpoint_mutex = threading.Lock()
        engine = create_engine(
            URL.create("sqlite", database=str(path)),
            module=driver,
            creator=lambda: driver.Connection(
                str(path), BUSY_TIMEOUT_SECONDS, read_only=is_read_only
            ),
            hide_parameters=True,  # Parameters can contain patient names.
            max_overflow=-1,
        )
        if not is_read_only:
            event.listen(engine, "connect", self._configure_connection)
        super().__init__(str(path), engine)

    @override
    def get_current_time(self) -> datetime:
        """Return this machine's time."""
        return datetime.now(UTC)

    @override
    def create_wakeup(self, topic: Topic) -> Wakeup:
        """Subscribe to `topic` through a named pipe in the data directory."""
        return PipeWakeup(self._wakeup_directory, topic)

    @override
    def create_lock(self, name: str, timeout_seconds: float = 0) -> Lock:
        """Return a lock that is always available, because only one node uses the database."""
        return UncontendedLock()

    @override
    def create_node_lock(self, roles: Collection[str]) -> Lock:
        """Return the exclusive lock on the data directory."""
        return DirectoryLock(self._path.parent)

    @override
    def is_node_running(self, role: str | None = None) -> bool:
        """Return True if the data directory is locked. A node on SQLite has every role."""
        return is_directory_locked(self._path.parent)

    @override
    def copy_to(self, path: Path) -> None:
        """Write a compacted snapshot to `path` with VACUUM INTO."""
        try:
            with self._open_connection() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(path),))
        except StorageError as error:
            # SQLite can report a corrupt source as a full disk, so verify the actual cause.
            if self.is_intact():
                raise
            message = self._format_error("the file is malformed", _CORRUPTION_REMEDY)
            raise CorruptDatabaseError(message) from error

    def is_intact(self) -> bool:
        """Return True if the file is a Toponode database that passes SQLite's integrity check."""
        try:
            with self._open_connection() as connection:
                findings = connection.exec_driver_sql("PRAGMA integrity_check").scalars().all()
                return findings == ["ok"] and bool(load_revision(connection))
        except CorruptDatabaseError:
            return False

    @override
    def checkpoint(self) -> None:
        """Copy the WAL into the database file if enough pages have accumulated.

        Errors are ignored: a failed checkpoint loses no data, and the next write reports the cause.
        """
        with suppress(StorageError), self._checkpoint_mutex, self._open_connection() as connection:
            wal_status = connection.exec_driver_sql("PRAGMA wal_checkpoint(NOOP)").one()
            _, written_page_count, checkpointed_page_count = wal_status
            if written_page_count - checkpointed_page_count > _CHECKPOINT_THRESHOLD_PAGES:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")

    @override
    def reclaim_free_space(self) -> None:
        """Release free pages in batches, so that writers can run in between.

        The number of batches is fixed in advance, because a file that was rebuilt manually may
        lack auto_vacuum and never release a page.
        """
        with self.read() as connection:
            free_page_count = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
        for _ in range(0, free_page_count, _VACUUM_BATCH_PAGES):
            self._run_maintenance_statement(f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})")
        with self._checkpoint_mutex:
            self._try_truncate_wal()

    @override
    def scrub_tables(self, table_names: Collection[str]) -> None:
        """Rewrite the whole file, and empty the WAL.

        secure_delete is not enough, because a row that moved between pages leaves a stale copy.
        """
        self._run_maintenance_statement("VACUUM")
        deadline = time.monotonic() + _WAL_TRUNCATION_TIMEOUT_SECONDS
        while not self._try_truncate_wal():
            if time.monotonic() > deadline:
                cause = "its write-ahead log is locked by a reader"
                raise StorageError(self._format_error(cause, _LOCK_REMEDY))
            time.sleep(_WAL_TRUNCATION_RETRY_DELAY_SECONDS)

    @override
    def _begin_read(self, connection: Connection) -> None:
        self._check_files_unchanged(connection)
        connection.exec_driver_sql("BEGIN")

    @override
    def _begin_write(self, connection: Connection) -> datetime:
        self._check_files_unchanged(connection)
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return self.get_current_time()

    @override
    def _commit(self, connection: Connection, topics: Collection[Topic]) -> None:
        connection.commit()
        self._check_files_unchanged(connection)
        for topic in topics:
            notify_subscribers(self._wakeup_directory, topic)

    @override
    def _get_remedy(self, error: Exception) -> str:
        return _REMEDIES_BY_ERROR_TYPE.get(type(error), _DEFAULT_REMEDY)

    def _try_truncate_wal(self) -> bool:
        """Checkpoint and empty the WAL. Return False if a reader or a checkpoint blocked that."""
        is_blocked = self._run_maintenance_statement("PRAGMA wal_checkpoint(TRUNCATE)")
        return not is_blocked

    def _run_maintenance_statement(self, statement: str) -> object:
        """Run `statement` outside a transaction, and return its first value if it has rows."""
        with self._acquire_write_mutex(), self._open_connection() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None

    def _check_files_unchanged(self, connection: Connection) -> None:
        """Raise `StorageError` if one of the database's files was deleted or replaced.

        SQLite would continue to write to the unlinked file, and that data would be lost at exit.
        """
        for path, expected_file_id in {**self._file_ids, **connection.info}.items():
            if _get_file_id(path) != expected_file_id:
                cause = f"{path.name} has been deleted or replaced while in use"
                remedy = "Put the original file back, or stop the node and restore a backup."
                raise StorageError(self._format_error(cause, remedy))

    def _configure_connection(
        self, connection: driver.Connection, pool_entry: ConnectionPoolEntry
    ) -> None:
        """Apply the pragmas to a new connection, and record which WAL files it has opened."""
        uses_wal = self._mode is OpenMode.SHARED
        pragmas = [] if connection.raw.pragma("page_count") else list(_NEW_DATABASE_PRAGMAS)
        pragmas += _SHARED_MODE_PRAGMAS if uses_wal else _EXCLUSIVE_MODE_PRAGMAS
        pragmas += _COMMON_PRAGMAS
        for pragma in pragmas:
            connection.raw.execute(f"PRAGMA {pragma}").fetchall()
        if uses_wal:
            for suffix in ("-wal", "-shm"):
                path = Path(connection.raw.filename + suffix)
                pool_entry.info[path] = _get_file_id(path)


def _check_sqlite_version() -> None:
    if driver.sqlite_version_info < driver.MIN_SAFE_SQLITE_VERSION:
        version = ".".join(map(str, driver.sqlite_version_info))
        raise StorageError(
            f"SQLite {version} can corrupt a database that has concurrent writers. Install APSW "
            "from its wheel, which includes a later version: pip install -U --only-binary apsw apsw"
        )


def _create_database_file(path: Path) -> None:
    """Create an empty file that only its owner can access, unless `path` exists."""
    try:
        # An existing file must not be opened: closing it would drop this process's POSIX locks.
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)  # SQLite gives the -wal and -shm files the same mode.
    except OSError as error:
        raise StorageError(
            f"The data directory {path.parent} cannot be used: {error.strerror}. "
            "Set data_dir to a directory that this user can write to."
        ) from error


def _get_file_id(path: Path) -> _FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileId(status.st_dev, status.st_ino)
