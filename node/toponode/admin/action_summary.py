"""Summarizes an action on several jobs in a few messages."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from toponode.admin.action_results import (
    ActionResult,
    ChangeKind,
    NoChangeKind,
    Outcome,
    ProblemKind,
)


class ActionSummary(NamedTuple):
    """The messages that describe an action on several jobs."""

    changes: list[str]  # What was done.
    warnings: list[str]  # What was not done, and why.


def summarize_results(
    requested_job_ids: Collection[int], results: Sequence[ActionResult]
) -> ActionSummary:
    """Summarize `results`, and say how many of `requested_job_ids` were left unchanged."""
    outcomes = [outcome for result in results for outcome in result.outcomes]
    changes = [outcome for outcome in outcomes if isinstance(outcome.kind, ChangeKind)]
    problems = [outcome for outcome in outcomes if isinstance(outcome.kind, ProblemKind)]
    warnings = _format_outcomes([*_get_no_change_outcomes(results), *problems])

    requested_count = len(set(requested_job_ids))
    changed_job_ids = {job_id for change in changes for job_id in change.job_ids}
    unchanged_count = len(set(requested_job_ids) - changed_job_ids)
    if requested_count > 1 and unchanged_count > 0:
        warnings.insert(0, f"Nothing was done for {unchanged_count} of the {requested_count} jobs.")
    return ActionSummary(_format_outcomes(changes), warnings)


def _get_no_change_outcomes(results: Iterable[ActionResult]) -> list[Outcome]:
    """Return the outcomes of those `results` that have neither a change nor a problem."""
    return [
        outcome
        for result in results
        if all(isinstance(outcome.kind, NoChangeKind) for outcome in result.outcomes)
        for outcome in result.outcomes
    ]


def _format_outcomes(outcomes: Iterable[Outcome]) -> list[str]:
    """Return one message for each group of `outcomes` that differ only in their jobs."""
    groups: dict[Outcome, list[Outcome]] = defaultdict(list)
    for outcome in dict.fromkeys(outcomes):
        groups[replace(outcome, job_ids=(), report_count=0)].append(outcome)
    return list(dict.fromkeys(_combine_outcomes(group).message for group in groups.values()))


def _combine_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    job_ids = {job_id for outcome in outcomes for job_id in outcome.job_ids}
    report_count = sum(outcome.report_count for outcome in outcomes)
    return replace(outcomes[0], job_ids=tuple(sorted(job_ids)), report_count=report_count)
