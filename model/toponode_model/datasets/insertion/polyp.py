"""Finds gas in a frontal topogram that can contain a polyp, and projects a spherical polyp."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from toponode_model.anatomy import Anatomy
from toponode_model.topogram import Topogram
from toponode_model.utils.arrays import Floats

# The ratio for an adult abdomen, as in the sizes that AAPM Report 204 tabulates.
_DEPTH_TO_WIDTH_RATIO = 0.7

_CELL_MM = 3  # The pixel spacing of the coarse grid on which the trunk is analyzed.
# Gas is compared with the tissue in a window that is twice as wide as an inflated colon.
_BACKGROUND_WINDOW_MM = 99
# Gas that is thinner along the ray cannot be distinguished from the space between two bones.
_MIN_GAS_DEPTH_MM = 12
# The attenuation at the edges of the trunk, as fractions of the attenuation beside the spine.
_SKIN_ATTENUATION_FRACTION = 0.5
_FLANK_ATTENUATION_FRACTION = 0.6  # Tissue beyond the flank, such as an arm, encloses no gas.
# The strips of soft tissue on both sides of the spine, measured from the midline.
_PARASPINAL_OFFSET_MM = 50
_PARASPINAL_HALF_WIDTH_MM = 15
# Levels are distances below the diaphragm. Above the first colon level, the lungs overlap the
# abdomen in a frontal projection.
_ABDOMEN_LEVELS_MM = (100, 260)
_COLON_OUTLINE_LEVELS_MM = (60, 270, 330, 390)
_COLON_OUTLINE_HALF_WIDTHS_MM = (135, 135, 45, 30)
_SUBSAMPLES_PER_AXIS = 5


@dataclass(frozen=True)
class Position:
    """A point in an upright topogram."""

    from_top_mm: float
    from_left_mm: float


class Trunk:
    """The patient's trunk in a frontal topogram, resampled to a coarse grid."""

    def __init__(self, topogram: Topogram) -> None:
        """Resample `topogram`, and measure the attenuation across the abdomen."""
        row_count, column_count = (round(length_mm / _CELL_MM) for length_mm in topogram.extent)
        coarse_image = Image.fromarray(topogram.pixels).resize(
            (column_count, row_count), Image.Resampling.BOX
        )
        # In stored pixel values.
        self._attenuation = np.asarray(coarse_image) * topogram.value_range
        self._cell_size_mm = np.divide(topogram.extent, (row_count, column_count))
        self._midline_column = round(topogram.center[1] / _CELL_MM)
        self._diaphragm_mm = Anatomy(topogram).diaphragm_level_mm or 0
        first_row, end_row = (
            round((self._diaphragm_mm + level_mm) / _CELL_MM) for level_mm in _ABDOMEN_LEVELS_MM
        )
        abdomen = self._attenuation[first_row:end_row]
        self._column_profile = np.median(abdomen if abdomen.size else self._attenuation, axis=0)
        midline_distances_mm = np.abs(np.arange(column_count) - self._midline_column) * _CELL_MM
        is_paraspinal = (
            np.abs(midline_distances_mm - _PARASPINAL_OFFSET_MM) <= _PARASPINAL_HALF_WIDTH_MM
        )
        self._paraspinal_attenuation = float(np.median(self._column_profile[is_paraspinal]))

    def estimate_values_per_mm(self) -> float:
        """Estimate the stored pixel value of 1 mm of soft tissue, for a body of average shape."""
        column_count = int(self._get_trunk_column_mask(_SKIN_ATTENUATION_FRACTION).sum())
        depth_mm = _DEPTH_TO_WIDTH_RATIO * _CELL_MM * column_count
        return self._paraspinal_attenuation / depth_mm

    def find_polyp_positions(self, diameter_mm: float, values_per_mm: float) -> list[Position]:
        """Return the positions where a polyp of `diameter_mm` would be surrounded by gas."""
        gas_depth_mm = np.where(
            self._get_colon_region_mask(), self._compute_attenuation_deficit() / values_per_mm, 0
        )
        min_depth_mm = max(diameter_mm, _MIN_GAS_DEPTH_MM)
        radius_cells = round(min_depth_mm / 2 / _CELL_MM)
        offsets = np.arange(-radius_cells, radius_cells + 1)
        footprint = np.hypot(offsets, offsets[:, np.newaxis]) <= radius_cells
        surrounding_depth_mm = ndimage.minimum_filter(gas_depth_mm, footprint=footprint)
        is_suitable = (gas_depth_mm >= min_depth_mm) & (
            surrounding_depth_mm >= _MIN_GAS_DEPTH_MM / 2
        )
        if not is_suitable.any():
            return []
        # The shadows beside a bone can resemble shallow gas, so only the deeper half is used.
        is_suitable &= gas_depth_mm >= np.median(gas_depth_mm[is_suitable])
        cell_centers_mm = (np.argwhere(is_suitable) + 0.5) * self._cell_size_mm
        return [Position(*center_mm) for center_mm in cell_centers_mm.tolist()]

    def _compute_attenuation_deficit(self) -> Floats:
        """Return how much less each cell attenuates than the tissue around it.

        The background is the lower of two estimates. A morphological closing ignores a slope, which
        is not enclosed. A median ignores the space between two bones, which is ordinary tissue.
        """
        trunk_attenuation = self._attenuation * self._get_trunk_column_mask(
            _FLANK_ATTENUATION_FRACTION
        )
        smoothed = ndimage.gaussian_filter(trunk_attenuation, 0.7)
        row_count, column_count = smoothed.shape
        # The median is computed at half resolution, with a window of odd width.
        median_window_cells = (_BACKGROUND_WINDOW_MM // (2 * _CELL_MM)) | 1
        coarse_median = ndimage.median_filter(
            smoothed[::2, ::2], median_window_cells, mode="nearest"
        )
        median = coarse_median.repeat(2, axis=0).repeat(2, axis=1)[:row_count, :column_count]
        closing = ndimage.grey_closing(smoothed, _BACKGROUND_WINDOW_MM // _CELL_MM, mode="nearest")
        return np.asarray(np.minimum(median, closing) - smoothed)

    def _get_colon_region_mask(self) -> NDArray[np.bool_]:
        """Return the cells where a colon can be: across the abdomen, and in the central pelvis."""
        from_top_mm, from_left_mm = np.indices(self._attenuation.shape) * _CELL_MM
        half_widths_mm = np.interp(
            from_top_mm - self._diaphragm_mm,
            _COLON_OUTLINE_LEVELS_MM,
            _COLON_OUTLINE_HALF_WIDTHS_MM,
            left=-1,
            right=-1,
        )
        return np.asarray(np.abs(from_left_mm - self._midline_column * _CELL_MM) <= half_widths_mm)

    def _get_trunk_column_mask(self, min_attenuation_fraction: float) -> NDArray[np.bool_]:
        """Return the contiguous columns around the midline that attenuate enough, without arms."""
        min_attenuation = min_attenuation_fraction * self._paraspinal_attenuation
        components, _ = ndimage.label(self._column_profile >= min_attenuation)
        midline_component = components[min(self._midline_column, len(components) - 1)]
        return np.asarray(components == midline_component)


def project_sphere(topogram: Topogram, center: Position, diameter_mm: float) -> Floats:
    """Return the path length in mm through a sphere at `center`, averaged over each pixel."""
    subpixel_offsets = (np.arange(_SUBSAMPLES_PER_AXIS) + 0.5) / _SUBSAMPLES_PER_AXIS
    covered_indices = []  # Of the rows, and then of the columns, that the sphere overlaps.
    squared_distances = []
    center_mm = (center.from_top_mm, center.from_left_mm)
    for axis, pixel_count in enumerate(topogram.pixels.shape):
        subpixel_coordinates = np.arange(pixel_count)[:, np.newaxis] + subpixel_offsets
        distances_mm = subpixel_coordinates * topogram.spacing[axis] - center_mm[axis]
        indices = np.flatnonzero(np.abs(distances_mm).min(axis=1) < diameter_mm / 2)
        covered_indices.append(indices)
        squared_distances.append(distances_mm[indices] ** 2)
    squared_half_chords = diameter_mm**2 / 4 - np.add.outer(*squared_distances)
    chords_mm = 2 * np.sqrt(np.clip(squared_half_chords, 0, None))
    path_lengths_mm = np.zeros_like(topogram.pixels)
    path_lengths_mm[np.ix_(*covered_indices)] = chords_mm.mean(axis=(1, 3))
    return path_lengths_mm
