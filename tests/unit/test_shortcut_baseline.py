"""The shortcut baseline learns any feature that separates the classes, except a polyp."""

from functools import partial

import numpy as np
import pytest

from tests.support.cohorts import SHORTCUT_TRANSFORMS, write_cohort
from toponode_model.datasets.dataset_manifest import Example
from toponode_model.enums import Label, Verdict, View
from toponode_model.evaluation.patients import ScoredImage, aggregate_by_patient
from toponode_model.evaluation.shortcut_baseline import fit_shortcut_baseline
from toponode_model.evaluation.shortcut_features import ShortcutFeatures, extract_shortcut_features
from toponode_model.training.config import create_training_config
from toponode_model.training.image_store import ImageRecord, open_image_store
from toponode_model.utils.progress import ignore_progress


def fit_on_images(images):
    patients = aggregate_by_patient(
        ScoredImage(image, Verdict.NO_POLYP_FOUND, score=0) for image in images
    )
    return fit_shortcut_baseline(patients, images, training_images=[])


def fit_on_dataset(directory):
    extract_features = partial(extract_shortcut_features, framing="colon")
    config = create_training_config(size=71)
    with open_image_store(
        directory, config, ignore_progress, directory, extract_features
    ) as image_store:
        return fit_on_images(image_store.records)


def fit_on_matrix(feature_matrix, is_positive):
    """Fit the baseline on one single-image patient for each row of `feature_matrix`."""
    descriptions = tuple(f"feature {index}" for index in range(feature_matrix.shape[1]))
    images = []
    for index, row in enumerate(feature_matrix):
        label = Label.POLYP if is_positive[index] else Label.NONE
        features = ShortcutFeatures(
            categories=(), numeric_values=row.astype(np.float32), numeric_descriptions=descriptions
        )
        example = Example(str(index), None, View.FRONTAL, label)
        # The baseline reads only the example and the features.
        images.append(ImageRecord(example, str(index), False, None, 0, features=features))
    return fit_on_images(images)


def estimate_perfect_model_auc_difference(baseline):
    return baseline.estimate_auc_difference(baseline.is_positive.astype(float))


@pytest.mark.slow
@pytest.mark.parametrize("shortcut", SHORTCUT_TRANSFORMS)
def test_baseline_matches_perfect_model_on_shortcut(tmp_path, shortcut):
    write_cohort(tmp_path, patient_count=60, seed=1, shortcut=shortcut)

    baseline = fit_on_dataset(tmp_path)

    assert baseline.estimate_auc().value > 0.95
    assert estimate_perfect_model_auc_difference(baseline).low <= 0


@pytest.mark.slow
def test_baseline_cannot_detect_obvious_polyps(tmp_path):
    write_cohort(tmp_path, patient_count=120, seed=1)

    baseline = fit_on_dataset(tmp_path)

    assert baseline.estimate_auc().low < 0.5
    assert estimate_perfect_model_auc_difference(baseline).low > 0.15


@pytest.mark.parametrize("shift_signs", [(1, 1), (-1, 1)], ids=["higher", "higher or lower"])
def test_baseline_finds_single_predictive_feature(shift_signs):
    rng = np.random.default_rng(0)
    feature_matrix = rng.normal(size=(80, 50))
    is_positive = np.arange(80) % 2 == 0
    feature_matrix[:, 7] += np.where(is_positive, 8 * rng.choice(shift_signs, 80), 0)

    baseline = fit_on_matrix(feature_matrix, is_positive)

    assert baseline.estimate_auc().value > 0.95


@pytest.mark.slow
def test_baseline_interval_rarely_excludes_chance_on_noise():
    rng = np.random.default_rng(0)
    is_positive = np.arange(60) % 2 == 0

    baselines = [fit_on_matrix(rng.normal(size=(60, 30)), is_positive) for _ in range(60)]

    false_positive_count = sum(baseline.estimate_auc().low > 0.5 for baseline in baselines)
    assert false_positive_count <= 3
