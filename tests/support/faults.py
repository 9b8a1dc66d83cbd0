"""Injects faults (a full disk, a flipped bit, a clock step), and reads a process's resource use."""

import contextlib
import os
import struct
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import select, update

from tests.support.subprocesses import find_system_program, run_program
from toponode_db import schema

# The tag (0010,0020) and the VR of Patient ID, in Explicit VR Little Endian.
_PATIENT_ID_PREFIX = b"\x10\x00\x20\x00LO"
_ELEMENT_HEADER_BYTES = 8


@contextlib.contextmanager
def mount_small_disk(mount_point, size_megabytes):
    """Mount a tmpfs at the new directory `mount_point`, or skip the test if that is not allowed."""
    mount_point.mkdir(parents=True)
    mount_arguments = ["mount", "-t", "tmpfs", "-o", f"size={size_megabytes}m", "none", mount_point]
    if subprocess.run(mount_arguments).returncode != 0:
        pytest.skip("mounting a tmpfs requires root")
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", "--lazy", mount_point])


@contextlib.contextmanager
def fill_disk(directory):
    """Use all free space on the file system of `directory`, until the context manager exits."""
    filler_path = directory / "filler"
    with filler_path.open("wb", buffering=0) as filler_file:
        with contextlib.suppress(OSError):
            while True:
                filler_file.write(bytes(1 << 20))
        try:
            yield
        finally:
            filler_path.unlink()


def get_memory_megabytes(pid, field_name="VmRSS"):
    """Return the memory figure `field_name` from /proc/PID/status, in megabytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    kilobytes = next(int(line.split()[1]) for line in lines if line.startswith(field_name))
    return kilobytes / 1024


def count_open_files(pid):
    """Return the number of file descriptors that process `pid` has open."""
    return len(os.listdir(f"/proc/{pid}/fd"))  # noqa: PTH208


def get_cpu_seconds(pid):
    """Return the CPU time that process `pid` has used, in user and kernel mode together."""
    fields_after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks = int(fields_after_name[11])
    kernel_ticks = int(fields_after_name[12])
    return (user_ticks + kernel_ticks) / os.sysconf("SC_CLK_TCK")


def corrupt_stored_file(database, table, row_id=1):
    """Flip one bit of the Patient ID in the DICOM file that row `row_id` of `table` refers to."""
    with database.write() as transaction:
        blob_id = select(table.c.blob_id).filter_by(id=row_id).scalar_subquery()
        blob_query = select(schema.blobs.c.data).filter_by(id=blob_id)
        file_bytes = bytearray(transaction.connection.scalar(blob_query))
        file_bytes[file_bytes.index(_PATIENT_ID_PREFIX) + _ELEMENT_HEADER_BYTES] ^= 1
        transaction.connection.execute(
            update(schema.blobs).filter_by(id=blob_id), {"data": bytes(file_bytes)}
        )


_CLOCK_LIBRARY_SOURCE = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static volatile long *offset_seconds;

__attribute__((constructor)) static void map_offset_file(void) {
  int descriptor = open(getenv("CLOCK_FILE"), O_RDONLY);
  offset_seconds = mmap(0, sizeof *offset_seconds, PROT_READ, MAP_SHARED, descriptor, 0);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
  int result = syscall(SYS_clock_gettime, clock, now);
  if (offset_seconds && clock == CLOCK_REALTIME) now->tv_sec += *offset_seconds;
  return result;
}

#ifdef CONVERT_DEADLINES
int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
  struct timespec kernel_deadline = {deadline->tv_sec - *offset_seconds, deadline->tv_nsec};
  return sem_clockwait(semaphore, CLOCK_REALTIME, &kernel_deadline);
}
#endif
"""


class OffsetClock:
    """Offsets the wall clock of every process that is started with the command prefix `prefix`.

    A preloaded library adds the offset. libfaketime is not used because it breaks `time.sleep`.
    """

    def __init__(self, directory, *, convert_deadlines=False):
        """Compile the library into `directory`.

        The kernel's clock is not shifted. While the offset is positive, a Python build without
        sem_clockwait therefore waits longer than its timeout, as it does after a backward clock
        step. `convert_deadlines` prevents that by subtracting the offset from each deadline.
        """
        source_path = directory / "clock.c"
        library_path = directory / "clock.so"
        source_path.write_text(_CLOCK_LIBRARY_SOURCE)
        defines = ["-DCONVERT_DEADLINES"] if convert_deadlines else []
        run_program(
            find_system_program("gcc"),
            "-shared",
            "-fPIC",
            *defines,
            "-o",
            library_path,
            source_path,
        )
        self._offset_path = directory / "clock"
        self._offset_path.write_bytes(struct.pack("l", 0))
        self.prefix = ["env", f"LD_PRELOAD={library_path}", f"CLOCK_FILE={self._offset_path}"]

    def set_offset(self, offset_seconds):
        """Set the clock `offset_seconds` ahead of the true time, in running processes too."""
        # The processes have this file mapped, so it must not be truncated.
        with self._offset_path.open("r+b") as offset_file:
            offset_file.write(struct.pack("l", offset_seconds))
