"""Finds the studies whose reports are due for review, and records each review's outcome.

The worker reviews a study outside any transaction. Each function that records an outcome raises
`StudyChangedError` if the study has changed since it was loaded. The study is then still due.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, bindparam, func, select

from toponode_db import audit, schema
from toponode_db.backends.base import Topic
from toponode_db.converters import ColumnValues, serialize_pseudonyms
from toponode_db.database import Database, Transaction
from toponode_db.errors import StudyChangedError
from toponode_db.queue import delivery_planning, job_queries, report_sets, studies
from toponode_db.queue.report_sets import StoredSet
from toponode_db.queue.revision_numbers import load_next_number
from toponode_db.queue.row_queries import load_study_row
from toponode_db.queue.transitions import requeue_job, set_job_state
from toponode_db.reasons import Reason, ReasonCode
from toponode_db.records import (
    DeidentifiedCopies,
    IdentityStatus,
    Job,
    JobState,
    Pseudonyms,
    Report,
    ReportSetState,
    Router,
    Study,
)
from toponode_db.rules.delivery_planning import PlanMode
from toponode_db.sql_expressions import insert_row

# This is a range condition instead of IS NOT NULL, so that SQLite uses the column's index.
IS_LEASED = schema.studies.c.lease_expires_at > datetime(1970, 1, 1, tzinfo=UTC)
NO_LEASE: ColumnValues = {"lease_holder": None, "lease_expires_at": None}

_ACTOR = "worker"
_IS_AVAILABLE_TO_WORKER = schema.studies.c.lease_holder.is_(None) | (
    schema.studies.c.lease_holder == bindparam("worker_id")
)
_SELECT_DUE_STUDY_IDS = (
    select(schema.studies.c.id)
    .where(schema.studies.c.due_at <= bindparam("now"), _IS_AVAILABLE_TO_WORKER)
    .order_by(schema.studies.c.due_at)
    .limit(bindparam("limit"))
)
_SELECT_NEXT_DUE_TIME = select(func.min(schema.studies.c.due_at)).where(
    schema.studies.c.due_at.is_not(None), _IS_AVAILABLE_TO_WORKER
)
_SELECT_VERSION = select(schema.studies.c.version).where(schema.studies.c.id == bindparam("study"))
_SELECT_LEASES = select(*schema.studies.c["id", "lease_expires_at"]).where(IS_LEASED)

# Runs in the transaction that concludes a review, once the study's deliveries are planned.
type ReviewHook = Callable[[Transaction], None]


@dataclass(frozen=True, kw_only=True)
class DueStudy:
    """A snapshot of a study whose reports the worker must review."""

    id: int
    version: int
    study: Study
    # When the wait for a topogram in a second patient position began. None if it is waived.
    wait_from: datetime | None
    attempts: int  # The number of attempts to build the reports.
    jobs: list[Job]
    sets: list[StoredSet]
    next_revision_number: int

    @property
    def current(self) -> list[StoredSet]:
        """The current report sets: at most one, unless they are legacy sets (one per image)."""
        return [stored for stored in self.sets if stored.report_set.state is ReportSetState.CURRENT]


@dataclass(frozen=True, kw_only=True)
class NewReportSet:
    """A revision that the worker has built, and the study result that it states."""

    job_ids: Collection[int]  # The jobs that the reports cover.
    reports: Sequence[Report]
    number: int
    verdict: str
    size: str | None
    is_incomplete: bool
    headline: str
    is_validated: bool
    needs_approval: ReasonCode | None = None
    deidentified_copies: DeidentifiedCopies = DeidentifiedCopies.NOT_REQUESTED
    pseudonyms: Pseudonyms | None = None  # Set if de-identified copies are available.


def find_due_studies(database: Database, worker_id: str, limit: int) -> list[DueStudy]:
    """Return up to `limit` due studies that no other worker has leased, the earliest first."""
    parameters = {"worker_id": worker_id, "now": database.get_current_time(), "limit": limit}
    with database.read() as connection:
        study_ids = connection.scalars(_SELECT_DUE_STUDY_IDS, parameters).all()
        return [_load_due_study(connection, study_id) for study_id in study_ids]


def find_next_due_time(database: Database, worker_id: str) -> datetime | None:
    """Return when the next study that no other worker has leased is due, or None if none is."""
    with database.read() as connection:
        due_at: datetime | None = connection.scalar(_SELECT_NEXT_DUE_TIME, {"worker_id": worker_id})
        return due_at


def is_any_study_leased(database: Database) -> bool:
    """Return True if a worker is building reports now."""
    with database.read() as connection:
        return connection.execute(_SELECT_LEASES).first() is not None


def load_study_leases(connection: Connection, worker_id: str) -> Sequence[tuple[int, datetime]]:
    """Return the study ID and the expiry time of each study lease that `worker_id` holds."""
    query = _SELECT_LEASES.where(schema.studies.c.lease_holder == worker_id)
    return [(study_id, expires_at) for study_id, expires_at in connection.execute(query)]


def load_first_due_version(
    connection: Connection, worker_id: str, now: datetime
) -> Sequence[tuple[int, int]]:
    """Return the ID and the version of the study that is due first, in a list of at most one."""
    query = _SELECT_DUE_STUDY_IDS.add_columns(schema.studies.c.version)
    rows = connection.execute(query, {"worker_id": worker_id, "now": now, "limit": 1})
    return [(study_id, version) for study_id, version in rows]


def postpone_review(
    database: Database,
    study: DueStudy,
    until: datetime | None,
    after_review: ReviewHook,
    *,
    is_result_stale: bool,
) -> None:
    """Make the study due again at `until`, or only at its next change if `until` is None.

    If `is_result_stale`, the current reports are marked as replaced, so that they are no longer
    sent. Reports on a disputed job are exempt: they are withheld already, and become valid again
    if the job is released.
    """
    disputed_job_ids = {
        job.id for job in study.jobs if job.identity_status is IdentityStatus.DISPUTED
    }
    with _write_if_unchanged(database, study) as transaction:
        _update_study(transaction, study.id, NO_LEASE | {"due_at": until})
        if is_result_stale:
            stale_set_ids = [
                stored.report_set.id
                for stored in study.current
                if disputed_job_ids.isdisjoint(stored.job_ids)
            ]
            report_sets.mark_replaced(transaction, _ACTOR, stale_set_ids)
        after_review(transaction)


def requeue_jobs(database: Database, study: DueStudy, job_ids: Collection[int]) -> None:
    """Queue `job_ids` to be classified again, and waive the wait for a second position."""
    with _write_if_unchanged(database, study) as transaction:
        _update_study(transaction, study.id, NO_LEASE | {"no_wait": True})
        for job_id in job_ids:
            requeue_job(transaction, _ACTOR, job_id)


def confirm_current_reports(
    database: Database,
    study: DueStudy,
    job_ids: Collection[int],
    router: Router,
    after_review: ReviewHook,
) -> bool:
    """Conclude that the current reports also cover `job_ids`, and plan their missing deliveries.

    Return False, and change nothing, if a destination needs reports that must be built again.
    """
    current_sets = study.current if job_ids else []
    with _write_if_unchanged(database, study) as transaction:
        for stored in current_sets:
            if delivery_planning.needs_regeneration(
                transaction, stored.report_set, router, PlanMode.AUTOMATIC
            ):
                return False
        for stored in current_sets:
            set_id = stored.report_set.id
            if not stored.report_set.is_legacy:
                report_sets.add_covered_jobs(transaction, set_id, set(job_ids) - stored.job_ids)
            delivery_planning.plan_deliveries(
                transaction, _ACTOR, set_id, router, PlanMode.AUTOMATIC
            )
        _conclude_review(transaction, study)
        after_review(transaction)
        return True


def acquire_lease(database: Database, study: DueStudy, worker_id: str, duration: timedelta) -> None:
    """Lease the study to `worker_id`, which is about to build its reports.

    The attempt is counted now, or a study that crashes the worker would be retried forever.
    """
    with _write_if_unchanged(database, study) as transaction:
        study_row = load_study_row(transaction.connection, study.id)
        if study_row.lease_holder not in (None, worker_id):
            raise StudyChangedError
        attempt_count = study_row.attempt_count
        if study_row.lease_holder is None:
            attempt_count += 1
        lease_columns: ColumnValues = {
            "lease_holder": worker_id,
            "lease_expires_at": transaction.now + duration,
            "attempts": attempt_count,
        }
        _update_study(transaction, study.id, lease_columns)
        # The delivery workers open their associations while the reports are being built.
        transaction.topics_to_notify.add(Topic.DELIVERIES)


def store_reports(
    database: Database,
    study: DueStudy,
    new_set: NewReportSet,
    router: Router,
    after_review: ReviewHook,
) -> dict[str, Reason]:
    """Store `new_set` as the study's current report set, and plan its deliveries.

    Return the reason for each destination from which the reports are withheld.
    """
    # These keys are both column names and keys of the audit event's detail.
    result_values: ColumnValues = {
        "number": new_set.number,
        "verdict": new_set.verdict,
        "size": new_set.size,
        "is_incomplete": new_set.is_incomplete,
        "headline": new_set.headline,
        "validated": new_set.is_validated,
    }
    report_uids = {report.kind: report.sop_instance_uid for report in new_set.reports}
    with _write_if_unchanged(database, study) as transaction:
        _conclude_review(transaction, study)
        current_set_ids = [stored.report_set.id for stored in study.current]
        report_sets.mark_replaced(transaction, _ACTOR, current_set_ids)
        set_id = insert_row(
            transaction,
            schema.report_sets,
            study_id=study.id,
            state=ReportSetState.CURRENT,
            created_at=transaction.now,
            pseudonyms=serialize_pseudonyms(new_set.deidentified_copies, new_set.pseudonyms),
            **result_values,
        )
        for report in new_set.reports:
            report_sets.store_report(transaction, set_id, report)
        report_sets.add_covered_jobs(transaction, set_id, new_set.job_ids)
        if new_set.needs_approval:
            studies.require_approval(transaction, study.id, new_set.needs_approval)
        for job_id in new_set.job_ids:
            audit.record_event(
                transaction, _ACTOR, "reported", job_id, **result_values, reports=report_uids
            )
        routes = delivery_planning.plan_deliveries(
            transaction, _ACTOR, set_id, router, PlanMode.AUTOMATIC
        )
        after_review(transaction)
        return {route.destination: route.withheld for route in routes if route.withheld}


def fail_jobs(database: Database, study: DueStudy, reasons_by_job_id: Mapping[int, Reason]) -> None:
    """Mark jobs as failed because the study's reports cannot be built from them."""
    with _write_if_unchanged(database, study) as transaction:
        _update_study(transaction, study.id, NO_LEASE)
        for job_id, reason in reasons_by_job_id.items():
            set_job_state(transaction, _ACTOR, job_id, JobState.FAILED, reason)


