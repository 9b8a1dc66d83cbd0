"""Lets a worker claim jobs, and records the outcome of each: done, skipped, held or failed.

Each function that takes a `Lease` to end a job raises `LeaseLostError` if the job has been
erased or no longer has that lease's token.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import Connection, bindparam, select, update

from toponode_db import audit, schema
from toponode_db.converters import build_result, serialize_result
from toponode_db.database import Database, Transaction
from toponode_db.errors import LeaseLostError
from toponode_db.queue import dispute_detection, report_sets
from toponode_db.queue.dispute_detection import DisputeReasons
from toponode_db.queue.row_queries import (
    find_job_row,
    load_dispute_rows,
    load_job_row,
    load_job_rows,
)
from toponode_db.queue.transitions import JobColumns, request_review, set_job_state, update_job
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import JobState, Lease, Pixels, ReportSetState, Result, ResultKind
from toponode_db.row_types import JobRow
from toponode_db.rules.dispute_status import needs_hold, select_job_disputes
from toponode_db.sql_expressions import insert_row
from toponode_db.stats import daily_counters
from toponode_db.stats.label_pair import LabelPair, encode_disagreement

MAX_ATTEMPTS = 5
DEFAULT_LEASE_DURATION = timedelta(minutes=1)  # The default duration of a lease on a job.

_ACTOR = "worker"
_IS_ACTIVE_RESULT = (schema.results.c.job_id == bindparam("job")) & (
    schema.results.c.role != ResultKind.SUPERSEDED
)
_SELECT_ACTIVE_RESULTS = select(schema.results).where(_IS_ACTIVE_RESULT)
_SUPERSEDE_RESULTS = (
    update(schema.results).where(_IS_ACTIVE_RESULT).values(role=ResultKind.SUPERSEDED)
)
_SELECT_NEXT_JOBS = (
    select(*schema.jobs.c["id", "attempts"])
    .where(schema.jobs.c.state == JobState.QUEUED)
    .order_by(schema.jobs.c.priority, schema.jobs.c.id)
    .limit(bindparam("limit"))
)
_LOCK_NEXT_JOBS = _SELECT_NEXT_JOBS.with_for_update(skip_locked=True, of=schema.jobs)
_SELECT_UNCHECKED_JOB = (
    select(*schema.jobs.c["id", "pixel_checks_left"])
    .where(schema.jobs.c.pixel_checks_left >= 0)
    .limit(1)
)


@dataclass(frozen=True)
class JobOutcome:
    """The state in which a worker's attempt has left a job."""

    state: JobState
    reason: Reason | None
    disputed: DisputeReasons  # The jobs that became disputed because of this job's pixels.


def get_lease_token_prefix(worker_id: str) -> str:
    """Return the text with which every lease token of `worker_id` starts."""
    return f"{worker_id}/"


def find_next_job_id(connection: Connection) -> int | None:
    """Return the ID of the job that a worker would claim next, or None if none is queued."""
    job_id: int | None = connection.scalar(_SELECT_NEXT_JOBS, {"limit": 1})
    return job_id


def claim_jobs(
    database: Database,
    limit: int = 1,
    lease_duration: timedelta = DEFAULT_LEASE_DURATION,
    worker_id: str = "",
) -> list[Lease]:
    """Lease up to `limit` queued jobs to `worker_id`, and mark them as running.

    If any of them has been attempted before, only the first is leased, so that an image that
    crashes the worker cannot fail other jobs with it.
    """
    with database.read() as connection:  # An idle worker must not take the write lock.
        if find_next_job_id(connection) is None:
            return []
    with database.write() as transaction:
        rows = transaction.connection.execute(_LOCK_NEXT_JOBS, {"limit": limit}).all()
        if any(row.attempts for row in rows):
            rows = rows[:1]
        leases = []
        for row in rows:
            token = get_lease_token_prefix(worker_id) + uuid.uuid4().hex
            # Count the attempt now, or an image that crashes the worker would be retried forever.
            lease = Lease(job_id=row.id, attempt=row.attempts + 1, token=token)
            set_job_state(
                transaction,
                _ACTOR,
                lease.job_id,
                JobState.RUNNING,
                attempts=lease.attempt,
                lease_token=lease.token,
                lease_expires_at=transaction.now + lease_duration,
            )
            leases.append(lease)
        return leases


