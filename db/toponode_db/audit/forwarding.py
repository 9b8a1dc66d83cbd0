"""Tracks which audit events have been forwarded to the site's audit record repository."""

from dataclasses import dataclass

from sqlalchemy import insert, select, update

from toponode_db import schema
from toponode_db.audit.queries import build_audit_event
from toponode_db.database import Database
from toponode_db.records import AuditEvent


@dataclass(frozen=True)
class PendingEvent:
    """An event that is still to be forwarded, with the identifiers of its job.

    The identifiers are missing if the event has no job, or if the job's patient has been erased.
    """

    event: AuditEvent
    patient_id: str | None
    issuer_of_patient_id: str | None
    study_instance_uid: str | None


def load_pending_events(database: Database, limit: int) -> list[PendingEvent]:
    """Return the oldest `limit` events that have not been forwarded."""
    job_columns = schema.jobs.c["patient_id", "issuer_of_patient_id", "study_instance_uid"]
    with database.read() as connection:
        last_forwarded_id = connection.scalar(select(schema.cursors.c.event_id)) or 0
        query = (
            select(schema.audit_events, *job_columns)
            .outerjoin(schema.jobs, schema.jobs.c.id == schema.audit_events.c.job_id)
            .where(schema.audit_events.c.id > last_forwarded_id)
            .order_by(schema.audit_events.c.id)
            .limit(limit)
        )
        return [
            PendingEvent(
                event=build_audit_event(row),
                patient_id=row["patient_id"],
                issuer_of_patient_id=row["issuer_of_patient_id"],
                study_instance_uid=row["study_instance_uid"],
            )
            for row in connection.execute(query).mappings()
        ]


def mark_forwarded(database: Database, event_id: int) -> None:
    """Record that all events up to and including `event_id` have been forwarded."""
    values = {"event_id": event_id}
    with database.write() as transaction:
        if not transaction.connection.execute(update(schema.cursors), values).rowcount:
            transaction.connection.execute(insert(schema.cursors), values)
