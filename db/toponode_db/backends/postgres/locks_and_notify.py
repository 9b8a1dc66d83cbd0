"""Advisory locks and LISTEN subscriptions.

Both are state of a PostgreSQL session, so each object has a dedicated connection outside the
pool, and reconnects when that connection is lost.
"""

import hashlib
import os
import select
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import StrEnum

import psycopg

from toponode_db.backends.base import Topic
from toponode_db.errors import StorageError

type ConnectionFactory = Callable[[], psycopg.Connection]

_RECONNECT_INTERVAL_SECONDS = 1.0
_PIPE_CAPACITY_BYTES = 65536


def compute_lock_key(name: str) -> int:
    """Return the advisory lock key for `name`.

    The key is below 2**31, so that pg_locks shows all of it in the column objid.
    """
    return int.from_bytes(hashlib.sha256(f"toponode {name}".encode()).digest()[:4]) >> 1


def get_channel_name(topic: Topic) -> str:
    """Return the LISTEN and NOTIFY channel of `topic`."""
    return f"toponode_{topic}"


class _DedicatedSession:
    def __init__(self, connect: ConnectionFactory) -> None:
        self._connect = connect
        self._connection: psycopg.Connection | None = None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class PostgresWakeup(_DedicatedSession):
    """A `Wakeup` that listens on a PostgreSQL channel, and on a pipe for local notifications."""

    def __init__(self, connect: ConnectionFactory, topic: Topic) -> None:
        super().__init__(connect)
        self._topic = topic
        self._read_descriptor, self._write_descriptor = os.pipe()
        os.set_blocking(self._write_descriptor, False)
        self._try_listen()

    def wait(self, timeout_seconds: float) -> bool:
        """Wait for a notification. Return True if one has arrived, or may have been missed."""
        if not self._connection and self._try_listen():
            return True  # Notifications were not delivered while there was no connection.
        poller = select.poll()
        poller.register(self._read_descriptor, select.POLLIN)
        if self._connection:
            poller.register(self._connection.fileno(), select.POLLIN)
        else:
            timeout_seconds = min(timeout_seconds, _RECONNECT_INTERVAL_SECONDS)
        ready_descriptors = dict(poller.poll(1000 * max(0, timeout_seconds)))
        if self._read_descriptor in ready_descriptors:
            os.read(self._read_descriptor, _PIPE_CAPACITY_BYTES)
        if ready_descriptors:
            self._drain_notifications()
        return bool(ready_descriptors)

    def notify(self) -> None:
        """Wake this subscriber through its pipe."""
        with suppress(OSError):  # If the pipe is full, the reader wakes anyway.
            os.write(self._write_descriptor, b"!")

    def close(self) -> None:
        """Close the connection and the pipe."""
        self._disconnect()
        write_descriptor = self._write_descriptor
        self._write_descriptor = -1  # A late notify() must not write to a reused descriptor.
        os.close(self._read_descriptor)
        os.close(write_descriptor)

    def _try_listen(self) -> bool:
        try:
            self._connection = self._connect()
            self._connection.execute(f"LISTEN {get_channel_name(self._topic)}")
        except psycopg.Error:
            self._disconnect()
        return self._connection is not None

    def _drain_notifications(self) -> None:
        if not self._connection:
            return
        try:
            list(self._connection.notifies(timeout=0))
        except psycopg.Error:
            self._disconnect()


class LockMode(StrEnum):
    """The mode of an advisory lock. Each value is the SQL function that tries to acquire it."""

    EXCLUSIVE = "pg_try_advisory_lock"
    SHARED = "pg_try_advisory_lock_shared"


class AdvisoryLock(_DedicatedSession):
    """A `Lock` that consists of one session-level advisory lock for each of `names`."""

    def __init__(
        self,
        connect: ConnectionFactory,
        translate_error: Callable[[Exception], StorageError],
        *,
        names: Collection[str],
        mode: LockMode,
        timeout_seconds: float = 0,
    ) -> None:
        super().__init__(connect)
        self._translate_error = translate_error
        self._keys = [compute_lock_key(name) for name in names]
        self._acquire_statement = f"SELECT bool_and({mode}(key)) FROM unnest(%s::bigint[]) AS key"
        self._timeout_milliseconds = round(timeout_seconds * 1000)
        self._is_held = False

    def try_acquire(self) -> bool:
        """Acquire or confirm the lock, reconnecting once if the session was lost."""
        with suppress(psycopg.Error):
            if self._connection:
                return self._acquire_or_confirm(self._connection)
        self._disconnect()
        try:
            self._connection = self._connect()
            self._is_held = False
            # The server ends an idle session, which releases the locks of an unresponsive owner.
            self._connection.execute(f"SET idle_session_timeout = {self._timeout_milliseconds}")
            return self._acquire_or_confirm(self._connection)
        except psycopg.Error as error:
            self._disconnect()
            raise self._translate_error(error) from error

    def close(self) -> None:
        """Release the lock before returning.

        Disconnecting is not enough, because the server notices a closed connection with a delay.
        """
        with suppress(psycopg.Error):
            if self._connection:
                self._connection.execute("SELECT pg_advisory_unlock_all()")
        self._disconnect()

    def _acquire_or_confirm(self, connection: psycopg.Connection) -> bool:
        if self._is_held:
            connection.execute("SELECT")  # The lock is held for as long as the session is alive.
        else:
            row = connection.execute(self._acquire_statement, [self._keys]).fetchone()
            self._is_held = row == (True,)
        return self._is_held
