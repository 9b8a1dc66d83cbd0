"""Loads and stores report sets, which are the revisions of a study's reports."""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, insert, select, update

from toponode_db import schema
from toponode_db.converters import build_report, build_report_set
from toponode_db.database import Transaction
from toponode_db.queue import delivery_planning
from toponode_db.queue.transitions import request_immediate_review, set_report_set_state
from toponode_db.reasons import ReasonCode
from toponode_db.records import Job, Report, ReportSet, ReportSetState
from toponode_db.sql_expressions import insert_row

_WHERE_STUDY_ID = schema.report_sets.c.study_id == bindparam("study")
_SELECT_SETS = select(schema.report_sets).where(_WHERE_STUDY_ID).order_by(schema.report_sets.c.id)
_SELECT_COVERED_JOBS = (
    select(*schema.covers.c["set_id", "job_id"]).join(schema.report_sets).where(_WHERE_STUDY_ID)
)
_SELECT_REPORTS = (
    select(schema.reports)
    .join(schema.report_sets)
    .where(_WHERE_STUDY_ID)
    .order_by(schema.reports.c.id)
)


@dataclass(frozen=True)
class StoredSet:
    """A report set, with the jobs that it covers and the UIDs of its reports."""

    report_set: ReportSet
    job_ids: set[int]
    reports: list[Report]  # Their `data` is empty.


def load_stored_sets(connection: Connection, study_id: int) -> list[StoredSet]:
    """Return every report set of the study, the oldest first."""
    parameters = {"study": study_id}
    report_sets = [build_report_set(row) for row in connection.execute(_SELECT_SETS, parameters)]
    if not report_sets:
        return []
    job_ids_by_set_id = defaultdict(set)
    for set_id, job_id in connection.execute(_SELECT_COVERED_JOBS, parameters):
        job_ids_by_set_id[set_id].add(job_id)
    reports_by_set_id = defaultdict(list)
    for row in connection.execute(_SELECT_REPORTS, parameters):
        reports_by_set_id[row.set_id].append(build_report(row, data=b""))
    return [
        StoredSet(report_set, job_ids_by_set_id[report_set.id], reports_by_set_id[report_set.id])
        for report_set in report_sets
    ]


def mark_replaced(transaction: Transaction, actor: str, set_ids: Collection[int]) -> None:
    """Mark report sets as replaced, and withhold their reports that have not been delivered."""
    for set_id in set_ids:
        set_report_set_state(transaction, set_id, ReportSetState.REPLACED)
        delivery_planning.withhold_undelivered(transaction, actor, set_id, ReasonCode.REPLACED)


def regenerate_reports(transaction: Transaction, actor: str, job: Job) -> None:
    """Replace the job's latest report set, so that the worker builds a new revision at once."""
    assert job.reports
    mark_replaced(transaction, actor, [job.reports.id])
    request_immediate_review(transaction, job.study_id)


def store_report(transaction: Transaction, set_id: int, report: Report) -> int:
    """Add `report` to a report set, and return the ID of its row."""
    return insert_row(
        transaction,
        schema.reports,
        set_id=set_id,
        kind=report.kind,
        sop_class_uid=report.sop_class_uid,
        sop_instance_uid=report.sop_instance_uid,
        series_instance_uid=report.series_instance_uid,
        blob_id=insert_row(transaction, schema.blobs, data=report.data),
        digest=hashlib.sha256(report.data).hexdigest(),
    )


def add_covered_jobs(transaction: Transaction, set_id: int, job_ids: Collection[int]) -> None:
    """Make `set_id` the latest report set of each of `job_ids`."""
    if not job_ids:
        return
    update_earlier_rows = update(schema.covers).where(schema.covers.c.job_id.in_(job_ids))
    transaction.connection.execute(update_earlier_rows, {"is_latest": False})
    rows = [{"set_id": set_id, "job_id": job_id, "is_latest": True} for job_id in sorted(job_ids)]
    transaction.connection.execute(insert(schema.covers), rows)
