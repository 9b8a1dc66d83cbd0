"""Detects whether there is a GPU, and whether Keras can use it."""

import ctypes
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from toponode_model.utils.extras import format_install_hint


def count_gpus() -> int:
    """Return the number of NVIDIA GPUs.

    A query of the driver takes milliseconds, whereas an import of TensorFlow takes seconds.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    device_count = ctypes.c_int()
    error_code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(device_count))
    return 0 if error_code else device_count.value


@cache
def get_gpu_unavailable_reason() -> str | None:
    """Return the reason why Keras cannot use a GPU, or None if it can.

    Keras is imported only if the driver finds a GPU.
    """
    if not count_gpus():
        return "The NVIDIA driver is missing or finds no GPU."
    if not find_spec("keras"):
        return f"Keras is not installed. {format_install_hint('gpu')}"
    try:
        devices = import_module("keras").distribution.list_devices("gpu")
    except Exception as error:  # Each backend raises its own exception types.
        return f"Keras cannot use the GPU: {' '.join(str(error).split())[:200]}"
    if not devices:
        return f"The Keras backend does not find the GPU. {format_install_hint('gpu')}"
    return None


def can_keras_use_gpu() -> bool:
    """Return True if the active Keras backend finds a GPU."""
    return get_gpu_unavailable_reason() is None
