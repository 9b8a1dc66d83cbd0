"""A DICOM client that opens its association on demand, and reuses it for later requests."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.errors import (
    CANCELED,
    FailureKind,
    PeerError,
    RefusedError,
    TransientError,
    UnreachableError,
)
from toponode.dimse.limits import MAX_PDU_BYTES, RESPONSE_TIMEOUT_SECONDS
from toponode.dimse.status_codes import SUCCESS
from toponode.settings.schema import Peer
from toponode.settings.tls import get_client_context

VERIFICATION_SOP_CLASS = UID("1.2.840.10008.1.1")
_REJECTED_PERMANENT = 1  # The Result field of an A-ASSOCIATE-RJ (PS3.8 9.3.4).
_MAX_NAMED_SOP_CLASSES = 2  # In the message for a peer that accepts no context.

# As pynetdicom returns a response: its status elements, and its data set if it has one.
DimseResponse = tuple[Dataset, Dataset | None]


class DimseClient:
    """Sends requests to one configured peer.

    `associate_options` are passed to pynetdicom's AE.associate().
    """

    def __init__(
        self,
        ae_title: str,
        peer: Peer,
        contexts: Sequence[PresentationContext],
        **associate_options: Any,
    ) -> None:
        self._entity = ApplicationEntity(ae_title)
        self._peer = peer
        self._contexts = list(contexts)
        self._associate_options = associate_options
        self._association: Association | None = None

    @property
    def is_open(self) -> bool:
        """Whether an association is established."""
        return bool(self._association and self._association.is_established)

    def open(self) -> Association:
        """Return the established association, requesting a new one if necessary.

        Raise RefusedError if a retry cannot succeed, and UnreachableError for any other failure.
        """
        if not (self._association and self.is_open):
            self._association = self._request_association()
        return self._association

    def accepts_sop_class(self, sop_class: str) -> bool:
        """Return True if the peer accepts `sop_class`, opening the association if necessary."""
        contexts = self.open().accepted_contexts
        return any(context.abstract_syntax == sop_class for context in contexts)

    def send_request(
        self,
        send: Callable[[Association], Iterable[DimseResponse]],
        timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS,
    ) -> Iterator[DimseResponse]:
        """Call `send` on the association, and yield the responses to its request.

        Raise TransientError if the association ends or a response takes over `timeout_seconds`.
        """
        association = self.open()
        association.dimse_timeout = timeout_seconds
        with contextlib.suppress(RuntimeError):  # The peer has just closed the association.
            for status, dataset in send(association):
                if "Status" not in status:  # This is how pynetdicom reports a timeout or an abort.
                    break
                yield status, dataset
            else:
                return
        self.abort()
        raise TransientError(
            f"{self._peer_label} did not respond to the request: the association was aborted or "
            f"the {timeout_seconds:g} s timeout expired. The request will be retried."
        )

    def send_echo(self) -> None:
        """Send a C-ECHO, and raise UnreachableError unless it succeeds.

        For a peer that does not accept Verification, an established association is sufficient.
        """
        if (
            self.accepts_sop_class(VERIFICATION_SOP_CLASS)
            and self.open().send_c_echo().get("Status") != SUCCESS
        ):
            raise UnreachableError(
                f"{self._peer_label} did not respond to C-ECHO with Success. Check the peer's log."
            )

    def interrupt(self) -> None:
        """Make a request that is waiting for the peer fail at once. Any thread may call this."""
        if connection := self._entity.last_outgoing_connection:
            connection.abort(CANCELED)

    def abort(self) -> None:
        """End the association without waiting for the peer."""
        self.interrupt()
        if self._association:
            self._association.kill()
        self._association = None

    def close(self) -> None:
        """Release the association, if there is one."""
        if self._association:
            self._association.release()
        self._association = None

    @property
    def _peer_label(self) -> str:
        peer = self._peer
        return f"{peer.name} ({peer.ae_title} at {peer.host}:{peer.port})"

    def _request_association(self) -> Association:
        peer = self._peer
        tls_args = None
        if peer.tls:
            tls_args = get_client_context(peer.tls), peer.tls.server_name or peer.host
        try:
            association = self._entity.associate(
                peer.host,
                peer.port,
                self._contexts,
                ae_title=peer.ae_title,
                max_pdu=MAX_PDU_BYTES,
                tls_args=tls_args,
                **self._associate_options,
            )
        except OSError as error:
            raise UnreachableError(
                f"{self._peer_label} cannot be found: {error.strerror}. Check its `host` setting."
            ) from error
        if not association.is_established:
            raise self._build_rejection_error(association) or self._build_connection_error()
        return association

    def _build_rejection_error(self, association: Association) -> PeerError | None:
        """Return the error if the peer rejected the association or all contexts, or else None."""
        response = association.acceptor.primitive
        if response and association.is_rejected:
            message = f"{self._peer_label} rejected the association: {response.reason_str}."
            if response.result != _REJECTED_PERMANENT:
                return UnreachableError(message)
            return RefusedError(
                f"{message} Check its `ae_title` setting, and that the peer allows the calling "
                f"AE title {self._entity.ae_title}."
            )
        if association.rejected_contexts:
            contexts = self._contexts[:_MAX_NAMED_SOP_CLASSES]
            names = dict.fromkeys(UID(context.abstract_syntax or "").name for context in contexts)
            return RefusedError(
                f"{self._peer_label} does not accept {' or '.join(names)}. "
                "Enable the SOP class on the peer."
            )
        return None

    def _build_connection_error(self) -> UnreachableError:
        """Return the error for a peer that neither accepted nor rejected the association."""
        connection = self._entity.last_outgoing_connection
        failure = connection.close_reason if connection else None
        if failure is None or failure.kind in (FailureKind.TIMEOUT, FailureKind.CANCELED):
            remedy = "Check that the peer is running, and its `host` and `port` settings."
            if self._peer.tls:
                remedy += " Also check both certificates and the TLS server name."
            return UnreachableError(f"{self._peer_label} does not respond. {remedy}")
        if failure.kind is FailureKind.TLS:
            return UnreachableError(f"Cannot connect to {self._peer_label}. {failure.detail}")
        return UnreachableError(
            f"{self._peer_label} sent no valid association response. {failure.detail} "
            "Check its `port` setting."
        )
