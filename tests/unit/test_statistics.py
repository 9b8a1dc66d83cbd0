"""The metrics and their confidence intervals, against published values and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from toponode_model.evaluation.metrics import ImageMetrics, PatientMetrics
from toponode_model.evaluation.patients import PatientResults
from toponode_model.evaluation.statistics import (
    estimate_auc,
    estimate_auc_difference,
    estimate_proportion,
)

SMALL_SAMPLE_IS_POSITIVE = np.arange(6) < 3
SMALL_SAMPLE_PERFECT_SCORES = SMALL_SAMPLE_IS_POSITIVE.astype(float)


def test_image_metrics_reproduce_published_values_from_published_confusion_matrix():
    true_indices = [1] * 255 + [0] * 237
    predicted_indices = [1] * 251 + [0] * 4 + [1] * 1 + [0] * 236

    metrics = ImageMetrics.from_class_indices(true_indices, predicted_indices, class_count=2)

    assert metrics.confusion == [[236, 1], [4, 251]]
    assert f"{metrics.accuracy:.2%}" == "98.98%"
    assert f"{metrics.precision:.2%}" == "98.97%"
    assert f"{metrics.recall:.2%}" == "99.00%"
    assert f"{metrics.f1:.2%}" == "98.98%"


@given(seed=st.integers(0, 999), patient_count=st.integers(4, 60))
def test_patient_metrics_agree_with_scikit_learn(seed, patient_count):
    rng = np.random.default_rng(seed)
    # The fixed values ensure that no metric has a zero denominator. Rounding produces ties.
    is_positive = np.r_[True, False, True, False, rng.random(patient_count - 4) < 0.4]
    scores = np.r_[1, 0, rng.random(patient_count - 2).round(1)]
    baseline_scores = rng.random(patient_count).round(1)
    is_flagged = scores >= 0.5
    patients = PatientResults(
        patient_ids=[],
        is_positive=is_positive,
        scores=scores,
        is_flagged=is_flagged,
        is_assessed=np.ones(patient_count, bool),
        representative_images=[],
        large_probabilities=scores,
    )

    metrics = PatientMetrics.from_patients(patients)
    auc_difference = estimate_auc_difference(is_positive, scores, baseline_scores)

    expected_auc = roc_auc_score(is_positive, scores)
    for estimate, expected_value in (
        (metrics.sensitivity, recall_score(is_positive, is_flagged)),
        (metrics.specificity, recall_score(~is_positive, ~is_flagged)),
        (metrics.positive_predictive_value, precision_score(is_positive, is_flagged)),
        (metrics.negative_predictive_value, precision_score(~is_positive, ~is_flagged)),
        (metrics.auc, expected_auc),
        (auc_difference, expected_auc - roc_auc_score(is_positive, baseline_scores)),
    ):
        assert estimate.value == pytest.approx(expected_value)
        assert estimate.low - 1e-9 <= estimate.value <= estimate.high + 1e-9


def test_estimate_auc_has_wide_interval_for_small_perfect_sample():
    assert estimate_auc(SMALL_SAMPLE_IS_POSITIVE, SMALL_SAMPLE_PERFECT_SCORES).low < 0.7


def test_estimate_auc_difference_has_wide_interval_for_two_perfect_models():
    difference = estimate_auc_difference(
        SMALL_SAMPLE_IS_POSITIVE, SMALL_SAMPLE_PERFECT_SCORES, SMALL_SAMPLE_PERFECT_SCORES
    )

    assert difference.low < -0.3
    assert difference.high > 0.3


def test_estimate_auc_returns_none_for_single_class():
    assert estimate_auc(np.ones(3, bool), np.ones(3)) is None


def test_estimate_proportion_gives_wilson_bound_for_ten_successes():
    assert estimate_proportion(np.ones(10, bool)).low == pytest.approx(0.7225, abs=1e-4)


def test_estimate_proportion_returns_none_for_empty_sample():
    assert estimate_proportion(np.ones(0, bool)) is None


def test_auc_intervals_have_95_percent_coverage():
    rng = np.random.default_rng(0)
    is_positive = np.arange(80) < 25
    true_auc = 0.8019  # Of two normal distributions that are 1.2 standard deviations apart.
    is_auc_covered = []
    is_difference_covered = []

    for _ in range(400):
        scores = rng.normal(np.where(is_positive, 1.2, 0))
        random_scores = rng.normal(size=80)
        auc = estimate_auc(is_positive, scores)
        difference = estimate_auc_difference(is_positive, scores, random_scores)
        is_auc_covered.append(auc.low <= true_auc <= auc.high)
        is_difference_covered.append(difference.low <= true_auc - 0.5 <= difference.high)

    assert np.mean(is_auc_covered) == pytest.approx(0.95, abs=0.03)
    assert np.mean(is_difference_covered) == pytest.approx(0.95, abs=0.03)
