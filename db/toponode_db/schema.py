"""The current table definitions.

Every change needs a migration and a new `REVISION`. A test compares these definitions with the
result of the migrations.
"""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    func,
)
from sqlalchemy.schema import SchemaItem

REVISION = "0006"

metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        "pk": "pk_%(table_name)s",
    }
)


class UtcDateTime(TypeDecorator[datetime]):
    """A timezone-aware datetime that is stored as naive UTC, because SQLite keeps no time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        """Convert an aware datetime to naive UTC for storage."""
        return value.astimezone(UTC).replace(tzinfo=None) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        """Mark a stored datetime as UTC."""
        return value.replace(tzinfo=UTC) if value else None


_ID_TYPE = BigInteger().with_variant(Integer, "sqlite")
# Text that sorts by code point on both backends, as range conditions require.
_CODE_POINT_ORDERED_TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def _define_table(name: str, *columns_and_indexes: SchemaItem) -> Table:
    """Define a table with the primary key `id`, whose values are never reused."""
    id_column = Column("id", _ID_TYPE, primary_key=True)
    # Without AUTOINCREMENT, SQLite would assign the ID of a deleted row again.
    return Table(name, metadata, id_column, *columns_and_indexes, sqlite_autoincrement=True)


def _define_required(name: str, column_type: Any = Text, **options: Any) -> Column[Any]:
    """Define a NOT NULL column."""
    return Column(name, column_type, nullable=False, **options)


def _define_foreign_key(
    name: str, table_name: str, *, nullable: bool = False, index: bool = True
) -> Column[Any]:
    """Define a column that refers to the primary key of the table `table_name`."""
    return Column(name, _ID_TYPE, ForeignKey(f"{table_name}.id"), nullable=nullable, index=index)


def _define_study_columns(*, index: bool) -> list[Column[Any]]:
    """Define the columns of a `Study` record, which both studies and jobs have."""
    return [
        _define_required("sender"),
        _define_required("study_instance_uid", index=index),
        _define_required("patient_id", index=index),
        _define_required("issuer_of_patient_id"),
        _define_required("patient_name"),
        # The normalized patient name, for searching.
        _define_required("name_key", _CODE_POINT_ORDERED_TEXT, index=index),
        _define_required("accession_number", index=index),
        _define_required("study_date"),
        _define_required("study_description"),
    ]


# The DICOM files of images and reports. A separate table keeps them out of list queries, and lets
# retention delete a file while its digest remains.
blobs = _define_table("blobs", _define_required("data", LargeBinary))

# One row for each combination of Study Instance UID and patient, with its latest patient details.
studies = _define_table(
    "studies",
    *_define_study_columns(index=True),
    # The counts of received objects: new topograms, repeated topograms and all other objects.
    _define_required("topograms", Integer),
    _define_required("repeats", Integer),
    _define_required("others", Integer),
    _define_required("first_seen_at", UtcDateTime),
    _define_required("last_seen_at", UtcDateTime),
    # Digests of the patient details from before a correction.
    Column("former_details", JSON(none_as_null=True)),
    Column("merged_into", _ID_TYPE, index=True),  # The ID of the surviving study after a merge.
    # Incremented by every change that may affect the study's reports.
    _define_required("version", Integer, default=0),
    # When the worker must next review the study's reports.
    Column("due_at", UtcDateTime, index=True),
    Column("wait_from", UtcDateTime),  # The start of the wait for a second patient position.
    _define_required("no_wait", Boolean, default=False),  # Skip the wait for a second position.
    _define_required("attempts", Integer, default=0),  # Attempts to build the reports.
    Column("lease_holder", Text),
    Column("lease_expires_at", UtcDateTime, index=True),
    Index(None, "topograms", "id", "merged_into"),
)
Index("ix_studies_any_case_patient_id", func.lower(studies.c.patient_id))
Index("ix_studies_any_case_accession_number", func.lower(studies.c.accession_number))
# On a PostgreSQL server that has pg_trgm, a migration also creates a trigram index on name_key.

# One row for each received topogram.
jobs = _define_table(
    "jobs",
    _define_required("state"),
    Column("reason", Text),
    Column("reason_code", Text),
    Column("dispute", Text),  # The reason that is displayed while the job is disputed.
    # Never NULL. It is declared nullable because SQLite cannot add a NOT NULL foreign key.
    _define_foreign_key("study_id", "studies", nullable=True, index=False),
    Column("verdict", Text),  # Copied from the primary result, for filtering.
    Column("bundle_checksum", Text),  # Copied from the primary result, for filtering.
    _define_required("priority", Integer, default=0),  # The lowest value is claimed first.
    *_define_study_columns(index=False),
    # Not unique, because some senders reuse UIDs.
    _define_required("sop_instance_uid", index=True),
    _define_required("scanner"),
    _define_required("trust", index=True),  # The `IdentityStatus`.
    # Set if the shadow bundle's verdict differs. See `encode_disagreement`.
    Column("disagreement", Text, index=True),
    # The reason code for which the reports need an operator's approval at every destination.
    Column("needs_approval", Text),
    # When retention will delete a held image, once that is scheduled.
    Column("expires_at", UtcDateTime),
    _define_foreign_key("blob_id", "blobs", nullable=True),
    _define_required("image_digest", unique=True),
    Column("pixel_digest", Text, index=True),
    Column("view", Text),
    Column("has_telling_pixels", Boolean),  # Whether the pixels identify a patient.
    # The remaining attempts to decode a held image and compare its pixels.
    Column("pixel_checks_left", Integer, index=True),
    Column("repeated_by", JSON(none_as_null=True)),  # Other senders of the same image.
    _define_required("repeats", Integer, default=0),  # How often the image was received again.
    _define_required("attempts", Integer, default=0),
    Column("lease_token", Text),
    Column("lease_expires_at", UtcDateTime),
    _define_required("received_at", UtcDateTime, index=True),
    _define_required("updated_at", UtcDateTime),
    Index(None, "state", "priority", "id"),
    Index("ix_jobs_filters", "id", "state", "verdict", "sender", "received_at"),
    # These indexes include the ID so that PostgreSQL can answer from the index alone.
    Index(None, "study_id", "id"),
    Index(
        "ix_jobs_feedback",
        "patient_id",
        "study_instance_uid",
        "state",
        "trust",
        "verdict",
        "bundle_checksum",
        "id",
    ),
)

# The classification results of each job. The column role contains a `ResultKind`.
results = _define_table(
    "results",
    _define_foreign_key("job_id", "jobs"),
    _define_required("role"),
    _define_required("verdict"),
    Column("reason", Text),
    Column("size", Text),
    Column("probabilities", JSON(none_as_null=True)),
    Column("distance", Float),
    _define_required("image_label"),
    _define_required("bundle"),
    _define_required("bundle_checksum"),
    _define_required("graph_checksum"),
    _define_required("runtime"),
    _define_required("validated", Boolean),
    Column("position", Text),
    Column("attention", JSON(none_as_null=True)),
    Column("is_partial", Boolean),
    Column("stamp", Text),  # The bundle's fingerprint.
    _define_required("created_at", UtcDateTime),
)

# Each dispute has two rows, one for each party. A party is one job, or a study if job_id is NULL.
disputes = _define_table(
    "disputes",
    _define_foreign_key("study_id", "studies"),
    Column("job_id", _ID_TYPE),
    # The rival_* columns identify the other party.
    _define_foreign_key("rival_study_id", "studies"),
    Column("rival_job_id", _ID_TYPE),
    _define_required("conflict"),
    _define_required("standing"),  # The `DisputeStatus`.
    _define_required("came_later", Boolean),  # Whether this party arrived after the other party.
)

# One row for each revision of a study's reports.
report_sets = _define_table(
    "report_sets",
    _define_foreign_key("study_id", "studies"),
    _define_required("number", Integer),
    _define_required("state"),
    _define_required("verdict"),
    Column("size", Text),
    _define_required("is_incomplete", Boolean),
    _define_required("headline"),
    _define_required("validated", Boolean),
    _define_required("is_outdated", Boolean, default=False),
    # The reports may quote another image's verdict. An operator's approval clears this.
    _define_required("may_quote", Boolean, default=False),
    # The pseudonyms of the de-identified copies. The value is empty if no copies can be made, and
    # NULL if no destination required them.
    Column("pseudonyms", JSON(none_as_null=True)),
    _define_required("created_at", UtcDateTime),
)

# Links each report set to the jobs that it covers, including later images that changed no result.
covers = _define_table(
    "covers",
    _define_foreign_key("set_id", "report_sets"),
    _define_foreign_key("job_id", "jobs"),
    _define_required("is_latest", Boolean),  # Whether this is the job's latest report set.
)

# The DICOM objects of each report set.
reports = _define_table(
    "reports",
    _define_foreign_key("set_id", "report_sets"),
    _define_required("kind"),
    _define_required("sop_class_uid"),
    _define_required("sop_instance_uid", unique=True),
    _define_required("series_instance_uid"),
    _define_foreign_key("blob_id", "blobs", nullable=True),
    _define_required("digest"),
)

# One row for each report and destination.
deliveries = _define_table(
    "deliveries",
    _define_foreign_key("report_id", "reports", index=False),
    _define_required("destination"),
    _define_required("state"),
    Column("reason", Text),
    Column("reason_code", Text),
    _define_required("attempts", Integer),
    # Whether sending has started at least once, so that the destination may have the report.
    _define_required("offered", Boolean, default=False),
    # The report was withheld from a clinical destination, and no operator has approved it since.
    Column("barred", Boolean),
    _define_required("queued_at", UtcDateTime),
    _define_required("due_at", UtcDateTime),
    # The number of accepted sends for which storage commitment was then requested.
    _define_required("sends", Integer, default=0),
    Column("commitment_due_at", UtcDateTime),  # When to send the next storage commitment request.
    _define_required("commitment_asks", Integer, default=0),  # The commitment request count.
    # The Transaction UID of the latest storage commitment request.
    Column("transaction_uid", Text, index=True),
    _define_required("updated_at", UtcDateTime),
    UniqueConstraint("report_id", "destination"),
    Index(None, "destination", "state", "due_at"),
    Index(None, "destination", "commitment_due_at"),
    Index(None, "state", "report_id"),
)

# The outcome of the latest attempt to contact each destination.
destinations = _define_table(
    "destinations",
    _define_required("name", unique=True),
    Column("problem", Text),  # NULL while the destination is reachable.
    _define_required("since", UtcDateTime),
    _define_required("checked_at", UtcDateTime),
)

# The latest heartbeat of each running node.
pulses = _define_table(
    "pulses",
    _define_required("node", unique=True),
    _define_required("roles", JSON),
    _define_required("problems", JSON),
    _define_required("at", UtcDateTime),
)

# The result of the latest verification of the audit chain. The table has at most one row.
verifications = _define_table(
    "verifications",
    _define_required("at", UtcDateTime),
    _define_required("events", BigInteger),
    _define_required("head"),  # The hash of the last valid event.
    Column("problem", Text),
)

# The bundles that the worker has loaded.
models = _define_table(
    "models",
    _define_required("role", unique=True),  # "primary" or "shadow".
    _define_required("bundle"),
    _define_required("checksum"),
    _define_required("stamp"),  # The bundle's fingerprint.
    _define_required("validated", Boolean),
    _define_required("folder"),  # The bundle's directory.
    _define_required("since", UtcDateTime),
)

# The series that backfill has requested from a PACS. Intake recognizes their images by these rows.
retrievals = _define_table(
    "retrievals",
    _define_required("source"),
    _define_required("study_instance_uid", index=True),
    _define_required("series_instance_uid"),
    _define_required("instances", Integer),  # The instance count that the PACS reported.
    _define_required("live", Boolean),  # The jobs get the priority of forwarded images.
    _define_required("deliver", Boolean),  # The reports are sent without an operator's approval.
    _define_required("asked_at", UtcDateTime),
    Column("done_at", UtcDateTime),
    UniqueConstraint("source", "series_instance_uid"),
)

# The daily counters.
tallies = _define_table(
    "tallies",
    _define_required("metric"),
    _define_required("bundle"),
    _define_required("day", Date),
    _define_required("label"),
    _define_required("count", BigInteger),
    _define_required("total", Float),
    UniqueConstraint("metric", "bundle", "day", "label"),
)

# The finding of the full examination, as a reader recorded it for a study.
feedback = _define_table(
    "feedback",
    _define_required("study_instance_uid"),
    _define_required("patient_id"),
    _define_required("label"),
    _define_required("reader"),
    _define_required("at", UtcDateTime),
    UniqueConstraint("study_instance_uid", "patient_id"),
)

# Console accounts. The password hash of a single sign-on user is empty.
users = _define_table(
    "users",
    _define_required("name", unique=True),
    _define_required("role"),
    _define_required("password_hash"),
    _define_required("created_at", UtcDateTime),
)

# The digests of console sessions and API tokens.
keys = _define_table(
    "keys",
    _define_foreign_key("user_id", "users"),
    _define_required("kind"),
    _define_required("digest", unique=True),
    _define_required("expires_at", UtcDateTime),
)

# The audit trail. Triggers, which the first migration creates, reject every UPDATE and DELETE.
audit_events = _define_table(
    "audit_events",
    _define_required("at", UtcDateTime),
    _define_required("actor"),
    _define_required("action"),
    # This is not a foreign key, because an event must outlive its job.
    Column("job_id", _ID_TYPE, index=True),
    _define_required("detail"),
    _define_required("hash"),
    Index(None, "action", "id"),
    Index(None, "actor", "action", "id"),
    Index(None, "at"),
)

# Indexes an audit event by a range of job IDs or a study UID that occurs in its detail.
mentions = _define_table(
    "mentions",
    _define_required("event_id", _ID_TYPE),
    Column("first_job_id", _ID_TYPE, index=True),
    Column("last_job_id", _ID_TYPE),
    Column("study_instance_uid", Text, index=True),
)

# The counts of refused associations, images and connections.
refusals = _define_table(
    "refusals",
    _define_required("what"),  # The kind: "sender", "image" or "connection".
    _define_required("sender"),
    _define_required("address"),
    _define_required("reason"),
    _define_required("count", BigInteger),
    _define_required("first_at", UtcDateTime),
    _define_required("at", UtcDateTime),
    Index(None, "address", "sender"),
)

# The secret from which pseudonyms and opt-out digests are derived. The table has at most one row.
site_keys = _define_table("site_keys", _define_required("secret", LargeBinary))

# The patients who opted out, as keyed digests of ID and issuer. An unknown issuer is empty.
opt_outs = _define_table(
    "opt_outs", _define_required("patient", index=True), _define_required("issuer")
)

# The last revision number of each erased study, under a keyed digest of its Study Instance UID.
erased_revisions = _define_table(
    "erased_revisions",
    _define_required("study_digest", index=True),
    _define_required("number", Integer),
)

# The last event that was forwarded to the audit record repository. The table has at most one row.
cursors = _define_table("cursors", _define_required("event_id", _ID_TYPE))