def renew_leases(database: Database, leases: Sequence[Lease], lease_duration: timedelta) -> None:
    """Extend `leases`, for a healthy worker that cannot store its results yet."""
    statement = update(schema.jobs).where(
        schema.jobs.c.id.in_([lease.job_id for lease in leases]),
        schema.jobs.c.lease_token.in_([lease.token for lease in leases]),
    )
    with database.write() as transaction:
        expires_at = transaction.now + lease_duration
        transaction.connection.execute(statement, {"lease_expires_at": expires_at})


def finish_job(
    database: Database,
    lease: Lease,
    pixels: Pixels,
    result: Result,
    shadow_result: Result | None = None,
) -> JobOutcome:
    """Store the results of a job, and mark it as done.

    The results are discarded if a dispute requires holding the job, or if another job of its study
    has classified the same pixels.
    """
    with database.write() as transaction:
        connection = transaction.connection
        job = _load_leased_job(connection, lease)
        dispute_reasons = _record_pixels(transaction, job.id, pixels)
        reason: Reason | None = None
        if _is_held_by_dispute(connection, job):
            state, reason = JobState.HELD, create_reason(ReasonCode.DISPUTED)
        elif duplicate := _find_classified_duplicate(connection, job.study_id, pixels.digest):
            state, reason = (
                JobState.SKIPPED,
                create_reason(ReasonCode.SAME_PIXELS, job=duplicate.id),
            )
        else:
            _store_results(transaction, job, result, shadow_result)
            state = JobState.DONE
            if result.reason:
                reason = create_reason(ReasonCode.NOT_ASSESSED, result.reason)
        set_job_state(transaction, _ACTOR, job.id, state, reason)
        return JobOutcome(state, reason, dispute_reasons)


def skip_job(database: Database, lease: Lease, pixels: Pixels, reason: Reason) -> JobOutcome:
    """Mark a job as skipped for `reason`, or as held if its pixels put it in a dispute."""
    with database.write() as transaction:
        job = _load_leased_job(transaction.connection, lease)
        dispute_reasons = _record_pixels(transaction, job.id, pixels)
        state = JobState.SKIPPED
        if _is_held_by_dispute(transaction.connection, job):
            state, reason = JobState.HELD, create_reason(ReasonCode.DISPUTED)
        set_job_state(transaction, _ACTOR, job.id, state, reason)
        return JobOutcome(state, reason, dispute_reasons)


def fail_job(database: Database, lease: Lease, reason: Reason, view: str | None = None) -> None:
    """Mark a job as failed for `reason`. `view` is the image's view, if that is known."""
    with database.write() as transaction:
        job = _load_leased_job(transaction.connection, lease)
        set_job_state(transaction, _ACTOR, job.id, JobState.FAILED, reason, view=view)


def clear_verdict(transaction: Transaction, job: JobRow) -> bool:
    """Remove the job's verdict from the filter columns and the daily counters.

    Return False if the job has no result. The rows in `results` remain.
    """
    rows = transaction.connection.execute(_SELECT_ACTIVE_RESULTS, {"job": job.id})
    rows_by_role = {row.role: row for row in rows}
    if not rows_by_role:
        return False
    primary_row = rows_by_role[ResultKind.PRIMARY]
    shadow_row = rows_by_role.get(ResultKind.SHADOW)
    shadow_result = build_result(shadow_row) if shadow_row else None
    daily_counters.subtract_result(
        transaction, job.scanner, build_result(primary_row), shadow_result, primary_row.created_at
    )
    update_job(transaction, job.id, verdict=None, bundle_checksum=None, disagreement=None)
    return True


def claim_pixel_check(database: Database) -> int | None:
    """Return the ID of a held job whose pixels have not been compared yet, and count the attempt.

    Return None if there is none, or if the next such job has used all of its attempts.
    """
    with database.read() as connection:  # An idle worker must not take the write lock.
        if connection.execute(_SELECT_UNCHECKED_JOB).first() is None:
            return None
    with database.write() as transaction:
        row = transaction.connection.execute(_SELECT_UNCHECKED_JOB).first()
        if row is None:
            return None
        job_id: int = row.id
        if row.pixel_checks_left == 0:
            _end_pixel_check(transaction, job_id)
            return None
        update_job(transaction, job_id, pixel_checks_left=row.pixel_checks_left - 1)
        return job_id


