"""Starts a node's components, applies reloaded settings to them, and stops them in order."""

import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import structlog

from toponode import __version__
from toponode.errors import USER_FACING_ERRORS, NodeError
from toponode.intake import refusals
from toponode.intake.listener import Listener
from toponode.intake.receiver import Receiver
from toponode.service.background_tasks import BackgroundTasks
from toponode.service.heartbeat import HeartbeatWriter
from toponode.service.housekeeping import IncrementalAuditCheck
from toponode.service.scheduler import LONG_TASK_TIMEOUT_SECONDS, Scheduler
from toponode.service.settings_monitor import SettingsMonitor
from toponode.service.watchdog import Watchdog, recover_jobs
from toponode.settings.certificates import reload_tls_files
from toponode.settings.diff import (
    RESTART_REQUIRED_KEYS,
    iter_changed_keys,
    merge_reloadable_settings,
)
from toponode.settings.enums import Role
from toponode.settings.loader import load_settings
from toponode.settings.schema import Settings
from toponode.settings.validation_warnings import iter_settings_warnings
from toponode.system import systemd
from toponode.system.clock_monitor import ClockMonitor
from toponode.system.database import open_database
from toponode.system.health_conditions import Condition, Problem
from toponode.system.logging_setup import call_and_log_errors
from toponode.system.memory_tuning import trim_heap
from toponode.system.supervision.supervisor import Supervisor, WorkerSupervisor
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.queue import rescheduling
from toponode_db.site_key import get_or_create_site_key
from toponode_db.stats import backlog, heartbeats
from toponode_model.bundle import open_bundle

log = structlog.get_logger()

_HEARTBEAT_INTERVAL_SECONDS = 0.5
_INTAKE_CHECK_INTERVAL_SECONDS = 1.0
_CHECKPOINT_INTERVAL_SECONDS = 1.0
_WATCHDOG_INTERVAL_SECONDS = 1.0
_REGISTRATION_INTERVAL_SECONDS = 2.0
_SETTINGS_CHECK_INTERVAL_SECONDS = 3.0
_LEASE_RECOVERY_INTERVAL_SECONDS = 5.0
_AUDIT_CHECK_INTERVAL_SECONDS = 10.0


@contextmanager
def run_components(
    settings: Settings,
    roles: Collection[Role],
    worker: WorkerSupervisor | None,
    create_console: Callable[[Settings], Supervisor],
    config_path: Path | None,
) -> Iterator[Node]:
    """Open the database, start the components for `roles`, and yield the ready node."""
    with ExitStack() as stack:
        database = stack.enter_context(open_database(settings))
        node = Node(settings, roles, database, worker, config_path)
        node.start(stack, create_console)
        trim_heap()
        address = settings.listen.model_dump(exclude={"tls"}) if Role.RECEIVER in roles else {}
        log.info("ready", **address, roles=" ".join(roles))
        systemd.notify("READY=1")
        yield node
        systemd.notify("STOPPING=1")
        log.info("stopping")


