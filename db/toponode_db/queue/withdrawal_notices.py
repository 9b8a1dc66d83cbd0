"""Queues "Result withdrawn" for each destination whose retracted report gets no replacement.

Many archives store a rejection note and hide nothing. A withdrawal notice is one more revision in
the same series, so that a viewer initially displays the notice instead of the retracted result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, insert

from toponode_db import schema
from toponode_db.database import Transaction
from toponode_db.queue import delivery_planning, job_queries, report_sets
from toponode_db.queue.report_sets import StoredSet
from toponode_db.queue.revision_numbers import load_next_number
from toponode_db.queue.row_queries import load_study_row
from toponode_db.records import WITHDRAWAL_HEADLINE, Pseudonyms, Report, ReportSetState, Study
from toponode_db.row_types import StudyDeliveryRow
from toponode_db.rules.retracted_reports import RetractedReport, select_retracted_reports
from toponode_db.sql_expressions import insert_row

_ACTOR = "worker"


@dataclass(frozen=True, kw_only=True)
class NoticeRequest:
    """The values from which the node builds one withdrawal notice."""

    study: Study
    image_bytes: bytes | None  # One of the study's topograms, unless retention has removed them.
    number: int  # The revision number of the notice.
    earlier_sets: Sequence[StoredSet]
    pseudonyms: Pseudonyms | None  # Set if the notice must be de-identified.


type NoticeBuilder = Callable[[NoticeRequest], Sequence[Report]]


def find_retracted_reports(connection: Connection, study_id: int) -> list[RetractedReport]:
    """Return the retracted reports of the study that a viewer would still display first."""
    return select_retracted_reports(delivery_planning.load_study_deliveries(connection, study_id))


def queue_notices(transaction: Transaction, study_id: int, build_notice: NoticeBuilder) -> None:
    """Store a withdrawal notice, and queue it for each retracted report without a replacement."""
    connection = transaction.connection
    unreplaced_deliveries = [
        report.delivery
        for report in find_retracted_reports(connection, study_id)
        if not report.is_replacement_pending
    ]
    if not unreplaced_deliveries:
        return
    study_row = load_study_row(connection, study_id)
    if study_row.merged_into:
        return
    earlier_sets = report_sets.load_stored_sets(connection, study_id)
    retracted_set_ids = {delivery.set_id for delivery in unreplaced_deliveries}
    job_ids = _get_covered_job_ids(earlier_sets, retracted_set_ids)
    number = load_next_number(connection, study_row.study.study_instance_uid, earlier_sets)

    notices: list[Report] = []
    for pseudonyms in _list_notice_pseudonyms(unreplaced_deliveries, earlier_sets):
        request = NoticeRequest(
            study=study_row.study,
            image_bytes=job_queries.load_intact_image(connection, job_ids[0]),
            number=number,
            earlier_sets=earlier_sets,
            pseudonyms=pseudonyms,
        )
        notices += build_notice(request)
    if not notices:
        return

    # `is_validated` decides where the notice may be redirected if its destination is removed.
    is_validated = delivery_planning.load_routing_context(
        connection, max(retracted_set_ids)
    ).validated
    set_id = _insert_notice_set(transaction, study_id, number, job_ids, is_validated=is_validated)
    for notice in notices:
        report_id = report_sets.store_report(transaction, set_id, notice)
        for delivery in unreplaced_deliveries:
            if delivery.kind is notice.kind.series_kind:
                delivery_planning.create_delivery(
                    transaction, _ACTOR, report_id, delivery.destination
                )


def _get_covered_job_ids(stored_sets: Sequence[StoredSet], set_ids: set[int]) -> list[int]:
    """Return the sorted IDs of the jobs that the sets `set_ids` among `stored_sets` cover."""
    selected_sets = [stored for stored in stored_sets if stored.report_set.id in set_ids]
    return sorted({job_id for stored in selected_sets for job_id in stored.job_ids})


def _list_notice_pseudonyms(
    unreplaced_deliveries: Sequence[StudyDeliveryRow], stored_sets: Sequence[StoredSet]
) -> list[Pseudonyms | None]:
    """Return the `pseudonyms` of each needed notice, with None for an identified notice."""
    notice_pseudonyms: list[Pseudonyms | None] = []
    if any(not delivery.kind.is_deidentified for delivery in unreplaced_deliveries):
        notice_pseudonyms.append(None)
    deidentified_set_ids = [
        delivery.set_id for delivery in unreplaced_deliveries if delivery.kind.is_deidentified
    ]
    if deidentified_set_ids:
        sets_by_id = {stored.report_set.id: stored.report_set for stored in stored_sets}
        notice_pseudonyms.append(sets_by_id[max(deidentified_set_ids)].pseudonyms)
    return notice_pseudonyms


def _insert_notice_set(
    transaction: Transaction,
    study_id: int,
    number: int,
    job_ids: Sequence[int],
    *,
    is_validated: bool,
) -> int:
    """Insert the notice's report set. It covers `job_ids` without becoming their latest set."""
    set_id = insert_row(
        transaction,
        schema.report_sets,
        study_id=study_id,
        number=number,
        state=ReportSetState.WITHDRAWAL_NOTICE,
        verdict="retracted",
        is_incomplete=False,
        headline=WITHDRAWAL_HEADLINE,
        validated=is_validated,
        created_at=transaction.now,
    )
    rows = [{"set_id": set_id, "job_id": job_id, "is_latest": False} for job_id in job_ids]
    transaction.connection.execute(insert(schema.covers), rows)
    return set_id
