"""A whole node inside the test's process, on real sockets and a real database.

It starts faster than `toponode serve`. Its worker and console are threads, and cannot be killed.
"""

import logging
import sys
import threading
import uuid
from contextlib import ExitStack
from unittest.mock import patch

from tests.support.node import Node
from toponode.console.server import ConsoleServer
from toponode.service.serve import run_node
from toponode.settings.enums import Role
from toponode.settings.loader import load_settings
from toponode.system.logging_setup import start_logging
from toponode.worker.loop import WorkerLoop

# All nodes in the process share one logger, which writes to the file of the newest running node.
_open_log_files = []


def _write_to_newest_log(text):
    log_file = _open_log_files[-1] if _open_log_files else sys.stderr
    log_file.write(text)


class _ThreadSupervisor:
    """A test double for `Supervisor` that runs its service in a thread."""

    def __init__(self, service_class, settings):
        self._service_class = service_class
        self.settings = settings
        self.worker_id = uuid.uuid4().hex
        self.is_ready = False
        self.problem = None
        self.model_reload_error = None
        self.start_attempted = threading.Event()

    def await_start(self):
        self._service = self._service_class(self.settings, lambda: self.worker_id)
        self._thread = threading.Thread(target=self._service.run, daemon=True)
        self._thread.start()
        self.is_ready = True

    def supervise(self, on_exit=None):
        if not self.is_ready:
            self.await_start()

    def is_alive(self):
        return True

    def apply(self, settings):
        self.settings = settings
        self._service.apply(settings)
        if self._service_class is WorkerLoop:  # Only a new worker loads the model again.
            self.close()
            self.await_start()

    def close(self):
        if self.is_ready:
            self.is_ready = False
            self._service.stop()
            self._thread.join()


class _ThreadSupervisorFactory:
    def create_worker(self, settings, log_level):
        return _ThreadSupervisor(WorkerLoop, settings)

    def create_console(self, settings, log_level):
        return _ThreadSupervisor(ConsoleServer, settings)


class InProcessNode(Node):
    """A `Node` that runs in this process."""

    _exit_stack = None

    def start(self, wait_until_ready=True):
        self._exit_stack = ExitStack()
        self._log_start_offset = len(self.log)
        self._capture_logs(self._exit_stack)
        with patch("gc.freeze"):  # Frozen objects would never be freed in the test process.
            self._node = self._exit_stack.enter_context(
                run_node(
                    load_settings(self.config),
                    roles=self.roles or list(Role),
                    config_path=self.config,
                    supervisor_factory=_ThreadSupervisorFactory(),
                )
            )
        return self

    def _capture_logs(self, exit_stack):
        """Write the node's events to its log file, with anything that a library would print."""
        log_file = exit_stack.enter_context((self.directory / "log").open("a", buffering=1))
        _open_log_files.append(log_file)
        exit_stack.callback(_open_log_files.remove, log_file)
        start_logging(write=_write_to_newest_log)
        handler = logging.StreamHandler(log_file)
        logging.root.addHandler(handler)
        exit_stack.callback(logging.root.removeHandler, handler)
        exit_stack.enter_context(
            patch("warnings.showwarning", lambda message, *_: print(message, file=log_file))
        )

    def reload(self):
        self._node.reload()

    def stop(self, signal_number=None):
        exit_stack, self._exit_stack = self._exit_stack, None
        if exit_stack:
            exit_stack.close()

    def __exit__(self, *exception_info):
        self.stop()
        super().__exit__(*exception_info)
