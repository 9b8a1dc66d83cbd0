"""The messages that summarize an action on several jobs."""

import pytest

from toponode.admin.action_results import (
    ActionResult,
    ChangeKind,
    NoChangeKind,
    Outcome,
    ProblemKind,
)
from toponode.admin.action_summary import summarize_results


def create_result(kind, job_id, **values):
    return ActionResult([Outcome(kind=kind, job_ids=(job_id,), **values)])


def test_summary_combines_only_outcomes_with_equal_destinations():
    results = [
        create_result(ChangeKind.SENDING, job_id, report_count=2, destinations=(destination,))
        for job_id, destination in [(1, "pacs-1"), (2, "pacs-0"), (3, "pacs-1")]
    ]

    changes, warnings = summarize_results([1, 2, 3], results)

    assert changes == [
        "Sending 4 reports on jobs 1, 3 to pacs-1.",
        "Sending 2 reports on job 2 to pacs-0.",
    ]
    assert warnings == []


@pytest.mark.parametrize(
    ("kind", "expected_start"),
    [
        (ProblemKind.JOB_NOT_FOUND, "Jobs 7, 8 are not in the queue."),
        (ProblemKind.IMAGE_REMOVED, "Retention has removed the image data and the reports of jobs"),
        (NoChangeKind.ALREADY_RETRACTED, "Jobs 7, 8 have already been retracted."),
    ],
)
def test_summary_uses_plural_for_combined_outcomes(kind, expected_start):
    _, warnings = summarize_results([7, 8], [create_result(kind, 7), create_result(kind, 8)])

    count_warning, combined_warning = warnings
    assert count_warning == "Nothing was done for 2 of the 2 jobs."
    assert combined_warning.startswith(expected_start)


def test_summary_lists_every_combined_job_in_remedy_command():
    results = [create_result(ProblemKind.HELD, job_id) for job_id in (7, 8)]

    _, warnings = summarize_results([7, 8], results)

    assert "`toponode queue release 7 8`" in warnings[-1]


def test_summary_omits_unchanged_count_for_single_job():
    _, warnings = summarize_results([7], [create_result(NoChangeKind.ALREADY_RELEASED, 7)])

    assert warnings == ["Job 7 has already been released."]


def test_outcome_message_fills_every_template():
    for kind in (*ChangeKind, *NoChangeKind, *ProblemKind):
        outcome = Outcome(kind=kind, job_ids=(7,), detail="job 7")
        assert "job 7" in outcome.message.lower()
