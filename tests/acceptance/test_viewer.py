"""Tests how the OHIF viewer displays the reports in Orthanc. Each test saves a screenshot."""

from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread

from tests.support.browser import launch_chromium
from tests.support.images import copy_with_attributes, create_topogram, encode_dicom_file
from tests.support.ohif import open_viewer
from tests.support.orthanc import FORWARDING_SCRIPT
from tests.support.polling import wait_until
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    NO_POLYP_HEADLINE,
    SUPINE_ONLY_HEADLINE,
    WITHDRAWN_HEADLINE,
    create_topogram_in_study,
    create_topogram_pair,
)
from toponode.reports import report_text
from toponode.reports.capture_layout import BAND_COLOR, VERDICT_COLORS, WITHDRAWAL_COLOR
from toponode_model.enums import Verdict

pytestmark = pytest.mark.slow

AMBER = VERDICT_COLORS[Verdict.POLYP_FOUND]
BLUE = VERDICT_COLORS[Verdict.NO_POLYP_FOUND]
GRAY = VERDICT_COLORS[Verdict.NOT_ASSESSED]


@pytest.fixture(scope="module")
def viewers(tmp_path_factory):
    """Return one viewer whose Orthanc runs `FORWARDING_SCRIPT`, and one whose Orthanc does not."""
    directory = tmp_path_factory.mktemp("ohif")
    with (
        launch_chromium() as browser,
        open_viewer(browser, directory / "plain") as plain_viewer,
        open_viewer(browser, directory / "rule", FORWARDING_SCRIPT) as rule_viewer,
    ):
        yield {"without_rule": plain_viewer, "with_rule": rule_viewer}


@pytest.fixture
def orthanc_mode():
    return "without_rule"


@pytest.fixture
def viewer(viewers, orthanc_mode, site, tmp_path):
    """Return a viewer to whose Orthanc `site` sends its reports."""
    selected_viewer = viewers[orthanc_mode]
    site.configure(
        selected_viewer.orthanc.build_destination_settings(research_archive=True),
        senders=[{"ae_title": "STORESCU", "studies": "all"}],
    )
    yield selected_viewer
    selected_viewer.page.screenshot(path=tmp_path / "ohif.png")
    selected_viewer.page.goto("about:blank")
    print(selected_viewer.errors)  # pytest shows this if the test fails.


def report_topograms(viewer, site, *sources):
    """Store `sources` in Orthanc, and have the node report on them."""
    for source in sources:
        viewer.orthanc.send_request("/instances", encode_dicom_file(source))
    site.send(*sources).run_worker_and_deliver().expire_study_waits().run_worker_and_deliver()


def read_summary(viewer):
    """Display the SR series, and return the lines of its summary, which must be at the top."""
    pane = viewer.display_series(0, report_text.SR_SERIES_DESCRIPTION)
    summary = pane.get_by_text("Summary:").first.locator("..")
    summary_text = summary.inner_text()
    text_above_summary = pane.inner_text().split("Summary:")[0]
    assert ":" not in text_above_summary
    summary_box = summary.bounding_box()
    pane_box = pane.bounding_box()
    assert summary_box["y"] + summary_box["height"] < pane_box["y"] + pane_box["height"] / 2
    return summary_text.removeprefix("Summary: ").splitlines()


def count_rows_of_color(image, color):
    is_color = np.abs(np.asarray(image).astype(int) - color).max(axis=2) < 6
    return (is_color.mean(axis=1) > 0.5).sum()


def wait_for_capture(viewer, result_color):
    """Display the capture series, and wait for a header that is underlined in `result_color`."""
    pane = viewer.display_series(1, report_text.CAPTURE_SERIES_DESCRIPTION)

    def is_capture_displayed():
        screenshot = viewer.take_screenshot(pane)
        has_header = count_rows_of_color(screenshot, BAND_COLOR) > 30
        return has_header and count_rows_of_color(screenshot, result_color) > 0

    wait_until(is_capture_displayed, timeout_seconds=60, interval_seconds=0.2)
    return pane


def get_thumbnail_result_color(viewer):
    """Return the result color that is nearest to that of the line under the thumbnail's header."""
    thumbnail = viewer.find_thumbnail(report_text.CAPTURE_SERIES_DESCRIPTION).locator("img").first
    data_url = thumbnail.get_attribute("src")
    pixels = np.asarray(Image.open(BytesIO(b64decode(data_url.split(",")[1]))).convert("RGB"))
    # Only that line reaches the edge of the page, so it is the brightest pixel there.
    line_color = max(pixels[:, -2].astype(float), key=sum)

    def get_hue_similarity(color):
        return np.dot(color, line_color) / np.linalg.norm(color)

    return max((AMBER, BLUE, GRAY, WITHDRAWAL_COLOR), key=get_hue_similarity)


