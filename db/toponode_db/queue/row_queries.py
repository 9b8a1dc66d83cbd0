"""Loads the typed rows of jobs, studies and disputes, on which the rules operate."""

from sqlalchemy import Connection, bindparam, select

from toponode_db import schema
from toponode_db.converters import build_dispute_row, build_job_row, build_study_row
from toponode_db.row_types import DisputeRow, JobRow, StudyRow

_SELECT_STUDY = select(schema.studies).where(schema.studies.c.id == bindparam("study"))
_SELECT_JOB = select(schema.jobs).where(schema.jobs.c.id == bindparam("job"))
_SELECT_STUDY_JOBS = (
    select(schema.jobs)
    .where(schema.jobs.c.study_id == bindparam("study"))
    .order_by(schema.jobs.c.id)
)
_SELECT_STUDY_DISPUTES = (
    select(schema.disputes)
    .where(schema.disputes.c.study_id == bindparam("study"))
    .order_by(schema.disputes.c.id)
)


def load_study_row(connection: Connection, study_id: int) -> StudyRow:
    """Return the row of a study that exists."""
    return build_study_row(connection.execute(_SELECT_STUDY, {"study": study_id}).one())


def load_job_row(connection: Connection, job_id: int) -> JobRow:
    """Return the row of a job that exists."""
    return build_job_row(connection.execute(_SELECT_JOB, {"job": job_id}).one())


def find_job_row(connection: Connection, job_id: int) -> JobRow | None:
    """Return the row of a job, or None if it has been erased."""
    row = connection.execute(_SELECT_JOB, {"job": job_id}).first()
    return build_job_row(row) if row else None


def load_job_rows(connection: Connection, study_id: int) -> list[JobRow]:
    """Return the rows of a study's jobs, in order of arrival."""
    rows = connection.execute(_SELECT_STUDY_JOBS, {"study": study_id})
    return [build_job_row(row) for row in rows]


def load_job_ids(connection: Connection, study_id: int) -> list[int]:
    """Return the IDs of a study's jobs, in order of arrival."""
    query = select(schema.jobs.c.id).filter_by(study_id=study_id).order_by(schema.jobs.c.id)
    return list(connection.scalars(query))


def load_dispute_rows(connection: Connection, study_id: int) -> list[DisputeRow]:
    """Return the dispute rows whose party is the study or one of its jobs, the oldest first."""
    rows = connection.execute(_SELECT_STUDY_DISPUTES, {"study": study_id})
    return [build_dispute_row(row) for row in rows]


def load_patient_study_rows(connection: Connection, study_row: StudyRow) -> list[StudyRow]:
    """Return every study of the patient of `study_row`, including that study.

    The list is empty if the patient has no Patient ID, because the studies cannot be matched then.
    """
    study = study_row.study
    if not study.patient_id:
        return []
    query = select(schema.studies).filter_by(patient_id=study.patient_id)
    candidates = [build_study_row(row) for row in connection.execute(query)]
    return [candidate for candidate in candidates if study.has_same_patient(candidate.study)]
