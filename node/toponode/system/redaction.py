"""Keeps patients' names out of logs and error messages."""

import logging
import os
import traceback
import warnings
from pathlib import Path

from toponode.errors import USER_FACING_ERRORS


def silence_libraries() -> None:
    """Disable warnings and the DICOM libraries' logs, which quote names and other values."""
    warnings.simplefilter("ignore")
    for name in ("highdicom", "pydicom", "pynetdicom"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def describe_error(error: BaseException) -> str:
    """Describe `error` without disclosing patient data.

    Toponode's own errors have safe messages. Any other error is described by its type and location.
    """
    if isinstance(error, USER_FACING_ERRORS):
        return str(error)
    if isinstance(error, OSError) and error.errno and not error.filename:
        return f"Operating system error: {os.strerror(error.errno)}."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}"
