"""Tests that the files of every release stay readable, and that a migration is safe."""

import json
import lzma
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from pydicom.uid import CTImageStorage
from sqlalchemy import inspect

from tests.releases import keep
from tests.support.images import create_topogram, strip_file_meta
from tests.support.in_process_node import InProcessNode
from tests.support.pacs import REPORT_STORAGE_SOP_CLASSES, Pacs
from tests.support.queue import add_job
from tests.support.upgrades import matches_recorded_json
from toponode.admin import accounts
from toponode.admin.accuracy import VerdictCounts, compute_site_accuracy
from toponode.settings.loader import load_settings
from toponode_db import accounts as account_queries
from toponode_db import audit, feedback, schema
from toponode_db.backends import revisions
from toponode_db.errors import StorageError
from toponode_db.maintenance.migrate import open_database
from toponode_db.maintenance.restore import move_to_postgres, restore_backup
from toponode_db.queue import job_queries
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
from toponode_model.datasets.dataset_manifest import read_dataset
from toponode_model.dicom import read_dicom
from toponode_model.topogram import read_topogram

pytestmark = pytest.mark.both_databases

RELEASES = sorted(Path(__file__).parents[1].glob("releases/[0-9]*"))
for_every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
for_releases_after_first = pytest.mark.parametrize(
    "release", RELEASES[1:], ids=lambda release: release.name
)
PENDING_REPORTS_SQL = """
SELECT data FROM deliveries
JOIN reports ON reports.id = report_id JOIN blobs ON blobs.id = reports.blob_id
WHERE deliveries.state = 'pending'
"""
NEXT_MIGRATION_TEMPLATE = """
from alembic import op
revision, down_revision = "9000", "{current_revision}"
def upgrade():
    op.execute("ALTER TABLE jobs ADD COLUMN later TEXT")
    op.execute("{last_statement}")
"""


@pytest.fixture
def deidentified_pacs(exit_stack):
    """Return a PACS that also accepts topograms, as a de-identified destination must."""
    return exit_stack.enter_context(Pacs("feed", (*REPORT_STORAGE_SOP_CLASSES, CTImageStorage)))


@pytest.fixture
def upgraded_node(release, tmp_path, url, pacs, deidentified_pacs, exit_stack):
    """Return a stopped node on the migrated database of `release`."""
    data_directory = tmp_path / "data"
    extract_database(release, data_directory)
    if url:
        move_to_postgres(data_directory, url)
    node = exit_stack.enter_context(InProcessNode(tmp_path / "node", data_directory, url))
    destinations = [pacs.build_destination_settings()]
    if "feed_pseudonym" in load_expected_values(release):
        destinations.append(deidentified_pacs.build_destination_settings(deidentify=True))
    retention = {"days": 36500, "held_days": 36500}
    return node.configure(*destinations, model={"bundle": release / "bundle"}, retention=retention)


def load_expected_values(release):
    return json.loads((release / "expected.json").read_text())


def extract_database(release, directory):
    directory.mkdir()
    path = directory / "toponode.sqlite"
    path.write_bytes(lzma.decompress((release / "toponode.sqlite.xz").read_bytes()))
    return path


@for_every_release
def test_released_database_keeps_its_contents(release, upgraded_node, tmp_path):
    expected = load_expected_values(release)
    database = upgraded_node.database

    for job in expected["jobs"]:  # The changelog lists this change of value.
        if (job.get("study_headline") or "").startswith("Incomplete"):
            job["study_verdict"] = "incomplete"

    assert matches_recorded_json(upgraded_node.run_json_command("queue", "list"), expected["jobs"])
    assert not audit.verify_chain(database, expected["head"]).problem
    operator_password_hash = account_queries.load_password_hash(database, "operator")
    assert accounts.check_password(operator_password_hash, keep.PASSWORD)
    assert [entry.label for _, entry in feedback.load_labeled_jobs(database)] == ["large"]
    assert compute_site_accuracy(database).with_polyps == VerdictCounts(1, 0, 0)
    upgraded_node.run_command("queue", "show", 1, "--out", tmp_path)
    assert read_dicom(tmp_path / "job-1-sr.dcm").PatientName == "Phantöm^Eins"


@for_every_release
def test_upgraded_node_sends_pending_reports_with_their_stored_bytes(
    release, upgraded_node, pacs, tmp_path
):
    with closing(apsw.Connection(str(extract_database(release, tmp_path / "raw")))) as original:
        pending_reports = [
            strip_file_meta(data) for (data,) in original.execute(PENDING_REPORTS_SQL)
        ]
    expected_states = [
        "done" if job["state"] == "queued" else job["state"]
        for job in load_expected_values(release)["jobs"]
    ]

    jobs = upgraded_node.start().wait_until_idle(len(expected_states))

    assert [job.state for job in jobs] == expected_states
    assert len(pending_reports) >= 2
    received_reports = [strip_file_meta(data) for data in pacs.offered]
    assert set(pending_reports) <= set(received_reports)
    # The queued job adds one revision, and each pending rejection note adds a withdrawal
    # notice. A revision and a notice each consist of two reports.
    note_count = sum(dataset.Modality == "KO" for dataset in pacs.stored)
    assert len(received_reports) == len(pending_reports) + 2 + 2 * note_count


