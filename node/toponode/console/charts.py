"""Computes the geometry of stacked bar charts, which a template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# All lengths are in SVG user units, and y increases downward.
_CHART_WIDTH = 560
_CHART_HEIGHT = 170
_PLOT_LEFT = 46
_PLOT_TOP = 8
_PLOT_BOTTOM = 148
_PLOT_HEIGHT = _PLOT_BOTTOM - _PLOT_TOP

_BAR_WIDTH_FRACTION = 0.76  # Of the distance between neighboring bars.
_X_AXIS_CHARACTER_CAPACITY = 40  # The x axis fits labels with this total length.
_Y_TICK_FRACTIONS = (0, 0.5, 1)


class Bar(NamedTuple):
    """The label of one bar, and its value for each series."""

    label: str
    values: Sequence[int]


class Tick(NamedTuple):
    """A label on an axis."""

    position: float
    label: str


@dataclass(frozen=True, kw_only=True)
class Segment:
    """The rectangle for one series in one bar."""

    x: float
    y: float
    width: float
    height: float
    series_index: int
    tooltip: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Everything that the template needs to draw a chart."""

    series_names: Sequence[str]
    segments: list[Segment]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    width: int = _CHART_WIDTH
    height: int = _CHART_HEIGHT
    plot_left: int = _PLOT_LEFT


def build_count_chart(bars: Sequence[Bar], series_names: Sequence[str]) -> Chart:
    """Build a chart in which the height of each bar is the sum of its values."""
    axis_maximum = _round_up_axis_maximum(max(sum(bar.values) for bar in bars))
    return Chart(
        series_names=series_names,
        segments=_build_segments(bars, series_names, [axis_maximum] * len(bars)),
        x_ticks=_build_x_ticks(bars),
        y_ticks=_build_y_ticks(axis_maximum, ",.0f"),
    )


def build_percentage_chart(bars: Sequence[Bar], series_names: Sequence[str]) -> Chart:
    """Build a chart in which every bar that has values is scaled to 100%."""
    return Chart(
        series_names=series_names,
        segments=_build_segments(bars, series_names, [sum(bar.values) for bar in bars]),
        x_ticks=_build_x_ticks(bars),
        y_ticks=_build_y_ticks(1, ".0%"),
    )


def _build_segments(
    bars: Sequence[Bar], series_names: Sequence[str], full_scale_values: Sequence[float]
) -> list[Segment]:
    """Return the stacked segments of all `bars`.

    `full_scale_values` gives, for each bar, the value that corresponds to the full plot height.
    """
    bar_spacing = (_CHART_WIDTH - _PLOT_LEFT) / len(bars)
    bar_width = bar_spacing * _BAR_WIDTH_FRACTION
    segments = []
    for bar_index, bar in enumerate(bars):
        segment_top = float(_PLOT_BOTTOM)
        for series_index, value in enumerate(bar.values):
            if not value:
                continue
            height = _PLOT_HEIGHT * value / full_scale_values[bar_index]
            segment_top -= height
            segments.append(
                Segment(
                    x=_get_bar_center(bar_index, len(bars)) - bar_width / 2,
                    y=segment_top,
                    width=bar_width,
                    height=height,
                    series_index=series_index,
                    tooltip=f"{bar.label}, {series_names[series_index]}: {value:,}",
                )
            )
    return segments


def _get_bar_center(bar_index: int, bar_count: int) -> float:
    return _PLOT_LEFT + (_CHART_WIDTH - _PLOT_LEFT) * (bar_index + 0.5) / bar_count


def _build_x_ticks(bars: Sequence[Bar]) -> list[Tick]:
    """Label as many evenly spaced bars as fit, always including the last bar."""
    max_label_length = max(len(bar.label) for bar in bars)
    stride = math.ceil(len(bars) * max_label_length / _X_AXIS_CHARACTER_CAPACITY)
    return [
        Tick(_get_bar_center(bar_index, len(bars)), bars[bar_index].label)
        for bar_index in range(len(bars) - 1, -1, -stride)
    ]


def _build_y_ticks(axis_maximum: float, format_spec: str) -> list[Tick]:
    return [
        Tick(_PLOT_BOTTOM - _PLOT_HEIGHT * fraction, format(axis_maximum * fraction, format_spec))
        for fraction in _Y_TICK_FRACTIONS
    ]


def _round_up_axis_maximum(value: float) -> float:
    """Round `value` up to an even multiple of a power of ten, for a round middle tick value."""
    power_of_ten = 10 ** math.floor(math.log10(max(value, 1)))
    candidates = (multiple * power_of_ten for multiple in (2, 4, 6, 8, 10))
    return float(next(candidate for candidate in candidates if candidate >= value))
