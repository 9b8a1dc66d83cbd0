"""The queue's transactions, on SQLite and on PostgreSQL, without a node."""

import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select, text

from tests.support.queue import (
    SR_ROUTE,
    add_job,
    build_arrival,
    finish_with_report,
    finish_with_result,
)
from toponode_db import audit, schema
from toponode_db.audit.write import compute_event_hash
from toponode_db.backends.base import Topic
from toponode_db.backends.revisions import build_alembic_config
from toponode_db.errors import (
    LeaseLostError,
    NoSuchJobError,
    StateError,
    StorageError,
    StudyChangedError,
)
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import (
    delivery_attempts,
    delivery_planning,
    job_queries,
    jobs,
    leases,
    search,
    storage_commitment,
    studies,
    study_review,
)
from toponode_db.queue.enqueue import enqueue_arrival
from toponode_db.queue.search import JobFilter
from toponode_db.queue.transitions import set_job_state
from toponode_db.reasons import ReasonCode, create_reason
from toponode_db.records import DeliveryState, JobState, Route
from toponode_db.report_kind import ReportKind
from toponode_db.rules.delivery_planning import PlanMode
from toponode_db.rules.transitions import JOB_TRANSITIONS
from toponode_db.stats import daily_counters

pytestmark = pytest.mark.both_databases


def claim_one_job(database, **options):
    (lease,) = jobs.claim_jobs(database, **options)
    return lease


def add_reported_job(database, **study_attributes):
    """Add job 1 and report it, and return the due delivery of its SR."""
    add_job(database, **study_attributes)
    finish_with_report(database, claim_one_job(database))
    return delivery_attempts.find_due_delivery(database, "pacs")


def retry_first_report_set(database, route):
    with database.write() as transaction:
        delivery_planning.plan_deliveries(
            transaction, "operator", 1, lambda context: [route], PlanMode.RETRY
        )


def find_job_ids(database, search_text=None):
    return [job.id for job in search.find_jobs(database, JobFilter(search=search_text))]


def test_migrations_build_current_schema(database):
    with database.read() as connection:
        differences = compare_metadata(MigrationContext.configure(connection), schema.metadata)
        head_revision = ScriptDirectory.from_config(
            build_alembic_config(connection)
        ).get_current_head()

    # Only a migration defines PostgreSQL's trigram index.
    expected = [("remove_index", "ix_studies_trigrams")] if database.backend.is_shared else []
    assert [(change, index.name) for change, index in differences] == expected
    assert head_revision == schema.REVISION


def test_sqlite_database_has_required_version_pragmas_and_permissions(tmp_path, exit_stack):
    database = exit_stack.enter_context(open_database(tmp_path / "data"))
    add_job(database)

    with database.read() as connection:
        version = connection.scalar(text("SELECT sqlite_version()"))
        assert tuple(map(int, version.split("."))) >= (3, 51, 3)
        assert connection.scalar(text("PRAGMA journal_mode")) == "wal"
        assert connection.scalar(text("PRAGMA synchronous")) == 2  # FULL
        assert connection.scalar(text("PRAGMA auto_vacuum")) == 2  # INCREMENTAL
    for path in (database.sqlite_path.parent, *database.sqlite_path.parent.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_open_database_rejects_schema_of_later_release(database, url):
    with database.write() as transaction:
        transaction.connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(StorageError, match="Upgrade Toponode"):
        open_database(database.data_directory, url)


def test_open_database_recommends_restore_for_invalid_file(tmp_path):
    (tmp_path / "toponode.sqlite").write_text("not a database, but long enough to have a header")

    with pytest.raises(StorageError, match="Restore it"):
        open_database(tmp_path)


def test_enqueue_counts_repeat_without_new_job(database):
    image = build_arrival()

    first = enqueue_arrival(database, image, JobState.QUEUED)
    repeat = enqueue_arrival(database, image, JobState.QUEUED)

    assert (first.job_id, first.state) == (1, JobState.QUEUED)
    assert (repeat.job_id, repeat.state) == (1, None)
    assert job_queries.get_job(database, 1).repeats == 1
    counts = studies.load_study_counts(database, 1)
    assert counts.topograms == 1
    assert counts.repeats == 1


def test_claim_gives_each_job_to_exactly_one_worker(database, url):
    job_ids = [add_job(database) for _ in range(60)]

    def claim_until_empty():
        claimed_ids = []
        with open_database(database.data_directory, url) as worker_database:
            while batch := jobs.claim_jobs(worker_database, limit=2):
                claimed_ids += [lease.job_id for lease in batch]
        return claimed_ids

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(claim_until_empty) for _ in range(4)]

    assert sorted(job_id for future in futures for job_id in future.result()) == job_ids


