"""Assigns revision numbers, which keep increasing even if a study is erased and then sent again.

An archive still holds the reports of an erased study. If the numbering restarted, the new result
would get the UIDs of an old report, and a viewer would open the old result first.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, insert, select

from toponode_db import schema
from toponode_db.database import Transaction
from toponode_db.queue.report_sets import StoredSet
from toponode_db.site_key import SiteKey, load_site_key

_SELECT_LAST_ERASED_NUMBER = select(func.max(schema.erased_revisions.c.number)).where(
    schema.erased_revisions.c.study_digest == bindparam("digest")
)


def load_next_number(
    connection: Connection, study_instance_uid: str, stored_sets: Sequence[StoredSet]
) -> int:
    """Return the number of the revision that follows `stored_sets` and any erased revisions."""
    if stored_sets:
        return 1 + max(stored.report_set.number for stored in stored_sets)
    key = load_site_key(connection)
    if not key:  # An erasure creates the site key, so no study has been erased.
        return 1
    parameters = {"digest": _compute_study_digest(key, study_instance_uid)}
    last_erased_number: int | None = connection.scalar(_SELECT_LAST_ERASED_NUMBER, parameters)
    return 1 + (last_erased_number or 0)


def record_last_numbers(transaction: Transaction, key: SiteKey, study_ids: Sequence[int]) -> None:
    """Store the last revision number of each study, under a keyed digest, before it is erased."""
    last_numbers = (
        select(schema.studies.c.study_instance_uid, func.max(schema.report_sets.c.number))
        .join_from(schema.studies, schema.report_sets)
        .where(schema.studies.c.id.in_(study_ids))
        .group_by(schema.studies.c.study_instance_uid)
    )
    for study_instance_uid, number in transaction.connection.execute(last_numbers).all():
        values = {"study_digest": _compute_study_digest(key, study_instance_uid), "number": number}
        transaction.connection.execute(insert(schema.erased_revisions), values)


def _compute_study_digest(key: SiteKey, study_instance_uid: str) -> str:
    return key.compute_digest("erased study", study_instance_uid).hex()
