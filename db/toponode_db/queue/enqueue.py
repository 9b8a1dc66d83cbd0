"""Stores the topograms that intake receives, and counts the objects that it drops."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, func, select

from toponode_db import audit, schema
from toponode_db.converters import build_job_row, serialize_reason, serialize_study
from toponode_db.database import Database, Transaction
from toponode_db.errors import CorruptBlobError, CorruptDatabaseError, QueueFullError
from toponode_db.queue import dispute_detection, job_queries, retrievals, studies
from toponode_db.queue.dispute_detection import MAX_PIXEL_CHECK_ATTEMPTS, DisputeReasons
from toponode_db.queue.opt_outs import is_study_excluded
from toponode_db.queue.retrievals import Retrieval
from toponode_db.queue.row_queries import load_job_row, load_study_row
from toponode_db.queue.transitions import (
    JobColumns,
    request_review,
    requeue_job,
    set_job_state,
    update_job,
)
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import TRUSTED_STATUSES, Arrival, IdentityStatus, JobState, Study
from toponode_db.row_types import JobRow
from toponode_db.sql_expressions import insert_row
from toponode_db.stats import daily_counters

_LIVE_PRIORITY = 0
_BACKFILL_PRIORITY = 1

_SELECT_JOB_BY_DIGEST = select(schema.jobs).where(schema.jobs.c.image_digest == bindparam("digest"))
_COUNT_QUEUED_JOBS = select(func.count()).where(schema.jobs.c.state == JobState.QUEUED)
# Selects the highest job ID, and then the lowest queued ID of each priority.
_SELECT_JOB_ID_BOUNDS = select(
    select(func.max(schema.jobs.c.id)).scalar_subquery(),
    *(
        select(func.min(schema.jobs.c.id))
        .filter_by(state=JobState.QUEUED, priority=priority)
        .scalar_subquery()
        for priority in (_LIVE_PRIORITY, _BACKFILL_PRIORITY)
    ),
)


@dataclass(frozen=True)
class Enqueued:
    """The outcome of storing a topogram. A repeat is a byte-identical copy of a stored one."""

    job_id: int
    state: JobState | None  # The new job's initial state. None for a repeat, which is only counted.
    disputed: DisputeReasons  # The jobs that the topogram has made disputed.


@dataclass(frozen=True, kw_only=True)
class _Admission:
    """The values with which an arriving topogram enters the queue."""

    state: JobState
    reason: Reason | None
    priority: int = _LIVE_PRIORITY
    needs_approval: ReasonCode | None = None


def enqueue_arrival(
    database: Database,
    arrival: Arrival,
    state: JobState,
    reason: Reason | None = None,
    max_queued: int | None = None,
) -> Enqueued | None:
    """Store `arrival` as a job in `state`, or count it as a repeat if it is stored already.

    Return None, and store nothing, if its study is a test study, a de-identified copy, or an
    opted-out patient's. Raise `QueueFullError` if `max_queued` jobs are queued.
    """
    with database.write() as transaction:
        if is_study_excluded(transaction.connection, arrival.study):
            return None
        enqueued = _store_arrival(transaction, arrival, state, reason, max_queued)
    if enqueued.state is None:
        _replace_damaged_image(database, enqueued.job_id, arrival)
    return enqueued


def probe_enqueue(database: Database, arrival: Arrival, state: JobState, max_queued: int) -> None:
    """Raise the error that `enqueue_arrival` would raise for `arrival`, but store nothing."""
    with database.begin_dry_run() as transaction:
        _store_arrival(transaction, arrival, state, None, max_queued)


def record_dropped_objects(
    database: Database, counts_by_study: Mapping[Study, int]
) -> DisputeReasons:
    """Add the numbers of dropped objects to their studies, and return the newly disputed jobs.

    A dropped object causes a dispute if it names a known study under another patient.
    """
    dispute_reasons: DisputeReasons = {}
    with database.write() as transaction:
        for study, object_count in counts_by_study.items():
            if is_study_excluded(transaction.connection, study):
                continue
            study_row = studies.find_or_create_study(transaction, study)
            studies.add_object_counts(transaction, study_row.id, other_object_count=object_count)
            actor = _get_actor(study)
            dispute_reasons |= dispute_detection.check_study(transaction, actor, study_row)
    return dispute_reasons


def _get_actor(study: Study) -> str:
    """Return the audit actor for the sender of `study`."""
    return f"sender:{study.sender}"


def _store_arrival(
    transaction: Transaction,
    arrival: Arrival,
    state: JobState,
    reason: Reason | None,
    max_queued: int | None,
) -> Enqueued:
    connection = transaction.connection
    retrieval = retrievals.find_active_retrieval(transaction, arrival.study.study_instance_uid)
    admission = _decide_admission(state, reason, retrieval)
    row = connection.execute(_SELECT_JOB_BY_DIGEST, {"digest": arrival.digest}).first()
    existing_job = build_job_row(row) if row else None
    if admission.needs_approval:
        _require_approval_if_study_is_idle(transaction, arrival, existing_job)
    if existing_job:
        _record_repeat(transaction, existing_job, arrival, admission)
        return Enqueued(existing_job.id, None, {})
    if max_queued and _is_queue_full(connection, max_queued):
        raise QueueFullError(
            f"{max_queued:,} jobs are queued. Check the worker, or raise limits.queued_jobs."
        )
    return _insert_job(transaction, arrival, admission)


def _decide_admission(
    state: JobState, reason: Reason | None, retrieval: Retrieval | None
) -> _Admission:
    """Adjust intake's `state` and `reason` for a topogram that backfill may have requested."""
    if retrieval is None:
        return _Admission(state=state, reason=reason)
    if reason and reason.code is ReasonCode.NOT_COLONOGRAPHY:
        # Backfill has already selected this study, by the PACS's description of it.
        state, reason = JobState.QUEUED, None
    return _Admission(
        state=state,
        reason=reason,
        priority=_LIVE_PRIORITY if retrieval.live else _BACKFILL_PRIORITY,
        needs_approval=None if retrieval.deliver else ReasonCode.PAST_STUDY,
    )


