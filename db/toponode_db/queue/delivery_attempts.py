"""Gives a delivery worker its next due delivery, and records the outcome of each attempt."""

from datetime import datetime, timedelta

from sqlalchemy import Connection, bindparam, func, select, update

from toponode_db import schema
from toponode_db.converters import serialize_reason
from toponode_db.database import Database
from toponode_db.queue import delivery_planning, job_queries
from toponode_db.queue.transitions import (
    UPDATE_DELIVERY,
    DeliveryColumns,
    request_review,
    set_delivery_state,
)
from toponode_db.queue.withdrawal_notices import find_retracted_reports
from toponode_db.reasons import Reason, append_peer_comment
from toponode_db.records import DELIVERED_STATES, DeliveryState, DueDelivery, Report
from toponode_db.report_kind import ReportKind
from toponode_db.rules.routing_context import build_routing_context
from toponode_db.sql_expressions import suppress_index
from toponode_db.stats import daily_counters

_ACTOR = "courier"

_IS_PENDING = schema.deliveries.c.state == DeliveryState.PENDING
_IS_PENDING_FOR_DESTINATION = (
    schema.deliveries.c.destination == bindparam("destination_name")
) & _IS_PENDING
_SELECT_NEXT_DUE_TIME = select(func.min(schema.deliveries.c.due_at)).where(
    _IS_PENDING_FOR_DESTINATION
)
_SELECT_DUE_DELIVERY = (
    select(
        *schema.deliveries.c["id", "attempts", "queued_at", "report_id"],
        *schema.reports.c["set_id", "kind"],
        schema.report_sets.c.study_id,
    )
    .join_from(schema.deliveries, schema.reports)
    .join(schema.report_sets)
    .where(
        _IS_PENDING_FOR_DESTINATION,
        schema.deliveries.c.due_at <= bindparam("now"),
        suppress_index(schema.reports.c.blob_id) > 0,
    )
    .order_by(schema.deliveries.c.due_at, schema.deliveries.c.id)
    .limit(1)
)
_SELECT_LAST_REJECTION_NOTE_DUE_TIME = (
    select(func.max(schema.deliveries.c.due_at))
    .join_from(schema.deliveries, schema.reports)
    .join(schema.report_sets)
    .where(_IS_PENDING_FOR_DESTINATION, schema.report_sets.c.study_id == bindparam("study"))
    .where(schema.reports.c.kind.in_((ReportKind.KO, ReportKind.KO_DEIDENTIFIED)))
)
_UPDATE_PENDING_DELIVERY = UPDATE_DELIVERY.where(_IS_PENDING)
_SELECT_DELIVERY_STATE = select(*schema.deliveries.c["state", "reason_code", "sends"]).where(
    schema.deliveries.c.id == bindparam("delivery")
)


def find_due_delivery(database: Database, destination: str) -> DueDelivery | None:
    """Return the delivery to `destination` that has been due longest, or None if none is due."""
    with database.read() as connection:
        parameters = {"destination_name": destination, "now": database.get_current_time()}
        row = connection.execute(_SELECT_DUE_DELIVERY, parameters).first()
        if row is None:
            return None
        routing_rows = delivery_planning.load_routing_rows(connection, row.set_id)
    covered_jobs = routing_rows.covered_jobs
    return DueDelivery(
        delivery_id=row.id,
        study_id=row.study_id,
        set_id=row.set_id,
        job_ids=tuple(job.id for job in covered_jobs),
        attempts=row.attempts,
        queued_at=row.queued_at,
        received_at=max(job.received_at for job in covered_jobs),
        routing_context=build_routing_context(routing_rows),
        report_id=row.report_id,
        kind=ReportKind(row.kind),
    )


def find_next_due_time(database: Database, destination: str) -> datetime | None:
    """Return when the first pending delivery to `destination` is due, or None if there is none."""
    with database.read() as connection:
        parameters = {"destination_name": destination}
        due_at: datetime | None = connection.scalar(_SELECT_NEXT_DUE_TIME, parameters)
        return due_at


def defer_behind_rejection_notes(
    database: Database, delivery: DueDelivery, destination: str
) -> bool:
    """Make a withdrawal notice due after its study's pending rejection notes to `destination`.

    Return False if there is no such note, so that the notice can be sent now.
    """
    parameters = {"destination_name": destination, "study": delivery.study_id}
    with database.write() as transaction:
        connection = transaction.connection
        last_due_at = connection.scalar(_SELECT_LAST_REJECTION_NOTE_DUE_TIME, parameters)
        if last_due_at is None:
            return False
        due_at = last_due_at + timedelta(milliseconds=1)
        connection.execute(UPDATE_DELIVERY, {"delivery": delivery.delivery_id, "due_at": due_at})
        return True


