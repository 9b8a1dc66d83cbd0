"""Keeps a child process running. A runtime or a GPU driver can abort the worker at any time."""

import threading
import uuid
from collections.abc import Callable
from typing import NamedTuple, override

import structlog

from toponode.settings.schema import Settings
from toponode.system.backoff import compute_backoff_delay
from toponode.system.redaction import describe_error
from toponode.system.supervision.child_process import ChildProcess, StartError
from toponode.system.supervision.protocol import SHUTDOWN_GRACE_SECONDS, RunRequest, StartRequest

log = structlog.get_logger()

_MAX_INITIAL_ATTEMPTS = 3
_MAX_RESTART_DELAY_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1


class Supervisor:
    """Starts `python -m toponode.NAME`, and restarts it when it exits or freezes.

    The constructor spawns the child, which then loads in the background. `process`, if given, is
    a child that the caller has already spawned and to which no message has been sent.
    """

    def __init__(
        self, name: str, settings: Settings, log_level: int, process: ChildProcess | None = None
    ) -> None:
        self._name = name
        self._log_level = log_level
        self.worker_id = uuid.uuid4().hex  # Identifies the child on its leases.
        self.settings = settings  # The settings that the child runs with.
        self.problem: str | None = f"The {name} is starting."
        # Until this event is set, `problem` means that the child is starting, not that it failed.
        self.start_attempted = threading.Event()
        self._pending_settings: list[Settings] = []
        self._stop_event = threading.Event()
        self._on_exit: Callable[[str], None] | None = None
        self._process: ChildProcess | None = self._spawn_child(settings, process)
        self._thread: threading.Thread | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the child is running."""
        return not self.problem

    def is_alive(self) -> bool:
        """Return False if the supervising thread has died."""
        return not self._thread or self._thread.is_alive()

    def await_start(self) -> None:
        """Block until the child runs. Raise StartError if it cannot start."""
        for _ in range(_MAX_INITIAL_ATTEMPTS - 1):
            try:
                self._start_child()
            except StartError as error:
                if not error.is_transient:
                    raise
            else:
                return
        self._start_child()

    def supervise(self, on_exit: Callable[[str], None] | None = None) -> None:
        """Start the thread that restarts the child. `on_exit` gets a description of each exit."""
        self._on_exit = on_exit
        self._thread = threading.Thread(target=self._run_supervision_loop, daemon=True)
        self._thread.start()

    def apply(self, settings: Settings) -> None:
        """Queue reloaded `settings`, which the supervising thread sends to the child."""
        self._pending_settings.append(settings)

    def kill(self) -> None:
        """Kill the child. It is then restarted."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Stop supervising, and stop the child once it has finished its current work."""
        self._stop_event.set()
        if self._thread:
            self._thread.join(2 * SHUTDOWN_GRACE_SECONDS)
        self._stop_child_gracefully()

    def _run_supervision_loop(self) -> None:
        failure_count = 0
        delay_seconds = 0.0
        while not self._stop_event.wait(delay_seconds):
            try:
                self._run_supervision_step()
                failure_count = 0
                delay_seconds = _POLL_INTERVAL_SECONDS if self.is_ready else 0
            except Exception as error:  # For example, no memory or file descriptor is left.
                problem = f"The {self._name} cannot start. {describe_error(error)}"
                if problem != self.problem and not self._stop_event.is_set():
                    log.error(f"{self._name} cannot start", reason=describe_error(error))
                self.problem = problem
                self._stop_child(grace_seconds=0)
                failure_count += 1
                delay_seconds = compute_backoff_delay(
                    failure_count, _MAX_RESTART_DELAY_SECONDS
                ).total_seconds()
            self.start_attempted.set()

    def _run_supervision_step(self) -> None:
        if self._pending_settings:
            self._change_settings(self._pending_settings.pop(0))
        elif not (self._process and self.is_ready):
            self._start_child()
        elif self._process.has_exited():
            exit_description = self._stop_child(grace_seconds=0)
            self.problem = f"{exit_description} A new one is starting."
            log.error(f"{self._name} died", reason=self.problem)
            self._report_exit(exit_description)
        else:
            self._process.receive_heartbeats()
            self._kill_if_frozen(self._process)

    def _kill_if_frozen(self, process: ChildProcess) -> None:
        if process.is_frozen():
            process.kill()

    def _change_settings(self, settings: Settings) -> None:
        """Send the running child everything in `settings` except the model."""
        self.settings = settings.model_copy(update={"model": self.settings.model})
        if self._process and self.is_ready:
            self._process.send(self.settings)

    def _spawn_child(self, settings: Settings, process: ChildProcess | None = None) -> ChildProcess:
        process = process or ChildProcess(self._name)
        process.send(StartRequest(settings, self._log_level))
        return process

    def _start_child(self) -> None:
        process = self._process = self._process or self._spawn_child(self.settings)
        try:
            process.await_response(self._stop_event)
            self._activate_child(process)
        except StartError:
            self._stop_child(grace_seconds=0)
            raise

    def _activate_child(self, loaded_process: ChildProcess) -> None:
        loaded_process.send(RunRequest(self.worker_id))
        loaded_process.await_response(self._stop_event)
        # The settings may have changed while the child was loading.
        loaded_process.send(self.settings)
        self.problem = None

    def _report_exit(self, exit_description: str) -> None:
        if self._on_exit:
            self._on_exit(exit_description)

    def _stop_child_gracefully(self) -> str:
        return self._stop_child(SHUTDOWN_GRACE_SECONDS if self.is_ready else 0)

    def _stop_child(self, grace_seconds: float) -> str:
        process, self._process = self._process, None
        return process.stop(grace_seconds) if process else f"The {self._name} has exited."


