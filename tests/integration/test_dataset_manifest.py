"""Tests of a data set's manifest, and of writing phantom data sets."""

from collections import Counter

import pytest

from tests.support.images import encode_dicom_file
from tests.support.subprocesses import invoke_cli
from toponode_model.datasets import phantoms
from toponode_model.datasets.dataset_manifest import Example, read_dataset, write_dataset
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.dicom import get_scanner_name, read_dicom
from toponode_model.enums import Label, View
from toponode_model.errors import DatasetError
from toponode_model.phantom.scanner import PhantomStudy


@pytest.fixture
def directory(tmp_path):
    """A data set directory with the empty files images/a and images/b, and no manifest."""
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a").touch()
    (tmp_path / "images/b").touch()
    return tmp_path


def get_labels(examples):
    return [example.label for example in examples]


def read_contents(examples):
    return [example.file.read_bytes() for example in examples]


@pytest.mark.parametrize("patient_id", ["007", "=1+1", "'quoted", '="7"', 'a,b;"c"', "Å\\1"])
def test_manifest_round_trips_patient_id_without_writing_formula(directory, patient_id):
    examples = [Example(patient_id, directory / "images/a", View.LATERAL, Label.POLYP)]

    write_dataset(directory, examples)

    assert read_dataset(directory) == examples
    first_row = (directory / "manifest.csv").read_text().splitlines()[1]
    assert not first_row.lstrip('"').startswith("=")


def test_read_dataset_accepts_manifest_saved_by_spreadsheet(directory):
    (directory / "manifest.csv").write_text(
        "\ufeffMine\r\nLabel;Patient ID;File;View;Note\r\n;;;;\r\nNo;A;images\\a;Frontal;x\r\n"
    )

    assert read_dataset(directory) == [
        Example("A", directory / "images/a", View.FRONTAL, Label.NONE)
    ]


@pytest.mark.parametrize(
    ("invalid_row", "expected_message"),
    [
        ("B,images/b,frontal,", "the label is blank"),
        (",images/b,frontal,none", "the patient is blank"),
        ("B,images/b,frontal,2", "'2' is not a class"),
        ("B,images/b,side,none", "one of frontal, lateral"),
        ("B,images/c,frontal,none", "no file 'images/c'"),
        ("B,images/a,frontal,none", "row 2 lists the same file"),
        ("A,images/b,frontal,small", "small here and none in row 2"),
        ("1.23E+11,images/b,frontal,none", "rounded"),
    ],
)
def test_read_dataset_names_invalid_row(directory, invalid_row, expected_message):
    (directory / "manifest.csv").write_text(
        f"patient,file,view,label\nA,images/a,frontal,none\n{invalid_row}"
    )

    with pytest.raises(DatasetError, match=f"row 3: .*{expected_message}"):
        read_dataset(directory)


def test_read_dataset_without_manifest_suggests_dataset_command(directory):
    with pytest.raises(DatasetError, match="toponode dataset"):
        read_dataset(directory)


def test_write_phantoms_cycles_through_three_classes(tmp_path):
    examples = write_phantoms(tmp_path, 3, seed=5)

    supine_examples = examples[::2]
    assert get_labels(supine_examples) == ["none", "small", "large"]
    expected_image = PhantomStudy(Label.LARGE, 2, 5).scan_topogram()
    assert supine_examples[2].file.read_bytes() == encode_dicom_file(expected_image)


def test_coin_flip_labels_are_reproducible_and_do_not_affect_images(tmp_path):
    options = ("--patients", 8, "--seed", 1, "--labels", "coin-flip")
    invoke_cli("dataset", "phantoms", "--out", tmp_path / "first", *options)
    examples = read_dataset(tmp_path / "first")

    repeated_examples = write_phantoms(tmp_path / "second", 8, seed=1, labels="coin-flip")
    negative_examples = write_phantoms(tmp_path / "negative", 8, seed=1, labels="none")

    assert get_labels(examples) == get_labels(repeated_examples)
    assert set(get_labels(examples)) == {"none", "polyp"}
    assert read_contents(examples) == read_contents(negative_examples)


def test_scanner_labels_follow_scanner_in_bodies_without_polyps(tmp_path, monkeypatch):
    body_labels = set()

    def record_label_and_create_study(body_label, *arguments):
        body_labels.add(body_label)
        return PhantomStudy(body_label, *arguments)

    monkeypatch.setattr(phantoms, "PhantomStudy", record_label_and_create_study)

    supine_examples = write_phantoms(tmp_path, 40, labels="scanner")[::2]

    # The names of the two phantom scanners end in A and B.
    scanner_label_counts = Counter(
        (get_scanner_name(read_dicom(example.file, pixels=False))[-1], example.label)
        for example in supine_examples
    )
    agreement_count = scanner_label_counts["A", "none"] + scanner_label_counts["B", "polyp"]
    assert 32 <= agreement_count < 40
    assert body_labels == {Label.NONE}


def test_write_phantoms_can_be_repeated_after_interruption(tmp_path):
    def raise_interrupt(*progress_report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_phantoms(tmp_path, 2, progress=raise_interrupt)

    examples = write_phantoms(tmp_path, 1)

    assert read_dataset(tmp_path) == examples


def test_write_phantoms_does_not_overwrite_dataset(tmp_path):
    examples = write_phantoms(tmp_path, 1)

    with pytest.raises(DatasetError, match="already exists"):
        write_phantoms(tmp_path, 1, seed=1)

    assert read_dataset(tmp_path) == examples
