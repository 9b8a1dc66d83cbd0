"""Appends events to the audit trail."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from typing import cast

from sqlalchemy import insert, select

from toponode_db import schema
from toponode_db.database import Database, Transaction

# With this limit, a query finds the ranges that contain a job ID by searching only the ranges whose
# first_job_id is at most this far below that ID.
MAX_JOB_ID_RANGE_LENGTH = 1000

_INSERT_EVENT = insert(schema.audit_events)
_SELECT_LAST_EVENT = (
    select(schema.audit_events.c.id, schema.audit_events.c.hash)
    .order_by(schema.audit_events.c.id.desc())
    .limit(1)
)


def compute_event_hash(
    previous_hash: str,
    event_id: int,
    at: datetime,
    actor: str,
    action: str,
    job_id: int | None,
    detail_json: str,
) -> str:
    """Return an event's hash. The format is documented in docs/audit.md and must not change."""
    timestamp = at.isoformat(timespec="microseconds")
    fields = [previous_hash, event_id, timestamp, actor, action, job_id, detail_json]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def record_event(
    transaction: Transaction, actor: str, action: str, job_id: int | None = None, **detail: object
) -> None:
    """Append an event in the transaction that makes the change which it describes.

    `detail` must never contain a patient's name, because an event cannot be edited or deleted.
    """
    previous_id, previous_hash = transaction.connection.execute(_SELECT_LAST_EVENT).first() or (
        0,
        "",
    )
    event_id = previous_id + 1
    detail_json = _encode_detail(detail)
    event_hash = compute_event_hash(
        previous_hash, event_id, transaction.now, actor, action, job_id, detail_json
    )
    values = {
        "id": event_id,
        "at": transaction.now,
        "actor": actor,
        "action": action,
        "job_id": job_id,
        "detail": detail_json,
        "hash": event_hash,
    }
    transaction.connection.execute(_INSERT_EVENT, values)
    if mention_rows := list(_iter_mention_rows(event_id, detail)):
        transaction.connection.execute(insert(schema.mentions), mention_rows)


def record_standalone_event(
    database: Database, actor: str, action: str, job_id: int | None = None, /, **detail: object
) -> None:
    """Append an event that accompanies no other change, in a transaction of its own."""
    with database.write() as transaction:
        record_event(transaction, actor, action, job_id, **detail)


def record_event_if_changed(database: Database, actor: str, action: str, **detail: object) -> None:
    """Append an event unless the latest event with the same `action` has the same `detail`."""
    latest_detail_query = (
        select(schema.audit_events.c.detail)
        .filter_by(action=action)
        .order_by(schema.audit_events.c.id.desc())
        .limit(1)
    )
    with database.write() as transaction:
        if transaction.connection.scalar(latest_detail_query) != _encode_detail(detail):
            record_event(transaction, actor, action, None, **detail)


def record_access(
    database: Database,
    actor: str,
    action: str,
    resource: str,
    job_ids: Collection[int],
    **detail: object,
) -> None:
    """Record that `actor` viewed or exported `resource`, which shows the patients of `job_ids`.

    A single job is stored as the event's `job_id`, and several jobs as ranges of IDs.
    """
    if len(job_ids) == 1:
        (job_id,) = job_ids
        record_standalone_event(database, actor, action, job_id, what=resource, **detail)
    else:
        job_id_ranges = _compress_to_ranges(job_ids) or None
        record_standalone_event(
            database, actor, action, None, what=resource, jobs=job_id_ranges, **detail
        )


def _compress_to_ranges(job_ids: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and the last ID of each run of consecutive IDs."""
    ranges: list[tuple[int, int]] = []
    for job_id in sorted(job_ids):
        if ranges:
            first_id, last_id = ranges[-1]
            if job_id == last_id + 1 and job_id - first_id < MAX_JOB_ID_RANGE_LENGTH:
                ranges[-1] = (first_id, job_id)
                continue
        ranges.append((job_id, job_id))
    return ranges


def _encode_detail(detail: Mapping[str, object]) -> str:
    return json.dumps({key: value for key, value in detail.items() if value is not None})


def _iter_mention_rows(event_id: int, detail: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """Yield the rows that index an event by the job ID ranges and the study UIDs in `detail`."""
    # A multi-row INSERT requires the same keys in every row.
    empty_row: dict[str, object] = {
        "event_id": event_id,
        "first_job_id": None,
        "last_job_id": None,
        "study_instance_uid": None,
    }
    job_id_ranges = cast(Iterable[tuple[int, int]], detail.get("jobs") or ())
    for first_id, last_id in job_id_ranges:
        yield empty_row | {"first_job_id": first_id, "last_job_id": last_id}
    study_uids = cast(Iterable[str], detail.get("studies") or ())
    for study_uid in {*study_uids, detail.get("study_instance_uid")} - {None}:
        yield empty_row | {"study_instance_uid": study_uid}
