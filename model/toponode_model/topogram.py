"""Converts a DICOM localizer to a normalized image that is independent of how it was stored."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import apply_modality_lut

from toponode_model.dicom import get_numbers, get_sequence_items, get_text
from toponode_model.enums import View
from toponode_model.errors import ImageError
from toponode_model.pixels.decoding import decode_pixel_data
from toponode_model.pixels.orientation import (
    Cosines,
    Spacing,
    get_view,
    normalize_orientation,
    read_cosines,
)
from toponode_model.utils.arrays import Floats

MAX_NORMALIZED_VALUE = 1.5  # Leaves room above the body's range for contrast agent and metal.

_MIN_SPACING_MM = 0.05
_MAX_SPACING_MM = 20.0


@dataclass(frozen=True, eq=False)
class Topogram:
    """An upright localizer without padding."""

    # Air is 0, and the 99th percentile of the body is 1. Values are clipped at
    # `MAX_NORMALIZED_VALUE`. A blank image is all 0.
    pixels: Floats
    spacing: Spacing
    view: View
    center: tuple[float, float]  # The body's centroid, in millimeters from the top and the left.
    pixel_digest: str  # Of the stored values and their geometry, whatever the transfer syntax.
    value_range: float = 1  # The difference in stored values between the pixel values 0 and 1.

    @property
    def extent(self) -> tuple[float, float]:
        """The height and the width in millimeters."""
        return self.pixels.shape[0] * self.spacing[0], self.pixels.shape[1] * self.spacing[1]

    @property
    def is_blank(self) -> bool:
        """Whether the image shows nothing but air."""
        return not self.pixels.any()


class _NormalizedImage(NamedTuple):
    pixels: Floats
    body_mask: NDArray[np.bool_]
    value_range: float  # The divisor that normalized the pixels.


def read_topogram(dataset: Dataset) -> Topogram:
    """Decode, trim, orient and normalize the pixels of `dataset`.

    Raise `ImageError` if the pixels cannot be decoded, or if their orientation or spacing is
    missing or invalid.
    """
    stored_values = decode_pixel_data(dataset)
    cosines = read_cosines(dataset)
    # Borders are trimmed before and after the masking, because padding can hide an extreme value
    # and burned-in text can lie in the padding.
    values = _mask_extreme_values(
        _trim_uniform_borders(compute_attenuation(stored_values, dataset))
    )
    stored_spacing = _read_spacing(dataset)
    values, spacing = normalize_orientation(values, stored_spacing, cosines)
    image = _normalize_intensity(_trim_uniform_borders(values))
    return Topogram(
        pixels=image.pixels,
        spacing=spacing,
        view=get_view(cosines),
        center=_compute_centroid(image.body_mask, spacing),
        pixel_digest=_compute_pixel_digest(stored_values, stored_spacing, cosines),
        value_range=image.value_range,
    )


def _read_spacing(dataset: Dataset) -> Spacing:
    values = get_numbers(dataset, "PixelSpacing")
    if len(values) != 2 or not all(_MIN_SPACING_MM <= value <= _MAX_SPACING_MM for value in values):
        raise ImageError(
            f"Pixel Spacing is {get_text(dataset, 'PixelSpacing')!r}, but must be two values from "
            f"{_MIN_SPACING_MM:g} to {_MAX_SPACING_MM:g} mm for sizes to be measured. "
            "Send the scanner's original image."
        )
    return values[0], values[1]


def _compute_pixel_digest(stored_values: NDArray[Any], spacing: Spacing, cosines: Cosines) -> str:
    """Return the SHA-256 of the values and their geometry. The database stores this digest."""
    geometry = np.r_[stored_values.shape, spacing, cosines.flat]
    digest = hashlib.sha256(np.rint(1000 * geometry).astype("<i8").data)
    digest.update(np.ascontiguousarray(stored_values, dtype="<i4").data)
    return digest.hexdigest()


def compute_attenuation(stored_values: NDArray[Any], dataset: Dataset) -> Floats:
    """Convert `stored_values` to values that increase with density. Declared padding becomes NaN.

    Only the sign of a linear rescale is applied, because normalization removes the rest.
    """
    if get_sequence_items(dataset, "ModalityLUTSequence"):
        try:
            values = apply_modality_lut(stored_values, dataset).astype(np.float32)
        except Exception as error:  # pydicom raises many exception types for a malformed table.
            raise ImageError(
                "The Modality LUT Sequence is malformed. Send the scanner's original image."
            ) from error
    else:
        values = stored_values.astype(np.float32)
        if min(get_numbers(dataset, "RescaleSlope"), default=1) < 0:
            values = -values
    if get_text(dataset, "PhotometricInterpretation") == "MONOCHROME1":
        values = -values
    if padding_values := get_numbers(dataset, "PixelPaddingValue"):
        padding_values += get_numbers(dataset, "PixelPaddingRangeLimit")
        is_padding = (stored_values >= min(padding_values)) & (stored_values <= max(padding_values))
        values[is_padding] = np.nan
    return values


def _mask_extreme_values(values: Floats) -> Floats:
    """Set the maximum and the minimum to NaN, in place, if they are far from all other values.

    Such a maximum is burned-in text, and such a minimum is undeclared padding.
    """
    minimum = np.fmin.reduce(values, axis=None)
    maximum = np.fmax.reduce(values, axis=None)
    inner_values = values[(values > minimum) & (values < maximum)]
    if inner_values.size:
        inner_minimum = inner_values.min()
        inner_maximum = inner_values.max()
        inner_range = inner_maximum - inner_minimum
        if maximum - inner_maximum > 4 * inner_range:
            values[values == maximum] = np.nan
        if inner_minimum - minimum > inner_range / 2:
            values[values == minimum] = np.nan
    return values


def _trim_uniform_borders(values: Floats) -> Floats:
    """Remove border rows and columns that have a single value, or return zeros if all do.

    The trimming is repeated, because one padding can surround another.
    """
    while not all(map(_has_variation, (values[0], values[-1], values[:, 0], values[:, -1]))):
        rows = np.flatnonzero(_has_variation(values, axis=1))
        columns = np.flatnonzero(_has_variation(values, axis=0))
        if not rows.size or not columns.size:
            return np.zeros_like(values)
        values = values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return values


def _has_variation(values: Floats, axis: int = 0) -> Any:
    """Return whether `values` differ along `axis`, ignoring NaN."""
    return np.fmax.reduce(values, axis) > np.fmin.reduce(values, axis)


def _normalize_intensity(values: Floats) -> _NormalizedImage:
    """Map air to 0, and the 99th percentile of the body's pixels to 1. NaN becomes 0."""
    sorted_values = np.sort(values[~np.isnan(values)])
    air_value = sorted_values[int(0.01 * sorted_values.size)]
    body_threshold = air_value + (sorted_values[int(0.99 * sorted_values.size)] - air_value) / 3
    body_values = sorted_values[np.searchsorted(sorted_values, body_threshold, side="right") :]
    if not body_values.size:
        return _NormalizedImage(np.zeros_like(values), np.ones(values.shape, np.bool_), 1)
    value_range = body_values[int(0.99 * body_values.size)] - air_value
    pixels = np.fmin(np.fmax((values - air_value) / value_range, 0), MAX_NORMALIZED_VALUE)
    return _NormalizedImage(pixels, values > body_threshold, float(value_range))


def _compute_centroid(body_mask: NDArray[np.bool_], spacing: Spacing) -> tuple[float, float]:
    """Return the centroid of `body_mask`, in millimeters from the top and from the left."""

    def compute_coordinate(axis: int) -> float:
        counts = np.count_nonzero(body_mask, axis=1 - axis)
        return float(np.average(np.arange(counts.size) + 0.5, weights=counts)) * spacing[axis]

    return compute_coordinate(0), compute_coordinate(1)
