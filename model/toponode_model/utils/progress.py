"""The callback through which a long-running operation reports its progress."""

from typing import Protocol


class Progress(Protocol):
    """A callback that receives progress updates."""

    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        """Report that `done` of the `total` steps of `task` are complete. `note` adds detail."""


def ignore_progress(task: str, done: int, total: int, note: str = "") -> None:
    """Discard a progress update."""


def add_progress_prefix(progress: Progress, prefix: str) -> Progress:
    """Return a callback that adds `prefix` to each task name, to distinguish repeated runs."""

    def report_progress(task: str, done: int, total: int, note: str = "") -> None:
        progress(f"{prefix}: {task}", done, total, note)

    return report_progress
