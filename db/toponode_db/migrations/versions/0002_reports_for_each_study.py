"""Reports belong to a study, disputes are rows, and reasons have codes.

Each pair of reports that exists becomes a set of number 0, which covers its one job. Nothing is
made due, so the upgrade alone reports nothing again.
"""

import json
from itertools import permutations
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
ORDERED = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
DETAILS = (
    "sender, study_instance_uid, patient_id, issuer_of_patient_id, patient_name, name_key, "
    "accession_number, study_date, study_description"
)
# A reason's code, by how its words begin or what they hold. The first that fits counts.
JOB_CODES = {
    "Its image will be removed%": "expiring",
    "No one released it%": "expired",
    "The study %queue release%": "not_colonography",
    "The job has been retracted%": "retracted",
    "%has classified the same pixels%": "same_pixels",
    "The view is %": "other_view",
    "%It will be tried again%": "interrupted",
    "%so the image may be the cause%": "keeps_failing",
    "The image caused an unexpected%": "unexpected_error",
}
DELIVERY_CODES = {
    "Another image has this one%": "disputed",
    "The job has been retracted%": "retracted",
    "A later result replaces%": "replaced",
    "%take% this report.": "unrouted",
    "The model is not validated%": "unvalidated",
    "The image has no Patient ID%": "no_patient_id",
    "It is from a past study%": "past_study",
    "It replaces an earlier result%": "reclassified",
    "Given up after%": "timed_out",
    "%commit%": "not_committed",
    "%did not confirm it%": "not_committed",
    "%sends it again.%": "refused",
    "%will be tried again%": "put_off",
}


def upgrade() -> None:
    for table in ("deliveries", "reports", "studies"):  # SQLite cannot alter their constraints
        op.execute(f"CREATE TABLE old_{table} AS SELECT * FROM {table}")
        op.drop_table(table)
    _make_studies()
    _alter_jobs()
    _split_studies()
    _make_reports()
    _make_disputes()
    _make_models()
    for table in ("deliveries", "reports", "studies"):
        op.drop_table(f"old_{table}")


def _table(name: str, *parts: Any, **kinds: Any) -> None:
    """A column is required unless its kind comes in a list. A kind in words is a link."""
    indexes = kinds.pop("indexes", "")
    columns = []
    for column, given in kinds.items():
        kind = given[0] if isinstance(given, list) else given
        link: list[Any] = [ID, sa.ForeignKey(f"{kind}.id")] if isinstance(kind, str) else [kind]
        columns.append(sa.Column(column, *link, nullable=isinstance(given, list)))
    key = sa.Column("id", ID, primary_key=True)
    op.create_table(name, key, *columns, *parts, sqlite_autoincrement=True)
    _index(name, indexes)


def _index(table: str, indexes: str) -> None:
    for each in indexes.split():
        op.create_index(f"ix_{table}_{each.replace('+', '_')}", table, each.split("+"))


def _fill(table: str, columns: str, query: str) -> None:
    """With the rows' own ids."""
    op.get_bind().execute(sa.text(f"INSERT INTO {table} (id, {columns}) {query}"))
    if op.get_bind().dialect.name == "postgresql":
        op.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}")
        op.execute(f"ANALYZE {table}")


def _code(codes: dict[str, str], otherwise: str) -> str:
    cases = " ".join(f"WHEN reason LIKE '{words}' THEN '{code}'" for words, code in codes.items())
    return f"CASE WHEN reason IS NULL THEN NULL {cases} ELSE {otherwise} END"


def _rows(query: str, **values: Any) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query), values))


def _run(statement: str, **values: Any) -> None:
    op.get_bind().execute(sa.text(statement), values)


