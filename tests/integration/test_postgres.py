"""Behavior that is specific to PostgreSQL: roles, locks, errors, restarts and transfers."""

import itertools
import signal
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import select, text

from tests.support.faults import mount_small_disk
from tests.support.images import create_phantom_study, create_topogram
from tests.support.in_process_node import InProcessNode
from tests.support.markers import mark_slow
from tests.support.node import Node
from tests.support.polling import wait_until
from tests.support.postgres import open_connection
from tests.support.queue import add_job, build_arrival, finish_with_report
from toponode_db import audit, schema
from toponode_db.backends.base import Topic
from toponode_db.backends.postgres.url import parse_database_url
from toponode_db.errors import CorruptDatabaseError, LeaseLostError, StorageError
from toponode_db.maintenance import backup
from toponode_db.maintenance.migrate import MOVED_FILE_NAME, open_database
from toponode_db.maintenance.restore import move_to_postgres, restore_backup
from toponode_db.queue import jobs, search
from toponode_db.queue.enqueue import enqueue_arrival

PASSWORD_FRAGMENT = "p%40ss"  # The start of the password in each test URL.


@pytest.fixture
def url(postgres):
    """The URL of a new database, so that the fixtures `database` and `node` use PostgreSQL."""
    return postgres.create_database()


@pytest.fixture
def create_node(request, tmp_path, url, exit_stack, pacs):
    """A factory for unstarted nodes that have one role each, and share one database."""
    node_class = getattr(request, "param", InProcessNode)
    node_numbers = itertools.count()

    def create_node_with_role(role, **settings):
        node = node_class(tmp_path / f"{role}{next(node_numbers)}", url=url, roles=[role])
        return exit_stack.enter_context(node).configure(
            pacs.build_destination_settings(), wait_seconds=900, **settings
        )

    return create_node_with_role


def get_database_name(url):
    return url.rpartition("/")[2]


def load_all_rows(database):
    with database.read() as connection:
        return {
            name: connection.execute(select(table).order_by(table.c.id)).all()
            for name, table in schema.metadata.tables.items()
        }


def assert_same_rows_plus_event(database, expected_rows, expected_action):
    """Assert that `database` has `expected_rows`, and one more audit event at the end."""
    actual_rows = load_all_rows(database)
    last_event = actual_rows["audit_events"].pop()
    assert last_event.action == expected_action
    assert actual_rows == expected_rows


def add_nine_megabyte_job(database):
    enqueue_arrival(database, replace(build_arrival(), image=bytes(9 << 20)), "queued")


@pytest.mark.parametrize("create_node", [InProcessNode, mark_slow(Node)], indirect=True)
def test_cluster_delivers_each_report_once_across_delivery_failover(create_node, pacs):
    receiver = create_node("receiver").start()
    assert "No worker is running" in receiver.run_command("status", expect_success=False).stderr

    active_delivery_node = create_node("courier").start()
    workers = [create_node("worker").start(), create_node("worker").start()]
    receiver.send(*create_phantom_study("large").scan_topograms())
    receiver.wait_until_idle(2)
    standby_delivery_node = create_node("courier").start()
    receiver.send(*create_phantom_study().scan_topograms())
    receiver.wait_until_idle(4)

    assert not any(worker.is_listening() for worker in workers)
    if not isinstance(standby_delivery_node, InProcessNode):  # In-process nodes share one log.
        assert "report sent" not in standby_delivery_node.log

    active_delivery_node.stop(signal.SIGKILL)
    receiver.send(*create_phantom_study().scan_topograms())
    receiver.wait_until_idle(6)

    assert len(pacs.offered) == 6
    assert "report sent" in standby_delivery_node.log
    receiver.run_command("status")
    assert PASSWORD_FRAGMENT not in str(receiver.get_audit_details("settings"))
    assert PASSWORD_FRAGMENT not in receiver.log


@pytest.mark.slow
def test_expired_lease_passes_job_to_another_worker(create_node):
    node = create_node("worker", limits={"job_seconds": 8})
    add_job(node.database)
    (expired_lease,) = jobs.claim_jobs(
        node.database, lease_duration=jobs.DEFAULT_LEASE_DURATION / 60, worker_id="frozen"
    )

    (job,) = node.start().wait_until_idle(1)

    assert job.attempts == 2
    with pytest.raises(LeaseLostError):
        finish_with_report(node.database, expired_lease)


