"""The size and age of the backlog of unfinished jobs and deliveries."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, Select, func, select

from toponode_db import schema
from toponode_db.database import Database
from toponode_db.reasons import ReasonCode, remove_peer_comment
from toponode_db.records import DeliveryState, IdentityStatus, JobState

# Counts are capped at this value, so that their cost does not grow with the queue.
MAX_BACKLOG_COUNT = 100_000
_MAX_INSPECTED_DELIVERY_COUNT = 2000  # Limits the search for a deferred delivery.

_UNFINISHED_JOB_STATES = (JobState.QUEUED, JobState.RUNNING, JobState.HELD, JobState.FAILED)
_UNFINISHED_DELIVERY_STATES = (DeliveryState.PENDING, DeliveryState.FAILED, DeliveryState.WITHHELD)


@dataclass(frozen=True)
class Backlog:
    """The jobs or deliveries that are in one state."""

    count: int  # Capped at `MAX_BACKLOG_COUNT`.
    since: datetime | None  # When the item that is next in processing order began to wait.


def load_job_backlog(database: Database) -> dict[JobState, Backlog]:
    """Return the backlog of jobs in each unfinished state."""
    query = select(schema.jobs.c.updated_at).order_by(schema.jobs.c.priority, schema.jobs.c.id)
    with database.read() as connection:
        return {
            state: _load_backlog(connection, query.where(schema.jobs.c.state == state))
            for state in _UNFINISHED_JOB_STATES
        }


def load_delivery_backlog(database: Database, destination: str) -> dict[DeliveryState, Backlog]:
    """Return the backlog of deliveries to `destination` in each unfinished state."""
    query = (
        select(schema.deliveries.c.queued_at)
        .where(schema.deliveries.c.destination == destination)
        .order_by(schema.deliveries.c.due_at)
    )
    with database.read() as connection:
        return {
            state: _load_backlog(connection, query.where(schema.deliveries.c.state == state))
            for state in _UNFINISHED_DELIVERY_STATES
        }


def count_pending_deliveries(database: Database) -> dict[str, int]:
    """Return the number of pending deliveries for each destination that has any."""
    query = (
        select(schema.deliveries.c.destination, func.count())
        .where(schema.deliveries.c.state == DeliveryState.PENDING)
        .group_by(schema.deliveries.c.destination)
    )
    with database.read() as connection:
        return dict(connection.execute(query).all())


def find_delivery_delay_reason(database: Database, destination: str) -> str | None:
    """Return the reason that an attempted delivery to `destination` is deferred or unconfirmed.

    The peer's Error Comment is removed, because it can contain a patient's name.
    """
    columns = schema.deliveries.c
    # An attempt postpones due_at, so the deliveries that are due last were attempted last.
    pending_query = (
        select(columns.reason, columns.reason_code)
        .where(columns.destination == destination, columns.state == DeliveryState.PENDING)
        .order_by(columns.due_at.desc())
        .limit(_MAX_INSPECTED_DELIVERY_COUNT)
    )
    unconfirmed_query = (
        select(columns.reason)
        .where(
            columns.destination == destination,
            columns.commitment_due_at.is_not(None),
            columns.reason > "",
        )
        .limit(1)
    )
    with database.read() as connection:
        pending_rows = connection.execute(pending_query).all()
        deferral_reasons = (
            row.reason for row in pending_rows if row.reason_code == ReasonCode.DEFERRED
        )
        reason = next(deferral_reasons, None) or connection.scalar(unconfirmed_query)
    return remove_peer_comment(reason) if reason else None


def find_disputed_jobs_with_sent_reports(database: Database) -> list[int]:
    """Return the IDs of the disputed jobs whose reports may already be at a destination."""
    has_offered_report = (
        select(schema.deliveries.c.id)
        .join_from(schema.covers, schema.reports, schema.reports.c.set_id == schema.covers.c.set_id)
        .join(schema.deliveries)
        .where(schema.covers.c.job_id == schema.jobs.c.id, schema.deliveries.c.offered)
        .exists()
    )
    query = select(schema.jobs.c.id).where(
        schema.jobs.c.trust == IdentityStatus.DISPUTED, has_offered_report
    )
    with database.read() as connection:
        return sorted(connection.scalars(query))


def _load_backlog(connection: Connection, timestamp_query: Select[datetime]) -> Backlog:
    """Count the rows of the ordered query `timestamp_query`, and read its first timestamp."""
    capped_rows = (
        timestamp_query.with_only_columns(1, maintain_column_froms=True)
        .order_by(None)
        .limit(MAX_BACKLOG_COUNT)
    )
    count_query = select(func.count()).select_from(capped_rows.subquery())
    return Backlog(
        count=connection.execute(count_query).scalar_one(),
        since=connection.scalar(timestamp_query.limit(1)),
    )
