"""Sends audit messages to the audit record repository, by syslog over TLS (RFC 5425)."""

import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress

from toponode.atna.event_types import is_failure
from toponode.atna.message import build_audit_message
from toponode.errors import NodeError
from toponode.settings.schema import SyslogSettings
from toponode.settings.tls import get_client_context
from toponode_db.audit import forwarding
from toponode_db.audit.forwarding import PendingEvent
from toponode_db.database import Database

_BATCH_SIZE = 2000
_MAX_BATCHES_PER_CALL = 5
_SOCKET_TIMEOUT_SECONDS = 10.0
_REJECTION_TIMEOUT_SECONDS = 0.2  # How long a server has to reject the node by disconnecting.

_SECURITY_FACILITY = 10  # PS3.15 A.6 specifies this syslog facility.
_WARNING_SEVERITY = 4
_NOTICE_SEVERITY = 5


def forward_audit_events(
    database: Database, syslog_settings: SyslogSettings, ae_title: str
) -> None:
    """Send the oldest events that have not been forwarded, in a limited number of batches.

    The stored cursor advances only after a batch has been sent. A batch whose arrival is uncertain
    is sent again by the next call, so the repository may receive a message twice.
    """
    for _ in range(_MAX_BATCHES_PER_CALL):
        batch = forwarding.load_pending_events(database, _BATCH_SIZE)
        if not batch:
            return
        send_syslog_frames(
            syslog_settings, [_build_frame(pending_event, ae_title) for pending_event in batch]
        )
        forwarding.mark_forwarded(database, batch[-1].event.id)
        if len(batch) < _BATCH_SIZE:
            return


def send_syslog_frames(syslog_settings: SyslogSettings, frames: Sequence[bytes]) -> None:
    """Send `frames` on a new TLS connection, or raise NodeError if they may not have arrived.

    Syslog has no acknowledgments. The frames count as received if the server closes the connection
    only after the node's TLS close_notify, because the server has then read all that preceded it.
    """
    host, port = syslog_settings.host, syslog_settings.port
    server_name = syslog_settings.tls.server_name or host
    try:
        with (
            socket.create_connection((host, port), _SOCKET_TIMEOUT_SECONDS) as tcp_socket,
            get_client_context(syslog_settings.tls).wrap_socket(
                tcp_socket, server_hostname=server_name
            ) as connection,
        ):
            connection.sendall(b"".join(frames))
            connection.settimeout(_REJECTION_TIMEOUT_SECONDS)
            # A syslog server sends no data, so a timeout is the expected outcome of this read.
            with suppress(TimeoutError):
                connection.recv(1)
                raise ConnectionError("the server closed the connection")
            connection.settimeout(_SOCKET_TIMEOUT_SECONDS)
            # A server may disconnect without sending its own close_notify.
            with suppress(ssl.SSLEOFError):
                connection.unwrap()
    except OSError as error:
        raise NodeError(
            f"The audit repository at {host}:{port} does not accept messages "
            f"({error.strerror or error}). The events stay queued and will be sent again. "
            "Check that the repository is running, and check the audit.syslog.tls settings."
        ) from error


def _build_frame(pending_event: PendingEvent, ae_title: str) -> bytes:
    """Return the event as an RFC 5424 message, prefixed with its length as RFC 5425 requires."""
    event = pending_event.event
    host_name = socket.gethostname()
    severity = _WARNING_SEVERITY if is_failure(event.action) else _NOTICE_SEVERITY
    priority = 8 * _SECURITY_FACILITY + severity
    # The byte order mark at the end declares that the message body is UTF-8.
    header = f"<{priority}>1 {event.at.isoformat()} {host_name} toponode - IHE+RFC-3881 - \ufeff"
    message = header.encode() + build_audit_message(pending_event, ae_title, host_name)
    return b"%d %b" % (len(message), message)
