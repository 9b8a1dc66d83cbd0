"""Removes old images, reports and patient names.

Jobs, results, digests and the audit trail remain.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import batched

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Select,
    Table,
    delete,
    exists,
    select,
    union,
    update,
)

from toponode_db import audit, schema
from toponode_db.database import Database, Transaction
from toponode_db.errors import CorruptDatabaseError
from toponode_db.queue.transitions import UPDATE_DELIVERY, set_job_state
from toponode_db.reasons import ReasonCode, create_reason, remove_peer_comment
from toponode_db.records import (
    ACTIVE_JOB_STATES,
    UNSENT_STATES,
    DisputeStatus,
    IdentityStatus,
    JobState,
)
from toponode_db.sql_expressions import suppress_index

_ACTOR = "housekeeping"
_BATCH_ROW_COUNT = 20  # Short transactions keep intake from waiting for the write lock.

# A disputed job never expires, because an operator must resolve its dispute.
_SELECT_EXPIRABLE_JOB_IDS = select(schema.jobs.c.id).where(
    schema.jobs.c.state == JobState.HELD, schema.jobs.c.trust != IdentityStatus.DISPUTED
)
# The columns that keep a study row from being deleted.
_STUDY_REFERENCES = (
    schema.jobs.c.study_id,
    schema.disputes.c.study_id,
    schema.report_sets.c.study_id,
    schema.studies.c.merged_into,
)


def purge_old_files(database: Database, max_age: timedelta) -> int:
    """Remove the images and reports of done and skipped jobs older than `max_age`.

    A job is retained while its study has unfinished or recent work. Return the number of purged
    jobs.
    """
    cutoff = database.get_current_time() - max_age
    study_id = schema.jobs.c.study_id
    other_jobs = schema.jobs.alias("other")
    has_active_or_disputed_job = exists().where(
        other_jobs.c.study_id == study_id,
        suppress_index(other_jobs.c.state).in_(ACTIVE_JOB_STATES)
        | (suppress_index(other_jobs.c.trust) == IdentityStatus.DISPUTED),
    )
    has_recent_reports = exists().where(
        schema.report_sets.c.study_id == study_id, schema.report_sets.c.created_at > cutoff
    )
    is_review_due = exists().where(
        schema.studies.c.id == study_id, suppress_index(schema.studies.c.due_at).is_not(None)
    )
    query = select(schema.jobs.c.id).where(
        schema.jobs.c.blob_id > 0,  # The index on blob_id skips the jobs that were purged before.
        suppress_index(schema.jobs.c.state).in_([JobState.DONE, JobState.SKIPPED]),
        schema.jobs.c.updated_at <= cutoff,
        ~_has_recent_delivery(study_id, cutoff),
        ~has_recent_reports,
        ~is_review_due,
        ~has_active_or_disputed_job,
    )
    return len(_process_in_batches(database, query, _remove_job_files))


def redact_patient_names(database: Database, max_age: timedelta) -> int:
    """Remove the patient names of studies older than `max_age` that have no image left.

    Patient IDs and UIDs remain, because retractions and audit searches need them. A study that
    never had a job is deleted. Return the number of changed studies.
    """
    cutoff = database.get_current_time() - max_age
    study_id = schema.studies.c.id
    has_image = exists().where(
        schema.jobs.c.study_id == study_id, suppress_index(schema.jobs.c.blob_id) > 0
    )
    is_in_open_dispute = exists().where(
        schema.disputes.c.rival_study_id == study_id,
        schema.disputes.c.standing == DisputeStatus.OPEN,
    )
    query = select(study_id).where(
        schema.studies.c.last_seen_at <= cutoff,
        ~has_image,
        ~is_in_open_dispute,
        ~_has_recent_delivery(study_id, cutoff),
    )
    # Only these studies have anything left to remove, and each subquery can use an index.
    candidate_ids = union(
        select(schema.report_sets.c.study_id)
        .join(schema.reports)
        .where(schema.reports.c.blob_id > 0),
        select(study_id).where(schema.studies.c.name_key > "").correlate(None),
        select(study_id).where(schema.studies.c.topograms == 0).correlate(None),
    )
    return len(_process_in_batches(database, query, _redact_study, candidate_ids))


def schedule_expiry(database: Database, max_age: timedelta, notice_period: timedelta) -> list[int]:
    """Schedule the expiry of held jobs that will reach `max_age`, and return their IDs.

    Each expires a full `notice_period` from now, even if the node was stopped for a long time.
    """
    now = database.get_current_time()
    expires_at = now + notice_period

    def schedule_job(transaction: Transaction, job_id: int) -> None:
        hold_reason = transaction.connection.scalar(
            select(schema.jobs.c.reason).filter_by(id=job_id)
        )
        reason = create_reason(ReasonCode.EXPIRING, hold_reason, day=expires_at.astimezone())
        set_job_state(transaction, _ACTOR, job_id, JobState.HELD, reason, expires_at=expires_at)

    query = _SELECT_EXPIRABLE_JOB_IDS.where(
        schema.jobs.c.expires_at.is_(None), schema.jobs.c.updated_at <= expires_at - max_age
    )
    return _process_in_batches(database, query, schedule_job)


def expire_held_jobs(database: Database, grace_period: timedelta = timedelta()) -> list[int]:
    """Skip the held jobs that expired at least `grace_period` ago, and return their IDs.

    Their images are removed.
    """
    cutoff = database.get_current_time() - grace_period
    query = _SELECT_EXPIRABLE_JOB_IDS.where(schema.jobs.c.expires_at <= cutoff)
    return _process_in_batches(database, query, _expire_job)


def remove_blobs(transaction: Transaction, table: Table, condition: ColumnElement[bool]) -> None:
    """Delete the files of the rows that match `condition`. `table` is `jobs` or `reports`."""
    connection = transaction.connection
    blob_ids = connection.scalars(select(table.c.blob_id).where(condition)).all()
    connection.execute(update(table).where(condition).values(blob_id=None))
    connection.execute(delete(schema.blobs).where(schema.blobs.c.id.in_(blob_ids)))


def _has_recent_delivery(study_id: ColumnElement[int], cutoff: datetime) -> ColumnElement[bool]:
    """Return the condition that a delivery of the study is unsent, or was active after `cutoff`."""
    is_recent = (
        schema.deliveries.c.state.in_(UNSENT_STATES)
        | (schema.deliveries.c.commitment_due_at > cutoff)
        | (schema.deliveries.c.updated_at > cutoff)
    )
    return (
        select(schema.deliveries.c.id)
        .join_from(schema.deliveries, schema.reports)
        .join(schema.report_sets)
        .where(schema.report_sets.c.study_id == study_id, is_recent)
        .correlate(schema.jobs, schema.studies)
        .exists()
    )


def _process_in_batches(
    database: Database,
    id_query: Select[int],
    process_row: Callable[[Transaction, int], None],
    candidate_ids: CompoundSelect[int] | None = None,
) -> list[int]:
    """Call `process_row` for each ID that `id_query` selects, and return those IDs.

    The initial search is limited to `candidate_ids`, if given. It runs without the write lock, so
    each batch is checked again under the lock. A corrupt database page fails only its own batch,
    and the `CorruptDatabaseError` is raised after the last batch.
    """
    id_column = id_query.selected_columns.id
    search_query = id_query
    if candidate_ids is not None:
        search_query = id_query.where(id_column.in_(candidate_ids))
    with database.read() as connection:
        row_ids = connection.scalars(search_query).all()
    processed_ids = []
    corruption_error = None
    for batch in batched(row_ids, _BATCH_ROW_COUNT, strict=False):
        try:
            with database.write() as transaction:
                batch_query = id_query.where(id_column.in_(batch))
                for row_id in transaction.connection.scalars(batch_query).all():
                    process_row(transaction, row_id)
                    processed_ids.append(row_id)
        except CorruptDatabaseError as error:
            corruption_error = error
    if corruption_error:
        raise corruption_error
    return processed_ids


def _expire_job(transaction: Transaction, job_id: int) -> None:
    set_job_state(transaction, _ACTOR, job_id, JobState.SKIPPED, create_reason(ReasonCode.EXPIRED))
    _remove_job_files(transaction, job_id)


def _remove_job_files(transaction: Transaction, job_id: int) -> None:
    """Delete the job's image, and the files of every report that covers the job."""
    set_ids = select(schema.covers.c.set_id).where(schema.covers.c.job_id == job_id)
    remove_blobs(transaction, schema.jobs, schema.jobs.c.id == job_id)
    remove_blobs(transaction, schema.reports, schema.reports.c.set_id.in_(set_ids))
    audit.record_event(transaction, _ACTOR, "job.purged", job_id)


