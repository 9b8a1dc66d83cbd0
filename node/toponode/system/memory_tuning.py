"""Reduces the memory use and start time of the node's processes."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# pydicom and structlog import these if they are installed. Only the decoder process needs a codec.
_UNUSED_OPTIONAL_MODULES = (
    "gdcm", "pylibjpeg", "openjpeg", "libjpeg", "jpeg_ls", "requests", "tqdm", "rich",
)  # fmt: skip
# Parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# Freed memory up to this size is reused, so that copying an image causes no page faults.
_MALLOC_THRESHOLD_BYTES = 16 << 20
_glibc = ctypes.CDLL(None) if sys.platform == "linux" else None


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Tune malloc, and speed up the imports in this context. Use it only in an entry point.

    Unused optional modules are hidden, and can be imported again afterwards. Garbage collection is
    paused, because imports create many objects and little garbage.
    """
    if _glibc:
        # More malloc arenas retain more freed memory, and fewer arenas cause more lock contention.
        # One arena for every two cores is a compromise.
        _glibc.mallopt(_M_ARENA_MAX, max(1, len(os.sched_getaffinity(0)) // 2))
        _glibc.mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
    hidden_modules = [name for name in _UNUSED_OPTIONAL_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_modules))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden_modules:
            del sys.modules[name]


def trim_heap() -> None:
    """Freeze the loaded objects and return free memory to the system, once loading is complete."""
    gc.freeze()  # Otherwise each full collection spends 100 ms on the libraries' tables.
    if _glibc:
        _glibc.malloc_trim(0)  # Loading a model frees twice the size of its weights.
