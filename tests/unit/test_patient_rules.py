"""The rules that match patients, and that correct a study's patient details."""

from dataclasses import replace

import pytest

from tests.support.row_factories import FIXED_TIME
from toponode_db.patient_identity import PatientIdentifier
from toponode_db.records import Study
from toponode_db.row_types import StudyRow
from toponode_db.rules.patient_details import compute_detail_digests, decide_patient_details

STORED_STUDY = Study("CT", "1.1", patient_id="P", patient_name="Doe^Jo", accession_number="A1")
STUDY_ROW = StudyRow(
    id=1,
    study=STORED_STUDY,
    topogram_count=1,
    repeat_count=0,
    other_object_count=0,
    last_seen_at=FIXED_TIME,
    former_detail_digests=compute_detail_digests(replace(STORED_STUDY, patient_name="Former^Jo")),
    merged_into=None,
    version=1,
    due_at=None,
    wait_from=None,
    attempt_count=0,
    lease_holder=None,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("P", ("P", "")), ("P^^^", ("P", "")), ("P^^^NORTH", ("P", "NORTH")), ("P^1", ("P^1", ""))],
)
def test_patient_identifier_parses_optional_issuer(text, expected):
    assert PatientIdentifier.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("P", True), ("P^^^NORTH", True), ("P^^^SOUTH", False), ("P^^^", False), ("p", False)],
)
def test_patient_identifier_matches_id_with_or_without_issuer(text, expected):
    assert PatientIdentifier("P", "NORTH").matches(text) is expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (("P", "", "Doe^Jo"), ("P", "", "Roe^Al"), True),
        (("P", "", "Doe^Jo"), ("Q", "", "Doe^Jo"), False),
        (("P", "NORTH", ""), ("P", "", ""), True),
        (("P", "NORTH", ""), ("P", "SOUTH", ""), False),
        (("", "", "Doe^Jo"), ("", "", "DOE^JO^^"), True),
        (("", "", "Doe^Jo"), ("", "", "Roe^Al"), False),
    ],
)
def test_has_same_patient_compares_names_only_without_id(first, second, expected):
    first_study, second_study = (
        Study("CT", patient_id=patient_id, issuer_of_patient_id=issuer, patient_name=name)
        for patient_id, issuer, name in (first, second)
    )

    assert first_study.has_same_patient(second_study) is expected
    assert second_study.has_same_patient(first_study) is expected


@pytest.mark.parametrize(
    ("received_fields", "expected_columns"),
    [
        ({"patient_name": "Roe^Jo"}, ("patient_name",)),
        ({"accession_number": "A2"}, ("accession_number",)),
        ({"patient_name": "Roe", "accession_number": "A2"}, ("patient_name", "accession_number")),
        ({"issuer_of_patient_id": "NORTH"}, ()),
    ],
)
def test_patient_details_adopt_new_values(received_fields, expected_columns):
    received = replace(STORED_STUDY, **received_fields)

    decision = decide_patient_details(STUDY_ROW, received)

    assert decision.study == received
    assert decision.corrected_columns == expected_columns
    assert len(decision.replaced_digests) == len(expected_columns)
    assert decision.replaced_digests <= compute_detail_digests(STORED_STUDY)


IGNORED_DETAILS = {
    "empty": {"patient_name": "", "accession_number": ""},
    "undecodable": {"patient_name": "D\N{REPLACEMENT CHARACTER}e^Jo"},
    "padded": {"patient_name": "Doe^Jo^^ "},
    "corrected before": {"patient_name": "Former^Jo"},
    "merged patient": {"patient_id": "OLD", "patient_name": "Old", "issuer_of_patient_id": "SOUTH"},
}


@pytest.mark.parametrize("received_fields", IGNORED_DETAILS.values(), ids=IGNORED_DETAILS)
def test_patient_details_ignore_unreliable_values(received_fields):
    decision = decide_patient_details(STUDY_ROW, replace(STORED_STUDY, **received_fields))

    assert decision.study == STORED_STUDY
    assert decision.corrected_columns == ()
