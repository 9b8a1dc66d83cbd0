"""Verifies the audit trail's hash chain, and stores the result of the latest verification.

The head of the chain is the hash of its last event.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import delete, select

from toponode_db import schema
from toponode_db.audit.write import compute_event_hash
from toponode_db.database import Database
from toponode_db.sql_expressions import insert_row

_BATCH_EVENT_COUNT = 2000
_MISSING_HEAD_MESSAGE = (
    "The head from an earlier verification is not in the audit trail, so the end of the trail has "
    "been cut off or rewritten."
)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of verifying the chain from its first event."""

    events: int  # The number of valid events before the end or the first defect.
    head: str  # The hash of the last valid event.
    problem: str | None  # Describes the first defect.


class StoredVerification(NamedTuple):
    """A verification and the time at which it was stored."""

    verified_at: datetime
    verification: Verification


class ChainVerifier:
    """Verifies the chain incrementally, one batch of events at a time.

    A chain that was truncated or recomputed is still consistent. To detect that, the verifier
    requires the chain to contain `earlier_head` and the head of the stored verification.
    """

    def __init__(self, database: Database, earlier_head: str | None = None) -> None:
        self._database = database
        self._valid_event_count = 0
        self._head = ""
        self._has_reached_end = False
        stored = load_last_verification(database)
        self._stored_head = stored.verification.head if stored else ""
        self._missing_heads = {head for head in (self._stored_head, earlier_head) if head}

    def verify_next_batch(self) -> Verification | None:
        """Verify the next batch. Return the result at the end or at a defect, or else None."""
        try:
            return self._verify_batch()
        except ValueError, TypeError:  # The column "at" contains a value that is not a timestamp.
            return self._build_result(
                f"An event after event {self._valid_event_count} has been edited."
            )

    def verify_remaining(self) -> Verification:
        """Verify all remaining batches, and return the result."""
        verification = self.verify_next_batch()
        while verification is None:
            verification = self.verify_next_batch()
        return verification

    def store_result(self, verification: Verification) -> None:
        """Store this verifier's result for the health check and for the next verification.

        A missing `earlier_head` is not stored as a problem, because it may have been mistyped.
        After a problem, the stored head is retained, so that later verifications still require it.
        """
        is_valid = self._has_reached_end and self._stored_head not in self._missing_heads
        with self._database.write() as transaction:
            transaction.connection.execute(delete(schema.verifications))
            insert_row(
                transaction,
                schema.verifications,
                at=transaction.now,
                events=verification.events,
                head=verification.head if is_valid else self._stored_head,
                problem=None if is_valid else verification.problem,
            )

    def _verify_batch(self) -> Verification | None:
        query = (
            select(
                *schema.audit_events.c["id", "at", "actor", "action", "job_id", "detail", "hash"]
            )
            .where(schema.audit_events.c.id > self._valid_event_count)
            .order_by(schema.audit_events.c.id)
            .limit(_BATCH_EVENT_COUNT)
        )
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        for event_id, at, actor, action, job_id, detail, event_hash in rows:
            expected_id = self._valid_event_count + 1  # Event IDs are consecutive from 1.
            if event_id != expected_id:
                return self._build_result(f"Event {expected_id} has been removed or renumbered.")
            if event_hash != compute_event_hash(
                self._head, event_id, at, actor, action, job_id, detail
            ):
                return self._build_result(f"Event {event_id} has been edited or moved.")
            self._valid_event_count = event_id
            self._head = event_hash
            self._missing_heads.discard(event_hash)
        if len(rows) == _BATCH_EVENT_COUNT:
            return None
        self._has_reached_end = True
        return self._build_result(_MISSING_HEAD_MESSAGE if self._missing_heads else None)

    def _build_result(self, problem: str | None) -> Verification:
        return Verification(events=self._valid_event_count, head=self._head, problem=problem)


def verify_chain(database: Database, earlier_head: str | None = None) -> Verification:
    """Verify the whole chain, without storing the result."""
    return ChainVerifier(database, earlier_head).verify_remaining()


def load_last_verification(database: Database) -> StoredVerification | None:
    """Return the latest stored verification, or None if there has been none."""
    with database.read() as connection:
        row = connection.execute(select(schema.verifications)).mappings().first()
    if row is None:
        return None
    verification = Verification(events=row["events"], head=row["head"], problem=row["problem"])
    return StoredVerification(row["at"], verification)
