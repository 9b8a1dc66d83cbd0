"""Tests the structure and the content of the SR and the capture."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import ComprehensiveSRStorage, ExplicitVRLittleEndian, SecondaryCaptureImageStorage
from scipy import ndimage

from tests.support.report_factories import (
    make_manifest,
    make_report_input,
    make_source,
    make_supine_image,
    make_topogram,
    read_reports,
)
from toponode import __version__
from toponode.reports import capture_layout, report_text
from toponode.reports.build import build_reports
from toponode.reports.report_reader import extract_capture_image, extract_sr_text
from toponode_model.enums import Verdict, View

OOD_REASON = "The image is unlike those that the model was trained on."

# The code values of the SR's concept names.
POLYP_CODE = "68496003"
FINDING_SITE_CODE = "363698007"
SIZE_DESCRIPTOR_CODE = "112025"
PROBABILITY_CODE = "122157"


def get_last_measurement_group(sr):
    return sr.ContentSequence[1].ContentSequence[-1]


def get_item_values(sr, code):
    """Return the coded or numeric values of the last group's items with the concept `code`."""
    return [
        item.ConceptCodeSequence[0].CodeValue
        if item.ValueType == "CODE"
        else item.MeasuredValueSequence[0].NumericValue
        for item in get_last_measurement_group(sr).ContentSequence
        if item.ConceptNameCodeSequence[0].CodeValue == code
    ]


def read_report_texts(report_input):
    sr, sc = read_reports(report_input)
    return extract_sr_text(sr), sc.ImageComments


def render_capture(report_input):
    revision = replace(report_input.revision, created_at=datetime(2020, 1, 2, tzinfo=UTC))
    _, capture = read_reports(replace(report_input, revision=revision))
    return np.asarray(extract_capture_image(capture)).astype(int)


def render_image_area(report_input):
    """Return the rows of the capture between the headline card and the notice card."""
    pixels = render_capture(report_input)
    return pixels[(pixels[:, 0] == 0).all(axis=1)]


def get_color_mask(pixels):
    return np.ptp(pixels, axis=2) > 20


def get_body_mask(image_area):
    """Return the mask of the pixels that show a test topogram's uniform gray."""
    levels = image_area[~get_color_mask(image_area) & (image_area[..., 0] > 100)][:, 0]
    gray_mask = (image_area == np.bincount(levels).argmax()).all(axis=2)
    return ndimage.binary_opening(gray_mask, np.ones((4, 4)))


def test_report_record_matches_its_file():
    reports = build_reports(make_report_input())
    assert [(report.kind, report.sop_class_uid) for report in reports] == [
        ("sr", ComprehensiveSRStorage),
        ("sc", SecondaryCaptureImageStorage),
    ]
    for report in reports:
        dataset = dcmread(BytesIO(report.data))
        assert dataset.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian
        assert dataset.SOPInstanceUID == report.sop_instance_uid
        assert dataset.SeriesInstanceUID == report.series_instance_uid
        assert report.sop_instance_uid.startswith("2.25.")
        assert report.series_instance_uid.startswith("2.25.")
        assert len(report.data) < 2_000_000


def test_sr_has_the_structure_that_viewers_support():
    sr, _ = read_reports(make_report_input(classes=3))
    assert sr.ConceptNameCodeSequence[0].CodeValue == "126001"
    assert sr.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert get_last_measurement_group(sr).ContentTemplateSequence[0].TemplateIdentifier == "1501"
    continuities = [
        element.value for element in sr.iterall() if element.keyword == "ContinuityOfContent"
    ]
    assert continuities == ["SEPARATE"] * 4


def test_highdicom_parses_the_measurements():
    sr = highdicom.sr.srread(BytesIO(build_reports(make_report_input(0.8, 3))[0].data))
    (group,) = sr.content.get_image_measurement_groups()
    assert [measurement.value for measurement in group.get_measurements()] == [80, 20, 60]


@pytest.mark.parametrize(
    ("result", "verdict", "size", "probability"),
    [
        ({"score": 0.8765}, "260373001", [], [87.6]),
        ({"score": np.float32(1), "classes": 3}, "260373001", ["255509001"], [99.9]),
        ({"score": 0.0, "classes": 3}, "260415000", [], [0.1]),
        ({"reason": OOD_REASON}, "373068000", [], []),
    ],
)
def test_sr_codes_the_result(result, verdict, size, probability):
    sr, _ = read_reports(make_report_input(**result))
    assert get_item_values(sr, POLYP_CODE) == [verdict]
    assert get_item_values(sr, FINDING_SITE_CODE) == ["71854001"]
    assert get_item_values(sr, SIZE_DESCRIPTOR_CODE) == size
    assert get_item_values(sr, PROBABILITY_CODE) == pytest.approx(probability, abs=0.11)
    assert all(0 < value < 100 for value in get_item_values(sr, PROBABILITY_CODE))


