"""Detects text that is burned into the pixels of a topogram."""

import numpy as np

from toponode_model.utils.arrays import Floats

# Both are fractions of the image's value range, measured down from its maximum.
_STROKE_TOLERANCE = 0.02
_MIN_EDGE_CONTRAST = 0.35
_MIN_EDGE_PIXEL_COUNT = 12  # In each of the four directions; about two small letters.


def detect_burned_in_text(values: Floats) -> bool:
    """Return True if `values` has strokes of the maximum brightness with sharp edges on all sides.

    The edges of metal are less sharp. Gray or antialiased text is not detected.
    """
    unpadded_values = values[values > np.nanmin(values)]
    if not unpadded_values.size:
        return False
    minimum, maximum = np.percentile(unpadded_values, [1, 100]).tolist()
    brightness = np.nan_to_num((values - minimum) / max(maximum - minimum, 1))
    is_stroke = brightness >= 1 - _STROKE_TOLERANCE
    is_dark = brightness < 1 - _MIN_EDGE_CONTRAST
    edge_masks = (
        is_stroke[:, 1:] & is_dark[:, :-1],  # Left edges.
        is_stroke[:, :-1] & is_dark[:, 1:],  # Right edges.
        is_stroke[1:] & is_dark[:-1],  # Top edges.
        is_stroke[:-1] & is_dark[1:],  # Bottom edges.
    )
    return all(np.count_nonzero(mask) >= _MIN_EDGE_PIXEL_COUNT for mask in edge_masks)
