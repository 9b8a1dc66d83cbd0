"""Tests of the split protocols, augmentation, the learning rate schedule and calibration."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toponode_model.datasets.dataset_manifest import Example
from toponode_model.enums import LABELS_BY_CLASS_COUNT, View
from toponode_model.errors import DatasetError, ModelError
from toponode_model.evaluation.holdout import count_leaked_samples
from toponode_model.training.augment import Augmentation, augment_tensor
from toponode_model.training.calibration import (
    choose_threshold,
    compute_class_weights,
    fit_temperature,
)
from toponode_model.training.config import create_training_config
from toponode_model.training.history import Epoch, compute_next_learning_rate
from toponode_model.training.image_store import ImageRecord
from toponode_model.training.metadata import ImageMetadata
from toponode_model.training.split import Sample, split_images


def build_records(patient_counts, images_per_patient=2):
    """Build image records for `patient_counts` patients of the classes none, small and large."""
    return [
        ImageRecord(
            example=Example(f"{label}{patient_index}", Path(), View.FRONTAL, label),
            pixel_digest=f"{label}{patient_index}.{image_index}",
            is_synthetic=True,
            metadata=ImageMetadata(),
            scratch_offset_bytes=0,
        )
        for label, patient_count in zip(LABELS_BY_CLASS_COUNT[3], patient_counts, strict=True)
        for patient_index in range(patient_count)
        for image_index in range(images_per_patient)
    ]


def get_patient_labels(samples: list[Sample]):
    return {sample.record.example.patient: sample.record.example.label for sample in samples}


def count_patients_by_label(samples):
    return Counter(get_patient_labels(samples).values())


@given(patient_counts=st.tuples(*[st.integers(3, 40)] * 3), seed=st.integers(0, 99))
def test_patient_protocol_partitions_patients_with_every_class_in_each_part(patient_counts, seed):
    split = split_images(build_records(patient_counts), create_training_config(seed=seed))

    labels_by_part = [get_patient_labels(samples) for samples in split.parts.values()]
    assert sum(map(len, labels_by_part)) == sum(patient_counts)
    assert len(set().union(*labels_by_part)) == sum(patient_counts)
    for patient_labels in labels_by_part:
        assert set(patient_labels.values()) == set(LABELS_BY_CLASS_COUNT[3])
    assert {sample.augmentation for sample in split.validation + split.test} == {
        Augmentation.ORIGINAL
    }


def test_patient_protocol_holds_out_30_percent_of_each_class():
    split = split_images(build_records((229, 65, 32)), create_training_config())

    assert count_patients_by_label(split.test) == {"none": 69, "small": 20, "large": 10}
    assert count_leaked_samples(split) == 0


def test_paper_protocol_reproduces_published_counts_and_leak():
    records = build_records((224, 125, 106), images_per_patient=1)

    split = split_images(records, create_training_config(protocol="paper"))

    assert (len(split.train), len(split.validation), len(split.test)) == (1965, 492, 273)
    assert count_leaked_samples(split) > 265


def test_folds_hold_out_each_patient_once():
    records = build_records((9, 7, 5))

    splits = [
        split_images(records, create_training_config(fold=fold, folds=4)) for fold in range(4)
    ]

    test_patients = [get_patient_labels(split.test) for split in splits]
    assert sum(map(len, test_patients)) == 21
    assert len(set().union(*test_patients)) == 21


def test_shuffled_labels_preserve_test_part_and_class_balance():
    records = build_records((20, 20, 20))

    true_split = split_images(records, create_training_config(shuffled_labels=False))
    shuffled_split = split_images(records, create_training_config(shuffled_labels=True))

    assert shuffled_split.test == true_split.test
    assert get_patient_labels(shuffled_split.train) != get_patient_labels(true_split.train)
    assert count_patients_by_label(shuffled_split.train) == count_patients_by_label(
        true_split.train
    )


def test_split_with_too_few_patients_reports_class_sizes():
    with pytest.raises(DatasetError, match="9 none, 9 small, 2 large"):
        split_images(build_records((9, 9, 2)), create_training_config())


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"epochs": 0}, "--epochs 0"),
        ({"architecture": "vgg16", "width": 0.5}, "Only Xception"),
        ({"architecture": "inceptionv3", "size": 64}, "--size is 64.*at least 75"),
    ],
)
def test_training_config_rejects_invalid_setting(overrides, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        create_training_config(**overrides)


@pytest.mark.parametrize(
    ("augmentation", "expected_row_and_column_signs"),
    [
        (Augmentation.TURNED_LEFT, (-1, -1)),
        (Augmentation.TURNED_RIGHT, (1, -1)),
        (Augmentation.SHIFTED_UP_RIGHT, (-1, 1)),
        (Augmentation.SHIFTED_DOWN_LEFT, (1, -1)),
        (Augmentation.CROPPED, (0, 0)),
    ],
)
def test_augmentation_moves_spot_without_resizing_it(augmentation, expected_row_and_column_signs):
    input_tensor = np.full((100, 100), -1, np.float32)
    input_tensor[47:53, 77:83] = 1
    original_centroid = (49.5, 79.5)

    spot = augment_tensor(input_tensor, augmentation, np.random.default_rng(1)).astype(float) + 1

    centroid = [np.average(coordinates, weights=spot) for coordinates in np.indices(spot.shape)]
    displacement = np.round(np.subtract(centroid, original_centroid), 2)
    assert tuple(np.sign(displacement)) == expected_row_and_column_signs
    assert spot.sum() == pytest.approx(6 * 6 * 2, rel=0.02)


def test_learning_rate_halves_after_every_three_epochs_without_improvement():
    history = []
    for validation_loss in (5, 4, 4, 6, 4, 4, 4, 4, 3, 3):
        epoch = Epoch(
            learning_rate=compute_next_learning_rate(history, initial_rate=8),
            loss=0,
            accuracy=0,
            validation_loss=validation_loss,
            validation_accuracy=0,
            seconds=0,
        )
        history.append(epoch)

    assert [epoch.learning_rate for epoch in history] == [8, 8, 8, 8, 8, 4, 4, 4, 2, 2]


def test_class_weights_give_each_class_equal_total_weight():
    targets = np.array([0] * 9 + [1])

    sample_weights = compute_class_weights(targets, class_count=2)[targets]

    assert np.bincount(targets, sample_weights) == pytest.approx([5, 5])


def test_fit_temperature_corrects_overconfidence():
    rng = np.random.default_rng(0)
    calibrated_logits = rng.normal(size=(4000, 2))
    polyp_probabilities = 1 / (1 + np.exp(calibrated_logits[:, 0] - calibrated_logits[:, 1]))
    targets = (rng.random(4000) < polyp_probabilities).astype(int)

    assert fit_temperature(4 * calibrated_logits, targets) == pytest.approx(4, rel=0.1)


def test_choose_threshold_returns_midpoint_between_separable_classes():
    scores = np.array([0.1, 0.2, 0.4, 0.9])
    has_polyp = np.array([False, False, True, True])

    assert choose_threshold(scores, has_polyp) == pytest.approx(0.3)


@pytest.mark.parametrize("min_sensitivity", [0.1, 0.7, 0.9, 1])
def test_choose_threshold_returns_highest_that_reaches_sensitivity(min_sensitivity):
    has_polyp = np.arange(60) % 2 == 0
    for seed in range(20):
        scores = np.random.default_rng(seed).uniform(0.05, 0.85, 60)
        if seed % 2:  # Half of the runs have scores that are better than chance.
            scores[has_polyp] += 0.1
        scores = scores.round(2)

        threshold = choose_threshold(scores, has_polyp, min_sensitivity)

        lowest_flagged_score = scores[scores >= threshold].min()
        assert np.mean(scores[has_polyp] >= lowest_flagged_score) >= min_sensitivity
        assert np.mean(scores[has_polyp] > lowest_flagged_score) < min_sensitivity
