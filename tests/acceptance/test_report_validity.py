"""Tests that independent validators find no error in the reports."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.uid import ComprehensiveSRStorage

from tests.support.report_factories import (
    build_rejection_note_for_source,
    encode_raw_sequence,
    make_manifest,
    make_report_input,
    make_source,
    make_source_in_script,
    make_supine_image,
    read_reports,
)
from tests.support.validators import collect_validation_errors, run_dciodvfy, run_dsrdump
from toponode.reports.build import build_reports, build_withdrawal_reports
from toponode.reports.report_input import Revision
from toponode_db.records import Report
from toponode_model.dicom import read_dicom
from toponode_model.topogram import read_topogram

# pydicom warns as it reads the malformed sources.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_reports(report_input, output_directory):
    paths = output_directory / "sr.dcm", output_directory / "sc.dcm"
    for path, report in zip(paths, build_reports(report_input), strict=True):
        path.write_bytes(report.data)
    return paths


def collect_header_errors(report_input, output_directory):
    """Validate both reports without PixelMed, which is slow and checks only the content tree."""
    sr, sc = write_reports(report_input, output_directory)
    return run_dciodvfy(sr) + run_dsrdump(sr) + run_dciodvfy(sc)


@pytest.mark.parametrize(
    ("script", "score", "classes", "reason"),
    [
        ("latin-1", 0.9, 2, None),
        ("cyrillic", 0.1, 2, None),
        ("japanese-iso-2022", 0.9, 3, None),
        ("japanese-utf-8", 0.1, 3, None),
        ("latin-1", 0.9, 3, "The image is blank."),
    ],
)
@pytest.mark.slow
def test_reports_are_valid_for_every_kind_of_result(script, score, classes, reason, tmp_path):
    report_input = make_report_input(
        score,
        classes,
        reason=reason,
        source=make_source_in_script(script),
        manifest=make_manifest(classes, validated=classes == 3),
        others=[make_supine_image(score, classes)],
        earlier_reports=[Report("sr", ComprehensiveSRStorage, "2.25.8", "2.25.9", b"")],
    )
    assert [collect_validation_errors(path) for path in write_reports(report_input, tmp_path)] == [
        [],
        [],
    ]


@pytest.mark.slow
def test_rejection_note_and_withdrawal_notice_are_valid(tmp_path):
    source = make_source(RequestedProcedureID="RP-1", TimezoneOffsetFromUTC="+0900")
    reports = build_reports(make_report_input(0.1, source=source))
    notice = build_withdrawal_reports(Revision(header=source, number=2, earlier_reports=reports))

    for report in (*reports, build_rejection_note_for_source(source, reports), *notice):
        path = tmp_path / f"{report.kind}.dcm"
        path.write_bytes(report.data)
        assert collect_validation_errors(path) == [], report.kind


@pytest.mark.slow
def test_each_validator_detects_invalid_report(tmp_path):
    sr, _ = read_reports(make_report_input())
    del sr.Modality
    for item in sr.ContentSequence[1].ContentSequence[0].ContentSequence:
        item.pop("TextValue", None)
    del sr.ContentSequence[2:]
    sr.save_as(tmp_path / "broken.dcm")
    tools = {error.split(":")[0] for error in collect_validation_errors(tmp_path / "broken.dcm")}
    assert tools == {"dciodvfy", "dsrdump", "PixelMed"}


@pytest.mark.skipif("TOPONODE_SAMPLES" not in os.environ, reason="TOPONODE_SAMPLES is not set")
def test_reports_on_real_topograms_are_valid(tmp_path):
    errors = {}
    for path in Path(os.environ["TOPONODE_SAMPLES"]).glob("topograms/*.dcm"):
        source = read_dicom(path)
        report_input = make_report_input(classes=3, source=source, topogram=read_topogram(source))
        errors[path.name] = collect_header_errors(report_input, tmp_path)
    assert errors
    assert errors == {name: [] for name in errors}


MALFORMED_VALUES = [
    *(None, "", "U", "male", "YES", "ISO", "abc"),
    *("45", "0", "-1", "1e999", "nan", "^^^^^^", "===="),
    *("1999.05.24", "19991345", "00000000", "11:42:21", "246060", "a\\b", "a\tb\x00c\x1b"),
    "x" * 90,
]
VALUE_STRATEGY = st.sampled_from(MALFORMED_VALUES) | st.binary(max_size=20)
DESCRIPTION_STRATEGY = VALUE_STRATEGY | st.text(max_size=90)
SEQUENCE_ITEM_STRATEGY = st.fixed_dictionaries(
    {"CodeValue": st.sampled_from(["1", "x" * 20, None]), "CodeMeaning": DESCRIPTION_STRATEGY},
    optional={
        "CodingSchemeDesignator": st.just("99TEST"),
        "LocalNamespaceEntityID": VALUE_STRATEGY,
        "UniversalEntityID": VALUE_STRATEGY,
        "UniversalEntityIDType": VALUE_STRATEGY,
    },
)
SEQUENCE_STRATEGY = VALUE_STRATEGY | st.lists(SEQUENCE_ITEM_STRATEGY, max_size=2).map(
    lambda items: encode_raw_sequence(*items)
)
CHARACTER_SETS = [
    *(None, "ISO_IR 100", "ISO_IR 144", "ISO_IR 127", "ISO_IR 192", "GB18030", "\\ISO 2022 IR 87"),
    *("ISO IR 100", "ISO_IR192", "UTF-8", "NONSENSE", "ISO_IR 192\\ISO_IR 100"),
]
HEADER_STRATEGY = st.fixed_dictionaries(
    {
        "SpecificCharacterSet": st.sampled_from(CHARACTER_SETS),
        "StudyDescription": DESCRIPTION_STRATEGY,
    },
    optional={
        **dict.fromkeys(["PatientID", "AccessionNumber"], st.none()),
        **dict.fromkeys(
            ["PatientName", "ReferringPhysicianName", "IssuerOfPatientID"], VALUE_STRATEGY
        ),
        **dict.fromkeys(
            ["PatientBirthDate", "StudyDate", "StudyTime", "AcquisitionTime"], VALUE_STRATEGY
        ),
        **dict.fromkeys(
            ["PatientSex", "PatientAge", "PatientSize", "PatientWeight"], VALUE_STRATEGY
        ),
        **dict.fromkeys(["StudyID", "PatientPosition", "ImageType"], VALUE_STRATEGY),
        "PatientIdentityRemoved": st.just("YES") | VALUE_STRATEGY,
        "DeidentificationMethod": DESCRIPTION_STRATEGY,
        "DeidentificationMethodCodeSequence": SEQUENCE_STRATEGY,
        "ProcedureCodeSequence": SEQUENCE_STRATEGY,
        "IssuerOfAccessionNumberSequence": SEQUENCE_STRATEGY,
        "IssuerOfPatientIDQualifiersSequence": SEQUENCE_STRATEGY,
    },
)


def has_undefined_iso_8859_bytes(report):
    """Detect bytes 0x80 to 0x9F, which reports keep because they may be undeclared UTF-8."""
    values = (str(element.value) for element in report.iterall() if element.VR != "SQ")
    return report.SpecificCharacterSet != "ISO_IR 192" and re.search("[\x80-\x9f]", "".join(values))


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(header=HEADER_STRATEGY)
@pytest.mark.slow
def test_reports_are_valid_despite_malformed_attributes(header, tmp_path):
    errors = collect_header_errors(make_report_input(source=make_source(**header)), tmp_path)
    assume(not has_undefined_iso_8859_bytes(dcmread(tmp_path / "sr.dcm")))
    assert errors == []


@pytest.mark.slow
def test_reports_are_valid_after_retention_removes_every_image(tmp_path):
    report_input = make_report_input()
    input_without_images = replace(
        report_input, images=[replace(image, image=None) for image in report_input.images]
    )
    assert [
        collect_validation_errors(path) for path in write_reports(input_without_images, tmp_path)
    ] == [[], []]
