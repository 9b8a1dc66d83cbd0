"""Wakes a blocked thread when there is work, so that the thread need not poll."""

import contextlib
import queue
import socket
from collections.abc import Callable
from typing import Any, override

TIMER_CHECK_INTERVAL_SECONDS = 0.25  # The longest wait, because pynetdicom's timers are polled.


class WakeupSignal:
    """An event that poll() can wait for, together with a network socket."""

    def __init__(self) -> None:
        self._read_socket, self._write_socket = socket.socketpair()
        self._write_socket.settimeout(0)  # Non-blocking.

    def fileno(self) -> int:
        """Return the file descriptor that is readable while the signal is set."""
        return self._read_socket.fileno()

    def set(self) -> None:
        """Wake the waiting thread. Any thread may call this, even after close()."""
        with contextlib.suppress(OSError):
            self._write_socket.send(b"!")

    def clear(self) -> None:
        """Reset the signal. This blocks unless the signal is set."""
        self._read_socket.recv(4096)

    def close(self) -> None:
        """Close the signal's sockets."""
        self._read_socket.close()
        self._write_socket.close()


class WakeupQueue(queue.Queue[Any]):
    """A queue that calls `wake_consumer` when it changes from empty to non-empty."""

    def __init__(self, wake_consumer: Callable[[], None]) -> None:
        super().__init__()
        self._wake_consumer = wake_consumer

    @override
    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(item, block, timeout)
        if self.qsize() <= 1:  # Otherwise an earlier item has already woken the consumer.
            self._wake_consumer()
