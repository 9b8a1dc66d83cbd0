"""One epoch of plain Keras: `fit` on a `PyDataset` that decodes and augments an image on each use.

The network, the preprocessing and the augmentations are Toponode's, so that both do the same work.
"""

import math
from pathlib import Path

import keras  # Imported before Toponode, so that the backend starts with its own defaults.
import numpy as np

from tests.benchmarks.baseline_process import serve_workload
from toponode_model.datasets.dataset_manifest import read_dataset
from toponode_model.dicom import read_dicom
from toponode_model.enums import get_class_index
from toponode_model.networks.network import build_network
from toponode_model.preprocessing import extract_input_tensor
from toponode_model.topogram import read_topogram
from toponode_model.training.augment import Augmentation, augment_tensor
from toponode_model.training.config import create_training_config


class DicomFileDataset(keras.utils.PyDataset):
    def __init__(self, examples, augmentations, config):
        super().__init__()
        self._samples = [
            (example, augmentation) for augmentation in augmentations for example in examples
        ]
        self._config = config
        self._rng = np.random.default_rng(0)

    def __len__(self):
        return math.ceil(len(self._samples) / self._config.batch_size)

    def __getitem__(self, batch_index):
        start = batch_index * self._config.batch_size
        batch = self._samples[start : start + self._config.batch_size]
        tensors = [self._load_tensor(example, augmentation) for example, augmentation in batch]
        class_indices = [
            get_class_index(example.label, self._config.classes) for example, _ in batch
        ]
        return np.stack(tensors), np.array(class_indices)

    def _load_tensor(self, example, augmentation):
        tensor = extract_input_tensor(
            read_topogram(read_dicom(example.file)), self._config.preprocessing
        )
        return np.stack([augment_tensor(tensor, augmentation, self._rng)] * 3, axis=-1)


def create_workload(dataset_path, output_path, settings, training_file_count):
    config = create_training_config(**settings)
    examples = read_dataset(Path(dataset_path))
    network = build_network(config.network, config.size, config.classes)
    network.compile(
        keras.optimizers.SGD(config.learning_rate, momentum=0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    training_data = DicomFileDataset(examples[:training_file_count], Augmentation, config)
    validation_data = DicomFileDataset(
        examples[training_file_count:], [Augmentation.ORIGINAL], config
    )
    checkpoint = keras.callbacks.ModelCheckpoint(
        Path(output_path) / "last.weights.h5", save_weights_only=True
    )

    def run_epoch():
        network.fit(
            training_data, validation_data=validation_data, callbacks=[checkpoint], verbose=0
        )

    return run_epoch


if __name__ == "__main__":
    serve_workload(create_workload)
