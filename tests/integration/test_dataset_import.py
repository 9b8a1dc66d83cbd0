"""Tests of `toponode dataset import`, which builds a data set from a site's own studies."""

import json

import pytest

from tests.support.images import (
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
    encode_dicom_file,
    save_dicom_file,
)
from tests.support.subprocesses import invoke_cli, invoke_cli_json
from toponode_model.datasets.dataset_manifest import read_dataset
from toponode_model.datasets.site.importer import import_site
from toponode_model.enums import View
from toponode_model.errors import DatasetError

FRONTAL_IMAGE = create_topogram(ProtocolName="", RequestedProcedureDescription="")


class SiteExport:
    """A directory of exported DICOM files, with paths for a label table and for the output."""

    def __init__(self, parent_directory):
        self.source_directory = parent_directory / "export"
        self.output_directory = parent_directory / "out"
        self.table_path = parent_directory / "labels.csv"
        self._image_count = 0

    def add_image(self, patient_id, subdirectory="", image=FRONTAL_IMAGE, **attributes):
        """Save `image` in a new study, unless `attributes` sets the UID, and return its path."""
        self._image_count += 1
        uid = f"2.25.{self._image_count}"
        attributes = {"SOPInstanceUID": uid, "StudyInstanceUID": uid} | attributes
        path = self.source_directory / subdirectory / f"IM{self._image_count}"
        return save_dicom_file(
            copy_with_attributes(image, PatientID=patient_id, **attributes), path
        )

    def import_with_table(self, table_content):
        self.table_path.write_text(table_content)
        return import_site(self.source_directory, self.output_directory, self.table_path)

    def import_class_directories(self):
        return import_site(self.source_directory, self.output_directory)

    def build_import_arguments(self):
        options = ["--out", self.output_directory, "--labels", self.table_path]
        return ["dataset", "import", self.source_directory, *options]


@pytest.fixture
def export(tmp_path):
    return SiteExport(tmp_path)


def get_patient_labels(summary):
    return {example.patient: example.label for example in summary.examples}


def get_exclusion_reasons(summary):
    """Return each reason by the excluded Patient ID, row number or path."""
    return {exclusion.identifier: exclusion.reason for exclusion in summary.exclusions}


def test_import_copies_labeled_topograms_privately_and_reports_exclusions(export):
    export.add_image("007", "a/b", StudyInstanceUID="2.25.100")
    export.add_image(
        "007",
        "a/b",
        create_phantom_study().scan_topogram(view=View.LATERAL),
        StudyInstanceUID="2.25.100",
    )
    export.add_image("007", "a/b", create_phantom_study().scan_slices(1)[0])
    for patient_id in ("=../x", "BOTH", "TINY", "UNLABELED"):
        export.add_image(patient_id)
    text_path = export.source_directory / "readme.txt"
    text_path.write_text("An export.")
    truncated_path = export.source_directory / "cut.dcm"
    truncated_path.write_bytes(encode_dicom_file(FRONTAL_IMAGE)[:-100])
    export.table_path.write_text(
        "Review\n\nPatient ID;Polyp\n7;no\n=../x;8 mm\nBOTH;yes\nBOTH;no\nTINY;4 mm\nGONE;yes\n"
    )

    output = invoke_cli_json(*export.build_import_arguments())

    examples = read_dataset(export.output_directory)
    assert {(example.patient, example.view, example.label) for example in examples} == {
        ("007", "frontal", "none"),
        ("007", "lateral", "none"),
        ("=../x", "frontal", "small"),
    }
    assert output["patients"] == {"none": 1, "small": 1, "large": 0}
    assert output["other_objects"] == 1
    for exclusion in output["left_out"]:
        assert exclusion.pop("reason")
    assert output["left_out"] == [
        {"patient": "BOTH", "sources": ["row 6", "row 7"]},
        {"patient": "TINY", "sources": ["row 8"]},
        {"patient": "UNLABELED", "sources": []},
        {"row": 9, "sources": ["GONE"]},
        {"file": str(truncated_path), "sources": []},
        {"file": str(text_path), "sources": []},
    ]
    for path in (export.output_directory, *export.output_directory.rglob("*")):
        assert path.stem.isalnum()
        assert path.stat().st_mode & 0o077 == 0


