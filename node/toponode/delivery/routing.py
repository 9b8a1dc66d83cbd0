"""Decides which destinations get a report, and when a report must not be sent.

A clinical destination is one whose `research_archive` setting is false. A retraction is a
rejection note or a withdrawal notice.
"""

from collections.abc import Sequence

from toponode.settings.schema import Destination
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import (
    DeidentifiedCopies,
    IdentityStatus,
    ReportSetState,
    Route,
    Router,
    RoutingContext,
)
from toponode_db.report_kind import ReportKind

MANUAL_REMOVAL_REMEDY = (
    "Remove the retracted reports from the destination by hand, "
    "then run `toponode queue retract --give-up JOB_ID`."
)


def _get_obsolete_notice_reason(
    destination: Destination, kind: ReportKind, context: RoutingContext
) -> Reason | None:
    """Return a reason if `kind` is a withdrawal notice and `destination` has a newer revision."""
    is_superseded = (destination.name, kind.series_kind) in context.superseded_routes
    return (
        create_reason(ReasonCode.REPLACED) if kind.is_withdrawal_notice and is_superseded else None
    )


def create_router(destinations: Sequence[Destination]) -> Router:
    """Create the function that lists a report set's routes, including the withheld ones."""

    def list_routes(context: RoutingContext) -> list[Route]:
        return [
            Route(destination.name, kind, get_withhold_reason(destination, kind, context))
            for destination in destinations
            if _accepts_senders(destination, context)
            for kind in get_routed_kinds(destination, context)
        ]

    return list_routes


def get_routed_kinds(destination: Destination, context: RoutingContext) -> list[ReportKind]:
    """Return the kinds of report that are routed to `destination`.

    If there are no de-identified copies for a de-identifying destination, the identified kinds are
    returned, so that their deliveries can be withheld with a reason.
    """
    kinds = [ReportKind(name) for name in destination.reports]
    if destination.deidentify and context.deidentified_copies is DeidentifiedCopies.AVAILABLE:
        return [kind.deidentified_kind for kind in kinds]
    return kinds


def get_withhold_reason(
    destination: Destination, kind: ReportKind, context: RoutingContext
) -> Reason | None:
    """Return the reason why a report must not be sent to `destination`, or None if it may be.

    The rules are applied when a report is built, when an operator resends it, and again just
    before it is sent. They do not apply to a retraction, which must reach every destination that
    got the retracted reports. Only a newer revision or `check_retraction` can stop a retraction.
    """
    if kind.is_retraction:
        return _get_obsolete_notice_reason(destination, kind, context)
    is_clinical = not destination.research_archive
    is_routed = _accepts_senders(destination, context) and kind in get_routed_kinds(
        destination, context
    )
    copies = context.deidentified_copies
    # Each rule is a condition and a reason code. The first rule whose condition holds applies.
    rules = (
        (context.state is ReportSetState.WITHDRAWN, ReasonCode.RETRACTED),
        (IdentityStatus.RETRACTED in context.identity_statuses, ReasonCode.RETRACTED),
        (IdentityStatus.MERGED in context.identity_statuses, ReasonCode.MERGED),
        (context.state is ReportSetState.REPLACED, ReasonCode.REPLACED),
        (IdentityStatus.DISPUTED in context.identity_statuses, ReasonCode.DISPUTED),
        (not is_routed, ReasonCode.UNROUTED),
        (is_clinical and not context.validated, ReasonCode.UNVALIDATED),
        (is_clinical and not context.patient_id, ReasonCode.NO_PATIENT_ID),
        (_was_possibly_clinical(destination, context), ReasonCode.WAS_CLINICAL),
        (context.needs_approval is not None, context.needs_approval),
        (is_clinical and context.may_quote, ReasonCode.MAY_QUOTE),
        (context.is_outdated, ReasonCode.OUTDATED),
        ((destination.name, kind) in context.superseded_routes, ReasonCode.OUTDATED),
        (
            destination.deidentify and copies is DeidentifiedCopies.NOT_REQUESTED,
            ReasonCode.IDENTIFIED,
        ),
        (destination.deidentify and copies is DeidentifiedCopies.IMPOSSIBLE, ReasonCode.BURNED_IN),
    )
    code = next((code for applies, code in rules if applies), None)
    return create_reason(code, destination=destination.name) if code else None


def check_retraction(destination: Destination, kind: ReportKind) -> Reason | None:
    """Return a failure reason for an identified retraction to a destination with `deidentify` set.

    This happens when `deidentify` is set after identified reports were sent. The delivery fails
    instead of being withheld, because an operator must still remove those reports.
    """
    if kind.is_retraction and not kind.is_deidentified and destination.deidentify:
        cause = (
            f"The {kind.retraction_name} identifies the patient, "
            f"but {destination.name} now has `deidentify = true`."
        )
        return Reason(ReasonCode.REFUSED, f"{cause} {MANUAL_REMOVAL_REMEDY}")
    return None


def _accepts_senders(destination: Destination, context: RoutingContext) -> bool:
    """Return True if the destination's `senders` setting is absent, or lists one of the senders."""
    return destination.senders is None or not context.senders.isdisjoint(destination.senders)


def _was_possibly_clinical(destination: Destination, context: RoutingContext) -> bool:
    """Return True if `destination` may be the clinical one from which a report was withheld.

    This applies only to reports that are unvalidated or have no Patient ID. Renaming the clinical
    destination, or setting its `research_archive`, must not send them without an operator's
    approval.
    """
    if context.validated and context.patient_id:
        return False
    return context.cleared_for is not None and destination.name not in context.cleared_for