def finish_pixel_check(database: Database, job_id: int, pixels: Pixels | None) -> DisputeReasons:
    """Record the pixels of a held job, and return the jobs that become disputed as a result.

    `pixels` is None if the image cannot be decoded, and then causes no dispute.
    """
    with database.write() as transaction:
        job_exists = _end_pixel_check(transaction, job_id)
        if not job_exists or pixels is None:
            return {}
        return _record_pixels(transaction, job_id, pixels)


def _end_pixel_check(transaction: Transaction, job_id: int) -> bool:
    """End the job's pixel check and request a study review. Return False if the job was erased."""
    if not update_job(transaction, job_id, pixel_checks_left=None):
        return False
    request_review(transaction, load_job_row(transaction.connection, job_id).study_id)
    return True


def _load_leased_job(connection: Connection, lease: Lease) -> JobRow:
    job = find_job_row(connection, lease.job_id)
    if job is None or job.lease_token != lease.token:
        raise LeaseLostError(f"This worker no longer holds the lease on job {lease.job_id}.")
    return job


def _record_pixels(transaction: Transaction, job_id: int, pixels: Pixels) -> DisputeReasons:
    """Store the job's pixel digest and view, and open the disputes that the digest reveals."""
    update_job(
        transaction,
        job_id,
        pixel_digest=pixels.digest,
        has_telling_pixels=pixels.is_identifying,
        view=pixels.view,
    )
    return dispute_detection.check_job(transaction, _ACTOR, job_id)


def _is_held_by_dispute(connection: Connection, job: JobRow) -> bool:
    return needs_hold(select_job_disputes(job.id, load_dispute_rows(connection, job.study_id)))


def _find_classified_duplicate(
    connection: Connection, study_id: int, pixel_digest: str
) -> JobRow | None:
    """Return the study's first job that is done, is not closed, and has `pixel_digest`."""
    for job in load_job_rows(connection, study_id):
        if job.state is JobState.DONE and job.pixel_digest == pixel_digest and not job.is_closed:
            return job
    return None


def _store_results(
    transaction: Transaction, job: JobRow, result: Result, shadow_result: Result | None
) -> None:
    had_result = clear_verdict(transaction, job)
    if had_result:
        _supersede_results(transaction, job)
    _insert_result(transaction, job.id, ResultKind.PRIMARY, result)
    columns: JobColumns = {"verdict": result.verdict, "bundle_checksum": result.bundle_checksum}
    if shadow_result:
        _insert_result(transaction, job.id, ResultKind.SHADOW, shadow_result)
        if shadow_result.verdict != result.verdict:
            columns["disagreement"] = encode_disagreement(
                result.bundle_checksum,
                shadow_result.bundle_checksum,
                LabelPair(result.verdict, shadow_result.verdict),
            )
    update_job(transaction, job.id, **columns)
    daily_counters.add_result(transaction, job.scanner, result, shadow_result)


def _supersede_results(transaction: Transaction, job: JobRow) -> None:
    """Supersede the job's results, and mark the current report sets that cover it as replaced."""
    transaction.connection.execute(_SUPERSEDE_RESULTS, {"job": job.id})
    current_set_ids = [
        stored.report_set.id
        for stored in report_sets.load_stored_sets(transaction.connection, job.study_id)
        if job.id in stored.job_ids and stored.report_set.state is ReportSetState.CURRENT
    ]
    report_sets.mark_replaced(transaction, _ACTOR, current_set_ids)


def _insert_result(transaction: Transaction, job_id: int, role: ResultKind, result: Result) -> None:
    values = serialize_result(result) | {"role": role}
    # The attention map is omitted from the audit event, which can never be deleted.
    detail = values | {"attention": None}
    audit.record_event(transaction, _ACTOR, "result", job_id, **detail)
    insert_row(transaction, schema.results, job_id=job_id, created_at=transaction.now, **values)
