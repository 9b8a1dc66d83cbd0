"""Applies state transitions, each with its audit event and its notifications.

Every change to the state of a job, a report set or a delivery goes through this module, which
checks it against `toponode_db.rules.transitions`.
"""

from datetime import datetime
from typing import TypedDict, Unpack

from sqlalchemy import bindparam, case, exists, select, update

from toponode_db import audit, schema
from toponode_db.backends.base import Topic
from toponode_db.converters import ColumnValues, serialize_reason
from toponode_db.database import Transaction
from toponode_db.reasons import CLINICAL_WITHHOLD_CODES, Reason, ReasonCode, append_peer_comment
from toponode_db.records import (
    ACTIVE_JOB_STATES,
    DeliveryState,
    IdentityStatus,
    JobState,
    ReportSetState,
)
from toponode_db.rules.transitions import (
    DELIVERY_TRANSITIONS,
    IDENTITY_TRANSITIONS,
    JOB_TRANSITIONS,
    REPORT_SET_TRANSITIONS,
    check_transition,
)
from toponode_db.sql_expressions import suppress_index

UPDATE_DELIVERY = update(schema.deliveries).where(schema.deliveries.c.id == bindparam("delivery"))

_WHERE_JOB_ID = schema.jobs.c.id == bindparam("job")
_UPDATE_JOB = update(schema.jobs).where(_WHERE_JOB_ID)
_SELECT_JOB_STATE = select(*schema.jobs.c["state", "trust", "study_id"]).where(_WHERE_JOB_ID)
_SELECT_DELIVERY_STATE = (
    select(*schema.deliveries.c["state", "destination"], *schema.reports.c["kind", "set_id"])
    .join_from(schema.deliveries, schema.reports)
    .where(schema.deliveries.c.id == bindparam("delivery"))
)
_SELECT_COVERED_JOB_IDS = (
    select(schema.covers.c.job_id)
    .where(schema.covers.c.set_id == bindparam("set"))
    .order_by("job_id")
)

_IS_JOB_OF_STUDY = schema.jobs.c.study_id == schema.studies.c.id
_HAS_UNFINISHED_JOB = exists().where(
    _IS_JOB_OF_STUDY,
    suppress_index(schema.jobs.c.state).in_(ACTIVE_JOB_STATES)
    | suppress_index(schema.jobs.c.pixel_checks_left).is_not(None),
)
_HAS_DONE_JOB = exists().where(
    _IS_JOB_OF_STUDY, suppress_index(schema.jobs.c.state) == JobState.DONE
)
# A destination may need a withdrawal notice although no job of the study is done any more.
_HAS_WITHDRAWN_SET = exists().where(
    schema.report_sets.c.study_id == schema.studies.c.id,
    schema.report_sets.c.state == ReportSetState.WITHDRAWN,
)
_IS_READY_FOR_REVIEW = (_HAS_DONE_JOB | _HAS_WITHDRAWN_SET) & ~_HAS_UNFINISHED_JOB
_REQUEST_REVIEW = (
    update(schema.studies)
    .where(schema.studies.c.id == bindparam("study"))
    .values(
        version=schema.studies.c.version + 1,
        attempts=0,
        due_at=case((_IS_READY_FOR_REVIEW, bindparam("now", type_=schema.UtcDateTime))),
    )
)


class JobColumns(TypedDict, total=False):
    """The columns of `jobs` that may change without an audit event. Omitted ones are unchanged."""

    attempts: int
    priority: int
    needs_approval: ReasonCode | None
    dispute: str | None
    lease_token: str
    lease_expires_at: datetime
    expires_at: datetime
    pixel_checks_left: int | None  # Remaining attempts to decode a held image and compare pixels.
    pixel_digest: str
    has_telling_pixels: bool  # The stored name of `Pixels.is_identifying`.
    view: str | None
    verdict: str | None
    bundle_checksum: str | None
    disagreement: str | None
    blob_id: int
    repeats: int
    repeated_by: list[str]
    updated_at: datetime


class DeliveryColumns(TypedDict, total=False):
    """The counters and times of a delivery. Omitted ones are unchanged."""

    attempts: int
    sends: int  # The number of accepted transfers for which storage commitment was requested.
    commitment_asks: int  # The number of storage commitment requests.
    queued_at: datetime
    due_at: datetime
    commitment_due_at: datetime


def update_job(transaction: Transaction, job_id: int, **columns: Unpack[JobColumns]) -> bool:
    """Set `columns` of a job without changing its state. Return False if it has been erased."""
    return transaction.connection.execute(_UPDATE_JOB, {"job": job_id, **columns}).rowcount > 0


