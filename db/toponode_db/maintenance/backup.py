"""Backups of the whole database. With either backend, a backup is one SQLite file."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from toponode_db.database import Database
from toponode_db.errors import CorruptDatabaseError, StorageError


def write_backup(database: Database, target_path: Path) -> None:
    """Write a consistent snapshot to the new file `target_path`. The node may keep running."""
    if target_path.exists():
        raise StorageError(f"The backup file {target_path} already exists. Choose another name.")
    write_file_atomically(target_path, database.backend.copy_to)


def write_file_atomically(target_path: Path, write_contents: Callable[[Path], None]) -> None:
    """Call `write_contents` with an empty temporary file, then rename that to `target_path`.

    After a failure or a crash, `target_path` is therefore either complete or absent.
    """
    temporary_path = target_path.with_name(f".{target_path.name}.part")
    try:
        target_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch(mode=0o600)
        write_contents(temporary_path)
        _sync_to_disk(temporary_path)
        temporary_path.rename(target_path)
        _sync_to_disk(target_path.parent)
    except (OSError, StorageError) as error:
        with suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, CorruptDatabaseError):
            raise CorruptDatabaseError(f"{target_path} cannot be written. {error}") from error
        raise StorageError(
            f"{target_path} cannot be written. Check that its directory is writable and has "
            f"enough free space. Cause: {error}"
        ) from error


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
