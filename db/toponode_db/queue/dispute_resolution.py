"""Applies an operator's decision to vouch for a party, to retract it, or to merge two patients.

`toponode_db.rules.resolution_scope` decides which jobs and disputes each decision covers.
"""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Connection, delete, exists, select, update

from toponode_db import audit, schema
from toponode_db.database import Transaction
from toponode_db.errors import StateError
from toponode_db.queue import (
    delivery_planning,
    dispute_detection,
    job_queries,
    jobs,
    rejection_notes,
    report_sets,
    studies,
)
from toponode_db.queue.rejection_notes import RejectionNoteBuilder
from toponode_db.queue.row_queries import (
    load_dispute_rows,
    load_job_row,
    load_job_rows,
    load_patient_study_rows,
    load_study_row,
)
from toponode_db.queue.transitions import (
    request_immediate_review,
    request_review,
    set_identity_status,
    set_job_state,
    set_report_set_state,
)
from toponode_db.reasons import ReasonCode, create_reason
from toponode_db.records import (
    Conflict,
    DisputeStatus,
    IdentityStatus,
    Job,
    JobState,
    ReportSet,
    ReportSetState,
)
from toponode_db.row_types import DisputeRow, JobRow, StudyRow
from toponode_db.rules.patient_details import compute_detail_digests
from toponode_db.rules.resolution_scope import (
    find_job_lost_by_merge,
    select_disputes_to_vouch,
    select_jobs_to_retract,
    select_resolved_disputes,
)


def vouch_for_party(transaction: Transaction, actor: str, job: Job) -> None:
    """Confirm the party of `job` in its disputes. The other parties remain disputed."""
    connection = transaction.connection
    vouched_rows = select_disputes_to_vouch(
        load_job_row(connection, job.id),
        load_job_rows(connection, job.study_id),
        load_dispute_rows(connection, job.study_id),
    )
    for row in vouched_rows:
        _set_status(connection, row, DisputeStatus.VOUCHED)
        _set_other_party_status(
            connection,
            row,
            DisputeStatus.OPEN,
            only_from=(DisputeStatus.VOUCHED, DisputeStatus.UPHELD),
        )
    _propagate_decision(transaction, actor, job.study_id, vouched_rows)


def find_jobs_to_retract(connection: Connection, job: Job) -> list[JobRow]:
    """Return the jobs that a retraction of `job` would close, including that job."""
    return select_jobs_to_retract(
        load_job_row(connection, job.id),
        load_job_rows(connection, job.study_id),
        load_dispute_rows(connection, job.study_id),
        {dispute.other_study_id for dispute in job.disputes if dispute.other_job_ids},
    )


def retract_party(
    transaction: Transaction, actor: str, job: Job, build_note: RejectionNoteBuilder
) -> list[int]:
    """Retract the party of `job`, withdraw its reports, and return the IDs of the retracted jobs.

    In each dispute that the retraction resolves, the other party gets the status `UPHELD`.
    """
    connection = transaction.connection
    retracted_jobs = find_jobs_to_retract(connection, job)
    retracted_job_ids = [retracted_job.id for retracted_job in retracted_jobs]
    resolved_rows = select_resolved_disputes(
        retracted_job_ids,
        load_job_rows(connection, job.study_id),
        load_dispute_rows(connection, job.study_id),
    )
    for retracted_job in retracted_jobs:
        jobs.clear_verdict(transaction, retracted_job)
        _close_job(
            transaction, actor, retracted_job, IdentityStatus.RETRACTED, ReasonCode.RETRACTED
        )
    for row in resolved_rows:
        _set_status(connection, row, DisputeStatus.RETRACTED)
        # An image that was resent after a retraction stays held until an operator releases it.
        if row.conflict is not Conflict.RETURN:
            _set_other_party_status(
                connection, row, DisputeStatus.UPHELD, only_from=(DisputeStatus.OPEN,)
            )
    rejection_notes.withdraw_reports(
        transaction, actor, job.study_id, retracted_job_ids, build_note
    )
    _propagate_decision(transaction, actor, job.study_id, resolved_rows)
    return retracted_job_ids


