"""Tracks storage commitment: which sent reports to request it for, and the responses."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, bindparam, func, select, update

from toponode_db import schema
from toponode_db.converters import ColumnValues, serialize_reason
from toponode_db.database import Database
from toponode_db.queue.transitions import UPDATE_DELIVERY, set_delivery_state
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import DeliveryState

MAX_REPORTS_PER_REQUEST = 100  # The maximum number of reports in one storage commitment request.
# The maximum number of sends of a report that a destination stores, but refuses to commit.
MAX_SEND_COUNT = 3

_ACTOR = "courier"  # The stored name of the delivery worker in audit events.
_RETRY_REMEDY = "Check the destination's log, then run `toponode queue retry`."
# A missing result is not reported if the destination has committed any report within this period.
_RECENT_COMMITMENT_PERIOD = timedelta(days=1)

_WHERE_DESTINATION = schema.deliveries.c.destination == bindparam("destination_name")
_SELECT_DELIVERIES_WITH_REPORT = select(
    schema.deliveries, *schema.reports.c["kind", "sop_class_uid", "sop_instance_uid"]
).join(schema.reports)


def find_next_due_time(database: Database, destination: str) -> datetime | None:
    """Return when the next commitment request to `destination` is due, or None if none is."""
    query = select(func.min(schema.deliveries.c.commitment_due_at)).where(_WHERE_DESTINATION)
    with database.read() as connection:
        due_at: datetime | None = connection.scalar(query, {"destination_name": destination})
        return due_at


def begin_request(
    database: Database,
    destination: str,
    transaction_uid: str,
    get_retry_delay: Callable[[int], timedelta],
    timeout: timedelta,
) -> list[tuple[str, str]]:
    """Assign the due reports to a request, and return the SOP Class and Instance UID of each.

    Without a response, a report is due again after `get_retry_delay(request_count)`. A report that
    was sent more than `timeout` ago fails instead.
    """
    query = _SELECT_DELIVERIES_WITH_REPORT.where(
        _WHERE_DESTINATION, schema.deliveries.c.commitment_due_at <= database.get_current_time()
    ).limit(MAX_REPORTS_PER_REQUEST)
    references = []
    with database.write() as transaction:
        for row in transaction.connection.execute(query, {"destination_name": destination}).all():
            if transaction.now - row.updated_at > timeout:
                cause = f"{destination} did not confirm the report in {timeout.days} days."
                reason = create_reason(ReasonCode.NOT_COMMITTED, f"{cause} {_RETRY_REMEDY}")
                set_delivery_state(transaction, _ACTOR, row.id, DeliveryState.FAILED, reason)
                continue
            request_count = row.commitment_asks + 1
            values = {
                "delivery": row.id,
                "transaction_uid": transaction_uid,
                "commitment_asks": request_count,
                "commitment_due_at": transaction.now + get_retry_delay(request_count),
            }
            transaction.connection.execute(UPDATE_DELIVERY, values)
            references.append((row.sop_class_uid, row.sop_instance_uid))
    return references


def record_request_failure(
    database: Database, transaction_uid: str, cause: str, retry_delay: timedelta
) -> None:
    """Record that a request could not be sent. Its reports remain sent, and become due again."""
    statement = update(schema.deliveries).where(_build_request_condition(transaction_uid))
    with database.write() as transaction:
        values = _build_uncommitted_reason_columns(cause) | {
            "commitment_asks": 0,
            "commitment_due_at": transaction.now + retry_delay,
        }
        transaction.connection.execute(statement.values(values))


def record_request_accepted(database: Database, destination: str, transaction_uid: str) -> None:
    """Record that `destination` has accepted a request.

    Clear the reasons of the request's deliveries. A delivery that an earlier request also covered
    gets a reason that reports the missing result, unless `destination` has committed another
    report within `_RECENT_COMMITMENT_PERIOD`.
    """
    update_requested = update(schema.deliveries).where(_build_request_condition(transaction_uid))
    # The due_at of a committed delivery is the time of its commitment.
    last_commitment_query = select(func.max(schema.deliveries.c.due_at)).where(
        _WHERE_DESTINATION, schema.deliveries.c.state == DeliveryState.COMMITTED
    )
    with database.write() as transaction:
        connection = transaction.connection
        update_with_reason = update_requested.where(schema.deliveries.c.reason > "")
        connection.execute(update_with_reason.values(serialize_reason(None)))
        committed_at = connection.scalar(last_commitment_query, {"destination_name": destination})
        if not committed_at or transaction.now - committed_at > _RECENT_COMMITMENT_PERIOD:
            reason_columns = _build_uncommitted_reason_columns(
                f"{destination} accepts the commitment request, but does not answer it. "
                "Configure this node's AE title, host and port there."
            )
            update_repeated = update_requested.where(schema.deliveries.c.commitment_asks > 1)
            connection.execute(update_repeated.values(reason_columns))


def cancel_requests(database: Database, destination: str) -> None:
    """Cancel the outstanding requests to a destination whose `commitment` is now false."""
    statement = (
        update(schema.deliveries)
        .where(_WHERE_DESTINATION, schema.deliveries.c.commitment_due_at.is_not(None))
        .values(commitment_due_at=None, **serialize_reason(None))
    )
    with database.write() as transaction:
        transaction.connection.execute(statement, {"destination_name": destination})


def record_commitment_result(
    database: Database,
    transaction_uid: str,
    committed_uids: Collection[str],
    failure_codes_by_uid: Mapping[str, int],
) -> dict[DeliveryState, list[int]]:
    """Apply a storage commitment result, and return the affected job IDs by new delivery state.

    The UIDs are SOP Instance UIDs, and the codes are values of Failure Reason. A report that the
    result does not mention remains sent.
    """
    query = _SELECT_DELIVERIES_WITH_REPORT.where(_build_request_condition(transaction_uid))
    job_ids_by_state: dict[DeliveryState, list[int]] = {}
    with database.write() as transaction:
        for row in transaction.connection.execute(query).all():
            reason: Reason | None
            if row.sop_instance_uid in failure_codes_by_uid:
                failure_code = failure_codes_by_uid[row.sop_instance_uid]
                state, reason = _decide_state_after_refusal(
                    row.destination, failure_code, row.sends
                )
            elif row.sop_instance_uid in committed_uids:
                state, reason = DeliveryState.COMMITTED, None
            else:
                continue
            job_ids = set_delivery_state(
                transaction, _ACTOR, row.id, state, reason, due_at=transaction.now
            )
            job_ids_by_state.setdefault(state, []).extend(job_ids)
    return job_ids_by_state


def _decide_state_after_refusal(
    destination: str, failure_code: int, send_count: int
) -> tuple[DeliveryState, Reason]:
    """Return the new state and the reason for a report that `destination` will not commit."""
    cause = f"{destination} accepted the report, but will not commit to it (0x{failure_code:04X})."
    if send_count >= MAX_SEND_COUNT:
        return DeliveryState.FAILED, create_reason(
            ReasonCode.NOT_COMMITTED, f"{cause} {_RETRY_REMEDY}"
        )
    return DeliveryState.PENDING, create_reason(
        ReasonCode.NOT_COMMITTED, f"{cause} It will be sent again."
    )


def _build_request_condition(transaction_uid: str) -> ColumnElement[bool]:
    """Return the condition that a delivery awaits the result of the request `transaction_uid`."""
    is_sent = schema.deliveries.c.state == DeliveryState.SENT
    return (schema.deliveries.c.transaction_uid == transaction_uid) & is_sent


def _build_uncommitted_reason_columns(cause: str) -> ColumnValues:
    return serialize_reason(create_reason(ReasonCode.NOT_COMMITTED, f"Not yet committed. {cause}"))
