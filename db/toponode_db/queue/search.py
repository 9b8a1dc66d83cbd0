"""Searches jobs and studies, with queries that stay fast in a queue of a million jobs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    and_,
    desc,
    exists,
    false,
    func,
    or_,
    select,
)

from toponode_db import schema
from toponode_db.converters import build_study_row
from toponode_db.database import Database
from toponode_db.pagination import (
    MAX_INDEX_LOOKUP_ROWS,
    Condition,
    Page,
    PageCursor,
    build_column_filter,
    choose_filter_strategy,
    load_id_page,
)
from toponode_db.patient_identity import normalize_name
from toponode_db.queue.job_queries import SELECT_JOB_DELIVERIES, load_jobs
from toponode_db.queue.studies import StudyCounts, build_study_counts
from toponode_db.records import TRUSTED_STATUSES, DeliveryState, IdentityStatus, Job, JobState
from toponode_db.sql_expressions import (
    aggregate_as_text,
    build_case_insensitive_match,
    build_id_filter,
    build_time_range_conditions,
    parse_ids,
    suppress_index,
)

_BATCH_JOB_COUNT = 500
_MAX_NAME_PARTS = 8


@dataclass(frozen=True, kw_only=True)
class StudyMatches:
    """The studies that match a search text. Reusing it saves scanning the names for each query."""

    study_ids: Sequence[int]
    # True if too many studies match by name. `study_ids` then contains only the exact matches.
    is_common_name: bool


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    """Selects the jobs that meet every condition that is given."""

    states: Sequence[JobState] = ()
    delivery: DeliveryState | None = None  # One of the job's deliveries is in this state.
    verdict: str | None = None
    sender: str | None = None
    search: str | None = None  # A whole Patient ID, Accession Number or UID, or parts of a name.
    since: datetime | None = None
    before: datetime | None = None
    reason_code: str | None = None  # The delivery that `delivery` selects has this reason code.
    excluded_destinations: Sequence[str] | None = (
        None  # That delivery is for none of these destinations.
    )
    identity_status: IdentityStatus | None = None
    disagreement: str | None = None
    lacks_feedback: bool = False
    ids: Sequence[int] | None = None
    matches: StudyMatches | None = None  # The studies that match `search`, if they are known.


def find_study_matches(database: Database, text: str) -> StudyMatches:
    """Return the studies that match the search `text`, for use in several filters."""
    with database.read() as connection:
        return _find_study_matches(connection, text)


def load_job_page(database: Database, job_filter: JobFilter, cursor: PageCursor) -> Page[Job]:
    """Return the page at `cursor` of the jobs that match `job_filter`, the newest first."""
    with database.read() as connection:
        conditions = _build_conditions(connection, job_filter)
        page = load_id_page(connection, schema.jobs.c.id, conditions, cursor)
        return page.with_items(list(reversed(load_jobs(connection, page.items))))


def count_jobs(database: Database, job_filter: JobFilter) -> int:
    """Return the number of jobs that match `job_filter`, capped like the total of a `Page`."""
    with database.read() as connection:
        conditions = _build_conditions(connection, job_filter)
        return load_id_page(connection, schema.jobs.c.id, conditions, PageCursor(limit=1)).total


def iter_job_batches(database: Database, job_filter: JobFilter) -> Iterator[list[Job]]:
    """Yield the jobs that match `job_filter` in batches, the oldest first.

    Each batch has its own read transaction, so neither memory use nor the length of a transaction
    grows with the queue.
    """
    with database.read() as connection:
        conditions = _build_conditions(connection, job_filter)
    id_query = (
        select(schema.jobs.c.id)
        .where(*conditions)
        .order_by(schema.jobs.c.id)
        .limit(_BATCH_JOB_COUNT)
    )
    last_job_id = 0
    while True:
        with database.read() as connection:
            job_ids = connection.scalars(id_query.where(schema.jobs.c.id > last_job_id)).all()
            jobs = load_jobs(connection, job_ids)
        if jobs:
            yield jobs
        if len(jobs) < _BATCH_JOB_COUNT:
            return
        last_job_id = jobs[-1].id


def find_jobs(database: Database, job_filter: JobFilter | None = None) -> Iterator[Job]:
    """Yield the jobs that match `job_filter`, or all jobs, the oldest first."""
    for jobs in iter_job_batches(database, job_filter or JobFilter()):
        yield from jobs


def find_studies_without_topogram(
    database: Database,
    search_text: str | None,
    cursor: PageCursor,
    matches: StudyMatches | None = None,
) -> Page[StudyCounts]:
    """Return the page at `cursor` of the studies for which only other objects have arrived.

    `matches` are the studies that match `search_text`, if the caller knows them.
    """
    study_id = schema.studies.c.id
    conditions = [
        schema.studies.c.topograms == 0,
        suppress_index(schema.studies.c.merged_into).is_(None),
    ]
    with database.read() as connection:
        if text := (search_text or "").strip():
            matches = matches or _find_study_matches(connection, text)
            has_common_name = _build_common_name_condition(schema.studies, text, matches)
            conditions.append(build_id_filter(study_id, matches.study_ids) | has_common_name)
        page = load_id_page(connection, study_id, conditions, cursor)
        query = select(schema.studies).where(study_id.in_(page.items)).order_by(study_id.desc())
        study_rows = [build_study_row(row) for row in connection.execute(query)]
    return page.with_items([build_study_counts(study_row) for study_row in study_rows])


def _build_conditions(connection: Connection, job_filter: JobFilter) -> list[Condition]:
    """Translate `job_filter` into conditions on the table `jobs`."""
    conditions = list(_iter_column_conditions(connection, job_filter))
    if job_filter.lacks_feedback:
        has_verdict = schema.jobs.c.verdict.is_not(None)
        has_feedback = exists().where(
            schema.feedback.c.study_instance_uid == schema.jobs.c.study_instance_uid,
            schema.feedback.c.patient_id == schema.jobs.c.patient_id,
        )
        conditions += [
            has_verdict & suppress_index(schema.jobs.c.trust).in_(TRUSTED_STATUSES),
            ~has_feedback,
        ]
    if text := (job_filter.search or "").strip():
        matches = job_filter.matches or _find_study_matches(connection, text)
        conditions.append(_build_search_condition(text, matches))
    if job_filter.delivery:
        conditions.append(_build_delivery_condition(connection, job_filter))
    return conditions


def _iter_column_conditions(connection: Connection, job_filter: JobFilter) -> Iterator[Condition]:
    """Yield the conditions that each concern one column of `jobs`.

    The index `ix_jobs_filters` covers the state, the verdict, the sender and the time of arrival.
    """
    columns = schema.jobs.c
    if job_filter.states:
        yield build_column_filter(
            connection, columns.state, lambda column: column.in_(job_filter.states)
        )
    if job_filter.identity_status:
        yield build_column_filter(
            connection, columns.trust, lambda column: column == job_filter.identity_status
        )
    if job_filter.disagreement:
        yield build_column_filter(
            connection, columns.disagreement, lambda column: column == job_filter.disagreement
        )
    if job_filter.verdict:
        yield columns.verdict == job_filter.verdict
    if job_filter.sender:
        yield columns.sender == job_filter.sender
    if job_filter.since or job_filter.before:
        yield build_column_filter(
            connection,
            columns.received_at,
            lambda column: and_(
                *build_time_range_conditions(column, job_filter.since, job_filter.before)
            ),
        )
    if job_filter.ids is not None:
        yield build_id_filter(columns.id, job_filter.ids)


def _build_delivery_condition(connection: Connection, job_filter: JobFilter) -> Condition:
    """Return the condition that a job has a delivery that matches `job_filter`."""
    query = SELECT_JOB_DELIVERIES
    if job_filter.reason_code:
        query = query.where(schema.deliveries.c.reason_code == job_filter.reason_code)
    if job_filter.excluded_destinations is not None:
        query = query.where(
            schema.deliveries.c.destination.not_in(job_filter.excluded_destinations)
        )
    indexed_query = query.where(schema.deliveries.c.state == job_filter.delivery)
    correlated_query = query.where(
        schema.covers.c.job_id == schema.jobs.c.id,
        suppress_index(schema.deliveries.c.state) == job_filter.delivery,
    )
    return choose_filter_strategy(
        connection, schema.jobs.c.id, indexed_query, correlated_query.exists()
    )


def _find_study_matches(connection: Connection, text: str) -> StudyMatches:
    name_match_ids = _load_study_ids(
        connection, _build_name_condition(schema.studies.c.name_key, text)
    )
    is_exact_match = or_(
        build_case_insensitive_match(schema.studies.c.patient_id, text),
        build_case_insensitive_match(schema.studies.c.accession_number, text),
        schema.studies.c.study_instance_uid == text,
    )
    exact_match_ids = _load_study_ids(connection, is_exact_match)
    if len(name_match_ids) == MAX_INDEX_LOOKUP_ROWS:
        return StudyMatches(study_ids=exact_match_ids, is_common_name=True)
    return StudyMatches(study_ids=name_match_ids + exact_match_ids, is_common_name=False)


def _load_study_ids(connection: Connection, condition: Condition) -> list[int]:
    """Return the IDs of at most `MAX_INDEX_LOOKUP_ROWS` studies that match `condition`."""
    matching_studies = (
        select(schema.studies.c.id).where(condition).limit(MAX_INDEX_LOOKUP_ROWS).subquery()
    )
    return parse_ids(
        connection.execute(select(aggregate_as_text(matching_studies.c.id))).scalar_one()
    )


def _build_search_condition(text: str, matches: StudyMatches) -> Condition:
    """Return the condition that a job matches `text` by its study, its UID or a report's UID."""
    job_ids = select(schema.jobs.c.id).correlate(None)
    by_study = job_ids.where(build_id_filter(schema.jobs.c.study_id, matches.study_ids))
    by_image_uid = job_ids.where(schema.jobs.c.sop_instance_uid == text)
    by_report_uid = (
        select(schema.covers.c.job_id)
        .join(schema.reports, schema.reports.c.set_id == schema.covers.c.set_id)
        .where(schema.reports.c.sop_instance_uid == text)
    )
    matching_ids = by_study.union(by_image_uid, by_report_uid).order_by(desc("id"))
    has_common_name = _build_common_name_condition(schema.jobs, text, matches)
    return schema.jobs.c.id.in_(matching_ids) | has_common_name


def _build_common_name_condition(table: Table, text: str, matches: StudyMatches) -> Condition:
    """Return the condition for the name matches that were too many to list in `matches`."""
    return _build_name_condition(table.c.name_key, text) if matches.is_common_name else false()


def _build_name_condition(name_column: ColumnElement[str], text: str) -> Condition:
    """Return the condition that a name contains every part of `text`, in any order."""
    parts = [part for part in re.split("[ .-]", normalize_name(text)) if re.search(r"\w", part)]
    if not parts:
        return false()
    return and_(
        *(_build_name_part_condition(name_column, part) for part in parts[:_MAX_NAME_PARTS])
    )


def _build_name_part_condition(name_column: ColumnElement[str], part: str) -> Condition:
    if not part.isascii():
        # Users type ideographic names without the space between their parts.
        name_column = func.replace(name_column, " ", "")
    elif not re.search("[a-z0-9]{3}", part):
        # Concatenation disables PostgreSQL's trigram index. For a part without a trigram, the
        # server would read the whole index and then every row.
        name_column = name_column + ""
    return name_column.contains(part, autoescape=True)
