"""Waits for the signals that stop a command or make it reload."""

import os
import signal
from collections.abc import Iterator

_HANDLED_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def catch_signals() -> Iterator[int]:
    """Install handlers now, and return an iterator that blocks until the next signal arrives.

    The kernel may deliver a signal to any thread, and a Python handler runs only once the main
    thread wakes. The wakeup pipe is written by whichever thread gets the signal.
    """
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor)
    for signal_number in _HANDLED_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    return _iter_signals(read_descriptor)


def _iter_signals(read_descriptor: int) -> Iterator[int]:
    while True:
        (signal_number,) = os.read(read_descriptor, 1)
        if signal_number in _HANDLED_SIGNALS:
            yield signal_number
