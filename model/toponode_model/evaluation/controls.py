"""Control experiments that train a bundle's configuration again. Their weights are never served."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toponode_model.bundle import Bundle
from toponode_model.classifier import Classifier
from toponode_model.errors import DatasetError
from toponode_model.evaluation.holdout import restore_split
from toponode_model.evaluation.metrics import PatientMetrics
from toponode_model.evaluation.patients import aggregate_predictions
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.config import TrainingConfig, restore_training_config
from toponode_model.training.predictions import Prediction, predict_samples
from toponode_model.training.split import shuffle_patients_by_class
from toponode_model.training.train import open_or_train_bundle
from toponode_model.utils.progress import Progress, add_progress_prefix

_MIN_PATIENTS_PER_CLASS = 4


@dataclass(frozen=True, kw_only=True)
class ControlTrainer:
    """Trains control networks with the settings and the data set of `bundle`."""

    bundle: Bundle
    dataset_directory: Path
    output_directory: Path  # Receives one bundle for each control network.
    batch_loader: BatchLoader
    progress: Progress

    def evaluate_shuffled_labels(self) -> PatientMetrics:
        """Train on shuffled labels, and test on the held-out patients with their true labels."""
        config = restore_training_config(self.bundle.manifest, shuffled_labels=True)
        predictions = self._train_and_predict("shuffled", config)
        return PatientMetrics.from_patients(aggregate_predictions(predictions))

    def cross_validate(self, fold_count: int) -> PatientMetrics:
        """Train `fold_count` networks, and return the metrics of the out-of-fold predictions."""
        self._check_class_sizes(fold_count)
        predictions = []
        for fold_index in range(fold_count):
            config = restore_training_config(
                self.bundle.manifest, fold=fold_index, folds=fold_count
            )
            predictions += self._train_and_predict(f"fold-{fold_index + 1}-of-{fold_count}", config)
        return PatientMetrics.from_patients(aggregate_predictions(predictions))

    def _check_class_sizes(self, fold_count: int) -> None:
        class_groups = shuffle_patients_by_class(
            self.batch_loader.store.records,
            self.batch_loader.config.classes,
            np.random.default_rng(0),
        )
        smallest_class_size = min(map(len, class_groups))
        required_class_size = max(fold_count, _MIN_PATIENTS_PER_CLASS)
        if smallest_class_size < required_class_size:
            raise DatasetError(
                f"--folds {fold_count} needs at least {required_class_size} patients per class, "
                f"but the smallest class has {smallest_class_size}. Use fewer folds, or train on "
                "more patients."
            )

    def _train_and_predict(self, run_name: str, config: TrainingConfig) -> list[Prediction]:
        """Train one control network, and return its predictions for its own test set."""
        progress = add_progress_prefix(self.progress, run_name)
        image_store = self.batch_loader.store
        control_bundle = open_or_train_bundle(
            self.dataset_directory, image_store, self.output_directory / run_name, config, progress
        )
        test_samples = restore_split(control_bundle, image_store).test
        return predict_samples(
            Classifier(control_bundle), self.batch_loader, test_samples, progress
        )
