"""What lets people find things: by any part of a name, in the audit trail, and among refusals."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
LONGEST_RUN = 1000
# Letters that have no accent to take off.
PLAIN = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"}
PLAIN |= dict.fromkeys("'’", "")
DISAGREEMENTS = """
    SELECT own.job_id,
        own.bundle_checksum || other.bundle_checksum || own.verdict || '>' || other.verdict
    FROM results other JOIN results own ON own.job_id = other.job_id AND own.role = 'primary'
    JOIN jobs ON jobs.id = own.job_id
    WHERE other.role = 'shadow' AND own.verdict != other.verdict AND jobs.verdict IS NOT NULL
"""
BUNDLES = """
    UPDATE jobs SET bundle_checksum = (
        SELECT max(bundle_checksum) FROM results WHERE job_id = jobs.id AND role = 'primary'
    ) WHERE verdict IS NOT NULL
"""
TRIGRAMS = """
    DO $$ BEGIN
        CREATE EXTENSION IF NOT EXISTS pg_trgm;
        CREATE INDEX ix_studies_trigrams ON studies USING gin (name_key gin_trgm_ops);
    EXCEPTION WHEN OTHERS THEN NULL;  -- not installed, or not allowed: a search reads every name
    END $$
"""


def upgrade() -> None:
    for column in ("bundle_checksum", "disagreement"):
        op.add_column("jobs", sa.Column(column, sa.Text))
    rows = [{"job": job, "value": value} for job, value in _run(DISAGREEMENTS).all()]
    if rows:
        _run("UPDATE jobs SET disagreement = :value WHERE id = :job", rows)
    for (key,) in _run("SELECT DISTINCT name_key FROM studies").all():
        if (plain := key.translate(str.maketrans(PLAIN))) != key:
            for table in ("studies", "jobs"):
                _run(
                    f"UPDATE {table} SET name_key = :a WHERE name_key = :b", {"a": plain, "b": key}
                )
    _make_mentions()
    _make_refusals()
    _make_indexes()
    if op.get_bind().dialect.name == "postgresql":
        _run(TRIGRAMS)


def _make_indexes() -> None:
    for each in ("study_instance_uid", "patient_id", "name_key", "accession_number", "study_id"):
        op.drop_index(f"ix_jobs_{each}")
    op.drop_index("ix_studies_topograms_id")
    _run(BUNDLES)  # now that it has the fewest indexes to keep up
    of_feedback = "patient_id study_instance_uid state trust verdict bundle_checksum id"
    op.create_index("ix_jobs_feedback", "jobs", of_feedback.split())
    for table, *columns in (
        ("studies", "topograms", "id", "merged_into"),
        ("jobs", "study_id", "id"),
        ("jobs", "trust"),
        ("jobs", "disagreement"),
        ("audit_events", "actor", "action", "id"),
        ("audit_events", "at"),
        ("mentions", "first_job_id"),
        ("mentions", "study_instance_uid"),
        ("refusals", "address", "sender"),
    ):
        op.create_index(f"ix_{table}_{'_'.join(columns)}", table, columns)
    for column in ("patient_id", "accession_number"):
        op.create_index(f"ix_studies_any_case_{column}", "studies", [sa.text(f"lower({column})")])


def _make_mentions() -> None:
    table = _table(
        "mentions",
        sa.Column("event_id", ID, nullable=False),
        sa.Column("first_job_id", ID),
        sa.Column("last_job_id", ID),
        sa.Column("study_instance_uid", sa.Text),
    )
    rows: list[Any] = []
    for event, _, detail in _events("viewed", "exported", "retrieval"):
        for first, last in detail.get("jobs", ()):
            starts = range(first, last + 1, LONGEST_RUN)
            rows += [(event, each, min(last, each + LONGEST_RUN - 1), None) for each in starts]
        uids = {*detail.get("studies", ()), detail.get("study_instance_uid")} - {None}
        rows += [(event, None, None, each) for each in uids]
    op.bulk_insert(table, [dict(zip(table.c.keys()[1:], each, strict=True)) for each in rows])


def _make_refusals() -> None:
    kinds: dict[str, Any] = dict.fromkeys(("what", "sender", "address", "reason"), sa.Text)
    kinds |= {"count": sa.BigInteger, "first_at": sa.DateTime, "at": sa.DateTime}
    table = _table("refusals", *(sa.Column(*each, nullable=False) for each in kinds.items()))
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for what in ("sender", "image"):
        for _, at, detail in _events(f"{what}.refused"):
            key = what, detail["sender"], detail["address"], detail["reason"]
            row = found.setdefault(key, detail | {"what": what, "count": 0, "first_at": at})
            row |= {"count": row["count"] + detail["count"], "at": at}
    op.bulk_insert(table, sorted(found.values(), key=lambda each: each["at"]))


def _events(*actions: str) -> list[tuple[int, Any, Any]]:
    query = sa.text(
        "SELECT id, at, detail FROM audit_events WHERE action IN :actions AND job_id IS NULL"
    ).bindparams(sa.bindparam("actions", actions, expanding=True))
    rows = op.get_bind().execute(query.columns(at=sa.DateTime))
    return [(event, at, json.loads(detail)) for event, at, detail in sorted(map(tuple, rows))]


def _table(name: str, *columns: Any) -> sa.Table:
    key = sa.Column("id", ID, nullable=False), sa.PrimaryKeyConstraint("id", name=f"pk_{name}")
    return op.create_table(name, *key, *columns, sqlite_autoincrement=True)


def _run(statement: str, values: Any = None) -> Any:
    return op.get_bind().execute(sa.text(statement), values)