def create_blank_topogram():
    image = create_topogram()
    return copy_with_attributes(image, np.zeros_like(image.pixel_array))


@pytest.mark.parametrize(
    ("create_sources", "expected_color", "expected_lines"),
    [
        (
            lambda: create_topogram_pair("none", "large"),
            AMBER,
            [LARGE_POLYP_HEADLINE, "Found in 1 of 2 topograms"],
        ),
        (create_topogram_pair, BLUE, [NO_POLYP_HEADLINE, "Based on 2 topograms: supine and prone"]),
        (lambda: [create_topogram()], GRAY, [SUPINE_ONLY_HEADLINE, "Only supine is covered"]),
        (
            lambda: [create_blank_topogram()],
            GRAY,
            ["Not assessed", "No verdict on 1 topogram. The image is blank"],
        ),
    ],
    ids=["mixed", "negative", "incomplete", "not-assessed"],
)
def test_viewer_shows_result_and_research_notice_first(
    viewer, site, create_sources, expected_color, expected_lines
):
    sources = create_sources()
    report_topograms(viewer, site, *sources)

    viewer.open_study(sources[0].StudyInstanceUID)

    headline, basis, revision, *closing_lines = read_summary(viewer)
    assert [headline, basis] == [f"{line}." for line in expected_lines]
    assert revision.startswith("Revision 1, ")
    assert closing_lines == ["", report_text.RESEARCH_NOTICE]
    wait_for_capture(viewer, expected_color)
    assert viewer.errors == []


@pytest.mark.parametrize("orthanc_mode", ["with_rule", "without_rule"])
@pytest.mark.parametrize(
    ("retracted_job_ids", "expected_headline", "expected_color"),
    [
        ([], LARGE_POLYP_HEADLINE, AMBER),
        ([2], SUPINE_ONLY_HEADLINE, GRAY),
        ([1, 2], WITHDRAWN_HEADLINE, WITHDRAWAL_COLOR),
    ],
    ids=["late-positive", "partial-retraction", "full-retraction"],
)
def test_viewer_opens_changed_study_on_current_result(
    viewer, site, orthanc_mode, retracted_job_ids, expected_headline, expected_color
):
    supine = create_topogram()
    prone = create_topogram_in_study(supine, "large", PatientPosition="FFP")
    if retracted_job_ids:
        report_topograms(viewer, site, supine, prone)
        site.run_command("queue", "retract", *retracted_job_ids)
        site.run_worker_and_deliver()
    else:
        report_topograms(viewer, site, supine)
        report_topograms(viewer, site, prone)
    expected_count = 1 if orthanc_mode == "with_rule" else 2
    query = {"StudyInstanceUID": supine.StudyInstanceUID, "Modality": "OT"}
    search = {"Level": "Instance", "Query": query}
    wait_until(lambda: len(viewer.orthanc.request_json("/tools/find", search)) == expected_count)

    viewer.open_study(supine.StudyInstanceUID)

    headline, _, revision, *_ = read_summary(viewer)
    assert headline == f"{expected_headline}."
    assert revision.startswith("Revision 2, ")
    assert revision.endswith(report_text.REPLACEMENT_NOTICE)
    capture_pane = wait_for_capture(viewer, expected_color)
    if orthanc_mode == "with_rule":
        assert get_thumbnail_result_color(viewer) == expected_color
    else:
        capture_pane.get_by_text("(1/2)").wait_for()
    assert viewer.errors == []


def test_viewer_opens_reports_on_real_topogram(viewer, site, samples_directory):
    source = dcmread(samples_directory / "topograms/siemens-prone-frontal.dcm")
    report_topograms(viewer, site, source)

    viewer.open_study(source.StudyInstanceUID)

    assert read_summary(viewer)[0] == "Not assessed."
    wait_for_capture(viewer, GRAY)
    assert viewer.errors == []


def test_viewer_opens_deidentified_study_with_its_topograms(viewer, site):
    orthanc = viewer.orthanc
    site.configure(orthanc.build_destination_settings(research_archive=True, deidentify=True))
    site.send(*create_topogram_pair("large")).run_worker_and_deliver()
    (study,) = (
        study
        for study in orthanc.request_json("/studies?expand")
        if study["PatientMainDicomTags"]["PatientID"].startswith("TN-")
    )
    assert len(study["Series"]) == 4

    viewer.open_study(study["MainDicomTags"]["StudyInstanceUID"])

    assert read_summary(viewer)[0] == f"{LARGE_POLYP_HEADLINE}."
    wait_for_capture(viewer, AMBER)
    assert viewer.errors == []
