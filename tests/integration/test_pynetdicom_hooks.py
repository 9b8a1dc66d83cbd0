"""Tests on real sockets that each private pynetdicom name in `pynetdicom_patches` takes effect.

These tests detect a pynetdicom release that renames or stops using one of those names.
"""

import threading
from types import SimpleNamespace

import pytest
from pydicom.uid import CTImageStorage
from pynetdicom import build_context, dul, fsm, timer
from pynetdicom.sop_class import Verification

from tests.support import images
from tests.support.fast_discard import use_fast_discard_mode
from tests.support.node import request_association
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.raw_sender import RawSender, encode_data_set
from toponode.dimse.client import DimseClient
from toponode.dimse.errors import (
    CANCELED,
    TIMED_OUT,
    ConnectionFailure,
    FailureKind,
    TransientError,
)
from toponode.dimse.limits import MAX_PDU_BYTES
from toponode.dimse.pynetdicom_patches.connection import Connection
from toponode.dimse.pynetdicom_patches.dimse_provider import DimseProvider
from toponode.dimse.pynetdicom_patches.state_machine import DulEvent, DulState
from toponode.dimse.server import get_connection
from toponode.intake.receiver import Receiver
from toponode.settings.schema import DicomDestination
from toponode_db.queue import search

OVERSIZED_PDU_HEADER = b"\x04\x00" + (MAX_PDU_BYTES + 1).to_bytes(4)


@pytest.fixture
def peer(exit_stack):
    return exit_stack.enter_context(Pacs(classes=[CTImageStorage]))


@pytest.fixture
def client(peer, exit_stack):
    contexts = [build_context(Verification), build_context(CTImageStorage)]
    client = DimseClient(
        "TOPONODE", DicomDestination(**peer.build_destination_settings()), contexts
    )
    exit_stack.callback(client.abort)
    return client


def store_topogram(client):
    """Send a topogram with C-STORE, and return the status code."""
    image = images.create_topogram()
    [(status, _)] = client.send_request(
        lambda association: [(association.send_c_store(image), None)]
    )
    return status.Status


def test_create_socket_applies_limits_to_outgoing_connection(peer, client):
    def send_oversized_pdu(event):
        get_connection(event.assoc).send(OVERSIZED_PDU_HEADER)
        return 0

    peer.respond_to_store = send_oversized_pdu
    connection = get_connection(client.open())

    with pytest.raises(TransientError):
        store_topogram(client)

    assert connection.close_reason.kind is FailureKind.INVALID_INPUT
    assert "sent a PDU of" in connection.close_reason.detail


def test_create_association_applies_limits_to_accepted_connection(node):
    with RawSender(node.start().port) as sender:
        assert sender.accepted
        sender.socket.sendall(OVERSIZED_PDU_HEADER)
        assert sender.read_pdu_type() is None

    wait_until(lambda: "sent a PDU of" in node.log)


@pytest.mark.timeout(60)
def test_is_paused_lets_request_proceed_while_reactor_is_blocked(client, monkeypatch, exit_stack):
    reactor_blocked = threading.Event()
    test_finished = threading.Event()
    exit_stack.callback(test_finished.set)
    original_get_msg = DimseProvider.get_msg

    def block_reactor(provider, block=False):
        if provider.assoc.is_requestor and not block:
            reactor_blocked.set()
            test_finished.wait()
        return original_get_msg(provider, block)

    monkeypatch.setattr(DimseProvider, "get_msg", block_reactor)

    association = client.open()

    assert reactor_blocked.wait(30)
    assert "_is_paused" in vars(association)
    assert association.send_c_echo().Status == 0