def test_serve_with_role_requires_postgres(tmp_path):
    with Node(tmp_path / "node") as node:
        assert (
            "Set database_url"
            in node.run_command_in_subprocess(
                "serve", "--role", "worker", expect_success=False
            ).stderr
        )


def test_claim_skips_job_locked_by_another_session(database, url):
    locked_job_id = add_job(database)
    unlocked_job_id = add_job(database)

    with open_connection(url) as other_session, other_session.transaction():
        other_session.execute("SELECT FROM jobs WHERE id = %s FOR UPDATE", [locked_job_id])
        leases = jobs.claim_jobs(database, 2)

    assert [lease.job_id for lease in leases] == [unlocked_job_id]


@pytest.mark.slow
def test_wakeups_and_locks_reconnect_after_server_restart(database, postgres, exit_stack):
    wakeup = exit_stack.enter_context(closing(database.backend.create_wakeup(Topic.JOBS)))
    first_lock = exit_stack.enter_context(closing(database.backend.create_lock("task")))
    second_lock = exit_stack.enter_context(closing(database.backend.create_lock("task")))
    assert first_lock.try_acquire()
    assert not second_lock.try_acquire()

    postgres.stop()
    try:
        with pytest.raises(StorageError, match="Check that the server is running"):
            add_job(database)
        with pytest.raises(StorageError):
            first_lock.try_acquire()
    finally:
        postgres.start()

    assert wait_until(second_lock.try_acquire)
    assert not first_lock.try_acquire()
    wait_until(lambda: not wakeup.wait(0))  # Reconnecting counts as one notification.
    add_job(database)
    assert wakeup.wait(5)


def test_commit_is_synchronous_despite_server_setting(url, postgres, tmp_path):
    postgres.execute(f"ALTER DATABASE {get_database_name(url)} SET synchronous_commit = off")

    with open_database(tmp_path, url) as database, database.write() as transaction:
        assert transaction.connection.scalar(text("SHOW synchronous_commit")) == "on"


@pytest.mark.parametrize(
    ("address", "expected_sslmode"),
    [
        ("db.example/q", "verify-full"),
        ("localhost,db.example/q", "verify-full"),
        ("/q?hostaddr=192.0.2.1", "verify-full"),
        ("db.example/q?sslmode=prefer", "prefer"),
        ("/?service=site", "verify-full"),
        ("localhost/q", None),
        ("/q", None),
    ],
)
def test_parse_database_url_requires_verified_tls_for_remote_server(address, expected_sslmode):
    target = parse_database_url(f"postgresql://u@{address}")

    assert target.options.get("sslmode") == expected_sslmode


def test_connection_error_names_remedy_without_password(url, postgres, tmp_path):
    expected_remedies_by_url = {
        url.replace(PASSWORD_FRAGMENT, "secret"): "Check the user",
        url.replace(PASSWORD_FRAGMENT, "secret%zz"): "percent-encoded",
        url.replace(PASSWORD_FRAGMENT, "secret/secret"): "percent-encoded",
        url.replace(PASSWORD_FRAGMENT, "secret@secret"): "percent-encoded",
        f"{url}x": "Create it",
        f"{url}?sslmode=require": "Enable TLS",
        postgres.create_database("ENCODING LATIN1 TEMPLATE template0"): "requires UTF8",
    }

    for invalid_url, expected_remedy in expected_remedies_by_url.items():
        with pytest.raises(StorageError, match=expected_remedy) as raised:
            open_database(tmp_path, invalid_url)
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize("database_name", ["chunk_store", "passwords", "blocks"])
def test_missing_database_error_does_not_depend_on_its_name(postgres, tmp_path, database_name):
    with pytest.raises(StorageError, match="Create it") as raised:
        open_database(tmp_path, postgres.get_url(database_name))

    assert not isinstance(raised.value, CorruptDatabaseError)


