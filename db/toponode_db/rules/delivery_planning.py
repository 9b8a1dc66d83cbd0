"""Decides which deliveries a report set needs, and when its reports must be built again."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from toponode_db.reasons import Reason, ReasonCode
from toponode_db.records import DELIVERED_STATES, UNSENT_STATES, DeliveryState, Route
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import DeliveryRow

# A delivery that is withheld for one of these reasons resumes automatically when the reason no
# longer applies. Every other reason requires an operator's action.
_TEMPORARY_REASON_CODES = (ReasonCode.DISPUTED, ReasonCode.OUTDATED, ReasonCode.FORMER_PATIENT)


class PlanMode(Enum):
    """The trigger for planning a report set's deliveries. It limits which ones are restarted."""

    # No operator request. Only new routes and temporarily withheld deliveries are planned.
    AUTOMATIC = auto()
    RETRY = auto()  # An operator has asked to send every report that has not been delivered.
    RESEND = auto()  # An operator has asked to send the delivered reports again too.


class RouteChange(NamedTuple):
    """A route whose delivery must be restarted, or created if `delivery_id` is None."""

    route: Route
    delivery_id: int | None


class DeliveryPlan(NamedTuple):
    """The changes that make a report set's deliveries agree with its routes."""

    changes: list[RouteChange]
    # Unsent deliveries that have no route any more, and would otherwise wait forever.
    unrouted_delivery_ids: list[int]


def build_delivery_plan(
    routes: Sequence[Route],
    deliveries: Sequence[DeliveryRow],
    stored_kinds: Collection[ReportKind],
    mode: PlanMode,
) -> DeliveryPlan:
    """Compare a report set's current `routes` with its existing `deliveries`.

    `stored_kinds` are the kinds of report whose file still exists. Other routes are ignored.
    """
    unmatched_deliveries = _index_by_route(deliveries)
    changes = []
    for route in routes:
        delivery = unmatched_deliveries.pop((route.destination, route.report), None)
        if route.report in stored_kinds and _needs_change(delivery, route.withheld, mode):
            changes.append(RouteChange(route, delivery.id if delivery else None))
    if mode is PlanMode.AUTOMATIC:
        return DeliveryPlan(changes, [])
    unrouted_delivery_ids = [
        delivery.id for delivery in unmatched_deliveries.values() if delivery.state in UNSENT_STATES
    ]
    return DeliveryPlan(changes, unrouted_delivery_ids)


def needs_new_revision(
    routes: Sequence[Route],
    deliveries: Sequence[DeliveryRow],
    mode: PlanMode,
    *,
    has_files: bool,
    is_outdated: bool,
) -> bool:
    """Return True if a report set cannot serve one of its `routes`, but a new revision could.

    `has_files` is False once retention has removed the reports. `is_outdated` is True if the
    reports contain patient details that have since been corrected.
    """
    outdated_routes = _select_withheld_routes(routes, ReasonCode.OUTDATED)
    if has_files and not is_outdated:
        if mode is not PlanMode.AUTOMATIC and _select_withheld_routes(
            routes, ReasonCode.IDENTIFIED
        ):
            return True
        # The patient details are current, so only a later withdrawal notice outdates a route.
        return _is_any_route_due(outdated_routes, deliveries, mode)

    is_delivered = any(delivery.state in DELIVERED_STATES for delivery in deliveries)
    if has_files and mode is PlanMode.AUTOMATIC and not is_delivered:
        return True  # No destination has the outdated reports, so they are simply replaced.
    allowed_routes = [route for route in routes if not route.withheld]
    return _is_any_route_due([*allowed_routes, *outdated_routes], deliveries, mode)


def _index_by_route(deliveries: Sequence[DeliveryRow]) -> dict[tuple[str, ReportKind], DeliveryRow]:
    return {(delivery.destination, delivery.kind): delivery for delivery in deliveries}


def _select_withheld_routes(routes: Sequence[Route], code: ReasonCode) -> list[Route]:
    return [route for route in routes if route.withheld and route.withheld.code is code]


def _is_any_route_due(
    routes: Sequence[Route], deliveries: Sequence[DeliveryRow], mode: PlanMode
) -> bool:
    """Return True if a report is due on any of `routes`, ignoring their withhold reasons."""
    deliveries_by_route = _index_by_route(deliveries)
    return any(
        _needs_change(deliveries_by_route.get((route.destination, route.report)), None, mode)
        for route in routes
    )


def _needs_change(
    delivery: DeliveryRow | None, withhold_reason: Reason | None, mode: PlanMode
) -> bool:
    """Return True if a route's `delivery` must be created or restarted."""
    if delivery is None:
        return True
    if mode is PlanMode.AUTOMATIC and not _is_withheld_temporarily(delivery):
        return False
    if delivery.state in DELIVERED_STATES:
        return mode is PlanMode.RESEND and withhold_reason is None
    return withhold_reason is None or delivery.reason_code != withhold_reason.code


def _is_withheld_temporarily(delivery: DeliveryRow) -> bool:
    return (
        delivery.state is DeliveryState.WITHHELD and delivery.reason_code in _TEMPORARY_REASON_CODES
    )
