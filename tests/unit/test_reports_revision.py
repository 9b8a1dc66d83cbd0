"""A report's revision number, times, coded result and order reference are unambiguous."""

import time
from datetime import UTC, datetime
from io import BytesIO

import highdicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread

from tests.support.report_factories import (
    build_rejection_note_for_source,
    encode_raw_sequence,
    make_image,
    make_report_input,
    make_source,
    make_supine_image,
    read_reports,
)
from toponode.reports import codes, report_text
from toponode.reports.acquisition import get_report_utc_offset
from toponode.reports.build import build_reports, build_withdrawal_reports
from toponode.reports.report_input import Revision
from toponode.reports.report_reader import extract_sr_text

CREATED_AT = datetime(2020, 1, 1, 23, 30, 5, tzinfo=UTC)
BLANK_REASON = "The image is blank."


@pytest.fixture
def node_in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


def get_summary_codes(structured_report):
    return [
        item.ConceptCodeSequence[0].CodeValue
        for item in structured_report.ContentSequence[0].ContentSequence
        if item.ValueType == "CODE"
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_codes"),
    [
        ({"score": 0.9}, ["260373001"]),
        ({"score": 0.1, "others": [make_supine_image()]}, ["260415000"]),
        ({"score": 0.1}, ["373068000", "INCOMPLETE"]),
        (
            {"score": 0.1, "others": [make_supine_image(reason=BLANK_REASON)]},
            ["373068000", "INCOMPLETE"],
        ),
        ({"reason": BLANK_REASON}, ["373068000", "NOT-ASSESSED"]),
    ],
)
def test_sr_has_distinct_codes_for_each_study_result(arguments, expected_codes):
    structured_report, _ = read_reports(make_report_input(**arguments))

    assert get_summary_codes(structured_report) == expected_codes


@pytest.mark.parametrize(
    ("positions", "expected_coverage"),
    [
        (["HFS"], "supine only"),
        (["FFP", "HFP"], "prone only"),
        (["HFDL"], "left decubitus only"),
        (["?"], "position not stated"),
        (["HFS", "?"], "supine and an unstated position"),
    ],
)
def test_incomplete_headline_names_the_covered_position(positions, expected_coverage):
    last_source, *other_sources = (make_source(PatientPosition=value) for value in positions)
    others = [make_image(0.1, source=source) for source in other_sources]

    headline = report_text.format_study_headline(
        make_report_input(0.1, source=last_source, others=others).study
    )

    assert headline == f"Incomplete: {expected_coverage}, no polyp found"


def test_highdicom_finds_groups_by_finding_type():
    report, _ = build_reports(make_report_input(0.9, others=[make_supine_image(0.1)]))
    content = highdicom.sr.srread(BytesIO(report.data)).content

    (positive_group,) = content.get_image_measurement_groups(finding_type=codes.POLYP_OF_COLON)
    (negative_group,) = content.get_image_measurement_groups(finding_type=codes.NOT_DETECTED)

    assert "prone" in positive_group.tracking_identifier
    assert "supine" in negative_group.tracking_identifier


def test_both_reports_state_the_revision_in_the_scanners_utc_offset():
    source = make_source(TimezoneOffsetFromUTC="+0900")

    structured_report, capture = read_reports(
        make_report_input(source=source, number=3, created_at=CREATED_AT)
    )

    expected_text = "Revision 3, 2020-01-02 08:30:05 UTC+09:00."
    assert expected_text in extract_sr_text(structured_report)
    assert expected_text in capture.ImageComments
    assert structured_report.ContentSequence[-1].TextValue == "3"
    for report in (structured_report, capture):
        assert report.TimezoneOffsetFromUTC == "+0900"
        assert report.StudyTime == source.StudyTime
        assert (report.ContentDate, report.ContentTime[:6]) == ("20200102", "083005")
        assert report.InstanceCreationTime == report.ContentTime


@pytest.mark.parametrize(
    ("attributes", "expected_offset"),
    [
        ({"TimezoneOffsetFromUTC": "-0330"}, "-0330"),
        ({"TimezoneOffsetFromUTC": "+0000"}, "+0000"),
        ({"TimezoneOffsetFromUTC": "+05:45"}, "+0545"),
        ({"TimezoneOffsetFromUTC": "0100"}, "+0100"),
        ({"AcquisitionDateTime": "20200101082703.5+0900"}, "+0900"),
        ({"TimezoneOffsetFromUTC": "+9900"}, "-0500"),
        ({"TimezoneOffsetFromUTC": "-1201"}, "-0500"),
        ({"TimezoneOffsetFromUTC": "+1430"}, "-0500"),
        ({"StudyDate": "20200101"}, "-0500"),
        ({"StudyDate": "20200701"}, "-0400"),
    ],
)
def test_report_utc_offset_is_the_sources_or_else_the_nodes(
    node_in_new_york, attributes, expected_offset
):
    utc_offset = get_report_utc_offset(make_source(**attributes))

    assert f"{CREATED_AT.astimezone(utc_offset):%z}" == expected_offset


@settings(max_examples=10)
@given(
    offset_quarters=st.integers(-48, 56),
    created_at=st.datetimes(datetime(2000, 1, 1), datetime(2099, 1, 1)),
)
def test_content_time_and_offset_give_the_true_instant(offset_quarters, created_at):
    hours, minutes = divmod(abs(offset_quarters) * 15, 60)
    offset = f"{'-' if offset_quarters < 0 else '+'}{hours:02}{minutes:02}"
    created_at = created_at.replace(tzinfo=UTC)
    revision = Revision(header=make_source(TimezoneOffsetFromUTC=offset), created_at=created_at)

    for report in build_withdrawal_reports(revision):
        dataset = dcmread(BytesIO(report.data))
        timestamp = dataset.ContentDate + dataset.ContentTime + dataset.TimezoneOffsetFromUTC
        assert datetime.strptime(timestamp, "%Y%m%d%H%M%S.%f%z") == created_at


def test_topogram_time_in_another_offset_is_converted():
    other_source = make_source(
        PatientPosition="HFS", AcquisitionTime="232000", TimezoneOffsetFromUTC="+0000"
    )
    report_input = make_report_input(
        source=make_source(TimezoneOffsetFromUTC="+0900"), others=[make_image(source=other_source)]
    )

    sr_text = extract_sr_text(read_reports(report_input)[0])

    assert "supine, 08:20:00" in sr_text
    assert "prone, 08:27:03" in sr_text


@pytest.mark.parametrize(
    "attributes",
    [
        {"RequestedProcedureID": "RP-1"},
        {"RequestAttributesSequence": encode_raw_sequence({"RequestedProcedureID": "RP-1"}, {})},
    ],
)
def test_requested_procedure_id_is_copied_to_all_three_objects(attributes):
    source = make_source(**attributes)
    reports = build_reports(make_report_input(source=source))

    structured_report, capture, note = (
        dcmread(BytesIO(report.data))
        for report in (*reports, build_rejection_note_for_source(source, reports))
    )

    assert [item.RequestedProcedureID for item in capture.RequestAttributesSequence] == ["RP-1"]
    for document in (structured_report, note):
        (request,) = document.ReferencedRequestSequence
        assert (request.RequestedProcedureID, request.AccessionNumber) == ("RP-1", "ACC-1")


def test_every_object_is_built_by_highdicom():
    reports = build_reports(make_report_input())

    for report in (*reports, build_rejection_note_for_source(make_source(), reports)):
        equipment = dcmread(BytesIO(report.data)).ContributingEquipmentSequence
        assert [item.ManufacturerModelName for item in equipment] == ["Toponode", "highdicom"]
