"""Atomic file replacement."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` when the block ends.

    The temporary file is `path` with ".part" appended. It is flushed to disk before the rename,
    so a crash leaves either the old or the new content. If the block raises, `path` is unchanged.
    """
    temporary_path = path.with_name(f"{path.name}.part")
    try:
        yield temporary_path
        with temporary_path.open("rb") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
