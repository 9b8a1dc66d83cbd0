"""Finds and erases everything that is stored about a patient.

The audit trail remains, because it contains no names or Patient IDs.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, Select, delete, func, select

from toponode_db import audit, schema
from toponode_db.converters import build_study_row
from toponode_db.database import Database, Transaction
from toponode_db.errors import StateError
from toponode_db.patient_identity import PatientIdentifier
from toponode_db.queue import dispute_detection, job_queries, opt_outs, withdrawal_notices
from toponode_db.queue.retention import remove_blobs
from toponode_db.queue.revision_numbers import record_last_numbers
from toponode_db.queue.row_queries import load_patient_study_rows
from toponode_db.records import (
    ACTIVE_JOB_STATES,
    CLOSED_STATUSES,
    UNSENT_STATES,
    DeliveryState,
    IdentityStatus,
    Job,
    OfferedReport,
    Study,
)
from toponode_db.site_key import get_or_create_site_key

_TABLES_WITH_PATIENT_DATA = (
    schema.blobs,
    schema.deliveries,
    schema.feedback,
    schema.jobs,
    schema.studies,
)


@dataclass(frozen=True, kw_only=True)
class PatientData:
    """Everything that is stored about a patient, and about the patients merged with that one."""

    studies: dict[int, Study]  # By study ID.
    jobs: list[Job]
    report_count: int  # The number of stored report files.
    feedback_count: int  # The number of feedback labels.
    offered_reports: list[OfferedReport]  # The reports that destinations may hold.
    # The identifiers that an opt-out covers. A misfiled study (this patient's images under another
    # Patient ID) is erased, but its identifier is omitted because it belongs to another patient.
    identities: list[PatientIdentifier]
    ambiguous_job_ids: list[int]  # The IDs of jobs that are not erased, but may be this patient's.
    obstacle: str | None  # Why the patient cannot be erased now.
    is_obstacle_temporary: bool  # Whether a running node removes the obstacle without an operator.


class _Obstacle(NamedTuple):
    message: str
    is_temporary: bool


def find_patient_data(database: Database, identifier: str) -> PatientData:
    """Return what `erase_patient` would delete for `identifier`: a Patient ID or ID^^^ISSUER."""
    with database.read() as connection:
        return _load_patient_data(connection, identifier)


def erase_patient(database: Database, actor: str, identifier: str, *, opt_out: bool) -> PatientData:
    """Delete a patient's data and return it, or raise `StateError` if erasure is blocked.

    With `opt_out`, the patient's later studies are dropped too. The deleted bytes can remain in
    the database's files until they are scrubbed.
    """
    key = get_or_create_site_key(database)
    with database.write() as transaction:
        patient_data = _load_patient_data(transaction.connection, identifier)
        if patient_data.obstacle:
            raise StateError(f"Nothing was erased. {patient_data.obstacle}")
        if opt_out:
            for patient_identifier in patient_data.identities:
                opt_outs.add_opt_out(transaction, key, patient_identifier)
        study_ids = list(patient_data.studies)
        job_ids = [job.id for job in patient_data.jobs]
        conflicting_study_ids = _load_conflicting_study_ids(transaction.connection, study_ids)
        record_last_numbers(transaction, key, study_ids)
        _delete_studies(transaction, study_ids, job_ids)
        for study_id in conflicting_study_ids:
            dispute_detection.apply_disputes(transaction, actor, study_id)
        audit.record_event(
            transaction,
            actor,
            "erased" if study_ids else "opted_out",
            erased_jobs=job_ids,
            erased_studies=len(study_ids),
            opt_out=opt_out,
        )
    return patient_data


def scrub_erased_data(database: Database, actor: str) -> None:
    """Remove erased data from the database's files, unless the last erasure is already scrubbed."""
    last_event_id = select(func.coalesce(func.max(schema.audit_events.c.id), 0))
    with database.read() as connection:
        last_erasure_id = connection.scalars(last_event_id.filter_by(action="erased")).one()
        last_scrub_id = connection.scalars(last_event_id.filter_by(action="scrubbed")).one()
    if last_erasure_id > last_scrub_id:
        database.backend.scrub_tables([table.name for table in _TABLES_WITH_PATIENT_DATA])
        audit.record_standalone_event(database, actor, "scrubbed")


