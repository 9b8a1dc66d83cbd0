"""Records which bundle the worker has loaded in each role, "primary" or "shadow"."""

from dataclasses import dataclass

from sqlalchemy import delete, select

from toponode_db import audit, schema
from toponode_db.database import Database
from toponode_db.records import LoadedModel
from toponode_db.sql_expressions import insert_row


@dataclass(frozen=True, kw_only=True)
class BundleDescription:
    """Identifies a bundle that the worker has loaded."""

    name: str
    is_validated: bool
    checksum: str
    fingerprint: str  # Covers the bundle and its validation claims.
    directory: str


def record_loaded_model(database: Database, role: str, bundle: BundleDescription | None) -> None:
    """Store the bundle that is loaded in `role`, or None for no bundle, and audit any change."""
    values = _serialize_bundle(bundle) if bundle else {}
    stored_query = select(
        *schema.models.c["bundle", "validated", "checksum", "stamp", "folder"]
    ).filter_by(role=role)
    with database.write() as transaction:
        stored_row = transaction.connection.execute(stored_query).mappings().first()
        if values == dict(stored_row or {}):
            return
        transaction.connection.execute(delete(schema.models).filter_by(role=role))
        if bundle:
            insert_row(transaction, schema.models, role=role, since=transaction.now, **values)
        audit.record_event(transaction, "worker", f"model.{role}", None, **values)


def get_loaded_model(database: Database, role: str = "primary") -> LoadedModel | None:
    """Return the bundle that the worker last loaded in `role`, or None if there is none."""
    with database.read() as connection:
        row = connection.execute(select(schema.models).filter_by(role=role)).mappings().first()
    if row is None:
        return None
    return LoadedModel(
        bundle=row["bundle"],
        checksum=row["checksum"],
        fingerprint=row["stamp"],
        validated=row["validated"],
        directory=row["folder"],
        since=row["since"],
    )


def _serialize_bundle(bundle: BundleDescription) -> dict[str, object]:
    """Return the column values of `bundle`, which are also the detail of its audit event."""
    return {
        "bundle": bundle.name,
        "validated": bundle.is_validated,
        "checksum": bundle.checksum,
        "stamp": bundle.fingerprint,
        "folder": bundle.directory,
    }
