"""Applies pytest markers to single cases of a parametrized test."""

import pytest


def mark_slow(*values):
    """Return a test case with `values` that `make test-slow` runs and `make test` does not."""
    return pytest.param(*values, marks=pytest.mark.slow)
