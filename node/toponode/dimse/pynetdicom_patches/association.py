"""Installs the patched connection and providers in each new association."""

import socket
from collections.abc import Collection
from ssl import SSLContext
from typing import cast, override

from pynetdicom import AE, _config
from pynetdicom.association import Association
from pynetdicom.transport import AddressInformation, AssociationSocket, RequestHandler

from toponode.dimse.pynetdicom_patches.connection import Connection
from toponode.dimse.pynetdicom_patches.dimse_provider import DimseProvider
from toponode.dimse.pynetdicom_patches.dul_provider import DulProvider
from toponode.dimse.pynetdicom_patches.wakeup import WakeupSignal


class PatchedAE(AE):
    """An application entity that patches the associations that it requests."""

    def __init__(self, ae_title: str, stored_sop_classes: Collection[str]) -> None:
        super().__init__(ae_title)
        self.stored_sop_classes = stored_sop_classes
        self.last_outgoing_connection: Connection | None = None
        # pynetdicom would otherwise format every PDU and identifier for a log that is discarded.
        _config.LOG_HANDLER_LEVEL = "none"
        _config.LOG_REQUEST_IDENTIFIERS = False
        _config.LOG_RESPONSE_IDENTIFIERS = False

    @override
    def _create_socket(
        self,
        assoc: Association,
        address: AddressInformation,
        tls_args: tuple[SSLContext, str] | None,
    ) -> AssociationSocket:
        """Patch the new association `assoc`, and return its connection."""
        assoc.__class__ = _RequestorAssociation  # associate() has no hook for another class.
        connection = _install_patches(assoc, address=address)
        connection.tls_args = tls_args
        self.last_outgoing_connection = connection
        return connection


class PatchedRequestHandler(RequestHandler):
    """A server's request handler that can create a patched association for its socket."""

    def create_patched_association(self) -> Association:
        """Return an association for the accepted socket. The caller must start it."""
        association = self._create_association()
        association.set_socket(_install_patches(association, client_socket=self.request))
        return association


class _RequestorAssociation(Association):
    """An association that always reports its reactor thread as paused.

    Before each request, pynetdicom busy-waits until the reactor has paused, so that the reactor
    cannot consume the response. That wait is unnecessary, because DimseProvider.get_msg() returns
    no messages to a requestor's reactor.
    """

    @property
    @override
    def _is_paused(self) -> bool:
        return True

    @_is_paused.setter
    def _is_paused(self, value: bool) -> None:
        """Ignore pynetdicom's assignments."""


def _install_patches(
    association: Association,
    *,
    client_socket: socket.socket | None = None,
    address: AddressInformation | None = None,
) -> Connection:
    """Replace the providers of `association` before it starts, and return its new connection."""
    wakeup = WakeupSignal()
    association.dul = DulProvider(association, wakeup)
    # These setters copy the timeouts to the timers of the new provider.
    association.acse_timeout = association.acse_timeout
    association.network_timeout = association.network_timeout
    connection = Connection(association, wakeup, client_socket, address)
    stored_sop_classes = cast(PatchedAE, association.ae).stored_sop_classes
    association.dimse = DimseProvider(association, connection, stored_sop_classes)
    return connection
