"""While a fault lasts, the health names it and its remedy. Afterwards the health is `ok` again.

`node.wait_for_conditions` waits until exactly the given conditions hold, and asserts that they do.
"""

import logging
import os
import shutil
import signal
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import apsw
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pynetdicom import build_context
from pynetdicom.sop_class import Verification

from tests.support.bundles import copy_demo_bundle, edit_manifest
from tests.support.certificates import CertificateAuthority
from tests.support.console import ConsoleClient, start_console
from tests.support.images import copy_with_attributes, create_topogram
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.raw_sender import RawSender
from toponode.dimse.errors import UnreachableError
from toponode.settings.loader import load_settings
from toponode.system.health_conditions import Condition
from toponode.system.supervision.supervisor import Supervisor
from toponode_db import audit

OUT_OF_RESOURCES = 0xA700
SUCCESS = 0


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """Shorten the timeouts and the intervals of the node's periodic tasks."""
    values_by_target = {
        "toponode_db.backends.sqlite.backend.BUSY_TIMEOUT_SECONDS": 0.3,
        "toponode.service.node._HEARTBEAT_INTERVAL_SECONDS": 0.05,
        "toponode.service.node._INTAKE_CHECK_INTERVAL_SECONDS": 0.1,
        "toponode.service.node._SETTINGS_CHECK_INTERVAL_SECONDS": 0.1,
        "toponode.service.node._AUDIT_CHECK_INTERVAL_SECONDS": 0.3,
        "toponode.service.background_tasks._INITIAL_DELAY_SECONDS": 0,
        "toponode.service.background_tasks._ECHO_CHECK_INTERVAL_SECONDS": 0.1,
        "toponode.service.scheduler._MIN_RETRY_DELAY_SECONDS": 0.1,
        "toponode.delivery.timing.MAX_REPORT_RETRY_DELAY_SECONDS": 0.2,
    }
    for target, value in values_by_target.items():
        monkeypatch.setattr(target, value)


@pytest.fixture
def short_heartbeat_timeout(monkeypatch):
    monkeypatch.setattr("toponode_db.stats.heartbeats.HEARTBEAT_INTERVAL", timedelta(seconds=0.2))
    monkeypatch.setattr("toponode_db.stats.heartbeats._HEARTBEAT_TIMEOUT", timedelta(seconds=1.5))


@contextmanager
def open_sqlite_connection(node):
    """Open the node's database file, as another program would."""
    with closing(apsw.Connection(str(node.database.sqlite_path))) as connection:
        connection.set_busy_timeout(5000)
        yield connection


@contextmanager
def reject_inserts(node, table_name):
    """Make every insert into `table_name` fail with the message "injected error"."""
    with open_sqlite_connection(node) as connection:
        connection.execute(
            f"CREATE TRIGGER reject_insert BEFORE INSERT ON {table_name} "
            "BEGIN SELECT RAISE(ABORT, 'injected error'); END"
        )
        yield
        connection.execute("DROP TRIGGER reject_insert")


def wait_for_problem(node, expected_text):
    wait_until(lambda: expected_text in " ".join(node.get_health().problems))


def test_stuck_reports_appear_in_every_interface(node, pacs):
    client = ConsoleClient(start_console(node, pacs.build_destination_settings()))
    client.log_in("viewer")
    node.wait_for_conditions()
    assert client.get("/healthz").json() == {"status": "ok"}

    pacs.respond_to_store = lambda event: OUT_OF_RESOURCES
    node.send(create_topogram())

    assert "0xA700" in node.wait_for_conditions("reports_stuck")
    assert client.get("/healthz").json() == {"status": "degraded", "conditions": ["reports_stuck"]}
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {family.name: family.samples for family in families}
    conditions = {
        sample.labels["condition"]: sample.value for sample in samples["toponode_condition"]
    }
    assert conditions == dict.fromkeys(Condition, 0) | {"reports_stuck": 1}
    assert samples["toponode_destination_up"][0].value == 0
    outputs = [
        client.get("/").text,
        node.run_command("status").stdout,
        node.run_command("doctor").stdout,
    ]
    for output in outputs:
        assert "Deliveries to destination pacs do not complete" in output
        assert "Healthy" not in output

    pacs.respond_to_store = lambda event: SUCCESS
    node.wait_for_conditions()