def test_claim_isolates_job_that_keeps_crashing_worker(database):
    first_id = add_job(database)
    second_id = add_job(database)

    batches = []
    for _ in range(jobs.MAX_ATTEMPTS):
        batches.append([lease.job_id for lease in jobs.claim_jobs(database, limit=8)])
        leases.recover_leases(database, "The worker crashed.")

    assert batches == [[first_id, second_id], [first_id], [first_id], [first_id], [first_id]]
    assert [job.state for job in search.find_jobs(database)] == ["failed", "queued"]


def test_recover_leases_revokes_only_expired_lease(database):
    add_job(database)
    add_job(database)
    expired_lease = claim_one_job(database, lease_duration=timedelta())
    valid_lease = claim_one_job(database)

    recovered_jobs = leases.recover_leases(database, "The lease expired.", overdue=timedelta())

    assert [job.id for job in recovered_jobs] == [expired_lease.job_id]
    new_lease = claim_one_job(database)
    with pytest.raises(LeaseLostError):
        finish_with_report(database, expired_lease)
    finish_with_report(database, new_lease)
    finish_with_report(database, valid_lease)
    assert [len(job.deliveries) for job in search.find_jobs(database)] == [1, 1]


def test_recover_leases_revokes_only_leases_of_given_worker(database):
    add_job(database)
    add_job(database)
    crashed_lease = claim_one_job(database, worker_id="one")
    valid_lease = claim_one_job(database, worker_id="one2")

    recovered_jobs = leases.recover_leases(database, "The worker crashed.", "one")

    assert [job.id for job in recovered_jobs] == [crashed_lease.job_id]
    finish_with_report(database, valid_lease)
    assert job_queries.get_job(database, valid_lease.job_id).state is JobState.DONE


def test_store_reports_rolls_back_on_error(database):
    add_job(database)

    with pytest.raises(AttributeError):
        finish_with_report(database, claim_one_job(database), [SR_ROUTE, "not a route"])

    job = job_queries.get_job(database, 1)
    assert job.reports_due_at is not None
    assert job.reports is None
    assert job.deliveries == ()
    assert job_queries.load_job_reports(database, 1) == []


def test_study_review_is_rejected_after_study_changes(database):
    add_job(database, study_instance_uid="a")
    finish_with_result(database, claim_one_job(database))
    (study,) = study_review.find_due_studies(database, "one", limit=9)
    study_review.acquire_lease(database, study, "one", timedelta(minutes=1))
    assert study_review.find_due_studies(database, "other", limit=9) == []
    new_set = study_review.NewReportSet(
        job_ids=[1],
        reports=[],
        number=1,
        verdict="no_polyp_found",
        size=None,
        is_incomplete=True,
        headline="None",
        is_validated=False,
    )

    add_job(database, study_instance_uid="a")

    with pytest.raises(StudyChangedError):
        study_review.store_reports(
            database, study, new_set, lambda context: [], lambda transaction: None
        )
    finish_with_result(database, claim_one_job(database))
    (changed_study,) = study_review.find_due_studies(database, "other", limit=9)
    assert len(changed_study.jobs) == 2


def test_set_job_state_applies_and_audits_only_allowed_transitions(database):
    for old_state, new_state in product(JobState, repeat=2):
        job_id = add_job(database, old_state)
        if new_state in JOB_TRANSITIONS[old_state]:
            with database.write() as transaction:
                set_job_state(transaction, "test", job_id, new_state)
            expected_state, expected_event_count = new_state, 2
        else:
            with pytest.raises(StateError, match="cannot become"), database.write() as transaction:
                set_job_state(transaction, "test", job_id, new_state)
            expected_state, expected_event_count = old_state, 1
        assert job_queries.get_job(database, job_id).state == expected_state
        assert len(audit.load_job_events(database, job_id)) == expected_event_count


def test_retry_makes_postponed_delivery_due_now(database):
    delivery = add_reported_job(database)
    reason = create_reason(ReasonCode.DEFERRED, "Busy.")
    delivery_attempts.record_attempt(
        database, delivery, DeliveryState.PENDING, reason, timedelta(hours=1)
    )
    assert delivery_attempts.find_due_delivery(database, "pacs") is None
    assert delivery_attempts.find_next_due_time(database, "pacs") > datetime.now(UTC) + timedelta(
        minutes=59
    )

    retry_first_report_set(database, SR_ROUTE)

    assert delivery_attempts.find_due_delivery(database, "pacs").report_id == delivery.report_id


