"""Revokes the leases of a stopped or stalled worker, and reports a worker's progress.

A worker leases a job while it classifies the image, and a study while it builds the reports.
"""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, Table, select, update

from toponode_db import schema
from toponode_db.database import Database, Transaction
from toponode_db.queue import job_queries, jobs, study_review
from toponode_db.queue.transitions import set_job_state
from toponode_db.reasons import ReasonCode, create_reason
from toponode_db.records import Job, JobState

_ACTOR = "housekeeping"

_IS_RUNNING = schema.jobs.c.state == JobState.RUNNING
_SELECT_JOB_LEASES = (
    select(*schema.jobs.c["lease_token", "lease_expires_at"])
    .where(_IS_RUNNING)
    .order_by(schema.jobs.c.id)
)


def recover_leases(
    database: Database, cause: str, worker_id: str | None = None, overdue: timedelta | None = None
) -> list[Job]:
    """Revoke the leases on jobs and studies, and return the affected jobs in their new state.

    `worker_id` restricts this to one worker's leases, and `overdue` to leases that expired at
    least that long ago. A job is queued again with `cause` as its reason, or fails if it has used
    all of its attempts.
    """
    with database.write() as transaction:
        connection = transaction.connection
        job_conditions = _build_conditions(transaction, schema.jobs, worker_id, overdue)
        job_query = select(*schema.jobs.c["id", "attempts"]).where(_IS_RUNNING, *job_conditions)
        interrupted_jobs = connection.execute(job_query).all()
        for job_id, attempt_count in interrupted_jobs:
            _requeue_or_fail(transaction, job_id, attempt_count, cause)

        study_conditions = _build_conditions(transaction, schema.studies, worker_id, overdue)
        release_studies = update(schema.studies).where(study_review.IS_LEASED, *study_conditions)
        connection.execute(release_studies, study_review.NO_LEASE)
        return [job_queries.load_job(connection, job_id) for job_id, _ in interrupted_jobs]


def load_worker_progress(database: Database, worker_id: str) -> Sequence[object]:
    """Return an opaque value that changes whenever the worker makes progress.

    The value describes the worker's leases, or else the work that it should take next. It is
    empty if the worker has nothing to do.
    """
    token_prefix = jobs.get_lease_token_prefix(worker_id)
    with database.read() as connection:
        job_leases = connection.execute(_SELECT_JOB_LEASES).all()
        worker_job_leases = [row for row in job_leases if row.lease_token.startswith(token_prefix)]
        if worker_job_leases:
            return worker_job_leases
        if study_leases := study_review.load_study_leases(connection, worker_id):
            return study_leases
        # The next job counts as this worker's only if no job is running, because a worker on
        # another machine may claim it first.
        if not job_leases and (next_job_id := jobs.find_next_job_id(connection)):
            return [next_job_id]
        return study_review.load_first_due_version(
            connection, worker_id, database.get_current_time()
        )


def _build_conditions(
    transaction: Transaction, table: Table, worker_id: str | None, overdue: timedelta | None
) -> list[ColumnElement[bool]]:
    """Return the conditions that select the leases to recover in `jobs` or in `studies`."""
    conditions = []
    if overdue is not None:
        conditions.append(table.c.lease_expires_at <= transaction.now - overdue)
    if worker_id is None:
        return conditions
    if table is schema.jobs:
        conditions.append(table.c.lease_token.startswith(jobs.get_lease_token_prefix(worker_id)))
    else:
        conditions.append(table.c.lease_holder == worker_id)
    return conditions


def _requeue_or_fail(transaction: Transaction, job_id: int, attempt_count: int, cause: str) -> None:
    if attempt_count >= jobs.MAX_ATTEMPTS:
        reason = create_reason(ReasonCode.KEEPS_FAILING, cause, attempts=attempt_count, job=job_id)
        set_job_state(transaction, _ACTOR, job_id, JobState.FAILED, reason)
    else:
        set_job_state(
            transaction,
            _ACTOR,
            job_id,
            JobState.QUEUED,
            create_reason(ReasonCode.INTERRUPTED, cause),
        )
