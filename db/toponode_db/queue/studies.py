"""Maintains the table `studies`: the counts of received objects, and the patient details.

A study row stands for one Study Instance UID under one patient, so the same UID under two patients
has two rows.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, bindparam, exists, select, update

from toponode_db import audit, schema
from toponode_db.converters import build_study_row, serialize_patient_details, serialize_study
from toponode_db.database import Database, Transaction
from toponode_db.queue import delivery_planning
from toponode_db.queue.row_queries import load_job_ids, load_study_row
from toponode_db.queue.transitions import request_immediate_review, request_review
from toponode_db.reasons import ReasonCode
from toponode_db.records import ACTIVE_JOB_STATES, IdentityStatus, Study
from toponode_db.row_types import StudyRow
from toponode_db.rules.patient_details import decide_patient_details
from toponode_db.sql_expressions import insert_row, suppress_index

UPDATE_STUDY = update(schema.studies).where(schema.studies.c.id == bindparam("study"))

_SELECT_BY_UID_AND_PATIENT_ID = (
    select(schema.studies)
    .where(schema.studies.c.study_instance_uid == bindparam("uid"))
    .where(schema.studies.c.patient_id == bindparam("patient"))
    .order_by(schema.studies.c.id)
)
_ADD_COUNTS = UPDATE_STUDY.values(
    topograms=schema.studies.c.topograms + bindparam("topogram_count"),
    repeats=schema.studies.c.repeats + bindparam("repeat_count"),
    others=schema.studies.c.others + bindparam("other_object_count"),
)


@dataclass(frozen=True, kw_only=True)
class StudyCounts:
    """A study, with the numbers of objects that have arrived for it."""

    study: Study
    topograms: int
    repeats: int  # Topograms that were received again.
    others: int  # Objects that are not topograms, which intake drops.
    last_seen_at: datetime


def build_study_counts(study_row: StudyRow) -> StudyCounts:
    """Return the part of `study_row` that operators see."""
    return StudyCounts(
        study=study_row.study,
        topograms=study_row.topogram_count,
        repeats=study_row.repeat_count,
        others=study_row.other_object_count,
        last_seen_at=study_row.last_seen_at,
    )


def load_study_counts(database: Database, study_id: int) -> StudyCounts:
    """Return the numbers of objects that have arrived for a study."""
    with database.read() as connection:
        return build_study_counts(load_study_row(connection, study_id))


def find_or_create_study(transaction: Transaction, study: Study) -> StudyRow:
    """Return the row for the UID and the patient of `study`, inserting it if there is none.

    If that patient was merged into another under the same UID, return the surviving row.
    """
    connection = transaction.connection
    parameters = {"uid": study.study_instance_uid, "patient": study.patient_id}
    for row in connection.execute(_SELECT_BY_UID_AND_PATIENT_ID, parameters).all():
        study_row = build_study_row(row)
        if not study.has_same_patient(study_row.study):
            continue
        if study_row.merged_into:
            surviving_row = load_study_row(connection, study_row.merged_into)
            if surviving_row.study.study_instance_uid == study_row.study.study_instance_uid:
                return surviving_row
        return study_row
    study_id = insert_row(
        transaction,
        schema.studies,
        **serialize_study(study),
        topograms=0,
        repeats=0,
        others=0,
        first_seen_at=transaction.now,
        last_seen_at=transaction.now,
    )
    return load_study_row(connection, study_id)


def add_object_counts(
    transaction: Transaction,
    study_id: int,
    *,
    topogram_count: int = 0,
    repeat_count: int = 0,
    other_object_count: int = 0,
) -> None:
    """Add to the study's numbers of received objects, and mark the study as seen now."""
    parameters = {
        "study": study_id,
        "topogram_count": topogram_count,
        "repeat_count": repeat_count,
        "other_object_count": other_object_count,
        "last_seen_at": transaction.now,
    }
    transaction.connection.execute(_ADD_COUNTS, parameters)


def apply_patient_corrections(
    transaction: Transaction, actor: str, study_row: StudyRow, received: Study
) -> Study:
    """Correct the study's patient details from those of a topogram, `received`.

    Return `received` with the patient details that are now valid. A correction makes the study's
    existing reports outdated.
    """
    decision = decide_patient_details(study_row, received)
    former_digests = study_row.former_detail_digests
    # Details that came only from dropped objects have not appeared in any job or report.
    if decision.corrected_columns and study_row.topogram_count:
        former_digests |= decision.replaced_digests
        description = " and ".join(decision.corrected_columns)
        for job_id in load_job_ids(transaction.connection, study_row.id):
            audit.record_event(transaction, actor, "job.corrected", job_id, what=description)
        delivery_planning.mark_reports_outdated(transaction, actor, study_row.id)
    has_new_issuer = decision.study.issuer_of_patient_id != study_row.study.issuer_of_patient_id
    if decision.corrected_columns or has_new_issuer:
        set_patient_details(transaction, study_row.id, decision.study, former_digests)
    return decision.study


def set_patient_details(
    transaction: Transaction, study_id: int, study: Study, former_digests: Collection[str]
) -> None:
    """Copy the patient details of `study` to a study row and its jobs, and request a review.

    `former_digests` identify the details that a later topogram must not restore.
    """
    connection = transaction.connection
    details = serialize_patient_details(study)
    connection.execute(update(schema.jobs).filter_by(study_id=study_id), details)
    study_values = {"study": study_id, "former_details": sorted(former_digests), **details}
    connection.execute(UPDATE_STUDY, study_values)
    request_review(transaction, study_id)


def has_merged_study(connection: Connection, study_id: int) -> bool:
    """Return True if another patient's study has been merged into this study."""
    query = select(schema.studies.c.id).filter_by(merged_into=study_id).limit(1)
    return connection.scalar(query) is not None


def require_approval(transaction: Transaction, study_id: int, reason_code: ReasonCode) -> None:
    """Make the study's further deliveries need an operator's approval, unless they already do."""
    statement = update(schema.jobs).where(
        schema.jobs.c.study_id == study_id, schema.jobs.c.needs_approval.is_(None)
    )
    transaction.connection.execute(statement, {"needs_approval": reason_code})


def is_idle(connection: Connection, study_id: int) -> bool:
    """Return True if the study has no dispute, active job, due review or unsent report."""
    if load_study_row(connection, study_id).due_at:
        return False
    is_active = suppress_index(schema.jobs.c.state).in_(ACTIVE_JOB_STATES)
    is_disputed = suppress_index(schema.jobs.c.trust) == IdentityStatus.DISPUTED
    has_busy_job = exists().where(schema.jobs.c.study_id == study_id, is_active | is_disputed)
    if connection.scalar(select(has_busy_job)):
        return False
    return not delivery_planning.has_unsent_report(connection, study_id)


def end_position_wait(database: Database, study_instance_uid: str) -> None:
    """End a study's wait for a second position, because no more of its images will arrive."""
    query = select(schema.studies.c.id).filter_by(study_instance_uid=study_instance_uid)
    with database.write() as transaction:
        for study_id in transaction.connection.scalars(query).all():
            request_immediate_review(transaction, study_id)