def test_repeated_attempt_is_audited_only_for_new_reason_code(database):
    delivery = add_reported_job(database)
    initial_event_count = len(audit.load_job_events(database, 1))

    for cause in ("Connection refused.", "Connection timed out."):
        delivery_attempts.record_attempt(
            database, delivery, DeliveryState.PENDING, create_reason(ReasonCode.UNREACHABLE, cause)
        )

    assert len(audit.load_job_events(database, 1)) == initial_event_count + 1
    assert job_queries.get_job(database, 1).deliveries[0].reason == "Connection timed out."
    delivery_attempts.record_attempt(
        database, delivery, DeliveryState.PENDING, create_reason(ReasonCode.DEFERRED, "Busy.")
    )
    assert len(audit.load_job_events(database, 1)) == initial_event_count + 2


@pytest.mark.parametrize(("outcome", "expected_state"), [("pending", "withheld"), ("sent", "sent")])
def test_only_successful_attempt_overrides_withholding(database, outcome, expected_state):
    delivery = add_reported_job(database)
    retry_first_report_set(
        database, Route("pacs", ReportKind.SR, create_reason(ReasonCode.DISPUTED))
    )

    delivery_attempts.record_attempt(database, delivery, DeliveryState(outcome))

    assert job_queries.get_job(database, 1).deliveries[0].state == expected_state


def test_report_sent_by_two_delivery_workers_is_counted_once(database):
    delivery = add_reported_job(database)
    delivery_attempts.record_attempt(
        database, delivery, DeliveryState.SENT, request_commitment=True
    )
    [(_, sop_instance_uid)] = storage_commitment.begin_request(
        database, "pacs", "1.2", lambda request_count: timedelta(), timeout=timedelta(days=1)
    )
    storage_commitment.record_commitment_result(database, "1.2", [sop_instance_uid], {})

    delivery_attempts.record_attempt(
        database, delivery, DeliveryState.SENT, request_commitment=True
    )

    assert job_queries.get_job(database, 1).deliveries[0].state == DeliveryState.COMMITTED
    assert [
        counter.count
        for counter in daily_counters.load_counters(database, daily_counters.TURNAROUND)
    ] == [1]


def load_audit_rows(database):
    with database.read() as connection:
        return connection.execute(select(schema.audit_events).order_by("id")).all()


def test_audit_trail_records_each_step_without_patient_name(database):
    add_reported_job(database, patient_name="Secret^Name")

    rows = load_audit_rows(database)

    assert [row.action for row in rows] == [
        "job.received",
        "job.running",
        "result",
        "job.done",
        "reported",
        "delivery.pending",
    ]
    assert "Secret" not in str(rows)


def test_audit_trail_is_chained_from_first_event(database):
    add_reported_job(database)

    previous_hash = ""
    for row in load_audit_rows(database):
        fields = (row.id, row.at, row.actor, row.action, row.job_id, row.detail)
        assert row.hash == compute_event_hash(previous_hash, *fields)
        previous_hash = row.hash
    assert previous_hash != ""


def test_audit_trail_rejects_update_and_delete(database):
    add_job(database)

    for statement in ("UPDATE audit_events SET actor = 'x'", "DELETE FROM audit_events"):
        with pytest.raises(StorageError, match="append-only"), database.write() as transaction:
            transaction.connection.execute(text(statement))


def test_find_jobs_matches_literal_text_across_batches(database, monkeypatch):
    monkeypatch.setattr(search, "_BATCH_JOB_COUNT", 2)
    accession_numbers = ["%", "a'b", "%", "x", "%"]
    job_ids = [add_job(database, accession_number=number) for number in accession_numbers]

    assert find_job_ids(database) == job_ids
    assert find_job_ids(database, "%") == [job_ids[0], job_ids[2], job_ids[4]]


def test_find_jobs_matches_name_parts_in_any_script(database):
    names = ["De La^Cruz", "Dela^Ware", "de-la^Mer", "Müller^Jörg", "山田^太郎", "a\0b"]
    job_ids_by_name = {name: add_job(database, patient_name=name) for name in names}
    expected_names = {
        "cruz la": "De La^Cruz",
        "dela": "Dela^Ware",
        "MULL": "Müller^Jörg",
        "山": "山田^太郎",
        "a\0": "a\0b",
    }

    for search_text, name in expected_names.items():
        assert find_job_ids(database, search_text) == [job_ids_by_name[name]]


def test_get_job_rejects_id_beyond_integer_range(database):
    with pytest.raises(NoSuchJobError):
        job_queries.get_job(database, 10**30)


def test_commit_wakes_listener_once_despite_long_path(tmp_path, url):
    with (
        open_database(tmp_path / ("long" * 50), url) as database,
        closing(database.backend.create_wakeup(Topic.JOBS)) as wakeup,
    ):
        assert not wakeup.wait(0)

        add_job(database)
        assert wakeup.wait(5)
        assert not wakeup.wait(0)

        wakeup.notify()
        assert wakeup.wait(0)
        assert not wakeup.wait(0)
