"""Lays out the capture's page: a header with the result, the topograms side by side, a footer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from toponode.reports import image_rendering, report_text
from toponode.reports.report_input import (
    ImageResult,
    ReportInput,
    Revision,
    SourceImage,
    StudyResult,
)
from toponode.reports.text_rendering import Alignment, Color, TextStyle, draw_text, wrap_text
from toponode_db.records import WITHDRAWAL_HEADLINE
from toponode_model.assessment import Attention
from toponode_model.enums import Verdict

# All lengths are in pixels.
COLUMN_WIDTH = 440
MAX_IMAGE_HEIGHT = 500
_MIN_COLUMN_COUNT = 2
_MAX_COLUMN_COUNT = 4
_MIN_IMAGE_HEIGHT = COLUMN_WIDTH // 2
_MARGIN = 20  # The margin also contains an image's orientation markers.
_MAX_DIMMED_WIDTH_WITHOUT_LEGEND = 8  # A narrower dimmed edge needs no legend.

BAND_COLOR = (24, 27, 32)
_FRAME_COLOR = (62, 67, 76)
_WHITE = (240, 242, 245)
_LIGHT_GRAY = (196, 201, 209)
_DARK_GRAY = (148, 155, 166)
# "No polyp found" is not green, because that verdict does not rule out a polyp.
VERDICT_COLORS = {
    Verdict.POLYP_FOUND: (255, 184, 64),
    Verdict.NO_POLYP_FOUND: (150, 195, 240),
    Verdict.NOT_ASSESSED: _LIGHT_GRAY,
}
WITHDRAWAL_COLOR = (255, 130, 150)

# These sizes are readable in a viewport that is half a screen wide.
_HEADLINE_SIZE = 32
_BODY_STYLE = TextStyle(18, _WHITE)
_NOTICE_STYLE = TextStyle(16, _WHITE)
_DETAIL_STYLE = TextStyle(15, _LIGHT_GRAY)
_PROVENANCE_STYLE = TextStyle(13, _DARK_GRAY)


class _StyledText(NamedTuple):
    text: str
    style: TextStyle


class _Panel(NamedTuple):
    image: Image.Image
    orientation_markers: tuple[str, str]
    caption_lines: list[_StyledText]


def draw_result_page(report_input: ReportInput) -> Image.Image:
    """Draw the study's result above at most four of its topograms."""
    study = report_input.study
    displayed_images = _select_images(report_input)
    width = COLUMN_WIDTH * max(_MIN_COLUMN_COUNT, len(displayed_images))
    basis = report_text.format_result_basis(study)
    if omitted_count := len(report_input.images) - len(displayed_images):
        basis += f" {report_text.format_omitted_images(omitted_count)}"
    panels = [
        _build_panel(image_result, report_input, width // len(displayed_images))
        for image_result in displayed_images
    ]
    revision = report_text.format_revision(report_input.revision)
    headline_style = TextStyle(_HEADLINE_SIZE, _get_result_color(study))
    return _compose_page(
        header=[
            _StyledText(report_text.format_study_headline(study), headline_style),
            _StyledText(f"{basis} {revision}", _BODY_STYLE),
        ],
        body=_draw_panels(panels, width),
        footer=[
            _StyledText(report_text.RESEARCH_NOTICE, _NOTICE_STYLE),
            _StyledText(report_text.format_limitations(report_input), _DETAIL_STYLE),
            _StyledText(report_text.format_provenance(report_input.manifest), _PROVENANCE_STYLE),
        ],
    )


def draw_withdrawal_page(revision: Revision) -> Image.Image:
    """Draw "Result withdrawn", large enough to be read in a viewer's thumbnail."""
    body = Image.new("RGB", (COLUMN_WIDTH * _MIN_COLUMN_COUNT, MAX_IMAGE_HEIGHT))
    banner_style = TextStyle(3 * _HEADLINE_SIZE, WITHDRAWAL_COLOR)
    anchor = body.width // 2, (body.height - banner_style.line_height) // 2
    draw_text(body, anchor, WITHDRAWAL_HEADLINE, banner_style, Alignment.CENTER)
    return _compose_page(
        header=[
            _StyledText(WITHDRAWAL_HEADLINE, TextStyle(_HEADLINE_SIZE, WITHDRAWAL_COLOR)),
            _StyledText(report_text.WITHDRAWAL_EXPLANATION, _BODY_STYLE),
            _StyledText(report_text.format_revision(revision), _BODY_STYLE),
        ],
        body=body,
        footer=[
            _StyledText(report_text.RESEARCH_NOTICE, _NOTICE_STYLE),
            _StyledText(report_text.format_provenance(manifest=None), _PROVENANCE_STYLE),
        ],
    )


def _compose_page(
    header: Sequence[_StyledText], body: Image.Image, footer: Sequence[_StyledText]
) -> Image.Image:
    """Stack the three parts, with a line below the header in its first paragraph's color."""
    header_lines = _wrap_paragraphs(header, body.width)
    footer_lines = _wrap_paragraphs(footer, body.width)
    body_top = _measure_height(header_lines) + 16
    footer_top = body_top + body.height
    height = footer_top + _measure_height(footer_lines) + 12

    page = Image.new("RGB", (body.width, height), BAND_COLOR)
    page.paste(header[0].style.color, (0, body_top - 3, body.width, body_top))
    page.paste(body, (0, body_top))
    _draw_lines(page, (_MARGIN, 4), header_lines, Alignment.LEFT)
    _draw_lines(page, (_MARGIN, footer_top + 6), footer_lines, Alignment.LEFT)
    return page


def _get_result_color(result: StudyResult | ImageResult) -> Color:
    return _LIGHT_GRAY if result.is_incomplete else VERDICT_COLORS[result.verdict]


def _select_images(report_input: ReportInput) -> list[ImageResult]:
    """Return the topograms to display, in order, preferring those that decide the result."""

    def get_priority(image_result: ImageResult) -> tuple[bool, int]:
        has_other_size = image_result.size != report_input.study.size
        return has_other_size, list(Verdict).index(image_result.verdict)

    selected_images = sorted(report_input.images, key=get_priority)[:_MAX_COLUMN_COUNT]
    return [image for image in report_input.images if image in selected_images]


def _build_panel(image_result: ImageResult, report_input: ReportInput, width: int) -> _Panel:
    headline = report_text.format_headline(
        image_result.verdict, None, is_partial=image_result.result.is_partial
    )
    label = report_text.format_image_label(image_result, report_input.revision)
    title_style = TextStyle(_BODY_STYLE.size, _get_result_color(image_result))
    details = []
    if report_input.study.verdict is not Verdict.NOT_ASSESSED:  # Else the header has the reasons.
        details = report_text.format_score_explanation(
            image_result, report_input.manifest.threshold
        )
    if image_result.image:
        image, legends = _render_image(image_result.image, image_result.attention, width)
    else:
        image = Image.new("RGB", (_MIN_IMAGE_HEIGHT, _MIN_IMAGE_HEIGHT))
        legends = [report_text.IMAGE_REMOVED_NOTICE]
    caption = [
        _StyledText(f"{label.capitalize()}: {headline}", title_style),
        *(_StyledText(sentence, _DETAIL_STYLE) for sentence in (*details, *legends)),
    ]
    markers = report_text.ORIENTATION_MARKERS[image_result.view]
    return _Panel(image, markers, _wrap_paragraphs(caption, width))


def _render_image(
    source_image: SourceImage, attention: Attention | None, panel_width: int
) -> tuple[Image.Image, list[str]]:
    """Render a topogram with its attention map, and return it with the legends that it needs."""
    topogram, cropped_left_mm = image_rendering.crop_to_body_width(source_image.topogram)
    max_size = panel_width - 2 * _MARGIN - 4, MAX_IMAGE_HEIGHT
    image = image_rendering.render_topogram(topogram, max_size)
    if not attention:
        return image, []
    attention = replace(attention, left=attention.left - cropped_left_mm)
    box = image_rendering.get_attention_box(topogram, attention, image.size)
    left, top, right, bottom = box
    legends = [report_text.ATTENTION_LEGEND]
    if (
        max(left, top, image.width - right, image.height - bottom)
        > _MAX_DIMMED_WIDTH_WITHOUT_LEGEND
    ):
        legends.append(report_text.DIMMED_AREA_LEGEND)
    return image_rendering.overlay_attention(image, attention, box), legends


def _draw_panels(panels: Sequence[_Panel], width: int) -> Image.Image:
    image_height = max(_MIN_IMAGE_HEIGHT, *(panel.image.height for panel in panels))
    caption_height = max(_measure_height(panel.caption_lines) for panel in panels)
    body = Image.new("RGB", (width, image_height + caption_height + 18))
    panel_width = width // len(panels)
    for index, panel in enumerate(panels):
        center_x = panel_width * index + panel_width // 2
        _draw_framed_image(body, panel, center_x, center_y=10 + image_height // 2)
        _draw_lines(body, (center_x, image_height + 14), panel.caption_lines, Alignment.CENTER)
    return body


def _draw_framed_image(body: Image.Image, panel: _Panel, center_x: int, center_y: int) -> None:
    left = center_x - panel.image.width // 2
    top = center_y - panel.image.height // 2
    right = left + panel.image.width
    body.paste(_FRAME_COLOR, (left - 1, top - 1, right + 1, top + panel.image.height + 1))
    body.paste(panel.image, (left, top))
    for marker, x in zip(panel.orientation_markers, (left - 10, right + 10), strict=True):
        draw_text(body, (x, center_y - 12), marker, _NOTICE_STYLE, Alignment.CENTER)


def _wrap_paragraphs(paragraphs: Sequence[_StyledText], width: int) -> list[_StyledText]:
    return [
        _StyledText(line, paragraph.style)
        for paragraph in paragraphs
        for line in wrap_text(paragraph.text, paragraph.style, width - 2 * _MARGIN)
    ]


def _measure_height(lines: Sequence[_StyledText]) -> int:
    return sum(line.style.line_height for line in lines)


def _draw_lines(
    page: Image.Image, anchor: tuple[int, int], lines: Sequence[_StyledText], alignment: Alignment
) -> None:
    x, y = anchor
    for line in lines:
        draw_text(page, (x, y), line.text, line.style, alignment)
        y += line.style.line_height
