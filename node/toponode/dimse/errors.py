"""The exceptions of a failed request to a peer, and the reasons for which a connection closes."""

import ssl
from dataclasses import dataclass
from enum import Enum, auto

from toponode.errors import NodeError


class PeerError(NodeError):
    """A request to a peer failed. The message is the reason that users see."""

    def __init__(self, reason: str, comment: str = "") -> None:
        super().__init__(reason)
        self.comment = comment  # The peer's Error Comment. It may name a patient: never log it.


class UnreachableError(PeerError):
    """No request can be sent to the peer at present."""


class TransientError(PeerError):
    """The request failed, and may succeed if it is retried."""


class RefusedError(PeerError):
    """The peer will refuse the request until its configuration or the node's is changed."""


class FailureKind(Enum):
    """The cause of a connection that ended without an orderly release."""

    # The node aborted the connection.
    INVALID_INPUT = auto()  # The peer exceeded a limit, or sent an invalid command.
    EVICTED = auto()  # The association was idle, and a new one needed its slot.
    CANCELED = auto()  # The node is stopping or has canceled the request. Not a peer error.
    # The transport failed.
    TLS = auto()
    TIMEOUT = auto()
    # The association failed.
    PEER_ABORT = auto()
    DISCONNECTED = auto()
    PROTOCOL_ERROR = auto()
    NO_ACCEPTED_CONTEXT = auto()


@dataclass(frozen=True)
class ConnectionFailure:
    """Why a connection closed. Code branches on `kind`; `detail` is a message for the operator."""

    kind: FailureKind
    detail: str

    @classmethod
    def from_tls_error(cls, error: ssl.SSLError) -> ConnectionFailure:
        """Describe `error`, naming the party whose certificate must be checked."""
        cause = getattr(error, "verify_message", None) or error.reason or "no reason given"
        if "ALERT" in cause and ("CERTIFICATE" in cause or "UNKNOWN_CA" in cause):
            detail = (
                f"TLS failed: the peer does not accept this node's certificate ({cause}). "
                "Check the node's certificate, and that the peer trusts its issuer."
            )
        else:
            detail = (
                f"TLS failed ({cause}). Check the peer's certificate, and that both the peer and "
                "the node are configured for TLS."
            )
        return cls(FailureKind.TLS, detail)


CANCELED = ConnectionFailure(FailureKind.CANCELED, "The node canceled the association.")
TIMED_OUT = ConnectionFailure(FailureKind.TIMEOUT, "The connection timed out waiting for the peer.")