def test_health_reports_hung_destination_as_stuck(node, pacs, exit_stack, monkeypatch):
    monkeypatch.setattr("toponode.dimse.client.DimseClient.send_request.__defaults__", (0.3,))
    may_respond = threading.Event()
    exit_stack.callback(may_respond.set)

    def respond_when_allowed(event):
        may_respond.wait(20)
        return SUCCESS

    pacs.respond_to_store = respond_when_allowed
    node.configure(pacs.build_destination_settings()).start().send(create_topogram())

    assert "did not respond" in node.wait_for_conditions("reports_stuck")
    may_respond.set()
    node.wait_for_conditions()


def test_delivered_report_clears_outage_found_by_echo(node, pacs, monkeypatch):
    monkeypatch.setattr("toponode.delivery.timing.OUTAGE_PROBE_INTERVAL_SECONDS", 999)
    pacs.stop()
    node.configure(pacs.build_destination_settings()).start().wait_for_conditions(
        "destination_down"
    )

    pacs.start()
    node.send(create_topogram())

    node.wait_for_conditions()


def test_echo_does_not_clear_outage_found_by_delivery(site, pacs, monkeypatch):
    def raise_unreachable(*_):
        raise UnreachableError("The destination is busy.")

    monkeypatch.setattr("toponode.delivery.cstore.CStoreClient.send", raise_unreachable)
    monkeypatch.setattr("toponode.delivery.timing.OUTAGE_PROBE_INTERVAL_SECONDS", 0)
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        create_topogram()
    ).run_worker_and_deliver()

    site.delivery_workers[0].probe_if_due()

    assert site.get_health().destinations[0].state == "down"


@pytest.mark.usefixtures("short_heartbeat_timeout")
def test_health_is_failing_while_database_is_locked(node):
    node.start().wait_for_conditions()

    with open_sqlite_connection(node) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "Close any other program" in node.wait_for_conditions("database")
        assert node.send(create_topogram()) == [OUT_OF_RESOURCES]
        assert "locked" in node.run_command("status", expect_success=False).stderr

    node.wait_for_conditions()
    assert not node.list_jobs()


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.usefixtures("short_heartbeat_timeout")
def test_health_is_failing_while_postgres_is_read_only(node, postgres, url):
    name = url.partition("?")[0].rpartition("/")[2]

    def set_read_only(setting):
        postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {setting}")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )

    node.start().wait_for_conditions()
    set_read_only("on")

    wait_for_problem(node, "read-only")
    assert node.send(create_topogram()) == [OUT_OF_RESOURCES]
    assert node.get_health().status == "failing"

    set_read_only("off")
    node.wait_for_conditions()


@pytest.mark.parametrize("file_pattern", ["toponode.sqlite*", "*-wal", "*-shm"])
def test_node_refuses_topograms_after_database_file_is_deleted(node, file_pattern):
    node.start().wait_for_conditions()

    for path in node.database.data_directory.glob(file_pattern):
        path.unlink()

    assert node.send(create_topogram(), create_topogram()) == [OUT_OF_RESOURCES] * 2
    assert "deleted or replaced" in node.wait_for_conditions("database")


def test_refusing_condition_lasts_until_storage_works_again(node):
    with reject_inserts(node, "blobs"):
        assert node.start().send(create_topogram()) == [OUT_OF_RESOURCES]
        assert "injected error" in node.wait_for_conditions("refusing")

    # The node detects the recovery with a probe, which must leave no trace.
    node.wait_for_conditions()
    assert not node.list_jobs()
    assert not node.get_audit_details("job.received")


