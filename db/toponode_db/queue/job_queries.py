"""Loads jobs with their results, deliveries and disputes, and loads their images and reports."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import BindParameter, Connection, Executable, bindparam, func, select

from toponode_db import schema
from toponode_db.converters import (
    build_delivery,
    build_job,
    build_offered_report,
    build_report,
    build_report_set,
    build_result,
)
from toponode_db.database import Database
from toponode_db.errors import CorruptBlobError, NoSuchJobError
from toponode_db.queue import blobs
from toponode_db.queue.row_queries import load_study_row
from toponode_db.records import (
    CLOSED_STATUSES,
    Conflict,
    Delivery,
    Dispute,
    DisputeStatus,
    IdentityStatus,
    Job,
    JobState,
    OfferedReport,
    Report,
    ReportSet,
    ReportSetState,
    ResultKind,
)
from toponode_db.report_kind import RETRACTION_KINDS, ReportKind

# Selects a job ID for each of a job's deliveries: those of its latest reports, and those of every
# rejection note and withdrawal notice that concerns it.
SELECT_JOB_DELIVERIES = (
    select(schema.covers.c.job_id)
    .join(schema.reports, schema.reports.c.set_id == schema.covers.c.set_id)
    .join(schema.deliveries, schema.deliveries.c.report_id == schema.reports.c.id)
    .where(schema.covers.c.is_latest | schema.reports.c.kind.in_(RETRACTION_KINDS))
)

_MAX_DISPUTES_PER_JOB = 20
_MAX_JOB_ID = 2**63 - 1  # The database drivers reject a larger integer.
_JOB_IDS: BindParameter[Any] = bindparam("ids", expanding=True)

_OTHER_PARTY = schema.disputes.alias("other_party")
_IS_SAME_DISPUTE = (
    (_OTHER_PARTY.c.study_id == schema.disputes.c.rival_study_id)
    & (_OTHER_PARTY.c.rival_study_id == schema.disputes.c.study_id)
    & _OTHER_PARTY.c.job_id.is_not_distinct_from(schema.disputes.c.rival_job_id)
    & _OTHER_PARTY.c.rival_job_id.is_not_distinct_from(schema.disputes.c.job_id)
)
_UNDECIDED_JOB_ID = (
    select(func.min(schema.disputes.c.job_id))
    .join(_OTHER_PARTY, _IS_SAME_DISPUTE)
    .where(schema.disputes.c.study_id == schema.jobs.c.study_id)
    .where(
        schema.disputes.c.standing == DisputeStatus.OPEN,
        _OTHER_PARTY.c.standing == DisputeStatus.OPEN,
    )
    .scalar_subquery()
)
_SELECT_JOBS = (
    select(
        schema.jobs,
        schema.studies.c.due_at.label("reports_due_at"),
        _UNDECIDED_JOB_ID.label("undecided_job"),
    )
    .join(schema.studies)
    .order_by(schema.jobs.c.id)
)
_SELECT_JOBS_BY_ID = _SELECT_JOBS.where(schema.jobs.c.id.in_(_JOB_IDS))
_SELECT_STUDY_JOBS = _SELECT_JOBS.where(schema.jobs.c.study_id == bindparam("study"))
_SELECT_ACTIVE_RESULTS = select(schema.results).where(
    schema.results.c.job_id.in_(_JOB_IDS), schema.results.c.role != ResultKind.SUPERSEDED
)
_SELECT_LATEST_SETS = (
    select(schema.report_sets, schema.covers.c.job_id)
    .join(schema.covers)
    .where(schema.covers.c.job_id.in_(_JOB_IDS), schema.covers.c.is_latest)
)
_SELECT_DELIVERIES = (
    SELECT_JOB_DELIVERIES.add_columns(
        schema.deliveries, *schema.reports.c["kind", "sop_instance_uid"]
    )
    .where(schema.covers.c.job_id.in_(_JOB_IDS))
    .order_by(schema.deliveries.c.id)
)
_SELECT_OFFERED_REPORTS = (
    select(
        func.min(schema.covers.c.job_id).label("job_id"),
        *schema.deliveries.c["destination", "state"],
        *schema.reports.c["kind", "sop_class_uid", "sop_instance_uid", "series_instance_uid"],
    )
    .join_from(schema.deliveries, schema.reports)
    .join(schema.covers, schema.covers.c.set_id == schema.reports.c.set_id)
    .where(schema.deliveries.c.offered)
    .group_by(schema.deliveries.c.id, schema.reports.c.id)
    .order_by(schema.deliveries.c.id)
)
_SELECT_IMAGE = select(*schema.jobs.c["blob_id", "image_digest"]).where(
    schema.jobs.c.id == bindparam("job")
)
_SELECT_REPORT = select(schema.reports).where(schema.reports.c.id == bindparam("report"))


def load_jobs(connection: Connection, job_ids: Sequence[int]) -> list[Job]:
    """Return those of `job_ids` that exist, in ascending order of ID."""
    return _load_complete_jobs(connection, _SELECT_JOBS_BY_ID, {"ids": job_ids})


def load_job(connection: Connection, job_id: int) -> Job:
    """Return a job, or raise `NoSuchJobError`."""
    if 0 < job_id <= _MAX_JOB_ID and (jobs := load_jobs(connection, [job_id])):
        return jobs[0]
    raise NoSuchJobError(f"There is no job {job_id}. `toponode queue list` shows the job IDs.")


def get_job(database: Database, job_id: int) -> Job:
    """Load a job in a read transaction of its own, or raise `NoSuchJobError`."""
    with database.read() as connection:
        return load_job(connection, job_id)


def load_study_jobs(connection: Connection, study_id: int) -> list[Job]:
    """Return the jobs of a study, in order of arrival."""
    return _load_complete_jobs(connection, _SELECT_STUDY_JOBS, {"study": study_id})


def load_related_jobs(database: Database, job: Job) -> list[Job]:
    """Return the other jobs of the study of `job`, and the jobs that it is in dispute with."""
    conflicting_job_ids = [job_id for dispute in job.disputes for job_id in dispute.other_job_ids]
    with database.read() as connection:
        related_jobs = load_jobs(connection, conflicting_job_ids)
        related_jobs += load_study_jobs(connection, job.study_id)
    jobs_by_id = {related_job.id: related_job for related_job in related_jobs}
    return [jobs_by_id[job_id] for job_id in sorted(jobs_by_id) if job_id != job.id]


def has_result(connection: Connection, job_id: int) -> bool:
    """Return True if the job has ever been classified, even if it was retracted since."""
    query = select(schema.results.c.id).filter_by(job_id=job_id).limit(1)
    return connection.scalar(query) is not None


def count_jobs_by_state(database: Database) -> dict[JobState, int]:
    """Return the number of jobs in each state that has any."""
    query = select(schema.jobs.c.state, func.count()).group_by(schema.jobs.c.state)
    with database.read() as connection:
        return {JobState(state): job_count for state, job_count in connection.execute(query)}


def load_report_set(connection: Connection, set_id: int) -> ReportSet | None:
    """Return a report set, or None if it has been erased."""
    row = connection.execute(select(schema.report_sets).filter_by(id=set_id)).first()
    return build_report_set(row) if row else None


def load_job_image(database: Database, job_id: int) -> bytes | None:
    """Return the job's DICOM file, or None if it was removed.

    Raise `CorruptBlobError` if the stored file is corrupt.
    """
    with database.read() as connection:
        return _load_image(connection, job_id)


def load_intact_image(connection: Connection, job_id: int) -> bytes | None:
    """Return the job's DICOM file, or None if it was removed or is corrupt."""
    try:
        return _load_image(connection, job_id)
    except CorruptBlobError:
        return None


