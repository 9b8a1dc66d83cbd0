"""The backend interface: transactions, notifications, locks and storage maintenance."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Protocol

import apsw
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from toponode_db.errors import CorruptDatabaseError, StorageError

# How long a write waits for a lock, in seconds. Senders commonly wait 30 s for a DIMSE response.
BUSY_TIMEOUT_SECONDS = 5.0

_CORRUPTION_SQLSTATES = ("XX001", "XX002")  # PostgreSQL's data_corrupted and index_corrupted.


def is_corruption_error(error: BaseException | None) -> bool:
    """Return True if `error`, an exception of either database driver, reports corrupt files."""
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        return True
    # psycopg is an optional dependency, so its exception classes cannot be imported here.
    return getattr(error, "sqlstate", None) in _CORRUPTION_SQLSTATES


class Topic(StrEnum):
    """A kind of work that a commit can announce to the threads and processes that wait for it."""

    JOBS = "jobs"
    DELIVERIES = "deliveries"


class Wakeup(Protocol):
    """A subscription to one topic. A notification can be lost, so subscribers must also poll."""

    def wait(self, timeout_seconds: float) -> bool:
        """Wait for a notification. Return True if one has arrived since the previous call."""

    def notify(self) -> None:
        """Wake this subscriber only, for example to make it stop."""

    def close(self) -> None:
        """End the subscription."""


class Lock(Protocol):
    """A lock between processes, which is released when its owner's process exits."""

    def try_acquire(self) -> bool:
        """Acquire the lock or confirm that it is still held. Return False if another owner has it.

        Raise `StorageError` if the state of the lock cannot be determined.
        """

    def close(self) -> None:
        """Release the lock."""


class Backend(ABC):
    """The operations that each kind of database must provide in addition to portable SQL."""

    is_shared: ClassVar[bool]  # Whether nodes on several machines can use the database.
    _lock_remedy: ClassVar[str]  # The advice for an operator when the write lock times out.

    def __init__(self, name: str, engine: Engine) -> None:
        self.name = name  # Identifies the database in messages. It never contains a password.
        self._engine = engine
        # Threads of one process wait here, which is cheaper than waiting in the database.
        self._write_mutex = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Begin a read transaction on one consistent snapshot."""
        with self._open_connection() as connection:
            self._begin_read(connection)
            yield connection

    @contextmanager
    def write(self, topics: Collection[Topic] = ()) -> Iterator[tuple[Connection, datetime]]:
        """Begin a write transaction, and yield its connection and its start time.

        The commit notifies `topics`, which the caller may extend before the commit. Writes are
        serialized, because the audit trail's hash chain needs a total order.
        """
        with self._acquire_write_mutex(), self._open_connection() as connection:
            yield connection, self._begin_write(connection)
            self._commit(connection, topics)

    def close(self) -> None:
        """Close the pooled connections."""
        self._engine.dispose()

    @abstractmethod
    def get_current_time(self) -> datetime:
        """Return the current UTC time according to the clock that stored timestamps use."""

    @abstractmethod
    def create_wakeup(self, topic: Topic) -> Wakeup:
        """Subscribe to the notifications for `topic`."""

    @abstractmethod
    def create_lock(self, name: str, timeout_seconds: float = 0) -> Lock:
        """Return an unacquired lock for work that only one node may do at a time.

        The owner loses the lock unless it calls `try_acquire` at least every `timeout_seconds`.
        If `timeout_seconds` is 0, the lock never expires.
        """

    @abstractmethod
    def create_node_lock(self, roles: Collection[str]) -> Lock:
        """Return the unacquired lock that a node with `roles` holds for as long as it runs."""

    @abstractmethod
    def is_node_running(self, role: str | None = None) -> bool:
        """Return True if a node with `role` is running, or any node if `role` is None."""

    @abstractmethod
    def copy_to(self, path: Path) -> None:
        """Write a consistent snapshot, as a SQLite database, into the empty file at `path`."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Checkpoint the write-ahead log without blocking writers, so that no commit has to."""

    @abstractmethod
    def reclaim_free_space(self) -> None:
        """Return the space of deleted rows to the file system."""

    @abstractmethod
    def scrub_tables(self, table_names: Collection[str]) -> None:
        """Rewrite the tables so that no byte of their deleted rows remains. This blocks writers."""

    @abstractmethod
    def _begin_read(self, connection: Connection) -> None:
        """Start a snapshot transaction."""

    @abstractmethod
    def _begin_write(self, connection: Connection) -> datetime:
        """Start a transaction, acquire the database's write lock, and return the current time."""

    @abstractmethod
    def _commit(self, connection: Connection, topics: Collection[Topic]) -> None:
        """Commit the transaction, and notify the subscribers of `topics`."""

    @abstractmethod
    def _get_remedy(self, error: Exception) -> str:
        """Return the advice for an operator about the driver exception `error`."""

    @contextmanager
    def _acquire_write_mutex(self) -> Iterator[None]:
        if not self._write_mutex.acquire(timeout=BUSY_TIMEOUT_SECONDS):
            raise StorageError(self._format_error("database is locked", self._lock_remedy))
        try:
            yield
        finally:
            self._write_mutex.release()

    @contextmanager
    def _open_connection(self) -> Iterator[Connection]:
        """Yield a pooled connection, and translate the driver's exceptions to `StorageError`.

        Whatever is not committed when the block exits is rolled back.
        """
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            driver_error = error.orig
            if not isinstance(driver_error, self._engine.dialect.loaded_dbapi.Error):
                # `transfer_tables` uses two backends at once. This exception is from the other
                # backend's driver, so that backend translates it.
                raise
            raise self._translate_error(driver_error) from error

    def _translate_error(self, error: Exception) -> StorageError:
        # Only the first line is used, because later lines can quote a row's values.
        cause = str(error).partition("\n")[0].rstrip(".")
        message = self._format_error(cause, self._get_remedy(error))
        return (
            CorruptDatabaseError(message) if is_corruption_error(error) else StorageError(message)
        )

    def _format_error(self, cause: str, remedy: str) -> str:
        return f"The database {self.name} cannot be used: {cause}. {remedy}"
