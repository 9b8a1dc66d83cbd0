"""Polls a condition, so that no test has to sleep for a fixed duration."""

import time


def wait_until(condition, timeout_seconds=30.0, interval_seconds=0.02):
    """Call `condition` until it returns a truthy value, and return that value.

    Raise `AssertionError` if the timeout expires first.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"The condition is still false after {timeout_seconds} s."
        )
        time.sleep(interval_seconds)
    return value
