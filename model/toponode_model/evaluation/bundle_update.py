"""The changes that an evaluation makes to a bundle's manifest, split and model card."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from toponode_model.bundle import (
    MODEL_CARD_FILE_NAME,
    SPLIT_FILE_NAME,
    Bundle,
    compute_file_checksum,
    write_manifest,
)
from toponode_model.evaluation.holdout import EvaluationData
from toponode_model.evaluation.results import RuntimeMetrics
from toponode_model.manifest import Manifest, PrecisionCheck
from toponode_model.training.metadata import summarize_origin
from toponode_model.training.split import encode_split_csv
from toponode_model.utils.files import replace_atomically


def update_precision_checks(
    stored_manifest: Manifest, runtime_metrics: Sequence[RuntimeMetrics]
) -> dict[str, PrecisionCheck]:
    """Return the manifest's precision checks, with the disagreements of this evaluation added.

    The node stops using a reduced-precision runtime once it has disagreed with fp32.
    """
    precision_checks = dict(stored_manifest.trials)
    for metrics in runtime_metrics:
        if metrics.differed and (check := precision_checks.get(metrics.runtime)):
            update = {"differed": metrics.differed}
            precision_checks[metrics.runtime] = check.model_copy(update=update)
    return precision_checks


def save_evaluated_bundle(
    bundle: Bundle, data: EvaluationData, dataset_directory: Path, model_card_path: Path
) -> None:
    """Write `bundle.manifest`, whose last evaluation is new, with its model card and its split.

    An evaluation on held-out patients also records the data set's current location and origin.
    """
    manifest = bundle.manifest
    # The model card identifies no patient, so the bundle may contain it.
    shutil.copyfile(model_card_path, bundle.directory / MODEL_CARD_FILE_NAME)
    evaluation = manifest.evaluations[-1]
    if evaluation.held_out and not evaluation.relabelled:
        update = {
            "dataset": os.path.relpath(dataset_directory.resolve(), bundle.directory.resolve()),
            # A bundle of format 1 was trained without recording an origin.
            "origin": summarize_origin([image.metadata for image in data.bundle_images]),
        }
        training = manifest.training.model_copy(update=update)
        manifest = manifest.model_copy(update={"training": training})
    # The new manifest accepts the checksums of both the old and the new split. Write it before the
    # split is replaced, so that an interruption leaves a valid bundle.
    with replace_atomically(bundle.directory / SPLIT_FILE_NAME) as temporary_path:
        temporary_path.write_bytes(encode_split_csv(data.bundle_rows))
        checksum = compute_file_checksum(temporary_path)
        if checksum != manifest.checksums[SPLIT_FILE_NAME]:
            manifest = manifest.model_copy(update={"rewritten": {SPLIT_FILE_NAME: checksum}})
        write_manifest(bundle.directory, manifest)
