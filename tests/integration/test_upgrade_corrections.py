"""Tests the upgrade of a release 0.1.0 database with disputes, retractions and pending reports.

Its destinations are "pacs", a research archive, and "clinic". The bundle "good" is validated, and
the demo bundle is not. The database's jobs, by job ID and Patient ID:

    1, 2   MIXED: positive and negative, both sent. "good" has reclassified job 1, whose new
           reports need approval.
    3, 4   WRONG, which was sent, and RIGHT, which is held in dispute with it.
    5      GONE: sent and retracted. Its rejection note was sent.
    6, 9   QUOTED: job 6 is positive by the demo bundle, and was sent. Job 9 is negative by "good",
           and its pending report quotes job 6.
    7, 8   TWICE: held, with one Patient ID under two issuers.
    10     CLEAN: classified by "good", and pending.
"""

import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.bundles import copy_demo_bundle
from tests.support.images import create_topogram, strip_file_meta
from tests.support.pacs import Pacs
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    PRONE_ONLY_HEADLINE,
    WITHDRAWN_HEADLINE,
    SteppedNode,
    get_headline,
    get_withdrawn_uids,
)
from tests.support.upgrades import matches_recorded_json
from toponode.reports.report_reader import extract_sr_text
from toponode_db import audit
from toponode_db.maintenance.restore import move_to_postgres
from toponode_db.queue import job_queries

pytestmark = pytest.mark.both_databases

RELEASE_DIRECTORY = Path(__file__).parents[1] / "releases/corrections-0.1.0"
DEMO_BUNDLE_DIRECTORY = RELEASE_DIRECTORY.with_name("0.1.0") / "bundle"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
RETRACT_QUOTED_JOB_SQL = """
    UPDATE jobs SET identity = 'retracted' WHERE id = 6;
    UPDATE results SET validated = 1 WHERE job_id = 6;
"""


@pytest.fixture
def clinic(exit_stack):
    return exit_stack.enter_context(Pacs("clinic"))


@pytest.fixture
def site(request, tmp_path, url, exit_stack, pacs, clinic):
    """A node on the upgraded database. An indirect parameter is SQL to run before the upgrade."""
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    database_path = data_directory / "toponode.sqlite"
    compressed_database = (RELEASE_DIRECTORY / "toponode.sqlite.xz").read_bytes()
    database_path.write_bytes(lzma.decompress(compressed_database))
    with closing(sqlite3.connect(database_path)) as connection:
        connection.executescript(getattr(request, "param", ""))
    if url:
        move_to_postgres(data_directory, url)

    node = exit_stack.enter_context(SteppedNode(tmp_path / "site", url, data_directory))
    # The upgrade has retained "good" as the last bundle, so loading the demo bundle was audited.
    assert node.get_audit_details("model.primary")[-2]["bundle"] == "good"
    bundle = copy_demo_bundle(
        tmp_path / "good", validated=True, source=DEMO_BUNDLE_DIRECTORY, threshold=0.6
    )
    return node.configure(
        pacs.build_destination_settings(),
        clinic.build_destination_settings(research_archive=False),
        model={"bundle": bundle},
    )


def extract_data_sets(dicom_files):
    """Return the sorted bytes of `dicom_files`, each without its file meta information."""
    return sorted(map(strip_file_meta, dicom_files))


def run_and_collect_new_results(site, pacs):
    """Run the node, and return the Patient ID and the headline of each new SR in `pacs`."""
    earlier_count = len(pacs.stored)
    site.run_worker_and_deliver()
    new_reports = pacs.stored[earlier_count:]
    return [
        (report.PatientID, get_headline(report))
        for report in new_reports
        if report.Modality == "SR"
    ]


def load_reports(site, job_ids):
    return [
        report
        for job_id in job_ids
        for report in job_queries.load_job_reports(site.database, job_id)
    ]


def test_upgrade_preserves_jobs_and_audit_chain(site):
    jobs = site.run_json_command("queue", "list")
    expected_jobs = EXPECTED["jobs"]
    # Release 0.1.0 still listed the verdict of the retracted job 5.
    assert jobs[4]["verdict"] is None
    assert matches_recorded_json(jobs[4]["deliveries"], expected_jobs[4]["deliveries"])
    assert matches_recorded_json(jobs[:4] + jobs[5:], expected_jobs[:4] + expected_jobs[5:])
    reason_codes = [job["reason_code"] for job in jobs[3:7]]
    assert reason_codes == ["disputed", "retracted", None, "not_colonography"]
    assert not audit.verify_chain(site.database, EXPECTED["head"]).problem


def test_upgraded_node_sends_only_pending_reports(site, pacs, clinic):
    pending_data_sets = extract_data_sets(report.data for report in load_reports(site, [9, 10]))
    site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    assert extract_data_sets(pacs.offered) == pending_data_sets
    assert not clinic.offered
    assert not site.get_audit_details("reported")
    clinic_codes = [job.deliveries[-1].reason_code for job in site.list_jobs() if job.id in (9, 10)]
    assert clinic_codes == ["unvalidated", "may_quote"]

    # The retry classifies both images again, because the validated bundle has changed since.
    site.run_command("queue", "retry", 9, 10, "--deliver")
    site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()
    patient_ids = sorted(report.PatientID for report in clinic.stored)
    assert patient_ids == ["CLEAN", "CLEAN", "QUOTED", "QUOTED"]
    assert set(extract_data_sets(clinic.offered)).isdisjoint(pending_data_sets)


def test_upgraded_disputes_are_resolved_with_reports_in_new_series(site, pacs):
    legacy_series_uids = {report.series_instance_uid for report in load_reports(site, [1, 2, 3])}
    site.run_worker_and_deliver()

    site.run_command("queue", "retract", 3)
    assert run_and_collect_new_results(site, pacs) == [
        ("WRONG", WITHDRAWN_HEADLINE),
        ("RIGHT", LARGE_POLYP_HEADLINE),
    ]
    assert len(get_withdrawn_uids(pacs)) == 2

    site.run_command("queue", "retract", 1)
    assert run_and_collect_new_results(site, pacs) == [("MIXED", PRONE_ONLY_HEADLINE)]
    assert len(get_withdrawn_uids(pacs)) == 6

    site.send(create_topogram(PatientID="QUOTED", StudyInstanceUID="2.25.4", AccessionNumber="A4"))
    assert run_and_collect_new_results(site, pacs) == [("QUOTED", LARGE_POLYP_HEADLINE)]
    assert legacy_series_uids.isdisjoint(report.SeriesInstanceUID for report in pacs.stored)

    site.run_command("queue", "release", 7)
    site.run_worker_and_deliver()
    assert [job.identity_status for job in site.list_jobs() if job.id in (7, 8)] == [
        "disputed",
        "disputed",
    ]
    assert site.run_json_command("queue", "dropped") == []


@pytest.mark.parametrize("site", [RETRACT_QUOTED_JOB_SQL], indirect=True, ids=["retracted"])
def test_pending_report_that_quotes_retracted_verdict_is_rebuilt(site, pacs, clinic):
    site.run_worker_and_deliver()

    site.run_command("queue", "retry", "--withheld", "--reason", "may_quote", "--deliver")
    site.run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()

    for destination in (pacs, clinic):
        (sr,) = (
            report
            for report in destination.stored
            if (report.PatientID, report.Modality) == ("QUOTED", "SR")
        )
        assert get_headline(sr) == PRONE_ONLY_HEADLINE
        assert "Polyp found" not in extract_sr_text(sr)
