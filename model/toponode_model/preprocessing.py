"""Extracts the network's input tensor from a topogram, for both training and inference."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from toponode_model.anatomy import Anatomy
from toponode_model.manifest import Preprocessing
from toponode_model.topogram import Topogram
from toponode_model.utils.arrays import Floats

AIR_VALUE = -1.0  # Xception's input range is -1 (air) to +1 (the densest parts of the body).

_MARGIN_ABOVE_DIAPHRAGM_MM = 35.0  # Gas can lift the diaphragm's left dome above the right.
_MIN_WIDTH_MM = 150.0
_MAX_SPACING_MM = 5.0  # With larger pixels, a small polyp is under two pixels wide.


def get_rejection_reason(topogram: Topogram, preprocessing: Preprocessing) -> str | None:
    """Return the reason why `topogram` cannot be assessed, or None. Reports show this text."""
    height_mm, width_mm = topogram.extent
    if topogram.is_blank:
        return "The image is blank."
    if height_mm < preprocessing.min_length_mm:
        return (
            f"The scan is too short to contain a colon: {height_mm:.0f} mm, "
            f"below the minimum of {preprocessing.min_length_mm:.0f} mm."
        )
    if width_mm < _MIN_WIDTH_MM:
        return (
            f"The scan is too narrow to contain a colon: {width_mm:.0f} mm, "
            f"below the minimum of {_MIN_WIDTH_MM:.0f} mm."
        )
    if max(topogram.spacing) > _MAX_SPACING_MM:
        return (
            "The image is too coarse to show a polyp: its pixels are "
            f"{max(topogram.spacing):g} mm, above the maximum of {_MAX_SPACING_MM:g} mm."
        )
    return None


@dataclass(frozen=True)
class Frame:
    """The position of the network's square field of view, in millimeters on the topogram."""

    top: float
    left: float
    contains_colon: bool  # The whole colon is on the scan and within the field of view.


def locate_frame(topogram: Topogram, preprocessing: Preprocessing) -> Frame:
    """Position the network's field of view on `topogram`.

    With the framing "colon", a scan that fits into the field of view is included whole, and a
    longer scan is cropped to exclude the chest and the legs.
    """
    field_mm = preprocessing.field_mm
    anatomy = Anatomy(topogram)
    top = topogram.center[0] - field_mm / 2
    left = topogram.center[1] - field_mm / 2
    if preprocessing.framing == "colon":
        excess_length_mm = topogram.extent[0] - field_mm  # Negative if the scan fits.
        min_top = min(0, excess_length_mm)
        max_top = max(0, excess_length_mm)
        preferred_top = (anatomy.diaphragm_level_mm or 0) - _MARGIN_ABOVE_DIAPHRAGM_MM
        top = min(max(preferred_top, min_top), max_top)
    return Frame(top, left, anatomy.contains_colon(top, top + field_mm))


class _Overlap(NamedTuple):
    """The part of the field of view that lies on the topogram, along one axis."""

    tensor_slice: slice
    source_start: float  # In fractional pixels of the topogram.
    source_stop: float


def extract_input_tensor(
    topogram: Topogram, preprocessing: Preprocessing, frame: Frame | None = None
) -> Floats:
    """Resample the field of view `frame` to the network's input size and range.

    Any part outside the topogram is filled with air. By default, `frame` is computed here.
    """
    frame = frame or locate_frame(topogram, preprocessing)
    rows = _compute_overlap(topogram, preprocessing, axis=0, origin_mm=frame.top)
    columns = _compute_overlap(topogram, preprocessing, axis=1, origin_mm=frame.left)
    width = columns.tensor_slice.stop - columns.tensor_slice.start
    height = rows.tensor_slice.stop - rows.tensor_slice.start
    resampled = Image.fromarray(topogram.pixels).resize(
        (width, height),
        Image.Resampling.BILINEAR,
        box=(columns.source_start, rows.source_start, columns.source_stop, rows.source_stop),
    )
    pixels = np.zeros((preprocessing.size, preprocessing.size), np.float32)
    pixels[rows.tensor_slice, columns.tensor_slice] = np.asarray(resampled)
    return 2 * pixels + AIR_VALUE


def _compute_overlap(
    topogram: Topogram, preprocessing: Preprocessing, *, axis: int, origin_mm: float
) -> _Overlap:
    spacing_mm = preprocessing.spacing_mm
    start = max(0, math.ceil(-origin_mm / spacing_mm))
    stop = min(preprocessing.size, math.floor((topogram.extent[axis] - origin_mm) / spacing_mm))
    edges_mm = origin_mm + spacing_mm * np.array([start, stop])
    source_start, source_stop = np.clip(
        edges_mm / topogram.spacing[axis], 0, topogram.pixels.shape[axis]
    )
    return _Overlap(slice(start, stop), source_start, source_stop)