class Node:
    """The components of one `toponode serve`."""

    def __init__(
        self,
        settings: Settings,
        roles: Collection[Role],
        database: Database,
        worker: WorkerSupervisor | None,
        config_path: Path | None,
    ) -> None:
        self.settings = settings
        self.database = database
        self._roles = roles
        self._worker = worker
        self._config_path = config_path
        self._console: Supervisor | None = None
        self._listener: Listener | None = None
        self._receiver: Receiver | None = None
        self._watchdog: Watchdog | None = None
        self._settings_monitor = SettingsMonitor(settings, config_path, database, worker)
        self._clock_monitor = ClockMonitor()
        self._scheduler = Scheduler(self._clock_monitor)

    def start(self, stack: ExitStack, create_console: Callable[[Settings], Supervisor]) -> None:
        """Start the components, and register their shutdown on `stack`.

        The components stop in reverse order, so that each can still pass its work to the next.
        """
        stack.enter_context(self._clock_monitor)
        self._scheduler.start()
        stack.callback(self._scheduler.close)
        self._register_in_database(stack)
        self._record_settings()
        self._background_tasks = self._create_background_tasks(self.settings)
        # The lambda defers the lookup, because a reload replaces `_background_tasks`.
        stack.callback(lambda: self._background_tasks.close())
        if self._worker:
            stack.callback(self._worker.close)
        if Role.RECEIVER in self._roles:
            self._start_receiver(stack)
        if self._worker:  # Started before the console, to avoid CPU contention between them.
            self._start_worker(self._worker)
        self._background_tasks.start()
        if Role.CONSOLE in self._roles and self.settings.console.enabled:
            self._start_console(stack.enter_context(closing(create_console(self.settings))))
        heartbeat_writer = HeartbeatWriter(self.database, self._roles, self.iter_problems)
        call_and_log_errors(heartbeat_writer.write_if_due)
        self._add_monitoring_jobs(heartbeat_writer)
        stack.callback(call_and_log_errors, heartbeat_writer.delete_heartbeat)
        stack.callback(self._scheduler.close)
        stack.callback(lambda: self._background_tasks.stop_polling())

    def reload(self) -> None:
        """Apply the settings file without losing an association or a job.

        If the file is invalid, log the reason and keep the current settings.
        """
        assert self._config_path
        try:
            file_settings = load_settings(self._config_path)
            settings = merge_reloadable_settings(self.settings, file_settings)
            reload_tls_files(settings)
            background_tasks = self._create_background_tasks(settings)
        except USER_FACING_ERRORS as error:
            self._settings_monitor.reload_error = " ".join(str(error).split())
            reason = f"{error} The previous settings remain in effect."
            log.error("settings not reloaded", reason=reason)
            return
        keys = list(iter_changed_keys(self.settings, file_settings))
        self.settings = settings
        for component in (self._receiver, self._listener, self._worker, self._console):
            if component:
                component.apply(settings)
        previous_tasks = self._background_tasks
        self._background_tasks = background_tasks
        previous_tasks.close()
        background_tasks.start()
        self._settings_monitor = SettingsMonitor(
            settings, self._config_path, self.database, self._worker
        )
        self._record_settings()
        log.info(
            "settings reloaded", changed=[key for key in keys if key not in RESTART_REQUIRED_KEYS]
        )
        if restart_keys := [key for key in keys if key in RESTART_REQUIRED_KEYS]:
            log.warning("restart needed", keys=restart_keys)

    def await_console(self) -> None:
        """Wait for the console, which starts last. Raise NodeError if it cannot start."""
        assert self._console
        self._console.start_attempted.wait()
        if problem := self._console.problem:
            raise NodeError(problem)

    def iter_problems(self) -> Iterator[Problem]:
        """Yield the health problems that only this process can detect."""
        if not self._are_threads_alive():
            yield Problem(Condition.PART_DOWN, "A thread of the node has died. Restart the node.")
        if self._worker and (problem := self._worker.problem):
            yield Problem(Condition.PART_DOWN, problem)
        console = self._console
        if console and console.start_attempted.is_set() and (problem := console.problem):
            yield Problem(Condition.CONSOLE_DOWN, problem)
        if self._receiver:
            yield from self._receiver.iter_problems()
        if self._watchdog:
            yield from self._watchdog.iter_problems()
        yield from self._background_tasks.iter_problems()
        yield from self._scheduler.iter_problems()
        yield from self._settings_monitor.problems

    def _create_background_tasks(self, settings: Settings) -> BackgroundTasks:
        """Create the tasks for `settings` without starting them."""
        return BackgroundTasks(
            settings, self._roles, self.database, self._scheduler, self._clock_monitor
        )

    def _add_monitoring_jobs(self, heartbeat_writer: HeartbeatWriter) -> None:
        """Add the jobs that every node runs, whatever its roles and settings."""
        add_interval_job = self._scheduler.add_interval_job
        add_interval_job(
            "settings check",
            # The lambda defers the lookup, because a reload replaces `_settings_monitor`.
            lambda: self._settings_monitor.detect_changed_files(),
            _SETTINGS_CHECK_INTERVAL_SECONDS,
            initial_delay_seconds=0,
        )
        add_interval_job(
            "audit check",
            IncrementalAuditCheck(self.database).verify_next_pages,
            _AUDIT_CHECK_INTERVAL_SECONDS,
        )
        add_interval_job(
            "checkpoint",
            self.database.backend.checkpoint,
            _CHECKPOINT_INTERVAL_SECONDS,
            timeout_seconds=LONG_TASK_TIMEOUT_SECONDS,
        )
        add_interval_job(
            "heartbeat",
            heartbeat_writer.write_if_due,
            _HEARTBEAT_INTERVAL_SECONDS,
            condition=Condition.DATABASE,
        )
        if ping_interval_seconds := systemd.get_ping_interval_seconds():
            add_interval_job("systemd ping", self._ping_systemd, ping_interval_seconds)

    def _are_threads_alive(self) -> bool:
        components = (
            self._listener,
            self._background_tasks,
            self._worker,
            self._console,
            self._scheduler,
            self._clock_monitor,
        )
        return all(component.is_alive() for component in components if component)

    def _ping_systemd(self) -> None:
        """Ping systemd's watchdog if all threads are alive.

        Database and peer failures are ignored here, because a restart would not repair them.
        """
        if self._are_threads_alive():
            systemd.notify("WATCHDOG=1")

    def _register_in_database(self, stack: ExitStack) -> None:
        """Acquire the lock that marks this node as running, and record its start."""
        database = self.database
        node_lock = stack.enter_context(closing(database.backend.create_node_lock(self._roles)))
        if database.backend.is_shared:
            call_and_log_errors(node_lock.try_acquire)
            # The lock is lost whenever its connection is, so it is acquired again periodically.
            self._scheduler.add_interval_job(
                "registration", node_lock.try_acquire, _REGISTRATION_INTERVAL_SECONDS
            )
        elif node_lock.try_acquire():
            call_and_log_errors(
                partial(recover_jobs, database, "The node stopped while this job ran.")
            )
            call_and_log_errors(partial(heartbeats.delete_heartbeats, database))
        else:
            raise NodeError(
                f"Another `toponode serve` is using data_dir {self.settings.data_dir}. "
                "Stop it, or set another data_dir."
            )
        # The first call sets the reference against which later clock steps are measured.
        self._clock_monitor.get_forward_skew(database.get_current_time())
        # The following writes fail on a full disk. The node must still start, and report the
        # failure as a health problem. The site key is created now, so that every backup has it.
        call_and_log_errors(partial(get_or_create_site_key, database))
        detail = {"version": __version__, "host": socket.gethostname(), "roles": list(self._roles)}
        call_and_log_errors(
            partial(audit.record_standalone_event, database, "node", "node.started", **detail)
        )

    def _record_settings(self) -> None:
        """Audit the current settings, reschedule waiting work, and log any warnings about them."""
        redacted_settings = self.settings.model_dump(mode="json", warnings=False)
        call_and_log_errors(
            partial(
                audit.record_event_if_changed,
                self.database,
                "node",
                "settings",
                **redacted_settings,
            )
        )
        # Stored due times are stale if the clock or `reports.wait_seconds` has changed.
        call_and_log_errors(partial(rescheduling.reschedule_pending_work, self.database))
        with suppress(*USER_FACING_ERRORS):  # The worker reports a bundle that cannot be read.
            manifest = open_bundle(self.settings.model.bundle).manifest if self._worker else None
            for warning in iter_settings_warnings(
                self.settings, manifest, backlog.count_pending_deliveries(self.database)
            ):
                log.warning("check the settings", reason=warning)

    def _start_receiver(self, stack: ExitStack) -> None:
        receiver = self._receiver = Receiver(self.settings, self.database)
        stack.callback(call_and_log_errors, receiver.flush)
        add_interval_job = self._scheduler.add_interval_job
        add_interval_job("counter flush", receiver.flush_counts, _INTAKE_CHECK_INTERVAL_SECONDS)
        add_interval_job("storage probe", receiver.probe_storage, _INTAKE_CHECK_INTERVAL_SECONDS)
        add_interval_job(
            "refusal summary", receiver.refusals.end_window, refusals.RATE_LIMIT_WINDOW_SECONDS
        )
        listener = Listener(self.settings, self.database, receiver)
        self._listener = stack.enter_context(closing(listener))

    def _start_worker(self, worker: WorkerSupervisor) -> None:
        def recover_worker_jobs(exit_description: str) -> None:
            call_and_log_errors(
                partial(recover_jobs, self.database, exit_description, worker.worker_id)
            )

        worker.await_start()
        worker.supervise(recover_worker_jobs)
        watchdog = self._watchdog = Watchdog(self.database, worker)
        self._scheduler.add_interval_job(
            "watchdog", watchdog.check_worker_progress, _WATCHDOG_INTERVAL_SECONDS
        )
        if self.database.backend.is_shared:
            self._scheduler.add_interval_job(
                "lease recovery", watchdog.recover_foreign_leases, _LEASE_RECOVERY_INTERVAL_SECONDS
            )

    def _start_console(self, console: Supervisor) -> None:
        # A node with other roles keeps running without its console.
        if set(self._roles) == {Role.CONSOLE}:
            console.await_start()
        console.supervise()
        self._console = console
