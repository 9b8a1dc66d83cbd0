"""The main function of a supervised child process. The module `protocol` defines its messages."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Protocol

import structlog

from toponode.errors import USER_FACING_ERRORS
from toponode.settings.schema import Settings
from toponode.system.clock_monitor import ClockMonitor
from toponode.system.logging_setup import call_and_log_errors, start_logging
from toponode.system.redaction import describe_error
from toponode.system.supervision.protocol import (
    HEARTBEAT_INTERVAL_SECONDS,
    SHUTDOWN_GRACE_SECONDS,
    RunRequest,
    StartFailure,
    StartRequest,
    Status,
)

# Blocks until the child may use the database, and returns the child's worker ID.
type AwaitNode = Callable[[], str]

_STDIN, _STDOUT, _STDERR = 0, 1, 2


class ChildService(Protocol):
    """The worker loop or the console server."""

    def run(self) -> None:
        """Serve until `stop` is called."""

    def apply(self, settings: Settings) -> None:
        """Switch to reloaded settings."""

    def stop(self) -> None:
        """Make `run` return once its current work is finished."""


def run_child(name: str, create_service: Callable[[Settings, AwaitNode], ChildService]) -> int:
    """Create the service, run it until the node stops it, and return the exit status."""
    # The node stops its children in order, so they ignore signals to the whole process group.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    from_node = Connection(_STDIN, writable=False)
    to_node = Connection(os.dup(_STDOUT), readable=False)
    os.dup2(_STDERR, _STDOUT)  # Anything that a library prints goes to the log.

    def await_node() -> str:
        to_node.send(Status.LOADED)
        run_request: RunRequest = from_node.recv()
        return run_request.worker_id

    try:
        start_request: StartRequest = from_node.recv()
        start_logging(start_request.log_level)
        ClockMonitor().start()
        try:
            service = create_service(start_request.settings, await_node)
        except USER_FACING_ERRORS as error:
            to_node.send(StartFailure(" ".join(str(error).split())))
            return 1
        to_node.send(Status.RUNNING)
        threading.Thread(target=_send_heartbeats, args=[to_node], daemon=True).start()
        threading.Thread(target=_receive_settings, args=[from_node, service], daemon=True).start()
        service.run()
    except BrokenPipeError, EOFError:  # The node has already exited.
        return 1
    except Exception as error:
        structlog.get_logger().error(f"{name} crashed", reason=describe_error(error))
        return 1
    return 0


def _send_heartbeats(to_node: Connection) -> None:
    with contextlib.suppress(OSError):
        while True:
            to_node.send(Status.ALIVE)
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def _receive_settings(from_node: Connection, service: ChildService) -> None:
    """Apply reloaded settings until the node closes the pipe, and then stop the process."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            call_and_log_errors(partial(service.apply, from_node.recv()), "settings not applied")
    service.stop()
    time.sleep(SHUTDOWN_GRACE_SECONDS)
    os._exit(1)  # The service is hung, and there may be no node left to kill it.
