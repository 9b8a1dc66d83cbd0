"""Saves reports as files that a person can open."""

from collections.abc import Iterable
from io import BytesIO
from itertools import count
from pathlib import Path

from pydicom import dcmread

from toponode.reports.report_reader import extract_capture_image
from toponode_db.records import Report

_MAX_STEM_LENGTH = 200


def save_reports(reports: Iterable[Report], output_directory: Path, name: str) -> list[Path]:
    """Save `reports` as NAME-sr.dcm, NAME-sc.dcm and NAME-sc.png, and return the paths.

    If files of that name exist, a number is appended to `name`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    stem = _find_unused_stem(output_directory, name.removesuffix(".dcm")[:_MAX_STEM_LENGTH])
    saved_paths = []
    for report in reports:
        dicom_path = output_directory / f"{stem}-{report.kind}.dcm"
        dicom_path.write_bytes(report.data)
        saved_paths.append(dicom_path)
        if report.kind == "sc":
            png_path = dicom_path.with_suffix(".png")
            extract_capture_image(dcmread(BytesIO(report.data))).save(png_path, compress_level=1)
            saved_paths.append(png_path)
    return saved_paths


def _find_unused_stem(directory: Path, name: str) -> str:
    stems = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(stem for stem in stems if not (directory / f"{stem}-sr.dcm").exists())
