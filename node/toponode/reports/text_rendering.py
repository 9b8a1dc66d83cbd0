"""Draws text in Pillow's bundled font, so that a capture looks the same on every machine."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

type Color = tuple[int, int, int]

# Both values are multiples of the font size.
_LINE_SPACING = 1.4
_SPACE_WIDTH = 0.28


class Alignment(Enum):
    """The fraction of a line's width that lies to the left of its anchor point."""

    LEFT = 0.0
    CENTER = 0.5


@dataclass(frozen=True)
class TextStyle:
    """A font size in pixels, and a color."""

    size: int
    color: Color

    @property
    def line_height(self) -> int:
        """The distance between two lines, in pixels."""
        return round(_LINE_SPACING * self.size)


class _RenderedWord(NamedTuple):
    mask: Image.Image  # Padded by one pixel on the left and on the right.
    advance: int  # The distance to the next word, in pixels.


def draw_text(
    page: Image.Image, anchor: tuple[int, int], text: str, style: TextStyle, alignment: Alignment
) -> None:
    """Draw `text` on `page` as one line, directly below the point `anchor`."""
    x, y = anchor
    x -= round(alignment.value * _measure_width(text, style))
    for word in text.split():
        rendered_word = _render_word(word, style.size)
        page.paste(style.color, (x - 1, y), rendered_word.mask)
        x += rendered_word.advance


def wrap_text(text: str, style: TextStyle, max_width: int) -> list[str]:
    """Split `text` into lines of at most `max_width` pixels."""
    lines: list[str] = []
    for word in text.split():
        if lines and _measure_width(f"{lines[-1]} {word}", style) <= max_width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _measure_width(text: str, style: TextStyle) -> int:
    advances = (_render_word(word, style.size).advance for word in text.split())
    return sum(advances) - _get_space_width(style.size)


# Rendering glyphs would take most of a capture's time, and consecutive captures share most words.
@lru_cache(maxsize=1024)
def _render_word(word: str, size: int) -> _RenderedWord:
    font = _load_font(size)
    width = math.ceil(font.getlength(word))
    mask = Image.new("L", (width + 2, math.ceil(_LINE_SPACING * size)))
    ImageDraw.Draw(mask).text((1, 0), word, fill=255, font=font)
    return _RenderedWord(mask, width + _get_space_width(size))


def _get_space_width(size: int) -> int:
    return round(_SPACE_WIDTH * size)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
