"""Runs the data set, classification and evaluation commands, and records what they output."""

import json
import shutil

import idc_index_data
import numpy as np
from idc_index import index as idc_index

from tests.contract import formats
from tests.support import images
from tests.support.bundles import TINY_TRAINING_SETTINGS, format_cli_options
from tests.support.fake_archive import FakeArchive
from tests.support.subprocesses import invoke_cli, invoke_cli_json

# Whether these figures exist depends on what a barely trained network predicts. The evaluation of
# a score table and the populated manifest of the node scenario cover their nested keys.
PREDICTION_DEPENDENT_KEYS = {
    "bins",
    "brier",
    "large_called_large",
    "negative_predictive_value",
    "positive_predictive_value",
    "size",
}
LABEL_SHEETS = {
    "TCIA-CTC-no-polyp-found.csv": "TCIA Number\nNEGATIVE\nABSENT\n",
    "TCIA-CTC-6-to-9-mm-polyps.csv": "TCIA Number\nSMALL\n",
    "TCIA-CTC-large-10-mm-polyps.csv": "TCIA Number\nLARGE\n",
}


def describe_files(directory, relative_paths, **json_options):
    """Describe each file at `relative_paths` in `directory`."""
    return {
        path: formats.describe_file(directory / path, **json_options) for path in relative_paths
    }


def collect_classify_interfaces(directory):
    """Classify a positive topogram and an unreadable file."""
    images.save_dicom_file(images.create_topogram("large", 301), directory / "input/positive.dcm")
    (directory / "input/unreadable.dcm").write_text("This is not a DICOM file.")
    results = invoke_cli_json("classify", "input", "--out", "reports", cwd=directory)
    description = formats.describe_json(results, enumerated_keys={"state", "verdict", "size"})
    return {"json output": {"toponode classify": description}}


def collect_dataset_interfaces(directory):
    """Build data sets with `dataset phantoms`, `dataset insert` and `dataset import`."""
    invoke_cli("dataset", "phantoms", "--out", "phantoms", "--patients", 9, cwd=directory)
    inserted = invoke_cli_json(
        "dataset", "insert", "phantoms", "--out", "inserted", "--diameter", 16, cwd=directory
    )
    topogram = images.create_topogram("none", 301)
    for number in (1, 2, 3):
        images.save_dicom_file(
            images.copy_for_patient(topogram, number), directory / f"source/{number}.dcm"
        )
    (directory / "source/unreadable.dcm").write_text("This is not a DICOM file.")
    (directory / "labels.csv").write_text(
        "patient,label\nP1,none\nP2,none\nP2,large\nABSENT,none\n"
    )
    imported = invoke_cli_json(
        "dataset", "import", "source", "--labels", "labels.csv", "--out", "imported", cwd=directory
    )
    written_files = [
        "phantoms/manifest.csv",
        "inserted/manifest.csv",
        "inserted/insertions.csv",
        "imported/manifest.csv",
    ]
    return {
        "json output": {
            "toponode dataset insert": formats.describe_json(inserted),
            "toponode dataset import": formats.describe_json(imported),
        },
        "files": describe_files(directory, written_files),
    }


def collect_fetch_interfaces(directory, monkeypatch):
    """Plan and run `dataset fetch` against a local S3 server."""
    (directory / "labels").mkdir()
    for name, content in LABEL_SHEETS.items():
        (directory / "labels" / name).write_text(content)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with FakeArchive() as archive:
        for patient in ("NEGATIVE", "SMALL", "LARGE"):
            archive.add_series(patient.lower(), patient, [images.create_topogram()])
        index_path = archive.write_index(directory / "index.parquet")
        monkeypatch.setattr(idc_index, "aws_endpoint_url", archive.address)
        monkeypatch.setattr(idc_index_data, "IDC_INDEX_PARQUET_FILEPATH", index_path)
        monkeypatch.setattr(idc_index_data, "PRIOR_VERSIONS_INDEX_PARQUET_FILEPATH", index_path)
        arguments = ["dataset", "fetch", "--labels", "labels", "--out", "fetched"]
        plan = invoke_cli_json(*arguments, "--dry-run", cwd=directory)
        summary = invoke_cli_json(*arguments, cwd=directory)
    return {
        "json output": {
            "toponode dataset fetch --dry-run": formats.describe_json(plan),
            "toponode dataset fetch": formats.describe_json(summary),
        },
        "files": describe_files(directory, ["fetched/manifest.csv"]),
    }


