"""Corrupt stored bytes fail only the affected image or report, and are reported as corruption."""

from contextlib import closing

import apsw
import pytest

from tests.support.faults import corrupt_stored_file
from tests.support.images import create_topogram
from tests.support.stepped_node import NO_POLYP_HEADLINE, create_topogram_pair, get_headlines
from toponode_db import schema
from toponode_db.errors import CorruptDatabaseError, StorageError
from toponode_db.reasons import ReasonCode

SQLITE_PAGE_BYTES = 16384


def find_last_blob_page(database_path):
    """Return the number of a page in the middle of the most recently stored blob."""
    query = "SELECT pageno FROM dbstat WHERE name = 'blobs' AND pagetype = 'overflow' ORDER BY path"
    with closing(apsw.Connection(str(database_path))) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        (page_number,) = connection.execute(query).fetchall()[-20]
    return page_number


def overwrite_page_start(database_path, page_number):
    with database_path.open("r+b") as file:
        file.seek((page_number - 1) * SQLITE_PAGE_BYTES)
        file.write(b"\xff" * 512)


@pytest.mark.both_databases
def test_corrupt_report_is_not_sent_until_regenerated(site, pacs):
    site.configure(pacs.build_destination_settings()).send(*create_topogram_pair()).run_worker()
    corrupt_stored_file(site.database, schema.reports)

    sr_delivery, capture_delivery = site.deliver().list_jobs()[0].deliveries

    assert sr_delivery.state == "failed"
    assert sr_delivery.reason_code == ReasonCode.DAMAGED
    assert capture_delivery.state == "sent"
    assert (
        "damaged"
        in site.run_command(
            "queue", "show", 1, "--out", site.directory, expect_success=False
        ).stderr
    )

    site.run_command("queue", "retry", 1, "--reclassify", "--deliver")
    site.run_worker_and_deliver()

    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]
    assert len({dataset.PatientID for dataset in pacs.stored}) == 1


@pytest.mark.both_databases
@pytest.mark.parametrize("fails_before_resend", [True, False])
def test_corrupt_image_is_repaired_by_resend(site, pacs, fails_before_resend):
    images = create_topogram_pair()
    site.configure(pacs.build_destination_settings()).send(*images)
    corrupt_stored_file(site.database, schema.jobs)
    if fails_before_resend:
        assert [job.reason_code for job in site.run_worker_and_deliver().list_jobs()] == [
            ReasonCode.DAMAGED,
            None,
        ]

    site.send(images[0]).run_worker_and_deliver()

    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]
    assert len(site.get_audit_details("job.repaired")) == 1


def test_corrupt_page_fails_only_its_report_and_backup(site, pacs, tmp_path):
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        create_topogram()
    ).run_worker()
    page_number = find_last_blob_page(site.database.sqlite_path)
    site.running_components.close()
    site.database.close()
    overwrite_page_start(site.database.sqlite_path, page_number)

    first_job, second_job = (
        site.restart().send(create_topogram()).run_worker_and_deliver().list_jobs()
    )

    states = [delivery.state for delivery in first_job.deliveries + second_job.deliveries]
    assert states.count("sent") == 3
    assert first_job.deliveries[1].reason_code == ReasonCode.DAMAGED
    assert "damaged page" in first_job.deliveries[1].reason

    backup_error = site.run_command("backup", tmp_path / "copy.sqlite", expect_success=False).stderr

    assert "malformed" in backup_error
    assert "space" not in backup_error


def test_sqlite_error_that_mentions_malformed_is_not_corruption(database):
    with (
        pytest.raises(StorageError, match="malformed JSON") as raised,
        database.read() as connection,
    ):
        connection.exec_driver_sql("SELECT json('{')")

    assert not isinstance(raised.value, CorruptDatabaseError)


def test_sqlite_version_with_wal_corruption_bug_is_refused(site, monkeypatch):
    monkeypatch.setattr("toponode_db.backends.sqlite.driver.sqlite_version_info", (3, 40, 1))

    assert "3.40.1 can corrupt" in site.run_command("status", expect_success=False).stderr
