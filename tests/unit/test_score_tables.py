"""Parsing of another model's score table."""

from pathlib import Path

import pytest

from toponode_model.datasets.dataset_manifest import Example
from toponode_model.enums import Label, View
from toponode_model.errors import DatasetError
from toponode_model.evaluation.score_table import read_scores

EXAMPLES = [
    Example(patient_id, Path("/data") / file_name, View.FRONTAL, Label.NONE)
    for patient_id, file_name in (("007", "a/1.dcm"), ("007", "a/2.dcm"), ("B", "b/1.dcm"))
]


def parse_table(directory, table_text):
    table_path = directory / "scores.csv"
    table_path.write_text(table_text)
    return read_scores(table_path, EXAMPLES)


@pytest.mark.parametrize(
    "table_text",
    [
        pytest.param("patient,score\n007,0.25\nB,0.9\n", id="plain"),
        pytest.param(
            "Run 3\n\nPatient ID;Probability\n7;0,25\n;\nb;0,9\n", id="title and decimal comma"
        ),
        pytest.param(",subject,label,y_prob\n0,7.0,0,2.5e-1\n1,B,1,.9\n", id="pandas export"),
        pytest.param("MRN\tp\n007\t25 %\nB\t90%\n", id="percentages"),
        pytest.param("patient,score\n007,0.1\n007,0.25\nB,0.9\n", id="highest of several rows"),
        pytest.param("file,score\na/1.dcm,0.25\n2.dcm,0.25\nC:\\x\\B\\1.DCM,0.9\n", id="paths"),
        pytest.param(
            "patient,image,score\n007,1,0.25\n007,2,0.25\nB,1,0.9\n", id="patient and file stem"
        ),
    ],
)
def test_read_scores_accepts_table_format(tmp_path, table_text):
    scores = parse_table(tmp_path, table_text)

    assert [scores[example] for example in EXAMPLES] == [0.25, 0.25, 0.9]


def test_read_scores_distinguishes_missing_score_from_missing_row(tmp_path):
    scores = parse_table(tmp_path, "file,score\na/1.dcm,NaN\nb/1.dcm,-3\n")

    assert scores == {EXAMPLES[0]: None, EXAMPLES[2]: -3}


@pytest.mark.parametrize(
    ("table_text", "expected_message"),
    [
        ("patient,score\n", "no rows"),
        ("patient,weight\n007,1\n", "'score'"),
        ("patient,score\n007,high\n", "row 2: the score 'high'"),
        ("patient,score\nC,1\n", "row 2"),
        ("patient,score\n,1\n", "row 2: the row has neither a file nor a patient"),
        ("file,score\n3.dcm,1\n", "row 2: the data set has no file '3.dcm'"),
        ("file,score\n1.dcm,1\n", "row 2: several files match '1.dcm'"),
        ("file,score\n2.dcm,1\n2.dcm,0\n", "row 3: row 2 gives"),
        ("patient,file,score\nB,2.dcm,1\n", "belongs to another patient"),
    ],
)
def test_read_scores_rejects_invalid_table(tmp_path, table_text, expected_message):
    with pytest.raises(DatasetError, match=expected_message):
        parse_table(tmp_path, table_text)
