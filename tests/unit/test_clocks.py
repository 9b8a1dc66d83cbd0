"""Tests the handling of wall-clock steps and of daylight saving time."""

import ctypes
import os
import signal
import threading
import time
from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.support.polling import wait_until
from toponode.backfill.selection import is_live
from toponode.system import clock_monitor
from toponode.system.clock_monitor import ClockMonitor

NOW = datetime(2030, 1, 1, tzinfo=UTC)
YEAR = timedelta(days=365)


@pytest.fixture
def get_skew_days(monkeypatch):
    """Return a function that gives one monitor's forward skew at a simulated time."""
    monitor = ClockMonitor()

    def get_skew_days(elapsed_hours, clock_error):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: 1 + 3600 * elapsed_hours)
            return monitor.get_forward_skew(NOW + timedelta(hours=elapsed_hours) + clock_error).days

    assert get_skew_days(0, timedelta()) == 0
    return get_skew_days


@pytest.fixture
def signaled_thread_ids(monkeypatch):
    """Record the targets of tgkill, through a C library that has no wrapper, like glibc 2.29."""
    thread_ids = []
    libc = ctypes.CDLL(None)

    def call_syscall(number, process_id, thread_id, signal_number):
        assert process_id.value == os.getpid()
        assert signal_number.value == signal.SIGURG
        if libc.syscall(number, process_id, thread_id, signal_number) == 0:
            thread_ids.append(thread_id.value)

    old_ctypes = SimpleNamespace(
        CDLL=lambda name: SimpleNamespace(syscall=call_syscall), c_long=ctypes.c_long
    )
    monkeypatch.setattr(clock_monitor, "ctypes", old_ctypes)
    return thread_ids


def set_sem_clockwait(monkeypatch, value):
    build_config = SimpleNamespace(get_config_var={"HAVE_SEM_CLOCKWAIT": value}.get)
    monkeypatch.setattr(clock_monitor, "sysconfig", build_config)


def report_backward_step(monitor):
    """Make `monitor` detect a backward step, and wait until it has run its callbacks."""
    callbacks_finished = threading.Event()
    monitor.add_backward_step_callback(callbacks_finished.set)
    monitor.record_reading(datetime.now(UTC) + timedelta(hours=1))
    wait_until(callbacks_finished.is_set)


def test_forward_skew_ends_when_step_is_reverted(get_skew_days):
    assert get_skew_days(1, YEAR) == 365
    assert get_skew_days(2, timedelta()) == 0


def test_forward_skew_counts_from_last_backward_step(get_skew_days):
    assert get_skew_days(1, -YEAR) == 0
    assert get_skew_days(2, YEAR) == 730


def test_forward_skew_ends_after_one_day(get_skew_days):
    assert get_skew_days(1, YEAR) == 365
    assert get_skew_days(24, YEAR) == 365
    assert get_skew_days(26, YEAR) == 0


def test_forward_skew_restarts_acceptance_period_at_second_step(get_skew_days):
    assert get_skew_days(1, timedelta(minutes=2)) == 0
    assert get_skew_days(24, timedelta(minutes=2)) == 0
    assert get_skew_days(26, YEAR) == 365


def test_clock_monitor_signals_threads_without_sem_clockwait(monkeypatch, signaled_thread_ids):
    set_sem_clockwait(monkeypatch, 0)
    with ClockMonitor() as monitor:
        report_backward_step(monitor)
    assert threading.get_native_id() in signaled_thread_ids


def test_clock_monitor_sends_no_signal_with_sem_clockwait(monkeypatch, signaled_thread_ids):
    set_sem_clockwait(monkeypatch, 1)
    with ClockMonitor() as monitor:
        report_backward_step(monitor)
    assert signaled_thread_ids == []


def test_clock_monitor_survives_failing_callback():
    with ClockMonitor() as monitor:
        monitor.add_backward_step_callback(lambda: 1 / 0)
        report_backward_step(monitor)
        assert monitor.is_alive()


def test_clock_monitor_thread_exits_after_close():
    with ClockMonitor() as monitor:
        report_backward_step(monitor)
    wait_until(lambda: not monitor.is_alive())


@pytest.fixture
def central_european_time(monkeypatch):
    """Set a time zone whose daylight saving time lasts from March 31 to October 27 in 2030."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("central_european_time")
def test_is_live_excludes_hour_skipped_in_spring():
    midnight_study = SimpleNamespace(study_date=date(2030, 3, 31), second_of_day=0)
    assert is_live(midnight_study, datetime(2030, 3, 31, 6, 30))  # 5.5 hours have elapsed.


@pytest.mark.usefixtures("central_european_time")
def test_is_live_includes_hour_repeated_in_autumn():
    midnight_study = SimpleNamespace(study_date=date(2030, 10, 27), second_of_day=0)
    assert not is_live(midnight_study, datetime(2030, 10, 27, 5, 30))  # 6.5 hours have elapsed.
