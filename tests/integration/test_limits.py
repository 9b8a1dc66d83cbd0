"""Tests that the node refuses input beyond each limit, using bounded CPU time and memory."""

import contextlib
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydicom import uid

from tests.support import images
from tests.support.faults import get_cpu_seconds, get_memory_megabytes
from tests.support.images import copy_with_attributes, create_topogram
from tests.support.markers import mark_slow
from tests.support.node import Node
from tests.support.polling import wait_until
from tests.support.raw_sender import (
    A_ABORT_TYPE,
    COMMAND_FRAGMENT,
    DATA_FRAGMENT,
    P_DATA_TF_TYPE,
    RawSender,
    encode_data_set,
)
from tests.support.subprocesses import invoke_cli
from toponode.dimse.server import MAX_PENDING_CONNECTIONS
from toponode.intake import listener
from toponode.intake.refusals import MAX_DISTINCT_REFUSALS

MEGABYTE = bytes(1 << 20)
CANNOT_UNDERSTAND = 0xC000
UNDEFINED_LENGTH = 0xFFFFFFFF


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("shared") / "node") as node:
        yield node.start()


@contextlib.contextmanager
def assert_bounded_resource_use(node, *, max_cpu_seconds=10, max_growth_mb=30, new_job_count=0):
    """Assert that the CPU time and memory growth of `node` during the block are within limits.

    Also assert that the block adds `new_job_count` jobs, and that `node` then stores a topogram.
    """
    pid = node.process.pid
    initial_job_count = len(node.list_jobs())
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak resident set size.
    initial_peak_mb = get_memory_megabytes(pid, "VmHWM")
    initial_cpu_seconds = get_cpu_seconds(pid)
    yield
    assert get_cpu_seconds(pid) - initial_cpu_seconds < max_cpu_seconds
    assert get_memory_megabytes(pid, "VmHWM") - initial_peak_mb < max_growth_mb
    assert node.send(create_topogram()) == [0]
    assert len(node.list_jobs()) == initial_job_count + new_job_count + 1


def encode_header(image=None):
    return encode_data_set(copy_with_attributes(image or create_topogram(), PixelData=None))


def encode_pixel_data(size_mb):
    """Return the chunks of a Pixel Data element of `size_mb` megabytes."""
    element_header = struct.pack("<HH2sxxL", 0x7FE0, 0x0010, b"OW", size_mb << 20)
    return [element_header, *[MEGABYTE] * size_mb]


