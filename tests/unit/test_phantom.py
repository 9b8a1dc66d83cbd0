"""The display window of phantom topograms."""

import numpy as np
import pytest
from pydicom.pixels import apply_modality_lut

from tests.support import images
from toponode_model.phantom.scanner import SCANNERS

pytestmark = pytest.mark.parametrize("scanner", SCANNERS, ids=lambda scanner: scanner.name)


def test_phantom_window_shows_air_black_and_body_gray(scanner):
    for number in range(5):
        topogram = images.create_phantom_study("large", number, scanner=scanner).scan_topogram()
        values = apply_modality_lut(topogram.pixel_array, topogram)
        brightness = (values - topogram.WindowCenter) / topogram.WindowWidth + 0.5

        air_brightness = np.median(brightness[np.abs(brightness) < 0.1])
        body_brightness = brightness[brightness >= 0.1]
        assert air_brightness == pytest.approx(0, abs=0.01)
        assert 0.35 < np.median(body_brightness) < 0.75
        assert np.mean(body_brightness > 1) < 0.01


def test_phantom_window_is_independent_of_label(scanner):
    """The shortcut baseline reads the window, so the window must depend only on the scanner."""
    topograms = [
        topogram
        for number, label in enumerate(["none", "small", "large"])
        for topogram in images.create_phantom_study(label, number, scanner=scanner).scan_topograms()
    ]
    windows = {(topogram.WindowCenter, topogram.WindowWidth) for topogram in topograms}
    assert len(windows) == 1