class _Replacement(NamedTuple):
    process: ChildProcess
    settings: Settings


class WorkerSupervisor(Supervisor):
    """Supervises the worker, and replaces it without downtime when the settings are reloaded.

    The replacement process loads the model while the current worker keeps running. If loading
    fails, the current worker stays in use.
    """

    def __init__(
        self, settings: Settings, log_level: int, process: ChildProcess | None = None
    ) -> None:
        super().__init__("worker", settings, log_level, process)
        self.model_reload_error: str | None = None
        self._replacement: _Replacement | None = None

    @override
    def close(self) -> None:
        super().close()
        self._discard_replacement()

    @override
    def _run_supervision_step(self) -> None:
        replacement = None if self._pending_settings else self._replacement
        if replacement and replacement.process.has_responded_or_timed_out():
            self._switch_to_replacement(replacement)
        else:
            super()._run_supervision_step()

    @override
    def _kill_if_frozen(self, process: ChildProcess) -> None:
        """Do nothing: the watchdog detects a hung worker by its progress, and recovers its jobs."""

    @override
    def _change_settings(self, settings: Settings) -> None:
        super()._change_settings(settings)
        self._discard_replacement()
        try:
            self._replacement = _Replacement(self._spawn_child(settings), settings)
        except OSError as error:
            self._keep_current_model(error)

    def _switch_to_replacement(self, replacement: _Replacement) -> None:
        try:
            replacement.process.await_response(self._stop_event)
        except StartError as error:
            self._keep_current_model(error)
            return
        self._replacement = None
        self.model_reload_error = None
        exit_description = self._stop_child_gracefully()
        self._process = replacement.process
        self.settings = replacement.settings
        self._report_exit(exit_description)
        self._activate_child(replacement.process)

    def _keep_current_model(self, error: Exception) -> None:
        self.model_reload_error = f"{describe_error(error)} The earlier model stays in use."
        log.error("model not changed", reason=self.model_reload_error)
        self._discard_replacement()

    def _discard_replacement(self) -> None:
        if self._replacement:
            self._replacement.process.stop(grace_seconds=0)
        self._replacement = None


class SupervisorFactory:
    """Creates a node's supervisors. A test substitutes one that runs the children as threads."""

    def create_worker(self, settings: Settings, log_level: int) -> WorkerSupervisor:
        """Start the worker process, and return its supervisor."""
        return WorkerSupervisor(settings, log_level)

    def create_console(self, settings: Settings, log_level: int) -> Supervisor:
        """Start the console process, and return its supervisor."""
        return Supervisor("console", settings, log_level)
