"""The DICOM upper layer (DUL) provider: the thread that reads and writes an association's PDUs."""

from typing import Any, cast, override

from pynetdicom.association import Association
from pynetdicom.dul import DULServiceProvider
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import P_DATA

from toponode.dimse.errors import ConnectionFailure, FailureKind
from toponode.dimse.pdu_sanitizer import sanitize_association_pdu
from toponode.dimse.pynetdicom_patches.connection import Connection
from toponode.dimse.pynetdicom_patches.state_machine import DulEvent, DulState
from toponode.dimse.pynetdicom_patches.wakeup import WakeupQueue, WakeupSignal
from toponode.system.redaction import describe_error

_A_ASSOCIATE_RQ = 1
_A_ASSOCIATE_AC = 2
_FAILURES_BY_EVENT: dict[str, ConnectionFailure] = {
    DulEvent.ABORT_RECEIVED: ConnectionFailure(
        FailureKind.PEER_ABORT, "The peer aborted the association."
    ),
    DulEvent.INVALID_PDU_RECEIVED: ConnectionFailure(
        FailureKind.PROTOCOL_ERROR, "The peer sent data that is not DICOM."
    ),
}


class DulProvider(DULServiceProvider):
    """A provider that waits on its Connection instead of sleeping, and batches outgoing PDUs."""

    def __init__(self, association: Association, wakeup: WakeupSignal) -> None:
        super().__init__(association)
        self._wakeup = wakeup
        self.daemon = True
        self.to_provider_queue = WakeupQueue(wakeup.set)
        self._run_loop_delay = 0  # Connection.ready does the waiting.

    @override
    def run_reactor(self) -> None:
        """Run the provider's loop, then free the connection and unblock the waiting threads."""
        try:
            super().run_reactor()
        except Exception as error:
            detail = f"The peer violated the DICOM protocol ({describe_error(error)})."
            failure = ConnectionFailure(FailureKind.PROTOCOL_ERROR, detail)
            self._connection.record_close_reason(failure)
        finally:
            self._connection.release_resources()
            # These sentinels wake any thread that would otherwise block until its timeout.
            self.to_user_queue.put(None)  # type: ignore[arg-type]
            self.assoc.dimse.msg_queue.put((None, None))

    @override
    def kill_dul(self) -> None:
        """Stop the provider's loop, waking it if it is waiting for data."""
        super().kill_dul()
        self._wakeup.set()

    @override
    def stop_dul(self) -> bool:
        """Stop an idle provider and join its thread. Return False if the provider is not idle."""
        if self.state_machine.current_state != DulState.IDLE:
            return False
        self.kill_dul()
        self.join()
        return True

    @override
    def _process_recv_primitive(self) -> bool:
        """Send all queued P-DATA primitives in one write, then process the next primitive.

        For many PACS, one Secondary Capture is over 100 PDUs.
        """
        outgoing = self.to_provider_queue
        pdus = []
        while (
            self._can_bypass_state_machine
            and outgoing.queue
            and isinstance(outgoing.queue[0], P_DATA)
        ):
            pdus.append(P_DATA_TF(cast(P_DATA, outgoing.get())).encode())
        if pdus:
            self._connection.send(*pdus)
        return super()._process_recv_primitive()

    @override
    def _read_pdu_data(self) -> None:
        """Read a PDU by the fast discard path or pynetdicom, and record an abort or invalid PDU."""
        if not (self._can_bypass_state_machine and self._try_fast_discard()):
            super()._read_pdu_data()
        for event in self.event_queue.queue.copy():
            if failure := _FAILURES_BY_EVENT.get(event):
                self._connection.record_close_reason(failure)

    @override
    def _decode_pdu(self, bytestream: bytearray) -> Any:
        """Decode a PDU, first repairing it if it is an association request or acceptance."""
        if bytestream[0] in (_A_ASSOCIATE_RQ, _A_ASSOCIATE_AC):
            bytestream = bytearray(sanitize_association_pdu(bytes(bytestream)))
        return super()._decode_pdu(bytestream)

    @property
    def _connection(self) -> Connection:
        return cast(Connection, self.socket)

    @property
    def _can_bypass_state_machine(self) -> bool:
        """Whether data may be sent and received without running the state machine.

        P-DATA does not change the state of an established association (PS3.8 9.2.3), but must not
        be processed before a queued event.
        """
        is_established = self.state_machine.current_state == DulState.ESTABLISHED
        return is_established and self.event_queue.empty()

    def _try_fast_discard(self) -> bool:
        """Return True if the fast discard path consumed the next message or the socket failed."""
        fast_discard = self._connection.fast_discard
        try:
            return fast_discard is not None and fast_discard()
        except OSError:
            self.event_queue.put(DulEvent.CONNECTION_CLOSED)
            return True
