"""Creates, restarts and withholds the deliveries of a report set."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, bindparam, select, update

from toponode_db import schema
from toponode_db.converters import (
    build_delivery_row,
    build_report_set,
    build_routing_job_row,
    build_study_delivery_row,
    get_deidentified_copies,
)
from toponode_db.database import Transaction
from toponode_db.queue.transitions import set_delivery_state
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import (
    DELIVERED_STATES,
    UNSENT_STATES,
    DeliveryState,
    IdentityStatus,
    ReportSet,
    ReportSetState,
    Route,
    Router,
    RoutingContext,
)
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import DeliveryRow, StudyDeliveryRow
from toponode_db.rules.delivery_planning import PlanMode, build_delivery_plan, needs_new_revision
from toponode_db.rules.routing_context import RoutingRows, build_routing_context
from toponode_db.sql_expressions import insert_row

_WHERE_SET_ID = schema.reports.c.set_id == bindparam("set")
_SELECT_STORED_REPORTS = select(*schema.reports.c["kind", "id"]).where(
    _WHERE_SET_ID, schema.reports.c.blob_id.is_not(None)
)
_SELECT_SET_DELIVERIES = (
    select(schema.deliveries, schema.reports.c.kind)
    .join(schema.reports)
    .where(_WHERE_SET_ID)
    .order_by("id")
)
_SELECT_SET = (
    select(schema.report_sets, schema.studies.c.patient_id)
    .join(schema.studies)
    .where(schema.report_sets.c.id == bindparam("set"))
)
_SELECT_STUDY_DELIVERIES = (
    select(
        *schema.deliveries.c["destination", "state", "reason_code", "offered", "barred"],
        *schema.reports.c["kind", "set_id"],
        schema.report_sets.c.state.label("set_state"),
    )
    .join_from(schema.deliveries, schema.reports)
    .join(schema.report_sets)
    .where(schema.report_sets.c.study_id == bindparam("study"))
)
_SELECT_ROUTING_JOBS = (
    select(
        *schema.jobs.c["id", "state", "sender", "repeated_by", "trust", "needs_approval"],
        *schema.jobs.c["pixel_digest", "received_at"],
        schema.covers.c.id.label("is_covered"),
    )
    .outerjoin(
        schema.covers,
        (schema.covers.c.job_id == schema.jobs.c.id) & (schema.covers.c.set_id == bindparam("set")),
    )
    .where(schema.jobs.c.study_id == bindparam("study"))
    .order_by(schema.jobs.c.id)
)


def load_study_deliveries(connection: Connection, study_id: int) -> list[StudyDeliveryRow]:
    """Return the deliveries of all the study's report sets, those of the oldest set first."""
    rows = connection.execute(_SELECT_STUDY_DELIVERIES, {"study": study_id})
    study_deliveries = [build_study_delivery_row(row) for row in rows]
    return sorted(study_deliveries, key=lambda delivery: delivery.set_id)


def load_routing_rows(connection: Connection, set_id: int) -> RoutingRows:
    """Return the stored values that affect the routing of a report set."""
    set_row = connection.execute(_SELECT_SET, {"set": set_id}).one()
    job_rows = connection.execute(_SELECT_ROUTING_JOBS, {"set": set_id, "study": set_row.study_id})
    return RoutingRows(
        report_set=build_report_set(set_row),
        patient_id=set_row.patient_id,
        is_validated=set_row.validated,
        may_quote=set_row.may_quote,
        deidentified_copies=get_deidentified_copies(set_row),
        study_jobs=[build_routing_job_row(row) for row in job_rows],
        study_deliveries=load_study_deliveries(connection, set_row.study_id),
    )


def load_routing_context(connection: Connection, set_id: int) -> RoutingContext:
    """Return the context from which a `Router` decides where a report set may go."""
    return build_routing_context(load_routing_rows(connection, set_id))


def plan_deliveries(
    transaction: Transaction, actor: str, set_id: int, router: Router, mode: PlanMode
) -> list[Route]:
    """Make a report set's deliveries agree with its routes, and return the routes that changed."""
    connection = transaction.connection
    report_ids_by_kind = _load_stored_report_ids(connection, set_id)
    delivery_plan = build_delivery_plan(
        router(load_routing_context(connection, set_id)),
        _load_result_deliveries(connection, set_id),
        report_ids_by_kind.keys(),
        mode,
    )
    for route, delivery_id in delivery_plan.changes:
        if delivery_id is None:
            report_id = report_ids_by_kind[route.report]
            create_delivery(transaction, actor, report_id, route.destination, route.withheld)
        else:
            restart_delivery(transaction, actor, delivery_id, route.withheld)
    for delivery_id in delivery_plan.unrouted_delivery_ids:
        restart_delivery(transaction, actor, delivery_id, create_reason(ReasonCode.UNROUTED))
    return [change.route for change in delivery_plan.changes]


def needs_regeneration(
    transaction: Transaction, report_set: ReportSet, router: Router, mode: PlanMode
) -> bool:
    """Return True if a destination needs reports that `report_set` cannot provide.

    That occurs if the set's reports are outdated, were removed, or lack de-identified copies.
    """
    connection = transaction.connection
    return needs_new_revision(
        router(load_routing_context(connection, report_set.id)),
        _load_result_deliveries(connection, report_set.id),
        mode,
        has_files=bool(_load_stored_report_ids(connection, report_set.id)),
        is_outdated=report_set.is_outdated,
    )


