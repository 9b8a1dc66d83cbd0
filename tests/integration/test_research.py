"""Tests of the commands `train`, `evaluate` and `compare`, with a minimal phantom bundle."""

import csv
import shutil

import pytest

from tests.support.bundles import TINY_TRAINING_SETTINGS, format_cli_options
from tests.support.images import create_topogram, save_dicom_file
from tests.support.subprocesses import invoke_cli, invoke_cli_json
from toponode_model.bundle import open_bundle


@pytest.fixture
def workspace(tiny_training_directory, tmp_path):
    """A directory with the data set `data` and the bundle `model`.

    The bundle is a copy, because an evaluation modifies it.
    """
    (tmp_path / "data").symlink_to(tiny_training_directory / "data")
    shutil.copytree(tiny_training_directory / "model", tmp_path / "model")
    return tmp_path


def test_trained_bundle_classifies_image(workspace):
    image_path = save_dicom_file(create_topogram(), workspace / "scout.dcm")

    (result,) = invoke_cli_json("classify", image_path, "--bundle", workspace / "model")

    assert sum(result["probabilities"].values()) == pytest.approx(1, abs=1e-5)


def test_train_refuses_to_overwrite_bundle(workspace):
    process = invoke_cli("train", "data", "--out", "model", cwd=workspace, expect_success=False)

    assert "already holds a bundle" in process.stderr


def test_evaluate_on_phantoms_writes_model_card_without_validating(workspace):
    results = invoke_cli_json("evaluate", "model", "--out", "card", cwd=workspace)

    assert results["patients"]["with_polyps"] == 4
    assert results["patients"]["without_polyps"] == 2
    assert "synthetic phantoms" in results["conclusion"][0]
    assert not results["validated"]
    assert "synthetic phantoms" in (workspace / "card/model-card.html").read_text()
    with (workspace / "card/splits.csv").open() as file:
        patient_parts = {(row["patient"], row["part"]) for row in csv.DictReader(file)}
    assert len(patient_parts) == 24
    assert len({patient for patient, _ in patient_parts}) == 24
    assert len(open_bundle(workspace / "model").manifest.evaluations) == 1


@pytest.mark.slow
def test_evaluate_rejects_training_data_as_second_cohort(workspace):
    process = invoke_cli("evaluate", "model", "data", cwd=workspace, expect_success=False)

    assert "--held-out" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("model", "--threshold", 0.5), "--threshold requires --scores"),
        (("data", "--scores", "scores.csv", "--threshold", "nan"), "--threshold is nan"),
        (("data", "--scores", "scores.csv", "--folds", 2), "--scores cannot be combined"),
    ],
)
def test_evaluate_rejects_invalid_score_options(tmp_path, arguments, expected_message):
    process = invoke_cli("evaluate", *arguments, cwd=tmp_path, expect_success=False)

    assert expected_message in process.stderr


@pytest.mark.slow
def test_compare_reuses_finished_bundle_and_writes_tables(workspace):
    shutil.copytree(workspace / "model", workspace / "comparison/xception-swish-3-patient")
    settings = TINY_TRAINING_SETTINGS | {
        "network": "xception",
        "activation": "swish",
        "classes": 3,
        "epochs": 1,
    }

    (entry,) = invoke_cli_json(
        "compare", "data", "--out", "comparison", *format_cli_options(settings), cwd=workspace
    )

    assert entry["training_seconds"] == open_bundle(workspace / "model").manifest.training.seconds
    assert entry["test_images_with_siblings"] == 0
    assert "Xception-Swish" in (workspace / "comparison/tables.md").read_text()
