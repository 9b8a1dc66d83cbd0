"""Combines the results of a study's topograms, for reports, evaluation and feedback alike."""

from collections.abc import Iterable

from toponode_model.enums import Label, Verdict


def combine_verdicts(verdicts: Iterable[str]) -> Verdict:
    """Return the study's verdict, given the `verdicts` of its topograms.

    A polyp in any topogram makes the study positive. The study is `not_assessed` only if none of
    its topograms was assessed.
    """
    distinct_verdicts = set(verdicts)
    for verdict in (Verdict.POLYP_FOUND, Verdict.NO_POLYP_FOUND):
        if verdict in distinct_verdicts:
            return verdict
    return Verdict.NOT_ASSESSED


def combine_sizes(sizes: Iterable[str | None]) -> Label | None:
    """Return the largest of the topograms' polyp `sizes`, or None if no topogram has a size."""
    distinct_sizes = set(sizes)
    for size in (Label.LARGE, Label.SMALL):
        if size in distinct_sizes:
            return size
    return None
