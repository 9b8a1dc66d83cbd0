"""Computes the delay before a retry."""

import random
from datetime import timedelta

_MAX_EXPONENT = 30


def compute_backoff_delay(failure_count: int, max_seconds: float) -> timedelta:
    """Return a delay that doubles from one second with each failure, up to `max_seconds`.

    Random jitter shortens it by up to half, so that several nodes do not retry simultaneously.
    """
    seconds = min(2 ** min(failure_count - 1, _MAX_EXPONENT), max_seconds)
    return timedelta(seconds=seconds * random.uniform(0.5, 1))