def _make_studies() -> None:
    """There was a row for each sender."""
    _table(
        "studies",
        **dict.fromkeys(DETAILS.split(", "), sa.Text) | {"name_key": ORDERED},
        **dict.fromkeys(("topograms", "repeats", "others"), sa.Integer),
        **dict.fromkeys(("first_seen_at", "last_seen_at"), sa.DateTime),
        former_details=[sa.JSON],
        merged_into=[ID],
        version=sa.Integer,
        due_at=[sa.DateTime],
        wait_from=[sa.DateTime],
        no_wait=sa.Boolean,
        attempts=sa.Integer,
        lease_holder=[sa.Text],
        lease_expires_at=[sa.DateTime],
        indexes="study_instance_uid patient_id name_key accession_number topograms+id due_at "
        "lease_expires_at merged_into",
    )
    _fill(
        "studies",
        f"{DETAILS}, topograms, repeats, others, first_seen_at, last_seen_at, "
        "version, attempts, no_wait",
        f"""SELECT id, {DETAILS}, all_topograms, all_repeats, all_others, first_at, last_at, 0, 0,
        false FROM old_studies JOIN (
            SELECT min(id) AS first_id, sum(topograms) AS all_topograms,
            sum(repeats) AS all_repeats, sum(others) AS all_others, min(first_seen_at) AS first_at,
            max(last_seen_at) AS last_at FROM old_studies GROUP BY study_instance_uid, patient_id
        ) AS sums ON id = first_id""",
    )


def _alter_jobs() -> None:
    op.execute("ALTER TABLE jobs RENAME COLUMN identity TO trust")
    op.execute("ALTER TABLE jobs RENAME COLUMN held_back TO needs_approval")
    kind = ID.compile(op.get_bind().dialect)
    op.execute(
        f"ALTER TABLE jobs ADD COLUMN study_id {kind} "
        "CONSTRAINT fk_jobs_study_id REFERENCES studies (id)"
    )
    for table, name, kind_of in (
        ("jobs", "reason_code", sa.Text),
        ("jobs", "dispute", sa.Text),
        ("jobs", "view", sa.Text),
        ("jobs", "has_telling_pixels", sa.Boolean),
        ("jobs", "pixel_checks_left", sa.Integer),
        ("jobs", "repeated_by", sa.JSON),
        ("results", "position", sa.Text),
        ("results", "attention", sa.JSON),
        ("results", "is_partial", sa.Boolean),
        ("results", "stamp", sa.Text),
    ):
        op.add_column(table, sa.Column(name, kind_of))
    by_state = """CASE state WHEN 'done' THEN 'not_assessed' WHEN 'failed' THEN 'unreadable'
        ELSE 'other' END"""
    _run(
        f"""UPDATE jobs SET study_id = (
            SELECT id FROM studies
            WHERE study_instance_uid = jobs.study_instance_uid AND patient_id = jobs.patient_id
        ),
        reason_code = CASE WHEN state = 'held' AND trust = 'disputed' THEN 'disputed'
            ELSE {_code(JOB_CODES, by_state)} END,
        verdict = CASE WHEN trust = 'retracted' THEN NULL ELSE verdict END,
        needs_approval = CASE WHEN needs_approval LIKE 'It is from a past%' THEN 'past_study'
            WHEN needs_approval IS NOT NULL THEN 'reclassified' END"""
    )
    _index("jobs", "study_id pixel_digest pixel_checks_left")
    positions = ("supine", "prone", "right decubitus", "left decubitus")
    cases = " ".join(f"WHEN image_label LIKE '{each},%' THEN '{each}'" for each in positions)
    # What was validated then has the stamp of no bundle today.
    stamp = "bundle_checksum || CASE WHEN validated THEN ' validated' ELSE '' END"
    _run(f"UPDATE results SET position = CASE {cases} END, is_partial = false, stamp = {stamp}")


def _split_studies() -> None:
    """One Patient ID may have two issuers, and with no ID two names are two patients."""
    whose = "CASE WHEN patient_id = '' THEN name_key ELSE issuer_of_patient_id END"
    told = f"patient_id = '' OR {whose} <> ''"
    shared = f"""SELECT study_id FROM jobs WHERE {told} GROUP BY study_id
        HAVING count(DISTINCT {whose}) > 1"""
    patients = f"""SELECT {whose}, min(id) FROM jobs WHERE study_id = :study AND ({told})
        GROUP BY 1 ORDER BY 2"""
    for (study,) in _rows(shared):
        for who, job in _rows(patients, study=study)[1:]:
            [(new,)] = _rows(
                f"""INSERT INTO studies ({DETAILS}, topograms, repeats, others, first_seen_at,
                last_seen_at, version, attempts, no_wait) SELECT {DETAILS}, 1, 0, 0, received_at,
                received_at, 0, 0, false FROM jobs WHERE id = :job RETURNING id""",
                job=job,
            )
            moved = f"UPDATE jobs SET study_id = :new WHERE study_id = :study AND {whose} = :who"
            _run(moved, new=new, study=study, who=who)
    # A study's details are its last topogram's, unless those are blank.
    latest = ", ".join(
        f"""{each} = coalesce((SELECT {each} FROM jobs WHERE study_id = studies.id AND {each} <> ''
        ORDER BY id DESC LIMIT 1), {each})"""
        for each in ("patient_name", "name_key", "accession_number", "issuer_of_patient_id")
    )
    count = "(SELECT count(*) FROM jobs WHERE study_id = studies.id)"
    _run(f"UPDATE studies SET {latest}, topograms = {count} WHERE topograms > 0")


