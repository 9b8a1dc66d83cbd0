"""Decides whether a bundle is validated. The rule guards against accident, not against fraud.

A bundle is validated if it meets four conditions, each of which has a `_check_` function here.

An evaluation is "current" if it has the bundle's checksum. It is "sound" if it has no
`disqualifiers`: its patients are real, were not seen in training, and have their original labels.
A "cohort" is a sound, current evaluation of the held-out patients or of an independent data set.
A "shortfall" is a reason why metrics do not meet a criterion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from toponode_model.evaluation_record import (
    MIN_PATIENTS_PER_CLASS,
    DetectionMetrics,
    Evaluation,
    Outcome,
    list_shortfalls,
)

MIN_SCANNER_PATIENTS = 10  # Applies to the patients with polyps, and to those without.


@dataclass(frozen=True, kw_only=True)
class ConditionCheck:
    """The result of checking one of the four conditions."""

    condition: str
    unmet_reasons: list[str]  # The reasons why the condition is not met; empty if it is met.
    next_step: str  # What to do if the condition is not met.
    is_final: bool = False  # If the condition is not met, no further evaluation can meet it.


@dataclass(frozen=True, kw_only=True)
class ValidationStatus:
    """Whether a bundle is validated, and what a validated bundle may claim."""

    checks: list[ConditionCheck]
    quoted_evaluation: Evaluation | None = None  # The least sensitive cohort, which reports quote.
    scanners: list[str] = field(default_factory=list)  # The scanners that are in scope.
    size_shortfalls: list[str] = field(default_factory=list)  # Why sizes are not reported.

    @property
    def validated(self) -> bool:
        """Whether all four conditions are met."""
        return not self.unmet_reasons

    @property
    def unmet_reasons(self) -> list[str]:
        """The reasons why the bundle is not validated, in the order of the conditions."""
        return [reason for check in self.checks for reason in check.unmet_reasons]

    @property
    def next_step(self) -> str:
        """The remedy for the first unmet condition, or "" if the bundle is validated."""
        return next((check.next_step for check in self.checks if check.unmet_reasons), "")


def compute_validation_status(
    evaluations: Sequence[Evaluation],
    *,
    bundle_checksum: str,
    weights_checksum: str | None,
    training_disqualifiers: Sequence[str],
) -> ValidationStatus:
    """Apply the four conditions to a bundle's `evaluations`, which are in chronological order."""
    current_evaluations = [
        evaluation for evaluation in evaluations if evaluation.bundle_checksum == bundle_checksum
    ]
    cohorts = [evaluation for evaluation in current_evaluations if evaluation.is_eligible_cohort]
    passed_cohorts = _select_passed_cohorts(cohorts, current_evaluations)
    passed_second_cohorts = [cohort for cohort in passed_cohorts if not cohort.held_out]
    checks = [
        _check_training(training_disqualifiers),
        _check_no_failure(evaluations, weights_checksum),
        _check_held_out(evaluations, current_evaluations),
        _check_second_cohort(passed_second_cohorts, current_evaluations),
    ]
    if any(check.unmet_reasons for check in checks):
        return ValidationStatus(checks=checks)
    return ValidationStatus(
        checks=checks,
        quoted_evaluation=_select_least_sensitive_cohort(cohorts),
        scanners=_list_scanners_in_scope(passed_cohorts, cohorts),
        size_shortfalls=_list_size_shortfalls(passed_second_cohorts, cohorts),
    )


def _select_passed_cohorts(
    cohorts: Sequence[Evaluation], current_evaluations: Sequence[Evaluation]
) -> list[Evaluation]:
    """Return the `cohorts` that passed, unless the pass was revoked.

    A pass is revoked if the latest evaluation of the same images has corrected labels and does
    not pass. Corrected labels can therefore remove a pass, but can never provide one.
    """
    latest_by_digest = {evaluation.pictures: evaluation for evaluation in current_evaluations}
    revoked_digests = {
        digest
        for digest, evaluation in latest_by_digest.items()
        if evaluation.relabelled and evaluation.outcome is not Outcome.PASSED
    }
    return [
        cohort
        for cohort in cohorts
        if cohort.outcome is Outcome.PASSED and cohort.pictures not in revoked_digests
    ]


def _check_training(training_disqualifiers: Sequence[str]) -> ConditionCheck:
    """Check condition 1: the bundle was trained on real patients, split by patient."""
    return ConditionCheck(
        condition="Trained on patients, split by patient",
        unmet_reasons=list(training_disqualifiers),
        next_step=(
            "No evaluation can validate this bundle. "
            "Train on real patients, with the default protocol."
        ),
        is_final=True,
    )


def _check_no_failure(
    evaluations: Sequence[Evaluation], weights_checksum: str | None
) -> ConditionCheck:
    """Check condition 2: no sound evaluation of the weights has failed, at any threshold."""
    # Format 1 recorded no weights checksum. Its failures count, so that an upgrade clears none.
    reasons = [
        f"it failed on {_describe_evaluation(evaluation, evaluation.shortfalls)}"
        for evaluation in evaluations
        if evaluation.weights_checksum in (weights_checksum, None)
        if not evaluation.disqualifiers and evaluation.outcome is Outcome.FAILED
    ]
    return ConditionCheck(
        condition="No evaluation of these weights has failed",
        unmet_reasons=list(dict.fromkeys(reasons)),
        next_step=(
            "A failed evaluation applies to these weights permanently. "
            "Train again, on more or better data."
        ),
        is_final=True,
    )


