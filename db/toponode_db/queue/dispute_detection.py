"""Opens disputes between conflicting jobs or studies, and applies disputes to their jobs.

The functions that can make jobs disputed return `DisputeReasons`, which the caller logs.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, insert, select

from toponode_db import schema
from toponode_db.converters import build_job_row
from toponode_db.database import Transaction
from toponode_db.queue import delivery_planning, job_queries
from toponode_db.queue.row_queries import (
    load_dispute_rows,
    load_job_ids,
    load_job_row,
    load_job_rows,
    load_study_row,
)
from toponode_db.queue.transitions import (
    requeue_job,
    set_identity_status,
    set_job_state,
    update_job,
)
from toponode_db.reasons import ReasonCode, create_reason, format_dispute_reason
from toponode_db.records import ACTIVE_JOB_STATES, Conflict, DisputeStatus, JobState
from toponode_db.row_types import DisputeRow, JobRow, Party, StudyRow
from toponode_db.rules.dispute_status import (
    BLOCKING_STATUSES,
    InitialStatuses,
    decide_identity_status,
    decide_image_dispute_statuses,
    decide_state_change,
    decide_study_dispute_statuses,
    select_blocking_disputes,
    select_job_disputes,
)
from toponode_db.rules.identity_conflicts import MAX_CONFLICTING_PARTIES, select_conflicting_jobs

# Limits the attempts to decode a held image, so that the image cannot crash the worker forever.
MAX_PIXEL_CHECK_ATTEMPTS = 3

# Maps the ID of each job that has just become disputed to the reason.
type DisputeReasons = dict[int, str]

_SELECT_STUDY_IDS_WITH_SAME_UID = (
    select(schema.studies.c.id)
    .where(schema.studies.c.study_instance_uid == bindparam("uid"))
    .where(schema.studies.c.id != bindparam("study"), schema.studies.c.merged_into.is_(None))
    .order_by(schema.studies.c.id)
)
_SELECT_STUDY_IDS_WITH_NONBLOCKING_DISPUTE = select(schema.disputes.c.study_id).where(
    schema.disputes.c.standing.not_in(BLOCKING_STATUSES)
)
_SELECT_JOBS_WITH_SAME_IMAGE = (
    select(schema.jobs)
    .where(
        (schema.jobs.c.sop_instance_uid == bindparam("uid"))
        | (schema.jobs.c.pixel_digest == bindparam("pixels"))
    )
    .where(schema.jobs.c.id != bindparam("job"), schema.jobs.c.study_instance_uid != "")
    .order_by(schema.jobs.c.id)
)


def check_study(transaction: Transaction, actor: str, study_row: StudyRow) -> DisputeReasons:
    """Put a study in dispute with the studies that have its UID under another patient."""
    changed_study_ids = _open_study_disputes(transaction.connection, study_row)
    return _apply_to_disputed_studies(transaction, actor, changed_study_ids)


def check_job(transaction: Transaction, actor: str, job_id: int) -> DisputeReasons:
    """Open the disputes that a job causes by its UIDs and, if it has one, by its pixel digest."""
    connection = transaction.connection
    job = load_job_row(connection, job_id)
    # An object has no Study Instance UID if it was truncated before it identified its study.
    if not job.study.study_instance_uid or job.is_closed:
        return {}
    study_ids = {job.study_id}
    study_ids |= _open_study_disputes(connection, load_study_row(connection, job.study_id))
    study_ids |= _open_image_disputes(connection, job)
    return _apply_to_disputed_studies(transaction, actor, study_ids)


def apply_disputes(transaction: Transaction, actor: str, study_id: int) -> DisputeReasons:
    """Make the identity status and the state of a study's jobs agree with its dispute rows."""
    study_disputes = load_dispute_rows(transaction.connection, study_id)
    dispute_reasons: DisputeReasons = {}
    for job in load_job_rows(transaction.connection, study_id):
        if job.is_closed:
            continue
        job_disputes = select_job_disputes(job.id, study_disputes)
        if reason := _update_identity_status(transaction, actor, job, job_disputes):
            dispute_reasons[job.id] = reason
            delivery_planning.withhold_disputed_reports(transaction, actor, study_id)
        _update_job_state(transaction, actor, job, job_disputes)
    return dispute_reasons


def _open_study_disputes(connection: Connection, study_row: StudyRow) -> set[int]:
    """Open the study's missing disputes about its UID, and return the IDs of their studies."""
    changed_study_ids: set[int] = set()
    for other_study_id in _find_conflicting_study_ids(connection, study_row):
        earlier = Party(min(study_row.id, other_study_id))
        later = Party(max(study_row.id, other_study_id))
        if _has_dispute(load_dispute_rows(connection, earlier.study_id), earlier, later):
            continue
        statuses = decide_study_dispute_statuses(
            load_job_rows(connection, earlier.study_id), load_job_rows(connection, later.study_id)
        )
        _insert_dispute(connection, Conflict.STUDY_UID, earlier, later, statuses)
        changed_study_ids |= {study_row.id, other_study_id}
    return changed_study_ids


