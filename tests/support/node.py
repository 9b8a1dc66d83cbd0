"""Runs `toponode serve` in a subprocess, and gives tests access to its ports, log and database."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

from pynetdicom import build_context
from sqlalchemy import select

from tests.support.polling import wait_until
from tests.support.queue import is_database_idle, open_test_database
from tests.support.subprocesses import (
    TOPONODE_EXECUTABLE,
    invoke_cli,
    invoke_cli_json,
    run_toponode,
)
from toponode.admin.health import get_health
from toponode.dimse.application_entity import ApplicationEntity
from toponode.errors import SettingsError
from toponode.service.demo import LOOPBACK, find_free_port
from toponode.settings.loader import load_settings
from toponode_db.queue import search
from toponode_db.schema import audit_events

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 60
_HEALTH_POLL_INTERVAL_SECONDS = 0.1
_READY_LOG_TEXT = "] ready "
# The states of a job or a delivery in which the node still has work to do for it.
_ACTIVE_STATES = frozenset({"queued", "running", "pending"})


def request_association(port, contexts, calling="STORESCU", called="TOPONODE", **options):
    """Request an association on the loopback `port`, between the AE titles given."""
    return ApplicationEntity(calling).associate(LOOPBACK, port, contexts, called, **options)


class Node:
    """A node in a subprocess, with its own directory, ports, settings file and database.

    `url` selects a PostgreSQL database instead of SQLite. Empty `roles` means every role.
    """

    def __init__(self, directory, data_dir=None, url=None, roles=()):
        directory.mkdir(parents=True)
        self.directory = directory
        self.config = directory / "toponode.toml"
        self.port = find_free_port()
        self.console_port = find_free_port()
        self.database = open_test_database(data_dir or directory / "data", url)
        self.database_url = url
        self.roles = roles
        self.process = None
        self._log_start_offset = 0
        self.configure()

    def configure(self, *destinations, studies="colonography", wait_seconds=0, **settings):
        """Replace the settings file, and return the node. `settings` are top-level TOML keys.

        Most tests send one topogram, so by default no study waits for a second patient position.
        The console is enabled only if `settings` has the key `console`.
        """
        defaults = {
            "senders": [{"ae_title": "STORESCU", "host": LOOPBACK, "studies": studies}],
            "destinations": list(destinations),
            "reports": {"wait_seconds": wait_seconds},
            "data_dir": self.database.data_directory,
        }
        if self.database_url:
            defaults["database_url"] = self.database_url
        console_defaults = {"enabled": "console" in settings, "port": self.console_port}
        settings = defaults | settings
        settings["console"] = console_defaults | settings.get("console", {})
        settings["listen"] = {"port": self.port} | settings.get("listen", {})
        lines = [f"{key} = {_format_toml_value(value)}\n" for key, value in settings.items()]
        self.config.write_text("".join(lines))
        return self

    def start(self, wait_until_ready=True, command_prefix=()):
        """Start the subprocess, and return the node. `command_prefix` is a wrapper like strace."""
        self._log_start_offset = len(self.log)
        command_line = [*command_prefix, TOPONODE_EXECUTABLE, "serve", "--config", self.config]
        command_line += [f"--role={role}" for role in self.roles]
        with (self.directory / "log").open("a") as log_file:
            self.process = subprocess.Popen(command_line, stderr=log_file, stdout=log_file)
        if wait_until_ready:
            wait_until(
                lambda: self._has_logged_ready() or not self._is_running(), _START_TIMEOUT_SECONDS
            )
            assert self._is_running(), self.log
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number` to the main process, and return its exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(_STOP_TIMEOUT_SECONDS)

    def reload(self):
        """Request a reload of the settings file, without waiting for it."""
        self.process.send_signal(signal.SIGHUP)

    def kill_all_processes(self):
        """Kill the child processes and then the main process."""
        for pid in self.child_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.stop(signal.SIGKILL)

    def is_listening(self):
        """Return True if the DICOM port accepts a TCP connection."""
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def is_ready(self):
        """Return True if the node has started and its latest worker has loaded the model."""
        if not self._has_logged_ready():
            return False
        if not self.has_role("worker"):
            return True
        log_text = self.log
        worker_start_offset = max(log_text.rfind("worker died"), self._log_start_offset)
        return log_text.rfind("model loaded") > worker_start_offset

    def has_role(self, role):
        """Return True if the node runs `role`."""
        return role in self.roles or not self.roles

    def get_audit_details(self, action):
        """Return the details of every audit event with `action`, oldest first."""
        query = select(audit_events.c.detail).where(audit_events.c.action == action).order_by("id")
        with self.database.read() as connection:
            return [json.loads(detail) for detail in connection.scalars(query)]

    @property
    def log(self):
        """The text that the node has logged, across all of its restarts."""
        log_path = self.directory / "log"
        return log_path.read_text() if log_path.exists() else ""

    @property
    def child_pids(self):
        """The PIDs of the main process's children."""
        children_files = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for path in children_files for pid in path.read_text().split()]

    def wait_for_child_pid(self, module_name, excluded_pid=None):
        """Wait for a child process that runs `module_name`, and return its PID.

        A child's command line contains `module_name` only after exec, so the returned PID is safe
        for SIGSTOP. Stopping a child earlier would also block its parent, which waits for the exec.
        """

        def find_matching_pids():
            return [
                pid
                for pid in self.child_pids
                if pid != excluded_pid and module_name in Path(f"/proc/{pid}/cmdline").read_text()
            ]

        return wait_until(find_matching_pids)[0]

    def send_worker_signal(self, signal_number):
        """Send `signal_number` to the worker process."""
        os.kill(self.wait_for_child_pid("toponode.worker"), signal_number)

    def associate(self, *arguments, **options):
        """Request an association with the node."""
        return request_association(self.port, *arguments, **options)

    def send(self, *images, **association_options):
        """Send `images` over one association, and return the C-STORE status of each."""
        syntaxes = {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}
        contexts = [build_context(sop_class, syntax) for sop_class, syntax in syntaxes]
        association = self.associate(contexts, **association_options)
        try:
            return [association.send_c_store(image).get("Status") for image in images]
        finally:
            association.release()

    def get_health(self):
        """Return the node's health. An invalid settings file is ignored, as the node ignores it."""
        with contextlib.suppress(SettingsError):
            self._last_valid_settings = load_settings(self.config)
        return get_health(self.database, self._last_valid_settings)

    def wait_for_conditions(self, *conditions, timeout_seconds=30):
        """Wait until the health has exactly `conditions`, and return its problems as one text."""
        latest_health = None

        def has_expected_conditions():
            nonlocal latest_health
            latest_health = self.get_health()
            return set(latest_health.conditions) == set(conditions)

        # After a timeout, the assertion below shows the difference and the problems.
        with contextlib.suppress(AssertionError):
            wait_until(has_expected_conditions, timeout_seconds, _HEALTH_POLL_INTERVAL_SECONDS)
        assert set(latest_health.conditions) == set(conditions), latest_health.problems
        return " ".join(latest_health.problems)

    def list_jobs(self):
        """Return every job in the database."""
        return list(search.find_jobs(self.database))

    def wait_until_idle(self, job_count, timeout_seconds=60):
        """Wait until the node has `job_count` jobs and no work left, and return the jobs."""

        def get_jobs_if_idle():
            if not is_database_idle(self.database):
                return None
            jobs = self.list_jobs()
            if len(jobs) < job_count or any(_is_job_active(job) for job in jobs):
                return None
            return jobs

        jobs = wait_until(get_jobs_if_idle, timeout_seconds)
        assert len(jobs) == job_count
        return jobs

    def run_command(self, *arguments, **options):
        """Run a `toponode` command on this node's settings, in the test's process."""
        return invoke_cli(*arguments, "--config", self.config, **options)

    def run_json_command(self, *arguments, **options):
        """Run a `toponode` command with `--json` in the test's process, and parse its output."""
        return invoke_cli_json(*arguments, "--config", self.config, **options)

    def run_command_in_subprocess(self, *arguments, **options):
        """Run a `toponode` command on this node's settings, in a subprocess."""
        return run_toponode(*arguments, "--config", self.config, **options)

    def _has_logged_ready(self):
        return _READY_LOG_TEXT in self.log[self._log_start_offset :]

    def _is_running(self):
        return self.process is not None and self.process.poll() is None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._is_running():
            self.stop()
        self.database.close()


def _is_job_active(job):
    if job.state in _ACTIVE_STATES:
        return True
    return any(delivery.state in _ACTIVE_STATES for delivery in job.deliveries)


def _format_toml_value(value):
    """Return `value` as inline TOML. A value that JSON cannot encode, like a path, is a string."""
    if isinstance(value, dict):
        entries = [f"{key} = {_format_toml_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_format_toml_value(item) for item in value) + "]"
    return json.dumps(value, default=str)
