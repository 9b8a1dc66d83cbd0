"""Decides which peers may open an association, and which services each may use."""

import socket
from dataclasses import dataclass

from toponode.settings.field_types import parse_ip_address
from toponode.settings.schema import Peer, Sender, Settings


@dataclass(frozen=True)
class PeerPermissions:
    """The services that a peer may use on an association that it opens."""

    sender: Sender | None  # Set if the peer may store instances.
    may_report_commitment: bool  # The peer may send the results of storage commitment requests.


def find_permissions(settings: Settings, ae_title: str, address: str) -> PeerPermissions | None:
    """Return what the peer with `ae_title` at `address` may do, or None if it is unknown."""
    sender = _find_sender(settings, ae_title, address)
    # An AE title that is already allowed as a sender need not call from the destination's host.
    may_report_commitment = any(
        destination.ae_title == ae_title and (sender or _has_address(destination, address))
        for destination in settings.dicom_destinations
        if destination.commitment
    )
    if sender or may_report_commitment:
        return PeerPermissions(sender, may_report_commitment)
    return None


def _find_sender(settings: Settings, ae_title: str, address: str) -> Sender | None:
    """Return the matching sender. A C-MOVE source is a sender too, because it calls the node."""
    if sender := settings.find_sender(ae_title, address):
        return sender
    for source in settings.sources:
        is_move_source = source.retrieve == "move" and source.ae_title == ae_title
        if is_move_source and _has_address(source, address):
            return Sender(ae_title=source.ae_title, studies=source.studies)
    return None


def _has_address(peer: Peer, address: str) -> bool:
    """Return True if `peer.host` resolves to `address`."""
    try:
        address_infos = socket.getaddrinfo(peer.host, None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    return str(parse_ip_address(address)) in {
        socket_address[0] for *_, socket_address in address_infos
    }
