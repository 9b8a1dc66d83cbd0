"""Runs the node's periodic tasks with APScheduler, and reports those that fail or hang.

APScheduler decides when each job is due. It then only wakes the job's own daemon thread, which runs
the task. APScheduler's thread pool is not used, because Python joins a pool's threads at exit, so a
blocked task would keep the process alive.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import structlog
from apscheduler.events import EVENT_SCHEDULER_STARTED
from apscheduler.executors.debug import DebugExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.blocking import BlockingScheduler
from apscheduler.triggers.base import BaseTrigger

from toponode.system.clock_monitor import ClockMonitor
from toponode.system.health_conditions import Condition, Problem
from toponode.system.redaction import describe_error

log = structlog.get_logger()

DEFAULT_TASK_TIMEOUT_SECONDS = 50.0
LONG_TASK_TIMEOUT_SECONDS = 4 * 3600.0
_MIN_RETRY_DELAY_SECONDS = 3.0
_RETRY_DELAY_FACTOR = 10  # Multiplies the failed run's duration, to limit the cost of retries.
_STOP_TIMEOUT_SECONDS = 10.0


class _FixedDelayTrigger(BaseTrigger):
    """Fires one interval after the current time.

    APScheduler's `IntervalTrigger` counts from the previous fire time, so after a forward clock
    step it builds a list of every missed run, with the job store locked.
    """

    def __init__(self, interval_seconds: float, clock_monitor: ClockMonitor) -> None:
        self._interval = timedelta(seconds=interval_seconds)
        self._clock_monitor = clock_monitor

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """Return `now` plus the interval."""
        self._clock_monitor.record_reading(now)
        return now + self._interval


@dataclass(frozen=True, kw_only=True)
class _JobDefinition:
    """The arguments of `Scheduler.add_interval_job` that apply to each run."""

    task: Callable[[], object]
    interval_seconds: float
    condition: Condition
    timeout_seconds: float


class _JobRunner:
    """Runs the task of one job ID in a daemon thread, one run at a time.

    A runner outlives its job until the current run ends. If the job ID is added again meanwhile,
    the same runner takes the new definition, so the old and the new task never overlap.
    """

    def __init__(
        self, job_id: str, definition: _JobDefinition, reschedule: Callable[[str, float], None]
    ) -> None:
        """Start the thread. `reschedule` takes the job ID and the seconds until its next run."""
        self._job_id = job_id
        self._reschedule = reschedule
        self._state_changed = threading.Condition()  # Guards the attributes below.
        self._definition = definition
        self._is_due = False
        self._is_stop_requested = False
        self._has_stopped = False
        self._started_at_monotonic: float | None = None
        self._failure_reason: str | None = None
        self._thread = threading.Thread(target=self._run_loop, name=f"job {job_id}", daemon=True)
        self._thread.start()

    def request_run(self) -> None:
        """Wake the thread to run the task. APScheduler calls this method, which does not block."""
        with self._state_changed:
            self._is_due = True
            self._state_changed.notify()

    def request_stop(self) -> None:
        """Make the thread exit when its current run, if any, has ended."""
        with self._state_changed:
            self._is_stop_requested = True
            self._state_changed.notify()

    def wait_until_stopped(self, deadline_monotonic: float) -> None:
        """Wait for the thread to exit, but not beyond `deadline_monotonic`."""
        self._thread.join(max(0, deadline_monotonic - time.monotonic()))

    def try_resume(self, definition: _JobDefinition) -> bool:
        """Cancel a requested stop and use `definition`, or return False if the thread has ended."""
        with self._state_changed:
            if self._has_stopped:
                return False
            self._definition = definition
            self._is_due = False
            self._is_stop_requested = False
            self._failure_reason = None
            return True

    def get_problem(self) -> Problem | None:
        """Return a problem if the current run has exceeded its timeout or the last run failed."""
        with self._state_changed:
            definition = self._definition
            started_at = self._started_at_monotonic
            failure_reason = None if self._is_stop_requested else self._failure_reason
        if started_at is not None and time.monotonic() - started_at > definition.timeout_seconds:
            return Problem(
                definition.condition,
                f'Task "{self._job_id}" has been running for more than '
                f"{definition.timeout_seconds:g} s. Restart the node.",
            )
        if failure_reason is not None:
            return Problem(definition.condition, f'Task "{self._job_id}" failed. {failure_reason}')
        return None

    def _run_loop(self) -> None:
        """Run the task each time that it is due, until a stop is requested."""
        while definition := self._wait_until_due():
            started_at = time.monotonic()
            failure_reason = None
            try:
                definition.task()
            except BaseException as error:  # Even SystemExit must not end the thread.
                failure_reason = describe_error(error)
            self._finish_run(definition, failure_reason, time.monotonic() - started_at)

    def _wait_until_due(self) -> _JobDefinition | None:
        """Mark a run as started and return its definition, or return None to end the thread."""
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._is_due or self._is_stop_requested)
            if self._is_stop_requested:
                self._has_stopped = True
                return None
            self._is_due = False
            self._started_at_monotonic = time.monotonic()
            return self._definition

    def _finish_run(
        self, definition: _JobDefinition, failure_reason: str | None, duration_seconds: float
    ) -> None:
        """Record the outcome of a run, and reschedule the job after a failure or an overrun."""
        with self._state_changed:
            self._started_at_monotonic = None
            if definition is not self._definition:  # The replacement keeps its own schedule.
                return
            has_overrun = self._is_due
            self._is_due = False
            previous_failure_reason = self._failure_reason
            self._failure_reason = failure_reason
        if failure_reason is not None:
            if failure_reason != previous_failure_reason:
                log.error(f"{self._job_id} failed", reason=failure_reason)
            retry_seconds = max(_MIN_RETRY_DELAY_SECONDS, _RETRY_DELAY_FACTOR * duration_seconds)
            self._reschedule(self._job_id, min(retry_seconds, definition.interval_seconds))
        elif has_overrun:
            self._reschedule(self._job_id, definition.interval_seconds)


class Scheduler:
    """Schedules all periodic tasks of a node. Add and remove jobs from one thread only."""

    def __init__(self, clock_monitor: ClockMonitor) -> None:
        # APScheduler logs each run, and the message of any exception, which can quote patient data.
        logging.getLogger("apscheduler").setLevel(logging.CRITICAL + 1)
        self._clock_monitor = clock_monitor
        self._runners: dict[str, _JobRunner] = {}
        self._is_closed = False
        self._apscheduler = BlockingScheduler(
            timezone=UTC,  # The default, the local zone, fails for TZ values that name no zone.
            executors={"default": DebugExecutor()},  # Calls `request_run` in the scheduler thread.
            job_defaults={"coalesce": True, "misfire_grace_time": None, "max_instances": 1},
        )
        self._startup_finished = threading.Event()
        self._apscheduler.add_listener(
            lambda event: self._startup_finished.set(), EVENT_SCHEDULER_STARTED
        )
        # BackgroundScheduler would start this thread itself, but does not expose it to `is_alive`.
        self._thread = threading.Thread(target=self._run_apscheduler, name="scheduler", daemon=True)

    def start(self) -> None:
        """Start the scheduler thread. Jobs can be added before or after this call."""
        self._thread.start()
        self._startup_finished.wait()
        self._clock_monitor.add_backward_step_callback(self._make_all_jobs_due)

    def add_interval_job(
        self,
        job_id: str,
        task: Callable[[], object],
        interval_seconds: float,
        *,
        condition: Condition = Condition.HOUSEKEEPING,
        initial_delay_seconds: float | None = None,
        timeout_seconds: float = DEFAULT_TASK_TIMEOUT_SECONDS,
    ) -> None:
        """Run `task` every `interval_seconds`, first after `initial_delay_seconds` or one interval.

        Runs that become due while `task` is running are skipped, and a run that raises is retried
        early. A health problem with `condition` is reported after a run has raised, and while a
        run exceeds `timeout_seconds`; the run is not cancelled. `job_id` appears in logs and health
        messages.

        Raise ValueError if a job with this `job_id` exists.
        """
        if self._apscheduler.get_job(job_id):
            raise ValueError(f"A job with job_id {job_id!r} exists. Remove that job first.")
        definition = _JobDefinition(
            task=task,
            interval_seconds=interval_seconds,
            condition=condition,
            timeout_seconds=timeout_seconds,
        )
        runner = self._runners.get(job_id)
        if runner is None or not runner.try_resume(definition):
            runner = self._runners[job_id] = _JobRunner(job_id, definition, self._reschedule_job)
        if initial_delay_seconds is None:
            initial_delay_seconds = interval_seconds
        now = datetime.now(UTC)
        self._apscheduler.add_job(
            runner.request_run,
            _FixedDelayTrigger(interval_seconds, self._clock_monitor),
            id=job_id,
            next_run_time=now + timedelta(seconds=initial_delay_seconds),
        )
        self._clock_monitor.record_reading(now)

    def remove_jobs(self, job_ids: Collection[str]) -> None:
        """Remove the jobs `job_ids`, and wait a bounded time for their current runs to end.

        A run that has not ended by then can still be reported as hung, and delays the first run of
        a new job with the same ID. After `close`, this method has no effect.
        """
        if self._is_closed:
            return
        for job_id in job_ids:
            self._apscheduler.remove_job(job_id)
        self._stop_runners(job_ids)

    def is_alive(self) -> bool:
        """Return True if the scheduler thread is running."""
        return self._thread.is_alive()

    def iter_problems(self) -> Iterator[Problem]:
        """Yield a problem for each task that has failed or exceeded its timeout."""
        for runner in list(self._runners.values()):  # A reload can add runners meanwhile.
            if problem := runner.get_problem():
                yield problem

    def close(self) -> None:
        """Stop scheduling, and wait a bounded time for the current runs. Later calls do nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._apscheduler.running:
            self._apscheduler.shutdown(wait=False)
            self._thread.join(_STOP_TIMEOUT_SECONDS)
        self._stop_runners(self._runners.keys())

    def _run_apscheduler(self) -> None:
        """Run APScheduler's main loop, and log an error from it without the error's message."""
        try:
            self._apscheduler.start()
        except Exception as error:
            reason = f"{describe_error(error)}. No periodic task runs. Restart the node."
            log.error("scheduler stopped", reason=reason)
        finally:
            self._startup_finished.set()

    def _stop_runners(self, job_ids: Collection[str]) -> None:
        """Stop the runners of `job_ids`, and wait for all of them within one shared timeout."""
        for job_id in job_ids:
            self._runners[job_id].request_stop()
        deadline_monotonic = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for job_id in job_ids:
            self._runners[job_id].wait_until_stopped(deadline_monotonic)

    def _reschedule_job(self, job_id: str, delay_seconds: float) -> None:
        """Set the next run of `job_id` to `delay_seconds` from now, unless the job was removed."""
        now = datetime.now(UTC)
        next_run_time = now + timedelta(seconds=delay_seconds)
        with suppress(JobLookupError):
            self._apscheduler.modify_job(job_id, next_run_time=next_run_time)
        self._clock_monitor.record_reading(now)

    def _make_all_jobs_due(self) -> None:
        """Run every job now. After a backward clock step, the stored run times are too late."""
        for job in self._apscheduler.get_jobs():
            self._reschedule_job(job.id, 0)
