"""Checks the disk space that is reserved for finishing accepted jobs."""

import shutil

from toponode_db.database import Database

_RESERVE_BYTES = 200 << 20
_RESERVE_FRACTION = 0.05  # Of the file system's size. The smaller of the two reserves applies.


def get_free_disk_bytes(database: Database) -> int | None:
    """Return the free space on the data directory's file system, or None for PostgreSQL."""
    if database.backend.is_shared:
        return None
    return shutil.disk_usage(database.data_directory).free


def is_disk_low(database: Database) -> bool:
    """Return True if the free space is below both 200 MiB and 5% of the file system."""
    free_byte_count = get_free_disk_bytes(database)
    if free_byte_count is None or free_byte_count >= _RESERVE_BYTES:
        return False
    return free_byte_count < _RESERVE_FRACTION * shutil.disk_usage(database.data_directory).total
