"""Runs the independent DICOM validators on a file."""

import os
import subprocess
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import ComprehensiveSRStorage, KeyObjectSelectionDocumentStorage

from tests.support.subprocesses import find_system_program

_DOCUMENT_SOP_CLASSES = ComprehensiveSRStorage, KeyObjectSelectionDocumentStorage
_PIXELMED_JAR = Path(os.environ.get("PIXELMED_JAR", "/usr/share/java/pixelmed.jar"))
_JAVA_OPTIONS = (
    # PixelMed's templates are larger than the limits that newer Java puts on XPath.
    "-Djdk.xml.xpathExprGrpLimit=0",
    "-Djdk.xml.xpathExprOpLimit=0",
    "-Djdk.xml.xpathTotalOpLimit=0",
    # The optimizing compiler and a parallel garbage collector only slow down a short run.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
)


def collect_validation_errors(path: Path) -> list[str]:
    """Return the errors from every applicable validator. Skip the test if one is not installed."""
    errors = run_dciodvfy(path)
    if dcmread(path, stop_before_pixels=True).SOPClassUID in _DOCUMENT_SOP_CLASSES:
        errors += run_dsrdump(path) + run_pixelmed(path)
    return errors


def run_dciodvfy(path: Path) -> list[str]:
    """Return the errors from dicom3tools' IOD validator."""
    exit_status, lines = _run_tool("dciodvfy", path)
    return _format_errors("dciodvfy", exit_status, [line for line in lines if "Error" in line])


def run_dsrdump(path: Path) -> list[str]:
    """Return the errors from DCMTK's SR parser."""
    exit_status, lines = _run_tool("dsrdump", path)
    return _format_errors(
        "dsrdump", exit_status, [line for line in lines if line.startswith(("E:", "F:"))]
    )


def run_pixelmed(path: Path) -> list[str]:
    """Return PixelMed's errors for an SR document. Starting PixelMed takes several seconds."""
    if not _PIXELMED_JAR.exists():
        pytest.skip("PixelMed is not installed (libpixelmed-java, or set PIXELMED_JAR)")
    validator = "com.pixelmed.validate.DicomSRValidator"
    exit_status, lines = _run_tool("java", *_JAVA_OPTIONS, "-cp", _PIXELMED_JAR, validator, path)
    errors = [line for line in lines if "Error" in line]
    # PixelMed's exit status is 0 even if it finds errors or aborts the validation.
    if not any("Root Template Validation Complete" in line for line in lines):
        errors.append(f"did not finish: {lines[-3:]}")
    return _format_errors("PixelMed", exit_status, errors)


def _format_errors(tool: str, exit_status: int, errors: list[str]) -> list[str]:
    if exit_status and not errors:
        errors = [f"exit status {exit_status}"]
    return [f"{tool}: {error}" for error in errors]


def _run_tool(tool: str, *arguments: str | Path) -> tuple[int, list[str]]:
    process = subprocess.run(
        [find_system_program(tool), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=300,
    )
    return process.returncode, process.stdout.splitlines()