def _make_reports() -> None:
    _table(
        "report_sets",
        study_id="studies",
        number=sa.Integer,
        **dict.fromkeys(("state", "verdict", "headline"), sa.Text),
        size=[sa.Text],
        **dict.fromkeys(("is_incomplete", "validated", "is_outdated", "may_quote"), sa.Boolean),
        created_at=sa.DateTime,
        indexes="study_id",
    )
    _table(
        "covers", set_id="report_sets", job_id="jobs", is_latest=sa.Boolean, indexes="set_id job_id"
    )
    _table(
        "reports",
        sa.UniqueConstraint("sop_instance_uid", name="uq_reports_sop_instance_uid"),
        set_id="report_sets",
        **dict.fromkeys(
            ("kind", "sop_class_uid", "sop_instance_uid", "series_instance_uid"), sa.Text
        ),
        blob_id=["blobs"],
        digest=sa.Text,
        indexes="set_id blob_id",
    )
    _table(
        "deliveries",
        sa.UniqueConstraint("report_id", "destination", name="uq_deliveries_report_id_destination"),
        report_id="reports",
        **dict.fromkeys(("destination", "state"), sa.Text),
        **{each: [sa.Text] for each in ("reason", "reason_code", "transaction_uid")},
        **dict.fromkeys(("attempts", "sends", "commitment_asks"), sa.Integer),
        offered=sa.Boolean,
        **dict.fromkeys(("queued_at", "due_at", "updated_at"), sa.DateTime),
        commitment_due_at=[sa.DateTime],
        indexes="destination+state+due_at destination+commitment_due_at state+report_id "
        "transaction_uid",
    )
    # A report quoted the results that its study had by then, so it is no more validated than they.
    # If one of them has been retracted, it is out of date.
    _fill(
        "report_sets",
        "study_id, number, state, verdict, size, headline, is_incomplete, validated, is_outdated, "
        "may_quote, created_at",
        """SELECT own.id, study_id, 0, CASE WHEN trust = 'retracted' THEN 'withdrawn'
            WHEN role = 'primary' THEN 'current' ELSE 'replaced' END,
        own.verdict, size, '', false, validated AND NOT EXISTS (
            SELECT 1 FROM jobs AS sibling JOIN results AS quoted ON quoted.job_id = sibling.id
            WHERE sibling.study_id = jobs.study_id AND sibling.id <> jobs.id AND quoted.id < own.id
            AND quoted.role <> 'shadow' AND NOT quoted.validated AND NOT EXISTS (
                SELECT 1 FROM results AS newer WHERE newer.job_id = sibling.id AND newer.validated
                AND newer.role <> 'shadow' AND newer.id > quoted.id AND newer.id < own.id
            )
        ), EXISTS (
            SELECT 1 FROM jobs AS sibling JOIN results AS quoted ON quoted.job_id = sibling.id
            WHERE sibling.study_id = jobs.study_id AND sibling.trust = 'retracted'
            AND quoted.id < own.id
        ), true, created_at
        FROM results AS own JOIN jobs ON jobs.id = own.job_id
        WHERE own.id IN (SELECT result_id FROM old_reports)""",
    )
    _fill(
        "covers",
        "set_id, job_id, is_latest",
        "SELECT id, id, job_id, role = 'primary' FROM results "
        "WHERE id IN (SELECT id FROM report_sets)",
    )
    same = "kind, sop_class_uid, sop_instance_uid, series_instance_uid, blob_id, digest"
    _fill("reports", f"{same}, set_id", f"SELECT id, {same}, result_id FROM old_reports")
    same = (
        "report_id, destination, state, reason, transaction_uid, attempts, sends, commitment_asks, "
        "offered, queued_at, due_at, updated_at, commitment_due_at"
    )
    code = _code(DELIVERY_CODES, "CASE state WHEN 'pending' THEN 'unreachable' ELSE 'other' END")
    _fill("deliveries", f"{same}, reason_code", f"SELECT id, {same}, {code} FROM old_deliveries")