def create_delivery(
    transaction: Transaction,
    actor: str,
    report_id: int,
    destination: str,
    withhold_reason: Reason | None = None,
) -> None:
    """Add a delivery that is due now, or that is withheld if `withhold_reason` is given."""
    delivery_id = insert_row(
        transaction,
        schema.deliveries,
        report_id=report_id,
        destination=destination,
        state=DeliveryState.PENDING,
        attempts=0,
        queued_at=transaction.now,
        due_at=transaction.now,
        updated_at=transaction.now,
    )
    restart_delivery(transaction, actor, delivery_id, withhold_reason)


def restart_delivery(
    transaction: Transaction, actor: str, delivery_id: int, withhold_reason: Reason | None = None
) -> None:
    """Reset a delivery's counters, and make it due now or withhold it for `withhold_reason`."""
    set_delivery_state(
        transaction,
        actor,
        delivery_id,
        DeliveryState.WITHHELD if withhold_reason else DeliveryState.PENDING,
        withhold_reason,
        attempts=0,
        sends=0,
        commitment_asks=0,
        queued_at=transaction.now,
        due_at=transaction.now,
    )


def withhold_undelivered(
    transaction: Transaction, actor: str, set_id: int, reason_code: ReasonCode
) -> None:
    """Withhold a report set's undelivered results, replacing any earlier reason for withholding."""
    set_deliveries = _load_result_deliveries(transaction.connection, set_id)
    undelivered = [
        delivery for delivery in set_deliveries if delivery.state not in DELIVERED_STATES
    ]
    _withhold_deliveries(transaction, actor, undelivered, reason_code)


def withhold_retractions(
    transaction: Transaction, actor: str, set_id: int, reason_code: ReasonCode
) -> list[str]:
    """Withhold a report set's unsent rejection notes and withdrawal notices.

    Return the destinations that were still to receive them.
    """
    destinations = []
    for delivery in _load_set_deliveries(transaction.connection, set_id):
        if delivery.kind.is_retraction and delivery.state in UNSENT_STATES:
            restart_delivery(transaction, actor, delivery.id, create_reason(reason_code))
            destinations.append(delivery.destination)
    return destinations


def withhold_disputed_reports(transaction: Transaction, actor: str, study_id: int) -> None:
    """Withhold the study's current, unsent reports that describe a disputed job."""
    connection = transaction.connection
    for set_id in _load_current_set_ids(connection, study_id):
        if IdentityStatus.DISPUTED in load_routing_context(connection, set_id).identity_statuses:
            _withhold_deliveries(
                transaction, actor, _load_unsent_deliveries(connection, set_id), ReasonCode.DISPUTED
            )


def withhold_current_reports(
    transaction: Transaction, actor: str, study_id: int, reason_code: ReasonCode
) -> None:
    """Withhold the study's current reports wherever they are pending or have failed."""
    connection = transaction.connection
    for set_id in _load_current_set_ids(connection, study_id):
        _withhold_deliveries(
            transaction, actor, _load_unsent_deliveries(connection, set_id), reason_code
        )


def mark_reports_outdated(transaction: Transaction, actor: str, study_id: int) -> None:
    """Stop sending the study's reports, because they carry patient details that have changed."""
    statement = update(schema.report_sets).filter_by(study_id=study_id)
    transaction.connection.execute(statement, {"is_outdated": True})
    withhold_current_reports(transaction, actor, study_id, ReasonCode.OUTDATED)


def has_unsent_report(connection: Connection, study_id: int) -> bool:
    """Return True if a delivery of the study's current reports is pending or has failed."""
    set_ids = _load_current_set_ids(connection, study_id)
    return any(_load_unsent_deliveries(connection, set_id) for set_id in set_ids)


def _withhold_deliveries(
    transaction: Transaction, actor: str, deliveries: Iterable[DeliveryRow], reason_code: ReasonCode
) -> None:
    reason = create_reason(reason_code)
    for delivery in deliveries:
        set_delivery_state(transaction, actor, delivery.id, DeliveryState.WITHHELD, reason)


def _load_stored_report_ids(connection: Connection, set_id: int) -> dict[ReportKind, int]:
    """Return the ID of each report of the set that still has a stored file."""
    rows = connection.execute(_SELECT_STORED_REPORTS, {"set": set_id})
    return {ReportKind(kind): report_id for kind, report_id in rows}


def _load_set_deliveries(connection: Connection, set_id: int) -> list[DeliveryRow]:
    rows = connection.execute(_SELECT_SET_DELIVERIES, {"set": set_id})
    return [build_delivery_row(row) for row in rows]


def _load_result_deliveries(connection: Connection, set_id: int) -> list[DeliveryRow]:
    """Return the set's deliveries, except those of rejection notes and withdrawal notices."""
    set_deliveries = _load_set_deliveries(connection, set_id)
    return [delivery for delivery in set_deliveries if not delivery.kind.is_retraction]


def _load_unsent_deliveries(connection: Connection, set_id: int) -> list[DeliveryRow]:
    """Return the pending and the failed deliveries of the set's results."""
    result_deliveries = _load_result_deliveries(connection, set_id)
    return [delivery for delivery in result_deliveries if delivery.state in UNSENT_STATES]


def _load_current_set_ids(connection: Connection, study_id: int) -> Sequence[int]:
    query = select(schema.report_sets.c.id).filter_by(
        study_id=study_id, state=ReportSetState.CURRENT
    )
    return connection.scalars(query).all()
