"""A C-STORE sender that encodes its own PDUs, so that tests can send malformed requests."""

import socket
import struct
from io import BytesIO

from pydicom import Dataset, uid
from pynetdicom import build_context
from pynetdicom.dsutils import decode, encode
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import (
    A_ASSOCIATE,
    ImplementationClassUIDNotification,
    MaximumLengthNotification,
)

from toponode.service.demo import LOOPBACK

# PDU types (PS3.8 9.3).
A_ASSOCIATE_AC_TYPE = 2
P_DATA_TF_TYPE = 4
A_ABORT_TYPE = 7
# Values of a PDV's message control header (PS3.8 E.2).
DATA_FRAGMENT = 0
COMMAND_FRAGMENT = 1
LAST_DATA_FRAGMENT = 2
LAST_COMMAND_FRAGMENT = 3

_PDU_HEADER_SIZE = 6
_PDV_HEADER_SIZE = 6
_CONTEXT_ID = 1
_MAX_FRAGMENT_SIZE = 1 << 19


class RawSender:
    """Requests an association with one presentation context. `accepted` is True on success."""

    def __init__(
        self,
        port,
        sop_class=uid.CTImageStorage,
        transfer_syntax=uid.ExplicitVRLittleEndian,
        calling="STORESCU",
    ):
        self.sop_class = sop_class
        self.socket = socket.create_connection((LOOPBACK, port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(_encode_association_request(calling, sop_class, transfer_syntax))
        self.accepted = self.read_pdu_type() == A_ASSOCIATE_AC_TYPE

    def read_pdu(self):
        """Return the next PDU's type and body. The type is None if the node has disconnected."""
        try:
            header = self.socket.recv(_PDU_HEADER_SIZE, socket.MSG_WAITALL)
        except ConnectionError:
            header = b""
        if len(header) < _PDU_HEADER_SIZE:
            return None, b""
        return header[0], self.socket.recv(int.from_bytes(header[2:]), socket.MSG_WAITALL)

    def read_pdu_type(self):
        """Consume the next PDU and return its type, or None if the node has disconnected."""
        pdu_type, _ = self.read_pdu()
        return pdu_type

    def send_fragment(self, data, control_header):
        """Send `data` as the only PDV of a P-DATA-TF PDU."""
        pdv = struct.pack(">LBB", len(data) + 2, _CONTEXT_ID, control_header) + data
        self.socket.sendall(struct.pack(">BxL", P_DATA_TF_TYPE, len(pdv)) + pdv)

    def send_command(self, sop_instance="1.2.3", **overrides):
        """Send a C-STORE command, with the fields in `overrides` replaced."""
        command = Dataset()
        command.AffectedSOPClassUID = self.sop_class
        command.CommandField = 1
        command.MessageID = 1
        command.Priority = 0
        command.CommandDataSetType = 0
        command.AffectedSOPInstanceUID = sop_instance
        command.update(overrides)
        encoded_command = encode(command, is_implicit_vr=True, is_little_endian=True)
        self.send_fragment(encoded_command, LAST_COMMAND_FRAGMENT)

    def finish_store(self, *chunks):
        """Send the rest of the data set, and return the response, or None after a disconnection."""
        for chunk in chunks:
            for offset in range(0, len(chunk), _MAX_FRAGMENT_SIZE):
                self.send_fragment(chunk[offset : offset + _MAX_FRAGMENT_SIZE], DATA_FRAGMENT)
        self.send_fragment(b"", LAST_DATA_FRAGMENT)
        pdu_type, pdu_body = self.read_pdu()
        if pdu_type != P_DATA_TF_TYPE:
            return None
        command_set = BytesIO(pdu_body[_PDV_HEADER_SIZE:])
        return decode(command_set, is_implicit_vr=True, is_little_endian=True)

    def store(self, *chunks, **command_options):
        """Send a whole C-STORE request, and return its response."""
        self.send_command(**command_options)
        return self.finish_store(*chunks)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def encode_data_set(image):
    """Encode `image` as a data set in Explicit VR Little Endian."""
    return encode(image, is_implicit_vr=False, is_little_endian=True)


def _encode_association_request(calling_ae_title, sop_class, transfer_syntax):
    context = build_context(sop_class, transfer_syntax)
    context.context_id = _CONTEXT_ID
    implementation = ImplementationClassUIDNotification()
    implementation.implementation_class_uid = "1.2.3"
    request = A_ASSOCIATE()
    request.application_context_name = "1.2.840.10008.3.1.1.1"
    request.calling_ae_title = calling_ae_title
    request.called_ae_title = "TOPONODE"
    request.presentation_context_definition_list = [context]
    request.user_information = [MaximumLengthNotification(), implementation]
    return A_ASSOCIATE_RQ(request).encode()