def _require_approval_if_study_is_idle(
    transaction: Transaction, arrival: Arrival, existing_job: JobRow | None
) -> None:
    """Prevent a backfill from causing new deliveries for a finished study that arrived live."""
    if existing_job:
        study_id = existing_job.study_id
    else:
        study_id = studies.find_or_create_study(transaction, arrival.study).id
    if studies.is_idle(transaction.connection, study_id):
        studies.require_approval(transaction, study_id, ReasonCode.PAST_STUDY)


def _is_queue_full(connection: Connection, max_queued: int) -> bool:
    """Return True if at least `max_queued` jobs are queued.

    Counting is slow, so the jobs are counted only if their range of IDs is wide enough.
    """
    last_job_id, *first_ids_by_priority = connection.execute(_SELECT_JOB_ID_BOUNDS).one()
    first_job_ids = [job_id for job_id in first_ids_by_priority if job_id is not None]
    if not first_job_ids or last_job_id - min(first_job_ids) + 1 < max_queued:
        return False
    return connection.execute(_COUNT_QUEUED_JOBS).scalar_one() >= max_queued


def _insert_job(transaction: Transaction, arrival: Arrival, admission: _Admission) -> Enqueued:
    actor = _get_actor(arrival.study)
    study_row = studies.find_or_create_study(transaction, arrival.study)
    state, reason, identity_status = admission.state, admission.reason, IdentityStatus.UNQUESTIONED
    if study_row.merged_into:
        state, reason, identity_status = (
            JobState.SKIPPED,
            create_reason(ReasonCode.MERGED),
            IdentityStatus.MERGED,
        )
    study = studies.apply_patient_corrections(transaction, actor, study_row, arrival.study)
    reason_columns = serialize_reason(reason)
    job_id = insert_row(
        transaction,
        schema.jobs,
        **serialize_study(study),
        **reason_columns,
        study_id=study_row.id,
        state=state,
        priority=admission.priority,
        needs_approval=admission.needs_approval,
        sop_instance_uid=arrival.sop_instance_uid,
        scanner=arrival.scanner,
        trust=identity_status,
        blob_id=insert_row(transaction, schema.blobs, data=arrival.image),
        image_digest=arrival.digest,
        pixel_checks_left=MAX_PIXEL_CHECK_ATTEMPTS if state is JobState.HELD else None,
        received_at=transaction.now,
        updated_at=transaction.now,
    )
    studies.add_object_counts(transaction, study_row.id, topogram_count=1)
    daily_counters.increment_counter(transaction, daily_counters.RECEIVED, arrival.study.sender)
    detail = {"state": state, "digest": arrival.digest} | reason_columns
    audit.record_event(transaction, actor, "job.received", job_id, **detail)
    request_review(transaction, study_row.id)
    return Enqueued(job_id, state, dispute_detection.check_job(transaction, actor, job_id))


