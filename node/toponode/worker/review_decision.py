"""Decides the next step for a study that is due for review and may need a new revision.

In a review, the worker compares a study's current reports with the results of the study's jobs.
"""

from dataclasses import dataclass
from enum import Enum, auto

from toponode_db.queue.jobs import MAX_ATTEMPTS


class ReviewDecision(Enum):
    """The next step for a study."""

    WAIT_FOR_DISPUTE = auto()
    WAIT_FOR_POSITION = auto()
    RECLASSIFY = auto()  # One report must not mix the results of two bundles.
    SKIP = auto()  # No job is left to report on.
    FAIL = auto()  # Building this study's reports has been attempted `MAX_ATTEMPTS` times.
    REPORT = auto()


@dataclass(frozen=True, kw_only=True)
class ReviewState:
    """The properties of a study that determine its `ReviewDecision`."""

    has_undecided_dispute: bool
    is_result_changed: bool
    can_wait_for_position: bool  # A patient position is missing, and its wait has not expired.
    has_results_of_other_bundle: bool
    has_counted_jobs: bool  # At least one job contributes to the study's result.
    attempt_count: int


def decide_review(state: ReviewState) -> ReviewDecision:
    """Return the first decision whose condition holds."""
    if state.has_undecided_dispute:
        return ReviewDecision.WAIT_FOR_DISPUTE
    if state.is_result_changed and state.can_wait_for_position:
        return ReviewDecision.WAIT_FOR_POSITION
    if state.has_results_of_other_bundle:
        return ReviewDecision.RECLASSIFY
    if not state.has_counted_jobs:
        return ReviewDecision.SKIP
    if state.attempt_count >= MAX_ATTEMPTS:
        return ReviewDecision.FAIL
    return ReviewDecision.REPORT