def collect_bundle_interfaces(training_directory):
    """Describe the files of the bundle that `toponode train` wrote into `training_directory`."""
    paths = ["model/manifest.json", "model/history.json", "model/split.csv"]
    with np.load(training_directory / "model/familiarity.npz") as archive:
        array_names = {"model/familiarity.npz": sorted(archive.files)}
    split_rows = formats.parse_csv((training_directory / "model/split.csv").read_text())
    return {
        "files": describe_files(training_directory, paths) | array_names,
        "split parts": sorted({row["part"] for row in split_rows}),
    }


def collect_score_evaluation_interfaces(directory, training_directory):
    """Evaluate a score table that omits one patient, on a data set with one unreadable file."""
    dataset = copy_dataset(training_directory, directory)
    rows = formats.parse_csv((dataset / "manifest.csv").read_text())
    (dataset / rows[0]["file"]).write_text("This is not a DICOM file.")
    patients = sorted({row["patient"] for row in rows})[:-1]
    lines = [f"{patient},{index / len(patients)}\n" for index, patient in enumerate(patients)]
    (directory / "scores.csv").write_text("patient,score\n" + "".join(lines))
    # looks.jsonl records an earlier evaluation of the data set, so `evaluate` widens intervals.
    (dataset / "looks.jsonl").write_text('{"model": "a", "checksum": "0", "fingerprint": "0"}\n')
    result = invoke_cli_json(
        "evaluate", "--scores", "scores.csv", "data", "--out", "out", cwd=directory
    )
    assert json.loads((directory / "out/evaluation.json").read_text()) == result
    paths = ["out/left-out.csv", "data/looks.jsonl"]
    return {
        "json output": {"toponode evaluate --scores": formats.describe_json(result)},
        "files": describe_files(directory, paths),
    }


def collect_bundle_evaluation_interfaces(directory, training_directory):
    """Evaluate a bundle twice, the second time with both controls, and run `compare`."""
    copy_dataset(training_directory, directory)
    shutil.copytree(training_directory / "model", directory / "model")
    # `compare` reuses a finished bundle instead of training it again.
    shutil.copytree(directory / "model", directory / "comparison/xception-swish-3-patient")
    invoke_cli("evaluate", "model", cwd=directory)
    controls = ["--shuffled-labels", "--folds", 2]
    evaluation = invoke_cli_json("evaluate", "model", "--out", "out", *controls, cwd=directory)
    network = ["--network", "xception", "--activation", "swish", "--classes", 3, "--epochs", 1]
    comparison = invoke_cli_json(
        "compare",
        "data",
        "--out",
        "comparison",
        *network,
        *format_cli_options(TINY_TRAINING_SETTINGS),
        cwd=directory,
    )
    assert json.loads((directory / "out/evaluation.json").read_text()) == evaluation
    assert json.loads((directory / "comparison/comparison.json").read_text()) == comparison
    paths = ["out/predictions.csv", "out/splits.csv", "model/manifest.json", "data/looks.jsonl"]
    json_options = {"opaque_keys": PREDICTION_DEPENDENT_KEYS}
    return {
        "json output": {
            "toponode evaluate": formats.describe_json(evaluation, **json_options),
            "toponode compare": formats.describe_json(comparison, **json_options),
        },
        "files": describe_files(directory, paths, **json_options),
    }


def copy_dataset(training_directory, directory):
    """Copy the shared data set into `directory`, without other tests' evaluation records."""
    ignore = shutil.ignore_patterns("looks.jsonl")
    return shutil.copytree(training_directory / "data", directory / "data", ignore=ignore)
