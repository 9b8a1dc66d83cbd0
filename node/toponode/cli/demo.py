"""The `demo` command, which runs a temporary node and PACS on synthetic studies."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Option, Typer

from toponode.system.signals import catch_signals

if TYPE_CHECKING:
    from pydicom import Dataset

app = Typer()


@app.command("demo")
def run_demo(
    *,
    output_directory: Path = Option(
        Path("demo-output"), "--out", metavar="DIR", help="Save the captures in this directory."
    ),
    keep_running: bool = Option(
        False, "--keep-running", help="Start the web console afterwards, and run until Ctrl-C."
    ),
) -> None:
    """Start a temporary node and PACS, send synthetic studies, and print their reports."""
    from toponode.reports.report_reader import extract_capture_image
    from toponode.service.demo import SLICE_COUNT, run_demo_site

    output_directory.mkdir(parents=True, exist_ok=True)
    print(
        "Sending three synthetic studies over DICOM. Each has a supine and a prone topogram,\n"
        f"which share one result, a lateral one (skipped) and {SLICE_COUNT} slices (dropped)."
    )
    with run_demo_site(console=keep_running) as demo:
        study_count = 0
        for study_count, reports in enumerate(demo.send_studies(), 1):
            capture_path = output_directory / f"{study_count}-{reports.truth}.png"
            extract_capture_image(reports.sc).save(capture_path)
            _print_report(reports.sr, reports.truth, capture_path)
        print(
            f"\n{study_count} reports and {study_count} captures came back. "
            "To set up your own node, run: toponode init"
        )
        if keep_running:
            signals = catch_signals()
            password = demo.open_console()
            print(f"\nThe console is at {demo.node.settings.console.url}")
            print(f"Log in as demo, with the password {password}")
            print("Press Ctrl-C to stop.", flush=True)
            next(signals)


def _print_report(structured_report: Dataset, true_label: str, capture_path: Path) -> None:
    from toponode.reports.report_reader import extract_sr_text

    polyp = "no polyp" if true_label == "none" else f"a {true_label} polyp"
    print(f"\nFrom the PACS: {structured_report.PatientID}, made with {polyp}")
    text = f"{extract_sr_text(structured_report)}\nCapture: {capture_path}"
    print(textwrap.indent(text, "    "), flush=True)
