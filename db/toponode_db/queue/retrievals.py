"""Records the series that backfill requests from a PACS.

The records let backfill resume, and let intake distinguish requested images from forwarded images.
"""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import bindparam, delete, exists, select, update

from toponode_db import audit, schema
from toponode_db.converters import ColumnValues
from toponode_db.database import Database, Transaction
from toponode_db.sql_expressions import insert_row

# A PACS may continue a C-MOVE after its final response, or after backfill was killed.
_LATE_ARRIVAL_PERIOD = timedelta(minutes=10)
_MAX_RETRIEVAL_DURATION = timedelta(days=1)

_SELECT_ACTIVE_RETRIEVAL = (
    select(schema.retrievals)
    .where(
        schema.retrievals.c.study_instance_uid == bindparam("uid"),
        schema.retrievals.c.done_at.is_(None)
        | (schema.retrievals.c.done_at > bindparam("done_after")),
        schema.retrievals.c.asked_at > bindparam("requested_after"),
    )
    .order_by(schema.retrievals.c.id.desc())
    .limit(1)
)


@dataclass(frozen=True)
class Retrieval:
    """A request to a PACS for one series."""

    source: str
    study_instance_uid: str
    series_instance_uid: str
    instances: int  # The number of instances that the PACS reported for the series.
    live: bool  # The study is recent, so its jobs get the priority of forwarded images.
    deliver: bool  # Its reports are sent without an operator's approval.


def is_retrieved(database: Database, retrieval: Retrieval) -> bool:
    """Return True if the series was retrieved, has not grown since, and its study is stored."""
    query = select(schema.retrievals.c.id).where(
        schema.retrievals.c.source == retrieval.source,
        schema.retrievals.c.series_instance_uid == retrieval.series_instance_uid,
        schema.retrievals.c.instances >= retrieval.instances,
        schema.retrievals.c.done_at.is_not(None),
        exists().where(
            schema.studies.c.study_instance_uid == schema.retrievals.c.study_instance_uid
        ),
    )
    with database.read() as connection:
        return connection.scalar(query) is not None


def begin_retrieval(database: Database, actor: str, retrieval: Retrieval) -> int:
    """Record and audit `retrieval` in place of any earlier one of its series, and return its ID."""
    delete_earlier = delete(schema.retrievals).filter_by(
        source=retrieval.source, series_instance_uid=retrieval.series_instance_uid
    )
    # These keys are both column names and keys of the audit event's detail.
    values: ColumnValues = {
        "source": retrieval.source,
        "study_instance_uid": retrieval.study_instance_uid,
        "series_instance_uid": retrieval.series_instance_uid,
        "instances": retrieval.instances,
        "live": retrieval.live,
        "deliver": retrieval.deliver,
    }
    with database.write() as transaction:
        transaction.connection.execute(delete_earlier)
        audit.record_event(transaction, actor, "retrieval", None, **values)
        return insert_row(transaction, schema.retrievals, **values, asked_at=transaction.now)


def complete_retrieval(database: Database, retrieval_id: int) -> None:
    """Record that the PACS has finished sending the series of a retrieval."""
    statement = update(schema.retrievals).filter_by(id=retrieval_id)
    with database.write() as transaction:
        transaction.connection.execute(statement, {"done_at": transaction.now})


def load_study_arrivals(database: Database, study_instance_uid: str) -> tuple[int, set[str]]:
    """Return the number of objects ever received for a study, and its jobs' SOP Instance UIDs."""
    object_count = schema.studies.c.topograms + schema.studies.c.repeats + schema.studies.c.others
    count_query = select(object_count).where(
        schema.studies.c.study_instance_uid == study_instance_uid
    )
    uid_query = select(schema.jobs.c.sop_instance_uid).filter_by(
        study_instance_uid=study_instance_uid
    )
    with database.read() as connection:
        return sum(connection.scalars(count_query)), set(connection.scalars(uid_query))


def find_active_retrieval(transaction: Transaction, study_instance_uid: str) -> Retrieval | None:
    """Return the latest retrieval for which images of the study may still be arriving."""
    parameters = {
        "uid": study_instance_uid,
        "done_after": transaction.now - _LATE_ARRIVAL_PERIOD,
        "requested_after": transaction.now - _MAX_RETRIEVAL_DURATION,
    }
    row = transaction.connection.execute(_SELECT_ACTIVE_RETRIEVAL, parameters).first()
    if row is None:
        return None
    return Retrieval(
        source=row.source,
        study_instance_uid=row.study_instance_uid,
        series_instance_uid=row.series_instance_uid,
        instances=row.instances,
        live=row.live,
        deliver=row.deliver,
    )
