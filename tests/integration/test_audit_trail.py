"""Verification and export of the audit trail, and readers' feedback."""

import csv
import io
from collections import Counter
from contextlib import closing
from datetime import timedelta

import apsw
import pytest

from tests.support.images import create_phantom_study, create_topogram
from tests.support.queue import add_job
from toponode_db import audit
from toponode_db.queue import retention
from toponode_db.records import JobState
from toponode_model.datasets.dataset_manifest import read_dataset

SWAP_EVENTS_2_AND_3 = (
    "UPDATE audit_events SET id = 9 WHERE id = 2;"
    "UPDATE audit_events SET id = 2 WHERE id = 3;"
    "UPDATE audit_events SET id = 3 WHERE id = 9"
)


def tamper_with_events(database, script):
    """Check that the triggers reject the SQL `script`, then drop them and run it."""
    with closing(apsw.Connection(str(database.sqlite_path))) as connection:
        with pytest.raises(apsw.ConstraintError, match="append-only"):
            connection.execute(script)
        connection.execute("DROP TRIGGER audit_events_no_update")
        connection.execute("DROP TRIGGER audit_events_no_delete")
        connection.execute(script)


def add_jobs(database, job_count, state=JobState.QUEUED):
    for _ in range(job_count):
        add_job(database, state)


@pytest.mark.parametrize(
    ("script", "expected_problem"),
    [
        *(
            (f"UPDATE audit_events SET {column} = '7' WHERE id = 3", "edited")
            for column in ("actor", "action", "job_id", "detail", "hash", "at")
        ),
        (
            "UPDATE audit_events SET at = '2001-01-01 00:00:00.000000' WHERE id = 5",
            "Event 5 has been edited",
        ),
        ("DELETE FROM audit_events WHERE id = 1", "Event 1 has been removed"),
        ("DELETE FROM audit_events WHERE id = 3", "Event 3 has been removed"),
        (SWAP_EVENTS_2_AND_3, "Event 2 has been edited or moved"),
    ],
)
def test_verify_detects_tampering(database, script, expected_problem):
    add_jobs(database, 5)
    assert audit.verify_chain(database).problem is None

    tamper_with_events(database, script)

    assert expected_problem in audit.verify_chain(database).problem


def test_audit_verify_accepts_earlier_head_after_retention(node):
    add_jobs(node.database, 3, JobState.SKIPPED)
    earlier_head = node.run_json_command("audit", "verify")["head"]
    assert retention.purge_old_files(node.database, timedelta()) == 3

    verification = node.run_json_command("audit", "verify", "--head", earlier_head)

    assert verification["events"] == 6
    assert verification["problem"] is None
    assert "All 6 events" in node.run_command("audit", "verify", "--head", earlier_head).stdout


def test_audit_verify_detects_truncation_by_stored_head(node):
    add_jobs(node.database, 3)
    node.run_command("audit", "verify")

    tamper_with_events(node.database, "DELETE FROM audit_events WHERE id > 2")

    assert "cut off" in node.run_command("audit", "verify", expect_success=False).stderr


def test_audit_verify_detects_truncation_by_head_option_if_stored_head_is_deleted(node):
    add_jobs(node.database, 3)
    earlier_head = node.run_json_command("audit", "verify")["head"]

    tamper_with_events(node.database, "DELETE FROM audit_events WHERE id > 2")
    with node.database.write() as transaction:
        transaction.connection.exec_driver_sql("DELETE FROM verifications")

    assert node.run_json_command("audit", "verify")["problem"] is None
    assert (
        "cut off"
        in node.run_command("audit", "verify", "--head", earlier_head, expect_success=False).stderr
    )


def test_audit_verify_does_not_store_mistyped_head_as_problem(node):
    add_job(node.database)

    node.run_command("audit", "verify", "--head", "0" * 64, expect_success=False)

    assert audit.load_last_verification(node.database).verification.problem is None


def test_audit_verify_fails_without_database(node):
    node.configure(data_dir="typo")

    assert "no database" in node.run_command("audit", "verify", expect_success=False).stderr


def test_audit_export_contains_only_requested_period(node, tmp_path):
    add_job(node.database)
    output_path = tmp_path / "trail.csv"

    node.run_command("audit", "export", "--since", "2001-01-01", "--out", output_path)
    empty_export = node.run_command("audit", "export", "--until", "20010101").stdout

    rows = csv.DictReader(io.StringIO(output_path.read_text()))
    assert [row["action"] for row in rows] == ["job.received", "exported"]
    assert len(empty_export.splitlines()) == 1  # The header.


def test_audit_export_does_not_overwrite_file(node, tmp_path):
    output_path = tmp_path / "trail.csv"
    output_path.write_text("earlier export")

    error_text = node.run_command(
        "audit", "export", "--out", output_path, expect_success=False
    ).stderr

    assert "exists" in error_text
    assert output_path.read_text() == "earlier export"


def test_settings_changes_are_audited_without_secrets(node):
    web_destination = {"name": "web", "url": "http://127.0.0.1:1", "token": "s3cret"}

    for retention_days in (5, 5, 6):
        node.configure(web_destination, retention={"days": retention_days}).start().stop()

    event_details = node.get_audit_details("settings")
    assert [detail["retention"]["days"] for detail in event_details] == [5, 6]
    assert "s3cret" not in str(event_details)


def test_feedback_yields_metrics_by_study_and_training_set(node, tmp_path):
    polyp_image = create_topogram("large")
    second_image_of_study = create_topogram(
        PatientID=polyp_image.PatientID, StudyInstanceUID=polyp_image.StudyInstanceUID
    )
    negative_pair = create_phantom_study().scan_topograms()
    too_small_image = create_topogram(PixelSpacing=[0.1, 0.1])
    node.start().send(
        second_image_of_study,
        polyp_image,
        *negative_pair,
        create_topogram(),
        too_small_image,
        create_topogram(),
    )
    node.wait_until_idle(7)

    node.run_command("feedback", "add", 1, "small")
    node.run_command("feedback", "add", 2, "large")  # Replaces the label of the same study.
    node.run_command("feedback", "add", 3, "none")
    node.run_command("feedback", "add", 5, "small")  # A false negative.
    node.run_command("feedback", "add", 6, "none")  # The image was not assessed.
    node.run_command("feedback", "add", 7, "none")
    node.run_command("feedback", "add", 7, "remove")

    accuracy = node.run_json_command("feedback", "show")
    assert accuracy["with_polyps"] == {"flagged": 1, "not_flagged": 1, "not_assessed": 0}
    assert accuracy["without_polyps"] == {"flagged": 0, "not_flagged": 1, "not_assessed": 1}
    expected_sensitivity = {"value": 0.5, "low": 0.0945, "high": 0.9055}
    assert accuracy["sensitivity"] == pytest.approx(expected_sensitivity, abs=1e-4)

    _header, *study_lines = node.run_command("feedback", "export").stdout.splitlines()
    assert len(study_lines) == 4

    node.run_command("dataset", "import", "--feedback", "--out", tmp_path / "site")
    label_counts = Counter(example.label for example in read_dataset(tmp_path / "site"))
    assert label_counts == {"large": 2, "none": 3, "small": 1}
