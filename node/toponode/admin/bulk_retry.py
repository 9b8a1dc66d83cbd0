"""Selects the jobs for a bulk retry: those that are failed, withheld or stranded."""

from toponode.admin.preconditions import get_unsent_retractions
from toponode.settings.schema import Settings
from toponode_db.database import Database
from toponode_db.queue.search import JobFilter, find_jobs
from toponode_db.reasons import ReasonCode
from toponode_db.records import CLOSED_STATUSES, DeliveryState, Job, JobState


def find_failed_job_ids(database: Database) -> list[int]:
    """Return the IDs of the jobs that have failed, or that have a failed delivery."""
    return [
        *_find_retryable_job_ids(database, JobFilter(states=[JobState.FAILED])),
        *_find_retryable_job_ids(database, JobFilter(delivery=DeliveryState.FAILED)),
    ]


def find_withheld_job_ids(database: Database, reason_code: ReasonCode | None) -> list[int]:
    """Return the IDs of the done jobs that have a withheld report, for `reason_code` if given."""
    job_filter = JobFilter(delivery=DeliveryState.WITHHELD, reason_code=reason_code)
    return [job.id for job in find_jobs(database, job_filter) if _has_withheld_report(job)]


def find_stranded_job_ids(database: Database, settings: Settings) -> list[int]:
    """Return the IDs of the jobs with a pending delivery to a destination not in `settings`."""
    configured_names = [destination.name for destination in settings.destinations]
    job_filter = JobFilter(delivery=DeliveryState.PENDING, excluded_destinations=configured_names)
    return _find_retryable_job_ids(database, job_filter)


def _find_retryable_job_ids(database: Database, job_filter: JobFilter) -> list[int]:
    """Apply `job_filter`, omitting retracted and merged jobs that have no retraction to send."""
    return [
        job.id
        for job in find_jobs(database, job_filter)
        if job.identity_status not in CLOSED_STATUSES or get_unsent_retractions(job)
    ]


def _has_withheld_report(job: Job) -> bool:
    """Return True if `job` is done, not retracted or merged, and has a withheld SR or capture."""
    if job.identity_status in CLOSED_STATUSES or job.state is not JobState.DONE:
        return False
    return any(
        delivery.state is DeliveryState.WITHHELD and not delivery.report.is_retraction
        for delivery in job.deliveries
    )
