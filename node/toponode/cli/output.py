"""The output of commands: text, JSON, files, progress bars and confirmation prompts."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import typer

from toponode.errors import NodeError
from toponode_model.utils.progress import Progress

if TYPE_CHECKING:
    from rich.progress import Task, TaskID

_PROGRESS_LINE_INTERVAL_SECONDS = 15.0  # Applies if standard error is not a terminal.


def escape_control_characters(value: object) -> str:
    """Return `value` as text, with line breaks and terminal control codes escaped.

    Text from a DICOM peer could otherwise control the operator's terminal. None becomes "".
    """
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def format_local_time(timestamp: datetime) -> str:
    """Return `timestamp` in the local time zone, to the second."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


def create_private_file(path: Path) -> BinaryIO:
    """Open a new file that only its owner can read. Raise `FileExistsError` if `path` exists."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def write_chunks(chunks: Iterable[str], output_path: Path | None) -> None:
    """Write `chunks` as UTF-8 to a new private file, or to standard output if there is no path."""
    with (
        create_private_file(output_path) if output_path else nullcontext(sys.stdout.buffer)
    ) as stream:
        stream.writelines(chunk.encode(errors="backslashreplace") for chunk in chunks)


def print_json(value: object) -> None:
    """Print `value` as indented JSON. It may also contain dates, paths and pydantic models."""
    print(json.dumps(value, indent=2, default=_encode_json_value))


def print_json_array(values: Iterable[object]) -> None:
    """Print a JSON array with one element on each line, without holding `values` in memory."""
    is_empty = True
    for value in values:
        separator = "[" if is_empty else ","
        sys.stdout.write(f"{separator}\n{json.dumps(value, default=_encode_json_value)}")
        is_empty = False
    print("[]" if is_empty else "\n]")


def _encode_json_value(value: object) -> object:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Path):
        return str(value)
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise TypeError(f"{type(value).__name__} has no JSON form. Pass it through a serializer.")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns. No cell is truncated or wrapped, so UIDs can be copied."""
    text_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        padded_cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(padded_cells).rstrip())


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that shows progress on standard error.

    On a terminal, each task has a progress bar. Otherwise, a line is printed at most every 15
    seconds.
    """
    from rich import progress as rich_progress
    from rich.console import Console

    console = Console(stderr=True)
    display = rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeRemainingColumn(),
        rich_progress.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        disable=not console.is_terminal,
    )
    task_ids: dict[str, TaskID] = {}
    last_line_time = time.monotonic()

    def report_progress(task: str, done: int, total: int, note: str = "") -> None:
        nonlocal last_line_time
        if task not in task_ids:
            task_ids[task] = display.add_task(task, total=total, completed=done, status=note)
        display.update(task_ids[task], completed=done, total=total, status=note)
        is_line_due = time.monotonic() - last_line_time > _PROGRESS_LINE_INTERVAL_SECONDS
        if is_line_due and not console.is_terminal:
            last_line_time = time.monotonic()
            display_task = next(item for item in display.tasks if item.id == task_ids[task])
            print(_format_progress_line(display_task), file=sys.stderr)

    with display:
        yield report_progress


def _format_progress_line(task: Task) -> str:
    parts = [f"{task.completed} of {task.total}"]
    if task.fields["status"]:
        parts.append(task.fields["status"])
    if task.time_remaining:
        parts.append(f"{timedelta(seconds=task.time_remaining)} remaining")
    return f"{task.description}: {', '.join(parts)}"


def prompt_for_confirmation(prompt: str, *, assume_yes: bool) -> bool:
    """Return True if the user answers yes to `prompt`. An empty or closed input means no."""
    if assume_yes:
        return True
    try:
        return typer.confirm(prompt, default=False)
    except typer.Abort:
        return False


def require_confirmation(prompt: str, *, assume_yes: bool) -> None:
    """Raise `NodeError` unless the user answers yes to `prompt`."""
    if not prompt_for_confirmation(prompt, assume_yes=assume_yes):
        raise NodeError("Nothing was changed. To proceed, answer y at the prompt, or add --yes.")