@pytest.mark.parametrize(
    ("mode", "expected_event_count"), [("fast_discard", 1), ("pynetdicom_only", 6)]
)
def test_read_pdu_data_discards_slices_before_pynetdicom_receives_them(
    node, monkeypatch, mode, expected_event_count
):
    store_events = []
    original_on_store = Receiver.on_store

    def record_store_event(receiver, event, sender):
        store_events.append(event)
        return original_on_store(receiver, event, sender)

    monkeypatch.setattr(Receiver, "on_store", record_store_event)
    study = images.create_phantom_study()

    with use_fast_discard_mode(mode), RawSender(node.start().port) as sender:
        for image in (*study.scan_slices(5), study.scan_topogram()):
            assert sender.store(encode_data_set(image)).Status == 0

    assert len(store_events) == expected_event_count
    assert len(list(search.find_jobs(node.database))) == 1


def test_process_recv_primitive_sends_queued_pdus_together(peer, client, monkeypatch):
    peer.entity.maximum_pdu_size = 4096
    client_connection = get_connection(client.open())
    pdu_counts = []  # The number of PDUs in each socket write.
    message_queued = threading.Event()
    original_send = Connection.send
    original_send_msg = DimseProvider.send_msg

    def count_pdus(connection, *pdus):
        if connection is client_connection and message_queued.wait(30):
            pdu_counts.append(len(pdus))
        original_send(connection, *pdus)

    def signal_message_queued(*arguments):
        original_send_msg(*arguments)
        message_queued.set()

    monkeypatch.setattr(Connection, "send", count_pdus)
    monkeypatch.setattr(DimseProvider, "send_msg", signal_message_queued)

    assert store_topogram(client) == 0
    assert len(pdu_counts) <= 3
    assert sum(pdu_counts) > 20


def test_run_loop_delay_makes_provider_sleep_for_zero_seconds(client, monkeypatch):
    sleep_durations = []
    monkeypatch.setattr(dul, "time", SimpleNamespace(sleep=sleep_durations.append))

    client.send_echo()

    assert set(wait_until(lambda: sleep_durations)) == {0}


def test_idle_timer_is_restarted_by_fast_discard(node, monkeypatch):
    clock = SimpleNamespace(seconds=0, read_count=0)

    def read_clock():
        clock.read_count += 1
        return clock.seconds

    monkeypatch.setattr(timer, "time", SimpleNamespace(time=read_clock))
    encoded_slice = encode_data_set(images.create_phantom_study().scan_slices(1)[0])
    node.configure(limits={"idle_seconds": 120}).start()

    with RawSender(node.port) as sender:
        for _ in range(3):
            assert sender.store(encoded_slice).Status == 0
            clock.seconds += 100
            clock.read_count = 0
            wait_until(lambda: clock.read_count > 1)
        assert sender.store(encoded_slice).Status == 0


def test_is_connected_detects_socket_closed_by_another_thread(peer):
    association = request_association(peer.port, [build_context(Verification)], called="PACS")
    assert association.send_c_echo().Status == 0

    get_connection(association).socket.close()

    wait_until(lambda: association.is_aborted)


def test_close_reason_keeps_first_reason_of_highest_priority(client):
    connection = get_connection(client.open())
    first_violation = ConnectionFailure(FailureKind.INVALID_INPUT, "first")
    second_violation = ConnectionFailure(FailureKind.INVALID_INPUT, "second")

    for reason in (TIMED_OUT, CANCELED, first_violation, second_violation, TIMED_OUT):
        connection.record_close_reason(reason)

    assert connection.close_reason == first_violation


def test_state_and_event_names_match_pynetdicom():
    assert fsm.STATES[DulState.IDLE] == "Idle"
    assert "ready for data transfer" in fsm.STATES[DulState.ESTABLISHED]
    assert "Awaiting Transport Connection Close" in fsm.STATES[DulState.AWAITING_CLOSE]
    assert "A-ABORT PDU" in fsm.EVENTS[DulEvent.ABORT_RECEIVED]
    assert "Transport connection closed" in fsm.EVENTS[DulEvent.CONNECTION_CLOSED]
    assert "invalid PDU" in fsm.EVENTS[DulEvent.INVALID_PDU_RECEIVED]