def load_report(connection: Connection, report_id: int) -> Report | None:
    """Return a report with its file, or None if it has been erased.

    Raise `CorruptBlobError` if the stored file is corrupt.
    """
    row = connection.execute(_SELECT_REPORT, {"report": report_id}).first()
    if row is None:
        return None
    return build_report(row, blobs.load_report_file(connection, row.blob_id, row.digest))


def load_job_reports(database: Database, job_id: int, kind: str | None = None) -> list[Report]:
    """Return the stored reports of the job's latest report set.

    Without `kind`, these are the identified reports. Of a withdrawn set, only the rejection note
    is returned. Raise `CorruptBlobError` if a stored file is corrupt.
    """
    kinds = [kind] if kind else [ReportKind.SR, ReportKind.SC, ReportKind.KO]
    is_not_withdrawn = schema.report_sets.c.state != ReportSetState.WITHDRAWN
    query = (
        select(schema.reports)
        .join_from(schema.reports, schema.report_sets)
        .join(schema.covers)
        .where(schema.covers.c.job_id == job_id, schema.covers.c.is_latest)
        .where(is_not_withdrawn | schema.reports.c.kind.in_(RETRACTION_KINDS))
        .where(schema.reports.c.blob_id > 0, schema.reports.c.kind.in_(kinds))
        .order_by(schema.reports.c.id)
    )
    with database.read() as connection:
        return [
            build_report(row, blobs.load_report_file(connection, row.blob_id, row.digest))
            for row in connection.execute(query).all()
        ]


