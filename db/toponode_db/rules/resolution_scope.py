"""Decides which jobs, disputes and report sets an operator's release, retraction or merge affects.

An operator names one job, but the decision applies to its whole party: the study's jobs with the
same pixels, and the study's jobs that are in dispute with the same other studies.
"""

from collections.abc import Collection, Sequence

from toponode_db.records import CLOSED_STATUSES, DisputeStatus, Job, ReportSet, ReportSetState
from toponode_db.row_types import DisputeRow, JobRow
from toponode_db.rules.dispute_status import BLOCKING_STATUSES, select_blocking_disputes

# The model package defines the verdicts, but this package may not import it.
_POSITIVE_VERDICT = "polyp_found"


def select_disputes_to_vouch(
    job: JobRow, study_jobs: Sequence[JobRow], study_disputes: Sequence[DisputeRow]
) -> list[DisputeRow]:
    """Return the dispute rows that an operator decides by vouching for `job`."""
    return _select_party_rows(job, study_jobs, select_blocking_disputes(study_disputes))


def select_jobs_to_retract(
    job: JobRow,
    study_jobs: Sequence[JobRow],
    study_disputes: Sequence[DisputeRow],
    contesting_study_ids: Collection[int],
) -> list[JobRow]:
    """Return the jobs that a retraction of `job` closes.

    These are the jobs with the same pixels as `job`, and the jobs of the same party in each active
    dispute. A dispute is active if its status is in `BLOCKING_STATUSES`, or if this party was
    vouched for and the other party's study is in `contesting_study_ids`. That parameter lists the
    studies that still have a conflicting job.
    """
    active_disputes = [
        row
        for row in study_disputes
        if row.status in BLOCKING_STATUSES
        or (
            row.status is DisputeStatus.VOUCHED and row.other_party.study_id in contesting_study_ids
        )
    ]
    party_job_ids = {
        row.party.job_id for row in _select_party_rows(job, study_jobs, active_disputes)
    }
    open_jobs = [study_job for study_job in study_jobs if not study_job.is_closed]
    if None in party_job_ids:  # The party is the whole study.
        return open_jobs
    job_ids = party_job_ids | _get_same_image_job_ids(job, study_jobs)
    return [open_job for open_job in open_jobs if open_job.id in job_ids]


def select_resolved_disputes(
    retracted_job_ids: Collection[int],
    study_jobs: Sequence[JobRow],
    study_disputes: Sequence[DisputeRow],
) -> list[DisputeRow]:
    """Return the dispute rows that retracting `retracted_job_ids` resolves against their party.

    A dispute of the whole study is resolved only if the study has no open job left.
    """
    retracted_party_job_ids: set[int | None] = set(retracted_job_ids)
    if all(job.is_closed or job.id in retracted_job_ids for job in study_jobs):
        retracted_party_job_ids.add(None)
    return [row for row in study_disputes if row.party.job_id in retracted_party_job_ids]


def needs_withdrawal(
    report_set: ReportSet, covered_job_ids: Collection[int], retracted_job_ids: Collection[int]
) -> bool:
    """Return True if `report_set` may state a result of `retracted_job_ids`.

    `retracted_job_ids` are the study's newly retracted jobs that have ever had a result. A legacy
    report may state the verdict on any image of its study, even one outside `covered_job_ids`.
    """
    if report_set.state not in (ReportSetState.CURRENT, ReportSetState.REPLACED):
        return False
    if report_set.is_legacy:
        return bool(retracted_job_ids)
    return any(job_id in covered_job_ids for job_id in retracted_job_ids)


def find_job_lost_by_merge(former_jobs: Sequence[Job], surviving_jobs: Sequence[Job]) -> Job | None:
    """Return a job of the former study that may show a polyp and that the surviving study lacks.

    If the two studies have different UIDs, only the surviving one is reported after a merge.
    """
    surviving_uids = {job.sop_instance_uid for job in surviving_jobs if job.sop_instance_uid}
    surviving_digests = {job.pixel_digest for job in surviving_jobs if job.pixel_digest}
    for job in former_jobs:
        has_copy = job.sop_instance_uid in surviving_uids or job.pixel_digest in surviving_digests
        if _is_possibly_positive(job) and not has_copy:
            return job
    return None


def _is_possibly_positive(job: Job) -> bool:
    if job.identity_status in CLOSED_STATUSES:
        return False
    if job.result:
        return job.result.verdict == _POSITIVE_VERDICT
    return not job.is_verdict_unnecessary


def _get_same_image_job_ids(job: JobRow, study_jobs: Sequence[JobRow]) -> set[int]:
    """Return the IDs of `job` and of the other `study_jobs` that have the same pixels."""
    if not job.pixel_digest:
        return {job.id}
    return {job.id} | {other.id for other in study_jobs if other.pixel_digest == job.pixel_digest}


def _select_party_rows(
    job: JobRow, study_jobs: Sequence[JobRow], rows: Sequence[DisputeRow]
) -> list[DisputeRow]:
    """Return the `rows` about the image of `job`, and the other `rows` against the same studies."""
    party_job_ids = {None, *_get_same_image_job_ids(job, study_jobs)}
    image_rows = [row for row in rows if row.party.job_id in party_job_ids]
    other_study_ids = {row.other_party.study_id for row in image_rows} - {job.study_id}
    return [row for row in rows if row in image_rows or row.other_party.study_id in other_study_ids]
