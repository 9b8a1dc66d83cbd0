"""The fast discard path: acknowledges a C-STORE of an unneeded instance without pynetdicom.

A study has about 1,100 slices that the node discards. pynetdicom would copy each one five times,
and pass it between two threads. This module reads the PDUs directly from the receive buffer. It
leaves every other message, and any that it cannot parse, unconsumed for pynetdicom to process.
"""

import struct
from collections.abc import Callable
from io import BytesIO
from typing import Any, NamedTuple

from pydicom.filereader import data_element_generator
from pydicom.uid import UID
from pynetdicom.association import Association

from toponode.dimse.errors import ConnectionFailure, FailureKind
from toponode.dimse.limits import MAX_INSTANCE_BYTES
from toponode.dimse.pynetdicom_patches.connection import Connection
from toponode.dimse.pynetdicom_patches.dimse_provider import INSTANCE_TOO_LARGE
from toponode.dimse.status_codes import SUCCESS

# Receives an instance's transfer syntax and first bytes. Returns None if the instance is needed,
# and otherwise a callback to run once the whole instance has been discarded.
type Prefilter = Callable[[UID, bytes], Callable[[], None] | None]

# A P-DATA-TF PDU contains presentation data values, or PDVs (PS3.8 9.3.5 and E.2).
_PDU_HEADER = struct.Struct(">BxL")  # The PDU's type and length.
_PDV_HEADER = struct.Struct(">LBB")  # The PDV's length, context ID and message control header.
_PDV_LENGTH_FIELD_SIZE = 4
_P_DATA_TF = 4
_COMMAND_FLAG = 1
_LAST_FRAGMENT_FLAG = 2
_COMPLETE_COMMAND_FLAGS = _COMMAND_FLAG | _LAST_FRAGMENT_FLAG

# The tags and encoded values of a C-STORE command set (PS3.7 9.3.1).
_COMMAND_GROUP_LENGTH = 0x0000
_AFFECTED_SOP_CLASS_UID = 0x0002
_COMMAND_FIELD = 0x0100
_MESSAGE_ID = 0x0110
_MESSAGE_ID_BEING_RESPONDED_TO = 0x0120
_COMMAND_DATA_SET_TYPE = 0x0800
_STATUS = 0x0900
_AFFECTED_SOP_INSTANCE_UID = 0x1000
_C_STORE_RQ = b"\x01\x00"
_C_STORE_RSP = b"\x01\x80"
_NO_DATA_SET = b"\x01\x01"
_ENCODED_SUCCESS = SUCCESS.to_bytes(2, "little")

_UNEXPECTED_COMMAND = ConnectionFailure(
    FailureKind.INVALID_INPUT, "The peer sent a command before it had completed a data set."
)


class _Pdv(NamedTuple):
    context_id: int
    flags: int
    fragment: bytes


