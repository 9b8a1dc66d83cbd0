"""Recovers the leased jobs of a worker that has died or is hung."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import structlog

from toponode.system.health_conditions import Condition, Problem
from toponode.system.supervision.supervisor import WorkerSupervisor
from toponode_db.database import Database
from toponode_db.queue import leases

log = structlog.get_logger()

# A running node recovers its own expired leases within this period. Other nodes wait that long.
_FOREIGN_LEASE_GRACE_PERIOD = timedelta(seconds=10)
# A stall becomes a health problem after this fraction of `limits.job_seconds`.
_STALL_WARNING_FRACTION = 0.75


def recover_jobs(
    database: Database, cause: str, worker_id: str | None = None, overdue: timedelta | None = None
) -> None:
    """Revoke leases as `leases.recover_leases` does, and log each job's new state."""
    for job in leases.recover_leases(database, cause, worker_id, overdue):
        log.warning(f"job {job.state}", job=job.id, reason=job.reason)


class Watchdog:
    """Detects a hung worker by its lack of progress, and replaces it."""

    def __init__(self, database: Database, worker: WorkerSupervisor) -> None:
        self._database = database
        self._worker = worker
        self._last_progress: Sequence[object] = ()
        self._last_progress_at = time.monotonic()
        self._is_stalled = False

    def check_worker_progress(self) -> None:
        """Kill the worker if it has had work, but made no progress, for `limits.job_seconds`."""
        worker = self._worker
        timeout_seconds = worker.settings.limits.job_seconds
        progress: Sequence[object] = ()
        if worker.is_ready:
            progress = leases.load_worker_progress(self._database, worker.worker_id)
        if not progress or progress != self._last_progress:
            self._last_progress = progress
            self._last_progress_at = time.monotonic()
        stalled_seconds = time.monotonic() - self._last_progress_at
        self._is_stalled = stalled_seconds > _STALL_WARNING_FRACTION * timeout_seconds
        if stalled_seconds > timeout_seconds:
            cause = f"The worker hung for {timeout_seconds:g} seconds."
            recover_jobs(self._database, cause, worker.worker_id)
            self._last_progress_at = time.monotonic()
            worker.kill()

    def recover_foreign_leases(self) -> None:
        """Recover the expired leases of other nodes that share the database."""
        cause = "The node that ran this job stopped responding."
        recover_jobs(self._database, cause, overdue=_FOREIGN_LEASE_GRACE_PERIOD)

    def iter_problems(self) -> Iterator[Problem]:
        """Yield a problem while the worker is close to its timeout."""
        if self._is_stalled:
            yield Problem(
                Condition.JOBS_STUCK,
                "Jobs are waiting, and the worker makes no progress. It will be replaced after "
                "limits.job_seconds. See the log.",
            )