@for_releases_after_first
def test_released_privacy_records_stay_in_effect(release, upgraded_node, deidentified_pacs):
    expected = load_expected_values(release)
    job_count = len(expected["jobs"])
    upgraded_node.start().wait_until_idle(job_count)

    upgraded_node.send(
        create_topogram(number=400, PatientID=keep.OPTED_OUT_PATIENT_ID.lower()),
        create_topogram(number=401, PatientID=keep.FEED_PATIENT_ID),
    )

    jobs = upgraded_node.wait_until_idle(job_count + 1)
    assert max(jobs, key=lambda job: job.id).study.patient_id == keep.FEED_PATIENT_ID
    assert deidentified_pacs.stored[-1].PatientID == expected["feed_pseudonym"]
    roles = {user.name: user.role for user in account_queries.list_users(upgraded_node.database)}
    assert roles[keep.SINGLE_SIGN_ON_USER] == "viewer"


@for_releases_after_first
def test_released_data_set_is_read(release, tmp_path):
    with tarfile.open(release / "data-set.tar.xz") as archive:
        archive.extractall(tmp_path)

    examples = read_dataset(tmp_path / "data-set")

    assert [read_topogram(read_dicom(example.file)).view for example in examples] == ["frontal"] * 4


@for_every_release
def test_released_settings_file_is_loaded(release):
    settings = load_settings(release / "toponode.toml")

    assert settings.model.bundle == release / "bundle"
    assert len(settings.destinations) == 3


@for_every_release
@pytest.mark.parametrize("runtime", ["onnx", "onnx-int8", "keras"])
def test_released_bundle_gives_recorded_probabilities(release, runtime):
    image = read_dicom(lzma.decompress((release / "image.dcm.xz").read_bytes()))
    classifier = Classifier(open_bundle(release / "bundle"), runtime)

    (assessment,) = classifier.assess([read_topogram(image)])

    expected_probabilities = load_expected_values(release)["probabilities"]
    assert assessment.probabilities == pytest.approx(expected_probabilities, abs=1e-4)


def install_next_migration(monkeypatch, tmp_path, last_statement):
    """Simulate a later release, whose migration adds a column and then runs `last_statement`."""
    migrations_directory = shutil.copytree(revisions.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
    migration_source = NEXT_MIGRATION_TEMPLATE.format(
        current_revision=schema.REVISION, last_statement=last_statement
    )
    (migrations_directory / "versions/9000_later.py").write_text(migration_source)
    monkeypatch.setattr(revisions, "MIGRATIONS_DIRECTORY", migrations_directory)
    monkeypatch.setattr(schema, "REVISION", "9000")


def has_next_migration_column(database):
    with database.read() as connection:
        return "later" in [column["name"] for column in inspect(connection).get_columns("jobs")]


def test_migration_runs_only_after_backup_with_all_nodes_stopped(
    database, url, monkeypatch, tmp_path
):
    add_job(database)
    install_next_migration(monkeypatch, tmp_path, "SELECT 1")
    with closing(database.backend.create_node_lock(["worker"])) as running_node_lock:
        assert running_node_lock.try_acquire()
        with pytest.raises(StorageError, match="Stop every `toponode serve`"):
            open_database(database.data_directory, url)

    with open_database(database.data_directory, url) as migrated_database:
        assert has_next_migration_column(migrated_database)
        assert job_queries.get_job(migrated_database, 1).state == "queued"
        (migration_event,) = audit.iter_events(
            migrated_database, audit.AuditFilter(actions=["migrated"])
        )

    monkeypatch.undo()  # The current release cannot open the migrated database, only its backup.
    with pytest.raises(StorageError, match="Upgrade Toponode, or restore"):
        open_database(database.data_directory, url)
    backup_path = Path(json.loads(migration_event.detail)["backup"])
    restore_backup(backup_path, tmp_path / "restored")
    with open_database(tmp_path / "restored") as restored_database:
        assert not has_next_migration_column(restored_database)
        assert job_queries.load_job_image(restored_database, 1)


def test_failed_migration_leaves_schema_unchanged(database, url, monkeypatch, tmp_path):
    install_next_migration(monkeypatch, tmp_path, "no such statement")

    with pytest.raises(StorageError):
        open_database(database.data_directory, url)

    assert not has_next_migration_column(database)
