"""The interface that the C-STORE and STOW-RS clients share, and the choice between them."""

from collections.abc import Sequence
from typing import Protocol

from pynetdicom import evt

from toponode.delivery.cstore import CStoreClient
from toponode.settings.schema import Destination, WebDestination
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind


class DestinationClient(Protocol):
    """A client for one destination. A method that fails raises a PeerError with the reason."""

    @property
    def is_open(self) -> bool:
        """Whether the client holds an association, which should be released when idle."""

    def connect(self, kind: ReportKind) -> None:
        """Prepare to send a report of `kind`, without sending any patient data."""

    def send(self, report: Report) -> None:
        """Send `report`, and return only if the destination has stored it."""

    def probe(self) -> None:
        """Check that the destination is reachable and configured, without sending a report."""

    def close(self) -> None:
        """Release the association, if any. The client reconnects when it is next used."""


def create_client(
    destination: Destination, ae_title: str, handlers: Sequence[evt.EventHandlerType] = ()
) -> DestinationClient:
    """Create the client for `destination`. Only a DICOM client uses `ae_title` and `handlers`."""
    if isinstance(destination, WebDestination):
        # Only a node with a DICOMweb destination needs urllib3.
        from toponode.delivery.stow import StowClient

        return StowClient(destination)
    return CStoreClient(destination, ae_title, handlers)
