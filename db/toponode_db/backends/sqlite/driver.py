"""A DB-API adapter that lets SQLAlchemy's sqlite3 dialect drive APSW.

Python's sqlite3 module uses the system's SQLite library, which is often older than
`MIN_SAFE_SQLITE_VERSION`. APSW's wheels include a recent library for every supported platform.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import apsw

type Row = tuple[apsw.SQLiteValue, ...]

# SQLAlchemy reads these attributes from a DB-API module.
Error = apsw.Error
ProgrammingError = apsw.MisuseError
Binary = bytes
paramstyle = "qmark"
sqlite_version_info = tuple(map(int, apsw.sqlite_lib_version().split(".")))

# Earlier versions can corrupt a WAL database that several connections write and checkpoint.
MIN_SAFE_SQLITE_VERSION = (3, 51, 3)


class Cursor:
    """A DB-API cursor that buffers all the rows of a statement."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        self._rows: Iterator[Row] = iter(())
        self.description: Sequence[object] | None = None
        self.rowcount = -1

    @property
    def lastrowid(self) -> int:
        """The ID of the row that this connection inserted last."""
        return self._connection.last_insert_rowid()

    def execute(self, statement: str, parameters: Sequence[apsw.SQLiteValue] = ()) -> None:
        """Run `statement` to completion, so that it does not remain active and hold a lock."""
        cursor = self._connection.cursor()
        cursor.exec_trace = self._capture_description
        self._rows = iter(cursor.execute(statement, parameters).fetchall())
        self.rowcount = self._connection.changes()

    def executemany(
        self, statement: str, parameter_sets: Iterable[Sequence[apsw.SQLiteValue]]
    ) -> None:
        """Run `statement` once for each item of `parameter_sets`."""
        initial_change_count = self._connection.total_changes()
        self._connection.executemany(statement, parameter_sets).fetchall()
        self.rowcount = self._connection.total_changes() - initial_change_count

    def fetchone(self) -> Row | None:
        """Return the next row, or None after the last."""
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Row]:
        """Return up to `size` more rows."""
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Row]:
        """Return the remaining rows."""
        return list(self._rows)

    def close(self) -> None:
        """Do nothing, because no statement remains active."""

    def _capture_description(self, cursor: apsw.Cursor, *_: object) -> bool:
        """Store the result columns before execution, since a completed statement has none."""
        self.description = cursor.description or None
        return True  # Returning False would abort the statement.


class Connection:
    """A DB-API connection that never begins a transaction implicitly."""

    def __init__(self, path: str, busy_timeout_seconds: float, *, read_only: bool) -> None:
        flags = apsw.SQLITE_OPEN_READONLY if read_only else apsw.SQLITE_OPEN_READWRITE
        self.raw = apsw.Connection(path, flags, statementcachesize=256)
        self.raw.set_busy_timeout(round(1000 * busy_timeout_seconds))

    def cursor(self) -> Cursor:
        """Return a new cursor on this connection."""
        return Cursor(self.raw)

    def commit(self) -> None:
        """Commit the open transaction, if there is one."""
        if self.raw.in_transaction:
            self.raw.execute("COMMIT")

    def rollback(self) -> None:
        """Roll back the open transaction, if there is one."""
        if self.raw.in_transaction:
            self.raw.execute("ROLLBACK")

    def create_function(self, *_: object, **__: object) -> None:
        """Ignore SQLAlchemy's registration of REGEXP and floor(), which no query uses."""

    def close(self) -> None:
        """Close the database file."""
        self.raw.close()
