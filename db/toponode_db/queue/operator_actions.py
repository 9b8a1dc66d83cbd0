"""Applies an operator's actions to jobs and deliveries.

Most of these functions run inside the transaction in which the node has checked the action's
preconditions. Disputes are resolved by a separate module.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection, select, update

from toponode_db import audit, schema
from toponode_db.database import Database, Transaction
from toponode_db.queue import delivery_planning
from toponode_db.queue.row_queries import load_job_rows
from toponode_db.queue.transitions import request_immediate_review, requeue_job, update_job
from toponode_db.reasons import ReasonCode, create_reason
from toponode_db.records import (
    ACTIVE_JOB_STATES,
    UNSENT_STATES,
    DeidentifiedCopies,
    Delivery,
    DeliveryState,
    Job,
    ReportSetState,
    Route,
    Router,
    RoutingContext,
)
from toponode_db.report_kind import RETRACTION_KINDS
from toponode_db.rules.delivery_planning import PlanMode
from toponode_db.sql_expressions import suppress_index


def requeue_jobs(
    transaction: Transaction,
    actor: str,
    jobs: Iterable[Job],
    needs_approval: ReasonCode | None = None,
) -> None:
    """Queue `jobs` for classification, and stop their studies waiting for a second topogram.

    If `needs_approval` is given, the new reports are withheld for that reason.
    """
    for job in jobs:
        requeue_job(transaction, actor, job.id)
        if needs_approval:
            update_job(transaction, job.id, needs_approval=needs_approval)
        request_immediate_review(transaction, job.study_id)


def approve_delivery(transaction: Transaction, actor: str, job: Job) -> bool:
    """Approve delivery of the reports of the job's study. Return False if none needed approval."""
    connection = transaction.connection
    approved_job_ids = set()
    for study_job in load_job_rows(connection, job.study_id):
        if study_job.needs_approval:
            update_job(transaction, study_job.id, needs_approval=None)
            approved_job_ids.add(study_job.id)
    if job.reports:
        update_quoting_set = update(schema.report_sets).where(
            schema.report_sets.c.id == job.reports.id, schema.report_sets.c.may_quote
        )
        if connection.execute(update_quoting_set, {"may_quote": False}).rowcount:
            approved_job_ids.add(job.id)
    for job_id in sorted(approved_job_ids):
        audit.record_event(transaction, actor, "job.cleared_for_delivery", job_id)
    return bool(approved_job_ids)


def load_unretracted_routing_context(transaction: Transaction, delivery_id: int) -> RoutingContext:
    """Return the routing context of a delivery's report set, as if it had never been retracted.

    The context decides where a rejection note or a withdrawal notice may be redirected.
    """
    connection = transaction.connection
    set_id_query = (
        select(schema.reports.c.set_id)
        .join(schema.deliveries)
        .where(schema.deliveries.c.id == delivery_id)
    )
    context = delivery_planning.load_routing_context(
        connection, connection.scalars(set_id_query).one()
    )
    return RoutingContext(
        senders=context.senders,
        patient_id=context.patient_id,
        validated=context.validated,
        deidentified_copies=DeidentifiedCopies.AVAILABLE,
    )


def find_unconfirmed_routes(
    connection: Connection, job: Job, router: Router
) -> list[tuple[int, Route]]:
    """Return the study ID and the route of each report of `job` that needs a confirmation.

    Such a route is withheld only because the reports were once withheld from a clinical
    destination, which this destination may have been.
    """
    if not job.reports:
        return []
    routes = router(delivery_planning.load_routing_context(connection, job.reports.id))
    return [
        (job.study_id, route)
        for route in routes
        if route.withheld and route.withheld.code is ReasonCode.WAS_CLINICAL
    ]