class FastDiscardHandler:
    """Discards the instances of one association that `prefilter` finds to be unneeded."""

    def __init__(
        self, association: Association, connection: Connection, prefilter: Prefilter
    ) -> None:
        self._association = association
        self._connection = connection
        self._prefilter = prefilter
        self._transfer_syntaxes: dict[int | None, UID] = {}  # By presentation context ID.

    def try_discard(self) -> bool:
        """Discard and acknowledge the next message, if it stores an unneeded instance.

        Return False, having consumed nothing, if pynetdicom must process the message.
        """
        if self._association.dimse.message or not self._association.is_established:
            return False

        command_body = self._peek_data_pdu()
        command = _parse_single_pdv(command_body)
        if not command or command.flags != _COMPLETE_COMMAND_FLAGS:
            return False
        transfer_syntax = self._get_transfer_syntax(command.context_id)
        if transfer_syntax is None or not (response := self._encode_response(command)):
            return False

        data_body = self._peek_data_pdu(offset=_PDU_HEADER.size + len(command_body))
        data = _parse_single_pdv(data_body)
        if not data or data.context_id != command.context_id or data.flags & _COMMAND_FLAG:
            return False
        on_discarded = self._prefilter(transfer_syntax, data.fragment)
        if not on_discarded:
            return False

        peeked_size = 2 * _PDU_HEADER.size + len(command_body) + len(data_body)
        self._connection.receive_buffer.consume(peeked_size)
        if data.flags & _LAST_FRAGMENT_FLAG or self._discard_remaining_fragments():
            on_discarded()
            self._connection.send(response)
        return True

    def _get_transfer_syntax(self, context_id: int) -> UID | None:
        if not self._transfer_syntaxes:  # The handler is created before negotiation has finished.
            self._transfer_syntaxes = {
                context.context_id: context.transfer_syntax[0]
                for context in self._association.accepted_contexts
            }
        return self._transfer_syntaxes.get(context_id)

    def _peek_data_pdu(self, offset: int = 0) -> memoryview:
        """Return the body of the complete P-DATA-TF PDU at `offset`, or else an empty view."""
        connection = self._connection
        header = connection.peek(_PDU_HEADER.size, offset, self._association.network_timeout)
        connection.restart_idle_timer()
        if len(header) == _PDU_HEADER.size:
            pdu_type, length = _PDU_HEADER.unpack(header)
            if pdu_type == _P_DATA_TF and length >= _PDV_HEADER.size:
                body = connection.peek(length, offset + _PDU_HEADER.size)
                if len(body) == length:
                    return body
        return memoryview(b"")

    def _discard_remaining_fragments(self) -> bool:
        """Consume PDUs up to the data set's last fragment, and return whether it was received."""
        discarded_size = 0
        while discarded_size <= MAX_INSTANCE_BYTES:
            body = self._peek_data_pdu()
            if not body:
                self._connection.has_truncated_instance = True
                return False
            self._connection.receive_buffer.consume(_PDU_HEADER.size + len(body))
            discarded_size += len(body)
            offset = 0
            while offset + _PDV_HEADER.size <= len(body):
                length, _, flags = _PDV_HEADER.unpack_from(body, offset)
                if flags & _COMMAND_FLAG:
                    self._connection.abort(_UNEXPECTED_COMMAND)
                    return False
                if flags & _LAST_FRAGMENT_FLAG:
                    return True
                offset += _PDV_LENGTH_FIELD_SIZE + length
        self._connection.abort(INSTANCE_TOO_LARGE)
        return False

    def _encode_response(self, command: _Pdv) -> bytes | None:
        """Return the PDU of a Success response to `command`.

        Return None if `command` is not a C-STORE request, or if the peer needs smaller PDUs.
        """
        command_set = _encode_response_command_set(command.fragment)
        if not command_set:
            return None
        pdv_length = _PDV_HEADER.size - _PDV_LENGTH_FIELD_SIZE + len(command_set)
        body = _PDV_HEADER.pack(pdv_length, command.context_id, _COMPLETE_COMMAND_FLAGS)
        body += command_set
        maximum_length = self._association.requestor.maximum_length  # 0 means unlimited.
        if maximum_length and len(body) > maximum_length:
            return None
        return _PDU_HEADER.pack(_P_DATA_TF, len(body)) + body


def _parse_single_pdv(pdu_body: memoryview) -> _Pdv | None:
    """Return the PDV in `pdu_body`, or None unless there is exactly one."""
    if not pdu_body:
        return None
    length, context_id, flags = _PDV_HEADER.unpack_from(pdu_body)
    if _PDV_LENGTH_FIELD_SIZE + length != len(pdu_body):
        return None
    return _Pdv(context_id, flags, bytes(pdu_body[_PDV_HEADER.size :]))


def _encode_response_command_set(request_bytes: bytes) -> bytes | None:
    """Return a C-STORE-RSP with Success, or None unless `request_bytes` is a C-STORE-RQ."""
    try:
        elements = data_element_generator(
            BytesIO(request_bytes), is_implicit_VR=True, is_little_endian=True
        )
        request: dict[int, Any] = {int(element.tag): element.value for element in elements}
        has_data_set = request[_COMMAND_DATA_SET_TYPE] != _NO_DATA_SET
        if request[_COMMAND_FIELD] != _C_STORE_RQ or not has_data_set:
            return None
        response = _encode_command_elements(
            {
                _AFFECTED_SOP_CLASS_UID: request[_AFFECTED_SOP_CLASS_UID],
                _COMMAND_FIELD: _C_STORE_RSP,
                _MESSAGE_ID_BEING_RESPONDED_TO: request[_MESSAGE_ID],
                _COMMAND_DATA_SET_TYPE: _NO_DATA_SET,
                _STATUS: _ENCODED_SUCCESS,
                _AFFECTED_SOP_INSTANCE_UID: request[_AFFECTED_SOP_INSTANCE_UID],
            }
        )
    except Exception:  # DimseProvider handles the invalid command on the normal path.
        return None
    group_length = len(response).to_bytes(4, "little")
    return _encode_command_elements({_COMMAND_GROUP_LENGTH: group_length}) + response


def _encode_command_elements(values_by_tag: dict[int, bytes]) -> bytes:
    """Encode elements of group 0000 in Implicit VR Little Endian."""
    return b"".join(
        struct.pack("<HHL", 0, tag, len(value)) + value for tag, value in values_by_tag.items()
    )
