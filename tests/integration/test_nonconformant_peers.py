"""The node tolerates harmless protocol violations, and records each connection that fails."""

import re
import socket
import struct

import pytest
from pydicom import uid
from pynetdicom import build_context
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind

from tests.support.fast_discard import FAST_DISCARD_MODES, use_fast_discard_mode
from tests.support.images import create_phantom_study, create_topogram
from tests.support.polling import wait_until
from tests.support.raw_sender import DATA_FRAGMENT, RawSender, encode_data_set
from toponode.service.demo import LOOPBACK

A_ASSOCIATE_RQ_TYPE = 1
IMPLICIT_VR_LITTLE_ENDIAN = b"1.2.840.10008.1.2"
PRESENTATION_CONTEXT_ITEM = 0x20
ABSTRACT_SYNTAX_ITEM = 0x30
TRANSFER_SYNTAX_ITEM = 0x40
USER_INFORMATION_ITEM = 0x50
VERSION_NAME_ITEM = 0x55
UNKNOWN_ITEM = 0x7F
MAXIMUM_LENGTH_ITEM_HEADER = b"\x51\x00\x00\x04"


def corrupt_pdus(monkeypatch, pdu_class, corrupt):
    """Apply `corrupt` to each encoded PDU of `pdu_class` that this process sends."""
    original_encode = pdu_class.encode
    monkeypatch.setattr(pdu_class, "encode", lambda pdu: corrupt(original_encode(pdu)))


def encode_item(item_type, value):
    return struct.pack(">BxH", item_type, len(value)) + value


def replace_pdu_body(pdu, pdu_body):
    return pdu[:2] + len(pdu_body).to_bytes(4) + pdu_body


def add_user_item(pdu, item_type, value):
    """Append a sub-item to the user information, which is the PDU's last item."""
    offset = pdu.rindex(b"\x50\x00", 0, pdu.rindex(MAXIMUM_LENGTH_ITEM_HEADER))
    user_information = pdu[offset + 4 :] + encode_item(item_type, value)
    return replace_pdu_body(
        pdu, pdu[6:offset] + encode_item(USER_INFORMATION_ITEM, user_information)
    )


def add_proposed_context(pdu, context_id, sop_class, transfer_syntax):
    """Append a presentation context, if `pdu` is an association request."""
    if pdu[0] != A_ASSOCIATE_RQ_TYPE:
        return pdu
    syntax_items = encode_item(ABSTRACT_SYNTAX_ITEM, sop_class)
    syntax_items += encode_item(TRANSFER_SYNTAX_ITEM, transfer_syntax)
    context = encode_item(PRESENTATION_CONTEXT_ITEM, bytes([context_id, 0, 0, 0]) + syntax_items)
    return replace_pdu_body(pdu, pdu[6:] + context)


PDU_CORRUPTIONS = {
    "AE titles padded with NUL": lambda pdu: pdu[:10] + pdu[10:42].replace(b" ", b"\0") + pdu[42:],
    "long version name": lambda pdu: add_user_item(pdu, VERSION_NAME_ITEM, b"V" * 17),
    "non-ASCII version name": lambda pdu: add_user_item(pdu, VERSION_NAME_ITEM, b"\xe9\x01"),
    "unknown user item": lambda pdu: add_user_item(pdu, UNKNOWN_ITEM, b"?"),
    "protocol version 3": lambda pdu: pdu[:7] + b"\3" + pdu[8:],
    "no maximum length": lambda pdu: pdu.replace(MAXIMUM_LENGTH_ITEM_HEADER, b"\x7f\0\0\4"),
    "empty transfer syntax": lambda pdu: add_proposed_context(pdu, 251, b"1.2.3", b""),
    "non-ASCII SOP class": lambda pdu: add_proposed_context(
        pdu, 251, b"1.2.\xe9", IMPLICIT_VR_LITTLE_ENDIAN
    ),
    "even context ID": lambda pdu: add_proposed_context(
        pdu, 250, b"1.2.3", IMPLICIT_VR_LITTLE_ENDIAN
    ),
}


@pytest.mark.parametrize("corruption", PDU_CORRUPTIONS)
def test_negotiation_tolerates_nonconformant_pdus(node, pacs, monkeypatch, corruption):
    for pdu_class in (A_ASSOCIATE_RQ, A_ASSOCIATE_AC):
        corrupt_pdus(monkeypatch, pdu_class, PDU_CORRUPTIONS[corruption])

    assert node.configure(pacs.build_destination_settings()).start().send(create_topogram()) == [0]

    node.wait_until_idle(1)
    assert len(pacs.stored) == 2
    assert not re.search("refused|broken", node.log)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fields", [{"Priority": 9}, {"Priority": None}, {"MoveOriginatorApplicationEntityTitle": "\1"}]
)
def test_store_ignores_invalid_unused_command_field(node, fields):
    with RawSender(node.start().port) as sender:
        assert sender.store(encode_data_set(create_topogram()), **fields).Status == 0


