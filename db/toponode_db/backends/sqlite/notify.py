"""Notifications between the processes that use one SQLite database.

Each subscriber owns a named pipe in the data directory. A Unix socket is not used because its path
is limited to about 100 bytes.
"""

import errno
import os
import select
import uuid
from contextlib import suppress
from pathlib import Path

from toponode_db.backends.base import Topic

_PIPE_CAPACITY_BYTES = 65536


class PipeWakeup:
    """A `Wakeup` that waits on a named pipe in `directory`, whose name starts with the topic."""

    def __init__(self, directory: Path, topic: Topic) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        temporary_path = directory / uuid.uuid4().hex
        os.mkfifo(temporary_path, 0o600)
        self._descriptor = os.open(temporary_path, os.O_RDWR | os.O_NONBLOCK)
        # The pipe gets its final name after it is open, because notifiers delete a pipe that has
        # no reader.
        self._path = temporary_path.rename(directory / f"{topic}-{temporary_path.name}")

    def wait(self, timeout_seconds: float) -> bool:
        """Wait until the pipe is readable, and empty it. Return False if the timeout expires."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        if not poller.poll(1000 * max(0, timeout_seconds)):
            return False
        return bool(os.read(self._descriptor, _PIPE_CAPACITY_BYTES))

    def notify(self) -> None:
        """Wake this subscriber only."""
        _notify_pipe(self._path)

    def close(self) -> None:
        """Delete and close the pipe."""
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def notify_subscribers(directory: Path, topic: Topic) -> None:
    """Wake every subscriber of `topic`. Failures are ignored, because subscribers also poll."""
    with suppress(OSError):
        for path in directory.iterdir():
            if path.name.startswith(topic):
                _notify_pipe(path)


def _notify_pipe(path: Path) -> None:
    """Write one byte to the pipe at `path`, or delete the pipe if its reader has exited."""
    with suppress(OSError):  # If the pipe is full, the reader wakes anyway.
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:
                path.unlink()
            return
        try:
            os.write(descriptor, b"!")
        finally:
            os.close(descriptor)
