"""Locates the colon in a topogram, and decides whether a range of the scan contains all of it.

The landmark is the right dome of the diaphragm. The colonic flexures lie just below it, and the
rectum ends 350 to 450 mm further down.

A level is a distance in millimeters from the top of the scan. An offset is a distance in
millimeters from the body's midline, and is negative on the left of the image.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from toponode_model.enums import View
from toponode_model.topogram import Topogram
from toponode_model.utils.arrays import Floats

_CELL_SIZE_MM = 5  # The topogram is analyzed on a grid of this resolution.
# The height of the window that detects lung. No bowel loop is dark over this height and over the
# width of a lung.
_LUNG_ROW_COUNT = 70 // _CELL_SIZE_MM
_ABDOMEN_ROW_COUNT = 150 // _CELL_SIZE_MM  # The height of the reference tissue below that window.

# A scan that extends this far below the diaphragm is assumed to include the rectum.
_COLON_LENGTH_MM = 420
_COLON_HALF_WIDTH_MM = 160
_PELVIS_DEPTH_MM = 335  # Gas in the midline this far below the diaphragm is in the rectum.
_GAS_FREE_LENGTH_MM = 25  # This much tissue without gas shows that the colon has ended.

# The maximum attenuation of each structure, as a ratio to that of the neighboring tissue.
_MAX_DEFINITE_LUNG_RATIO = 0.7  # No bowel is this dark.
_MAX_LUNG_RATIO = 0.83
_MAX_LUNG_BASE_RATIO = 0.87
_MAX_GAS_RATIO = 0.93

_MIN_CHEST_WALL_VALUE = 0.3  # In normalized pixel values.
# The maximum ratio of an edge column's attenuation to that of the densest column. A higher ratio
# means that the edge of the image cuts through the trunk.
_MAX_EDGE_COLUMN_RATIO = 0.7


class Anatomy:
    """The anatomical landmarks of one topogram."""

    def __init__(self, topogram: Topogram) -> None:
        self._topogram = topogram
        height, width = (max(1, round(length_mm / _CELL_SIZE_MM)) for length_mm in topogram.extent)
        grid = Image.fromarray(topogram.pixels).resize((width, height), Image.Resampling.BOX)
        self._cells = np.asarray(grid)

    @cached_property
    def diaphragm_level_mm(self) -> float | None:
        """The level with the darkest lung above and abdomen below; None if no lung is visible."""
        if len(self._cells) <= _LUNG_ROW_COUNT + _ABDOMEN_ROW_COUNT:
            return None
        if self._topogram.view is View.FRONTAL:
            right_lung_offsets, left_lung_offsets = (-115, -35), (35, 115)
        else:
            right_lung_offsets = left_lung_offsets = (-40, 40)
        profile = self._compute_profile(*right_lung_offsets)
        ratios = _compute_attenuation_ratios(profile, np.max)
        left_ratios = _compute_attenuation_ratios(
            self._compute_profile(*left_lung_offsets), np.median
        )

        # A dark region is lung only if it has a chest wall, which excludes the air beside the neck.
        # The region must also be at the top of the scan, or be dark on the patient's left too,
        # which excludes gas in the ascending colon.
        lateral_offset = right_lung_offsets[0]
        wall_band = self._extract_band(lateral_offset - 80, lateral_offset + 5)
        has_chest_wall = _get_windows_above(wall_band.max(axis=1) > _MIN_CHEST_WALL_VALUE).all(
            axis=1
        )
        is_bilateral_lung = (left_ratios < _MAX_LUNG_RATIO) & (ratios < _MAX_LUNG_RATIO)
        is_lung_base = (np.arange(len(ratios)) < _LUNG_ROW_COUNT) & (ratios < _MAX_LUNG_BASE_RATIO)
        is_lung = (is_bilateral_lung | is_lung_base) & has_chest_wall
        lung_rows = np.flatnonzero(is_lung[: -_LUNG_ROW_COUNT // 2])
        if not lung_rows.size:
            return None

        # If there is definite lung further down, a dark top edge is only the slope of a shoulder.
        is_definite = (lung_rows >= _LUNG_ROW_COUNT) & (
            ratios[lung_rows] < _MAX_DEFINITE_LUNG_RATIO
        )
        candidate_rows = lung_rows[is_definite] if is_definite.any() else lung_rows
        darkest_row = candidate_rows[np.argmin(ratios[candidate_rows])]

        # The dome is where the attenuation rises most steeply over three rows.
        profile_below = profile[darkest_row : darkest_row + 2 * _LUNG_ROW_COUNT]
        steepest_row = darkest_row + 2 + np.argmax(profile_below[3:] - profile_below[:-3])
        return float(steepest_row) * _CELL_SIZE_MM

    def contains_colon(self, top_mm: float, bottom_mm: float) -> bool:
        """Return True if the scan shows the whole colon between two levels, and False if unsure."""
        return (
            self._contains_flexures(max(top_mm, 0))
            and self._contains_rectum(min(bottom_mm, self._topogram.extent[0]))
            and self._contains_trunk_width()
        )

    def _contains_flexures(self, top_mm: float) -> bool:
        diaphragm_mm = self.diaphragm_level_mm
        if diaphragm_mm is None or top_mm - diaphragm_mm > _GAS_FREE_LENGTH_MM:
            return False
        if diaphragm_mm - top_mm >= _LUNG_ROW_COUNT * _CELL_SIZE_MM:
            return True
        # A thin dark strip is either lung, with the liver below it, or a truncated colon, whose
        # gas continues downward.
        start_row = int(max(top_mm, diaphragm_mm + 15) / _CELL_SIZE_MM)
        liver_band = self._extract_band(-100, -35)
        trunk = liver_band[: start_row + _COLON_LENGTH_MM // _CELL_SIZE_MM - _LUNG_ROW_COUNT]
        ratios = liver_band / np.maximum(np.quantile(trunk, 0.8, axis=0), 1e-6)
        top_ratios = ratios[start_row : start_row + _GAS_FREE_LENGTH_MM // _CELL_SIZE_MM + 1]
        tissue_ratios = np.quantile(top_ratios, 0.85, axis=1, keepdims=True)
        is_gas = top_ratios < _MAX_LUNG_BASE_RATIO * tissue_ratios
        has_gas_column = is_gas.all(axis=0).any()
        return not has_gas_column

    def _contains_rectum(self, bottom_mm: float) -> bool:
        diaphragm_mm = self.diaphragm_level_mm or 0
        length_mm = bottom_mm - diaphragm_mm
        if length_mm >= _COLON_LENGTH_MM:
            return True
        # A shorter scan suffices if it shows where the gas of the insufflated rectum ends.
        lateral_tissue = np.minimum(
            np.median(self._extract_band(-100, -40), axis=1),
            np.median(self._extract_band(40, 100), axis=1),
        )
        is_gas = self._extract_band(-30, 30).min(axis=1) < _MAX_GAS_RATIO * lateral_tissue
        gas_depths_mm = np.flatnonzero(is_gas) * _CELL_SIZE_MM - diaphragm_mm
        max_gas_depth_mm = gas_depths_mm[gas_depths_mm < _COLON_LENGTH_MM].max(initial=0)
        return bool(_PELVIS_DEPTH_MM <= max_gas_depth_mm <= length_mm - _GAS_FREE_LENGTH_MM)

    def _contains_trunk_width(self) -> bool:
        """Return False if the left or right edge cuts through the trunk near the midline."""
        column_values = np.median(self._cells, axis=0)
        max_edge_value = _MAX_EDGE_COLUMN_RATIO * column_values.max()
        left_width_mm = self._topogram.center[1]
        right_width_mm = self._topogram.extent[1] - left_width_mm
        is_left_cut = left_width_mm < _COLON_HALF_WIDTH_MM and column_values[0] > max_edge_value
        is_right_cut = right_width_mm < _COLON_HALF_WIDTH_MM and column_values[-1] > max_edge_value
        return not (is_left_cut or is_right_cut)

    def _compute_profile(self, start_offset_mm: float, stop_offset_mm: float) -> Floats:
        """Return one value for each row of a band, which is low only if most of the row is dark."""
        band = self._extract_band(start_offset_mm, stop_offset_mm)
        return np.asarray(np.quantile(band, 0.7, axis=1))

    def _extract_band(self, start_offset_mm: float, stop_offset_mm: float) -> Floats:
        """Return the grid's columns between two offsets. The edge columns repeat if necessary."""
        offsets_mm = np.arange(start_offset_mm, stop_offset_mm, _CELL_SIZE_MM)
        column_indices = ((self._topogram.center[1] + offsets_mm) / _CELL_SIZE_MM).astype(int)
        return self._cells.take(column_indices, axis=1, mode="clip")


def _get_windows_above(row_values: NDArray[Any]) -> NDArray[Any]:
    """Return, for each row, the window of a lung's height that ends at that row."""
    padded = np.pad(row_values, (_LUNG_ROW_COUNT - 1, 0), "edge")
    return sliding_window_view(padded, _LUNG_ROW_COUNT)


def _compute_attenuation_ratios(profile: Floats, aggregate: Callable[..., Floats]) -> Floats:
    """Return, for each row, the ratio of the `aggregate` attenuation above to the tissue below."""
    padded = np.pad(profile[1:], (0, _ABDOMEN_ROW_COUNT), "edge")
    windows_below = sliding_window_view(padded, _ABDOMEN_ROW_COUNT)
    tissue_below = np.maximum(np.quantile(windows_below, 0.8, axis=1), 1e-6)
    return np.asarray(aggregate(_get_windows_above(profile), axis=1) / tissue_below)
