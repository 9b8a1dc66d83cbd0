"""The preconditions of each action on a job, shared by the console, the API and the commands."""

from collections.abc import Callable
from typing import Literal

from toponode.admin.action_results import NoChangeKind, Outcome, ProblemKind, create_job_outcome
from toponode_db.reasons import APPROVAL_CODES, ReasonCode
from toponode_db.records import (
    DELIVERED_STATES,
    UNSENT_STATES,
    Delivery,
    Dispute,
    DisputeStatus,
    IdentityStatus,
    Job,
    JobState,
    ReportSetState,
)

Action = Literal[
    "release", "deliver", "retry", "reclassify", "resend", "merge", "retract", "give_up"
]

FINISHED_JOB_STATES = (JobState.DONE, JobState.FAILED, JobState.SKIPPED)


def find_unmet_precondition(action: Action, job: Job) -> Outcome | None:
    """Return the reason that `action` cannot or need not be applied to `job`, or None if it can.

    The outcome's kind is a `NoChangeKind` if the job is already in the requested state.
    """
    if job.identity_status is IdentityStatus.MERGED:
        kind = NoChangeKind.ALREADY_MERGED if action == "merge" else ProblemKind.MERGED
        return create_job_outcome(kind, job)
    if job.identity_status is IdentityStatus.RETRACTED:
        return _check_retracted_job(action, job)
    return _PRECONDITIONS[action](job)


def get_available_actions(job: Job) -> list[Action]:
    """Return the allowed actions that would affect `job`, with the most likely choice first.

    The actions that resolve a dispute are omitted, because the console has a page for them.
    """
    delivery_states = {delivery.state for delivery in job.deliveries}
    reason_codes = {delivery.reason_code for delivery in job.deliveries}
    has_effect: dict[Action, bool] = {
        "release": job.identity_status is not IdentityStatus.DISPUTED,
        "deliver": job.needs_approval is not None or not reason_codes.isdisjoint(APPROVAL_CODES),
        "retry": job.state is not JobState.DONE or not delivery_states.issubset(DELIVERED_STATES),
        "reclassify": job.counts_toward_study and ReasonCode.DAMAGED in reason_codes,
        "resend": not delivery_states.isdisjoint(DELIVERED_STATES),
        "retract": job.identity_status is not IdentityStatus.DISPUTED,
        "give_up": job.identity_status is IdentityStatus.RETRACTED,
    }
    return [
        action
        for action in has_effect
        if has_effect[action] and not find_unmet_precondition(action, job)
    ]


def get_unsent_retractions(job: Job) -> list[Delivery]:
    """Return the pending or failed deliveries of `job`'s rejection notes and withdrawal notices."""
    return [
        delivery
        for delivery in job.deliveries
        if delivery.report.is_retraction and delivery.state in UNSENT_STATES
    ]


def get_mergeable_disputes(job: Job) -> list[Dispute]:
    """Return `job`'s disputes with a different patient in which neither party is retracted."""
    return [
        dispute
        for dispute in job.disputes
        if not dispute.other_study.has_same_patient(job.study)
        and DisputeStatus.RETRACTED not in (dispute.status, dispute.other_status)
    ]


def _check_retracted_job(action: Action, job: Job) -> Outcome | None:
    """Allow only the actions that retry or abandon a rejection note or a withdrawal notice."""
    if action in ("retry", "give_up") and get_unsent_retractions(job):
        return None
    if action == "give_up":
        return create_job_outcome(NoChangeKind.NOTHING_TO_ABANDON, job)
    if action == "retract":
        return create_job_outcome(NoChangeKind.ALREADY_RETRACTED, job)
    return create_job_outcome(ProblemKind.RETRACTED, job)


def _check_release(job: Job) -> Outcome | None:
    if job.identity_status is IdentityStatus.DISPUTED:
        for dispute in job.disputes:
            if dispute.other_job_ids and dispute.other_status in (
                DisputeStatus.VOUCHED,
                DisputeStatus.UPHELD,
            ):
                return create_job_outcome(
                    ProblemKind.CONFLICTING_JOB_VOUCHED, job, str(dispute.other_job_ids[0])
                )
        return None
    if job.state is JobState.HELD:
        return None
    if job.identity_status is IdentityStatus.VOUCHED:
        return create_job_outcome(NoChangeKind.ALREADY_RELEASED, job)
    return create_job_outcome(ProblemKind.NOT_HELD, job, job.state)


def _check_retry(job: Job) -> Outcome | None:
    return None if get_unsent_retractions(job) else _check_reclassify(job)


def _check_reclassify(job: Job) -> Outcome | None:
    if job.state in FINISHED_JOB_STATES:
        return _check_has_image(job)
    if job.state is JobState.HELD:
        return create_job_outcome(ProblemKind.HELD, job)
    return create_job_outcome(ProblemKind.NOT_FINISHED, job, job.state)


def _check_deliver(job: Job) -> Outcome | None:
    if job.state is not JobState.DONE:
        return create_job_outcome(ProblemKind.NOT_DONE, job, job.state)
    return _check_has_image(job)


def _check_resend(job: Job) -> Outcome | None:
    if failure := _check_deliver(job):
        return failure
    if job.identity_status is IdentityStatus.DISPUTED:
        return create_job_outcome(ProblemKind.RESEND_DISPUTED, job)
    if not job.reports or job.reports.state is not ReportSetState.CURRENT:
        return create_job_outcome(ProblemKind.NO_CURRENT_REPORTS, job)
    return None


def _check_merge(job: Job) -> Outcome | None:
    return (
        None
        if get_mergeable_disputes(job)
        else create_job_outcome(ProblemKind.NO_PATIENT_DISPUTE, job)
    )


def _check_abandon_retractions(job: Job) -> Outcome | None:
    if get_unsent_retractions(job):
        return None
    return create_job_outcome(ProblemKind.NO_UNSENT_RETRACTION, job)


def _check_has_image(job: Job) -> Outcome | None:
    return None if job.has_image else create_job_outcome(ProblemKind.IMAGE_REMOVED, job)


# The preconditions for a job that is neither retracted nor merged.
_PRECONDITIONS: dict[Action, Callable[[Job], Outcome | None]] = {
    "release": _check_release,
    "deliver": _check_deliver,
    "retry": _check_retry,
    "reclassify": _check_reclassify,
    "resend": _check_resend,
    "merge": _check_merge,
    "retract": lambda _job: None,
    "give_up": _check_abandon_retractions,
}
