"""An association's socket, with buffered reads, a PDU size limit and a recorded close reason."""

import contextlib
import select
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from typing import override

from pynetdicom.association import Association
from pynetdicom.transport import AddressInformation, AssociationSocket

from toponode.dimse.errors import TIMED_OUT, ConnectionFailure, FailureKind
from toponode.dimse.limits import MAX_PDU_BYTES, PDU_TIMEOUT_SECONDS
from toponode.dimse.pynetdicom_patches.state_machine import DulEvent, DulState
from toponode.dimse.pynetdicom_patches.wakeup import TIMER_CHECK_INTERVAL_SECONDS, WakeupSignal
from toponode.dimse.receive_buffer import ReceiveBuffer

_PDU_HEADER_BYTES = 6
_BUFFERED_PDU_COUNT = 2  # The fast discard path inspects a command and its first data fragment.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER enabled, with a timeout of 0.

_ABORTS_FOR_CAUSE = FailureKind.INVALID_INPUT, FailureKind.EVICTED
# One failure often leads to others: after the node aborts, reading fails too. A connection keeps
# the first reason of the highest priority. Kinds that are not listed have priority 0.
_CLOSE_REASON_PRIORITIES = {
    FailureKind.INVALID_INPUT: 3,
    FailureKind.EVICTED: 3,
    FailureKind.CANCELED: 2,
    FailureKind.TLS: 1,
    FailureKind.TIMEOUT: 1,
}