def _load_due_study(connection: Connection, study_id: int) -> DueStudy:
    study_row = load_study_row(connection, study_id)
    stored_sets = report_sets.load_stored_sets(connection, study_id)
    study_uid = study_row.study.study_instance_uid
    return DueStudy(
        id=study_id,
        version=study_row.version,
        study=study_row.study,
        wait_from=study_row.wait_from,
        attempts=study_row.attempt_count,
        jobs=job_queries.load_study_jobs(connection, study_id),
        sets=stored_sets,
        next_revision_number=load_next_number(connection, study_uid, stored_sets),
    )


@contextmanager
def _write_if_unchanged(database: Database, study: DueStudy) -> Iterator[Transaction]:
    """Begin a write transaction, provided that the study's version is still `study.version`.

    If the study has changed or has been erased, end its lease and raise `StudyChangedError`.
    """
    with database.write() as transaction:
        if transaction.connection.scalar(_SELECT_VERSION, {"study": study.id}) == study.version:
            yield transaction
            return
        _update_study(transaction, study.id, NO_LEASE)
    raise StudyChangedError


def _conclude_review(transaction: Transaction, study: DueStudy) -> None:
    """Mark the study as not due. The new version stops any other worker's review of it."""
    values = {"due_at": None, "no_wait": False, "attempts": 0, "version": study.version + 1}
    _update_study(transaction, study.id, NO_LEASE | values)


def _update_study(transaction: Transaction, study_id: int, values: ColumnValues) -> None:
    transaction.connection.execute(studies.UPDATE_STUDY, {"study": study_id} | values)
