"""Renders a topogram for display, and overlays the model's attention map on it."""

from dataclasses import replace

import numpy as np
from PIL import Image

from toponode_model.assessment import Attention
from toponode_model.topogram import Topogram

type Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.

# A topogram's pixel values run from 0 (air) to 1 (the body's densest parts).
_BODY_PIXEL_THRESHOLD = 0.2
_WHITE_LEVEL = 1.08  # The pixel value that is rendered as white.
_GAMMA = 1.4  # Uses more gray levels for the abdomen than for the air around it.
_AIR_MARGIN_MM = 10.0
# A lookup table for `Image.point` that scales each RGB channel to 40%.
_DIMMING_TABLE = [round(0.4 * level) for level in range(256)] * 3

# Red, green, blue and opacity, from no attention to full attention. Brightness rises throughout,
# so the map is readable on a gray monitor and without color vision. It is never opaque.
_COLOR_STOPS = np.array(
    [(40, 60, 170, 0), (150, 50, 170, 80), (245, 110, 50, 130), (255, 225, 70, 160)]
)
_PALETTE = np.column_stack(
    [
        np.interp(range(256), np.linspace(0, 255, len(_COLOR_STOPS)), channel)
        for channel in _COLOR_STOPS.T
    ]
).astype(np.uint8)


def crop_to_body_width(topogram: Topogram) -> tuple[Topogram, float]:
    """Return `topogram` without the air beside the body, and the left crop width in mm."""
    body_columns = np.flatnonzero((topogram.pixels > _BODY_PIXEL_THRESHOLD).any(axis=0))
    if not body_columns.size:
        return topogram, 0
    margin = round(_AIR_MARGIN_MM / topogram.spacing[1])
    first_column = max(0, int(body_columns[0]) - margin)
    pixels = topogram.pixels[:, first_column : body_columns[-1] + 1 + margin]
    return replace(topogram, pixels=pixels), first_column * topogram.spacing[1]


def render_topogram(topogram: Topogram, max_size: tuple[int, int]) -> Image.Image:
    """Render `topogram` at its physical aspect ratio, scaled to fit `max_size` (width, height)."""
    height_mm, width_mm = topogram.extent
    scale = min(max_size[0] / width_mm, max_size[1] / height_mm)
    size = max(1, round(width_mm * scale)), max(1, round(height_mm * scale))
    gray_levels = 255 * np.minimum(topogram.pixels / _WHITE_LEVEL, 1) ** _GAMMA
    image = Image.fromarray(gray_levels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    return image.convert("RGB")


def get_attention_box(topogram: Topogram, attention: Attention, size: tuple[int, int]) -> Box:
    """Return the network's input square in a rendering of `size`. It can exceed the rendering."""
    x_scale = size[0] / topogram.extent[1]
    y_scale = size[1] / topogram.extent[0]
    return (
        round(attention.left * x_scale),
        round(attention.top * y_scale),
        round((attention.left + attention.side) * x_scale),
        round((attention.top + attention.side) * y_scale),
    )


def overlay_attention(image: Image.Image, attention: Attention, box: Box) -> Image.Image:
    """Return a copy of `image` with the attention map over `box`, and everything else dimmed."""
    left, top, right, bottom = box
    heat_map = Image.fromarray((255 * np.clip(attention.heat, 0, 1)).astype(np.uint8))
    heat_map = heat_map.resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    heat_map.putpalette(_PALETTE.tobytes(), "RGBA")
    overlay = heat_map.convert("RGBA")
    input_region = image.crop(box)
    input_region.paste(overlay, mask=overlay)
    composite = image.point(_DIMMING_TABLE)
    composite.paste(input_region, box)
    return composite
