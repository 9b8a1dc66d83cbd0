"""The node's handle on one child process. The module `protocol` defines the messages."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Pipe

from toponode.errors import NodeError
from toponode.system.supervision.protocol import SHUTDOWN_GRACE_SECONDS, StartFailure

_START_TIMEOUT_SECONDS = 300.0  # A GPU compiles its kernels during the start.
_HEARTBEAT_TIMEOUT_SECONDS = 30.0
_POLL_INTERVAL_SECONDS = 0.2
_PIPE_CAPACITY_BYTES = 256 << 10  # Enough for settings with thousands of senders.


class StartError(NodeError):
    """A child process could not start. If `is_transient`, a signal killed it."""

    def __init__(self, reason: str, *, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient


class ChildProcess:
    """A running `python -m toponode.NAME`."""

    def __init__(self, name: str) -> None:
        self._name = name
        child_input, self._to_child = Pipe(duplex=False)
        self._from_child, child_output = Pipe(duplex=False)
        with child_input, child_output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"toponode.{name}"],
                stdin=child_input.fileno(),
                stdout=child_output.fileno(),
                env={"OPENBLAS_NUM_THREADS": "1"} | dict(os.environ),  # NumPy imports faster.
                start_new_session=True,
            )
        fcntl.fcntl(self._to_child.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_CAPACITY_BYTES)
        os.set_blocking(self._to_child.fileno(), False)
        self._last_request_at = self._last_heartbeat_at = time.monotonic()

    def send(self, message: object) -> None:
        """Send `message` without blocking. A child that has stopped reading is killed."""
        self._last_request_at = self._last_heartbeat_at = time.monotonic()
        try:
            self._to_child.send(message)
        except BlockingIOError:
            self.kill()
        except BrokenPipeError:  # The child has exited. `await_response` reports the reason.
            pass

    def await_response(self, stop_event: threading.Event) -> None:
        """Wait for the child to confirm the last request. Raise StartError if it does not."""
        while not self._from_child.poll(_POLL_INTERVAL_SECONDS):
            if stop_event.is_set() or self._has_timed_out():
                raise StartError(
                    f"The {self._name} hung for {_START_TIMEOUT_SECONDS:g} seconds during its "
                    "start. Check the disk that holds its files, and the GPU if there is one."
                )
        try:
            response = self._from_child.recv()
        except EOFError:
            exit_description = self.stop().rstrip(".")
            raise StartError(
                f"{exit_description} during its start.", is_transient=self._process.returncode < 0
            ) from None
        if isinstance(response, StartFailure):
            raise StartError(response.reason)

    def has_responded_or_timed_out(self) -> bool:
        """Return True if `await_response` would not block."""
        return self._from_child.poll() or self._has_timed_out()

    def receive_heartbeats(self) -> None:
        """Read the heartbeats that have arrived."""
        with contextlib.suppress(EOFError):
            while self._from_child.poll():
                self._from_child.recv()
                self._last_heartbeat_at = time.monotonic()

    def is_frozen(self) -> bool:
        """Return True if `receive_heartbeats` has seen no heartbeat for 30 seconds."""
        return time.monotonic() - self._last_heartbeat_at > _HEARTBEAT_TIMEOUT_SECONDS

    def has_exited(self) -> bool:
        """Return True if the process is no longer running."""
        return self._process.poll() is not None

    def kill(self) -> None:
        """Send SIGKILL to the process."""
        self._process.kill()

    def stop(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> str:
        """Ask the child to exit, kill it after `grace_seconds`, and describe how it ended."""
        self._to_child.close()
        # The second wait has a timeout too: a process that is blocked in disk I/O survives SIGKILL.
        for timeout_seconds in (grace_seconds, SHUTDOWN_GRACE_SECONDS):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_seconds)
            self.kill()
        self._from_child.close()
        return_code = self._process.returncode
        if return_code is None:
            return_code = -signal.SIGKILL
        if return_code < 0:
            return f"The {self._name} was ended by {signal.Signals(-return_code).name}."
        return f"The {self._name} exited with status {return_code}."

    def _has_timed_out(self) -> bool:
        return time.monotonic() - self._last_request_at > _START_TIMEOUT_SECONDS
