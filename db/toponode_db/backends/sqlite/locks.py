"""Locks for the SQLite backend.

Only one node may use a data directory, which a flock() on that directory enforces. That node has
every role, so no other lock is ever contended.
"""

import fcntl
import os
import time
from contextlib import closing
from pathlib import Path

# Acquisition is retried because `is_directory_locked` briefly holds a shared lock.
_ACQUIRE_ATTEMPT_COUNT = 10
_ACQUIRE_RETRY_DELAY_SECONDS = 0.05


class DirectoryLock:
    """A `Lock` that is an exclusive flock() on a directory."""

    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(directory, os.O_RDONLY)

    def try_acquire(self) -> bool:
        """Acquire the exclusive lock. Return False if another node holds it."""
        for _ in range(_ACQUIRE_ATTEMPT_COUNT):
            if self.try_flock(fcntl.LOCK_EX):
                return True
            time.sleep(_ACQUIRE_RETRY_DELAY_SECONDS)
        return False

    def try_flock(self, operation: int) -> bool:
        """Apply `operation`, LOCK_EX or LOCK_SH, without blocking. Return True on success."""
        try:
            fcntl.flock(self._descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """Release the lock by closing the directory."""
        os.close(self._descriptor)


def is_directory_locked(directory: Path) -> bool:
    """Return True if a node holds the exclusive lock on `directory`."""
    with closing(DirectoryLock(directory)) as lock:
        return not lock.try_flock(fcntl.LOCK_SH)


class UncontendedLock:
    """A `Lock` for which there can be no other owner."""

    def try_acquire(self) -> bool:
        """Return True, because acquisition always succeeds."""
        return True

    def close(self) -> None:
        """Do nothing, because no resource is held."""