def set_job_state(
    transaction: Transaction,
    actor: str,
    job_id: int,
    state: JobState,
    reason: Reason | None = None,
    **columns: Unpack[JobColumns],
) -> None:
    """Move a job to `state`, or raise `StateError` if that transition is not allowed.

    The job's lease and its scheduled expiry end, unless `columns` sets new ones.
    """
    job = transaction.connection.execute(_SELECT_JOB_STATE, {"job": job_id}).one()
    old_state = JobState(job.state)
    check_transition(JOB_TRANSITIONS, f"Job {job_id}", old_state, state)
    reason_columns = serialize_reason(reason)
    values = {
        "job": job_id,
        "state": state,
        "updated_at": transaction.now,
        "lease_token": None,
        "lease_expires_at": None,
        "expires_at": None,
        **reason_columns,
        **columns,
    }
    transaction.connection.execute(_UPDATE_JOB, values)
    audit.record_event(transaction, actor, f"job.{state}", job_id, **reason_columns)
    if state is JobState.QUEUED:
        transaction.topics_to_notify.add(Topic.JOBS)
    if state is JobState.DONE:
        _request_review_and_restart_wait(transaction, job.study_id)
    elif state not in (JobState.RUNNING, old_state):
        request_review(transaction, job.study_id)


def requeue_job(transaction: Transaction, actor: str, job_id: int) -> None:
    """Queue a job for classification, and reset its attempt count."""
    set_job_state(transaction, actor, job_id, JobState.QUEUED, attempts=0)


def set_identity_status(
    transaction: Transaction,
    actor: str,
    job_id: int,
    status: IdentityStatus,
    dispute_reason: str | None = None,
) -> None:
    """Change a job's identity status, or raise `StateError` if that transition is not allowed."""
    job = transaction.connection.execute(_SELECT_JOB_STATE, {"job": job_id}).one()
    check_transition(IDENTITY_TRANSITIONS, f"Job {job_id}", IdentityStatus(job.trust), status)
    values = {"job": job_id, "trust": status, "dispute": dispute_reason}
    transaction.connection.execute(_UPDATE_JOB, values)
    action = "job.dispute_ended" if status is IdentityStatus.UNQUESTIONED else f"job.{status}"
    audit.record_event(transaction, actor, action, job_id, reason=dispute_reason)
    _request_review_and_restart_wait(transaction, job.study_id)


def set_report_set_state(transaction: Transaction, set_id: int, state: ReportSetState) -> None:
    """Move a report set to `state`, or raise `StateError` if that transition is not allowed."""
    connection = transaction.connection
    old_state = connection.scalars(select(schema.report_sets.c.state).filter_by(id=set_id)).one()
    check_transition(
        REPORT_SET_TRANSITIONS, f"Report set {set_id}", ReportSetState(old_state), state
    )
    connection.execute(update(schema.report_sets).filter_by(id=set_id), {"state": state})


def set_delivery_state(
    transaction: Transaction,
    actor: str,
    delivery_id: int,
    state: DeliveryState,
    reason: Reason | None,
    peer_comment: str = "",
    **columns: Unpack[DeliveryColumns],
) -> list[int]:
    """Move a delivery to `state`, and return the IDs of the jobs that its report covers.

    Each of those jobs gets an audit event. `peer_comment` may name a patient, so it is appended to
    the stored reason but is not audited.
    """
    connection = transaction.connection
    delivery = connection.execute(_SELECT_DELIVERY_STATE, {"delivery": delivery_id}).one()
    old_state = DeliveryState(delivery.state)
    check_transition(DELIVERY_TRANSITIONS, f"Delivery {delivery_id}", old_state, state)
    reason_columns = serialize_reason(reason)
    values = {
        "delivery": delivery_id,
        "state": state,
        "commitment_due_at": None,
        "updated_at": transaction.now,
        **reason_columns,
        **columns,
    }
    if reason:
        values["reason"] = append_peer_comment(reason.text, peer_comment)
        if reason.code in CLINICAL_WITHHOLD_CODES:
            values["barred"] = True
    connection.execute(UPDATE_DELIVERY, values)

    detail = {"destination": delivery.destination, "report": delivery.kind} | reason_columns
    job_ids = load_covered_job_ids(transaction, delivery.set_id)
    for job_id in job_ids:
        audit.record_event(transaction, actor, f"delivery.{state}", job_id, **detail)
    if state is DeliveryState.PENDING:
        transaction.topics_to_notify.add(Topic.DELIVERIES)
    return job_ids


def load_covered_job_ids(transaction: Transaction, set_id: int) -> list[int]:
    """Return the IDs of the jobs that a report set covers, in ascending order."""
    return list(transaction.connection.scalars(_SELECT_COVERED_JOB_IDS, {"set": set_id}))


def request_review(transaction: Transaction, study_id: int) -> None:
    """Make the worker review the study's reports, as soon as none of its jobs is unfinished.

    This increments the study's version, which invalidates any review that is in progress.
    """
    _request_review(transaction, study_id, {})


def request_immediate_review(transaction: Transaction, study_id: int) -> None:
    """Request a review of the study's reports that does not wait for a second position."""
    _request_review(transaction, study_id, {"no_wait": True})


def _request_review_and_restart_wait(transaction: Transaction, study_id: int) -> None:
    _request_review(transaction, study_id, {"wait_from": transaction.now})


def _request_review(transaction: Transaction, study_id: int, wait_columns: ColumnValues) -> None:
    parameters = {"study": study_id, "now": transaction.now, **wait_columns}
    transaction.connection.execute(_REQUEST_REVIEW, parameters)
    transaction.topics_to_notify.add(Topic.JOBS)
