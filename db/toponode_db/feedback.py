"""Feedback: the finding of the full CT examination, which a reader records for a study."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, RowMapping, case, delete, insert, select

from toponode_db import audit, schema
from toponode_db.database import Database
from toponode_db.errors import StateError
from toponode_db.queue.job_queries import load_job
from toponode_db.records import TRUSTED_STATUSES, JobState, Study
from toponode_db.sql_expressions import aggregate_as_text, parse_ids, suppress_index

_WHERE_JOB_MATCHES_FEEDBACK = (
    schema.jobs.c.study_instance_uid == schema.feedback.c.study_instance_uid
) & (schema.jobs.c.patient_id == schema.feedback.c.patient_id)
_WHERE_JOB_IS_TRUSTED = suppress_index(schema.jobs.c.trust).in_(TRUSTED_STATUSES)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """The label that a reader recorded for one study."""

    study_instance_uid: str
    patient_id: str
    label: str
    reader: str  # The audit actor who recorded the label.
    at: datetime


@dataclass(frozen=True, kw_only=True)
class StudyGroup:
    """A group of studies that have the same feedback label and the same verdicts.

    Only a job that is done and trusted contributes a verdict.
    """

    label: str
    verdicts: set[str]  # The verdicts that the requested bundle gave to each study's images.
    has_other_verdicts: bool  # Whether each study has a verdict from a different bundle.
    is_trusted: bool  # Whether each study has at least one trusted job.
    study_count: int  # The number of studies in the group.
    job_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class _JobGroup:
    """A group of jobs with the same feedback label, verdict, bundle match and trusted status."""

    label: str
    verdict: str | None  # None unless the jobs are done and trusted.
    is_from_requested_bundle: bool
    is_trusted: bool
    feedback_ids: list[int]  # One for each job, and one for each study that has no job.
    job_ids: list[int]


def record_feedback(database: Database, actor: str, job_id: int, label: str | None) -> None:
    """Set the feedback label of the study that contains `job_id`, or remove it if None."""
    with database.write() as transaction:
        study = load_job(transaction.connection, job_id).study
        if not study.study_instance_uid:
            raise StateError(
                f"Feedback cannot be recorded for job {job_id}, because its image has no Study "
                "Instance UID."
            )
        study_key = {"study_instance_uid": study.study_instance_uid, "patient_id": study.patient_id}
        transaction.connection.execute(delete(schema.feedback).filter_by(**study_key))
        if label:
            values = study_key | {"label": label, "reader": actor, "at": transaction.now}
            transaction.connection.execute(insert(schema.feedback), values)
        audit.record_event(transaction, actor, "feedback", job_id, label=label or "removed")


def load_study_feedback(database: Database, study: Study) -> Feedback | None:
    """Return the feedback for `study`, or None if no reader has recorded any."""
    query = select(schema.feedback).filter_by(
        study_instance_uid=study.study_instance_uid, patient_id=study.patient_id
    )
    with database.read() as connection:
        row = connection.execute(query).mappings().first()
        return _build_feedback(row) if row else None


def load_labeled_jobs(database: Database) -> list[tuple[int, Feedback]]:
    """Return the ID and the feedback of each trusted job whose study has feedback."""
    query = (
        select(schema.jobs.c.id.label("job_id"), schema.feedback)
        .join_from(schema.feedback, schema.jobs, _WHERE_JOB_MATCHES_FEEDBACK)
        .where(_WHERE_JOB_IS_TRUSTED)
        .order_by(schema.feedback.c.id)
    )
    with database.read() as connection:
        rows = connection.execute(query).mappings()
        return [(row["job_id"], _build_feedback(row)) for row in rows]


def load_study_groups(database: Database, bundle_checksum: str) -> list[StudyGroup]:
    """Group the studies that have feedback by label and by the verdicts of `bundle_checksum`.

    The database returns a few groups of jobs, which is much faster than one row for each study.
    Studies whose jobs fall into the same job groups then form one group of studies.
    """
    with database.read() as connection:
        job_groups = _load_job_groups(connection, bundle_checksum)

    group_indexes_by_study: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for index, job_group in enumerate(job_groups):
        for feedback_id in job_group.feedback_ids:
            group_indexes_by_study[feedback_id] += (index,)

    job_ids_by_indexes: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for job_group in job_groups:
        # The lengths differ for the group of the studies that have no job.
        for feedback_id, job_id in zip(job_group.feedback_ids, job_group.job_ids, strict=False):
            job_ids_by_indexes[group_indexes_by_study[feedback_id]].append(job_id)

    return [
        _build_study_group(
            [job_groups[index] for index in indexes], study_count, job_ids_by_indexes[indexes]
        )
        for indexes, study_count in Counter(group_indexes_by_study.values()).items()
    ]


def _load_job_groups(connection: Connection, bundle_checksum: str) -> list[_JobGroup]:
    has_verdict = _WHERE_JOB_IS_TRUSTED & (suppress_index(schema.jobs.c.state) == JobState.DONE)
    group_columns = (
        schema.feedback.c.label,
        case((has_verdict, schema.jobs.c.verdict)).label("counted_verdict"),
        (schema.jobs.c.bundle_checksum == bundle_checksum).label("is_from_requested_bundle"),
        _WHERE_JOB_IS_TRUSTED.label("is_trusted"),
    )
    query = (
        select(
            *group_columns,
            aggregate_as_text(schema.feedback.c.id).label("feedback_ids"),
            aggregate_as_text(schema.jobs.c.id).label("job_ids"),
        )
        # With an inner join, SQLite would scan all jobs.
        .outerjoin_from(schema.feedback, schema.jobs, _WHERE_JOB_MATCHES_FEEDBACK)
        .group_by(*group_columns)
    )
    return [
        _JobGroup(
            label=row["label"],
            verdict=row["counted_verdict"],
            is_from_requested_bundle=bool(row["is_from_requested_bundle"]),
            is_trusted=bool(row["is_trusted"]),
            feedback_ids=parse_ids(row["feedback_ids"]),
            job_ids=parse_ids(row["job_ids"]),
        )
        for row in connection.execute(query).mappings()
    ]


def _build_study_group(
    job_groups: Sequence[_JobGroup], study_count: int, job_ids: list[int]
) -> StudyGroup:
    return StudyGroup(
        label=job_groups[0].label,
        verdicts={
            group.verdict
            for group in job_groups
            if group.verdict and group.is_from_requested_bundle
        },
        has_other_verdicts=any(
            group.verdict and not group.is_from_requested_bundle for group in job_groups
        ),
        is_trusted=any(group.is_trusted for group in job_groups),
        study_count=study_count,
        job_ids=job_ids,
    )


def _build_feedback(row: RowMapping) -> Feedback:
    return Feedback(
        study_instance_uid=row["study_instance_uid"],
        patient_id=row["patient_id"],
        label=row["label"],
        reader=row["reader"],
        at=row["at"],
    )
