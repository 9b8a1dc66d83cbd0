"""The `Database` handle, which runs read and write transactions on SQLite or PostgreSQL."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from sqlalchemy import Connection

from toponode_db.backends.base import Backend, Topic
from toponode_db.backends.sqlite.backend import SqliteBackend
from toponode_db.errors import StorageError

SQLITE_FILE_NAME = "toponode.sqlite"

# The type that `Database.read` yields, for the node, which must not import SQLAlchemy.
type ReadConnection = Connection


@dataclass
class Transaction:
    """An open write transaction."""

    connection: Connection
    now: datetime  # The timestamp for everything that this transaction writes.
    topics_to_notify: set[Topic]  # The topics to notify when the transaction commits.


class _DryRunRollbackError(Exception):
    """Raised at the end of a dry run to roll its transaction back."""


def open_backend(data_directory: Path, url: str | None) -> Backend:
    """Return the PostgreSQL backend for `url`, or the SQLite backend if there is no URL."""
    if not url:
        return SqliteBackend(data_directory / SQLITE_FILE_NAME)
    # The import is deferred because psycopg is an optional dependency.
    from toponode_db.backends.postgres.backend import PostgresBackend

    return PostgresBackend(url)


def is_node_running(data_directory: Path, url: str | None, role: str) -> bool:
    """Return True if a node with `role` is running, without creating or migrating a database."""
    if not url and not (data_directory / SQLITE_FILE_NAME).exists():
        return False
    with closing(open_backend(data_directory, url)) as backend:
        return backend.is_node_running(role)


class Database:
    """A SQLite database in `data_directory`, or the PostgreSQL database at `url`.

    The constructor does not create or migrate the tables. Use `open_database` for that.
    """

    def __init__(self, data_directory: Path, url: str | None = None) -> None:
        self.data_directory = data_directory
        self.sqlite_path = data_directory / SQLITE_FILE_NAME
        if url and self.sqlite_path.exists():
            # Continuing would abandon the queued jobs and the audit trail in the SQLite file.
            raise StorageError(
                f"database_url is set, but the SQLite database {self.sqlite_path} still exists. "
                "Run `toponode move` to transfer it to PostgreSQL."
            )
        self.backend = open_backend(data_directory, url)

    def read(self) -> AbstractContextManager[Connection]:
        """Begin a read transaction, which sees one consistent snapshot.

        Keep it short, because the database cannot reclaim deleted rows while it is open.
        """
        return self.backend.read()

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Begin a write transaction, which is atomic and is durable when the block exits."""
        topics: set[Topic] = set()
        with self.backend.write(topics) as (connection, start_time):
            yield Transaction(connection, start_time, topics)

    @contextmanager
    def begin_dry_run(self) -> Iterator[Transaction]:
        """Begin a write transaction that is always rolled back, to test whether a write works."""
        with suppress(_DryRunRollbackError), self.write() as transaction:
            yield transaction
            raise _DryRunRollbackError

    def get_current_time(self) -> datetime:
        """Return the current UTC time according to the clock that stored timestamps use."""
        return self.backend.get_current_time()

    def close(self) -> None:
        """Close the pooled connections."""
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
