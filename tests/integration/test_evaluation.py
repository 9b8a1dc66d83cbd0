"""`toponode evaluate` and `toponode compare`, on networks that the tests train."""

import csv
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid
from scipy import ndimage

from tests.support import images
from tests.support.bundles import TINY_TRAINING_SETTINGS, edit_manifest, format_cli_options
from tests.support.cohorts import write_cohort
from tests.support.subprocesses import run_toponode, run_toponode_json
from toponode.reports.report_reader import extract_sr_text
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
from toponode_model.datasets.dataset_manifest import read_dataset, write_dataset
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.errors import DatasetError
from toponode_model.evaluation.compare import ComparisonEntry, rank_entries
from toponode_model.evaluation.evaluate import EvaluationRequest, evaluate_bundle
from toponode_model.training.config import create_training_config
from toponode_model.training.train import train_model

pytestmark = pytest.mark.slow

# A small network that is still large enough to learn the phantoms' polyps.
VALIDATABLE_SETTINGS = TINY_TRAINING_SETTINGS | {
    "size": 128,
    "width": 0.06,
    "weights": "none",
    "epochs": 5,
}
HELD_OUT_OUTPUT_DIRECTORY = "model-evaluation-1"
COMPARE_ARGUMENTS = (
    *("compare", "coins", "--out", "leak", "--network", "xception", "--activation", "swish"),
    *(
        "--classes",
        2,
        "--protocol",
        "both",
        *format_cli_options(TINY_TRAINING_SETTINGS | {"width": 0.125, "epochs": 20}),
    ),
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory in which the README's commands have trained and validated a bundle.

    It holds the data sets `data` and `second`, the validated bundle `model`, its copy
    `held-out-only` from before the second cohort, and the output of both evaluations.
    """
    directory = tmp_path_factory.mktemp("workspace")
    write_cohort(directory / "data", patient_count=210, seed=1, InstitutionName="North")
    write_cohort(directory / "second", patient_count=120, seed=2, InstitutionName="South")
    training_options = format_cli_options(VALIDATABLE_SETTINGS)
    training = run_toponode("train", "data", "--out", "model", *training_options, cwd=directory)
    held_out_evaluation = run_toponode("evaluate", "model", cwd=directory)
    assert "not validated: it has not passed on a second cohort" in held_out_evaluation.stdout
    shutil.copytree(directory / "model", directory / "held-out-only")
    second_evaluation = run_toponode("evaluate", "model", "second", cwd=directory)
    assert "This bundle is validated" in second_evaluation.stdout
    for process in (training, held_out_evaluation, second_evaluation):
        assert not re.search("absl|oneDNN|cuda|WARNING", process.stderr)
    return directory


@pytest.fixture
def moved_bundle(workspace, tmp_path):
    """A copy of the bundle before its second cohort, which cannot find its training data set."""
    return open_bundle(shutil.copytree(workspace / "held-out-only", tmp_path / "moved"))


def read_csv_rows(path):
    with path.open(newline="") as csv_file:
        return list(csv.DictReader(csv_file))


def read_split_rows(workspace):
    return read_csv_rows(workspace / HELD_OUT_OUTPUT_DIRECTORY / "splits.csv")


def write_renamed_subset(workspace, directory, part, transform=lambda image: image):
    """Write a data set of 12 patients from `part` of the split, with new Patient IDs."""
    part_files = {row["file"] for row in read_split_rows(workspace) if row["part"] == part}
    part_examples = [
        example for example in read_dataset(workspace / "data") if str(example.file) in part_files
    ]
    renamed_examples = []
    for example in part_examples[:24]:
        patient_id = f"new-{example.patient[-4:]}"
        image = transform(images.copy_with_attributes(dcmread(example.file), PatientID=patient_id))
        path = images.save_dicom_file(image, directory / example.file.name)
        renamed_examples.append(replace(example, patient=patient_id, file=path))
    write_dataset(directory, renamed_examples)
    return directory


def crop_and_replace_uids(image):
    return images.copy_with_attributes(
        image,
        image.pixel_array[3:-2, 1:] + 7,
        StudyInstanceUID=generate_uid(),
        SOPInstanceUID=generate_uid(),
    )


def smooth_pixels(image):
    return images.copy_with_attributes(image, ndimage.gaussian_filter(image.pixel_array, 1))


def test_evaluate_predicts_on_every_available_runtime(workspace):
    predictions = read_csv_rows(workspace / HELD_OUT_OUTPUT_DIRECTORY / "predictions.csv")
    precision_checks = open_bundle(workspace / "model").manifest.trials
    reduced_precision_runtimes = {name for name, check in precision_checks.items() if check.margins}

    assert {row["runtime"] for row in predictions} == {"onnx", "keras", *reduced_precision_runtimes}


def test_validated_bundle_sends_evaluated_scores_to_clinical_pacs(workspace, node, pacs):
    predictions = read_csv_rows(workspace / HELD_OUT_OUTPUT_DIRECTORY / "predictions.csv")
    served_runtime = Classifier(open_bundle(workspace / "model")).runtime.name
    least_certain_rows = sorted(
        (row for row in predictions if row["runtime"] == served_runtime),
        key=lambda row: abs(float(row["score"]) - 0.5),
    )[:4]
    node.configure(
        pacs.build_destination_settings(research_archive=False),
        model={"bundle": workspace / "model"},
    )
    node.start()

    node.send(*(dcmread(row["file"]) for row in least_certain_rows))

    for job, row in zip(node.wait_until_idle(4), least_certain_rows, strict=True):
        expected_probabilities = {label: float(row[label]) for label in ("none", "small", "large")}
        assert job.result.verdict == row["verdict"]
        assert job.result.probabilities == pytest.approx(expected_probabilities, abs=1e-6)
    assert "Measured on 120 patients: sensitivity" in extract_sr_text(pacs.stored[0])


def test_model_card_is_self_contained(workspace):
    card = (workspace / HELD_OUT_OUTPUT_DIRECTORY / "model-card.html").read_text()

    assert card.count('src="data:image/png') == 3
    assert not re.search(r"https?:|<script", card)


def test_split_table_assigns_each_patient_to_one_part(workspace):
    rows = read_split_rows(workspace)

    assert len({row["patient"] for row in rows}) == 210
    assert len({(row["patient"], row["part"]) for row in rows}) == 210


def test_evaluated_bundle_contains_no_patient_id(workspace):
    bundle_text = "".join(path.read_text("latin-1") for path in (workspace / "model").iterdir())

    assert "PHANTOM" not in bundle_text


def test_evaluate_rejects_training_dataset_as_second_cohort(workspace, moved_bundle, tmp_path):
    with pytest.raises(DatasetError, match=r"147 patients.*--held-out"):
        evaluate_bundle(EvaluationRequest(moved_bundle, tmp_path / "out", workspace / "data"))


def test_evaluate_rejects_other_dataset_as_held_out(workspace, moved_bundle, tmp_path):
    with pytest.raises(DatasetError, match="not the one"):
        evaluate_bundle(
            EvaluationRequest(moved_bundle, tmp_path / "out", workspace / "second", held_out=True)
        )


@pytest.mark.parametrize(
    ("transform", "match_method"), [(crop_and_replace_uids, "pixel data"), (smooth_pixels, "UID")]
)
def test_evaluate_recognizes_training_patients_under_new_ids(
    workspace, moved_bundle, tmp_path, transform, match_method
):
    dataset = write_renamed_subset(workspace, tmp_path / "renamed", "validation", transform)

    with pytest.raises(DatasetError, match=rf"training: 12 patients \(.*\) by {match_method}\."):
        evaluate_bundle(EvaluationRequest(moved_bundle, tmp_path / "out", dataset))


def test_evaluate_recognizes_later_study_by_patient_id(workspace, tmp_path):
    training_row = next(row for row in read_split_rows(workspace) if row["part"] == "train")
    path = write_cohort(tmp_path / "later", patient_count=6, seed=9)[0].file
    images.save_dicom_file(
        images.copy_with_attributes(dcmread(path), PatientID=training_row["patient"]), path
    )

    with pytest.raises(DatasetError, match=r"1 patient .* by ID"):
        evaluate_bundle(
            EvaluationRequest(
                open_bundle(workspace / "model"), tmp_path / "out", tmp_path / "later"
            )
        )


def test_evaluate_rejects_held_out_patient_who_becomes_training_patient(workspace, tmp_path):
    parts_by_file = {row["file"]: row["part"] for row in read_split_rows(workspace)}
    dataset = shutil.copytree(workspace / "data", tmp_path / "data", copy_function=os.link)
    examples = read_dataset(dataset)
    negative_ids_by_part = {
        parts_by_file[str(workspace / "data/images" / example.file.name)]: example.patient
        for example in examples
        if example.label == "none"
    }
    new_ids = {negative_ids_by_part["test"]: negative_ids_by_part["train"].lower()}
    merged_examples = [
        replace(example, patient=new_ids.get(example.patient, example.patient))
        for example in examples
    ]
    write_dataset(dataset, merged_examples)
    bundle = open_bundle(workspace / "model")

    with pytest.raises(DatasetError, match="both tested and trained on"):
        evaluate_bundle(EvaluationRequest(bundle, tmp_path / "out", dataset, held_out=True))


def test_evaluate_does_not_count_held_out_patients_as_second_cohort(
    workspace, moved_bundle, tmp_path
):
    dataset = write_renamed_subset(workspace, tmp_path / "renamed", "test")

    results = evaluate_bundle(EvaluationRequest(moved_bundle, tmp_path / "out", dataset))

    assert results.evaluation.shared_patients == 12
    assert "12 of the patients are in the data set that the bundle" in results.conclusion[0]


def test_evaluate_does_not_count_relabeled_dataset(workspace, moved_bundle, tmp_path):
    dataset = shutil.copytree(workspace / "data", tmp_path / "data")
    examples = read_dataset(dataset)
    relabeled_examples = [
        replace(example, label="large") if example.patient == examples[0].patient else example
        for example in examples
    ]
    write_dataset(dataset, relabeled_examples)

    results = evaluate_bundle(
        EvaluationRequest(moved_bundle, tmp_path / "out", dataset, held_out=True)
    )

    assert results.evaluation.relabelled
    assert "does not count" in " ".join(results.conclusion)


def test_failure_on_binary_cohort_survives_threshold_change(workspace, tmp_path):
    bundle_directory = shutil.copytree(workspace / "model", tmp_path / "copy")
    write_cohort(tmp_path / "other", patient_count=60, seed=5, shortcut="quantized")

    results = evaluate_bundle(
        EvaluationRequest(open_bundle(bundle_directory), tmp_path / "out", tmp_path / "other")
    )
    edit_manifest(bundle_directory, threshold=0.3)

    assert not results.validated
    assert (
        "it failed on other"
        in open_bundle(bundle_directory).manifest.validation_status.unmet_reasons[0]
    )


def test_repeated_evaluation_of_cohort_widens_intervals(workspace, moved_bundle, tmp_path):
    dataset = shutil.copytree(workspace / "second", tmp_path / "second")
    path = read_dataset(dataset)[0].file
    images.save_dicom_file(
        images.copy_with_attributes(dcmread(path), ManufacturerModelName="<script>"), path
    )
    edit_manifest(moved_bundle.directory, threshold=0.45)

    results = evaluate_bundle(
        EvaluationRequest(open_bundle(moved_bundle.directory), tmp_path / "out", dataset)
    )

    assert results.evaluation.looks == 2
    assert results.evaluation.widened.auc.low < results.evaluation.auc.low
    assert not results.validated
    assert "its threshold or another of its parts has changed" in results.conclusion[0]
    # The card lists the earlier evaluation and both sites, and escapes the header's text.
    card = (tmp_path / "out/model-card.html").read_text()
    for expected_text in ("data, held out", "North", "South", "&lt;script&gt;"):
        assert expected_text in card


def test_unassessed_patients_count_as_misclassified(moved_bundle, tmp_path):
    for example in write_cohort(tmp_path / "other", patient_count=12, seed=5):
        if example.label == "none":
            image = dcmread(example.file)
            upside_down_pixels = image.pixel_array[::-1, ::-1]
            images.save_dicom_file(
                images.copy_with_attributes(image, upside_down_pixels), example.file
            )

    metrics = evaluate_bundle(
        EvaluationRequest(moved_bundle, tmp_path / "out", tmp_path / "other")
    ).patients

    assert metrics.not_assessed == 4
    assert metrics.specificity.value == 0
    assert metrics.auc.value == 0.5


@pytest.mark.parametrize_thorough(
    "shortcut", ["shorter"], ["shorter", "noisier", "wider", "gamma", "text", "arm"]
)
def test_evaluate_does_not_validate_network_that_learned_shortcut(tmp_path, shortcut):
    write_cohort(tmp_path / "data", patient_count=100, seed=1, shortcut=shortcut)
    write_cohort(tmp_path / "second", patient_count=80, seed=2, shortcut=shortcut)
    config = create_training_config(
        **TINY_TRAINING_SETTINGS | {"size": 64, "width": 0.06}, weights="none", classes=2, epochs=6
    )
    bundle_directory = train_model(tmp_path / "data", tmp_path / "model", config).bundle.directory
    evaluate_bundle(EvaluationRequest(open_bundle(bundle_directory), tmp_path / "out"))

    results = evaluate_bundle(
        EvaluationRequest(open_bundle(bundle_directory), tmp_path / "out", tmp_path / "second")
    )

    assert results.patients.auc.low > 0.7
    assert not results.validated
    assert "it may have learned a shortcut" in (tmp_path / "out/model-card.html").read_text()


def test_evaluate_removes_patient_id_hashes_from_format_1_bundle(tmp_path):
    released_bundle = Path(__file__).parents[1] / "releases/0.1.0/bundle"
    bundle_directory = shutil.copytree(released_bundle, tmp_path / "old")
    original_checksum = open_bundle(bundle_directory).manifest.checksum
    id_hashes = [row["patient_key"] for row in read_csv_rows(bundle_directory / "split.csv")]
    write_cohort(tmp_path / "other", patient_count=9, seed=5)

    evaluate_bundle(
        EvaluationRequest(open_bundle(bundle_directory), tmp_path / "out", tmp_path / "other")
    )

    bundle = open_bundle(bundle_directory)
    split_text = bundle.get_verified_path("split.csv").read_text()
    assert bundle.manifest.checksum == original_checksum
    assert [id_hash for id_hash in id_hashes if id_hash in split_text] == []


def test_evaluate_scores_gives_bundle_metrics_without_validating(workspace, tmp_path):
    predictions = read_csv_rows(workspace / HELD_OUT_OUTPUT_DIRECTORY / "predictions.csv")
    lines = [f"{row['file']};{row['score']}" for row in predictions if row["runtime"] == "onnx"]
    (tmp_path / "torch.csv").write_text("\n".join(["Image;Probability", *lines]))
    dataset = shutil.copytree(workspace / "data", tmp_path / "data")
    bundle_results = json.loads(
        (workspace / HELD_OUT_OUTPUT_DIRECTORY / "evaluation.json").read_text()
    )
    arguments = ("--scores", "torch.csv", dataset, "--threshold", bundle_results["threshold"])

    score_results = run_toponode_json("evaluate", *arguments, cwd=tmp_path)

    assert score_results["patients"] == bundle_results["graphs"][0]["patients"]
    assert not score_results["validated"]
    assert score_results["patients_left_out"] == 147
    card = (tmp_path / "torch-evaluation-1/model-card.html").read_text()
    assert "The score table has no row for this patient." in card


def test_control_trainings_leave_bundle_unchanged(tmp_path):
    write_phantoms(tmp_path / "data", 24)
    bundle = train_model(
        tmp_path / "data",
        tmp_path / "model",
        create_training_config(**TINY_TRAINING_SETTINGS, epochs=1),
    ).bundle

    results = evaluate_bundle(
        EvaluationRequest(bundle, tmp_path / "out", shuffled_labels=True, fold_count=2)
    )

    assert results.cross_validation.with_polyps == 16
    assert results.cross_validation.without_polyps == 8
    assert results.shuffled_labels.with_polyps == 4
    assert results.shuffled_labels.without_polyps == 2
    assert open_bundle(bundle.directory).manifest.checksum == bundle.manifest.checksum


class Comparison(NamedTuple):
    directory: Path  # Holds the data set `coins` and the output directory `leak`.
    paper_entry: dict
    patient_entry: dict


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """The result of `toponode compare` with both protocols, on random labels."""
    directory = tmp_path_factory.mktemp("comparison")
    phantom_options = ("--out", "coins", "--patients", 60, "--labels", "coin-flip")
    run_toponode("dataset", "phantoms", *phantom_options, cwd=directory)
    paper_entry, patient_entry = run_toponode_json(*COMPARE_ARGUMENTS, cwd=directory)
    return Comparison(directory, paper_entry, patient_entry)


def test_paper_protocol_exceeds_chance_on_random_labels(comparison):
    entry = comparison.paper_entry

    assert entry["test_images"]["accuracy"] > 0.75
    assert entry["test_images_with_siblings"] > 0.95 * entry["test_images"]["images"]


def test_patient_protocol_gives_chance_on_random_labels(comparison):
    auc = comparison.patient_entry["test_patients"]["auc"]

    assert auc["low"] < 0.5 < auc["high"]


def test_compare_numbers_tables_as_in_paper(comparison):
    markdown = (comparison.directory / "leak/tables.md").read_text()

    assert re.findall(r"Table (\d)", markdown) == ["4", "7", "4", "7"]


def test_compare_reuses_finished_trainings(comparison):
    entries = run_toponode_json(*COMPARE_ARGUMENTS, cwd=comparison.directory)

    # The entries include the training times, which another training would change.
    assert entries == [comparison.paper_entry, comparison.patient_entry]


def test_compare_refuses_to_resume_on_changed_dataset(comparison, tmp_path):
    directory = shutil.copytree(comparison.directory, tmp_path / "copy")
    write_dataset(directory / "coins", read_dataset(directory / "coins")[2:])

    process = run_toponode(*COMPARE_ARGUMENTS, cwd=directory, expect_success=False)

    assert "other data" in process.stderr


def test_evaluate_reports_leakage_of_paper_protocol(comparison, tmp_path):
    directory = shutil.copytree(comparison.directory, tmp_path / "copy")
    bundle = open_bundle(directory / "leak" / comparison.paper_entry["bundle"])

    results = evaluate_bundle(EvaluationRequest(bundle, tmp_path / "out"))

    leaked_count = comparison.paper_entry["test_images_with_siblings"]
    assert f"{leaked_count} of the 72 test images" in " ".join(results.conclusion)
    assert not results.evaluation.unseen


def test_rank_entries_ignores_test_metrics(comparison):
    _, paper_entry, patient_entry = comparison
    better_on_test = ComparisonEntry(
        **patient_entry | {"test_patients": paper_entry["test_patients"]}
    )
    better_on_validation = ComparisonEntry(
        **patient_entry | {"validation_patients": paper_entry["validation_patients"]}
    )

    ranking = rank_entries([better_on_test, better_on_validation])

    assert ranking == [better_on_validation, better_on_test]
