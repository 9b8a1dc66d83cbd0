"""Decides whether two jobs contradict each other about an image and its patient."""

from collections.abc import Sequence
from typing import NamedTuple

from toponode_db.records import Conflict, IdentityStatus, JobState
from toponode_db.row_types import JobRow

# A faulty scanner can give one UID to thousands of patients. Each job or study is put in dispute
# with at most this many others, and each job is checked again before its result is stored.
MAX_CONFLICTING_PARTIES = 10


class ConflictingJob(NamedTuple):
    """Another job that contradicts a job, and the kind of contradiction."""

    job: JobRow
    conflict: Conflict


def select_conflicting_jobs(job: JobRow, candidates: Sequence[JobRow]) -> list[ConflictingJob]:
    """Return the `candidates` that conflict with `job`, at most `MAX_CONFLICTING_PARTIES`.

    Jobs that an operator has vouched for come first, so that the limit does not exclude them.
    """
    if any(_is_repeat_of(job, candidate) for candidate in candidates):
        return []  # The classified job already takes part in every dispute about this image.
    conflicting_jobs = [
        ConflictingJob(candidate, conflict)
        for candidate in candidates
        if (conflict := find_conflict(job, candidate))
    ]
    conflicting_jobs.sort(
        key=lambda conflicting: conflicting.job.identity_status is not IdentityStatus.VOUCHED
    )
    return conflicting_jobs[:MAX_CONFLICTING_PARTIES]


def find_conflict(job: JobRow, other: JobRow) -> Conflict | None:
    """Return the conflict between the images of `job` and `other`, or None if there is none."""
    if other.is_closed:
        return Conflict.RETURN if _is_resend_of_retracted(job, other) else None

    has_same_uid = job.sop_instance_uid == other.sop_instance_uid
    if job.study.has_same_patient(other.study):
        has_other_pixels = _are_both_decoded(job, other) and not _has_same_pixels(job, other)
        return Conflict.OTHER_PIXELS if has_same_uid and has_other_pixels else None

    if job.study.study_instance_uid == other.study.study_instance_uid:
        return None  # The dispute between their studies covers both jobs.
    if has_same_uid:
        return Conflict.IMAGE_UID
    are_identifying = job.has_identifying_pixels and other.has_identifying_pixels is not False
    return Conflict.PIXELS if are_identifying and _has_same_pixels(job, other) else None


def _is_repeat_of(job: JobRow, other: JobRow) -> bool:
    """Return True if `job` is an unclassified copy of `other`, a classified job of its study."""
    return (
        job.state is not JobState.DONE
        and other.state is JobState.DONE
        and not other.is_closed
        and job.study_id == other.study_id
        and job.sop_instance_uid == other.sop_instance_uid
        and job.pixel_digest == other.pixel_digest
    )


def _is_resend_of_retracted(job: JobRow, other: JobRow) -> bool:
    """Return True if `job` repeats the image of `other`, an earlier job that was retracted."""
    if other.identity_status is not IdentityStatus.RETRACTED or other.id >= job.id:
        return False
    if not job.study.has_same_patient(other.study):
        return False
    if other.pixel_digest:
        return _has_same_pixels(job, other)
    return job.sop_instance_uid == other.sop_instance_uid


def _are_both_decoded(job: JobRow, other: JobRow) -> bool:
    return bool(job.pixel_digest and other.pixel_digest)


def _has_same_pixels(job: JobRow, other: JobRow) -> bool:
    return _are_both_decoded(job, other) and job.pixel_digest == other.pixel_digest
