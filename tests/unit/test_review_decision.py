"""The worker's decision on a due study, as a table."""

from dataclasses import replace

import pytest

from toponode.worker.review_decision import ReviewDecision, ReviewState, decide_review
from toponode_db.queue.jobs import MAX_ATTEMPTS

READY_TO_REPORT = ReviewState(
    has_undecided_dispute=False,
    is_result_changed=True,
    can_wait_for_position=False,
    has_results_of_other_bundle=False,
    has_counted_jobs=True,
    attempt_count=0,
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "REPORT"),
        ({"has_undecided_dispute": True, "can_wait_for_position": True}, "WAIT_FOR_DISPUTE"),
        ({"can_wait_for_position": True, "has_results_of_other_bundle": True}, "WAIT_FOR_POSITION"),
        ({"can_wait_for_position": True, "is_result_changed": False}, "REPORT"),
        ({"has_results_of_other_bundle": True, "attempt_count": MAX_ATTEMPTS}, "RECLASSIFY"),
        ({"has_counted_jobs": False, "attempt_count": MAX_ATTEMPTS}, "SKIP"),
        ({"attempt_count": MAX_ATTEMPTS - 1}, "REPORT"),
        ({"attempt_count": MAX_ATTEMPTS}, "FAIL"),
    ],
)
def test_decide_review_applies_rules_in_order(changes, expected):
    assert decide_review(replace(READY_TO_REPORT, **changes)) is ReviewDecision[expected]
