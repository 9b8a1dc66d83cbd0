"""Pure functions that derive a study's result from its jobs, and compare it with its reports."""

from collections.abc import Sequence

from toponode.reports.report_input import StudyResult
from toponode_db.queue.report_sets import StoredSet
from toponode_db.records import TRUSTED_STATUSES, Job
from toponode_model.enums import Verdict, View


def get_bundle_fingerprint(job: Job) -> str:
    """Return the fingerprint of the bundle that classified `job`.

    The fingerprint also changes when the bundle gains or loses a validation.
    """
    assert job.result
    return job.result.fingerprint


def select_counted_jobs(jobs: Sequence[Job], bundle_fingerprint: str | None = None) -> list[Job]:
    """Return the jobs that the study's result is based on.

    A job is omitted if another bundle classified it and retention has removed its image, because it
    cannot be classified again. `bundle_fingerprint` defaults to that of the newest result.
    """
    eligible_jobs = [job for job in jobs if job.counts_toward_study]
    if not eligible_jobs:
        return []
    newest_job = max(eligible_jobs, key=lambda job: job.updated_at)
    fingerprint = bundle_fingerprint or get_bundle_fingerprint(newest_job)
    return [
        job for job in eligible_jobs if job.has_image or get_bundle_fingerprint(job) == fingerprint
    ]


def deduplicate_by_pixels(jobs: Sequence[Job]) -> list[Job]:
    """Return the first job for each pixel digest. A patient merge can create duplicates."""
    first_jobs: dict[str | None, Job] = {}
    for job in jobs:
        first_jobs.setdefault(job.pixel_digest, job)
    return list(first_jobs.values())


def compute_study_result(jobs: Sequence[Job], counted_jobs: Sequence[Job]) -> StudyResult:
    """Combine the results of `counted_jobs`, and count the images of `jobs` without a verdict."""
    results = [job.result for job in deduplicate_by_pixels(counted_jobs) if job.result]
    return StudyResult(results, _count_missing_verdicts(jobs, counted_jobs))


def _count_missing_verdicts(jobs: Sequence[Job], counted_jobs: Sequence[Job]) -> int:
    """Count the distinct frontal topograms without a verdict. An unknown view counts as frontal."""
    seen_keys: set[str | None] = set()
    for job in counted_jobs:
        if job.result and job.result.verdict != Verdict.NOT_ASSESSED:
            seen_keys |= _get_image_keys(job)
    missing_count = 0
    for job in jobs:
        if (
            job.view not in (None, View.FRONTAL)
            or job.identity_status not in TRUSTED_STATUSES
            or job.is_verdict_unnecessary
        ):
            continue
        if seen_keys.isdisjoint(_get_image_keys(job)):
            missing_count += 1
        seen_keys |= _get_image_keys(job)
    return missing_count


def _get_image_keys(job: Job) -> set[str | None]:
    """Return the values by which another job is recognized as the same image."""
    return {job.sop_instance_uid, job.pixel_digest} - {None}


def would_drop_positive_result(jobs: Sequence[Job], study_result: StudyResult) -> bool:
    """Return True if `study_result` is not positive although one of `jobs` has a positive result.

    This occurs if retention removed that job's image before the bundle changed. A result of an
    unvalidated bundle is ignored if `study_result` is validated.
    """
    if study_result.verdict is Verdict.POLYP_FOUND:
        return False
    job_results = [job.result for job in jobs if job.counts_toward_study and job.result]
    return any(
        result.verdict == Verdict.POLYP_FOUND
        for result in job_results
        if result.validated or not study_result.is_validated
    )


def is_already_reported(
    current_sets: Sequence[StoredSet], counted_jobs: Sequence[Job], study_result: StudyResult
) -> bool:
    """Return True if `current_sets` state `study_result`, and cover only jobs that still count."""
    covered_job_ids = {job_id for stored_set in current_sets for job_id in stored_set.job_ids}
    counted_job_ids = {job.id for job in counted_jobs}
    # Release 0.1.0 made one set for each image, and stated no result for the study.
    if current_sets and all(stored_set.report_set.is_legacy for stored_set in current_sets):
        return covered_job_ids == counted_job_ids
    has_mixed_bundles = len({get_bundle_fingerprint(job) for job in counted_jobs}) > 1
    if len(current_sets) != 1 or not covered_job_ids <= counted_job_ids or has_mixed_bundles:
        return False
    report_set = current_sets[0].report_set
    return (
        report_set.verdict == study_result.verdict
        and report_set.size == study_result.size
        and report_set.is_incomplete == study_result.is_incomplete
    )