def load_offered_reports(connection: Connection, job_ids: Sequence[int]) -> list[OfferedReport]:
    """Return every report on `job_ids` that a destination may hold, including replaced ones."""
    query = _SELECT_OFFERED_REPORTS.where(schema.covers.c.job_id.in_(job_ids))
    return [build_offered_report(row) for row in connection.execute(query)]


def load_offered_set_reports(connection: Connection, set_id: int) -> list[OfferedReport]:
    """Return every report of a report set that a destination may hold."""
    query = _SELECT_OFFERED_REPORTS.where(schema.covers.c.set_id == set_id)
    return [build_offered_report(row) for row in connection.execute(query)]


def load_withdrawn_reports(connection: Connection, study_id: int) -> list[OfferedReport]:
    """Return the study's withdrawn results that a destination may hold."""
    withdrawn_set_ids = select(schema.report_sets.c.id).filter_by(
        study_id=study_id, state=ReportSetState.WITHDRAWN
    )
    query = _SELECT_OFFERED_REPORTS.where(
        schema.covers.c.set_id.in_(withdrawn_set_ids),
        schema.reports.c.kind.not_in(RETRACTION_KINDS),
    )
    return [build_offered_report(row) for row in connection.execute(query)]


def _load_image(connection: Connection, job_id: int) -> bytes | None:
    row = connection.execute(_SELECT_IMAGE, {"job": job_id}).first()
    if row is None or row.blob_id is None:
        return None
    return blobs.load_image_file(connection, row.blob_id, row.image_digest)


def _load_complete_jobs(
    connection: Connection, query: Executable, parameters: Mapping[str, object]
) -> list[Job]:
    """Run a query that is derived from `_SELECT_JOBS`, and add each job's related records."""
    jobs = [build_job(row) for row in connection.execute(query, parameters)]
    if not jobs:
        return []
    id_parameters = {"ids": [job.id for job in jobs]}
    # A retracted or merged job gets no result, so that no caller can count its verdict.
    closed_job_ids = {job.id for job in jobs if job.identity_status in CLOSED_STATUSES}
    results = {
        (row.job_id, row.role): build_result(row)
        for row in connection.execute(_SELECT_ACTIVE_RESULTS, id_parameters)
        if row.job_id not in closed_job_ids
    }
    sets_by_job_id = {
        row.job_id: build_report_set(row)
        for row in connection.execute(_SELECT_LATEST_SETS, id_parameters)
    }
    deliveries_by_job_id: defaultdict[int, list[Delivery]] = defaultdict(list)
    if sets_by_job_id:
        for row in connection.execute(_SELECT_DELIVERIES, id_parameters):
            deliveries_by_job_id[row.job_id].append(build_delivery(row))
    return [
        replace(
            job,
            result=results.get((job.id, ResultKind.PRIMARY)),
            shadow=results.get((job.id, ResultKind.SHADOW)),
            reports=sets_by_job_id.get(job.id),
            deliveries=tuple(deliveries_by_job_id[job.id]),
            disputes=tuple(_iter_disputes(connection, job)),
        )
        for job in jobs
    ]


def _iter_disputes(connection: Connection, job: Job) -> Iterator[Dispute]:
    """Yield the disputes of a job that is disputed or vouched for.

    The disputes whose other party is vouched for come first.
    """
    if job.identity_status not in (IdentityStatus.DISPUTED, IdentityStatus.VOUCHED):
        return
    query = (
        select(schema.disputes, _OTHER_PARTY.c.standing.label("rival_standing"))
        .join(_OTHER_PARTY, _IS_SAME_DISPUTE)
        .where(schema.disputes.c.study_id == job.study_id)
        .where(schema.disputes.c.job_id.is_(None) | (schema.disputes.c.job_id == job.id))
        # "vouched" is the last status in alphabetical order.
        .order_by(_OTHER_PARTY.c.standing.desc(), schema.disputes.c.id)
        .limit(_MAX_DISPUTES_PER_JOB)
    )
    for row in connection.execute(query).all():
        if row.rival_job_id:
            is_other_party = schema.jobs.c.id == row.rival_job_id
        else:
            is_other_party = schema.jobs.c.study_id == row.rival_study_id
        open_job_ids_query = (
            select(schema.jobs.c.id)
            .where(is_other_party, schema.jobs.c.trust.not_in(CLOSED_STATUSES))
            .order_by(schema.jobs.c.id)
        )
        yield Dispute(
            conflict=Conflict(row.conflict),
            status=DisputeStatus(row.standing),
            other_study=load_study_row(connection, row.rival_study_id).study,
            other_study_id=row.rival_study_id,
            other_status=DisputeStatus(row.rival_standing),
            other_job_ids=tuple(connection.scalars(open_job_ids_query)),
        )
