"""`make bench-bundle`: train the full-size network on phantoms, half of which have random labels.

The network's scores then spread across its threshold, as those of a real model will.

Usage: train_noisy_labels DIRECTORY
"""

import random
import sys
from dataclasses import replace
from pathlib import Path

from toponode_model.datasets.dataset_manifest import write_dataset
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.training.config import create_training_config
from toponode_model.training.train import train_model

_PATIENT_COUNT = 180
_RANDOM_LABEL_PROBABILITY = 0.5


def _add_label_noise(example):
    rng = random.Random(example.patient)  # A patient's images all get the same label.
    if rng.random() < _RANDOM_LABEL_PROBABILITY:
        return replace(example, label=rng.choice(LABELS_BY_CLASS_COUNT[3]))
    return example


def main():
    directory = Path(sys.argv[1])
    dataset = directory / "phantoms"
    if not dataset.exists():
        write_dataset(dataset, map(_add_label_noise, write_phantoms(dataset, _PATIENT_COUNT)))
    config = create_training_config(optimizer="adam", learning_rate=0.0005, epochs=1)
    train_model(dataset, directory / "full", config)


if __name__ == "__main__":
    main()