def _redact_study(transaction: Transaction, study_id: int) -> None:
    """Remove everything that can contain the patient's name, and delete an unreferenced study."""
    connection = transaction.connection
    set_ids = select(schema.report_sets.c.id).filter_by(study_id=study_id)
    is_study_report = schema.reports.c.set_id.in_(set_ids)
    # A rejection note can have been built after the study's other files were purged.
    remove_blobs(transaction, schema.reports, is_study_report)

    reasons_query = (
        select(*schema.deliveries.c["id", "reason"])
        .join(schema.reports)
        .where(is_study_report, schema.deliveries.c.reason > "")
    )
    for delivery_id, reason in connection.execute(reasons_query).all():
        values = {"delivery": delivery_id, "reason": remove_peer_comment(reason)}
        connection.execute(UPDATE_DELIVERY, values)

    empty_name = {"patient_name": "", "name_key": ""}
    connection.execute(update(schema.jobs).filter_by(study_id=study_id), empty_name)
    connection.execute(update(schema.studies).filter_by(id=study_id), empty_name)
    is_referenced = any(
        connection.scalar(select(column).where(column == study_id).limit(1))
        for column in _STUDY_REFERENCES
    )
    if not is_referenced:
        connection.execute(delete(schema.studies).filter_by(id=study_id, merged_into=None))
