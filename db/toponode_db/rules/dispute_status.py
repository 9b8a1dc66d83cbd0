"""Decides the status of each party to a new dispute, and the effect of disputes on a job."""

from collections.abc import Sequence
from typing import NamedTuple

from toponode_db.reasons import ReasonCode
from toponode_db.records import Conflict, DisputeStatus, IdentityStatus, JobState
from toponode_db.row_types import DisputeRow, JobRow, Party

# The statuses in which a dispute makes its party's jobs disputed.
BLOCKING_STATUSES = (DisputeStatus.OPEN, DisputeStatus.RETRACTED)


class InitialStatuses(NamedTuple):
    """The statuses with which the two parties enter a dispute."""

    earlier: DisputeStatus
    later: DisputeStatus


_BOTH_OPEN = InitialStatuses(DisputeStatus.OPEN, DisputeStatus.OPEN)


def decide_study_dispute_statuses(
    earlier_jobs: Sequence[JobRow], later_jobs: Sequence[JobRow]
) -> InitialStatuses:
    """Return the statuses for a new dispute between two studies, given the jobs of each.

    A study whose jobs are all retracted starts as retracted, and the other study as upheld.
    """
    if _are_all_retracted(later_jobs):
        return InitialStatuses(DisputeStatus.UPHELD, DisputeStatus.RETRACTED)
    if _are_all_retracted(earlier_jobs):
        return InitialStatuses(DisputeStatus.RETRACTED, DisputeStatus.UPHELD)
    return _BOTH_OPEN


def decide_image_dispute_statuses(
    conflict: Conflict, earlier: Party, later: Party, existing_rows: Sequence[DisputeRow]
) -> InitialStatuses:
    """Return the statuses for a new dispute between two jobs.

    `existing_rows` are the dispute rows of both jobs' studies. If one study was vouched for or
    upheld in an earlier dispute with the other study, its job starts with the same status.
    """
    if conflict is Conflict.RETURN:
        return InitialStatuses(DisputeStatus.RETRACTED, DisputeStatus.OPEN)
    if earlier.study_id == later.study_id:
        return _BOTH_OPEN
    earlier_status = _find_favorable_status(earlier.study_id, later.study_id, existing_rows)
    later_status = _find_favorable_status(later.study_id, earlier.study_id, existing_rows)
    if earlier_status and later_status:
        return _BOTH_OPEN  # Earlier disputes favor both studies, so neither status is inherited.
    return InitialStatuses(earlier_status or DisputeStatus.OPEN, later_status or DisputeStatus.OPEN)


def select_job_disputes(job_id: int, study_rows: Sequence[DisputeRow]) -> list[DisputeRow]:
    """Return those of a study's dispute rows whose party is the job, or the whole study."""
    return [row for row in study_rows if row.party.job_id in (None, job_id)]


def select_blocking_disputes(rows: Sequence[DisputeRow]) -> list[DisputeRow]:
    """Return the `rows` whose party is neither vouched for nor upheld."""
    return [row for row in rows if row.status in BLOCKING_STATUSES]


def decide_identity_status(job_rows: Sequence[DisputeRow]) -> IdentityStatus:
    """Return the identity status of a job that is not retracted or merged, from its disputes."""
    if select_blocking_disputes(job_rows):
        return IdentityStatus.DISPUTED
    if any(row.status is DisputeStatus.VOUCHED for row in job_rows):
        return IdentityStatus.VOUCHED
    return IdentityStatus.UNQUESTIONED


def needs_hold(job_rows: Sequence[DisputeRow]) -> bool:
    """Return True if a job with these dispute rows must not be classified.

    The party that arrived first is still classified while the dispute is open. Its result does
    not count toward its study, so its reports are not sent.
    """
    return any(
        row.status is DisputeStatus.RETRACTED
        or (row.status is DisputeStatus.OPEN and row.came_later)
        for row in job_rows
    )


def decide_state_change(job: JobRow, job_rows: Sequence[DisputeRow]) -> JobState | None:
    """Return the state to which its dispute rows move `job`, or None if the state remains."""
    if job.state is JobState.QUEUED and needs_hold(job_rows):
        return JobState.HELD
    is_held_by_dispute = job.state is JobState.HELD and job.reason_code == ReasonCode.DISPUTED
    if is_held_by_dispute and not select_blocking_disputes(job_rows):
        return JobState.QUEUED
    return None


def _are_all_retracted(jobs: Sequence[JobRow]) -> bool:
    return {job.identity_status for job in jobs} == {IdentityStatus.RETRACTED}


def _find_favorable_status(
    study_id: int, other_study_id: int, rows: Sequence[DisputeRow]
) -> DisputeStatus | None:
    """Return the latest vouched or upheld status of `study_id` against `other_study_id`, if any."""
    for row in reversed(rows):
        is_between_studies = (row.party.study_id, row.other_party.study_id) == (
            study_id,
            other_study_id,
        )
        if is_between_studies and row.status not in BLOCKING_STATUSES:
            return row.status
    return None
