"""The tasks that depend on the settings, and that a reload therefore replaces.

These are delivery, destination probes, source polling, audit forwarding, retention and backups.
In this module, a job is a scheduler job, and not a received topogram.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

from toponode.atna.syslog import forward_audit_events
from toponode.backfill.poller import Poller
from toponode.delivery.delivery_worker import DeliveryWorker
from toponode.service import housekeeping
from toponode.service.scheduler import LONG_TASK_TIMEOUT_SECONDS, Scheduler
from toponode.settings.enums import Role
from toponode.settings.schema import Settings
from toponode.system.clock_monitor import ClockMonitor
from toponode.system.health_conditions import Condition, Problem
from toponode_db.database import Database

_INITIAL_DELAY_SECONDS = 2.0  # Avoids CPU contention with the first jobs after startup.
_ECHO_CHECK_INTERVAL_SECONDS = 1.0
_AUDIT_FORWARDING_INTERVAL_SECONDS = 1.0
_MIN_POLL_INTERVAL_SECONDS = 1.0
_MAX_SOURCE_CHECK_INTERVAL_SECONDS = 15.0
_MAX_BACKUP_CHECK_INTERVAL_SECONDS = 20.0
_MAX_RETENTION_INTERVAL_SECONDS = 3600.0


class BackgroundTasks:
    """Owns the delivery workers, pollers and scheduler jobs for one version of the settings."""

    def __init__(
        self,
        settings: Settings,
        roles: Collection[Role],
        database: Database,
        scheduler: Scheduler,
        clock_monitor: ClockMonitor,
    ) -> None:
        """Create the workers and pollers without starting them, or raise for unusable settings."""
        self._settings = settings
        self._database = database
        self._scheduler = scheduler
        self._clock_monitor = clock_monitor
        self._job_ids: list[str] = []
        sources = settings.sources if Role.RECEIVER in roles else ()
        self._pollers = [
            Poller(source, settings, database) for source in sources if source.every_minutes
        ]
        self._delivery_workers: dict[str, DeliveryWorker] = {}  # By destination name.
        destinations = settings.destinations if Role.COURIER in roles else ()
        with ExitStack() as stack:
            for destination in destinations:
                delivery_worker = DeliveryWorker(
                    destination, settings.listen.ae_title, database, clock_monitor
                )
                stack.callback(delivery_worker.close)
                self._delivery_workers[destination.name] = delivery_worker
            self._worker_cleanup = stack.pop_all()

    def start(self) -> None:
        """Start the delivery workers, and add the jobs to the scheduler."""
        for destination_name, delivery_worker in self._delivery_workers.items():
            delivery_worker.start()
            job_id = f"echo of {destination_name}"
            self._scheduler.add_interval_job(
                job_id,
                delivery_worker.probe_if_due,
                _ECHO_CHECK_INTERVAL_SECONDS,
                initial_delay_seconds=_INITIAL_DELAY_SECONDS,
            )
            self._job_ids.append(job_id)
        for poller in self._pollers:
            self._add_exclusive_job(
                f"poll of {poller.name}",
                poller.poll_if_due,
                _compute_poll_interval(
                    timedelta(seconds=poller.interval_seconds), _MAX_SOURCE_CHECK_INTERVAL_SECONDS
                ),
                Condition.POLLING,
            )
        if syslog_settings := self._settings.audit.syslog:
            self._add_exclusive_job(
                "forwarding of the audit trail",
                partial(
                    forward_audit_events,
                    self._database,
                    syslog_settings,
                    self._settings.listen.ae_title,
                ),
                _AUDIT_FORWARDING_INTERVAL_SECONDS,
                Condition.AUDIT_FORWARDING,
            )
        self._add_housekeeping_jobs()

    def is_alive(self) -> bool:
        """Return False if a delivery worker's thread was started and has exited."""
        return all(
            delivery_worker.is_alive()
            for delivery_worker in self._delivery_workers.values()
            if delivery_worker.ident
        )

    def iter_problems(self) -> Iterator[Problem]:
        """Yield the problems of delivery and polling. `Scheduler` reports failed or hung tasks."""
        for delivery_worker in self._delivery_workers.values():
            yield from delivery_worker.iter_problems()
        for poller in self._pollers:
            yield from poller.iter_problems()

    def stop_polling(self) -> None:
        """Interrupt the running source polls, and prevent new ones."""
        for poller in self._pollers:
            poller.stop()

    def close(self) -> None:
        """Stop the delivery workers and pollers, and remove the jobs from the scheduler."""
        # Signal all delivery workers before waiting for any.
        for delivery_worker in self._delivery_workers.values():
            delivery_worker.stop()
        self.stop_polling()
        self._scheduler.remove_jobs(self._job_ids)
        self._job_ids.clear()
        self._worker_cleanup.close()

    def _add_housekeeping_jobs(self) -> None:
        """Add the retention job, and the backup job if backups are configured."""
        retention_settings = self._settings.retention
        retention_period = timedelta(
            days=min(retention_settings.days, retention_settings.held_days)
        )
        self._add_exclusive_job(
            "retention",
            partial(
                housekeeping.apply_retention,
                self._database,
                retention_settings,
                self._clock_monitor,
            ),
            _compute_poll_interval(retention_period, _MAX_RETENTION_INTERVAL_SECONDS),
            Condition.HOUSEKEEPING,
        )
        if backup_settings := self._settings.backup:
            # A backup is due `every_hours` after the previous one, so delays accumulate. To limit
            # them, check every `every_hours` / 100: `_compute_poll_interval` divides by 10 again.
            check_period = timedelta(hours=backup_settings.every_hours) / 10
            self._add_exclusive_job(
                "backup",
                partial(housekeeping.back_up_if_due, self._database, backup_settings),
                _compute_poll_interval(check_period, _MAX_BACKUP_CHECK_INTERVAL_SECONDS),
                Condition.BACKUP_OVERDUE,
            )

    def _add_exclusive_job(
        self, job_id: str, task: Callable[[], None], interval_seconds: float, condition: Condition
    ) -> None:
        """Add a long-running job that only one node of a cluster runs at a time.

        `job_id` is also the name of the job's advisory lock, so all nodes must use the same ID.
        """
        self._scheduler.add_interval_job(
            job_id,
            partial(housekeeping.run_with_lock, self._database, job_id, task),
            interval_seconds,
            condition=condition,
            initial_delay_seconds=_INITIAL_DELAY_SECONDS,
            timeout_seconds=LONG_TASK_TIMEOUT_SECONDS,
        )
        self._job_ids.append(job_id)


def _compute_poll_interval(period: timedelta, max_interval_seconds: float) -> float:
    """Return a tenth of `period` in seconds, limited to between 1 s and `max_interval_seconds`."""
    return max(_MIN_POLL_INTERVAL_SECONDS, min(max_interval_seconds, period.total_seconds() / 10))
