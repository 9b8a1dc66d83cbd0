"""A DICOM server that reports connection failures, and that an idle peer cannot block."""

import contextlib
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, override

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.transport import ThreadedAssociationServer

from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.errors import CANCELED, TIMED_OUT, ConnectionFailure, FailureKind
from toponode.dimse.limits import HANDSHAKE_TIMEOUT_SECONDS
from toponode.dimse.pynetdicom_patches.association import PatchedRequestHandler
from toponode.dimse.pynetdicom_patches.connection import Connection

MAX_PENDING_CONNECTIONS = 128  # A connection is pending until it requests an association.
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.1

_HANDSHAKE_TIMED_OUT = ConnectionFailure(
    FailureKind.TIMEOUT, f"The peer sent no data for {HANDSHAKE_TIMEOUT_SECONDS:g} seconds."
)
_DISCONNECTED = ConnectionFailure(
    FailureKind.DISCONNECTED, "The peer disconnected without releasing the association."
)
_NO_ACCEPTED_CONTEXT = ConnectionFailure(
    FailureKind.NO_ACCEPTED_CONTEXT,
    "The peer proposed no presentation context that the node accepts from it. "
    "Configure the peer to propose a Storage SOP class or Verification.",
)

# Receives the calling AE title (empty if the peer has not sent one), the address and the failure.
type FailureCallback = Callable[[str, str, ConnectionFailure], None]


class DimseServer(ThreadedAssociationServer):
    """Listens on `address` from construction until stop_listening().

    `on_failure` is called for each connection that ends abnormally.
    """

    daemon_threads = True
    block_on_close = False
    request_queue_size = 256

    def __init__(
        self,
        entity: ApplicationEntity,
        address: tuple[str, int],
        handlers: Sequence[evt.EventHandlerType],
        tls_context: ssl.SSLContext | None = None,
        on_failure: FailureCallback = lambda calling_ae_title, address, failure: None,
    ) -> None:
        self.tls_context = tls_context
        self.on_failure = on_failure
        self.pending_connections = _PendingConnections()
        super().__init__(
            entity,
            address,
            entity.ae_title,
            entity.supported_contexts,
            ssl_context=None,  # _ConnectionHandler performs the TLS handshake.
            evt_handlers=list(handlers),
            request_handler=_ConnectionHandler,
        )
        self.thread = threading.Thread(
            target=self.serve_forever, args=[_SHUTDOWN_POLL_INTERVAL_SECONDS], daemon=True
        )
        self.thread.start()

    @override
    def service_actions(self) -> None:
        """Skip pynetdicom's periodic garbage collection, which would stall every association."""

    @override
    def handle_error(self, request: Any, client_address: Any) -> None:
        """Suppress the traceback that the base class prints even if the peer only disconnected."""

    def stop_listening(self) -> None:
        """Close the listening socket. Established associations continue."""
        socketserver.BaseServer.shutdown(self)
        self.server_close()


class _PendingConnections:
    """The connections that have not yet requested an association, oldest first."""

    def __init__(self) -> None:
        self._sockets: dict[_ConnectionHandler, socket.socket] = {}
        self._lock = threading.Lock()

    def add(self, handler: _ConnectionHandler) -> None:
        """Register `handler`'s current socket, and close the oldest one if there are too many.

        A DICOM sender requests its association immediately, so the oldest pending connection is
        unlikely to belong to one.
        """
        with self._lock:
            self._sockets[handler] = handler.request
            if len(self._sockets) > MAX_PENDING_CONNECTIONS:
                oldest_socket = self._sockets.pop(next(iter(self._sockets)))
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(oldest_socket, socket.SHUT_RDWR)  # Bypasses TLS.

    def remove(self, handler: _ConnectionHandler) -> None:
        """Unregister `handler`'s socket, if it is still registered."""
        with self._lock:
            self._sockets.pop(handler, None)


class _ConnectionHandler(PatchedRequestHandler):
    """Serves one connection, in a thread of its own."""

    server: DimseServer

    @override
    def handle(self) -> None:
        """Perform the TLS handshake, and then serve the association.

        pynetdicom would perform the handshake in the accepting thread, where one slow peer would
        block every new connection.
        """
        plain_socket = self.request
        plain_socket.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
        try:
            self.server.pending_connections.add(self)
            if not plain_socket.recv(1, socket.MSG_PEEK):  # A port monitor sends no data.
                return
            if tls_context := self.server.tls_context:
                self._start_tls(tls_context)
            self._serve_association()
        except ssl.SSLError as error:
            self._report_failure(ConnectionFailure.from_tls_error(error))
        except TimeoutError:
            self._report_failure(_HANDSHAKE_TIMED_OUT)
        except OSError as error:
            # A reset before TLS has started is normal: some port monitors close that way.
            if self.request is not plain_socket:
                detail = f"TLS failed: {error.strerror}."
                self._report_failure(ConnectionFailure(FailureKind.TLS, detail))
        finally:
            self.server.pending_connections.remove(self)
            self.request.close()

    def _start_tls(self, tls_context: ssl.SSLContext) -> None:
        self.request = tls_context.wrap_socket(
            self.request, server_side=True, do_handshake_on_connect=False
        )
        self.server.pending_connections.add(self)  # Wrapping has detached the plain socket.
        self.request.do_handshake()

    def _serve_association(self) -> None:
        association = self.create_patched_association()
        association.acse_timeout = HANDSHAKE_TIMEOUT_SECONDS
        association.bind(evt.EVT_REQUESTED, lambda _: self.server.pending_connections.remove(self))
        association.start()
        association.join()
        if failure := _diagnose_failure(association):
            request = association.requestor.primitive
            self._report_failure(failure, request.calling_ae_title if request else "")

    def _report_failure(self, failure: ConnectionFailure, calling_ae_title: str = "") -> None:
        self.server.on_failure(calling_ae_title, self.client_address[0], failure)


def _diagnose_failure(association: Association) -> ConnectionFailure | None:
    """Return why the finished `association` failed, or None if there is nothing to report."""
    connection = get_connection(association)
    close_reason = connection.close_reason
    if connection.was_aborted_for_cause:
        return close_reason
    if close_reason == CANCELED or association.is_rejected:
        return None
    if association.requestor.primitive and not association.accepted_contexts:
        return _NO_ACCEPTED_CONTEXT
    if association.is_released:
        return None
    if close_reason and close_reason.kind is FailureKind.TLS:
        return close_reason
    failure = TIMED_OUT if association.dul.idle_timer_expired() else close_reason or _DISCONNECTED
    if association.dimse.message or connection.has_truncated_instance:
        detail = f"{failure.detail} The instance that was being received is not stored."
        return replace(failure, detail=detail)
    return failure


def get_connection(association: Association) -> Connection:
    """Return the connection that carries `association`."""
    assert isinstance(association.dul.socket, Connection)
    return association.dul.socket
