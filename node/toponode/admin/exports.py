"""Streams jobs, feedback and audit events as CSV or JSON Lines, in chunks of text."""

import json
from collections.abc import Iterable, Iterator
from itertools import batched

from toponode.admin.job_display import format_delivery_summary
from toponode.admin.serializers import format_event_time, serialize_event, serialize_job
from toponode_db.feedback import Feedback
from toponode_db.records import CLOSED_STATUSES, AuditEvent, Job
from toponode_model.utils.csv_writer import iter_csv_chunks

# Each of these is a key of `serialize_job`.
_JOB_COLUMNS = (
    "id", "received_at", "sender", "patient_id", "patient_name", "accession_number", "study_date",
    "study_description", "study_instance_uid", "sop_instance_uid", "scanner", "state", "reason",
    "verdict", "size", "bundle", "bundle_checksum", "validated", "deliveries", "identity",
    "study_verdict", "study_headline",
)  # fmt: skip
_FEEDBACK_COLUMNS = ("study UID", "patient ID", "label", "reader", "recorded")
_EVENT_COLUMNS = ("id", "at", "actor", "action", "job_id", "detail", "hash")
_EVENTS_PER_CHUNK = 500


def iter_jobs_csv(jobs: Iterable[Job]) -> Iterator[str]:
    """Return the chunks of a CSV file with one row for each job."""
    return iter_csv_chunks(_JOB_COLUMNS, map(_build_job_row, jobs))


def iter_feedback_csv(labeled_jobs: Iterable[tuple[int, Feedback]]) -> Iterator[str]:
    """Return the chunks of a label table for `dataset import`, with one row for each study."""
    study_feedback = dict.fromkeys(feedback for _, feedback in labeled_jobs)
    return iter_csv_chunks(_FEEDBACK_COLUMNS, map(_build_feedback_row, study_feedback))


def iter_events_csv(events: Iterable[AuditEvent]) -> Iterator[str]:
    """Return the chunks of a CSV file of `events`, from which their hashes can be recomputed."""
    return iter_csv_chunks(_EVENT_COLUMNS, map(_build_event_row, events))


def iter_events_jsonl(events: Iterable[AuditEvent]) -> Iterator[str]:
    """Yield the chunks of a JSON Lines file with one line for each event."""
    for batch in batched(events, _EVENTS_PER_CHUNK, strict=False):
        yield "".join(json.dumps(serialize_event(event)) + "\n" for event in batch)


def _build_job_row(job: Job) -> list[object]:
    values = serialize_job(job)
    values["deliveries"] = format_delivery_summary(job)
    if job.identity_status in CLOSED_STATUSES:
        # A spreadsheet must not show a retracted or merged job as "done".
        values["state"] = job.identity_status
    return [values[column] for column in _JOB_COLUMNS]


def _build_feedback_row(feedback: Feedback) -> list[object]:
    return [
        feedback.study_instance_uid,
        feedback.patient_id,
        feedback.label,
        feedback.reader,
        feedback.at.isoformat(),
    ]


def _build_event_row(event: AuditEvent) -> list[object]:
    return [
        event.id,
        format_event_time(event),
        event.actor,
        event.action,
        event.job_id,
        event.detail,
        event.hash,
    ]
