"""Comparison of several networks that are trained on one data set, with the paper's metrics."""

from collections.abc import Sequence
from pathlib import Path

from toponode_model.classifier import Classifier
from toponode_model.evaluation.evaluation_log import EvaluationLogEntry, append_log_entry
from toponode_model.evaluation.holdout import count_leaked_samples, restore_split
from toponode_model.evaluation.metrics import ImageMetrics, PatientMetrics
from toponode_model.evaluation.patients import aggregate_predictions
from toponode_model.manifest import NetworkSpec, SplitProtocol
from toponode_model.records import Record
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.config import TrainingConfig
from toponode_model.training.image_store import compute_dataset_fingerprint, open_image_store
from toponode_model.training.predictions import predict_samples
from toponode_model.training.train import open_or_train_bundle
from toponode_model.utils.progress import Progress, add_progress_prefix, ignore_progress


class ComparisonEntry(Record):
    """The results of one network. The field names are the keys in `comparison.json`."""

    bundle: str  # The name of the bundle's directory.
    network: NetworkSpec
    classes: int
    protocol: SplitProtocol
    training_seconds: float
    validation_images: ImageMetrics
    validation_patients: PatientMetrics
    test_images: ImageMetrics
    test_patients: PatientMetrics
    test_images_with_siblings: int  # Test images that have an augmented copy in the training set.


def compare_configs(
    dataset_directory: Path,
    output_directory: Path,
    configs: Sequence[TrainingConfig],
    progress: Progress = ignore_progress,
) -> list[ComparisonEntry]:
    """Train and evaluate one network for each of `configs`, and return the ranked results.

    A repeated call resumes from the last completed epoch.
    """
    entries = [
        _train_and_evaluate(dataset_directory, output_directory, config, progress)
        for config in configs
    ]
    return rank_entries(entries)


def rank_entries(entries: Sequence[ComparisonEntry]) -> list[ComparisonEntry]:
    """Sort by protocol and class count, and then by descending validation AUC and F1.

    Test metrics are ignored, because using them for model selection would bias them upward.
    """

    def get_sort_key(entry: ComparisonEntry) -> tuple[str, int, float, float]:
        auc = entry.validation_patients.auc
        auc_value = auc.value if auc else 0
        return entry.protocol, entry.classes, -auc_value, -entry.validation_images.f1

    return sorted(entries, key=get_sort_key)


def _train_and_evaluate(
    dataset_directory: Path, output_directory: Path, config: TrainingConfig, progress: Progress
) -> ComparisonEntry:
    network = config.network
    name = f"{network.architecture}-{network.activation}-{config.classes}-{config.protocol}"
    progress = add_progress_prefix(progress, name)
    with open_image_store(dataset_directory, config, progress, output_directory) as image_store:
        bundle = open_or_train_bundle(
            dataset_directory, image_store, output_directory / name, config, progress
        )
        classifier = Classifier(bundle)
        split = restore_split(bundle, image_store)
        batch_loader = BatchLoader(image_store, config)
        validation_predictions = predict_samples(
            classifier, batch_loader, split.validation, progress
        )
        test_predictions = predict_samples(classifier, batch_loader, split.test, progress)
    log_entry = EvaluationLogEntry(
        model=name,
        checksum=bundle.manifest.checksum,
        fingerprint=compute_dataset_fingerprint(image_store.records),
    )
    append_log_entry(dataset_directory, log_entry)
    validation_patients = aggregate_predictions(validation_predictions)
    return ComparisonEntry(
        bundle=name,
        network=network,
        classes=config.classes,
        protocol=config.protocol,
        training_seconds=bundle.manifest.training.seconds,
        validation_images=ImageMetrics.from_predictions(validation_predictions),
        validation_patients=PatientMetrics.from_patients(validation_patients),
        test_images=ImageMetrics.from_predictions(test_predictions),
        test_patients=PatientMetrics.from_patients(aggregate_predictions(test_predictions)),
        test_images_with_siblings=count_leaked_samples(split),
    )
