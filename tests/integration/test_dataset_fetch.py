"""Tests of `toponode dataset fetch`, with the real downloader and a local S3 server."""

import json
import socket
import subprocess

import idc_index_data
import pytest
from idc_index import index as idc
from typer.testing import CliRunner

from tests.support.fake_archive import BUCKET, FakeArchive
from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.workbooks import build_workbook
from toponode.cli import app
from toponode_model.datasets.dataset_manifest import read_dataset
from toponode_model.datasets.public import label_sheets
from toponode_model.datasets.public.fetch import fetch_dataset, plan_fetch
from toponode_model.enums import View
from toponode_model.errors import DatasetError

NONE_SHEET, SMALL_SHEET, LARGE_SHEET = label_sheets.LABELS_BY_SHEET_NAME
PATIENTS_BY_SHEET = {
    NONE_SHEET: ["A", "BOTH", "LONG", "ABSENT"],
    SMALL_SHEET: ["B", "C", "BOTH"],
    LARGE_SHEET: ["C", "AXIAL"],
}


@pytest.fixture(scope="module")
def archive_and_index_path(tmp_path_factory):
    """A local archive with three usable patients, and one patient for each kind of exclusion."""
    frontal_image = create_topogram()
    lateral_image = create_phantom_study().scan_topogram(view=View.LATERAL)
    axial_image = copy_with_attributes(frontal_image, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
    with FakeArchive() as archive:
        archive.add_series("a", "A", [frontal_image, lateral_image])
        for patient_id in ("B", "C", "BOTH", "UNLABELED"):
            archive.add_series(patient_id.lower(), patient_id, [frontal_image])
        archive.add_series("axial", "AXIAL", [axial_image])
        archive.add_series("long", "LONG", [axial_image] * 7)
        archive.add_series("cancer", "TCGA-1", [frontal_image], "tcga_coad")
        for sheet_name, patient_ids in PATIENTS_BY_SHEET.items():
            rows = [["TCIA Number"], *([patient_id] for patient_id in patient_ids)]
            archive.publish(sheet_name, build_workbook(rows))
        yield archive, archive.write_index(tmp_path_factory.mktemp("index") / "index.parquet")


@pytest.fixture
def archive(archive_and_index_path, monkeypatch):
    """The local archive, to which the downloader and the label sheets' URL are redirected."""
    archive: FakeArchive
    archive, index_path = archive_and_index_path
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(idc, "aws_endpoint_url", archive.address)
    monkeypatch.setattr(label_sheets, "BASE_URL", f"{archive.address}/{BUCKET}/")
    monkeypatch.setattr(idc_index_data, "IDC_INDEX_PARQUET_FILEPATH", index_path)
    monkeypatch.setattr(idc_index_data, "PRIOR_VERSIONS_INDEX_PARQUET_FILEPATH", index_path)
    yield archive
    archive.restore()


@pytest.fixture
def unreachable_url():
    """The URL of a local port that is bound and refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}/"


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if it opens a socket, resolves a name or starts a process."""

    def fail_test(*arguments, **options):
        pytest.fail("A connection was opened or a process was started.")

    monkeypatch.setattr(socket, "socket", fail_test)
    monkeypatch.setattr(socket, "getaddrinfo", fail_test)
    monkeypatch.setattr(subprocess, "Popen", fail_test)


def run_fetch_command(*arguments):
    command_line = ["dataset", "fetch", "--json", *map(str, arguments)]
    return json.loads(CliRunner().invoke(app, command_line, catch_exceptions=False).stdout)


def get_exclusion_reasons(output):
    return {exclusion["patient"]: exclusion["reason"] for exclusion in output["left_out"]}


def test_dry_run_with_published_sheets_counts_326_patients_offline(
    samples_directory, offline, tmp_path
):
    plan = run_fetch_command(
        "--dry-run", "--labels", samples_directory / "labels", "--out", tmp_path / "out"
    )

    assert plan["patients"] == {"none": 229, "small": 65, "large": 32}
    assert plan["bytes"] == sum(series["bytes"] for series in plan["series"])
    assert 0.9e9 < plan["bytes"] < 1.1e9
    reasons = get_exclusion_reasons(plan)
    assert len(reasons) == 825 - 326
    assert "both" in reasons["1.3.6.1.4.1.9328.50.4.0011"]
    assert not (tmp_path / "out").exists()


def test_dry_run_reads_installed_index_offline(offline, tmp_path):
    for sheet_name, patient_number in ((NONE_SHEET, 1), (SMALL_SHEET, 7), (LARGE_SHEET, 216)):
        sheet_path = (tmp_path / sheet_name).with_suffix(".csv")
        sheet_path.write_text(f"TCIA Patient ID\n1.3.6.1.4.1.9328.50.4.{patient_number:04d}\n")

    plan = run_fetch_command("--dry-run", "--labels", tmp_path)

    assert plan["patients"] == {"none": 1, "small": 1, "large": 1}
    assert plan["series"][0].keys() == {
        "collection",
        "patient",
        "uid",
        "instances",
        "bytes",
        "label",
    }


def test_fetch_writes_labeled_topograms_and_reports_excluded_patients(archive, tmp_path):
    output = run_fetch_command("--out", tmp_path)

    assert [
        (example.patient, example.view, example.label) for example in read_dataset(tmp_path)
    ] == [
        ("A", "frontal", "none"),
        ("A", "lateral", "none"),
        ("B", "frontal", "small"),
        ("C", "frontal", "large"),
    ]
    reasons = get_exclusion_reasons(output)
    assert reasons.keys() == {"ABSENT", "AXIAL", "BOTH", "LONG", "UNLABELED"}
    assert len(set(reasons.values())) == 5
    assert len(list(tmp_path.glob("images/*/*"))) == 5
    attribution = (tmp_path / "CREDIT.txt").read_text()
    assert "CC BY 3.0" in attribution
    assert "ACRIN 6664 investigators" in attribution
    assert "TCGA" not in attribution


def test_fetch_resumes_without_downloading_complete_series(archive, tmp_path):
    archive.serve("a/1.dcm", None)
    with pytest.raises(DatasetError, match=r"has 1 of its 2 files.*Repeat the command"):
        fetch_dataset(tmp_path)
    assert not (tmp_path / "manifest.csv").exists()

    archive.restore()
    for downloaded_key in ("b/0.dcm", "c/0.dcm", NONE_SHEET):
        archive.serve(downloaded_key, None)
    progress_reports = []
    summary = fetch_dataset(tmp_path, progress=lambda *report: progress_reports.append(report))

    assert len(summary.examples) == 4
    finished_tasks = {task for task, done, total in progress_reports if done == total}
    assert "Downloading (MB)" in finished_tasks


@pytest.mark.parametrize(
    ("build_content", "expected_message"),
    [
        (lambda objects: objects["b/0.dcm"][:-2], "bytes instead of"),
        (lambda objects: b"x" * len(objects["b/0.dcm"]), "not DICOM"),
        (lambda objects: objects["c/0.dcm"], "another series"),
    ],
)
def test_fetch_rejects_series_that_differs_from_index(
    archive, tmp_path, build_content, expected_message
):
    archive.serve("b/0.dcm", build_content(archive.objects))

    with pytest.raises(DatasetError, match=expected_message):
        fetch_dataset(tmp_path)


def test_repeated_fetch_repairs_files_but_preserves_manifest(archive, tmp_path):
    image_path = fetch_dataset(tmp_path).examples[0].file
    original_content = image_path.read_bytes()
    image_path.write_bytes(original_content[:1000])
    fetch_dataset(tmp_path)
    assert image_path.read_bytes() == original_content

    with pytest.raises(DatasetError, match="other options"):
        fetch_dataset(tmp_path, include_tcga_coad=True)
    assert len(read_dataset(tmp_path)) == 4

    (tmp_path / "manifest.csv").unlink()
    summary = fetch_dataset(tmp_path, include_tcga_coad=True)
    assert summary.patient_counts == {"none": 1, "small": 1, "large": 2}
    assert "TCGA-COAD" in (tmp_path / "CREDIT.txt").read_text()


def test_fetch_rejects_directory_that_it_did_not_create(archive, tmp_path):
    (tmp_path / "manifest.csv").touch()

    with pytest.raises(DatasetError, match="already exists"):
        fetch_dataset(tmp_path)


def test_fetch_reports_unreachable_archive(archive, tmp_path, monkeypatch, unreachable_url):
    monkeypatch.setattr(idc, "aws_endpoint_url", unreachable_url)

    with pytest.raises(DatasetError, match="cannot be reached"):
        fetch_dataset(tmp_path)


@pytest.mark.parametrize("response_body", [None, b"<html>Sign in</html>"])
def test_fetch_suggests_labels_option_if_sheet_is_unavailable(archive, tmp_path, response_body):
    archive.serve(SMALL_SHEET, response_body)

    with pytest.raises(DatasetError, match=f"{SMALL_SHEET}.*--labels DIR"):
        fetch_dataset(tmp_path)

    assert not any(tmp_path.iterdir())


def test_plan_fetch_names_missing_sheet(tmp_path):
    with pytest.raises(DatasetError, match=f"has no {NONE_SHEET}"):
        plan_fetch(tmp_path / "out", sheets_directory=tmp_path)
