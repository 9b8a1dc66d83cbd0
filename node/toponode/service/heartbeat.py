"""Writes the node's health to the database, where the console and the commands read it."""

import math
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import structlog

from toponode.settings.enums import Role
from toponode.system.health_conditions import Problem
from toponode_db.database import Database
from toponode_db.queue import rescheduling
from toponode_db.stats import heartbeats
from toponode_db.stats.heartbeats import Heartbeat

log = structlog.get_logger()


class HeartbeatWriter:
    """Writes this node's heartbeat, which lists its roles and its current problems."""

    def __init__(
        self,
        database: Database,
        roles: Collection[Role],
        get_problems: Callable[[], Iterable[Problem]],
    ) -> None:
        self._database = database
        self._get_problems = get_problems
        self._last_heartbeat = Heartbeat(uuid.uuid4().hex, list(roles), [])
        self._last_write_timestamp = -math.inf
        self._needs_rescheduling = False

    def write_if_due(self) -> None:
        """Write a heartbeat if the problems have changed or the interval has elapsed.

        If any node's last heartbeat is in the future, the clock was set back, and all waiting work
        is rescheduled.
        """
        problems = [(problem.condition.value, problem.text) for problem in self._get_problems()]
        heartbeat = replace(self._last_heartbeat, problems=problems)
        timestamp = self._database.get_current_time().timestamp()
        is_recent = (
            0
            <= timestamp - self._last_write_timestamp
            < heartbeats.HEARTBEAT_INTERVAL.total_seconds()
        )
        if heartbeat != self._last_heartbeat or not is_recent:
            if heartbeats.write_heartbeat(self._database, heartbeat):
                self._needs_rescheduling = True
            self._last_heartbeat = heartbeat
            self._last_write_timestamp = timestamp
        if self._needs_rescheduling:
            log.warning("clock set back", reason="All waiting studies and reports are rescheduled.")
            rescheduling.reschedule_pending_work(self._database)
            self._needs_rescheduling = False

    def delete_heartbeat(self) -> None:
        """Delete this node's heartbeat, so that health shows at once that it has stopped."""
        heartbeats.delete_heartbeats(self._database, self._last_heartbeat.node)