def request_with_blank_ae_title(node, monkeypatch):
    corrupt_pdus(monkeypatch, A_ASSOCIATE_RQ, lambda pdu: pdu[:26] + b" " * 16 + pdu[42:])
    RawSender(node.port).socket.close()


def send_http_request(node, _):
    with socket.create_connection((LOOPBACK, node.port)) as http_socket:
        http_socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        http_socket.recv(100)


def send_truncated_instance(node, image):
    with RawSender(node.port) as sender:
        sender.send_command()
        sender.send_fragment(encode_data_set(image)[:5000], DATA_FRAGMENT)


def send_truncated_topogram(node, _):
    send_truncated_instance(node, create_topogram())


def send_truncated_slice(node, _):
    send_truncated_instance(node, create_phantom_study().scan_slices(1)[0])


def send_command_without_message_id(node, _):
    with RawSender(node.port) as sender:
        sender.send_command(MessageID=None)
        sender.finish_store(b"..")


def abort_association(node, _):
    node.associate([build_context(uid.CTImageStorage)]).abort()


def propose_only_query(node, _):
    node.associate([build_context(StudyRootQueryRetrieveInformationModelFind)])


@pytest.mark.parametrize(
    ("cause_failure", "reason_pattern"),
    [
        (request_with_blank_ae_title, r"\(blank\).*No \[\[senders"),
        (send_http_request, "not DICOM"),
        (send_truncated_topogram, "STORESCU.*disconnected.*is not stored"),
        (send_truncated_slice, "STORESCU.*disconnected.*is not stored"),
        (send_command_without_message_id, "missing or invalid field"),
        (abort_association, "aborted"),
        (propose_only_query, "proposed no presentation context"),
    ],
)
def test_failed_connection_is_listed_with_its_reason(
    node, monkeypatch, cause_failure, reason_pattern
):
    cause_failure(node.start(), monkeypatch)

    wait_until(lambda: re.search(reason_pattern, node.log))
    node.stop()
    assert re.search(reason_pattern, node.run_command("queue", "refused").stdout)


def test_duplicate_response_is_not_attributed_to_next_report(site, pacs):
    def respond_twice_then_fail(event):
        if len(pacs.offered) > 1:
            return 0xA700
        duplicate = C_STORE()
        duplicate.MessageIDBeingRespondedTo = event.request.MessageID
        duplicate.Status = 0
        event.assoc.dimse.send_msg(duplicate, event.context.context_id)
        return 0

    pacs.respond_to_store = respond_twice_then_fail
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        create_topogram()
    ).run_worker()

    site.deliver()

    assert [delivery.state for delivery in site.list_jobs()[0].deliveries] == ["sent", "pending"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", FAST_DISCARD_MODES)
@pytest.mark.parametrize(
    ("image_type", "expected_state"),
    [
        (["LOCALIZER"], "done"),
        (["ORIGINAL", "LOCALIZER"], "done"),
        (["original", "primary", "localizer"], "done"),
        (["ORIGINAL", "PRIMARY", "SCOUT"], "held"),
        (["ORIGINAL", "PRIMARY"], "held"),
        (None, "held"),
    ],
)
def test_nonconformant_image_type_is_stored_only_for_topogram(
    node, exit_stack, mode, image_type, expected_state
):
    exit_stack.enter_context(use_fast_discard_mode(mode))
    (ambiguous_slice,) = create_phantom_study().scan_slices(1)
    ambiguous_slice.ImageType = ["ORIGINAL", "PRIMARY"]

    node.start().send(ambiguous_slice, create_topogram(ImageType=image_type))

    (job,) = node.wait_until_idle(1)
    assert job.state == expected_state


def test_localizer_with_wrong_image_type_vr_is_stored(node):
    conformant = encode_data_set(create_topogram())
    with_wrong_vr = conformant.replace(b"\x08\x00\x08\x00CS", b"\x08\x00\x08\x00LT")

    with RawSender(node.start().port) as sender:
        assert sender.store(with_wrong_vr).Status == 0
        assert sender.store(conformant).Status == 0

    assert [job.state for job in node.wait_until_idle(2)] == ["done", "skipped"]