@pytest.mark.parametrize("result", [{"score": 0.9}, {"score": 0.1}, {"reason": OOD_REASON}])
def test_reports_state_image_label_and_limitations(result):
    for text in read_report_texts(make_report_input(**result)):
        for phrase in ("prone, 08:27:03", report_text.RESEARCH_NOTICE, "unvalidated"):
            assert phrase in text


def test_unassessed_image_shows_only_its_reason():
    high_score_input, low_score_input = (
        make_report_input(score, 3, reason=OOD_REASON) for score in (0.9, 0.1)
    )
    for text in read_report_texts(high_score_input):
        assert OOD_REASON in text
        assert "%" not in text
    assert np.array_equal(render_capture(high_score_input), render_capture(low_score_input))
    assert not get_color_mask(render_image_area(high_score_input)).any()


def test_mixed_study_has_one_headline_with_a_group_per_image():
    report_input = make_report_input(0.1, 3, others=[make_supine_image(0.9, 3)])
    sr, sc = read_reports(report_input)
    summary, _, verdict, size = sr.ContentSequence[0].ContentSequence
    assert summary.TextValue.startswith("Polyp found, large (10 mm or more).\r\nFound in 1 of 2 ")
    assert [item.ConceptCodeSequence[0].CodeMeaning for item in (verdict, size)] == [
        "Detected",
        "Large",
    ]
    assert [
        group.ContentSequence[0].TextValue for group in sr.ContentSequence[1].ContentSequence
    ] == [
        "Topogram: supine, 08:20:01. Polyp found, large (10 mm or more).",
        "Topogram: prone, 08:27:03. No polyp found.",
    ]
    assert len(sc.SourceImageSequence) == 2
    has_polyp_color = (
        render_capture(report_input) == capture_layout.VERDICT_COLORS[Verdict.POLYP_FOUND]
    )
    assert has_polyp_color.all(axis=(1, 2)).any()


def test_only_positive_image_has_attention_map():
    image_area = render_image_area(make_report_input(0.1, others=[make_supine_image(0.9)]))[:350]
    assert get_color_mask(image_area[:, : capture_layout.COLUMN_WIDTH]).any()
    assert not get_color_mask(image_area[:, capture_layout.COLUMN_WIDTH :]).any()


@pytest.mark.parametrize("others", [[], [make_supine_image(0.1, 3)]], ids=["incomplete", "whole"])
def test_negative_report_has_no_positive_phrase_or_map(others):
    report_input = make_report_input(0.1, 3, others=others)
    for text in read_report_texts(report_input):
        assert not re.search(
            r"(?i)(?<!no )polyp found|finding: polyp|small|large|(?<!not )detected", text
        )
    assert not get_color_mask(render_image_area(report_input)[:350]).any()


def test_images_fill_most_of_the_capture():
    report_input = make_report_input(0.1, others=[make_supine_image()])
    assert (
        get_body_mask(render_image_area(report_input)).sum()
        > 0.5 * render_capture(report_input)[..., 0].size
    )


@pytest.mark.parametrize("result", [{"score": 0.9}, {"score": 0.1}, {"reason": OOD_REASON}])
def test_sr_starts_with_study_headline(result):
    report_input = make_report_input(**result, others=[make_supine_image()])
    assert extract_sr_text(read_reports(report_input)[0]).startswith(
        f"{report_text.format_study_headline(report_input.study)}."
    )


def test_probability_is_not_rounded_up_to_threshold():
    sr, _ = read_reports(make_report_input(0.3499, manifest=make_manifest(threshold=0.35)))
    assert get_item_values(sr, PROBABILITY_CODE) == [34.99]
    assert "below this model's threshold of 35.00%" in extract_sr_text(sr)


def test_reports_on_phantom_have_synthetic_notice():
    phantom = make_source(ImageType="ORIGINAL\\PRIMARY\\LOCALIZER\\SYNTHETIC")
    assert all(
        report_text.SYNTHETIC_IMAGE_NOTICE in text
        for text in read_report_texts(make_report_input(source=phantom))
    )
    assert not any(
        report_text.SYNTHETIC_IMAGE_NOTICE in text
        for text in read_report_texts(make_report_input())
    )


def test_reports_identify_source_software_and_bundle():
    report_input = make_report_input()
    for report in read_reports(report_input):
        referenced = {
            element.value
            for element in report.iterall()
            if element.keyword == "ReferencedSOPInstanceUID"
        }
        assert referenced == {report_input.revision.header.SOPInstanceUID}
        assert report.ContributingEquipmentSequence[0].SoftwareVersions == [
            __version__,
            f"test-model {report_input.manifest.checksum[:12]}",
        ]


