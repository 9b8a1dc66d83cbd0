"""The messages between a supervisor and its child process.

Both directions carry pickled messages, on the child's standard input and standard output:

1. The supervisor sends `StartRequest`. The child loads what it needs, and sends `Status.LOADED`.
2. The supervisor sends `RunRequest`. The child opens the database, and sends `Status.RUNNING`.
3. The supervisor sends `Settings` after each reload. The child sends `Status.ALIVE` every second.

The child sends `StartFailure` instead of a status if it cannot start. It exits when its standard
input closes, so it never outlives the node.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `serve` starts the worker before it imports anything slow.
    from toponode.settings.schema import Settings

HEARTBEAT_INTERVAL_SECONDS = 1.0
SHUTDOWN_GRACE_SECONDS = 30.0  # The time that a child has to finish its running jobs.


@dataclass(frozen=True)
class StartRequest:
    """Tells a child to load its model or application, without using the database yet."""

    settings: Settings
    log_level: int


@dataclass(frozen=True)
class RunRequest:
    """Allows a child to use the database."""

    worker_id: str  # Identifies the child on its leases.


class Status(Enum):
    """A child's progress."""

    LOADED = auto()
    RUNNING = auto()
    ALIVE = auto()


@dataclass(frozen=True)
class StartFailure:
    """The reason why a child cannot start, as one line for the operator."""

    reason: str