def confirm_research_destinations(
    transaction: Transaction, actor: str, job: Job, router: Router
) -> None:
    """Record that no clinician reads the destinations for which `job` needs a confirmation."""
    connection = transaction.connection
    unconfirmed_routes = find_unconfirmed_routes(connection, job, router)
    if not unconfirmed_routes or not job.reports:
        return
    destinations = sorted({route.destination for _, route in unconfirmed_routes})
    # The confirmation is stored in the deliveries, so a new destination needs its rows first.
    delivery_planning.plan_deliveries(
        transaction, actor, job.reports.id, router, PlanMode.AUTOMATIC
    )
    study_report_ids = (
        select(schema.reports.c.id).join(schema.report_sets).filter_by(study_id=job.study_id)
    )
    update_deliveries = update(schema.deliveries).where(
        schema.deliveries.c.report_id.in_(study_report_ids),
        suppress_index(schema.deliveries.c.destination).in_(destinations),
    )
    connection.execute(update_deliveries, {"barred": None})
    audit.record_event(
        transaction, actor, "job.cleared_for_delivery", job.id, destinations=destinations
    )


def give_up_deliveries(transaction: Transaction, actor: str, delivery_ids: Iterable[int]) -> None:
    """Withhold deliveries permanently, because the operator removes the reports manually."""
    for delivery_id in delivery_ids:
        delivery_planning.restart_delivery(
            transaction, actor, delivery_id, create_reason(ReasonCode.ABANDONED)
        )


def redirect_retraction(
    transaction: Transaction,
    actor: str,
    study_id: int,
    delivery: Delivery,
    destinations: Collection[str],
) -> list[str] | None:
    """Redirect a rejection note or a withdrawal notice whose destination is no longer configured.

    Return the `destinations` for which a delivery was created, or None if each already had one.
    A withdrawal notice is not queued for a destination that receives the study's current result,
    because the notice would hide that result.
    """
    connection = transaction.connection
    report_id_query = select(schema.deliveries.c.report_id).filter_by(id=delivery.id)
    report_id = connection.scalars(report_id_query).one()
    existing_query = select(schema.deliveries.c.destination).filter_by(report_id=report_id)
    new_destinations = set(destinations) - set(connection.scalars(existing_query))
    if not new_destinations:
        return None
    if delivery.report.is_withdrawal_notice:
        new_destinations -= {
            study_delivery.destination
            for study_delivery in delivery_planning.load_study_deliveries(connection, study_id)
            if study_delivery.set_state is ReportSetState.CURRENT
            and study_delivery.state is not DeliveryState.WITHHELD
        }
    delivery_planning.restart_delivery(
        transaction, actor, delivery.id, create_reason(ReasonCode.UNROUTED)
    )
    for destination in sorted(new_destinations):
        delivery_planning.create_delivery(transaction, actor, report_id, destination)
    return sorted(new_destinations)


def hold_restored_jobs(database: Database, actor: str) -> int:
    """Require an operator's approval for all unfinished work in a restored backup.

    Any such job may have been retracted since the backup was made. Rejection notes and withdrawal
    notices are still sent. Return the number of jobs that now need approval.
    """
    unfinished_deliveries = (
        select(*schema.deliveries.c["id", "state"], schema.reports.c.set_id)
        .join(schema.reports)
        .where(
            schema.deliveries.c.state.in_(UNSENT_STATES)
            | schema.deliveries.c.commitment_due_at.is_not(None)
            | (schema.deliveries.c.reason_code == ReasonCode.DISPUTED)
        )
        .where(schema.reports.c.kind.not_in(RETRACTION_KINDS))
    )
    due_study_ids = select(schema.studies.c.id).where(schema.studies.c.due_at.is_not(None))
    undelivered_job_ids = select(schema.covers.c.job_id).where(
        schema.covers.c.set_id.in_(select(unfinished_deliveries.subquery().c.set_id))
    )
    update_unfinished_jobs = update(schema.jobs).where(
        schema.jobs.c.state.in_(ACTIVE_JOB_STATES)
        | schema.jobs.c.study_id.in_(due_study_ids)
        | schema.jobs.c.id.in_(undelivered_job_ids),
        schema.jobs.c.needs_approval.is_(None),
    )
    with database.write() as transaction:
        connection = transaction.connection
        result = connection.execute(update_unfinished_jobs, {"needs_approval": ReasonCode.RESTORED})
        job_count = result.rowcount
        for row in connection.execute(unfinished_deliveries).all():
            if row.state == DeliveryState.PENDING:
                delivery_planning.restart_delivery(
                    transaction, actor, row.id, create_reason(ReasonCode.RESTORED)
                )
        return job_count