def test_import_without_usable_label_fails_and_writes_nothing(export):
    export.add_image("A")
    export.table_path.write_text("patient,label\nB,none\n")

    process = invoke_cli(*export.build_import_arguments(), "--json", expect_success=False)

    assert "no data set was written" in process.stderr
    assert json.loads(process.stdout)["images"] == 0
    assert not export.output_directory.exists()


def test_import_escapes_control_characters_in_printed_ids(export):
    export.add_image("A")
    export.table_path.write_text("patient,label\nB\x1b[2J,none\n")

    process = invoke_cli(*export.build_import_arguments(), expect_success=False)

    assert "row 2 (B\\x1b[2J)" in process.stdout
    assert "no data set was written" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "Pass a SOURCE directory, or --feedback"),
        (("export", "--feedback"), "--feedback cannot be combined"),
        (("--feedback", "--labels", "labels.csv"), "--feedback cannot be combined"),
    ],
)
def test_import_requires_either_source_or_feedback(tmp_path, arguments, expected_message):
    process = invoke_cli(
        "dataset", "import", "--out", "out", *arguments, cwd=tmp_path, expect_success=False
    )

    assert expected_message in process.stderr


@pytest.mark.parametrize("table", ["Accession,Label\n12,yes", "StudyInstanceUID,Label\n2.25.1,yes"])
def test_study_label_does_not_apply_to_other_studies_of_patient(export, table):
    export.add_image("A", AccessionNumber="0012")
    unlabeled_path = export.add_image("A", AccessionNumber="0013")

    summary = export.import_with_table(table)

    assert get_patient_labels(summary) == {"A": "polyp"}
    assert len(summary.examples) == 1
    assert "unlabeled" in get_exclusion_reasons(summary)[str(unlabeled_path)]


def test_patient_label_applies_to_all_studies_with_notes(export):
    export.add_image("A")
    export.add_image("A")

    summary = export.import_with_table("patient,size mm\nA,7\nA,12")

    assert get_patient_labels(summary) == {"A": "large"}
    size_note, study_note = summary.notes
    assert "several polyp sizes" in size_note
    assert "2 studies" in study_note


def test_rows_with_contradictory_ids_label_no_patient(export):
    for patient_id, accession_number in [
        ("A", "1"),
        ("B", "2"),
        ("C", "3"),
        ("D", "3"),
        ("E", "4"),
        ("E", "5"),
    ]:
        export.add_image(patient_id, AccessionNumber=accession_number)

    summary = export.import_with_table(
        "patient,accession,label\nA,2,no\n,3,no\nE,4,no\nE,5,yes\nZ,1,no"
    )

    assert not summary.examples
    reasons = get_exclusion_reasons(summary)
    assert "another patient" in reasons[2]
    assert "Several patients" in reasons[3]
    assert "conflict" in reasons["E"]
    assert "another patient" in reasons[6]


def test_import_skips_key_column_that_is_blank_in_all_images(export):
    export.add_image("A", AccessionNumber="")

    summary = export.import_with_table("patient,accession,label\nA,12,no")

    assert get_patient_labels(summary) == {"A": "none"}


def test_import_excludes_patient_id_of_several_issuers(export):
    export.add_image("A", IssuerOfPatientID="NORTH")
    export.add_image("A", IssuerOfPatientID="SOUTH")

    summary = export.import_with_table("patient,label\nA,no")

    assert not summary.examples
    assert "issuers" in get_exclusion_reasons(summary)["A"]