def _record_repeat(
    transaction: Transaction, job: JobRow, arrival: Arrival, admission: _Admission
) -> None:
    """Count a repeat of `job`, restore its removed image, and end a hold that no longer applies."""
    actor = _get_actor(arrival.study)
    columns: JobColumns = {"repeats": job.repeat_count + 1}
    if job.blob_id is None:
        columns["blob_id"] = insert_row(transaction, schema.blobs, data=arrival.image)
        columns["updated_at"] = transaction.now  # The retention period starts again.
        study_row = load_study_row(transaction.connection, job.study_id)
        if not study_row.study.patient_name:  # Retention has removed the name too.
            studies.apply_patient_corrections(transaction, actor, study_row, arrival.study)
    if arrival.study.sender not in (job.study.sender, *job.repeated_by):
        columns["repeated_by"] = [*job.repeated_by, arrival.study.sender]
        # The new sender's destinations must get the reports too.
        request_review(transaction, job.study_id)
    update_job(transaction, job.id, **columns)
    studies.add_object_counts(transaction, job.study_id, repeat_count=1)
    audit.record_event(transaction, actor, "job.repeated", job.id)

    has_hold_ended = job.state is JobState.HELD and admission.state is JobState.QUEUED
    if (
        has_hold_ended or job.reason_code == ReasonCode.EXPIRED
    ) and job.identity_status in TRUSTED_STATUSES:
        set_job_state(
            transaction,
            actor,
            job.id,
            admission.state,
            admission.reason,
            priority=admission.priority,
            needs_approval=admission.needs_approval,
        )


def _replace_damaged_image(database: Database, job_id: int, arrival: Arrival) -> None:
    """Replace the job's stored image by that of its repeat, `arrival`, if it is damaged.

    A success status for a repeat also tells the sender that the node has the image.
    """
    with suppress(CorruptBlobError):
        job_queries.load_job_image(database, job_id)
        return
    actor = _get_actor(arrival.study)
    with database.write() as transaction:
        job = load_job_row(transaction.connection, job_id)
        new_blob_id = insert_row(transaction, schema.blobs, data=arrival.image)
        update_job(transaction, job_id, blob_id=new_blob_id)
        audit.record_event(transaction, actor, "job.repaired", job_id)
        if job.reason_code == ReasonCode.DAMAGED and job.identity_status in TRUSTED_STATUSES:
            requeue_job(transaction, actor, job_id)
    # This is a separate transaction, because a blob on a damaged page may be impossible to delete.
    with suppress(CorruptDatabaseError), database.write() as transaction:
        transaction.connection.execute(delete(schema.blobs).filter_by(id=job.blob_id))