def _delete_studies(
    transaction: Transaction, study_ids: Sequence[int], job_ids: Sequence[int]
) -> None:
    """Delete studies, their jobs, and every row that refers to them, in foreign key order."""
    is_erased_set = schema.report_sets.c.study_id.in_(study_ids)
    set_ids = select(schema.report_sets.c.id).where(is_erased_set)
    is_erased_dispute = schema.disputes.c.study_id.in_(
        study_ids
    ) | schema.disputes.c.rival_study_id.in_(study_ids)
    remove_blobs(transaction, schema.jobs, schema.jobs.c.id.in_(job_ids))
    remove_blobs(transaction, schema.reports, schema.reports.c.set_id.in_(set_ids))
    for table, condition in (
        (schema.deliveries, schema.deliveries.c.report_id.in_(_select_report_ids(study_ids))),
        (schema.reports, schema.reports.c.set_id.in_(set_ids)),
        (schema.covers, schema.covers.c.set_id.in_(set_ids)),
        (schema.report_sets, is_erased_set),
        (schema.results, schema.results.c.job_id.in_(job_ids)),
        (schema.disputes, is_erased_dispute),
        (schema.feedback, schema.feedback.c.id.in_(_select_feedback_ids(study_ids))),
        (schema.jobs, schema.jobs.c.id.in_(job_ids)),
        (schema.studies, schema.studies.c.id.in_(study_ids)),
    ):
        transaction.connection.execute(delete(table).where(condition))


def _load_patient_data(connection: Connection, identifier: str) -> PatientData:
    requested = PatientIdentifier.parse(identifier)
    patient_studies = _load_patient_studies(connection, identifier)
    patient_jobs = _load_jobs(connection, patient_studies)
    conflicting_study_ids = _load_conflicting_study_ids(connection, patient_studies)
    conflicting_jobs = _load_jobs(connection, conflicting_study_ids)
    misfiled_jobs, ambiguous_jobs = _classify_conflicting_jobs(patient_jobs, conflicting_jobs)

    erased_studies = patient_studies | {job.study_id: job.study for job in misfiled_jobs}
    erased_jobs = [*patient_jobs, *misfiled_jobs]
    study_ids = list(erased_studies)
    stored_reports = _select_report_ids(study_ids).where(schema.reports.c.blob_id > 0)
    job_ids_without_issuer = connection.scalars(
        select(schema.jobs.c.id)
        .filter_by(patient_id=requested.patient_id, issuer_of_patient_id="")
        .where(schema.jobs.c.study_id.not_in(study_ids))
    ).all()
    obstacle = next(_iter_obstacles(connection, erased_jobs, conflicting_jobs), None)
    return PatientData(
        studies=erased_studies,
        jobs=erased_jobs,
        report_count=len(connection.execute(stored_reports).all()),
        feedback_count=len(connection.execute(_select_feedback_ids(study_ids)).all()),
        offered_reports=job_queries.load_offered_reports(
            connection, [job.id for job in erased_jobs]
        ),
        identities=_get_opt_out_identifiers(requested, patient_studies.values()),
        ambiguous_job_ids=[*(job.id for job in ambiguous_jobs), *job_ids_without_issuer],
        obstacle=obstacle.message if obstacle else None,
        is_obstacle_temporary=obstacle is not None and obstacle.is_temporary,
    )


def _load_patient_studies(connection: Connection, identifier: str) -> dict[int, Study]:
    """Return the studies of the patient and of every patient merged with that one, by study ID."""
    studies_by_id: dict[int, Study] = {}
    unvisited_rows = audit.find_patient_studies(connection, identifier)
    while unvisited_rows:
        study_row = unvisited_rows.pop()
        if study_row.id in studies_by_id:
            continue
        studies_by_id[study_row.id] = study_row.study
        merged_query = select(schema.studies).where(
            (schema.studies.c.id == study_row.merged_into)
            | (schema.studies.c.merged_into == study_row.id)
        )
        for merged_row in map(build_study_row, connection.execute(merged_query).all()):
            unvisited_rows.append(merged_row)
            if not merged_row.study.has_same_patient(study_row.study):
                unvisited_rows += load_patient_study_rows(connection, merged_row)
    return dict(sorted(studies_by_id.items()))


def _load_jobs(connection: Connection, study_ids: Collection[int]) -> list[Job]:
    return [
        job for study_id in study_ids for job in job_queries.load_study_jobs(connection, study_id)
    ]


def _load_conflicting_study_ids(connection: Connection, study_ids: Collection[int]) -> list[int]:
    """Return the other studies with which any of `study_ids` is or was in dispute."""
    query = select(schema.disputes.c.rival_study_id).where(
        schema.disputes.c.study_id.in_(list(study_ids))
    )
    return sorted(set(connection.scalars(query)) - set(study_ids))


