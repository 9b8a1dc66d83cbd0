"""Tests the encoding of the reports and of the rejection note."""

import logging
from datetime import date
from io import BytesIO

import pytest
from pydicom import config, dcmread

from tests.support.images import create_topogram, encode_dicom_file
from tests.support.report_factories import (
    NAMES_BY_SCRIPT,
    build_rejection_note_for_source,
    encode_raw_sequence,
    make_image,
    make_report_input,
    make_source,
    read_reports,
)
from toponode.reports.build import build_reports
from toponode_model.dicom import read_dicom

UID_KEYWORDS = "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"


def parse_report(report):
    return dcmread(BytesIO(report.data))


def build_reports_and_rejection_note(source):
    reports = build_reports(make_report_input(classes=3, source=source))
    return *reports, build_rejection_note_for_source(source, reports)


@pytest.mark.parametrize("padding", ["", "x"])
@pytest.mark.parametrize("script", NAMES_BY_SCRIPT)
def test_report_round_trips_in_any_script(script, padding):
    character_set, codec, name = NAMES_BY_SCRIPT[script]
    meaning = padding + name.split("=")[-1]
    code = {"CodeValue": "1", "CodingSchemeDesignator": "99X", "CodeMeaning": meaning.encode(codec)}
    source = make_source(
        SpecificCharacterSet=character_set,
        PatientName=(padding + name).encode(codec),
        ProcedureCodeSequence=encode_raw_sequence(code),
        StudyInstanceUID="2.25.7" + "7" * len(padding),
    )
    for report in build_reports_and_rejection_note(source):
        dataset = parse_report(report)
        stream = BytesIO()
        assert dataset.ProcedureCodeSequence[0].CodeMeaning == meaning
        # Iteration parses every element, so that save_as() must encode each one again.
        assert len(list(dataset.iterall())) > 30
        dataset.save_as(stream, enforce_file_format=True)
        assert stream.getvalue() == report.data


def test_report_contains_no_value_from_an_earlier_report():
    build_reports(make_report_input(classes=3, source=make_source(StudyDescription="Earlier")))
    removed = dict.fromkeys(["StudyDate", "StudyTime", "PatientBirthDate", "StudyDescription"])
    source = make_source(**dict.fromkeys(UID_KEYWORDS, "1.2.3"), **removed)
    start_date = date.today()
    for report in map(parse_report, build_reports(make_report_input(classes=3, source=source))):
        all_elements = *report.file_meta, *report.iterall()
        elements = [element for element in all_elements if not element.is_empty]
        dates = {element.value[:8] for element in elements if element.VR in ("DA", "DT")}
        assert dates
        assert dates <= {f"{start_date:%Y%m%d}", f"{date.today():%Y%m%d}"}
        assert "ContributionDateTime" not in {element.keyword for element in elements}
        # The earlier source's UIDs are short ones under 2.25, and generated UIDs are long.
        uids = [element.value for element in elements if element.VR == "UI"]
        assert not [uid for uid in uids if uid.startswith("2.25.") and len(uid) < 20]
        assert report.file_meta.MediaStorageSOPInstanceUID == report.SOPInstanceUID
        assert "StudyDescription" not in report


def test_uid_with_leading_zero_is_kept_without_being_logged(caplog, recwarn):
    source = make_source(**dict.fromkeys(UID_KEYWORDS, "2.25.007"))
    with config.disable_value_validation():  # pydicom would warn while reading the source.
        assert {source.get(keyword) for keyword in UID_KEYWORDS} == {"2.25.007"}
    caplog.set_level(logging.WARNING)
    reports = build_reports_and_rejection_note(source)
    assert "2.25.007" not in caplog.text + str([str(warning.message) for warning in recwarn])
    for report in map(parse_report, reports):
        study_uids = {
            element.value for element in report.iterall() if element.keyword == "StudyInstanceUID"
        }
        assert study_uids == {"2.25.007"}


def test_rejection_note_groups_reports_by_series():
    first_sr, first_capture = build_reports(
        make_report_input(sr_series_uid="2.25.1", capture_series_uid="2.25.3")
    )
    second_sr, second_capture = build_reports(
        make_report_input(sr_series_uid="2.25.2", capture_series_uid="2.25.3")
    )
    reports = [first_sr, first_capture, second_sr, second_capture]
    rejection_note = parse_report(build_rejection_note_for_source(make_source(), reports))

    value_types = [item.ValueType for item in rejection_note.ContentSequence[1:]]
    assert value_types == ["COMPOSITE", "IMAGE", "COMPOSITE", "IMAGE"]
    (evidence,) = rejection_note.CurrentRequestedProcedureEvidenceSequence
    references = []
    for series in evidence.ReferencedSeriesSequence:
        instance_uids = [item.ReferencedSOPInstanceUID for item in series.ReferencedSOPSequence]
        references.append((series.SeriesInstanceUID, instance_uids))
    assert references == [
        ("2.25.1", [first_sr.sop_instance_uid]),
        ("2.25.3", [first_capture.sop_instance_uid, second_capture.sop_instance_uid]),
        ("2.25.2", [second_sr.sop_instance_uid]),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("declared", "codec", "name"),
    [
        ("ISO_IR 149", "euc_kr", "가나^다라"),
        ("\\ISO 2022 IR 149", "euc_kr", "가나^다라"),  # Without an escape sequence.
        ("ISO_IR 58", "gb2312", "测试^名字"),
        ("ISO_IR 203", "iso8859_15", "Œuvre^Žofie"),
        ("NO SUCH SET", "latin_1", "Tést^Náme"),
    ],
)
def test_name_is_decoded_despite_nonstandard_character_set(declared, codec, name):
    data = name.encode(codec)
    image = create_topogram(SpecificCharacterSet=declared.split("\\"), PatientName="N" * len(data))
    source = read_dicom(encode_dicom_file(image).replace(b"N" * len(data), data, 1))
    for report in read_reports(make_report_input(source=source)):
        assert str(report.PatientName) == name


@pytest.mark.parametrize(
    ("declared", "expected"),
    [(("NO", "NO"), "NO"), (("NO", "YES"), "YES"), (("NO", ""), None), (("YES", ""), "YES")],
)
def test_burned_in_annotation_follows_the_sources(declared, expected):
    source, other_source = (make_source(BurnedInAnnotation=value) for value in declared)
    _, capture = read_reports(
        make_report_input(source=source, others=[make_image(source=other_source)])
    )
    assert capture.get("BurnedInAnnotation") == expected
