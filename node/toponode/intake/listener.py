"""The node's DICOM listener: accepts, rejects, evicts and drains associations."""

import threading
import time
from functools import partial
from typing import NamedTuple

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE, SOPClassCommonExtendedNegotiation
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from toponode.delivery import commitment
from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.errors import CANCELED, ConnectionFailure, FailureKind
from toponode.dimse.fast_discard import FastDiscardHandler
from toponode.dimse.server import DimseServer, get_connection
from toponode.intake import presentation_contexts
from toponode.intake.access_control import PeerPermissions, find_permissions
from toponode.intake.receiver import Receiver
from toponode.intake.refusals import RefusalKind
from toponode.settings.field_types import parse_ip_address
from toponode.settings.schema import Settings
from toponode.settings.tls import create_server_context
from toponode.system.sockets import build_listen_error
from toponode_db.database import Database

_MIN_IDLE_SECONDS_FOR_EVICTION = 1.0
_DRAIN_TIMEOUT_SECONDS = 10.0
_DRAIN_IDLE_SECONDS = 0.3  # During a drain, this much inactivity means that a sender has finished.
_UNLIMITED_ASSOCIATIONS = 1 << 20

_EVICTED = ConnectionFailure(
    FailureKind.EVICTED, "The association was idle while all associations were in use."
)
# These failures do not mean that the node refuses the sender, and so are not health problems.
_NON_REFUSAL_FAILURE_KINDS = (
    FailureKind.PEER_ABORT,
    FailureKind.TIMEOUT,
    FailureKind.DISCONNECTED,
    FailureKind.EVICTED,
)


class _RejectionCode(NamedTuple):
    """The fields of an A-ASSOCIATE-RJ PDU (PS3.8 9.3.4)."""

    result: int
    source: int
    reason: int


_CALLING_AE_TITLE_NOT_RECOGNIZED = _RejectionCode(result=1, source=1, reason=3)
_CALLED_AE_TITLE_NOT_RECOGNIZED = _RejectionCode(result=1, source=1, reason=7)
_LOCAL_LIMIT_EXCEEDED = _RejectionCode(result=2, source=3, reason=2)


