"""A socket read buffer that lets its user inspect bytes before consuming them."""

import mmap
import socket
import time

_MIN_TIMEOUT_SECONDS = 0.001  # A timeout of 0 would make the socket non-blocking.


class ReceiveBuffer:
    """The bytes that a peer has sent and the node has not yet consumed.

    Each read takes all available bytes that fit, which keeps the number of system calls low.
    """

    def __init__(self, capacity_bytes: int) -> None:
        # An anonymous mapping occupies memory only for the pages that are written to.
        self._memory = memoryview(mmap.mmap(-1, capacity_bytes, mmap.MAP_PRIVATE))
        self._start = self._end = 0
        self.last_activity_time = time.monotonic()

    def __len__(self) -> int:
        return self._end - self._start

    def peek(self, source: socket.socket, size: int, timeout_seconds: float) -> memoryview:
        """Return the next `size` bytes without consuming them, or fewer if `source` has closed.

        The view is valid until the next call. Raise TimeoutError if the bytes have not all arrived
        within `timeout_seconds`.
        """
        if self._end - self._start < size:
            self._fill_buffer(source, size, time.monotonic() + timeout_seconds)
        return self._memory[self._start : min(self._start + size, self._end)]

    def consume(self, size: int) -> None:
        """Discard the next `size` bytes, which peek() must already have returned."""
        self._start += size

    def close(self) -> None:
        """Free the memory now, because reference cycles keep a finished association alive."""
        self._memory = memoryview(b"")
        self._start = self._end = 0

    def _fill_buffer(self, source: socket.socket, size: int, deadline: float) -> None:
        """Read from `source` until `size` bytes are buffered or it closes."""
        buffered_size = len(self)
        if not buffered_size or self._start + size > len(self._memory):
            self._memory[:buffered_size] = self._memory[self._start : self._end]
            self._start, self._end = 0, buffered_size
        while self._end - self._start < size:
            source.settimeout(max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS))
            received_size = source.recv_into(self._memory[self._end :])
            if not received_size:
                break
            self._end += received_size
            self.last_activity_time = time.monotonic()
