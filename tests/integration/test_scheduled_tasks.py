"""Tests a node's periodic tasks under clock steps, reloads and a crashed scheduler thread."""

import contextlib
import socket
import threading
from datetime import timedelta

import pytest

from tests.support.faults import OffsetClock
from tests.support.polling import wait_until
from toponode.service.demo import LOOPBACK, find_free_port

WATCHDOG_PING = b"WATCHDOG=1"


@pytest.fixture
def notify_socket(monkeypatch):
    """Return a socket that receives what a node sends to systemd, with a ping every 0.1 s."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind("")  # The kernel picks an abstract name.
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{notify_socket.getsockname()[1:].decode()}")
        monkeypatch.setenv("WATCHDOG_USEC", "300000")
        notify_socket.setblocking(False)
        yield notify_socket


def drain_messages(notify_socket):
    messages = []
    with contextlib.suppress(BlockingIOError):
        while True:
            messages.append(notify_socket.recv(100))
    return messages


def wait_for_new_pings(notify_socket, ping_count):
    drain_messages(notify_socket)
    for _ in range(ping_count):
        wait_until(lambda: WATCHDOG_PING in drain_messages(notify_socket))


@pytest.fixture
def get_job_thread_names():
    """Return a function that lists the scheduler's job threads started during the test."""
    earlier_threads = set(threading.enumerate())

    def get_job_thread_names():
        names = [thread.name for thread in set(threading.enumerate()) - earlier_threads]
        return sorted(name for name in names if name.startswith("job "))

    return get_job_thread_names


@pytest.mark.process
def test_node_keeps_pinging_systemd_after_clock_steps(node, notify_socket, tmp_path):
    clock = OffsetClock(tmp_path, convert_deadlines=True)
    node.start(command_prefix=clock.prefix)
    for clock_offset in (-timedelta(hours=1), timedelta(days=365), timedelta()):
        clock.set_offset(int(clock_offset.total_seconds()))
        wait_for_new_pings(notify_socket, 3)
    node.wait_for_conditions()
    assert node.stop() == 0


def test_dead_scheduler_thread_fails_health_check(node, notify_socket, monkeypatch):
    def raise_error(*arguments):
        raise ValueError("Secret^Name")

    monkeypatch.setattr("toponode_db.stats.heartbeats.HEARTBEAT_INTERVAL", timedelta(seconds=0.2))
    monkeypatch.setattr("toponode_db.stats.heartbeats._HEARTBEAT_TIMEOUT", timedelta(seconds=1.5))
    node.start()
    node.wait_for_conditions()
    wait_for_new_pings(notify_socket, 1)

    monkeypatch.setattr(
        "toponode.service.scheduler._FixedDelayTrigger.get_next_fire_time", raise_error
    )
    wait_until(lambda: "scheduler stopped" in node.log)
    drain_messages(notify_socket)

    node.wait_for_conditions("part_down")
    assert WATCHDOG_PING not in drain_messages(notify_socket)
    assert "Secret" not in node.log


def test_reload_replaces_jobs_without_leaking_threads(node, pacs, tmp_path, get_job_thread_names):
    node.configure(pacs.build_destination_settings()).start()
    initial_thread_names = get_job_thread_names()

    node.configure(backup={"folder": tmp_path / "backups"})
    node.reload()
    assert "job backup" in get_job_thread_names()
    assert not any(name.startswith("job echo") for name in get_job_thread_names())

    node.configure(pacs.build_destination_settings())
    node.reload()
    assert get_job_thread_names() == initial_thread_names

    node.stop()
    assert get_job_thread_names() == []


def test_node_stops_while_source_poll_is_blocked(
    node, monkeypatch, exit_stack, get_job_thread_names
):
    has_started = threading.Event()
    may_finish = threading.Event()
    exit_stack.callback(may_finish.set)

    def block_poll(client):
        has_started.set()
        may_finish.wait()
        raise OSError

    monkeypatch.setattr(
        "toponode.backfill.query_retrieve_client.QueryRetrieveClient.__enter__", block_poll
    )
    monkeypatch.setattr("toponode.backfill.poller._STOP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("toponode.service.scheduler._STOP_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("toponode.service.background_tasks._INITIAL_DELAY_SECONDS", 0)
    source = {"name": "archive", "ae_title": "PACS", "host": LOOPBACK, "port": find_free_port()}
    node.configure(sources=[source | {"every_minutes": 1}]).start()
    wait_until(has_started.is_set)

    node.stop()

    assert not node.is_listening()
    assert "job poll of archive" in get_job_thread_names()
    may_finish.set()
    wait_until(lambda: not get_job_thread_names())