def test_health_reports_refusal_of_configured_sender_only(node):
    echo_contexts = [build_context(Verification)]
    assert node.start().associate(echo_contexts, calling="STRANGER").is_rejected
    assert node.associate(echo_contexts, called="WRONG").is_rejected

    problems = node.wait_for_conditions("sender_refused")

    assert "STRANGER" not in problems
    assert "called AE title is WRONG" in problems
    node.send(create_topogram())
    node.wait_for_conditions()


def test_health_reports_configured_sender_whose_request_is_aborted(node):
    with RawSender(node.start().port) as sender:
        sender.send_command(MessageID=None)
        sender.finish_store(b"..")

    assert "missing or invalid field" in node.wait_for_conditions("sender_refused")
    node.send(create_topogram())
    node.wait_for_conditions()


def test_health_reports_storage_error_of_worker(node, monkeypatch):
    monkeypatch.setattr("toponode.worker.loop._STORAGE_RETRY_DELAY_SECONDS", 0.1)

    with reject_inserts(node, "results"):
        assert node.start().send(create_topogram()) == [SUCCESS]
        assert "injected error" in node.wait_for_conditions("jobs_stuck")

    node.wait_for_conditions()
    assert node.wait_until_idle(1)[0].state == "done"


def test_health_reports_sent_reports_of_disputed_patient_until_resolved(node, pacs):
    image = create_topogram()
    node.configure(pacs.build_destination_settings()).start().send(image)
    node.wait_until_idle(1)

    node.send(copy_with_attributes(image, PatientID="OTHER"))

    assert "on job 1," in node.wait_for_conditions("disputed_reports")
    node.run_command("queue", "retract", 1)
    node.wait_for_conditions()


@pytest.mark.parametrize(
    ("tampering_statement", "expected_text"),
    [
        ("UPDATE audit_events SET actor = 'x' WHERE id = 2", "Event 2 has been edited"),
        ("DELETE FROM audit_events WHERE id > 2", "cut off"),
    ],
)
def test_periodic_verification_detects_broken_audit_chain(node, tampering_statement, expected_text):
    def has_verified_job_events():
        last_check = audit.load_last_verification(node.database)
        return last_check is not None and last_check.verification.events > 5

    node.start().send(create_topogram())
    wait_until(has_verified_job_events)

    with open_sqlite_connection(node) as connection:
        connection.execute(
            "DROP TRIGGER audit_events_no_update; DROP TRIGGER audit_events_no_delete"
        )
        connection.execute(tampering_statement)

    assert expected_text in node.wait_for_conditions("audit_broken")


def test_health_reports_unwritable_backup_directory(node, tmp_path):
    backup_directory = tmp_path / "backups"
    backup_directory.write_text("a file instead of a directory")

    node.configure(backup={"folder": backup_directory}).start()

    assert "cannot be written" in node.wait_for_conditions("backup_overdue")
    assert "backup.folder" in node.run_command("doctor", expect_success=False).stdout
    backup_directory.unlink()
    node.wait_for_conditions()


def test_health_reports_expiring_certificate_until_renewal_is_loaded(node, tmp_path):
    authority = CertificateAuthority(tmp_path / "tls")
    tls_settings = authority.issue_certificate(
        "node", not_after=datetime.now(UTC) + timedelta(days=9)
    )
    node.configure(listen={"tls": tls_settings}).start()
    assert "node.crt expires on" in node.wait_for_conditions("certificate")

    authority.issue_certificate("node")
    assert "node.crt is not in effect" in node.wait_for_conditions(
        "certificate", "settings_changed"
    )

    node.reload()
    node.wait_for_conditions()


