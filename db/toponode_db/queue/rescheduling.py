"""Resets the due times of pending work after the system clock or the settings have changed."""

from sqlalchemy import select, update

from toponode_db import schema
from toponode_db.backends.base import Topic
from toponode_db.database import Database
from toponode_db.records import DeliveryState


def reschedule_pending_work(database: Database) -> None:
    """Make every future study review, delivery and commitment request due now.

    The workers then postpone whatever must still wait, by the current clock and settings.
    """
    with database.write() as transaction:
        now = transaction.now
        is_waiting_study = schema.studies.c.due_at > now
        is_pending_delivery = schema.deliveries.c.state == DeliveryState.PENDING
        has_known_destination = schema.deliveries.c.destination.in_(
            select(schema.destinations.c.name)
        )
        # Update wait_from before due_at, because `is_waiting_study` reads the old due_at.
        for column, condition in (
            (schema.studies.c.wait_from, is_waiting_study),
            (schema.studies.c.due_at, is_waiting_study),
            (schema.deliveries.c.due_at, is_pending_delivery),
            (schema.deliveries.c.commitment_due_at, has_known_destination),
        ):
            statement = update(column.table).where(column > now, condition)
            transaction.connection.execute(statement, {column.name: now})
        transaction.topics_to_notify.update(Topic)
