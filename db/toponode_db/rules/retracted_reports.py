"""Decides which retracted reports are still the newest revision at a destination."""

from collections.abc import Sequence
from dataclasses import dataclass

from toponode_db.reasons import ReasonCode
from toponode_db.records import DeliveryState, ReportSetState
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import StudyDeliveryRow


@dataclass(frozen=True)
class RetractedReport:
    """A retracted report that is the newest of its kind at its destination."""

    delivery: StudyDeliveryRow
    is_replacement_pending: bool


def select_retracted_reports(study_deliveries: Sequence[StudyDeliveryRow]) -> list[RetractedReport]:
    """Select the retracted reports that no later revision follows at their destination.

    `study_deliveries` must be in the order of their report sets. A report is omitted if an operator
    canceled the delivery of its rejection note, because the operator then removes it manually.
    """
    abandoned_sets = {
        (delivery.set_id, delivery.destination)
        for delivery in study_deliveries
        if delivery.reason_code == ReasonCode.ABANDONED
    }
    newest_by_series: dict[tuple[str, ReportKind], RetractedReport] = {}
    for delivery in study_deliveries:
        if delivery.kind.is_rejection_note:
            continue
        series = (delivery.destination, delivery.kind.series_kind)
        if retracted_report := _apply_delivery(newest_by_series.get(series), delivery):
            newest_by_series[series] = retracted_report
        else:
            newest_by_series.pop(series, None)
    return [
        report
        for report in newest_by_series.values()
        if (report.delivery.set_id, report.delivery.destination) not in abandoned_sets
    ]


def _apply_delivery(
    previous: RetractedReport | None, delivery: StudyDeliveryRow
) -> RetractedReport | None:
    """Return the retracted report that is newest in a series after `delivery`, if there is one."""
    if delivery.set_state is ReportSetState.WITHDRAWN:
        if delivery.is_offered:
            return RetractedReport(delivery, is_replacement_pending=False)
        return previous
    if delivery.set_state is ReportSetState.WITHDRAWAL_NOTICE:
        # A merge cancels the withdrawal notice under the former patient, so the surviving patient
        # needs a new notice.
        return previous if delivery.reason_code == ReasonCode.MERGED else None
    # A delivery that failed only its storage commitment did reach the destination.
    has_failed = delivery.state is DeliveryState.FAILED
    is_refused = has_failed and delivery.reason_code != ReasonCode.NOT_COMMITTED
    if delivery.state is DeliveryState.WITHHELD or is_refused:
        return previous
    if delivery.state is DeliveryState.PENDING and previous:
        return RetractedReport(previous.delivery, is_replacement_pending=True)
    return None
