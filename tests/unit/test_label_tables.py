"""Tests of parsing label tables, with varied CSV dialects, label spellings, sizes and IDs."""

import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.workbooks import build_workbook
from toponode_model.datasets.labels import (
    LABEL_CONFLICT,
    POLYP_TOO_SMALL,
    Unresolved,
    combine_labels,
    parse_label,
)
from toponode_model.datasets.site.identifiers import IdResolver
from toponode_model.datasets.site.label_table import read_label_table
from toponode_model.enums import Label
from toponode_model.errors import DatasetError


@pytest.fixture
def parse_table(tmp_path):
    """A function that saves a table, and returns each parsed row as (ID, ..., label)."""

    def save_and_parse(content, file_name="labels.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(*row.ids.values(), row.label) for row in read_label_table(path)]

    return save_and_parse


@pytest.mark.parametrize(
    "content",
    [
        "patient,label\n007,none\nB,large\n",
        "\ufeffPatient ID;LABEL\r\n007;None\r\n;\r\n\r\nB;LARGE\r\n",
        "Polyps, by patient\n\nMRN\tResult\tNote\n007\tno polyp\ta, b\nB\t>= 10 mm\n",
        'sep=;\n"Label";"patient_id"\n"negative";"007"\n"12,5 mm";"B"',
        'ID, Patient, Polyp?, Size (mm)\n1, ="007", no, -\n2, B, yes, 10\n',
        "Patient,Patient ID,Diameter\nPhantom^1,007,0.0E+00\nPhantom^2,B\0,１２\n",
        "id|polyp size [cm]\r'007|0\rid|polyp size [cm]\rB|1.2\r",
    ],
)
def test_label_table_is_parsed_in_any_csv_dialect(parse_table, content):
    assert parse_table(content) == [("007", "none"), ("B", "large")]


def test_label_table_is_read_from_sheet_with_header(parse_table):
    rows = [["Review"], [], [None, "Accession No.", "Polyp"], [None, 123, True], [None, "007", 0]]
    content = build_workbook([["Notes"]], rows)

    assert parse_table(content, "labels.XLSX") == [("123", "polyp"), ("007", "none")]


@pytest.mark.parametrize(
    ("expected_label", "spellings"),
    [
        ("none", "none|No|0|0.0|FALSE|negative|no polyp|No_Polyps|polyp not found|0 mm"),
        ("polyp", "polyp|YES|1|true|Positive|polyp found|≥6 mm|6-12 mm"),
        ("small", "Small|small_polyps|6-9 mm|6–9mm|6 to 9 mm|6-to-9-mm-polyps|6 mm|9,5 mm|0.8 cm"),
        ("large", "large|10 mm|>=10mm|≥ 10 mm|> 10 mm|10+ mm|10 mm or more|1 cm"),
    ],
)
def test_parse_label_accepts_common_spellings(expected_label, spellings):
    for spelling in spellings.split("|"):
        assert parse_label(spelling) == expected_label, spelling


@pytest.mark.parametrize(
    "text", ["4 mm", "5.9mm", "<10 mm", "5-9 mm", "polyp?", "maybe", "6-9", "-1", "1-mm", "+"]
)
def test_parse_label_does_not_guess_unclear_label(text):
    assert isinstance(parse_label(text), Unresolved)


@pytest.mark.parametrize("text", ["3\n4 mm", "6, 12 mm", "999 mm", "Not found"])
def test_parse_label_rejects_size_lists_and_missing_value_codes(text):
    assert isinstance(parse_label(text), Unresolved)


def test_label_table_tolerates_other_encoding_in_unused_column(parse_table):
    content = "patient,note,label\nA,Prüfung,no\n".encode("cp1252")

    assert parse_table(content) == [("A", "none")]


def test_label_table_gives_no_label_for_blank_cell(parse_table):
    rows = parse_table("patient,size mm\nA,\nB,n/a\nC\n")

    assert rows == [("A", None), ("B", None), ("C", None)]


@pytest.mark.parametrize("cells", ["no,12", "yes,0", "small,12", "yes,4", "maybe,12", "yes,big"])
def test_label_table_does_not_let_size_override_label(parse_table, cells):
    ((_, label),) = parse_table(f"patient,label,size\nA,{cells}\n")

    assert isinstance(label, Unresolved)


@pytest.mark.parametrize(
    ("labels", "expected_label"),
    [
        ([Label.SMALL, POLYP_TOO_SMALL, Label.LARGE], Label.LARGE),
        ([Label.SMALL, Label.POLYP], Label.POLYP),
    ],
)
def test_combine_labels_returns_largest_polyp(labels, expected_label):
    assert combine_labels(labels) is expected_label


@pytest.mark.parametrize("polyp_label", [Label.SMALL, POLYP_TOO_SMALL])
def test_combine_labels_reports_conflict_between_none_and_polyp(polyp_label):
    assert combine_labels([Label.NONE, polyp_label]) == LABEL_CONFLICT


@pytest.mark.parametrize(
    ("content", "file_name", "expected_message"),
    [
        ("patient,label\nA,0\n\nB,2\n", "a.csv", "row 4: the label '2'.*Write none"),
        ("A,none\n", "a.csv", "no header row.*'patient ID'"),
        ("", "a.csv", "no header row"),
        ("patient,label\n", "a.csv", "no rows"),
        ("patient,polyp,result\nA,yes,no\n", "a.csv", "'polyp' and 'result'"),
        ("patient,size mm\nA,9,5\n", "a.csv", "row 2: there are more cells"),
        ('patient,label,note\nA,no,"x\nB,yes,\n', "a.csv", "row 2: a quotation mark"),
        ("patient,label\nA,no\n".encode("utf-16"), "a.csv", "CSV UTF-8"),
        ("patient,size mm\nA,7\n,14\n", "a.csv", "row 3: the label has no patient"),
        ("ID,case,label\n1,B,no\n2,C,no\n3,A,yes", "a.csv", "appears to contain row numbers"),
        ("patient,label\nA,no\n", "a.xlsx", "not a workbook"),
        (
            build_workbook([["patient", "label"]], [["patient", "label"]]),
            "a.xlsx",
            "could each be the table",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_ambiguous_label_table_raises_error_with_location(
    parse_table, content, file_name, expected_message
):
    with pytest.raises(DatasetError, match=expected_message):
        parse_table(content, file_name)


@pytest.mark.parametrize(
    ("image_ids", "table_ids", "expected_ids"),
    [
        (["007"], ["7"], ["007"]),
        (["007", "ab"], ["7.0", "AB"], ["007", "ab"]),
        (["7", "007"], ["7", "007"], ["7", "007"]),
        (["7", "007"], ["007"], ["007"]),
        (["7", "007"], ["7"], [None]),
        (["07", "007"], ["7"], [None]),
        (["007"], ["7", "007"], [None, "007"]),
        (["ab", "AB"], ["ab", "Ab"], ["ab", None]),
        (["1.2.30", "123456789012"], ["1.2.3", "1.23457E+11"], [None, None]),
    ],
)
def test_id_resolver_matches_altered_id_only_if_unambiguous(image_ids, table_ids, expected_ids):
    resolver = IdResolver("patient", image_ids, table_ids)

    results = [resolver.resolve_id(table_id) for table_id in table_ids]

    assert [
        None if isinstance(result, Unresolved) else result for result in results
    ] == expected_ids


@settings(max_examples=100)
@given(
    rows=st.lists(
        st.tuples(st.text('0123Aé,;|."', min_size=1), st.sampled_from(Label)), min_size=1
    ),
    delimiter=st.sampled_from(",;\t"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    preamble=st.sampled_from(["", "\ufeff", "Labels; final, really\n\n"]),
    change_case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_label_table_round_trips_through_csv(
    parse_table, rows, delimiter, line_terminator, preamble, change_case
):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator=line_terminator)
    writer.writerow([change_case("label"), change_case("patient id")])
    writer.writerows((change_case(label), patient_id) for patient_id, label in rows)

    assert parse_table(preamble + stream.getvalue()) == rows


@settings(max_examples=150)
@given(
    text=st.text('019٣², ;.-<≥+"\n\r\0mcno') | st.text(), heading=st.sampled_from(["label", "size"])
)
def test_label_table_raises_only_dataset_error_for_arbitrary_text(parse_table, text, heading):
    with suppress(DatasetError):
        parse_table(f"patient,{heading}\nA,{text}")


@pytest.mark.parametrize(
    ("headings", "cells", "expected_label"),
    [
        ("label;Polyp 1 size (mm);Polyp 2 size (mm)", "polyp;7;15", "large"),
        ("label;Polyp 1 size (mm);Polyp 2 size (mm)", "none;;", "none"),
        ("size mm;second polyp mm", "7;15", "large"),
        ("Size #1;Size #2;3rd lesion (mm)", "4;8;0", "small"),
        ("size 1;size 2", "0;0", "none"),
        ("size 1;size 2", ";0", None),
        ("size mm;Other lesions", "0;yes", "none"),
        ("label;Other polyps;Polyps 6 mm", "polyp;no;1", "polyp"),
        ("size cm;Diameter of polyp 2 [cm]", "0,7;1,2", "large"),
        ("size mm;Polyps ≥ 6 mm;Polyps 10 mm;Polyp 2 location", "7;12;12;sigmoid", "small"),
        ("size mm", "8 x 6", "small"),
        ("size mm", "4×12×6 mm", "large"),
        ("size mm", "0.6 cm x 1.1 cm", "large"),
        ("size mm", "~12", "large"),
        ("size mm", "approx. 7,50", "small"),
    ],
)
def test_label_table_uses_longest_dimension_of_largest_polyp(
    parse_table, headings, cells, expected_label
):
    assert parse_table(f"patient;{headings}\nA;{cells}\n") == [("A", expected_label)]


@pytest.mark.parametrize("size_text", [">5", "7,12", "2 x 0.8 cm", "1 cm x 8 mm"])
def test_label_table_does_not_guess_ambiguous_size(parse_table, size_text):
    ((_, label),) = parse_table(f"patient;size mm\nA;{size_text}\n")

    assert isinstance(label, Unresolved)
