"""Tests the text output, JSON output and errors of the command-line interface."""

import io
import socket
import sys

import pytest
from PIL import Image
from pydicom import dcmread

from tests.support import images
from tests.support.images import create_topogram, save_dicom_file
from tests.support.subprocesses import invoke_cli, invoke_cli_json, run_program, run_toponode
from toponode.cli.output import prompt_for_confirmation
from toponode_model.enums import View

INFERENCE_RUNTIME_MODULES = {"tensorflow", "keras", "onnxruntime"}


def test_demo_prints_reports_and_saves_captures(tmp_path):
    stdout = run_toponode("demo", cwd=tmp_path).stdout

    for headline in ("No polyp found.", "Polyp found, small", "Polyp found, large"):
        assert stdout.count(f"    {headline}") == 1
    capture_modes = [Image.open(path).mode for path in tmp_path.glob("demo-output/*.png")]
    assert capture_modes == ["RGB"] * 3


def test_serve_without_settings_suggests_init(tmp_path):
    assert "toponode init" in run_toponode("serve", cwd=tmp_path, expect_success=False).stderr


def test_serve_reports_missing_bundle(node):
    node.configure(model={"bundle": "missing"})

    assert "is not a bundle" in node.run_command_in_subprocess("serve", expect_success=False).stderr


def test_init_writes_settings_that_doctor_accepts(tmp_path):
    invoke_cli("init", cwd=tmp_path)

    checks = invoke_cli_json("doctor", cwd=tmp_path, expect_success=None)

    passed_names = {check["name"] for check in checks if check["status"] == "ok"}
    assert passed_names >= {"settings", "database", "bundle"}


def test_init_does_not_overwrite_settings(tmp_path):
    settings_path = tmp_path / "toponode.toml"
    settings_path.write_text("# edited")

    assert "exists already" in invoke_cli("init", cwd=tmp_path, expect_success=False).stderr
    assert settings_path.read_text() == "# edited"


def test_doctor_reports_each_failed_check(node, pacs):
    node.configure(
        pacs.build_destination_settings(research_archive=False),
        pacs.build_destination_settings(name="wrong", ae_title="WRONG"),
        pacs.build_destination_settings(name="unreachable", port=1),
    )

    with socket.create_server(("127.0.0.1", node.port)):
        checks = node.run_json_command("doctor", expect_success=False)

    failures = {check["name"]: check["detail"] for check in checks if check["status"] == "failed"}
    assert list(failures) == ["port", "destination wrong", "destination unreachable"]
    assert "Called AE title not recognised" in failures["destination wrong"]
    assert "research_archive = true" in checks[-1]["detail"]
    assert not pacs.offered


def test_serve_reports_occupied_port(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert "listen.port" in node.run_command_in_subprocess("serve", expect_success=False).stderr


def test_doctor_passes_while_node_runs(node, pacs):
    node.configure(pacs.build_destination_settings()).start()

    assert {check["status"] for check in node.run_json_command("doctor")} == {"ok"}


def test_classify_returns_result_for_every_file(tmp_path):
    study = images.create_phantom_study("large")
    input_directory = tmp_path / "in"
    save_dicom_file(study.scan_topogram(), input_directory / "a" / "IM1")
    save_dicom_file(study.scan_topogram(prone=True), input_directory / "b" / "IM1")
    save_dicom_file(study.scan_topogram(view=View.LATERAL), input_directory / "c.dcm")
    save_dicom_file(*study.scan_slices(1), input_directory / "d.dcm")
    save_dicom_file(create_topogram(PixelData=bytes(8)), input_directory / "e.dcm")
    (input_directory / "f.txt").write_text("notes")

    results = invoke_cli_json("classify", input_directory, "--out", tmp_path / "out")

    states = [result["state"] for result in results]
    assert states == ["done", "done", "skipped", "skipped", "failed", "failed"]
    assert [result["verdict"] for result in results] == ["polyp_found"] * 2 + ["not_assessed"] * 4
    assert list(results[0]["probabilities"]) == ["none", "small", "large"]
    for unassessed_result in results[2:]:
        assert unassessed_result["reason"]
        assert unassessed_result["probabilities"] is None
    report_modalities = sorted(dcmread(path).Modality for path in tmp_path.glob("out/*.dcm"))
    assert report_modalities == ["OT", "OT", "SR", "SR"]


def test_classify_fails_if_no_file_is_dicom(tmp_path):
    text_path = tmp_path / "notes.txt"
    text_path.write_text("notes")

    assert "not DICOM" in invoke_cli("classify", text_path, expect_success=False).stdout


def list_job_audit_actions(node, job_id):
    return [event["action"] for event in node.run_json_command("queue", "show", job_id)["events"]]


def test_queue_commands_list_show_and_retry_jobs(node, pacs, tmp_path):
    assert node.run_json_command("queue", "list") == []
    image = create_topogram("small", PatientID="[red]\x1b[2J", SpecificCharacterSet="ISO_IR 100")
    node.configure(pacs.build_destination_settings()).start().send(
        image, create_topogram(PixelData=bytes(8))
    )
    node.wait_until_idle(2)

    done_job, failed_job = node.run_json_command("queue", "list")
    assert done_job["sop_instance_uid"] == image.SOPInstanceUID
    assert (done_job["verdict"], failed_job["verdict"]) == ("polyp_found", None)
    deliveries = [
        (delivery["destination"], delivery["report"], delivery["state"])
        for delivery in done_job["deliveries"]
    ]
    assert deliveries == [("pacs", "sr", "sent"), ("pacs", "sc", "sent")]
    assert node.run_json_command("queue", "list", "--search", image.AccessionNumber) == [done_job]
    assert node.run_json_command("queue", "list", "--state", "FAILED") == [failed_job]

    # The terminal must not interpret the markup or the escape code in the Patient ID.
    table = node.run_command("queue", "list").stdout
    assert "[red]" in table
    assert "\x1b" not in table

    assert "delivery.sent" in node.run_command("queue", "show", 1, "--out", tmp_path).stdout
    assert dcmread(tmp_path / "job-1-sr.dcm").SOPInstanceUID == pacs.stored[0].SOPInstanceUID

    # The unknown job 9 does not prevent the retry of job 2.
    assert (
        "Job 9 is not in the queue"
        in node.run_command("queue", "retry", 9, 2, expect_success=False).stderr
    )
    node.wait_until_idle(2)
    assert list_job_audit_actions(node, 2).count("job.failed") == 2

    assert "not held" in node.run_command("queue", "release", 1, expect_success=False).stderr


@pytest.mark.parametrize(
    ("stdin_text", "expected"), [("y\n", True), ("n\n", False), ("\n", False), ("", False)]
)
def test_prompt_for_confirmation_accepts_only_explicit_yes(monkeypatch, stdin_text, expected):
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))

    assert prompt_for_confirmation("Proceed?", assume_yes=False) is expected


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [(["--help"], {"numpy", "sqlalchemy", "pydantic"}), (["queue", "list"], {"numpy", "alembic"})],
)
def test_quick_commands_import_no_heavy_modules(node, arguments, forbidden_modules):
    process = run_program(
        sys.executable, "-X", "importtime", "-m", "toponode", *arguments, cwd=node.directory
    )

    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & (forbidden_modules | INFERENCE_RUNTIME_MODULES)
