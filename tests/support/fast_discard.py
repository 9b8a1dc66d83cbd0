"""Lets a test run with and without the fast discard path, which is a second DIMSE parser."""

from contextlib import nullcontext
from unittest.mock import patch

from toponode.dimse.fast_discard import FastDiscardHandler

FAST_DISCARD_MODES = ["fast_discard", "pynetdicom_only"]


def use_fast_discard_mode(mode):
    """Return a context manager that applies `mode` to the nodes in this process."""
    if mode == "fast_discard":
        return nullcontext()
    return patch.object(FastDiscardHandler, "try_discard", lambda _: False)