def _classify_conflicting_jobs(
    patient_jobs: Sequence[Job], conflicting_jobs: Sequence[Job]
) -> tuple[list[Job], list[Job]]:
    """Return the misfiled and the ambiguous jobs among `conflicting_jobs`.

    Each returned job has an image of `patient_jobs` under another Patient ID. The job is misfiled,
    and is erased too, if every job of its study has such an image and is retracted. Otherwise the
    job is ambiguous, and is not erased.
    """
    image_keys = {
        key
        for job in patient_jobs
        if job.identity_status not in CLOSED_STATUSES
        for key in _get_image_keys(job)
    }
    matching_jobs = []
    retained_study_ids = set()
    for job in conflicting_jobs:
        has_patient_image = not image_keys.isdisjoint(_get_image_keys(job))
        if has_patient_image:
            matching_jobs.append(job)
        if not has_patient_image or job.identity_status is not IdentityStatus.RETRACTED:
            retained_study_ids.add(job.study_id)
    misfiled_jobs = [job for job in matching_jobs if job.study_id not in retained_study_ids]
    ambiguous_jobs = [job for job in matching_jobs if job.study_id in retained_study_ids]
    return misfiled_jobs, ambiguous_jobs


def _get_image_keys(job: Job) -> set[str]:
    """Return the SOP Instance UID of the job's image, and its pixel digest if that is known."""
    return {job.sop_instance_uid, job.pixel_digest or job.sop_instance_uid}


def _get_opt_out_identifiers(
    requested: PatientIdentifier, studies: Collection[Study]
) -> list[PatientIdentifier]:
    """Return the patient identifiers of `studies`, or only `requested` if there is no study.

    If `requested` has an issuer, it replaces the identifier of each study with the same Patient ID.
    """
    identifiers = {
        requested
        if requested.issuer and study.patient_id == requested.patient_id
        else study.patient_identifier
        for study in studies
    }
    return sorted(identifiers) or [requested]


def _iter_obstacles(
    connection: Connection, erased_jobs: Sequence[Job], conflicting_jobs: Sequence[Job]
) -> Iterator[_Obstacle]:
    """Yield the reasons why `erased_jobs` cannot be erased now."""
    # Erasing one party to a dispute would release the other party without an operator's review.
    for job in (*erased_jobs, *conflicting_jobs):
        if job.identity_status is IdentityStatus.DISPUTED:
            yield _Obstacle(
                f"Job {job.id} is in a dispute that concerns this patient. "
                "Resolve the dispute first.",
                is_temporary=False,
            )
    for job in erased_jobs:
        for delivery in job.deliveries:
            if delivery.report.is_retraction and delivery.state in UNSENT_STATES:
                yield _Obstacle(
                    f"Job {job.id}'s {delivery.report.retraction_name} has not reached "
                    f"{delivery.destination} yet. Wait for its delivery, or run "
                    f"`toponode queue retract --give-up {job.id}`.",
                    is_temporary=delivery.state is DeliveryState.PENDING,
                )
    yield from _iter_unreplaced_report_obstacles(connection, erased_jobs)


def _iter_unreplaced_report_obstacles(
    connection: Connection, erased_jobs: Sequence[Job]
) -> Iterator[_Obstacle]:
    """Yield an obstacle for each retracted report whose replacement is still to be sent."""
    active_study_ids = {
        job.study_id for job in erased_jobs if job.reports_due_at or job.state in ACTIVE_JOB_STATES
    }
    last_job_ids_by_study_id = {job.study_id: job.id for job in erased_jobs}
    for study_id, job_id in last_job_ids_by_study_id.items():
        for report in withdrawal_notices.find_retracted_reports(connection, study_id):
            if study_id in active_study_ids or report.is_replacement_pending:
                yield _Obstacle(
                    f"Destination {report.delivery.destination} still holds a retracted result "
                    f"for the study of job {job_id}. Run the node until it has delivered the next "
                    "revision, or retract the study's other jobs and give up with `--give-up`.",
                    is_temporary=True,
                )


def _select_report_ids(study_ids: Sequence[int]) -> Select[int]:
    return (
        select(schema.reports.c.id)
        .join(schema.report_sets)
        .where(schema.report_sets.c.study_id.in_(study_ids))
        .correlate(None)
    )


def _select_feedback_ids(study_ids: Sequence[int]) -> Select[int]:
    is_feedback_on_study = (
        schema.feedback.c.study_instance_uid == schema.studies.c.study_instance_uid
    ) & (schema.feedback.c.patient_id == schema.studies.c.patient_id)
    return (
        select(schema.feedback.c.id)
        .join(schema.studies, is_feedback_on_study)
        .where(schema.studies.c.id.in_(study_ids))
        .correlate(None)
    )