def merge_patients(
    transaction: Transaction,
    actor: str,
    former_study_id: int,
    surviving_study_id: int,
    build_note: RejectionNoteBuilder,
) -> list[int]:
    """Record that the patients of two studies are one person, and return the affected job IDs.

    The affected jobs are those of `former_study_id`. If the studies have the same UID, these jobs
    and their reports move to the surviving study. Otherwise the jobs are closed, and `StateError`
    is raised if one of them may show a polyp and the surviving study lacks its image.
    """
    connection = transaction.connection
    former = load_study_row(connection, former_study_id)
    surviving = load_study_row(connection, surviving_study_id)
    former_jobs = load_job_rows(connection, former.id)
    former_dispute_rows = load_dispute_rows(connection, former.id)
    former_sets = [
        stored.report_set for stored in report_sets.load_stored_sets(connection, former.id)
    ]

    _mark_study_merged(connection, former.id, surviving.id)
    # An unsent rejection note or withdrawal notice names the former patient.
    waiting_destinations_by_set_id = {
        report_set.id: delivery_planning.withhold_retractions(
            transaction, actor, report_set.id, ReasonCode.MERGED
        )
        for report_set in former_sets
    }
    _withhold_other_studies(transaction, actor, former)

    if former.study.study_instance_uid == surviving.study.study_instance_uid:
        _transfer_study(transaction, actor, former, surviving)
        for report_set in former_sets:
            if destinations := waiting_destinations_by_set_id[report_set.id]:
                rejection_notes.queue_rejection_notes(
                    transaction, actor, surviving.id, report_set, build_note, destinations
                )
        for job in former_jobs:
            audit.record_event(transaction, actor, "job.merged", job.id)
            # The job may also conflict with a third patient.
            dispute_detection.check_job(transaction, actor, job.id)
    else:
        _check_no_image_is_lost(connection, former.id, surviving.id)
        _close_merged_study(transaction, actor, former_jobs, former_sets)
    _propagate_decision(transaction, actor, surviving.id, former_dispute_rows)
    return [job.id for job in former_jobs]


def _mark_study_merged(
    connection: Connection, former_study_id: int, surviving_study_id: int
) -> None:
    """Delete the former study's disputes, and point it and its aliases to the surviving study."""
    involves_former_study = (schema.disputes.c.study_id == former_study_id) | (
        schema.disputes.c.rival_study_id == former_study_id
    )
    connection.execute(delete(schema.disputes).where(involves_former_study))
    is_alias = (schema.studies.c.id == former_study_id) | (
        schema.studies.c.merged_into == former_study_id
    )
    connection.execute(update(schema.studies).where(is_alias), {"merged_into": surviving_study_id})


def _withhold_other_studies(transaction: Transaction, actor: str, former: StudyRow) -> None:
    """Withhold the former patient's other reports, which would recreate that patient in a PACS."""
    for study_row in load_patient_study_rows(transaction.connection, former):
        if study_row.id != former.id:
            studies.require_approval(transaction, study_row.id, ReasonCode.FORMER_PATIENT)
            delivery_planning.withhold_current_reports(
                transaction, actor, study_row.id, ReasonCode.FORMER_PATIENT
            )


def _transfer_study(
    transaction: Transaction, actor: str, former: StudyRow, surviving: StudyRow
) -> None:
    """Move the former study's jobs, report sets and feedback to the surviving study.

    The PACS has kept the UIDs, so the reports that it holds now belong to the surviving patient.
    """
    connection = transaction.connection
    delivery_planning.mark_reports_outdated(transaction, actor, former.id)
    update_waiting_jobs = update(schema.jobs).filter_by(
        study_id=former.id, needs_approval=ReasonCode.FORMER_PATIENT
    )
    connection.execute(update_waiting_jobs, {"needs_approval": None})
    for table in (schema.jobs, schema.report_sets):
        connection.execute(update(table).filter_by(study_id=former.id), {"study_id": surviving.id})
    studies.add_object_counts(
        transaction,
        surviving.id,
        topogram_count=former.topogram_count,
        repeat_count=former.repeat_count,
        other_object_count=former.other_object_count,
    )
    former_digests = (
        surviving.former_detail_digests
        | former.former_detail_digests
        | compute_detail_digests(former.study)
    )
    studies.set_patient_details(transaction, surviving.id, surviving.study, former_digests)
    request_review(transaction, former.id)
    _transfer_feedback(connection, former, surviving)


