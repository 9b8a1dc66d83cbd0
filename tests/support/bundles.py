"""Trains, copies and edits bundles for tests and benchmarks."""

import json
import shutil

from pydicom import dcmread

from tests.support.report_factories import copy_with_evaluations
from toponode_model.bundle import MANIFEST_FILE_NAME, open_bundle, write_manifest
from toponode_model.datasets.phantoms import write_phantoms

# Training settings for a network that is small enough to train in seconds.
TINY_TRAINING_SETTINGS = {
    "size": 48,
    "width": 0.03,
    "depth": 0,
    "optimizer": "adam",
    "learning_rate": 0.005,
    "batch_size": 24,
}


def train_full_size(directory):
    """Train the full-size network for one epoch, which gives a realistic inference cost only."""
    # These import TensorFlow, which most users of this module do not need.
    from toponode_model.training.config import create_training_config
    from toponode_model.training.train import train_model

    write_phantoms(directory / "phantoms", 9)
    config = create_training_config(epochs=1, learning_rate=0.001)
    return train_model(directory / "phantoms", directory / "full", config).bundle


def edit_manifest(bundle_directory, **fields):
    """Overwrite top-level `fields` in the bundle's manifest, without validating them."""
    path = bundle_directory / MANIFEST_FILE_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def format_cli_options(settings):
    """Convert a mapping of training `settings` to command-line arguments."""
    arguments = []
    for name, value in settings.items():
        arguments += [f"--{name.replace('_', '-')}", value]
    return arguments


def remove_synthetic_marker(dataset_directory):
    """Remove SYNTHETIC from every Image Type, so that the rules for real patients apply."""
    for path in dataset_directory.rglob("*.dcm"):
        image = dcmread(path)
        image.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        image.save_as(path)
    return dataset_directory


def copy_demo_bundle(directory, *, validated=False, source="demo", **manifest_overrides):
    """Copy the bundle `source` to `directory`, name it after the directory, and return that path.

    If `validated` is True, the copy has evaluations that validate it. If it is a list, each element
    holds the field overrides of one evaluation.
    """
    source_bundle = open_bundle(source)
    manifest = source_bundle.manifest.model_copy(
        update=manifest_overrides | {"name": directory.name}
    )
    if validated is True:
        manifest = copy_with_evaluations(manifest)
    elif validated:
        manifest = copy_with_evaluations(manifest, *validated)
    shutil.copytree(source_bundle.directory, directory)
    write_manifest(directory, manifest)
    return directory