def _make_disputes() -> None:
    """From the jobs that are marked, and whichever jobs contradict them."""
    _table(
        "disputes",
        study_id="studies",
        job_id=[ID],
        rival_study_id="studies",
        rival_job_id=[ID],
        **dict.fromkeys(("conflict", "standing"), sa.Text),
        came_later=sa.Boolean,
        indexes="study_id rival_study_id",
    )
    columns = "id, study_id, study_instance_uid, sop_instance_uid, patient_id, pixel_digest, trust"
    found = {}
    for job in _rows(f"SELECT {columns} FROM jobs WHERE trust IN ('disputed', 'vouched')"):
        for other in _rows(
            f"SELECT {columns} FROM jobs WHERE id <> :id AND study_instance_uid <> '' "
            "AND (study_instance_uid = :study OR sop_instance_uid = :image)",
            id=job.id,
            study=job.study_instance_uid,
            image=job.sop_instance_uid,
        ):
            if conflict := _conflict(job, other):
                sides = [
                    (e.study_id, None if conflict == "study_uid" else e.id) for e in (job, other)
                ]
                found[frozenset(sides)] = conflict
    for pair, conflict in found.items():
        trusts = {
            (study, job): {
                each.trust
                for each in _rows("SELECT id, trust FROM jobs WHERE study_id = :study", study=study)
                if job in (None, each.id)
            }
            for study, job in pair
        }
        for own, rival in permutations(pair):
            _run(
                "INSERT INTO disputes (study_id, job_id, rival_study_id, rival_job_id, conflict, "
                "standing, came_later) VALUES (:a, :b, :c, :d, :conflict, :standing, :later)",
                **dict(zip("abcd", own + rival, strict=True)),
                conflict=conflict,
                standing=_standing(trusts[own], trusts[rival]),
                later=own[1] > rival[1] if own[1] else own[0] > rival[0],
            )


def _conflict(job: Any, other: Any) -> str | None:
    if job.study_instance_uid == other.study_instance_uid and job.study_id != other.study_id:
        return "study_uid"
    same_uid = job.sop_instance_uid == other.sop_instance_uid
    if same_uid and job.patient_id != other.patient_id:
        return "image_uid"
    if other.trust == "retracted" and (same_uid or job.pixel_digest == other.pixel_digest):
        return "return"
    if same_uid and other.pixel_digest not in (None, job.pixel_digest):
        return "other_pixels"
    return "image_uid" if same_uid and job.study_id != other.study_id else None


def _standing(own: set[str], rival: set[str]) -> str:
    if own == {"retracted"}:
        return "retracted"
    if "disputed" in own:
        return "open"
    if "vouched" in own:
        return "vouched"
    return "upheld" if rival == {"retracted"} else "open"


def _make_models() -> None:
    """The bundle in service was known only from the audit trail."""
    _table(
        "models",
        sa.UniqueConstraint("role", name="uq_models_role"),
        **dict.fromkeys(("role", "bundle", "checksum", "stamp", "folder"), sa.Text),
        validated=sa.Boolean,
        since=sa.DateTime,
    )
    last = "SELECT id, detail FROM audit_events WHERE action = :action ORDER BY id DESC LIMIT 1"
    for role in ("primary", "shadow"):
        for event, detail in _rows(last, action=f"model.{role}"):
            if facts := json.loads(detail):
                _run(
                    "INSERT INTO models (role, bundle, checksum, stamp, folder, validated, since) "
                    "SELECT :role, :bundle, :checksum, :checksum, :folder, false, at "
                    "FROM audit_events WHERE id = :event",
                    **{key: facts[key] for key in ("bundle", "checksum", "folder")},
                    role=role,
                    event=event,
                )
