"""Detects steps of the wall clock by comparing it with the monotonic clock.

A backward step delays everything that waits for a wall-clock time, so it triggers callbacks. A
forward step makes stored data look older than it is, so it is reported as a skew that callers
subtract before they do anything irreversible.
"""

import ctypes
import math
import os
import platform
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Self

import structlog

from toponode.system.logging_setup import call_and_log_errors

log = structlog.get_logger()

_POLL_INTERVAL_SECONDS = 0.25
_MIN_BACKWARD_STEP_SECONDS = 0.25
_MIN_FORWARD_STEP_SECONDS = 60.0
_FORWARD_STEP_ACCEPTANCE_SECONDS = 86400.0

_INTERRUPT_SIGNAL = signal.SIGURG  # Ignored by default, and otherwise unused in the node.
# glibc has a tgkill() wrapper only since 2.30, so the system call is made by number.
_TGKILL_SYSCALL_NUMBERS = {"x86_64": 234, "aarch64": 131, "ppc64le": 250, "s390x": 241}


class ClockMonitor:
    """Monitors the wall clock of one process.

    Every long-running process starts one monitor, with `start` or as a context manager.
    `get_forward_skew` also works on a monitor that was not started.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backward_step_callbacks: list[Callable[[], object]] = []
        self._polling_thread: threading.Thread | None = None
        self._is_closed = False
        # An offset is a wall-clock time minus the monotonic time. Only a step changes it.
        self._max_offset_seconds = -math.inf  # Of the readings since the last poll.
        self._accepted_offset_seconds = math.inf
        self._stepped_offset_seconds = math.inf  # After a forward step that is not yet accepted.
        self._stepped_at_monotonic = 0.0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def start(self) -> None:
        """Keep the timeouts of this process correct after a backward step.

        A Python build without `sem_clockwait` converts the timeout of a lock, event, queue or
        future into a wall-clock deadline, so a backward step extends the timeout by the size of the
        step. A signal makes each wait recompute its deadline from the monotonic clock. Other builds
        need no signal. Python installs signal handlers only in the main thread, so this method has
        no effect in other threads.
        """
        if not _has_wall_clock_timeouts() or threading.current_thread() != threading.main_thread():
            return
        if syscall_number := _TGKILL_SYSCALL_NUMBERS.get(platform.machine()):
            signal.signal(_INTERRUPT_SIGNAL, lambda signal_number, frame: None)
            self.add_backward_step_callback(partial(_interrupt_all_threads, syscall_number))
        else:
            log.warning(
                "timeouts depend on the wall clock",
                reason=f"On {platform.machine()}, setting the clock back extends every timeout. "
                "Use a Python build that has sem_clockwait, or let NTP only slew the clock.",
            )

    def close(self) -> None:
        """Stop calling the callbacks. The polling thread exits within one poll interval."""
        self._is_closed = True

    def is_alive(self) -> bool:
        """Return False if the polling thread was started and has exited."""
        return self._polling_thread is None or self._polling_thread.is_alive()

    def add_backward_step_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` in the polling thread after each backward step. It must not block.

        The first callback starts the polling thread, so a process without callbacks has none.
        """
        self.record_reading(datetime.now(UTC))
        with self._lock:
            self._backward_step_callbacks.append(callback)
            if self._polling_thread is None:
                self._polling_thread = threading.Thread(
                    target=self._poll_clock, name="clock monitor", daemon=True
                )
                self._polling_thread.start()

    def record_reading(self, wall_time: datetime) -> None:
        """Run the callbacks after the next poll if the clock is then behind `wall_time`.

        Call this after storing a deadline that was computed from the clock reading `wall_time`.
        Polling alone misses a forward step that is reverted between two polls, and a deadline that
        is computed before a backward step but stored after the callbacks for that step.
        """
        offset_seconds = wall_time.timestamp() - time.monotonic()
        with self._lock:
            self._max_offset_seconds = max(self._max_offset_seconds, offset_seconds)

    def get_forward_skew(self, now: datetime) -> timedelta:
        """Return how far the clock that `now` was read from has stepped forward, or zero.

        `now` is the database's time, which on PostgreSQL is the server's. The first call sets the
        reference. A step that has lasted for a day is accepted as a correction of the clock.
        """
        monotonic_now = time.monotonic()
        offset_seconds = now.timestamp() - monotonic_now
        with self._lock:
            skew_seconds = offset_seconds - self._accepted_offset_seconds
            if skew_seconds > _MIN_FORWARD_STEP_SECONDS:
                if abs(offset_seconds - self._stepped_offset_seconds) > _MIN_FORWARD_STEP_SECONDS:
                    self._stepped_offset_seconds = offset_seconds
                    self._stepped_at_monotonic = monotonic_now
                if monotonic_now - self._stepped_at_monotonic < _FORWARD_STEP_ACCEPTANCE_SECONDS:
                    return timedelta(seconds=skew_seconds)
            self._accepted_offset_seconds = offset_seconds
            self._stepped_offset_seconds = math.inf
        return timedelta()

    def _poll_clock(self) -> None:
        """Run the callbacks after each backward step, until the monitor is closed."""
        while not self._is_closed:
            if self._detect_backward_step():
                for callback in self._backward_step_callbacks:
                    call_and_log_errors(callback, "clock step not handled")
            time.sleep(_POLL_INTERVAL_SECONDS)  # Unlike Event.wait, monotonic on every build.

    def _detect_backward_step(self) -> bool:
        """Return True if the wall clock is behind a reading taken since the previous call."""
        with self._lock:
            # Two monotonic readings bound the offset, so a thread switch is not taken for a step.
            monotonic_before = time.monotonic()
            wall_seconds = datetime.now(UTC).timestamp()
            monotonic_after = time.monotonic()
            step_seconds = self._max_offset_seconds - (wall_seconds - monotonic_before)
            self._max_offset_seconds = wall_seconds - monotonic_after
        return step_seconds > _MIN_BACKWARD_STEP_SECONDS


def _has_wall_clock_timeouts() -> bool:
    """Return True if this Python build measures lock timeouts with the wall clock."""
    return sys.platform == "linux" and not sysconfig.get_config_var("HAVE_SEM_CLOCKWAIT")


def _interrupt_all_threads(tgkill_syscall_number: int) -> None:
    """Send the interrupt signal to every Python thread of this process.

    `signal.pthread_kill` can crash on a thread that has just exited, whereas `tgkill` only fails.
    """
    syscall = ctypes.CDLL(None).syscall
    for thread in threading.enumerate():
        if thread.native_id is not None:
            arguments = tgkill_syscall_number, os.getpid(), thread.native_id, _INTERRUPT_SIGNAL
            syscall(*map(ctypes.c_long, arguments))
