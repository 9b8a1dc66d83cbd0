"""Recognizes the studies of which nothing is stored, not even a count.

These are the studies of patients who opted out, and the objects that the node itself created.
"""

from sqlalchemy import Connection, bindparam, insert, select

from toponode_db import schema
from toponode_db.database import Database, Transaction
from toponode_db.patient_identity import PatientIdentifier
from toponode_db.records import TEST_PATIENT_ID, Study
from toponode_db.site_key import SiteKey, load_site_key

_SELECT_ISSUER_DIGESTS = select(schema.opt_outs.c.issuer).where(
    schema.opt_outs.c.patient == bindparam("patient")
)


def is_study_excluded(connection: Connection, study: Study) -> bool:
    """Return True if `study` is a test study, a de-identified copy, or an opted-out patient's."""
    if study.patient_id == TEST_PATIENT_ID:
        return True
    key = load_site_key(connection)
    if key is None:  # Opt-outs and de-identified copies both need a key, so there are none.
        return False
    if _has_opted_out(connection, key, study.patient_identifier):
        return True
    return key.has_signed(study.study_instance_uid)


def is_study_excluded_in_database(database: Database, study: Study) -> bool:
    """Call `is_study_excluded` in a read transaction of its own."""
    with database.read() as connection:
        return is_study_excluded(connection, study)


def add_opt_out(transaction: Transaction, key: SiteKey, identifier: PatientIdentifier) -> None:
    """Exclude the patient's later studies. Only keyed digests of `identifier` are stored."""
    connection = transaction.connection
    patient_digest = _compute_digest(key, identifier.patient_id)
    issuer_digest = _compute_digest(key, identifier.issuer)
    issuer_digests = connection.scalars(_SELECT_ISSUER_DIGESTS, {"patient": patient_digest}).all()
    if issuer_digest not in issuer_digests:
        values = {"patient": patient_digest, "issuer": issuer_digest}
        connection.execute(insert(schema.opt_outs), values)


def _has_opted_out(connection: Connection, key: SiteKey, identifier: PatientIdentifier) -> bool:
    """Return True if an opt-out matches `identifier`. An empty issuer matches any issuer."""
    parameters = {"patient": _compute_digest(key, identifier.patient_id)}
    issuer_digests = connection.scalars(_SELECT_ISSUER_DIGESTS, parameters).all()
    if not identifier.issuer:
        return bool(issuer_digests)
    return "" in issuer_digests or _compute_digest(key, identifier.issuer) in issuer_digests


def _compute_digest(key: SiteKey, text: str) -> str:
    """Return the keyed, case-insensitive digest of `text`, or "" if `text` is empty."""
    return key.compute_digest("opt-out", text.casefold()).hex() if text else ""