def encode_deflate_bomb(image):
    """Return a deflated data set with the header of `image`, which inflates to 300 MB."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    chunks = [encode_header(image), *encode_pixel_data(300)]
    return b"".join(map(compressor.compress, chunks)) + compressor.flush()


def encode_nested_sequences(depth, length_encoding):
    """Return `depth` nested Content Sequences, whose lengths are "explicit" or "undefined"."""
    content = b""
    for _ in range(depth):
        if length_encoding == "explicit":
            item_length = len(content)
            sequence_length = item_length + 8
            delimiters = b""
        else:
            item_length = sequence_length = UNDEFINED_LENGTH
            delimiters = struct.pack("<HHLHHL", 0xFFFE, 0xE00D, 0, 0xFFFE, 0xE0DD, 0)
        sequence_header = struct.pack("<HH2sxxL", 0x0040, 0xA730, b"SQ", sequence_length)
        item_header = struct.pack("<HHL", 0xFFFE, 0xE000, item_length)
        content = sequence_header + item_header + content + delimiters
    return content


def encode_file_prefix(transfer_syntax):
    """Return the preamble and the file meta information of a topogram in `transfer_syntax`."""
    image = create_topogram()
    image.file_meta.TransferSyntaxUID = transfer_syntax
    content = images.encode_dicom_file(image)
    header, _ = images.split_file_meta(content)
    return header


def test_large_multi_frame_instance_is_discarded_without_buffering(shared_node):
    header = encode_header(create_topogram(SOPClassUID=uid.EnhancedCTImageStorage))

    with (
        assert_bounded_resource_use(shared_node, max_cpu_seconds=30),
        RawSender(shared_node.port, uid.EnhancedCTImageStorage) as sender,
    ):
        assert sender.store(header, *encode_pixel_data(500)).Status == 0


def test_oversized_topogram_is_refused_rather_than_truncated(shared_node):
    with (
        assert_bounded_resource_use(shared_node, max_growth_mb=200),
        RawSender(shared_node.port) as sender,
    ):
        response = sender.store(encode_header(), *encode_pixel_data(300))

    assert response.Status == CANNOT_UNDERSTAND
    assert "over 64 MB" in response.ErrorComment
    assert "over 64 MB" in shared_node.log


def test_deflate_bomb_is_refused_only_if_it_is_a_topogram(shared_node, tmp_path):
    topogram_bomb = encode_deflate_bomb(create_topogram())
    slice_bomb = encode_deflate_bomb(images.create_phantom_study().scan_slices(1)[0])
    syntax = uid.DeflatedExplicitVRLittleEndian

    with (
        assert_bounded_resource_use(shared_node, max_growth_mb=200),
        RawSender(shared_node.port, transfer_syntax=syntax) as sender,
    ):
        assert sender.store(topogram_bomb).Status == CANNOT_UNDERSTAND
        assert sender.store(slice_bomb).Status == 0

    path = tmp_path / "bomb.dcm"
    path.write_bytes(encode_file_prefix(syntax) + topogram_bomb)
    assert "inflates to over 64 MB" in invoke_cli("classify", path, expect_success=False).stdout


@pytest.mark.parametrize("length_encoding", ["explicit", "undefined"])
def test_sequence_nesting_is_limited(shared_node, length_encoding):
    def store_nested(depth):
        return sender.store(encode_header(), encode_nested_sequences(depth, length_encoding))

    with (
        assert_bounded_resource_use(shared_node, new_job_count=1),
        RawSender(shared_node.port) as sender,
    ):
        assert store_nested(32).Status == 0
        assert "nested over 32 deep" in store_nested(33).ErrorComment
        assert "nested over 32 deep" in store_nested(3000).ErrorComment


def test_header_size_is_limited(shared_node):
    empty_elements = struct.pack("<HH2sH", 0x0041, 0x1001, b"LO", 0) * 1_000_000

    with (
        assert_bounded_resource_use(shared_node, max_growth_mb=80),
        RawSender(shared_node.port) as sender,
    ):
        assert "header is over 2 MB" in sender.store(encode_header(), empty_elements).ErrorComment


@pytest.mark.process
def test_image_with_too_many_pixels_fails_before_decoding(node):
    node.start().send(create_topogram(Rows=65535, Columns=65535))

    (job,) = node.wait_until_idle(1)
    assert "32,000,000 pixels" in job.reason
    assert get_memory_megabytes(*node.child_pids, "VmHWM") < 600


def test_oversized_pdu_aborts_connection(shared_node):
    with assert_bounded_resource_use(shared_node), RawSender(shared_node.port) as sender:
        sender.socket.sendall(struct.pack(">BxL", P_DATA_TF_TYPE, 0xFFFFFFFF))

        assert sender.read_pdu_type() is None
        wait_until(lambda: "PDU of 4,294,967,295 bytes" in shared_node.log)


def test_oversized_command_aborts_connection(shared_node):
    with assert_bounded_resource_use(shared_node, max_cpu_seconds=30, max_growth_mb=80):
        # The repetitions cover a race: the sender may be blocked in send() when the node aborts.
        for _ in range(200):
            with RawSender(shared_node.port) as sender, pytest.raises(ConnectionError):
                for _ in range(1000):
                    sender.send_fragment(MEGABYTE[:500_000], COMMAND_FRAGMENT)
        wait_until(lambda: "command of over" in shared_node.log)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_sop_instance_uid_is_never_used_as_path(node, tmp_path):
    image = create_topogram(SOPInstanceUID="../../x")

    with RawSender(node.start().port) as sender:
        assert sender.store(encode_data_set(image), sop_instance="../../x").Status == 0

    (job,) = node.wait_until_idle(1)
    assert "not a UID" in job.reason
    assert list(tmp_path.rglob("x*")) == []


def test_interrupted_transfer_creates_no_job(shared_node):
    image = create_topogram()

    with assert_bounded_resource_use(shared_node), RawSender(shared_node.port) as sender:
        sender.send_command(image.SOPInstanceUID)
        sender.send_fragment(encode_data_set(image)[:9000], DATA_FRAGMENT)

    assert image.SOPInstanceUID not in [job.sop_instance_uid for job in shared_node.list_jobs()]


@pytest.mark.parametrize("sender_count", [10, mark_slow(50)])
def test_listener_serves_concurrent_associations(node, exit_stack, sender_count):
    node.start()
    senders = [exit_stack.enter_context(RawSender(node.port)) for _ in range(sender_count)]
    data_sets = [encode_data_set(create_topogram()) for _ in senders]

    with ThreadPoolExecutor(sender_count) as pool:
        responses = list(pool.map(RawSender.store, senders, data_sets))

    assert [response.Status for response in responses] == [0] * sender_count
    assert {job.state for job in node.wait_until_idle(sender_count)} == {"done"}


def test_silent_or_stalled_connections_do_not_block_a_sender(shared_node, exit_stack):
    partial_request = b"\x01\x00\x00\x00\x10\x00 half a request"

    with assert_bounded_resource_use(shared_node, max_growth_mb=80):
        for index in range(3 * MAX_PENDING_CONNECTIONS):
            peer = exit_stack.enter_context(
                socket.create_connection(("127.0.0.1", shared_node.port))
            )
            if index % 2:
                peer.sendall(partial_request)


def test_listener_evicts_idle_association_rather_than_busy_one(node, exit_stack, monkeypatch):
    monkeypatch.setattr(listener, "_MIN_IDLE_SECONDS_FOR_EVICTION", 3600)
    node.configure(limits={"associations": 2}).start()
    stalled_sender = exit_stack.enter_context(RawSender(node.port))
    busy_sender = exit_stack.enter_context(RawSender(node.port))
    stalled_sender.socket.sendall(b"\x04\x00\x00\x00\x10\x00 half a PDU")

    assert not exit_stack.enter_context(RawSender(node.port)).accepted
    assert "limits.associations" in node.log

    encoded_slice = encode_data_set(images.create_phantom_study().scan_slices(1)[0])
    assert busy_sender.store(encoded_slice).Status == 0
    assert busy_sender.store(encoded_slice).Status == 0
    monkeypatch.setattr(listener, "_MIN_IDLE_SECONDS_FOR_EVICTION", 0)

    assert exit_stack.enter_context(RawSender(node.port)).accepted
    assert stalled_sender.read_pdu_type() is None
    assert busy_sender.store(encoded_slice).Status == 0


def test_idle_association_is_aborted_after_timeout(node):
    node.configure(limits={"idle_seconds": 0.5}).start()

    with RawSender(node.port) as sender:
        assert sender.read_pdu_type() == A_ABORT_TYPE


def test_refusal_audit_events_are_rate_limited(node):
    node.start()

    for index in range(200):
        with RawSender(node.port, calling=f"UNKNOWN{index % 50}") as sender:
            assert not sender.accepted
    node.stop()

    # Each of the first MAX_DISTINCT_REFUSALS senders has an initial event and a summary event. One
    # more event counts the refusals of all other senders.
    events = node.get_audit_details("sender.refused")
    assert len(events) == 2 * MAX_DISTINCT_REFUSALS + 1
    assert sum(event["count"] for event in events) == 200