def _check_held_out(
    evaluations: Sequence[Evaluation], current_evaluations: Sequence[Evaluation]
) -> ConditionCheck:
    """Check condition 3: a sound, current evaluation of the held-out patients exists."""
    attempts = [evaluation for evaluation in current_evaluations if evaluation.held_out]
    if any(attempt.is_eligible_cohort for attempt in attempts):
        reasons = []
    elif attempts:
        reasons = [
            f"it was evaluated on {_describe_evaluation(attempts[-1], attempts[-1].disqualifiers)}"
        ]
    else:
        reasons = [_explain_missing_held_out_evaluation(evaluations)]

    if attempts and attempts[-1].relabelled:
        next_step = (
            "Restore the labels and patient IDs that the bundle was trained with, or train again."
        )
    else:
        next_step = "Evaluate the bundle on its held-out patients: `toponode evaluate BUNDLE`."
    return ConditionCheck(
        condition="Evaluated on its held-out patients", unmet_reasons=reasons, next_step=next_step
    )


def _explain_missing_held_out_evaluation(evaluations: Sequence[Evaluation]) -> str:
    if any(evaluation.held_out for evaluation in evaluations):
        return "its threshold or another of its parts has changed since it was evaluated"
    if any(evaluation.bundle_checksum is None for evaluation in evaluations):
        return "its evaluation is of format 1, which no longer counts"
    return "it has not been evaluated on its held-out patients"


def _check_second_cohort(
    passed_second_cohorts: Sequence[Evaluation], current_evaluations: Sequence[Evaluation]
) -> ConditionCheck:
    """Check condition 4: the bundle has passed on a cohort that is independent of its data set."""
    return ConditionCheck(
        condition="Passed on a second cohort",
        unmet_reasons=[] if passed_second_cohorts else _explain_missing_pass(current_evaluations),
        next_step=(
            "Evaluate the bundle on a second cohort, from another site or period, with at least "
            f"{MIN_PATIENTS_PER_CLASS} patients with polyps and as many without: "
            "`toponode evaluate BUNDLE DATASET`."
        ),
    )


def _explain_missing_pass(current_evaluations: Sequence[Evaluation]) -> list[str]:
    """Return why each evaluation on another data set did not provide a pass."""
    reasons = []
    for evaluation in current_evaluations:
        is_sound_failure = not evaluation.disqualifiers and evaluation.outcome is Outcome.FAILED
        if evaluation.held_out or is_sound_failure:  # Condition 2 reports a sound failure.
            continue
        causes = (
            evaluation.disqualifiers
            or evaluation.second_cohort_disqualifiers
            or evaluation.shortfalls
        )
        reasons.append(f"it did not pass on {_describe_evaluation(evaluation, causes)}")
    return list(dict.fromkeys(reasons)) or ["it has not passed on a second cohort"]


def _describe_evaluation(evaluation: Evaluation, reasons: Sequence[str]) -> str:
    return f"{evaluation.dataset}, where {' and '.join(reasons)}"


def _select_least_sensitive_cohort(cohorts: Sequence[Evaluation]) -> Evaluation:
    """Return the cohort with the lowest sensitivity among those with enough patients."""
    return min(
        (cohort for cohort in cohorts if cohort.minority_class_count >= MIN_PATIENTS_PER_CLASS),
        key=lambda cohort: cohort.sensitivity.value if cohort.sensitivity else 0,
    )


def _list_scanners_in_scope(
    passed_cohorts: Sequence[Evaluation], cohorts: Sequence[Evaluation]
) -> list[str]:
    """Return the scanners that qualify in one of `passed_cohorts` and fail in none of `cohorts`.

    Cohorts can share patients, so a scanner's patient counts are not summed across cohorts.
    """
    qualified_scanners = {
        scanner_name
        for cohort in passed_cohorts
        for scanner_name, metrics in cohort.scanners.items()
        if scanner_name and _is_scanner_qualified(metrics)
    }
    failed_scanners = {
        scanner_name
        for cohort in cohorts
        for scanner_name, metrics in cohort.scanners.items()
        if list_shortfalls(metrics.criteria, Outcome.FAILED)
    }
    return sorted(qualified_scanners - failed_scanners)


def _is_scanner_qualified(metrics: DetectionMetrics) -> bool:
    """Return True if there are enough patients and the point estimates meet the criteria."""
    return metrics.minority_class_count >= MIN_SCANNER_PATIENTS and all(
        criterion.estimate.value >= criterion.minimum
        for criterion in metrics.criteria
        if criterion.estimate
    )


def _list_size_shortfalls(
    passed_second_cohorts: Sequence[Evaluation], cohorts: Sequence[Evaluation]
) -> list[str]:
    """Return why sizes are not reported: any cohort's failures, or else the fewest shortfalls."""
    for cohort in cohorts:
        if failures := list_shortfalls(cohort.size.criteria, Outcome.FAILED):
            return failures
    shortfalls_by_cohort = [
        list_shortfalls(cohort.size.criteria, Outcome.INCONCLUSIVE)
        for cohort in passed_second_cohorts
    ]
    return min(shortfalls_by_cohort, key=len)