def test_server_error_is_classified_by_sqlstate(database):
    cases = [
        ("data_corrupted", "invalid page in block 12", CorruptDatabaseError, "restore a backup"),
        ("io_error", "could not read block 3", StorageError, "disk works"),
        ("insufficient_privilege", "permission denied for tablespace", StorageError, "owner"),
        ("disk_full", "could not extend file", StorageError, "Free some space"),
        ("lock_not_available", "canceling statement", StorageError, "pg_stat_activity"),
        ("undefined_table", "no table corrupt_chunks", StorageError, "server is running"),
    ]

    for condition_name, message, expected_type, expected_remedy in cases:
        statement = f"DO $$ BEGIN RAISE {condition_name} USING MESSAGE = '{message}'; END $$"
        with (
            pytest.raises(StorageError, match=expected_remedy) as raised,
            database.read() as connection,
        ):
            connection.exec_driver_sql(statement)
        assert type(raised.value) is expected_type, condition_name


@pytest.mark.slow
def test_move_transfers_all_rows_once_sqlite_file_is_unused(tmp_path, postgres, pacs, exit_stack):
    url = postgres.create_database()
    node = exit_stack.enter_context(InProcessNode(tmp_path / "node"))
    data_directory = node.database.data_directory
    node.configure(pacs.build_destination_settings()).start().send(
        create_topogram(PatientName="Müller^Jörg")
    )
    node.wait_until_idle(1)
    node.configure(pacs.build_destination_settings(), database_url=url)

    assert "Stop it first" in node.run_command("move", expect_success=False).stderr
    node.stop()
    assert "toponode move" in node.run_command_in_subprocess("serve", expect_success=False).stderr
    expected_rows = load_all_rows(node.database)
    assert "Close any other program" in node.run_command("move", expect_success=False).stderr
    node.database.close()
    with pytest.raises(StorageError, match=r"postgres on 127\S+ cannot .* the database's owner"):
        move_to_postgres(data_directory, postgres.get_url("postgres"))

    assert "Moved 1 job" in node.run_command("move").stdout

    assert [path.name for path in data_directory.glob("*.sqlite*")] == [MOVED_FILE_NAME]
    node.database = open_database(data_directory, url)
    assert_same_rows_plus_event(node.database, expected_rows, "moved")

    node.start().send(create_topogram())

    assert [job.id for job in node.wait_until_idle(2)] == [1, 2]
    assert len(pacs.offered) == 4
    assert audit.verify_chain(node.database).problem is None


def test_backup_restores_into_either_backend_only_if_empty(node, postgres, tmp_path):
    add_job(node.database)
    finish_with_report(node.database, *jobs.claim_jobs(node.database), [])
    expected_rows = load_all_rows(node.database)
    backup_path = tmp_path / "copy.sqlite"
    node.run_command("backup", backup_path)

    assert "is not empty" in node.run_command("restore", backup_path, expect_success=False).stderr

    for target_url in (postgres.create_database(), None):
        node.database_url = target_url
        node.configure().run_command("restore", backup_path)
        with open_database(node.database.data_directory, target_url) as restored_database:
            assert_same_rows_plus_event(restored_database, expected_rows, "restore")


def test_backup_leaves_no_file_if_disk_is_too_small(database, tmp_path):
    add_nine_megabyte_job(database)

    with mount_small_disk(tmp_path / "disk", 6) as disk:
        with pytest.raises(StorageError):
            backup.write_backup(database, disk / "copy")

        assert list(disk.iterdir()) == []


def test_backup_needs_less_than_twice_the_database_size(database, tmp_path):
    add_nine_megabyte_job(database)

    with mount_small_disk(tmp_path / "disk", 16) as disk:
        backup.write_backup(database, disk / "copy")

        assert [path.name for path in disk.iterdir()] == ["copy"]
        restore_backup(disk / "copy", tmp_path / "restored")


def test_name_search_works_without_trigram_extension(postgres, url, tmp_path):
    postgres.execute(f"REVOKE CREATE ON DATABASE {get_database_name(url)} FROM toponode")

    with open_database(tmp_path, url) as database:
        job_id = add_job(database, patient_name="Doe^Jane")
        matching_jobs = search.find_jobs(database, search.JobFilter(search="Doe^Jane"))

        assert [job.id for job in matching_jobs] == [job_id]
        with database.read() as connection:
            assert connection.scalar(text("SELECT to_regclass('ix_studies_trigrams')")) is None