def load_due_report(database: Database, delivery: DueDelivery) -> Report | None:
    """Return the report to send, or None if it has been erased.

    Raise `CorruptBlobError` if its stored file is corrupt.
    """
    with database.read() as connection:
        return job_queries.load_report(connection, delivery.report_id)


def mark_send_started(database: Database, delivery: DueDelivery) -> bool:
    """Record that sending starts, so that a retraction lists the report even if sending fails.

    Return False if the delivery is no longer pending, in which case it must not be sent.
    """
    values = {"delivery": delivery.delivery_id, "offered": True}
    with database.write() as transaction:
        return transaction.connection.execute(_UPDATE_PENDING_DELIVERY, values).rowcount > 0


def record_attempt(
    database: Database,
    delivery: DueDelivery,
    state: DeliveryState,
    reason: Reason | None = None,
    retry_delay: timedelta = timedelta(),
    peer_comment: str = "",
    *,
    request_commitment: bool = False,
) -> None:
    """Record that an attempt has left `delivery` in `state`.

    A delivery that remains pending is due again after `retry_delay`, and is audited only if its
    reason code has changed. `peer_comment` is appended to the stored reason. With
    `request_commitment`, a sent report becomes due for storage commitment.
    """
    delivery_id = delivery.delivery_id
    with database.write() as transaction:
        connection = transaction.connection
        stored = connection.execute(_SELECT_DELIVERY_STATE, {"delivery": delivery_id}).first()
        if stored is None or not _is_outcome_applicable(DeliveryState(stored.state), state):
            return
        columns: DeliveryColumns = {
            "attempts": delivery.attempts + 1,
            "due_at": transaction.now + retry_delay,
        }
        if stored.state == state and (reason is None or stored.reason_code == reason.code):
            values = {"delivery": delivery_id, **columns}
            if reason:
                values["reason"] = append_peer_comment(reason.text, peer_comment)
            connection.execute(UPDATE_DELIVERY, values)
            return

        if state is DeliveryState.SENT and request_commitment:
            columns["commitment_due_at"] = transaction.now
            columns["commitment_asks"] = 0
            columns["sends"] = stored.sends + 1
        if state is DeliveryState.SENT and not delivery.kind.is_retraction:
            turnaround = transaction.now - delivery.received_at
            daily_counters.add_turnaround(transaction, turnaround.total_seconds())
        set_delivery_state(transaction, _ACTOR, delivery_id, state, reason, peer_comment, **columns)
        if _needs_review(connection, delivery, state):
            request_review(transaction, delivery.study_id)


def _needs_review(connection: Connection, delivery: DueDelivery, state: DeliveryState) -> bool:
    """Return True if the study may now need a new revision or a withdrawal notice."""
    if state is DeliveryState.WITHHELD:
        return True
    # If a rejection note was queued by an earlier release or restored from a backup, its study has
    # not been reviewed since.
    if state is DeliveryState.FAILED or delivery.kind.is_rejection_note:
        retracted_reports = find_retracted_reports(connection, delivery.study_id)
        return any(not report.is_replacement_pending for report in retracted_reports)
    return False


def set_pending_reason(database: Database, destination: str, reason: Reason) -> None:
    """Give every pending delivery to `destination` the same `reason`, without attempting each."""
    statement = (
        update(schema.deliveries)
        .where(
            _IS_PENDING_FOR_DESTINATION, schema.deliveries.c.reason.is_distinct_from(reason.text)
        )
        .values(serialize_reason(reason))
    )
    with database.write() as transaction:
        transaction.connection.execute(statement, {"destination_name": destination})


def _is_outcome_applicable(stored_state: DeliveryState, outcome: DeliveryState) -> bool:
    """Return True if an attempt's `outcome` may replace the state that is stored now.

    The state can change during an attempt: the delivery may be withheld, or another delivery
    worker may take it over. Only the first successful send overrides such a change.
    """
    if stored_state is DeliveryState.PENDING:
        return True
    return outcome is DeliveryState.SENT and stored_state not in DELIVERED_STATES
