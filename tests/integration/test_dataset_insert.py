"""Tests of `toponode dataset insert`, which adds synthetic polyps to polyp-free topograms."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.support import images
from tests.support.subprocesses import invoke_cli, invoke_cli_json
from toponode_model.datasets.dataset_manifest import Example, read_dataset, write_dataset
from toponode_model.datasets.insertion.polyp import Trunk
from toponode_model.datasets.insertion.writer import INSERTIONS_FILE_NAME, insert_polyps
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.dicom import is_synthetic, read_dicom
from toponode_model.enums import Label, View
from toponode_model.phantom.body import DIAPHRAGM_Z_MM
from toponode_model.phantom.scanner import SCANNERS
from toponode_model.topogram import read_topogram


def read_insertion_rows(dataset_directory):
    with (dataset_directory / INSERTIONS_FILE_NAME).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def measure_added_volume_mm3(dataset_directory, insertion_row):
    """Convert the difference between an output image and its source to a volume of tissue."""
    source = read_topogram(read_dicom(Path(insertion_row["source"])))
    output_image = read_dicom(dataset_directory / "images" / insertion_row["file"])
    added_values = output_image.pixel_array - np.rint(source.pixels * source.value_range).clip(0)
    return added_values.sum() * np.prod(source.spacing) / float(insertion_row["values per mm"])


def test_insert_adds_sphere_to_half_of_patients_and_changes_nothing_else(tmp_path):
    write_phantoms(tmp_path / "data", 18)

    output = invoke_cli_json(
        "dataset", "insert", "data", "--out", "out", "--diameter", 16, cwd=tmp_path
    )

    assert output["patients"] == {"none": 3, "small": 0, "large": 3}
    for row in read_insertion_rows(tmp_path / "out"):
        sphere_volume_mm3 = np.pi / 6 * float(row["diameter mm"]) ** 3
        added_volume_mm3 = measure_added_volume_mm3(tmp_path / "out", row)
        assert added_volume_mm3 == pytest.approx(sphere_volume_mm3, rel=0.05)
    output_images = [read_dicom(example.file) for example in read_dataset(tmp_path / "out")]
    for image in output_images:
        assert is_synthetic(image)
        assert image.dir() == output_images[0].dir()
        assert "PHANTOM" not in image.PatientID


@pytest.mark.parametrize("scanner", SCANNERS, ids=lambda scanner: scanner.name)
def test_estimate_values_per_mm_matches_phantom_scanner_gain(scanner):
    scans = [
        images.create_phantom_study("none", number, scanner=scanner).scan_topogram()
        for number in range(15)
    ]

    estimates = [Trunk(read_topogram(scan)).estimate_values_per_mm() for scan in scans]

    assert np.median(estimates) == pytest.approx(scanner.gain, rel=0.15)


def test_find_polyp_positions_returns_points_in_phantom_colon():
    is_in_colon = []
    for patient_number in range(12):
        study = images.create_phantom_study("none", patient_number, scanner=SCANNERS[0])
        topogram = read_topogram(study.scan_topogram(scan_range=(100, 480)))
        trunk = Trunk(topogram)
        colon = study.body.organs[0]
        # The phantom's colon is a chain of ellipsoids, whose centers are projected here.
        colon_from_top_mm = 100 + DIAPHRAGM_Z_MM * study.body.height - colon.centers[:, 2]
        colon_from_left_mm = topogram.center[1] + colon.centers[:, 0]
        for position in trunk.find_polyp_positions(12, trunk.estimate_values_per_mm())[::20]:
            distances_mm = np.hypot(
                colon_from_top_mm - position.from_top_mm, colon_from_left_mm - position.from_left_mm
            )
            is_in_colon.append((distances_mm < colon.radii[:, 2]).any())

    assert len(is_in_colon) > 100
    assert np.mean(is_in_colon) > 0.97


def test_insert_polyps_uses_real_scans_that_cover_colon(samples_directory, tmp_path):
    sample_paths = sorted((samples_directory / "topograms").iterdir())
    paths = [
        images.save_dicom_file(read_dicom(path), tmp_path / path.name) for path in sample_paths
    ]
    write_dataset(tmp_path, [Example(path.stem, path, View.FRONTAL, Label.NONE) for path in paths])

    summary = insert_polyps(tmp_path, tmp_path / "out", diameter_mm=12)

    assert summary.patient_counts == {"none": 2, "small": 0, "large": 1}
    (chest_exclusion,) = (
        exclusion
        for exclusion in summary.exclusions
        if "ge-chest-jpeg-lossless" in exclusion.identifier
    )
    assert "whole colon" in chest_exclusion.reason


@pytest.mark.parametrize(
    ("diameter", "expected_message"), [("nan", "from 3 to 40"), (10, "has 1 patient labeled none")]
)
def test_insert_reports_invalid_input_and_writes_nothing(tmp_path, diameter, expected_message):
    write_phantoms(tmp_path / "data", 3)
    arguments = ("dataset", "insert", "data", "--out", "out", "--diameter", diameter)

    process = invoke_cli(*arguments, cwd=tmp_path, expect_success=False)

    assert expected_message in process.stderr
    assert not (tmp_path / "out").exists()
