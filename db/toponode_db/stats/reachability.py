"""Records whether each destination was reachable at the latest attempt to contact it."""

from sqlalchemy import insert, select, update

from toponode_db import audit, schema
from toponode_db.database import Database
from toponode_db.records import DestinationState


def record_outcome(database: Database, name: str, problem: str | None) -> bool:
    """Store the outcome of contacting the destination `name`. `problem` is None for a success.

    Return True if the outcome differs from the previous one. Only such a change is audited.
    """
    previous_query = select(schema.destinations.c.problem).filter_by(name=name)
    with database.write() as transaction:
        connection = transaction.connection
        previous_row = connection.execute(previous_query).first()
        has_changed = previous_row is None or previous_row.problem != problem
        values: dict[str, object] = {"problem": problem, "checked_at": transaction.now}
        if has_changed:
            values["since"] = transaction.now
            action = "destination.down" if problem else "destination.up"
            audit.record_event(transaction, "courier", action, destination=name, reason=problem)
        if previous_row is None:
            connection.execute(insert(schema.destinations), values | {"name": name})
        else:
            connection.execute(update(schema.destinations).filter_by(name=name), values)
        return has_changed


def load_destination_states(database: Database) -> dict[str, DestinationState]:
    """Return the latest outcome for each destination that has been contacted, by name."""
    with database.read() as connection:
        return {
            row["name"]: DestinationState(
                name=row["name"],
                problem=row["problem"],
                since=row["since"],
                checked_at=row["checked_at"],
            )
            for row in connection.execute(select(schema.destinations)).mappings()
        }
