"""Determines a localizer's view, and rotates it to the standard radiological orientation."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset

from toponode_model.dicom import get_numbers, get_text
from toponode_model.enums import View
from toponode_model.errors import ImageError
from toponode_model.utils.arrays import Floats

Cosines = NDArray[np.float64]  # The directions of a row and of a column, in patient coordinates.
Spacing = tuple[float, float]  # Millimeters between rows, and between columns.

# In patient coordinates, x points left, y posterior and z toward the head (PS3.3 C.7.6.2.1.1).
_LEFT = np.array([1.0, 0, 0])
_POSTERIOR = np.array([0, 1.0, 0])
_INFERIOR = np.array([0, 0, -1.0])
_MIN_VIEW_COSINE = math.cos(math.radians(15))  # A view over 15 degrees off axis is oblique.
_MIN_CORRECTED_TILT_DEGREES = 0.5


def read_cosines(dataset: Dataset) -> Cosines:
    """Return Image Orientation (Patient) as a 2 by 3 array. Raise `ImageError` if it is invalid."""
    values = get_numbers(dataset, "ImageOrientationPatient")
    if len(values) == 6:
        cosines = np.reshape(values, (2, 3))
        if np.allclose(cosines @ cosines.T, np.eye(2), atol=0.05):
            return cosines
    raise ImageError(
        "Image Orientation (Patient) is "
        f"{get_text(dataset, 'ImageOrientationPatient')!r}, but must be "
        "two perpendicular unit vectors for the image to be turned upright. "
        "Send the scanner's original image."
    )


def get_view(cosines: Cosines) -> View:
    """Return the view, which depends on the normal of the image plane."""
    normal = np.cross(*cosines)
    if abs(normal @ _POSTERIOR) >= _MIN_VIEW_COSINE:
        return View.FRONTAL
    if abs(normal @ _LEFT) >= _MIN_VIEW_COSINE:
        return View.LATERAL
    return View.OBLIQUE


def normalize_orientation(
    pixels: Floats, spacing: Spacing, cosines: Cosines
) -> tuple[Floats, Spacing]:
    """Return `pixels` and their spacing in the upright orientation that `View` defines.

    Quarter turns and flips preserve every value. A remaining tilt is corrected by resampling,
    which leaves NaN in the corners.
    """
    rightward = _POSTERIOR if get_view(cosines) is View.LATERAL else _LEFT
    row_direction, column_direction = cosines
    if abs(row_direction @ _INFERIOR) > abs(column_direction @ _INFERIOR):
        pixels = pixels.T
        spacing = (spacing[1], spacing[0])
        row_direction, column_direction = column_direction, row_direction
    if row_direction @ rightward < 0:
        pixels = pixels[:, ::-1]
        row_direction = -row_direction
    if column_direction @ _INFERIOR < 0:
        pixels = pixels[::-1]
    pixels = np.ascontiguousarray(pixels)
    tilt_degrees = math.degrees(math.atan2(row_direction @ _INFERIOR, row_direction @ rightward))
    if abs(tilt_degrees) < _MIN_CORRECTED_TILT_DEGREES:
        return pixels, spacing
    return _correct_tilt(pixels, spacing, tilt_degrees)


def _correct_tilt(pixels: Floats, spacing: Spacing, tilt_degrees: float) -> tuple[Floats, Spacing]:
    """Resample `pixels` to a square spacing, and rotate them back by `tilt_degrees`."""
    square_spacing_mm = max(spacing)
    height = max(1, round(pixels.shape[0] * spacing[0] / square_spacing_mm))
    width = max(1, round(pixels.shape[1] * spacing[1] / square_spacing_mm))
    image = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    image = image.rotate(-tilt_degrees, Image.Resampling.BILINEAR, expand=True, fillcolor=math.nan)
    return np.asarray(image), (square_spacing_mm, square_spacing_mm)