def test_reload_applies_reloadable_settings_and_reports_the_rest(node, pacs, exit_stack):
    node.configure(pacs.build_destination_settings()).start().wait_for_conditions()
    image = create_topogram()
    context = build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)
    earlier_association = node.associate([context])
    other_pacs = exit_stack.enter_context(Pacs("other"))
    destinations = [
        pacs.build_destination_settings(research_archive=False),
        other_pacs.build_destination_settings(),
    ]
    node.configure(*destinations, senders=[{"ae_title": "NEW"}])
    assert "senders, destinations is not in effect" in node.wait_for_conditions("settings_changed")

    node.reload()

    assert earlier_association.send_c_store(image).Status == SUCCESS
    assert node.send(create_topogram(), calling="NEW") == [SUCCESS]
    earlier_association.release()
    node.wait_until_idle(2)
    node.wait_for_conditions()
    assert len(pacs.offered) == 0
    assert len(other_pacs.stored) == 4

    # A new port needs a restart, but the new sender applies at once.
    node.configure(*destinations, senders=[{"ae_title": "NEWER"}], listen={"port": 1}).reload()
    assert "listen.port is not in effect. Restart" in node.wait_for_conditions("settings_changed")
    assert node.send(create_topogram(), calling="NEWER") == [SUCCESS]


@pytest.mark.parametrize(
    "invalid_settings",
    [
        {"senders": "none"},
        {"listen": {"tls": dict.fromkeys(("certificate", "key", "ca"), "missing.pem")}},
        {"destinations": [{"name": "web", "url": "https://127.0.0.1:1", "token_env": "UNSET"}]},
    ],
)
def test_reload_of_invalid_settings_keeps_previous_settings(node, pacs, invalid_settings):
    node.configure(pacs.build_destination_settings()).start().wait_for_conditions()

    node.configure(**invalid_settings).reload()

    node.wait_for_conditions("settings_changed")
    node.send(create_topogram())
    node.wait_until_idle(1)
    assert len(pacs.stored) == 2
    assert "The previous settings remain in effect" in node.log


def test_health_reports_bundle_that_lost_its_validation_on_disk(node, tmp_path):
    bundle_directory = copy_demo_bundle(tmp_path / "good", validated=True)
    node.configure(model={"bundle": bundle_directory}).start().wait_for_conditions()

    edit_manifest(bundle_directory, evaluations=[])

    assert "the bundle in" in node.wait_for_conditions("settings_changed")
    node.reload()
    node.wait_for_conditions()


@pytest.mark.process
@pytest.mark.slow
def test_corrupt_bundle_fails_health_only_after_worker_dies(node, tmp_path):
    bundle_directory = copy_demo_bundle(tmp_path / "current")
    intact_directory = shutil.copytree(bundle_directory, tmp_path / "intact")
    node.configure(model={"bundle": bundle_directory}).start()
    for graph_path in bundle_directory.glob("*.onnx"):
        graph_path.write_text("truncated")

    node.reload()
    wait_until(lambda: "The earlier model stays" in node.log)
    node.send(create_topogram())
    assert node.wait_until_idle(1)[0].state == "done"

    node.send_worker_signal(signal.SIGKILL)
    wait_for_problem(node, "The worker cannot start")
    assert node.get_health().status == "failing"

    shutil.copytree(intact_directory, bundle_directory, dirs_exist_ok=True)
    node.reload()
    node.wait_for_conditions()


@pytest.mark.process
def test_supervisor_replaces_dead_worker_while_successor_hangs(node):
    worker_pid = node.start().wait_for_child_pid("toponode.worker")
    node.reload()
    successor_pid = node.wait_for_child_pid("toponode.worker", excluded_pid=worker_pid)

    os.kill(successor_pid, signal.SIGSTOP)
    os.kill(worker_pid, signal.SIGKILL)

    node.send(create_topogram())
    assert node.wait_until_idle(1)[0].state == "done"


def test_supervisor_kills_frozen_console(node, monkeypatch, exit_stack):
    monkeypatch.setattr("toponode.system.supervision.child_process._HEARTBEAT_TIMEOUT_SECONDS", 1.5)
    settings = load_settings(node.configure(console={}).config)
    supervisor = exit_stack.enter_context(closing(Supervisor("console", settings, logging.ERROR)))
    supervisor.await_start()
    exit_messages = []
    supervisor.supervise(exit_messages.append)

    os.kill(supervisor._process._process.pid, signal.SIGSTOP)

    assert wait_until(lambda: exit_messages) == ["The console was ended by SIGKILL."]
