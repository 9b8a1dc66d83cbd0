"""Heartbeats, in which each running node reports its roles and its current problems.

A node that cannot write to the database has no recent heartbeat, which the health check reports.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import delete, false, select, update

from toponode_db import schema
from toponode_db.database import Database
from toponode_db.sql_expressions import build_time_range_conditions, insert_row

HEARTBEAT_INTERVAL = timedelta(seconds=4)  # The interval between the heartbeats of one node.
_HEARTBEAT_TIMEOUT = 3 * HEARTBEAT_INTERVAL  # An older heartbeat is ignored.


@dataclass(frozen=True)
class Heartbeat:
    """The heartbeat of one node or worker process."""

    node: str  # A unique ID of the process.
    roles: Collection[str]
    problems: Sequence[tuple[str, str]]  # The name and the message of each health condition.


def write_heartbeat(database: Database, heartbeat: Heartbeat) -> bool:
    """Replace a node's heartbeat, and delete every heartbeat that is stale or in the future.

    Return True if a deleted heartbeat was in the future, which means that the clock was set back.
    """
    columns = schema.pulses.c
    with database.write() as transaction:
        now = transaction.now
        is_obsolete = (columns.node == heartbeat.node) | ~columns.at.between(
            now - _HEARTBEAT_TIMEOUT, now
        )
        statement = delete(schema.pulses).where(is_obsolete).returning(columns.at)
        deleted_times = transaction.connection.scalars(statement).all()
        insert_row(
            transaction,
            schema.pulses,
            node=heartbeat.node,
            roles=heartbeat.roles,
            problems=heartbeat.problems,
            at=now,
        )
    return any(deleted_time > now for deleted_time in deleted_times)


def delete_heartbeats(database: Database, node: str | None = None) -> None:
    """Delete the heartbeat of `node`, or all heartbeats if it is None."""
    statement = delete(schema.pulses)
    if node:
        statement = statement.filter_by(node=node)
    with database.write() as transaction:
        transaction.connection.execute(statement)


def load_recent_heartbeats(database: Database) -> list[Heartbeat]:
    """Return the heartbeats that are recent enough to show that their node is running."""
    with database.read() as connection:
        now = database.get_current_time()
        query = select(schema.pulses).where(
            *build_time_range_conditions(
                schema.pulses.c.at, now - _HEARTBEAT_TIMEOUT, now + _HEARTBEAT_TIMEOUT
            )
        )
        return [
            Heartbeat(node=row["node"], roles=row["roles"], problems=row["problems"])
            for row in connection.execute(query).mappings()
        ]


def check_writable(database: Database) -> None:
    """Raise `StorageError` if the database rejects a write. Nothing is changed."""
    with database.begin_dry_run() as transaction:
        statement = update(schema.pulses).where(false())
        transaction.connection.execute(statement, {"at": transaction.now})
