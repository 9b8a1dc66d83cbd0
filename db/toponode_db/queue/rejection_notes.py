"""Withdraws the reports of retracted jobs, and queues the rejection notes that list them."""

from collections.abc import Callable, Collection, Sequence

from toponode_db.database import Transaction
from toponode_db.queue import delivery_planning, job_queries, report_sets
from toponode_db.queue.row_queries import load_study_row
from toponode_db.queue.transitions import set_report_set_state
from toponode_db.reasons import ReasonCode
from toponode_db.records import OfferedReport, Pseudonyms, Report, ReportSet, ReportSetState, Study
from toponode_db.rules.resolution_scope import needs_withdrawal

# Builds a rejection note from the study's current patient details, one of its images if any is
# left, the reports to reject, and their pseudonyms if they are de-identified.
type RejectionNoteBuilder = Callable[
    [Study, bytes | None, Sequence[OfferedReport], Pseudonyms | None], Report
]


def withdraw_reports(
    transaction: Transaction,
    actor: str,
    study_id: int,
    retracted_job_ids: Collection[int],
    build_note: RejectionNoteBuilder,
) -> None:
    """Withdraw each report set of the study that may state a result of `retracted_job_ids`."""
    connection = transaction.connection
    classified_ids = [
        job_id for job_id in retracted_job_ids if job_queries.has_result(connection, job_id)
    ]
    for stored in report_sets.load_stored_sets(connection, study_id):
        report_set = stored.report_set
        if needs_withdrawal(report_set, stored.job_ids, classified_ids):
            set_report_set_state(transaction, report_set.id, ReportSetState.WITHDRAWN)
            delivery_planning.withhold_undelivered(
                transaction, actor, report_set.id, ReasonCode.RETRACTED
            )
            queue_rejection_notes(transaction, actor, study_id, report_set, build_note)


def queue_rejection_notes(
    transaction: Transaction,
    actor: str,
    study_id: int,
    report_set: ReportSet,
    build_note: RejectionNoteBuilder,
    only_destinations: Collection[str] | None = None,
) -> None:
    """Queue a rejection note for each destination that may hold a report of `report_set`.

    The identified reports and the de-identified copies each get a note of their own.
    """
    connection = transaction.connection
    identified_reports: list[OfferedReport] = []
    deidentified_reports: list[OfferedReport] = []
    for report in job_queries.load_offered_set_reports(connection, report_set.id):
        if not report.kind.is_retraction:
            group = deidentified_reports if report.kind.is_deidentified else identified_reports
            group.append(report)

    for reports, pseudonyms in (
        (identified_reports, None),
        (deidentified_reports, report_set.pseudonyms),
    ):
        destinations = dict.fromkeys(
            report.destination
            for report in reports
            if only_destinations is None or report.destination in only_destinations
        )
        if not destinations:
            continue
        study = load_study_row(connection, study_id).study
        image_bytes = job_queries.load_intact_image(connection, reports[0].job_id)
        rejection_note = build_note(study, image_bytes, reports, pseudonyms)
        report_id = report_sets.store_report(transaction, report_set.id, rejection_note)
        for destination in destinations:
            delivery_planning.create_delivery(transaction, actor, report_id, destination)
