"""Searches the audit trail by job, patient, actor, action and time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, RowMapping, and_, or_, select, union

from toponode_db import schema
from toponode_db.audit.write import MAX_JOB_ID_RANGE_LENGTH
from toponode_db.converters import build_study_row
from toponode_db.database import Database
from toponode_db.errors import StateError
from toponode_db.pagination import (
    Condition,
    Page,
    PageCursor,
    build_column_filter,
    choose_filter_strategy,
    load_id_page,
)
from toponode_db.patient_identity import PatientIdentifier
from toponode_db.records import AuditEvent
from toponode_db.row_types import StudyRow
from toponode_db.sql_expressions import (
    build_case_insensitive_match,
    build_id_filter,
    build_time_range_conditions,
    suppress_index,
)

ACCESS_ACTIONS = ("viewed", "exported")  # The actions that record access to patient data.

_BATCH_EVENT_COUNT = 2000


@dataclass(frozen=True)
class PatientReferences:
    """The job IDs and study UIDs that identify a patient in events, which have no Patient ID."""

    job_ids: Sequence[int]
    study_uids: Sequence[str]


@dataclass(frozen=True)
class AuditFilter:
    """A filter for events. An event matches if it meets every condition that is set."""

    # Matches the events of the patient's jobs, and each list or export that showed one of them.
    patient: PatientReferences | None = None
    actors: Sequence[str] = ()
    actions: Sequence[str] = ()
    since: datetime | None = None  # Inclusive.
    before: datetime | None = None  # Exclusive.


def build_audit_event(row: RowMapping) -> AuditEvent:
    """Convert a row of the table audit_events to a record."""
    return AuditEvent(
        id=row["id"],
        at=row["at"],
        actor=row["actor"],
        action=row["action"],
        job_id=row["job_id"],
        detail=row["detail"],
        hash=row["hash"],
    )


def find_patient_studies(connection: Connection, identifier: str) -> list[StudyRow]:
    """Return the study rows of the patient with `identifier`, a Patient ID or ID^^^ISSUER.

    Letter case is ignored only if no study matches exactly. Raise `StateError` if `identifier`
    matches more than one patient.
    """
    patient_id = PatientIdentifier.parse(identifier).patient_id
    conditions = [
        build_case_insensitive_match(schema.studies.c.patient_id, text)
        for text in {identifier, patient_id}
    ]
    query = select(schema.studies).where(or_(*conditions))
    candidates = [build_study_row(row) for row in connection.execute(query)]
    matches = _select_exact_matches(candidates, identifier) or [
        row for row in candidates if row.study.patient_id.lower() == identifier.lower()
    ]
    _check_single_patient(matches)
    return matches


def find_patient(database: Database, identifier: str) -> PatientReferences | None:
    """Return the jobs and studies of the patient with `identifier`, or None if there is none.

    For a study that was merged, the jobs of the surviving study are included.
    """
    with database.read() as connection:
        study_rows = find_patient_studies(connection, identifier)
        if not study_rows:
            return None
        study_ids = [row.id for row in study_rows]
        study_ids += [row.merged_into for row in study_rows if row.merged_into]
        job_query = select(schema.jobs.c.id).where(
            build_id_filter(schema.jobs.c.study_id, study_ids)
        )
        job_ids = connection.scalars(job_query).all()
    return PatientReferences(job_ids, [row.study.study_instance_uid for row in study_rows])


def load_job_events(database: Database, job_id: int, limit: int | None = None) -> list[AuditEvent]:
    """Return a job's latest `limit` events, oldest first, without the access events."""
    query = (
        select(schema.audit_events)
        .where(
            schema.audit_events.c.job_id == job_id,
            suppress_index(schema.audit_events.c.action).not_in(ACCESS_ACTIONS),
        )
        .order_by(schema.audit_events.c.id.desc())
        .limit(limit)
    )
    with database.read() as connection:
        rows = connection.execute(query).mappings().all()
    return [build_audit_event(row) for row in reversed(rows)]


def load_event_page(
    database: Database, audit_filter: AuditFilter, cursor: PageCursor
) -> Page[AuditEvent]:
    """Return one page of the events that match `audit_filter`, newest first."""
    id_column = schema.audit_events.c.id
    with database.read() as connection:
        page = load_id_page(
            connection, id_column, _build_conditions(connection, audit_filter), cursor
        )
        query = select(schema.audit_events).where(id_column.in_(page.items))
        rows = connection.execute(query.order_by(id_column.desc())).mappings()
        return page.with_items([build_audit_event(row) for row in rows])


