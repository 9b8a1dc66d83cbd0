"""The field of view contains the whole colon, or the frame reports that it does not."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import images
from toponode_model.anatomy import Anatomy
from toponode_model.bundle import open_bundle
from toponode_model.dicom import read_dicom
from toponode_model.phantom.body import DIAPHRAGM_Z_MM
from toponode_model.phantom.scanner import SCANNERS
from toponode_model.preprocessing import locate_frame
from toponode_model.topogram import Topogram, read_topogram
from toponode_model.training.config import create_training_config

COLON_FRAMING = create_training_config().preprocessing
CENTER_FRAMING = create_training_config(framing="centre").preprocessing  # As in bundle format 1.
RECTUM_POSITION = 1.0
SPLENIC_FLEXURE_POSITION = 0.58


class PhantomScan(NamedTuple):
    """A topogram, and the true extent of the colon in millimeters from its top."""

    topogram: Topogram
    colon_top_mm: float
    colon_bottom_mm: float


def scan_phantom(number, above_mm, below_mm, label="none", polyp_at=None):
    """Scan patient `number` from `above_mm` above the diaphragm to `below_mm` below it."""
    phantom = images.create_phantom_study(label, number, scanner=SCANNERS[0], polyp_at=polyp_at)
    image = phantom.scan_topogram(scan_range=(above_mm, below_mm), prone=number % 2 == 1)
    colon = phantom.body.organs[0]
    levels_mm = above_mm + DIAPHRAGM_Z_MM * phantom.body.height - colon.centers[:, 2]
    radii_mm = colon.radii[:, 2]
    return PhantomScan(
        read_topogram(image), (levels_mm - radii_mm).min(), (levels_mm + radii_mm).max()
    )


def read_sample(samples_directory, name):
    return read_topogram(read_dicom(samples_directory / f"topograms/{name}.dcm"))


@pytest.mark.parametrize("preprocessing", [COLON_FRAMING, CENTER_FRAMING], ids=["colon", "center"])
def test_frame_rarely_reports_truncated_colon_as_complete(preprocessing):
    rng = np.random.default_rng(0)
    reported_complete = []
    for number in range(150):
        scan = scan_phantom(number, rng.uniform(-120, 320), rng.uniform(280, 600))
        frame = locate_frame(scan.topogram, preprocessing)
        visible_top_mm = max(frame.top, 0)
        visible_bottom_mm = min(scan.topogram.extent[0], frame.top + preprocessing.field_mm)
        if max(visible_top_mm - scan.colon_top_mm, scan.colon_bottom_mm - visible_bottom_mm) > 10:
            reported_complete.append(frame.contains_colon)

    assert len(reported_complete) > 40
    assert np.mean(reported_complete) <= 0.03


def test_frame_contains_colon_wherever_long_scan_starts():
    for number, above_mm in enumerate(range(20, 330, 10)):
        scan = scan_phantom(number, above_mm, below_mm=560)

        frame = locate_frame(scan.topogram, COLON_FRAMING)

        assert frame.top < scan.colon_top_mm < scan.colon_bottom_mm
        assert scan.colon_bottom_mm < frame.top + COLON_FRAMING.field_mm
        assert frame.contains_colon


@pytest.mark.parametrize("polyp_at", [RECTUM_POSITION, SPLENIC_FLEXURE_POSITION])
def test_classifier_finds_polyp_at_either_end_of_long_scan(demo_classifier, polyp_at):
    topograms = [
        scan_phantom(number, above_mm, 760 - above_mm, "large", polyp_at).topogram
        for number, above_mm in enumerate(range(0, 330, 20))
    ]
    assert {assessment.verdict for assessment in demo_classifier.assess(topograms)} == {
        "polyp_found"
    }


def test_frame_reports_laterally_truncated_scan_as_incomplete():
    image = images.create_phantom_study("none", 0, scanner=SCANNERS[1]).scan_topogram()
    truncated_image = images.copy_with_attributes(image, image.pixel_array[:, 190:])

    assert locate_frame(read_topogram(image), COLON_FRAMING).contains_colon
    assert not locate_frame(read_topogram(truncated_image), COLON_FRAMING).contains_colon


@pytest.mark.parametrize(
    ("name", "diaphragm_mm", "pelvic_floor_mm", "is_complete_when_centered"),
    [
        ("siemens-padded-frontal", 235, 690, False),
        ("toshiba-frontal", 185, 630, False),
        ("siemens-prone-frontal", 20, 435, True),
    ],
)
def test_frame_on_real_scan_extends_from_diaphragm_to_pelvic_floor(
    samples_directory, name, diaphragm_mm, pelvic_floor_mm, is_complete_when_centered
):
    """The expected levels are model-labelled."""
    topogram = read_sample(samples_directory, name)

    frame = locate_frame(topogram, open_bundle().manifest.preprocessing)

    assert Anatomy(topogram).diaphragm_level_mm == pytest.approx(diaphragm_mm, abs=15)
    assert frame.top < diaphragm_mm
    assert frame.top + 512 > pelvic_floor_mm
    assert frame.contains_colon
    assert locate_frame(topogram, CENTER_FRAMING).contains_colon is is_complete_when_centered


def test_frame_reports_real_chest_scan_as_incomplete(samples_directory):
    topogram = read_sample(samples_directory, "ge-chest-jpeg-lossless")
    assert not locate_frame(topogram, COLON_FRAMING).contains_colon


@pytest.mark.parametrize("start_mm", [300, 325, 350, 375])
def test_frame_reports_real_scan_below_flexures_as_incomplete(samples_directory, start_mm):
    topogram = read_sample(samples_directory, "siemens-padded-frontal")
    start_row = int(start_mm / topogram.spacing[0])
    truncated_topogram = replace(topogram, pixels=topogram.pixels[start_row:])
    assert not locate_frame(truncated_topogram, COLON_FRAMING).contains_colon
