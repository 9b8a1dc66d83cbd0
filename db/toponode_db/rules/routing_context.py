"""Derives the context from which the node's routing rules decide where a report set may go."""

from collections.abc import Sequence
from dataclasses import dataclass

from toponode_db.records import (
    DELIVERED_STATES,
    DeidentifiedCopies,
    DeliveryState,
    IdentityStatus,
    JobState,
    ReportSet,
    ReportSetState,
    RoutingContext,
)
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import RoutingJobRow, StudyDeliveryRow


@dataclass(frozen=True, kw_only=True)
class RoutingRows:
    """A report set, and the stored values of its study that affect its routing."""

    report_set: ReportSet
    patient_id: str
    is_validated: bool
    may_quote: bool  # A legacy report may quote any model's verdict on another image.
    deidentified_copies: DeidentifiedCopies
    study_jobs: Sequence[RoutingJobRow]
    study_deliveries: Sequence[StudyDeliveryRow]  # Of all the study's report sets.

    @property
    def covered_jobs(self) -> list[RoutingJobRow]:
        """The jobs that the report set covers."""
        return [job for job in self.study_jobs if job.is_covered]


def build_routing_context(rows: RoutingRows) -> RoutingContext:
    """Summarize `rows` for the routing rules."""
    approval_codes = [job.needs_approval for job in rows.covered_jobs if job.needs_approval]
    return RoutingContext(
        senders=_collect_senders(rows),
        patient_id=rows.patient_id,
        validated=rows.is_validated,
        state=rows.report_set.state,
        identity_statuses=_collect_identity_statuses(rows),
        needs_approval=approval_codes[0] if approval_codes else None,
        is_outdated=rows.report_set.is_outdated,
        may_quote=rows.may_quote,
        deidentified_copies=rows.deidentified_copies,
        cleared_for=_find_cleared_destinations(rows.study_deliveries),
        superseded_routes=_find_superseded_routes(rows),
    )


def _collect_senders(rows: RoutingRows) -> frozenset[str]:
    """Return the senders of the covered jobs, and of unretracted jobs with the same pixels."""
    covered_digests = {job.pixel_digest for job in rows.covered_jobs}
    senders: set[str] = set()
    for job in rows.study_jobs:
        is_duplicate = (
            job.pixel_digest in covered_digests
            and job.identity_status is not IdentityStatus.RETRACTED
        )
        if job.is_covered or is_duplicate:
            senders |= job.senders
    return frozenset(senders)


def _collect_identity_statuses(rows: RoutingRows) -> frozenset[IdentityStatus]:
    """Return the identity statuses of the jobs that the reports describe."""
    statuses = {job.identity_status for job in rows.covered_jobs}
    # A legacy report may quote any classified image of its study.
    if rows.report_set.is_legacy and any(
        job.state is JobState.DONE and job.identity_status is IdentityStatus.DISPUTED
        for job in rows.study_jobs
    ):
        statuses.add(IdentityStatus.DISPUTED)
    return frozenset(statuses)


def _find_cleared_destinations(deliveries: Sequence[StudyDeliveryRow]) -> frozenset[str] | None:
    """Return the study's destinations that have no barred delivery, or None if none is barred.

    A delivery is barred if it was withheld from a clinical destination and no operator has cleared
    it.
    """
    barred_destinations = {delivery.destination for delivery in deliveries if delivery.is_barred}
    if not barred_destinations:
        return None
    return frozenset(delivery.destination for delivery in deliveries) - barred_destinations


def _find_superseded_routes(rows: RoutingRows) -> frozenset[tuple[str, ReportKind]]:
    """Return each destination and kind for which a later revision supersedes this report set.

    A result is superseded by a withdrawal notice that was or will be sent. A withdrawal notice is
    superseded by any revision that was delivered.
    """
    later_deliveries = [
        delivery for delivery in rows.study_deliveries if delivery.set_id > rows.report_set.id
    ]
    if rows.report_set.state is ReportSetState.WITHDRAWAL_NOTICE:
        superseding = [
            delivery for delivery in later_deliveries if delivery.state in DELIVERED_STATES
        ]
    else:
        superseding = [
            delivery
            for delivery in later_deliveries
            if delivery.kind.is_withdrawal_notice
            if delivery.is_offered or delivery.state is not DeliveryState.WITHHELD
        ]
    return frozenset((delivery.destination, delivery.kind.series_kind) for delivery in superseding)