def test_later_revision_joins_series_with_lower_instance_number():
    series = {"sr_series_uid": "2.25.8", "capture_series_uid": "2.25.9"}
    (first_sr, first_capture), (second_sr, second_capture) = (
        read_reports(make_report_input(**series, number=number)) for number in (1, 2)
    )
    for keyword in ("SeriesInstanceUID", "SeriesNumber", "SeriesDescription"):
        assert (first_capture[keyword], first_sr[keyword]) == (
            second_capture[keyword],
            second_sr[keyword],
        )
    assert first_capture.InstanceNumber > second_capture.InstanceNumber > 0
    assert first_sr.InstanceNumber > second_sr.InstanceNumber
    assert first_capture.SOPInstanceUID != second_capture.SOPInstanceUID


def test_capture_is_interleaved_rgb():
    _, sc = read_reports(make_report_input())
    assert (sc.Modality, sc.PhotometricInterpretation) == ("OT", "RGB")
    assert (sc.BitsAllocated, sc.PlanarConfiguration) == (8, 0)


def test_capture_pixels_do_not_depend_on_patient_identity():
    other_source = make_source(PatientName="Other^Test", PatientID="TEST-2", StudyDate="20211111")
    assert np.array_equal(
        render_capture(make_report_input()), render_capture(make_report_input(source=other_source))
    )


@pytest.mark.parametrize(
    ("shape", "spacing"), [((75, 500), (2, 1)), ((700, 200), (1, 2.5)), ((1, 1), (1, 1))]
)
def test_rendered_image_is_unobscured_and_in_true_proportion(shape, spacing):
    topogram = make_topogram(shape, spacing)
    image_area = render_image_area(make_report_input(reason=OOD_REASON, topogram=topogram))
    body = get_body_mask(image_area)
    height, width = body.sum(axis=0).max(), body.sum(axis=1).max()
    assert height / width == pytest.approx(topogram.extent[0] / topogram.extent[1], rel=0.02)
    assert body.sum() == height * width


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 1)])
def test_blank_image_of_any_shape_gives_normal_capture_size(shape):
    report_input = make_report_input(
        reason="The image is blank.", topogram=make_topogram(shape, level=0)
    )
    height, width, _ = render_capture(report_input).shape
    assert 400 < height < 750
    assert width == 2 * capture_layout.COLUMN_WIDTH


def test_attention_map_is_drawn_at_its_position():
    topogram = make_topogram((400, 200))
    image_area = render_image_area(make_report_input(topogram=topogram))[
        : capture_layout.MAX_IMAGE_HEIGHT
    ]
    red_excess = image_area[..., 0] - image_area[..., 2]
    row, column = np.argwhere(red_excess == red_excess.max()).mean(axis=0)
    frame_row = np.flatnonzero(image_area[:, capture_layout.COLUMN_WIDTH].any(axis=1))[0]
    top = frame_row + 1
    # The peak is 96 mm above and to the right of the center, and the image is 800 mm high.
    offset = 96 * capture_layout.MAX_IMAGE_HEIGHT / 800
    assert row - top == pytest.approx(capture_layout.MAX_IMAGE_HEIGHT / 2 - offset, abs=3)
    assert column == pytest.approx(capture_layout.COLUMN_WIDTH + offset, abs=3)


def test_each_view_has_distinct_orientation_markers():
    areas = [
        render_image_area(make_report_input(topogram=make_topogram(view=view))) for view in View
    ]
    assert len({area.tobytes() for area in areas}) == len(View)


def test_capture_shows_four_images_including_the_positive_one():
    report_input = make_report_input(
        others=[make_supine_image(number=number) for number in range(8)]
    )
    image_area = render_image_area(report_input)[:350]
    assert image_area.shape[1] == 4 * capture_layout.COLUMN_WIDTH
    assert get_color_mask(image_area[:, -capture_layout.COLUMN_WIDTH :]).any()
    assert len(read_reports(report_input)[0].ContentSequence[1].ContentSequence) == 9


def test_cropping_air_does_not_move_attention_map():
    narrow, wide = make_topogram((200, 170)), make_topogram((200, 300))
    for topogram, air_width in ((narrow, 5), (wide, 70)):
        topogram.pixels[:, :air_width] = topogram.pixels[:, -air_width:] = 0
    narrow_area, wide_area = (
        render_image_area(make_report_input(topogram=topogram))[:400] for topogram in (narrow, wide)
    )
    assert np.array_equal(narrow_area, wide_area)
    assert get_color_mask(narrow_area).any()
