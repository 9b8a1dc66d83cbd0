"""Counts the associations, images and connections that the node has refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import RowMapping, delete, select

from toponode_db import schema
from toponode_db.database import Database
from toponode_db.pagination import Page, PageCursor, load_id_page
from toponode_db.sql_expressions import insert_row


class RefusalKey(NamedTuple):
    """Identifies the refusals that are counted together."""

    kind: str  # "sender", "image" or "connection".
    sender: str
    address: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """All the refusals of one kind, from one sender and address, for one reason."""

    what: str  # The kind: "sender", "image" or "connection".
    sender: str
    address: str
    reason: str
    count: int
    first_at: datetime
    at: datetime  # The time of the latest refusal.


def add_counts(database: Database, counts: Mapping[RefusalKey, int]) -> None:
    """Add `counts` to the stored refusals.

    Each row is deleted and inserted again, so that the order of IDs is the order of recency.
    """
    with database.write() as transaction:
        for (kind, sender, address, reason), new_count in counts.items():
            key_values = {"what": kind, "sender": sender, "address": address, "reason": reason}
            previous_row = transaction.connection.execute(
                delete(schema.refusals)
                .filter_by(**key_values)
                .returning(*schema.refusals.c["count", "first_at"])
            ).first()
            previous_count, first_at = previous_row or (0, transaction.now)
            insert_row(
                transaction,
                schema.refusals,
                **key_values,
                count=previous_count + new_count,
                first_at=first_at,
                at=transaction.now,
            )


def load_refusal_page(database: Database, search_text: str, cursor: PageCursor) -> Page[Refusal]:
    """Return one page of the refusals whose sender or address contains `search_text`."""
    columns = schema.refusals.c
    conditions = []
    if search_text:
        sender_and_address = columns.sender + " " + columns.address
        conditions.append(sender_and_address.icontains(search_text, autoescape=True))
    with database.read() as connection:
        page = load_id_page(connection, columns.id, conditions, cursor)
        query = (
            select(schema.refusals).where(columns.id.in_(page.items)).order_by(columns.id.desc())
        )
        return page.with_items(
            [_build_refusal(row) for row in connection.execute(query).mappings()]
        )


def _build_refusal(row: RowMapping) -> Refusal:
    return Refusal(
        what=row["what"],
        sender=row["sender"],
        address=row["address"],
        reason=row["reason"],
        count=row["count"],
        first_at=row["first_at"],
        at=row["at"],
    )