class Listener:
    """Listens on `settings.listen` from construction, and passes instances to `receiver`."""

    def __init__(self, settings: Settings, database: Database, receiver: Receiver) -> None:
        self._settings = settings
        self._receiver = receiver
        self._refusals = receiver.refusals
        self._permissions: dict[Association, PeerPermissions] = {}  # Of the accepted associations.
        self._storing_associations: set[Association] = set()
        self._lock = threading.Lock()

        listen = settings.listen
        self._entity = ApplicationEntity(listen.ae_title)
        # pynetdicom's limit also counts connections that have not requested an association, so
        # _reserve_slot() enforces `limits.associations` instead.
        self._entity.maximum_associations = _UNLIMITED_ASSOCIATIONS
        self._entity.network_timeout = settings.limits.idle_seconds
        self._entity.add_supported_context(Verification)
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_REQUESTED, self._on_association_request),
            (evt.EVT_SOP_COMMON, _on_common_extended_negotiation),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_N_EVENT_REPORT, commitment.handle_commitment_result, [database]),
        ]
        address = listen.host, listen.port
        tls_context = create_server_context(listen.tls) if listen.tls else None
        try:
            self._server = DimseServer(
                self._entity, address, handlers, tls_context, self._on_failure
            )
        except OSError as error:
            raise build_listen_error("listen", listen.host, listen.port, error) from error

    def apply(self, settings: Settings) -> None:
        """Use `settings` for the associations that are requested from now on."""
        tls_settings = settings.listen.tls
        self._server.tls_context = create_server_context(tls_settings) if tls_settings else None
        self._entity.network_timeout = settings.limits.idle_seconds
        self._settings = settings

    def is_alive(self) -> bool:
        """Return True while the thread that accepts connections is running."""
        return self._server.thread.is_alive()

    def close(self) -> None:
        """Stop listening, let the transfers in progress finish, and abort idle associations."""
        self._server.stop_listening()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while associations := self._server.active_associations:
            has_timed_out = time.monotonic() > deadline
            for association in associations:
                if has_timed_out or not self._is_transferring(association):
                    get_connection(association).abort(CANCELED)
            associations[0].join(_DRAIN_IDLE_SECONDS / 2)

    def _is_transferring(self, association: Association) -> bool:
        if association not in self._permissions:
            return False
        has_partial_message = association.dimse.message is not None
        return has_partial_message or self._get_idle_seconds(association) <= _DRAIN_IDLE_SECONDS

    def _get_idle_seconds(self, association: Association) -> float:
        """Return how long the peer has been inactive, not counting time spent awaiting the node."""
        if association in self._storing_associations:
            return 0
        return time.monotonic() - get_connection(association).receive_buffer.last_activity_time

    def _on_association_request(self, event: evt.Event) -> None:
        association = event.assoc
        # pynetdicom continues to negotiate if this handler raises, so start by accepting nothing.
        association.acceptor.supported_contexts = []
        request = _get_request(association)
        calling_ae_title = request.calling_ae_title.strip()
        called_ae_title = request.called_ae_title.strip()
        node_ae_title = self._settings.listen.ae_title
        address = association.requestor.address

        permissions = find_permissions(self._settings, calling_ae_title, address)
        if not permissions:
            code = _CALLING_AE_TITLE_NOT_RECOGNIZED
            reason = "No [[senders]] entry has this AE title and address. Add one to allow it."
        elif called_ae_title != node_ae_title:
            code = _CALLED_AE_TITLE_NOT_RECOGNIZED
            reason = (
                f"The called AE title is {called_ae_title}. "
                f"Configure the sender to call {node_ae_title}."
            )
        elif not self._reserve_slot(association, permissions):
            code = _LOCAL_LIMIT_EXCEEDED
            reason = (
                f"All {self._settings.limits.associations} associations are in use. "
                "Increase `limits.associations`."
            )
        else:
            self._accept_association(association, permissions)
            self._refusals.clear_problem(calling_ae_title)
            self._refusals.clear_problem(address)
            return

        self._refusals.record_refusal(RefusalKind.SENDER, calling_ae_title, address, reason)
        sender_ae_titles = {sender.ae_title for sender in self._settings.senders}
        if permissions or calling_ae_title in sender_ae_titles:
            self._refusals.set_problem(calling_ae_title, f"{calling_ae_title} at {address}", reason)
        association.acse.send_reject(*code)
        association.kill()

    def _reserve_slot(self, association: Association, permissions: PeerPermissions) -> bool:
        """Register `association`, evicting the longest-idle association if all slots are in use.

        Return False if no association has been idle for long enough to be evicted.
        """
        with self._lock:
            self._permissions = {
                other: other_permissions
                for other, other_permissions in self._permissions.items()
                if other.is_alive()
            }
            active_associations = [
                other
                for other in self._permissions
                if not get_connection(other).was_aborted_for_cause
            ]
            if len(active_associations) >= self._settings.limits.associations:
                longest_idle = max(active_associations, key=self._get_idle_seconds)
                if self._get_idle_seconds(longest_idle) < _MIN_IDLE_SECONDS_FOR_EVICTION:
                    return False
                get_connection(longest_idle).abort(_EVICTED)
            self._permissions[association] = permissions
            return True

    def _accept_association(self, association: Association, permissions: PeerPermissions) -> None:
        """Set the contexts to accept, and enable the fast discard path for a sender."""
        proposed_contexts = _get_request(association).presentation_context_definition_list
        association.acceptor.supported_contexts = presentation_contexts.build_supported_contexts(
            proposed_contexts, permissions
        )
        if permissions.sender:
            connection = get_connection(association)
            prefilter = partial(self._receiver.prefilter_instance, permissions.sender)
            handler = FastDiscardHandler(association, connection, prefilter)
            connection.fast_discard = handler.try_discard

    def _on_store(self, event: evt.Event) -> int | Dataset:
        association = event.assoc
        sender = self._permissions[association].sender
        assert sender
        self._storing_associations.add(association)
        try:
            return self._receiver.on_store(event, sender)
        finally:
            get_connection(association).receive_buffer.last_activity_time = time.monotonic()
            self._storing_associations.discard(association)

    def _on_failure(self, ae_title: str, address: str, failure: ConnectionFailure) -> None:
        """Record a failed connection, and report a problem if it blocks a configured sender."""
        kind = RefusalKind.CONNECTION if ae_title else RefusalKind.SENDER
        self._refusals.record_refusal(kind, ae_title, address, failure.detail)
        # TLS usually fails before the peer sends its AE title, so only its address identifies it.
        if failure.kind is FailureKind.TLS and self._is_sender_address(address):
            self._refusals.set_problem(address, f"The sender at {address}", failure.detail)
        elif ae_title and failure.kind not in _NON_REFUSAL_FAILURE_KINDS:
            permissions = find_permissions(self._settings, ae_title, address)
            if permissions and permissions.sender:
                self._receiver.set_transfer_problem(permissions.sender, failure.detail)

    def _is_sender_address(self, address: str) -> bool:
        networks = [sender.host for sender in self._settings.senders if sender.host]
        return any(parse_ip_address(address) in network for network in networks)


def _get_request(association: Association) -> A_ASSOCIATE:
    request = association.requestor.primitive
    assert request
    return request


def _on_common_extended_negotiation(
    event: evt.Event,
) -> dict[UID, SOPClassCommonExtendedNegotiation]:
    return presentation_contexts.declare_unknown_classes_as_storage(
        event.assoc.acceptor.supported_contexts
    )
