"""The features of the shortcut baseline, a classifier that measures confounding in a data set.

They describe everything about an image except small structures inside the body. Each feature of
the body's pixels is a quantile or a trimmed mean over an area many times the size of a polyp, so a
polyp cannot influence it.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from scipy import ndimage

from toponode_model.anatomy import Anatomy
from toponode_model.dicom import get_numbers, get_scanner_name, get_text
from toponode_model.evaluation.statistics import BoolArray, NumberArray
from toponode_model.manifest import Framing, Preprocessing
from toponode_model.preprocessing import AIR_VALUE, extract_input_tensor
from toponode_model.topogram import Topogram
from toponode_model.training.metadata import ImageMetadata
from toponode_model.utils.arrays import Floats
from toponode_model.utils.dates import parse_seconds_since_midnight

_CATEGORICAL_KEYWORDS = (
    "Manufacturer", "SoftwareVersions", "StationName", "InstitutionName", "DeviceSerialNumber",
    "StudyDescription", "SeriesDescription", "ProtocolName", "BodyPartExamined", "ImageType",
    "PatientPosition", "PatientSex", "ConvolutionKernel", "FilterType", "ScanOptions",
    "ContrastBolusAgent", "PhotometricInterpretation", "LossyImageCompression",
    "BurnedInAnnotation", "ImageOrientationPatient",
)  # fmt: skip
_NUMERIC_KEYWORDS = (
    "KVP", "XRayTubeCurrent", "Exposure", "ExposureTime", "CTDIvol", "TableHeight", "TableSpeed",
    "SliceThickness", "DataCollectionDiameter", "ReconstructionDiameter", "DistanceSourceToPatient",
    "Rows", "Columns", "BitsStored", "RescaleIntercept", "RescaleSlope", "WindowCenter",
    "WindowWidth", "PatientWeight", "PatientSize",
)  # fmt: skip
_MAX_CATEGORY_LENGTH = 64
_MAX_FEATURE_MAGNITUDE = 1e9
_COARSE_SIZE_PIXELS = 128
_COARSE_SPACING_MM = 4
_CELLS_PER_SIDE = 8  # Divides the coarse image into cells of 64 mm.
_BODY_THRESHOLD = 0.25  # The normalized intensity above which a pixel is inside the body.
_DIFFERENCE_STEPS_PIXELS = (1, 2, 3, 4, 8)
_MAX_SAMPLED_LINES = 128  # Enough rows or columns to estimate the noise.
_TRIMMED_MEAN_FRACTION = 0.8
_LOG_OFFSET = 1e-6  # Keeps the logarithm of zero finite.

# Pairs of a description, which the model card may quote, and one or more feature values.
_Measurements = Iterator[tuple[str, float | Floats | NDArray[np.float64]]]


class Category(NamedTuple):
    """One value of a categorical feature. An empty value counts, as it can identify a site."""

    description: str
    value: str


@dataclass(frozen=True, eq=False, kw_only=True)
class ShortcutFeatures:
    """The features of one image."""

    categories: tuple[Category, ...]
    numeric_values: Floats  # NaN where the DICOM header has no value.
    numeric_descriptions: tuple[str, ...]  # One for each item of `numeric_values`.


def extract_shortcut_features(
    dataset: Dataset, topogram: Topogram, framing: Framing
) -> ShortcutFeatures:
    """Return the header and pixel features of one image.

    Strings are interned, because the features of a whole data set are held in memory.
    """
    # `topogram.pixels` is normalized by a high intensity quantile, which a dense polyp could shift.
    # Normalize by the median intensity of the body instead.
    body_median = float(np.median(topogram.pixels[topogram.pixels > _BODY_THRESHOLD]))
    preprocessing = Preprocessing(
        size=_COARSE_SIZE_PIXELS, spacing_mm=_COARSE_SPACING_MM, framing=framing
    )
    coarse_image = (extract_input_tensor(topogram, preprocessing) - AIR_VALUE) / (2 * body_median)
    measurements = [
        (sys.intern(description), np.ravel(values))
        for description, values in (
            *_measure_header(dataset),
            *_measure_geometry(topogram, body_median),
            *_measure_coarse_image(coarse_image),
            *_measure_texture(topogram.pixels / body_median, include_edges=True),
            # At the coarse scale, a polyp would contribute too many of the edges.
            *_measure_texture(coarse_image, include_edges=False),
        )
    ]
    numeric_values = np.concatenate([values for _, values in measurements])
    numeric_values = numeric_values.clip(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)
    return ShortcutFeatures(
        categories=tuple(
            Category(sys.intern(description), sys.intern(value))
            for description, value in _iter_categories(dataset)
        ),
        numeric_values=numeric_values.astype(np.float32),
        numeric_descriptions=tuple(
            description for description, values in measurements for _ in values
        ),
    )


def _iter_categories(dataset: Dataset) -> Iterator[tuple[str, str]]:
    yield "the scanner", str(get_scanner_name(dataset))
    for keyword in _CATEGORICAL_KEYWORDS:
        yield f"the header {keyword}", str(get_text(dataset, keyword)[:_MAX_CATEGORY_LENGTH])


def _measure_header(dataset: Dataset) -> _Measurements:
    for keyword in _NUMERIC_KEYWORDS:
        yield f"the header {keyword}", next(iter(get_numbers(dataset, keyword)), np.nan)
    metadata = ImageMetadata.from_header(dataset)
    yield "the study's date", metadata.study_date.toordinal() if metadata.study_date else np.nan
    yield "the time of day", parse_seconds_since_midnight(get_text(dataset, "StudyTime")) or np.nan
    yield "the patient's age", metadata.age_years or np.nan


def _measure_geometry(topogram: Topogram, body_median: float) -> _Measurements:
    length_mm, width_mm = topogram.extent
    diaphragm_mm = Anatomy(topogram).diaphragm_level_mm or 0
    yield "the scan's length", length_mm
    yield "the scan's width", width_mm
    yield "the scan's start position", diaphragm_mm
    yield "the scan's end position", length_mm - diaphragm_mm
    yield "the body's position", np.subtract(topogram.center, (length_mm / 2, width_mm / 2))
    yield "the pixel spacing", np.array(topogram.spacing)
    yield "the range of stored values", np.log(body_median * topogram.value_range)


def _measure_coarse_image(image: Floats) -> _Measurements:
    body_mask = _find_body_mask(image)
    yield from _measure_outline(body_mask)
    yield from _measure_intensity(image, body_mask)

    # Nothing outside the body can be a polyp, so small structures count there too.
    outside = np.where(ndimage.binary_dilation(body_mask, iterations=4), 0, image)
    yield "an object outside the body", _split_into_cells(outside, 2).max(axis=-1)
    yield "an object outside the body", np.array([outside.max(), outside.mean()])


def _find_body_mask(image: Floats) -> BoolArray:
    """Return the largest connected region above the body threshold, with its holes filled."""
    foreground = ndimage.binary_opening(image > _BODY_THRESHOLD, np.ones((5, 5)))
    component_labels, _ = ndimage.label(foreground)
    component_sizes = np.bincount(component_labels.ravel(), minlength=2)[1:]  # 0 is the background.
    return np.asarray(ndimage.binary_fill_holes(component_labels == 1 + component_sizes.argmax()))


def _measure_outline(body_mask: BoolArray) -> _Measurements:
    row_widths = body_mask.sum(axis=1)
    column_sums = (body_mask * np.arange(_COARSE_SIZE_PIXELS)).sum(axis=1)
    row_centers = column_sums / np.maximum(row_widths, 1)
    body_rows = np.flatnonzero(row_widths)
    tilt = np.polyfit(body_rows, row_centers[body_rows], 1)[0] if len(body_rows) > 1 else 0
    yield "the body's outline", np.median(row_widths.reshape(2 * _CELLS_PER_SIDE, -1), axis=1)
    yield "the body's outline", _compute_quantiles(row_widths[body_rows], 0.1, 0.5, 0.9)
    yield "the body's tilt", tilt


def _measure_intensity(image: Floats, body_mask: BoolArray) -> _Measurements:
    cells = _split_into_cells(image, _CELLS_PER_SIDE)
    cell_quantiles = np.quantile(cells, (0.2, 0.5, 0.8), axis=-1)
    yield "the gray levels of a region", cell_quantiles
    yield "the gray levels", _compute_quantiles(image[body_mask], 0.02, 0.1, 0.25, 0.75, 0.9, 0.95)

    cell_medians = cell_quantiles[1]
    for mirrored_medians in (np.flipud(cell_medians), np.fliplr(cell_medians)):
        asymmetry = cell_medians - mirrored_medians
        yield "an intensity gradient", _split_into_cells(asymmetry, 2).mean(axis=-1)

    half_image = image[::2, ::2]
    background = ndimage.median_filter(half_image, 11)
    local_contrast = (background - half_image)[body_mask[::2, ::2]]
    yield "the amount of gas or bone", _compute_quantiles(local_contrast, 0.05, 0.15, 0.85, 0.95)
    yield "the amount of gas or bone", _split_into_cells(background, 4).mean(axis=-1)


def _measure_texture(pixels: Floats, *, include_edges: bool) -> _Measurements:
    """Yield the noise, edge and stripe features along the rows, and then along the columns."""
    for image in (pixels, pixels.T):
        lines = image[:: 1 + len(image) // _MAX_SAMPLED_LINES]
        body_mask = lines > _BODY_THRESHOLD
        differences = [_compute_second_difference(lines, step) for step in _DIFFERENCE_STEPS_PIXELS]
        magnitudes = [np.abs(difference) for difference in differences]
        noise = np.array([_compute_log_trimmed_mean(values[body_mask]) for values in magnitudes])
        yield "the noise", noise
        yield "the noise", np.diff(noise)
        yield "the noise", _compute_log_trimmed_mean(magnitudes[0][~body_mask & (lines > 0)])
        if include_edges:
            yield from _measure_edges(lines, body_mask, magnitudes)
        stripes = [
            _compute_log_trimmed_mean(np.abs(np.median(difference, axis=0)))
            for difference in differences
        ]
        yield "the strength of stripes", np.r_[stripes, stripes - noise]


def _measure_edges(
    lines: Floats, body_mask: BoolArray, difference_magnitudes: list[Floats]
) -> _Measurements:
    # Exclude pixels at or above the body's median intensity, which is 1 in `lines`. The highest
    # intensities are clipped, so a dense polyp would increase `equal_neighbor_count`.
    is_counted = (body_mask & (lines < 1))[:, 1:]
    equal_neighbor_count = np.sum(is_counted & (np.diff(lines) == 0))
    yield "the number of gray levels", equal_neighbor_count / (1 + is_counted.sum())

    edge_strengths = np.log([
        _compute_quantiles(magnitudes[body_mask], 0.9)[0] + _LOG_OFFSET
        for magnitudes in difference_magnitudes
    ])  # fmt: skip
    yield "the sharpness", np.r_[edge_strengths, edge_strengths[0] - edge_strengths[-1]]


def _split_into_cells(image: Floats, cells_per_side: int) -> Floats:
    """Split a square `image` into cells, as an array indexed by (cell row, cell column, pixel)."""
    cell_size = len(image) // cells_per_side
    grid = image.reshape(cells_per_side, cell_size, cells_per_side, cell_size).swapaxes(1, 2)
    return grid.reshape(cells_per_side, cells_per_side, -1)


def _compute_second_difference(lines: Floats, step_pixels: int) -> Floats:
    padded = np.pad(lines, ((0, 0), (step_pixels, step_pixels)), "edge")
    return np.asarray(padded[:, : -2 * step_pixels] + padded[:, 2 * step_pixels :] - 2 * lines)


def _compute_log_trimmed_mean(values: Floats) -> float:
    """Return the logarithm of the mean of `values` without their highest fifth.

    A median would change in steps, because gray levels are discrete.
    """
    lowest_values = np.sort(values)[: max(1, int(_TRIMMED_MEAN_FRACTION * values.size))]
    return float(np.log(lowest_values.sum() / max(1, lowest_values.size) + _LOG_OFFSET))


def _compute_quantiles(values: NumberArray, *fractions: float) -> NDArray[np.float64]:
    """Return the quantiles of `values`, or zeros if `values` is empty."""
    return np.quantile(values, fractions) if values.size else np.zeros(len(fractions))
