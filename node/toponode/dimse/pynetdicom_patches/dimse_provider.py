"""Assembles DIMSE messages within size limits, and matches each response to its request."""

import itertools
import math
import threading
import time
from collections.abc import Collection
from io import BytesIO
from typing import Any, override

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.dimse_primitives import C_CANCEL
from pynetdicom.pdu_primitives import P_DATA

from toponode.dimse.errors import ConnectionFailure, FailureKind
from toponode.dimse.limits import MAX_COMMAND_BYTES, MAX_HEADER_BYTES, MAX_INSTANCE_BYTES
from toponode.dimse.pynetdicom_patches.connection import Connection
from toponode.dimse.pynetdicom_patches.wakeup import TIMER_CHECK_INTERVAL_SECONDS, WakeupQueue
from toponode_model.dicom import MAX_TOPOGRAM_BYTES

_C_STORE_RQ = 1  # A value of Command Field.
_MEDIUM_PRIORITY = 0
_UNUSED_COMMAND_KEYWORDS = "MoveOriginatorApplicationEntityTitle", "MoveOriginatorMessageID"
_MAX_MESSAGE_ID = 0xFFFF
_MAX_OUTSTANDING_REQUESTS = 4  # A conformant peer waits for each response (PS3.7 D.3.3.3).

INSTANCE_TOO_LARGE = ConnectionFailure(
    FailureKind.INVALID_INPUT, f"The peer sent an instance of over {MAX_INSTANCE_BYTES >> 30} GB."
)
_COMMAND_TOO_LARGE = ConnectionFailure(
    FailureKind.INVALID_INPUT, f"The peer sent a command of over {MAX_COMMAND_BYTES >> 10} kB."
)
_INVALID_COMMAND = ConnectionFailure(
    FailureKind.INVALID_INPUT, "The peer sent a command with a missing or invalid field."
)
_TOO_MANY_REQUESTS = ConnectionFailure(
    FailureKind.INVALID_INPUT, "The peer sent requests without waiting for their responses."
)


class DataSetBuffer(BytesIO):
    """Keeps the first bytes of `message`'s data set, and counts all of them in `received_size`.

    The capacity is MAX_TOPOGRAM_BYTES for one of `stored_sop_classes`, and MAX_HEADER_BYTES for
    any other SOP class.
    """

    def __init__(self, message: DIMSEMessage, stored_sop_classes: Collection[str]) -> None:
        super().__init__()
        self.received_size = 0
        self._stored_sop_classes = stored_sop_classes
        self._message: DIMSEMessage | None = message
        self._capacity = MAX_HEADER_BYTES

    @override
    def write(self, data: Any) -> int:
        """Append as much of `data` as fits, and report all of it as written."""
        if self._message:  # The command set, which names the SOP class, precedes the first write.
            if self._message.command_set.get("AffectedSOPClassUID") in self._stored_sop_classes:
                self._capacity = MAX_TOPOGRAM_BYTES
            self._message = None
        if self.received_size < self._capacity:
            super().write(data[: self._capacity - self.received_size])
        self.received_size += len(data)
        return len(data)