class Connection(AssociationSocket):
    """The TCP or TLS connection of one association.

    Pass `client_socket` for an accepted connection, or the local `address` for an outgoing one.
    Setting `wakeup` ends a wait for data.
    """

    def __init__(
        self,
        association: Association,
        wakeup: WakeupSignal,
        client_socket: socket.socket | None = None,
        address: AddressInformation | None = None,
    ) -> None:
        super().__init__(association, client_socket, address)
        self._wakeup = wakeup
        capacity_bytes = _BUFFERED_PDU_COUNT * (_PDU_HEADER_BYTES + MAX_PDU_BYTES)
        self.receive_buffer = ReceiveBuffer(capacity_bytes)
        self.close_reason: ConnectionFailure | None = None
        # Called before pynetdicom reads a message. Returns True if it has consumed the message.
        self.fast_discard: Callable[[], bool] | None = None
        self.has_truncated_instance = False  # The fast discard path read a partial instance.
        assert self.socket
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def was_aborted_for_cause(self) -> bool:
        """Whether the node aborted the connection for invalid input or to evict an idle peer."""
        return self.close_reason is not None and self.close_reason.kind in _ABORTS_FOR_CAUSE

    def record_close_reason(self, reason: ConnectionFailure) -> None:
        """Set `close_reason`, unless it already has a reason of the same or a higher priority."""
        if self.close_reason is None or _get_priority(reason) > _get_priority(self.close_reason):
            self.close_reason = reason

    def abort(self, reason: ConnectionFailure) -> None:
        """Reset the connection, from any thread. The DUL provider then ends the association."""
        self.record_close_reason(reason)
        self._wakeup.set()
        if network_socket := self.socket:
            with contextlib.suppress(OSError):
                # A sender that is blocked on the node's full TCP buffer detects only a reset.
                network_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                socket.socket.shutdown(network_socket, socket.SHUT_RDWR)  # Bypasses TLS.

    def release_resources(self) -> None:
        """Close the sockets and free the receive buffer."""
        self._wakeup.close()
        if network_socket := self.socket:
            network_socket.close()
        self.receive_buffer.close()

    def restart_idle_timer(self) -> None:
        """Restart pynetdicom's idle timer, after reading data that pynetdicom will not see."""
        self.assoc.dul._idle_timer.restart()

    def peek(self, size: int, offset: int = 0, timeout_seconds: float | None = None) -> memoryview:
        """Return `size` bytes from `offset` in the next two PDUs, without consuming them.

        Fewer bytes are returned if the connection has ended. A `size` over MAX_PDU_BYTES aborts the
        connection. The default timeout is PDU_TIMEOUT_SECONDS.
        """
        assert self.socket
        if size > MAX_PDU_BYTES:
            detail = (
                f"The peer sent a PDU of {size:,} bytes, "
                f"which exceeds the maximum of {MAX_PDU_BYTES:,} bytes."
            )
            self.abort(ConnectionFailure(FailureKind.INVALID_INPUT, detail))
            return memoryview(b"")
        timeout_seconds = timeout_seconds or PDU_TIMEOUT_SECONDS
        try:
            return self.receive_buffer.peek(self.socket, offset + size, timeout_seconds)[offset:]
        except OSError as error:
            self._record_socket_error(error)
            raise

    @property
    @override
    def ready(self) -> bool:
        """Whether there is data to read, after waiting for data, a wakeup or the timer interval.

        pynetdicom's version returns at once, and is therefore called 1,000 times a second.
        """
        network_socket = self.socket
        if self.receive_buffer:
            return True
        if isinstance(network_socket, ssl.SSLSocket) and network_socket.pending():
            return True
        poller = select.poll()  # select() cannot watch a file descriptor of 1,024 or more.
        wakeup_descriptor = self._wakeup.fileno()
        poller.register(wakeup_descriptor, select.POLLIN)
        descriptor = network_socket.fileno() if network_socket and self._is_connected else -1
        if descriptor >= 0:
            poller.register(descriptor, select.POLLIN)
        elif self._is_connected:  # Another thread has closed the socket.
            self.event_queue.put(DulEvent.CONNECTION_CLOSED)
        timeout_milliseconds = 0 if self._is_provider_busy else TIMER_CHECK_INTERVAL_SECONDS * 1000
        ready_descriptors = dict(poller.poll(timeout_milliseconds))
        if wakeup_descriptor in ready_descriptors:
            self._wakeup.clear()
        return descriptor in ready_descriptors

    @override
    def recv(self, nr_bytes: int) -> bytearray:
        """Consume and return the next `nr_bytes` bytes, or fewer if the connection has ended."""
        data = bytearray(self.peek(nr_bytes))
        self.receive_buffer.consume(len(data))
        return data

    @override
    def send(self, bytestream: bytes, *additional_pdus: bytes) -> None:
        """Send one or more encoded PDUs together. A failure closes the association."""
        try:
            assert self.socket
            # The timeout applies to each send() call, not to the whole transfer.
            self.socket.settimeout(PDU_TIMEOUT_SECONDS)
            unsent = memoryview(b"".join((bytestream, *additional_pdus)))
            while unsent:
                sent_size = self.socket.send(unsent[:MAX_PDU_BYTES])
                unsent = unsent[sent_size:]
        except OSError, AssertionError:
            self.event_queue.put(DulEvent.CONNECTION_CLOSED)

    @override
    def _shutdown_socket(self) -> None:
        """Record why connect() failed. pynetdicom calls this from its exception handler."""
        if not self._is_connected:
            self._record_socket_error(sys.exception())
        super()._shutdown_socket()

    @property
    def _is_provider_busy(self) -> bool:
        """Whether the DUL provider can make progress without data from the peer."""
        provider = self.assoc.dul
        is_closing = provider.state_machine.current_state == DulState.AWAITING_CLOSE
        return is_closing or not provider.event_queue.empty()

    def _record_socket_error(self, error: BaseException | None) -> None:
        """Record a TLS error or a timeout. Any other error is an ordinary disconnection."""
        if isinstance(error, ssl.SSLError):
            self.record_close_reason(ConnectionFailure.from_tls_error(error))
        elif isinstance(error, TimeoutError):
            self.record_close_reason(TIMED_OUT)


def _get_priority(reason: ConnectionFailure) -> int:
    return _CLOSE_REASON_PRIORITIES.get(reason.kind, 0)