def test_import_reads_labels_from_directory_names(export, tmp_path):
    export.add_image("A", "No_Polyp/x")
    export.add_image("B", "6-9 mm")
    export.add_image("C", "../elsewhere")
    (export.source_directory / "LARGE").symlink_to(tmp_path / "elsewhere")
    export.add_image("UNRECOGNIZED", "unsure")
    export.add_image("TOP-LEVEL")
    export.add_image("CONFLICT", "No_Polyp", StudyInstanceUID="2.25.100")
    export.add_image("CONFLICT", "6-9 mm", StudyInstanceUID="2.25.100")

    summary = export.import_class_directories()

    assert get_patient_labels(summary) == {"A": "none", "B": "small", "C": "large"}
    assert get_exclusion_reasons(summary).keys() == {"UNRECOGNIZED", "TOP-LEVEL", "CONFLICT"}


@pytest.mark.parametrize("directory_names", [("0", "1", "2"), ("smith", "jones")])
def test_import_suggests_table_if_directories_are_not_classes(export, directory_names):
    for name in directory_names:
        export.add_image(patient_id=name, subdirectory=name)

    with pytest.raises(DatasetError, match="--labels TABLE"):
        export.import_class_directories()


def test_import_treats_each_study_without_patient_id_as_one_patient(export):
    export.add_image(None, "none", StudyInstanceUID="2.25.1")
    export.add_image(None, "none", StudyInstanceUID="2.25.1")
    export.add_image("", "none", StudyInstanceUID=None)
    export.add_image("", "none", StudyInstanceUID=None)

    summary = export.import_class_directories()

    assert len(get_patient_labels(summary)) == 3
    assert len(summary.examples) == 4


def test_import_excludes_duplicate_file(export):
    image_path = export.add_image("A", "none")
    image_path.with_name("second-export").hardlink_to(image_path)

    summary = export.import_class_directories()

    assert len(read_dataset(export.output_directory)) == 1
    assert "is a duplicate" in summary.exclusions[0].reason


def test_import_does_not_write_into_existing_dataset(export):
    export.add_image("A", "none")
    export.import_class_directories()

    with pytest.raises(DatasetError, match="already exists"):
        export.import_class_directories()

    assert len(read_dataset(export.output_directory)) == 1


def test_import_without_localizers_names_series_to_export(export):
    export.add_image("A", "none", create_phantom_study().scan_slices(1)[0])

    with pytest.raises(DatasetError, match=r"topogram \(scout\) series"):
        export.import_class_directories()


@pytest.fixture
def sample_export(samples_directory, export):
    """An export of the real sample files: nine topograms and six other objects."""
    export.source_directory.mkdir()
    (export.source_directory / "none").symlink_to(samples_directory / "topograms")
    (export.source_directory / "polyp").symlink_to(samples_directory / "other")
    return export


def test_import_of_all_studies_selects_real_topograms_only(sample_export):
    summary = import_site(
        sample_export.source_directory, sample_export.output_directory, all_studies=True
    )

    assert sorted(example.view for example in summary.examples) == ["frontal"] * 6 + ["lateral"] * 3
    assert summary.other_object_count == 6


def test_import_excludes_real_topograms_of_other_examinations(sample_export):
    summary = sample_export.import_class_directories()

    assert len(summary.examples) == 2
    reasons = get_exclusion_reasons(summary).values()
    assert sum("another examination" in reason for reason in reasons) == 7


def test_patient_label_does_not_apply_to_other_examination(export):
    export.add_image("A", "polyp", StudyDescription="CT Colonography")
    chest_path = export.add_image("A", "polyp", StudyDescription="CT Thorax")
    abdomen_path = export.add_image("A", "polyp", StudyDescription="CT Abdomen")
    # Patient B has no recognized colonography, and some sites order one as "CT Abdomen".
    export.add_image("B", "none", StudyDescription="CT Abdomen")
    export.add_image("C", "none", StudyDescription="", ProtocolName="")
    head_path = export.add_image("D", "none", StudyDescription="Head")

    summary = export.import_class_directories()

    assert get_patient_labels(summary) == {"A": "polyp", "B": "none", "C": "none"}
    assert get_exclusion_reasons(summary).keys() == {
        str(chest_path),
        str(abdomen_path),
        str(head_path),
    }