class DimseProvider(DIMSEServiceProvider):
    """A provider that enforces the message limits, and blocks instead of polling while idle."""

    def __init__(
        self, association: Association, connection: Connection, stored_sop_classes: Collection[str]
    ) -> None:
        super().__init__(association)
        self._connection = connection
        self._stored_sop_classes = stored_sop_classes
        self._input_received = threading.Event()
        self._send_lock = threading.Lock()
        self._last_request: Any = None  # The last request primitive that the node sent.
        self._message_ids = itertools.cycle(range(1, _MAX_MESSAGE_ID + 1))
        self.msg_queue = WakeupQueue(self._input_received.set)
        association.dul.to_user_queue = WakeupQueue(self._input_received.set)
        association.bind(evt.EVT_DIMSE_RECV, self._validate_command)

    @override
    def get_msg(self, block: bool = False) -> Any:
        """Return the next context ID and message, skipping responses to earlier requests.

        The association's reactor thread calls this in a loop with `block=False`. That call waits
        briefly for input, so that the loop does not spin.
        """
        if not block:
            self._wait_for_input()
            if self.assoc.is_requestor:  # Leave the messages for the thread that sent the request.
                return None, None
        deadline = time.monotonic() + (self.dimse_timeout or math.inf)
        while True:
            context_id, message = super().get_msg(block)
            if not self._is_unexpected_response(message):
                return context_id, message
            if time.monotonic() > deadline:
                return None, None

    @override
    def send_msg(self, primitive: Any, context_id: int) -> None:
        """Send a message, giving a request the next Message ID.

        The lock is needed because another thread responds to an N-EVENT-REPORT, and its fragments
        must not be interleaved with those of a C-STORE.
        """
        with self._send_lock:
            if isinstance(primitive, C_CANCEL) and self._last_request:
                primitive.MessageIDBeingRespondedTo = self._last_request.MessageID
            elif primitive.MessageIDBeingRespondedTo is None:
                primitive.MessageID = next(self._message_ids)
                self._last_request = primitive
            super().send_msg(primitive, context_id)

    @override
    def receive_primitive(self, primitive: P_DATA) -> None:
        """Add fragments to the current message, or abort the connection if a limit is exceeded."""
        if self._connection.was_aborted_for_cause:
            return
        if self.message is None:
            self.message = DIMSEMessage()
            self.message.data_set = DataSetBuffer(self.message, self._stored_sop_classes)
        data_set = self.message.data_set
        assert isinstance(data_set, DataSetBuffer)
        if data_set.received_size > MAX_INSTANCE_BYTES:
            self._connection.abort(INSTANCE_TOO_LARGE)
        elif self.message.encoded_command_set.tell() > MAX_COMMAND_BYTES:
            self._connection.abort(_COMMAND_TOO_LARGE)
        elif self.assoc.is_acceptor and self.msg_queue.qsize() >= _MAX_OUTSTANDING_REQUESTS:
            self._connection.abort(_TOO_MANY_REQUESTS)
        else:
            super().receive_primitive(primitive)

    def _wait_for_input(self) -> None:
        """Wait until the reactor has a message or a primitive to process, or must check timers."""
        has_message = not self.assoc.is_requestor and not self.msg_queue.empty()
        if not has_message and self.dul.to_user_queue.empty():
            self._input_received.wait(TIMER_CHECK_INTERVAL_SECONDS)
        self._input_received.clear()

    def _is_unexpected_response(self, message: Any) -> bool:
        """Return True if `message` is a response, but not to the last request.

        pynetdicom would accept any response as the response to the last request.
        """
        request = self._last_request
        if request is None or getattr(message, "MessageIDBeingRespondedTo", None) is None:
            return False
        if type(message) is not type(request):
            return True
        if message.MessageIDBeingRespondedTo != request.MessageID:
            return True
        response_uid = getattr(message, "AffectedSOPInstanceUID", None)
        request_uid = getattr(request, "AffectedSOPInstanceUID", None)
        return bool(response_uid and request_uid and response_uid != request_uid)

    def _validate_command(self, event: evt.Event) -> None:
        """Clear a received command's unused fields, and abort the connection if it is invalid.

        pynetdicom would abort, or never respond, for an error in a field that the node ignores.
        """
        command = event.message.command_set
        for keyword in _UNUSED_COMMAND_KEYWORDS:
            command.pop(keyword, None)
        if command.get("CommandField") == _C_STORE_RQ:
            command.Priority = _MEDIUM_PRIORITY
        if not _is_valid_message(event.message):
            self._connection.abort(_INVALID_COMMAND)


def _is_valid_message(message: DIMSEMessage) -> bool:
    try:
        primitive: Any = message.message_to_primitive()
        if isinstance(primitive, C_CANCEL):
            return True
        return bool(primitive.is_valid_request or primitive.is_valid_response)
    except Exception:  # Each field's setter raises its own exception types.
        return False