def _transfer_feedback(connection: Connection, former: StudyRow, surviving: StudyRow) -> None:
    """Reassign the study's feedback to the surviving patient, if that patient has none for it."""
    has_study_uid = schema.feedback.c.study_instance_uid == former.study.study_instance_uid
    is_former = has_study_uid & (schema.feedback.c.patient_id == former.study.patient_id)
    is_surviving = has_study_uid & (schema.feedback.c.patient_id == surviving.study.patient_id)
    if not connection.scalar(select(exists().where(is_surviving))):
        values = {"patient_id": surviving.study.patient_id}
        connection.execute(update(schema.feedback).where(is_former), values)


def _check_no_image_is_lost(
    connection: Connection, former_study_id: int, surviving_study_id: int
) -> None:
    lost_job = find_job_lost_by_merge(
        job_queries.load_study_jobs(connection, former_study_id),
        job_queries.load_study_jobs(connection, surviving_study_id),
    )
    if lost_job:
        raise StateError(
            f"The image of job {lost_job.id} has not arrived under the surviving patient, so a "
            "merge would lose it. Send the image from the PACS under that patient, or retract "
            f"job {lost_job.id}."
        )


def _close_merged_study(
    transaction: Transaction,
    actor: str,
    former_jobs: Sequence[JobRow],
    former_sets: Sequence[ReportSet],
) -> None:
    """Close the jobs of a study that another UID replaces, and stop sending its reports."""
    for job in former_jobs:
        if not job.is_closed:
            _close_job(transaction, actor, job, IdentityStatus.MERGED, ReasonCode.MERGED)
    for report_set in former_sets:
        if report_set.state is ReportSetState.CURRENT:
            set_report_set_state(transaction, report_set.id, ReportSetState.REPLACED)
        delivery_planning.withhold_undelivered(transaction, actor, report_set.id, ReasonCode.MERGED)


def _close_job(
    transaction: Transaction,
    actor: str,
    job: JobRow,
    status: IdentityStatus,
    reason_code: ReasonCode,
) -> None:
    """Give the job its final identity status, and skip it unless it is done or skipped."""
    set_identity_status(transaction, actor, job.id, status)
    if job.state not in (JobState.DONE, JobState.SKIPPED):
        reason = create_reason(reason_code)
        set_job_state(transaction, actor, job.id, JobState.SKIPPED, reason, pixel_checks_left=None)


def _set_status(connection: Connection, row: DisputeRow, status: DisputeStatus) -> None:
    connection.execute(update(schema.disputes).filter_by(id=row.id), {"standing": status})


def _set_other_party_status(
    connection: Connection,
    row: DisputeRow,
    status: DisputeStatus,
    *,
    only_from: Collection[DisputeStatus],
) -> None:
    """Set the status in the dispute's other row, if its current status is in `only_from`."""
    for other_row in load_dispute_rows(connection, row.other_party.study_id):
        is_same_dispute = other_row.party == row.other_party and other_row.other_party == row.party
        if is_same_dispute and other_row.status in only_from:
            _set_status(connection, other_row, status)


def _propagate_decision(
    transaction: Transaction, actor: str, study_id: int, changed_rows: Iterable[DisputeRow]
) -> None:
    """Update the jobs of the study and of its other parties, and have their reports reviewed.

    An operator has acted, so none of these studies waits for a second position.
    """
    affected_study_ids = {study_id} | {row.other_party.study_id for row in changed_rows}
    for affected_study_id in sorted(affected_study_ids):
        dispute_detection.apply_disputes(transaction, actor, affected_study_id)
        request_immediate_review(transaction, affected_study_id)
