"""Loads the parties to a dispute, with the jobs and the reports of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toponode_db.database import ReadConnection
from toponode_db.queue import dispute_resolution, job_queries
from toponode_db.records import Job, OfferedReport, Study


@dataclass(frozen=True, kw_only=True)
class DisputeParty:
    """One party to a dispute: a study under one patient, or some of that study's jobs."""

    study_id: int
    study: Study
    jobs: list[Job]  # Empty if only objects other than topograms arrived under this patient.
    offered_reports: list[OfferedReport]  # The reports on `jobs` that a destination may hold.
    withdrawn_reports: list[OfferedReport]  # The withdrawn subset of `offered_reports`.
    retractable_job_ids: list[int]  # The IDs of the jobs that retracting this party would close.
    has_retractable_reports: bool  # Whether a destination may hold a report on one of those jobs.


class _ConflictingClaim(NamedTuple):
    """A study and its jobs that conflict, or formerly conflicted, with the requested job."""

    study_id: int
    study: Study
    job_ids: Sequence[int]


def load_dispute_parties(
    connection: ReadConnection, job_id: int, formerly_conflicting_job_ids: Sequence[int]
) -> list[DisputeParty]:
    """Return the parties to a job's disputes, starting with the job's own party.

    A resolved dispute is no longer listed with the job, so its other parties are found through
    `formerly_conflicting_job_ids`.
    """
    job = job_queries.load_job(connection, job_id)
    claims = _load_conflicting_claims(connection, job, formerly_conflicting_job_ids)
    # A study is in dispute with itself if one SOP Instance UID arrived with different pixels.
    # Its jobs are then divided between two parties.
    same_study_job_ids: set[int] = set()
    for claim in claims:
        if claim.study_id == job.study_id:
            same_study_job_ids.update(claim.job_ids)
    study_jobs = job_queries.load_study_jobs(connection, job.study_id)
    requested_party_jobs = [item for item in study_jobs if item.id not in same_study_job_ids]

    other_parties: dict[int, DisputeParty] = {}
    for claim in claims:
        if claim.study_id != job.study_id:
            party_jobs = job_queries.load_study_jobs(connection, claim.study_id)
        elif list(claim.job_ids[:1]) != [job.id]:
            party_jobs = [item for item in study_jobs if item.id in same_study_job_ids]
        else:
            continue
        if claim.study_id not in other_parties:
            other_parties[claim.study_id] = _load_party(
                connection, claim.study_id, claim.study, party_jobs
            )
    requested_party = _load_party(connection, job.study_id, job.study, requested_party_jobs)
    return [requested_party, *other_parties.values()]


def _load_conflicting_claims(
    connection: ReadConnection, job: Job, formerly_conflicting_job_ids: Sequence[int]
) -> list[_ConflictingClaim]:
    current_claims = [
        _ConflictingClaim(dispute.other_study_id, dispute.other_study, dispute.other_job_ids)
        for dispute in job.disputes
    ]
    former_claims = [
        _ConflictingClaim(other_job.study_id, other_job.study, [other_job.id])
        for other_job in job_queries.load_jobs(connection, formerly_conflicting_job_ids)
    ]
    return current_claims + former_claims


def _load_party(
    connection: ReadConnection, study_id: int, study: Study, jobs: list[Job]
) -> DisputeParty:
    """Load the reports on `jobs`, and the effect that retracting them would have."""
    offered_reports = job_queries.load_offered_reports(connection, [job.id for job in jobs])
    withdrawn_reports = job_queries.load_withdrawn_reports(connection, study_id)
    retractable_job_ids = []
    if disputed_job := next((job for job in jobs if job.disputes), None):
        retractable_jobs = dispute_resolution.find_jobs_to_retract(connection, disputed_job)
        retractable_job_ids = [job.id for job in retractable_jobs]
    return DisputeParty(
        study_id=study_id,
        study=study,
        jobs=jobs,
        offered_reports=offered_reports,
        withdrawn_reports=[report for report in withdrawn_reports if report in offered_reports],
        retractable_job_ids=retractable_job_ids,
        has_retractable_reports=bool(
            job_queries.load_offered_reports(connection, retractable_job_ids)
        ),
    )
