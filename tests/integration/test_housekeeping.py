"""Tests retention, the expiry of held images, periodic C-ECHO requests and backups."""

import shutil
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import apsw
import pytest
from sqlalchemy import select, union

from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.polling import wait_until
from tests.support.queue import add_job, build_arrival, conclude_due_reviews, finish_with_report
from toponode.service import housekeeping
from toponode.settings.schema import BackupSettings, RetentionSettings
from toponode.system.clock_monitor import ClockMonitor
from toponode_db import audit, schema
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import delivery_attempts, job_queries, jobs, retention, search
from toponode_db.queue.enqueue import enqueue_arrival
from toponode_db.reasons import ReasonCode
from toponode_db.records import DeliveryState, JobState, Route
from toponode_db.stats import reachability

ZERO_AGE = timedelta(0)
ONE_DAY = timedelta(days=1)
IMAGE_MARKER = b"PIXELS"
LARGE_IMAGE_BYTES = 2_000_000


def add_skipped_image(database, size_bytes=LARGE_IMAGE_BYTES):
    """Add a skipped job whose image consists of repetitions of `IMAGE_MARKER`."""
    chunk = IMAGE_MARKER + b".."
    image_bytes = chunk * (size_bytes // len(chunk))
    enqueue_arrival(database, replace(build_arrival(), image=image_bytes), JobState.SKIPPED)


def read_database_files(database):
    """Return the bytes of the SQLite database together with its WAL and shared-memory files."""
    return b"".join(path.read_bytes() for path in database.sqlite_path.parent.glob("*.sqlite*"))


# Retention


def test_purge_skips_jobs_with_unfinished_work(database):
    for delivery_state in ("sent", "withheld", "failed", "pending"):  # Jobs 1 to 4.
        destination_name = delivery_state
        add_job(database)
        finish_with_report(database, *jobs.claim_jobs(database), [Route(destination_name, "sr")])
        delivery = delivery_attempts.find_due_delivery(database, destination_name)
        delivery_attempts.record_attempt(database, delivery, DeliveryState(delivery_state))
        conclude_due_reviews(database)  # Withholding a delivery schedules a study review.
    for job_state in ("skipped", "failed", "held", "queued"):  # Jobs 5 to 8.
        add_job(database, JobState(job_state))
    initial_event_count = len(audit.load_job_events(database, 1))

    assert retention.purge_old_files(database, ONE_DAY) == 0
    assert retention.purge_old_files(database, ZERO_AGE) == 3

    assert [job.id for job in search.find_jobs(database) if not job.has_image] == [1, 2, 5]
    assert [len(job_queries.load_job_reports(database, job_id)) for job_id in (1, 2, 3, 4)] == [
        0,
        0,
        1,
        1,
    ]
    assert job_queries.get_job(database, 1).result
    assert len(audit.load_job_events(database, 1)) == initial_event_count + 1


def test_purge_removes_image_bytes_from_disk(database):
    for _ in range(30):
        add_skipped_image(database)

    retention.purge_old_files(database, ZERO_AGE)
    database.backend.reclaim_free_space()

    remaining_bytes = read_database_files(database)
    assert len(remaining_bytes) < LARGE_IMAGE_BYTES
    assert IMAGE_MARKER not in remaining_bytes


def test_apply_retention_removes_image_bytes_without_auto_vacuum(database):
    database.backend._run_maintenance_statement("PRAGMA auto_vacuum = NONE; VACUUM")
    add_skipped_image(database)

    housekeeping.apply_retention(database, RetentionSettings(days=1e-12), ClockMonitor())

    assert IMAGE_MARKER not in read_database_files(database)


def test_checkpoint_copies_wal_only_when_it_is_large(database):
    add_skipped_image(database, size_bytes=8000)
    database.backend.checkpoint()
    assert database.sqlite_path.stat().st_size <= LARGE_IMAGE_BYTES

    add_skipped_image(database)
    database.backend.checkpoint()
    assert database.sqlite_path.stat().st_size > LARGE_IMAGE_BYTES


def load_patient_names(database):
    """Return the patient names that the jobs and studies tables still contain."""
    query = union(select(schema.jobs.c.patient_name), select(schema.studies.c.patient_name))
    with database.read() as connection:
        return set(connection.scalars(query)) - {""}


@pytest.mark.both_databases
def test_retention_removes_patient_names_once_they_are_unneeded(site, pacs):
    resent_image = create_topogram(PatientName="Resent")
    retracted_image = create_topogram(PatientName="Retracted")
    discarded_slice = copy_with_attributes(
        create_phantom_study().scan_slices(1)[0], PatientName="Discarded"
    )
    held_image = create_topogram(PatientName="Held", StudyDescription="Chest")
    site.configure(pacs.build_destination_settings(), wait_seconds=0)
    site.send(resent_image, retracted_image, discarded_slice, held_image).run_worker_and_deliver()
    database = site.database

    # A study without topograms loses its name first. The others keep theirs until they are purged.
    assert retention.redact_patient_names(database, ZERO_AGE) == 1
    assert "Discarded" not in load_patient_names(database)
    assert retention.purge_old_files(database, ZERO_AGE) == 2
    assert retention.redact_patient_names(database, ZERO_AGE) == 2
    assert load_patient_names(database) == {"Held"}
    assert site.run_json_command("queue", "dropped") == []

    # If a purged job is retracted, its rejection note and withdrawal notice are kept only until
    # they have been sent.
    site.run_command("queue", "retract", 2)
    assert retention.redact_patient_names(database, ZERO_AGE) == 0
    site.run_worker_and_deliver()
    assert pacs.stored[-1].PatientID == retracted_image.PatientID
    assert retention.redact_patient_names(database, ZERO_AGE) == 1
    assert not job_queries.load_job_reports(database, 2)

    # Sending an image again restores its name, and restarts its retention period.
    site.send(resent_image)
    assert load_patient_names(database) == {"Held", "Resent"}
    assert retention.purge_old_files(database, ONE_DAY) == 0


# Expiry of held images


def test_expired_held_image_is_restored_by_resending(node):
    chest_image = create_topogram(StudyDescription="CT chest")
    node.configure(retention={"held_days": 4 / 86400})
    node.start()
    node.send(chest_image)

    wait_until(lambda: node.list_jobs()[0].state == "skipped")
    assert not node.list_jobs()[0].has_image
    wait_until(lambda: "held images removed" in node.log)
    assert node.log.index("held images will be removed") < node.log.index("held images removed")
    retry_error = node.run_command("queue", "retry", 1, expect_success=False).stderr
    assert "Send the image data to the node again" in retry_error

    node.stop()
    node.configure(studies="all")
    node.start()
    node.send(chest_image)
    assert node.wait_until_idle(1)[0].state == "done"


def test_held_job_does_not_expire_within_notice_period(database):
    add_job(database, JobState.HELD)

    # The job is already older than the limit, as it is after a long downtime.
    scheduled_job_ids = retention.schedule_expiry(database, ZERO_AGE, ONE_DAY)

    assert scheduled_job_ids == [1]
    assert retention.expire_held_jobs(database) == []
    job = job_queries.get_job(database, 1)
    assert job.reason_code == ReasonCode.EXPIRING
    assert "will be removed on" in job.reason


# Periodic C-ECHO


def test_idle_node_detects_unreachable_destination(node, pacs):
    node.configure(
        pacs.build_destination_settings(),
        pacs.build_destination_settings(name="unreachable", port=1),
    )
    node.start()

    wait_until(lambda: len(reachability.load_destination_states(node.database)) == 2)

    states_by_name = reachability.load_destination_states(node.database)
    assert states_by_name["pacs"].problem is None
    assert "does not respond" in states_by_name["unreachable"].problem


# Backups


def test_restored_backup_causes_no_duplicate_reports(node, pacs, tmp_path):
    backup_path = tmp_path / "backup.sqlite"
    image_after_backup = create_topogram()
    node.configure(pacs.build_destination_settings())
    node.start()
    node.send(create_topogram(), create_topogram(StudyDescription="Chest"))
    jobs_at_backup = node.wait_until_idle(2)
    node.run_command("backup", backup_path)
    node.send(image_after_backup)
    node.wait_until_idle(3)
    node.stop()

    # The restore command refuses to overwrite a database, and to read a truncated backup.
    assert (
        "already contains a database"
        in node.run_command("restore", backup_path, expect_success=False).stderr
    )
    data_directory = node.database.sqlite_path.parent
    node.database.close()
    shutil.rmtree(data_directory)
    truncated_path = tmp_path / "truncated.sqlite"
    truncated_path.write_bytes(backup_path.read_bytes()[:50_000])
    assert (
        "not a Toponode database"
        in node.run_command("restore", truncated_path, expect_success=False).stderr
    )

    node.run_command("restore", backup_path)
    node.database = open_database(data_directory)
    assert node.list_jobs() == jobs_at_backup
    assert len(job_queries.load_job_reports(node.database, 1)) == 2

    # The image that the backup lacks is reported again, under the same SOP Instance UIDs.
    node.start()
    node.send(image_after_backup)
    node.wait_until_idle(3)
    assert len(pacs.stored) == 6
    assert len({report.SOPInstanceUID for report in pacs.stored}) == 4


@pytest.fixture
def backup_directory(database, tmp_path):
    """Return an empty directory for backups of `database`, which has one job."""
    add_job(database)
    directory = tmp_path / "backups"
    directory.mkdir()
    return directory


def assert_is_new_backup(path):
    """Assert that `path` is a valid database with job 1, named with a recent timestamp."""
    backup_time = datetime.strptime(path.name, "toponode-%Y%m%d-%H%M%S.sqlite").replace(tzinfo=UTC)
    assert timedelta(0) <= datetime.now(UTC) - backup_time < timedelta(hours=1)
    with closing(apsw.Connection(str(path))) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT id FROM jobs").fetchall() == [(1,)]


def test_back_up_if_due_deletes_only_surplus_scheduled_backups(database, backup_directory):
    (backup_directory / "toponode-20000101-000000.sqlite").touch()
    (backup_directory / "toponode-20000102-000000.sqlite").touch()
    (backup_directory / "toponode-manual.sqlite").touch()
    backup_settings = BackupSettings(folder=backup_directory, keep=2)

    housekeeping.back_up_if_due(database, backup_settings)
    housekeeping.back_up_if_due(database, backup_settings)  # No backup is due this time.

    older_path, newest_path, manual_path = sorted(backup_directory.iterdir())
    assert older_path.name == "toponode-20000102-000000.sqlite"
    assert_is_new_backup(newest_path)
    assert manual_path.name == "toponode-manual.sqlite"


def test_back_up_if_due_replaces_backup_dated_in_future(database, backup_directory):
    (backup_directory / "toponode-29990101-000000.sqlite").write_bytes(b"from the future")

    housekeeping.back_up_if_due(database, BackupSettings(folder=backup_directory, keep=1))

    [remaining_path] = backup_directory.iterdir()
    assert_is_new_backup(remaining_path)


def test_back_up_if_due_deletes_partial_backup(database, backup_directory):
    partial_path = backup_directory / ".toponode-20000101-000000.sqlite.part"
    partial_path.touch()

    housekeeping.back_up_if_due(database, BackupSettings(folder=backup_directory, keep=1))

    assert not partial_path.exists()
    [remaining_path] = backup_directory.iterdir()
    assert_is_new_backup(remaining_path)
