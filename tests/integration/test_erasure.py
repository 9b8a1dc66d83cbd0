"""An erasure removes a patient from every file, and leaves all other data unchanged."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.console import ConsoleClient, start_console
from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.stepped_node import create_topogram_pair, get_withdrawn_uids
from tests.support.subprocesses import find_system_program, run_program
from toponode.admin.erasure import Erasure
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import delivery_attempts, erasure, jobs, study_review

PATIENT = {"PatientID": "ERASE77", "PatientName": "Gonewell^Zora", "AccessionNumber": "ACCX4242"}
FORMER_NAME = "Formerly^Zora"
PATIENT_IDENTIFIERS = ["erase77", "gonewell", "accx4242", "formerly"]
ERASE_COMMAND = ("erase", "--patient", "ERASE77", "--yes")


def find_patient_identifiers(node):
    """Return the `PATIENT_IDENTIFIERS` found in the data directory, or in a PostgreSQL dump.

    A subprocess reads the files, because closing one in this process would drop SQLite's locks.
    """
    if node.database_url:
        url = node.database_url.replace("+psycopg", "")
        dump = run_program(find_system_program("pg_dump"), url).stdout.lower()
        return [
            identifier
            for identifier in PATIENT_IDENTIFIERS
            if identifier in dump or identifier.upper().encode().hex() in dump
        ]
    grep_command = (
        "grep",
        "--recursive",
        "--files-with-matches",
        "--ignore-case",
        "--devices=skip",
    )
    return [
        identifier
        for identifier in PATIENT_IDENTIFIERS
        if run_program(
            *grep_command, identifier, node.database.data_directory, expect_success=None
        ).stdout
    ]


def create_patient_slice():
    return copy_with_attributes(create_phantom_study().scan_slices(1)[0], **PATIENT)


@pytest.mark.both_databases
def test_erase_removes_every_identifier_of_patient(site, pacs):
    site.configure(pacs.build_destination_settings(), wait_seconds=0)
    site.send(
        create_topogram(), create_topogram(**PATIENT | {"PatientName": FORMER_NAME})
    ).run_worker_and_deliver()
    held_topogram = create_topogram(**PATIENT, StudyDescription="Chest")
    site.send(
        *create_topogram_pair("large", **PATIENT), held_topogram, create_topogram()
    ).run_worker_and_deliver()
    site.send(create_patient_slice())
    site.run_command("feedback", "add", 3, "large")
    other_jobs = [job for job in site.list_jobs() if job.study.patient_id != "ERASE77"]
    if not site.database_url:
        site.run_command("backup", site.database.data_directory / "schema-0001-20300101.sqlite")

    preview = site.run_command(
        "erase", "--patient", "erase77", input="n\n", expect_success=False
    ).stdout
    assert "4 studies, 4 jobs, 4 images, 4 reports, 1 feedback label" in preview
    assert "Gonewell" in preview
    assert find_patient_identifiers(site) == PATIENT_IDENTIFIERS

    stdout = site.run_command("erase", "--patient", "ERASE77", input="y\ny\n").stdout
    assert "The 4 reports that went to pacs" in stdout
    assert "Backups" in stdout
    assert find_patient_identifiers(site) == []
    assert site.list_jobs() == other_jobs
    assert site.get_audit_details("erased")[0]["erased_jobs"] == [2, 3, 4, 5]
    site.run_command("audit", "verify")
    assert (
        "No study here"
        in site.run_command("erase", "--patient", "ERASE77", expect_success=False).stderr
    )

    # Without an opt-out, the patient's later studies are accepted.
    site.send(create_topogram(**PATIENT)).run_worker_and_deliver()
    assert len(site.list_jobs()) == 3


def test_erase_of_unknown_patient_keeps_study_that_arrives_after_lookup(site, monkeypatch):
    site.send(create_topogram(PatientID="OTHER"))
    load_patient_data = Erasure.load_patient_data

    def receive_study_after_lookup(self):
        patient_data = load_patient_data(self)
        site.send(create_topogram(**PATIENT))
        return patient_data

    monkeypatch.setattr(Erasure, "load_patient_data", receive_study_after_lookup)

    stderr = site.run_command("erase", "--patient", "ERASE77", expect_success=False).stderr

    assert "No study here" in stderr
    assert [job.study.patient_id for job in site.list_jobs()] == ["OTHER", "ERASE77"]


def test_opt_out_drops_later_studies_of_same_issuer(site):
    site.send(create_topogram(**PATIENT, IssuerOfPatientID="A"))
    site.send(create_topogram(PatientID="ERASE77", IssuerOfPatientID="B"))
    assert "ERASE77^^^A" in site.run_command(*ERASE_COMMAND, expect_success=False).stderr
    site.run_command("erase", "--patient", "ERASE77^^^B", "--yes")

    site.run_command(*ERASE_COMMAND, "--opt-out")
    site.run_command("erase", "--patient", "NOT-YET", "--opt-out", "--yes")

    site.send(
        create_topogram(**PATIENT), create_patient_slice(), create_topogram(PatientID="not-yet")
    )
    assert site.list_jobs() == []
    assert find_patient_identifiers(site) == []
    site.send(create_topogram(PatientID="ERASE77", IssuerOfPatientID="B"))
    assert len(site.list_jobs()) == 1


def test_erase_waits_for_dispute_and_rejection_note(site, pacs):
    image = create_topogram(**PATIENT)
    site.configure(pacs.build_destination_settings(), wait_seconds=0).send(
        image
    ).run_worker_and_deliver()
    site.send(
        copy_with_attributes(image, PatientID="RIGHT", PatientName="Right", AccessionNumber="1")
    ).run_worker_and_deliver()
    assert (
        "Resolve the dispute first" in site.run_command(*ERASE_COMMAND, expect_success=False).stderr
    )

    site.run_command("queue", "retract", 1)
    assert (
        "rejection note has not reached pacs"
        in site.run_command(*ERASE_COMMAND, expect_success=False).stderr
    )

    site.run_worker_and_deliver()
    site.run_command(*ERASE_COMMAND)
    assert len(get_withdrawn_uids(pacs)) == 2
    assert find_patient_identifiers(site) == []
    site.run_worker_and_deliver()
    assert [(job.id, job.state) for job in site.list_jobs()] == [(2, "done")]


def test_erase_includes_patient_merged_into_erased_patient(site):
    image = create_topogram(**PATIENT)
    site.send(image, create_topogram(**PATIENT)).run_worker_and_deliver()
    site.send(
        copy_with_attributes(image, PatientID="KEPT"), create_topogram(PatientID="KEPT")
    ).run_worker_and_deliver()
    site.run_command("queue", "merge", 1, "--patient", "KEPT")
    site.run_worker_and_deliver()

    site.run_command("erase", "--patient", "KEPT", "--yes")

    assert site.list_jobs() == []
    assert find_patient_identifiers(site) == []


def test_erase_includes_misfiled_study_and_study_without_issuer(site):
    image = create_topogram(**PATIENT, IssuerOfPatientID="A")
    site.send(
        copy_with_attributes(image, PatientID="TYPO"), image, create_topogram(**PATIENT)
    ).run_worker_and_deliver()
    site.run_command("queue", "retract", 1)
    site.run_worker_and_deliver()

    stdout = site.run_command("erase", "--patient", "ERASE77^^^A", "--opt-out", "--yes").stdout

    assert "under ERASE77 of A will be dropped" in stdout
    assert find_patient_identifiers(site) == []
    # The misfiled study's Patient ID belongs to someone else, who has not opted out.
    site.send(create_topogram(PatientID="TYPO"))
    assert len(site.list_jobs()) == 1


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (jobs, jobs.finish_job),
        (jobs, jobs.finish_pixel_check),
        (study_review, study_review.acquire_lease),
        (study_review, study_review.store_reports),
        (delivery_attempts, delivery_attempts.load_due_report),
        (delivery_attempts, delivery_attempts.mark_send_started),
        (delivery_attempts, delivery_attempts.record_attempt),
    ],
)
def test_erase_during_processing_does_not_block_other_jobs(
    site, pacs, monkeypatch, module, function
):
    def erase_then_call(*args, **kwargs):
        erasure.erase_patient(site.database, "test", "ERASE77", opt_out=False)
        return function(*args, **kwargs)

    monkeypatch.setattr(module, function.__name__, erase_then_call)
    site.configure(pacs.build_destination_settings(), wait_seconds=0)

    site.send(
        create_topogram(**PATIENT),
        create_topogram(**PATIENT, StudyDescription="Chest"),
        create_topogram(),
    ).run_worker_and_deliver()

    (other_job,) = site.list_jobs()
    assert [delivery.state for delivery in other_job.deliveries] == ["sent", "sent"]


def test_console_erases_patient_and_database_copies(node, pacs):
    client = ConsoleClient(
        start_console(node, pacs.build_destination_settings()), follow_redirects=True
    )
    client.log_in("operator")
    node.send(create_topogram(**PATIENT))
    node.wait_until_idle(1)
    # This file contains every identifier, so it can substitute for a copy of the database.
    shutil.copy(Path(__file__), node.database.data_directory / "moved.sqlite")

    preview = client.get("/erase?patient=ERASE77").text
    assert "Gonewell, Zora" in preview
    assert "moved.sqlite" in preview

    summary = client.submit_form("/erase", patient="ERASE77", opt_out="on", delete_copies="on").text
    assert "Erased 1 study, 1 job" in summary
    assert "does not cover" in summary
    assert node.send(create_topogram(**PATIENT)) == [0]
    assert node.list_jobs() == []
    assert find_patient_identifiers(node) == []
    assert "Erased a patient" in client.get("/audit").text
    assert "ERASE77" not in node.log
    node.wait_for_conditions()


def test_scrub_retries_while_another_checkpoint_runs(tmp_path, monkeypatch):
    """SQLite does not wait for another connection's checkpoint, but reports "busy" at once."""
    remaining_busy_count = 50

    with closing(open_database(tmp_path)) as database:
        run_maintenance = database.backend._run_maintenance_statement

        def report_busy_at_first(statement):
            nonlocal remaining_busy_count
            if "checkpoint" in statement and remaining_busy_count:
                remaining_busy_count -= 1
                return 1
            return run_maintenance(statement)

        monkeypatch.setattr(database.backend, "_run_maintenance_statement", report_busy_at_first)
        monkeypatch.setattr("time.sleep", lambda seconds: None)

        database.backend.scrub_tables([])

        assert remaining_busy_count == 0
        assert (tmp_path / "toponode.sqlite-wal").stat().st_size == 0