def iter_events(
    database: Database, audit_filter: AuditFilter, after: int = 0
) -> Iterator[AuditEvent]:
    """Yield the events that match `audit_filter` and have an ID above `after`, oldest first.

    Each batch is read in its own transaction, so a slow consumer keeps no transaction open.
    """
    id_column = schema.audit_events.c.id
    with database.read() as connection:
        conditions = _build_conditions(connection, audit_filter)
    batch_query = (
        select(schema.audit_events).where(*conditions).order_by(id_column).limit(_BATCH_EVENT_COUNT)
    )
    last_id = after
    while True:
        with database.read() as connection:
            rows = connection.execute(batch_query.where(id_column > last_id)).mappings().all()
        for row in rows:
            yield build_audit_event(row)
        if len(rows) < _BATCH_EVENT_COUNT:
            return
        last_id = rows[-1]["id"]


def _select_exact_matches(study_rows: Sequence[StudyRow], identifier: str) -> list[StudyRow]:
    patient_id, issuer = PatientIdentifier.parse(identifier)
    is_qualified = patient_id != identifier
    same_id_rows = [row for row in study_rows if row.study.patient_id == patient_id]
    # If no other issuer uses this ID, the studies without an issuer belong to the same patient.
    if is_qualified and all(row.study.issuer_of_patient_id in ("", issuer) for row in same_id_rows):
        return same_id_rows
    return [row for row in study_rows if row.study.has_patient_identifier(identifier)]


def _check_single_patient(study_rows: Sequence[StudyRow]) -> None:
    issuers = {
        row.study.issuer_of_patient_id for row in study_rows if row.study.issuer_of_patient_id
    }
    patient_ids = {row.study.patient_id for row in study_rows}
    if len(issuers) > 1 or len(patient_ids) > 1:
        identifiers = {str(row.study.patient_identifier) for row in study_rows}
        raise StateError(
            "Several patients have that Patient ID. Specify one of them: "
            + ", ".join(sorted(identifiers))
        )


def _build_conditions(connection: Connection, audit_filter: AuditFilter) -> list[Condition]:
    conditions = []
    if audit_filter.patient:
        event_ids = _load_patient_event_ids(connection, audit_filter.patient)
        conditions.append(build_id_filter(schema.audit_events.c.id, sorted(event_ids)))
    if audit_filter.actors or audit_filter.actions:
        conditions.append(_build_actor_and_action_condition(connection, audit_filter))
    if audit_filter.since or audit_filter.before:
        conditions.append(
            build_column_filter(
                connection,
                schema.audit_events.c.at,
                lambda column: and_(
                    *build_time_range_conditions(column, audit_filter.since, audit_filter.before)
                ),
            )
        )
    return conditions


def _build_actor_and_action_condition(
    connection: Connection, audit_filter: AuditFilter
) -> Condition:
    """Filter by both columns in one condition, because one index covers both."""
    indexed_ids = select(schema.audit_events.c.id)
    scan_conditions = []
    for column, allowed_values in (
        (schema.audit_events.c.actor, audit_filter.actors),
        (schema.audit_events.c.action, audit_filter.actions),
    ):
        if allowed_values:
            indexed_ids = indexed_ids.where(column.in_(allowed_values))
            scan_conditions.append(suppress_index(column).in_(allowed_values))
    return choose_filter_strategy(
        connection, schema.audit_events.c.id, indexed_ids, and_(*scan_conditions)
    )


def _load_patient_event_ids(connection: Connection, patient: PatientReferences) -> set[int]:
    mention_columns = schema.mentions.c
    job_id = schema.jobs.c.id
    by_job_id = select(schema.audit_events.c.id).where(
        build_id_filter(schema.audit_events.c.job_id, patient.job_ids)
    )
    starts_near_job = mention_columns.first_job_id.between(job_id - MAX_JOB_ID_RANGE_LENGTH, job_id)
    by_job_id_range = (
        select(mention_columns.event_id)
        .join(schema.jobs, starts_near_job)
        .where(build_id_filter(job_id, patient.job_ids), mention_columns.last_job_id >= job_id)
    )
    by_study_uid = select(mention_columns.event_id).where(
        mention_columns.study_instance_uid.in_(patient.study_uids)
    )
    return set(connection.scalars(union(by_job_id, by_job_id_range, by_study_uid)))
