"""Configures logging: one line for each event, on standard error, with no patient names."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Mapping

import structlog

from toponode.system.redaction import describe_error, silence_libraries


def _write_to_stderr(text: str) -> None:
    """Write `text`, ignoring errors: a full disk must not stop the work that is being logged."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


class _LineLogger:
    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write

    def msg(self, line: str) -> None:
        self._write(f"{line}\n")

    info = warning = error = msg


def start_logging(
    level: int = logging.INFO, write: Callable[[str], object] = _write_to_stderr
) -> None:
    """Pass each structlog event at `level` or above to `write`, and silence the DICOM libraries."""
    silence_libraries()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # repr() escapes a peer's line breaks and control codes, which could forge a line.
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), repr_native_str=True, sort_keys=False
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _LineLogger(write),
    )


def call_and_log_errors(
    task: Callable[[], object], failure_event: str = "housekeeping failed"
) -> None:
    """Run `task`, and log any exception as `failure_event` instead of raising it."""
    try:
        task()
    except Exception as error:
        structlog.get_logger().error(failure_event, reason=describe_error(error))


def log_disputes(reasons_by_job_id: Mapping[int, str]) -> None:
    """Log a warning for each job that has become disputed."""
    for job_id, reason in reasons_by_job_id.items():
        structlog.get_logger().warning("job disputed", job=job_id, reason=reason)
