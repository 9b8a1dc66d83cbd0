"""Logs and audits refused senders, refused images and broken connections, at a limited rate."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import structlog

from toponode.system.health_conditions import Condition, Problem
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.stats import refusals

log = structlog.get_logger()

RATE_LIMIT_WINDOW_SECONDS = 3600.0
MAX_DISTINCT_REFUSALS = 25  # Per rate-limit window. Further refusals are only counted.
_MAX_UNWRITTEN_EVENTS = 10_000
_PROBLEM_EXPIRY_SECONDS = 900.0


class RefusalKind(StrEnum):
    """What was refused. The values are stored, and are part of log events and audit actions."""

    SENDER = "sender"
    IMAGE = "image"
    CONNECTION = "connection"


class _ActiveProblem(NamedTuple):
    message: str
    expiry_time: float


_OVERFLOW_KEY = refusals.RefusalKey(
    RefusalKind.SENDER,
    sender="",
    address="",
    reason=f"Further refusals, beyond the {MAX_DISTINCT_REFUSALS} distinct ones listed each hour.",
)


class RefusalRecorder:
    """Records refusals so that a peer cannot fill the disk with log lines or audit events.

    Within a window, the first occurrence of a refusal is reported at once, and its repeats are
    reported as one count when the window ends. The refusal of a configured sender is also a health
    problem.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._window_counts: Counter[refusals.RefusalKey] = Counter()
        self._window_overflow_count = 0
        self._unwritten_counts: Counter[refusals.RefusalKey] = Counter()
        self._unwritten_events: deque[tuple[str, dict[str, object]]] = deque(
            maxlen=_MAX_UNWRITTEN_EVENTS
        )
        self._problems: dict[str, _ActiveProblem] = {}

    def record_refusal(self, kind: RefusalKind, ae_title: str, address: str, reason: str) -> None:
        """Count a refusal, and report it if it is the first occurrence in this window."""
        refusal = refusals.RefusalKey(kind, ae_title, address, reason)
        with self._lock:
            is_first = refusal not in self._window_counts
            if is_first and len(self._window_counts) >= MAX_DISTINCT_REFUSALS:
                self._window_overflow_count += 1
                self._unwritten_counts[_OVERFLOW_KEY] += 1
                return
            self._window_counts[refusal] += 1
            self._unwritten_counts[refusal] += 1
        if is_first:
            self._report_refusal(refusal, count=1)

    def end_window(self) -> None:
        """End the current window, and report the refusals that it only counted."""
        with self._lock:
            counts, self._window_counts = self._window_counts, Counter()
            overflow_count, self._window_overflow_count = self._window_overflow_count, 0
        for refusal, count in counts.items():
            if count > 1:
                self._report_refusal(refusal, count - 1)
        if overflow_count:
            self._report_refusal(_OVERFLOW_KEY, overflow_count)

    def flush(self) -> None:
        """Write the buffered audit events and counts to the database.

        record_refusal() does not write, because a failing database may be the refusal's cause.
        """
        while self._unwritten_events:
            action, detail = self._unwritten_events[0]
            audit.record_standalone_event(self._database, "node", action, **detail)
            self._unwritten_events.popleft()
        if counts := self._unwritten_counts.copy():
            refusals.add_counts(self._database, counts)
            with self._lock:
                self._unwritten_counts -= counts

    def set_problem(self, key: str, sender_label: str, reason: str) -> None:
        """Report a configured sender's refusal as a health problem until it clears or expires."""
        message = f"{sender_label} is being refused. {reason}"
        self._problems[key] = _ActiveProblem(message, time.monotonic() + _PROBLEM_EXPIRY_SECONDS)

    def clear_problem(self, key: str) -> None:
        """Remove the problem that was set under `key`, if there is one."""
        self._problems.pop(key, None)

    def iter_problems(self) -> Iterator[Problem]:
        """Yield the health problems that have not expired."""
        for problem in list(self._problems.values()):
            if time.monotonic() < problem.expiry_time:
                yield Problem(Condition.SENDER_REFUSED, problem.message)

    def _report_refusal(self, refusal: refusals.RefusalKey, count: int) -> None:
        """Log `count` occurrences of `refusal`, and buffer their audit event."""
        outcome = "broken" if refusal.kind == RefusalKind.CONNECTION else "refused"
        detail = {
            "sender": refusal.sender,
            "address": refusal.address,
            "reason": refusal.reason,
            "count": count,
        }
        log.warning(f"{refusal.kind} {outcome}", **detail)
        self._unwritten_events.append((f"{refusal.kind}.{outcome}", detail))