def _find_conflicting_study_ids(connection: Connection, study_row: StudyRow) -> Sequence[int]:
    """Return the other unmerged studies with the same UID.

    Beyond `MAX_CONFLICTING_PARTIES`, a study is included only if it has a dispute row whose status
    is not in `BLOCKING_STATUSES`.
    """
    study_instance_uid = study_row.study.study_instance_uid
    if study_row.merged_into or not study_instance_uid:
        return []
    parameters = {"uid": study_instance_uid, "study": study_row.id}
    study_ids = connection.scalars(_SELECT_STUDY_IDS_WITH_SAME_UID, parameters).all()
    if len(study_ids) <= MAX_CONFLICTING_PARTIES:
        return study_ids
    nonblocking_study_ids = set(connection.scalars(_SELECT_STUDY_IDS_WITH_NONBLOCKING_DISPUTE))
    return [
        study_id
        for index, study_id in enumerate(study_ids)
        if index < MAX_CONFLICTING_PARTIES or study_id in nonblocking_study_ids
    ]


def _open_image_disputes(connection: Connection, job: JobRow) -> set[int]:
    """Open the job's missing disputes about its image, and return the other jobs' study IDs."""
    parameters = {"uid": job.sop_instance_uid or None, "pixels": job.pixel_digest, "job": job.id}
    rows = connection.execute(_SELECT_JOBS_WITH_SAME_IMAGE, parameters)
    candidates = [build_job_row(row) for row in rows]
    changed_study_ids = set()
    for other_job, conflict in select_conflicting_jobs(job, candidates):
        earlier_job, later_job = (job, other_job) if job.id < other_job.id else (other_job, job)
        earlier = Party(earlier_job.study_id, earlier_job.id)
        later = Party(later_job.study_id, later_job.id)
        earlier_study_disputes = load_dispute_rows(connection, earlier.study_id)
        if _has_dispute(earlier_study_disputes, earlier, later):
            continue
        existing_disputes = [
            *earlier_study_disputes,
            *load_dispute_rows(connection, later.study_id),
        ]
        statuses = decide_image_dispute_statuses(conflict, earlier, later, existing_disputes)
        _insert_dispute(connection, conflict, earlier, later, statuses)
        changed_study_ids.add(other_job.study_id)
    return changed_study_ids


def _has_dispute(rows: Sequence[DisputeRow], party: Party, other_party: Party) -> bool:
    return any(row.party == party and row.other_party == other_party for row in rows)


def _insert_dispute(
    connection: Connection,
    conflict: Conflict,
    earlier: Party,
    later: Party,
    statuses: InitialStatuses,
) -> None:
    """Insert a dispute as two rows, one for each party."""
    for party, other_party, status in (
        (earlier, later, statuses.earlier),
        (later, earlier, statuses.later),
    ):
        values = {
            "study_id": party.study_id,
            "job_id": party.job_id,
            "rival_study_id": other_party.study_id,
            "rival_job_id": other_party.job_id,
            "conflict": conflict,
            "standing": status,
            "came_later": party == later,
        }
        connection.execute(insert(schema.disputes), values)


def _apply_to_disputed_studies(
    transaction: Transaction, actor: str, study_ids: Collection[int]
) -> DisputeReasons:
    """Call `apply_disputes` for those of `study_ids` that have a dispute row."""
    dispute_reasons: DisputeReasons = {}
    for study_id in sorted(study_ids):
        if load_dispute_rows(transaction.connection, study_id):
            dispute_reasons |= apply_disputes(transaction, actor, study_id)
    return dispute_reasons


def _update_identity_status(
    transaction: Transaction, actor: str, job: JobRow, job_disputes: Sequence[DisputeRow]
) -> str | None:
    """Store the job's identity status. Return the reason if the job has just become disputed."""
    status = decide_identity_status(job_disputes)
    if status is not job.identity_status:
        reason = _explain_dispute(transaction.connection, job.id, job_disputes)
        set_identity_status(transaction, actor, job.id, status, reason)
        return reason
    if job.state in ACTIVE_JOB_STATES and (
        current_reason := _explain_dispute(transaction.connection, job.id, job_disputes)
    ):
        update_job(transaction, job.id, dispute=current_reason)
    return None


def _update_job_state(
    transaction: Transaction, actor: str, job: JobRow, job_disputes: Sequence[DisputeRow]
) -> None:
    """Hold or release the job, if its dispute rows require that."""
    new_state = decide_state_change(job, job_disputes)
    if new_state is JobState.QUEUED:
        requeue_job(transaction, actor, job.id)
    elif new_state is JobState.HELD:
        # A held image is still decoded, because its pixels may cause further disputes.
        check_count = None if job.pixel_digest else MAX_PIXEL_CHECK_ATTEMPTS
        reason = create_reason(ReasonCode.DISPUTED)
        set_job_state(transaction, actor, job.id, new_state, reason, pixel_checks_left=check_count)


def _explain_dispute(
    connection: Connection, job_id: int, job_disputes: Sequence[DisputeRow]
) -> str | None:
    """Describe the job's first blocking dispute and its remedies, or return None if it has none."""
    blocking_disputes = select_blocking_disputes(job_disputes)
    if not blocking_disputes:
        return None
    row = blocking_disputes[0]
    if row.other_party.job_id:
        other_job_ids = [row.other_party.job_id]
    else:
        other_job_ids = load_job_ids(connection, row.other_party.study_id)
    conflict_text = row.conflict.format_description(other_job_ids)
    if row.status is DisputeStatus.RETRACTED:
        conflict_text += " This party has been retracted."
    sent_reports = [
        f"{report.sop_instance_uid} to {report.destination} (job {report.job_id})"
        for report in job_queries.load_offered_reports(connection, [*other_job_ids, job_id])
        if not report.kind.is_retraction
    ]
    return format_dispute_reason(
        job_id, conflict_text, sent_reports, has_conflicting_job=bool(other_job_ids)
    )
