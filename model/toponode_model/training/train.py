"""Trains a network on a data set and writes the bundle. This is the package's entry point."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toponode_model.architectures import IMAGENET_WEIGHTS, NO_PRETRAINED_WEIGHTS
from toponode_model.bundle import (
    HISTORY_FILE_NAME,
    MANIFEST_FILE_NAME,
    SPLIT_FILE_NAME,
    Bundle,
    open_bundle,
)
from toponode_model.enums import are_phantoms
from toponode_model.errors import BundleError, ModelError
from toponode_model.manifest import Training
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.bundle_builder import build_bundle
from toponode_model.training.checkpoints import Checkpoints
from toponode_model.training.config import TrainingConfig, restore_training_config
from toponode_model.training.fit import fit_network
from toponode_model.training.history import Epoch, find_best_epoch, write_history
from toponode_model.training.image_store import (
    ExcludedImage,
    ImageRecord,
    ImageStore,
    compute_dataset_fingerprint,
    open_image_store,
)
from toponode_model.training.metadata import summarize_origin
from toponode_model.training.split import build_split_rows, encode_split_csv, split_images
from toponode_model.utils.gpu import can_keras_use_gpu
from toponode_model.utils.progress import Progress, ignore_progress

_MAX_BUNDLE_NAME_LENGTH = 40


@dataclass(frozen=True)
class TrainingResult:
    """A new bundle, the metrics of its epochs, and the images that could not be used."""

    bundle: Bundle
    history: list[Epoch]
    excluded_images: list[ExcludedImage]


def train_model(
    dataset_directory: Path,
    bundle_directory: Path,
    config: TrainingConfig,
    bundle_name: str | None = None,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Train a network, and write a bundle with the weights of the best epoch.

    If `bundle_directory` contains an unfinished run with the same config and data, resume that
    run. `bundle_name` defaults to the name of `bundle_directory`.
    """
    if (bundle_directory / MANIFEST_FILE_NAME).exists():
        raise BundleError(
            f"{bundle_directory} already holds a bundle. Choose another --out, or delete the "
            "directory."
        )
    with open_image_store(dataset_directory, config, progress, bundle_directory) as store:
        records = store.records
        initial_weights = config.weights or _choose_default_weights(records)
        config = config.model_copy(update={"weights": initial_weights})
        split = split_images(records, config)
        loader = BatchLoader(store, config)
        checkpoints = Checkpoints(bundle_directory, _build_run_settings(config, records))
        history = fit_network(loader, split, checkpoints, progress)
        best_epoch_number = find_best_epoch(history)
        if best_epoch_number is None:
            checkpoints.delete()
            raise ModelError(
                "Training diverged: no epoch has a finite validation loss. "
                f"Try a --learning-rate lower than {config.learning_rate:g}."
            )
        write_history(history, bundle_directory / HISTORY_FILE_NAME)
        (bundle_directory / SPLIT_FILE_NAME).write_bytes(encode_split_csv(build_split_rows(split)))
        dataset_path = os.path.relpath(dataset_directory.resolve(), bundle_directory.resolve())
        bundle = build_bundle(
            weights_path=checkpoints.get_weights_path(best_epoch_number),
            bundle_directory=bundle_directory,
            bundle_name=_sanitize_bundle_name(bundle_name or bundle_directory.resolve().name),
            loader=loader,
            split=split,
            training=_summarize_training(dataset_path, records, config, history),
            progress=progress,
        )
    checkpoints.delete()
    return TrainingResult(bundle, history, store.excluded_images)


def open_or_train_bundle(
    dataset_directory: Path,
    store: ImageStore,
    bundle_directory: Path,
    config: TrainingConfig,
    progress: Progress,
) -> Bundle:
    """Return the finished bundle in `bundle_directory`, or train one if there is none.

    This lets a command that trains many bundles resume. Raise BundleError if the finished bundle
    does not match `config` and the images in `store`.
    """
    if not (bundle_directory / MANIFEST_FILE_NAME).exists():
        return train_model(dataset_directory, bundle_directory, config, progress=progress).bundle
    bundle = open_bundle(bundle_directory)
    stored_config = restore_training_config(bundle.manifest)
    expected_config = config.model_copy(update={"weights": config.weights or stored_config.weights})
    has_same_data = bundle.manifest.training.fingerprint == compute_dataset_fingerprint(
        store.records
    )
    if not has_same_data or stored_config != expected_config:
        raise BundleError(
            f"The bundle in {bundle_directory} was trained on other data or with other settings. "
            "Choose another --out."
        )
    return bundle


def _choose_default_weights(records: Sequence[ImageRecord]) -> str:
    """Return random initialization for phantoms, and the ImageNet weights for any other data."""
    is_synthetic = any(record.is_synthetic for record in records)
    if is_synthetic and are_phantoms(record.metadata.scanner for record in records):
        return NO_PRETRAINED_WEIGHTS
    return IMAGENET_WEIGHTS


def _build_run_settings(
    config: TrainingConfig, records: Sequence[ImageRecord]
) -> dict[str, object]:
    """Return the values that must not change when a run is resumed."""
    # The epoch count and the target sensitivity do not affect the epochs that have finished.
    run_settings = config.model_dump(mode="json", exclude={"epochs", "sensitivity"})
    run_settings["data"] = compute_dataset_fingerprint(records)
    # Mixed precision wraps the optimizer in another one, so Keras would drop the optimizer's state
    # if a run moved between a CPU and a GPU.
    run_settings["device"] = "GPU" if can_keras_use_gpu() else None
    return run_settings


def _summarize_training(
    dataset_path: str,
    records: Sequence[ImageRecord],
    config: TrainingConfig,
    history: Sequence[Epoch],
) -> Training:
    """Build the manifest's `training` section. `dataset_path` is relative to the bundle."""
    return Training(
        dataset=dataset_path,
        fingerprint=compute_dataset_fingerprint(records),
        synthetic=any(record.is_synthetic for record in records),
        protocol=config.protocol,
        patients=len({record.example.patient for record in records}),
        images=len(records),
        seconds=round(sum(epoch.seconds for epoch in history), 1),
        settings=config.settings | {"epochs": len(history)},
        origin=summarize_origin([record.metadata for record in records]),
    )


def _sanitize_bundle_name(name: str) -> str:
    """Reduce `name` to the characters and the length that a manifest accepts."""
    safe_name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")
    return safe_name[:_MAX_BUNDLE_NAME_LENGTH] or "bundle"
