"""Tests the patient and study attributes of the reports, including those of malformed sources."""

import logging
from io import BytesIO

import pytest
from pydicom import dcmread

from tests.support.report_factories import (
    NAMES_BY_SCRIPT,
    encode_raw_sequence,
    make_report_input,
    make_source,
    make_source_in_script,
    read_reports,
)
from toponode.reports.build import build_reports
from toponode.reports.report_reader import extract_sr_text
from toponode_model.errors import ImageError

# pydicom warns as it reads the malformed sources.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEIDENTIFICATION_CODE = {
    "CodeValue": "113100",
    "CodingSchemeDesignator": "DCM",
    "CodeMeaning": "Basic Profile",
}


def read_reports_for_source(**changes):
    return read_reports(make_report_input(source=make_source(**changes)))


def test_reports_copy_patient_and_study_attributes():
    source = make_source()
    keywords = [
        *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
        *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "StudyDescription"),
        *("AccessionNumber", "ReferringPhysicianName"),
    ]
    for report in read_reports_for_source():
        assert [report[key] for key in keywords] == [source[key] for key in keywords]


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("PatientSex", "male", "M"),
        ("PatientSex", "U", ""),
        ("PatientSex", None, ""),
        ("StudyDate", "1999.05.24", "19990524"),
        ("StudyDate", "03/04/1999", ""),
        ("PatientBirthDate", "19990231", ""),
        ("StudyTime", "11:42:21", "114221"),
        ("StudyTime", "noon", ""),
        ("PatientAge", "45y", "045Y"),
        ("PatientAge", "45", None),
        ("PatientWeight", "70.50", 70.5),
        ("PatientWeight", "abc", None),
        ("StudyDescription", "x" * 80, "x" * 64),
        ("StudyDescription", "CT\\colon\r\nprone", "CT/colon prone"),
        ("PatientName", "Test^One\\Test^Two", "Test^One"),
        ("PatientName", "A^B^C^D^E^F", "A^B^C^D^E F"),
        ("ProcedureCodeSequence", b"not a sequence", None),
        ("ProcedureCodeSequence", encode_raw_sequence({"CodeValue": "1"}), None),
        ("PatientIdentityRemoved", "YES", None),
    ],
)
def test_malformed_value_is_repaired_or_omitted(keyword, value, expected):
    assert [report.get(keyword) for report in read_reports_for_source(**{keyword: value})] == [
        expected
    ] * 2


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("PatientID", "x" * 70),
        ("AccessionNumber", "longer-than-sixteen-characters"),
        ("StudyInstanceUID", "2.25.007"),
    ],
)
def test_invalid_identifier_is_kept(keyword, value):
    assert [report.get(keyword) for report in read_reports_for_source(**{keyword: value})] == [
        value
    ] * 2


def test_reports_keep_issuers_and_deidentification_method():
    for report in read_reports_for_source(
        IssuerOfAccessionNumberSequence=encode_raw_sequence({"LocalNamespaceEntityID": "TEST-RIS"}),
        IssuerOfPatientIDQualifiersSequence=encode_raw_sequence(
            {"UniversalEntityID": "2.25.9", "UniversalEntityIDType": "ISO"}
        ),
        PatientIdentityRemoved="YES",
        DeidentificationMethodCodeSequence=encode_raw_sequence(DEIDENTIFICATION_CODE),
    ):
        assert report.IssuerOfAccessionNumberSequence[0].LocalNamespaceEntityID == "TEST-RIS"
        assert report.IssuerOfPatientIDQualifiersSequence[0].UniversalEntityID == "2.25.9"
        assert report.PatientIdentityRemoved == "YES"
        assert report.DeidentificationMethodCodeSequence[0].CodeValue == "113100"


@pytest.mark.parametrize("script", NAMES_BY_SCRIPT)
def test_patient_name_is_kept_in_any_script(script):
    for report in read_reports(make_report_input(source=make_source_in_script(script))):
        assert str(report.PatientName) == NAMES_BY_SCRIPT[script][2]


def test_single_byte_patient_name_keeps_its_bytes():
    name = ("Тест" * 7 + "^" + "Пациент" * 4).encode("iso8859_5")
    source = make_source(SpecificCharacterSet="ISO_IR 144", PatientName=name)
    assert all(name in report.data for report in build_reports(make_report_input(source=source)))


@pytest.mark.parametrize("character_set", [None, "ISO IR 100", "NONSENSE"])
def test_name_with_invalid_character_set_is_read_as_latin_1(character_set):
    name = "Prüfung^Test"
    reports = read_reports_for_source(
        SpecificCharacterSet=character_set, PatientName=name.encode("latin_1")
    )
    assert [report.PatientName for report in reports] == [name] * 2


def test_text_outside_source_character_set_is_kept():
    sr, _ = read_reports(
        make_report_input(reason="Length ≤ 9 mm.", source=make_source_in_script("cyrillic"))
    )
    assert "Length ≤ 9 mm." in extract_sr_text(sr)
    assert sr.PatientName == NAMES_BY_SCRIPT["cyrillic"][2]


@pytest.mark.parametrize("keyword", ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"])
@pytest.mark.parametrize("uid", [None, "", "../../x", "1.2\\1.3", "1" * 65])
def test_source_without_valid_uid_raises_image_error(keyword, uid):
    with pytest.raises(ImageError, match=r"Instance UID is .* Send the scanner's original"):
        read_reports_for_source(**{keyword: uid})


def test_build_reports_does_not_modify_source():
    def write_and_read(dataset):
        stream = BytesIO()
        dataset.save_as(stream)
        return dcmread(BytesIO(stream.getvalue()), force=True)

    malformed_values = {"PatientSex": "male", "StudyDate": "1999.05.24", "StudyID": None}
    source = make_source(**malformed_values)
    build_reports(make_report_input(source=source))
    assert write_and_read(source) == write_and_read(make_source(**malformed_values))


@pytest.mark.parametrize("name", [b"Secret", b"Secret" * 20, b"Secret^\xff\x1b=a=b=c"])
def test_warnings_and_logs_contain_no_patient_name(name, caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    source = make_source(
        SpecificCharacterSet="ISO_IR 192", PatientName=name, ReferringPhysicianName=name
    )
    build_reports(make_report_input(source=source))
    assert "Secret" not in caplog.text + str([str(warning.message) for warning in recwarn])
