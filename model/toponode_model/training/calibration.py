"""Computes class weights and loss, and fits the softmax temperature and the decision threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from toponode_model.utils.arrays import Floats

Targets = NDArray[np.int32]  # The true class index of each sample.

# Without a lower bound, a validation set with no errors would drive the temperature to 0, and
# every score to 0 or 1.
_TEMPERATURE_BOUNDS = (0.5, 100.0)
_FALLBACK_THRESHOLD = 0.5
_MIN_THRESHOLD = 1e-6
_ROUNDING_TOLERANCE = 1e-9


def compute_class_weights(targets: Targets, class_count: int) -> Floats:
    """Return the weight of each class that makes all classes contribute equally to the loss."""
    sample_counts = np.maximum(np.bincount(targets, minlength=class_count), 1)
    return np.asarray(len(targets) / (class_count * sample_counts), np.float32)


def compute_cross_entropy(
    logits: Floats, targets: Targets, sample_weights: Floats | None = None
) -> float:
    """Return the weighted mean cross-entropy, which is not finite if the network diverged."""
    with np.errstate(invalid="ignore"):
        log_probabilities = log_softmax(logits.astype(np.float64), axis=1)
    losses = -log_probabilities[np.arange(len(targets)), targets]
    return float(np.average(losses, weights=sample_weights))


def fit_temperature(logits: Floats, targets: Targets) -> float:
    """Return the divisor of `logits` that minimizes the cross-entropy (temperature scaling)."""
    optimum = minimize_scalar(
        lambda log_temperature: compute_cross_entropy(logits / np.exp(log_temperature), targets),
        bounds=np.log(_TEMPERATURE_BOUNDS),
    )
    return round(float(np.exp(optimum.x)), 4)


def compute_patient_maxima(patient_ids: Sequence[str], values: NDArray[Any]) -> NDArray[Any]:
    """Return the maximum of each patient's `values`, ordered by patient ID.

    `patient_ids` and `values` have one item for each image.
    """
    unique_patient_ids, patient_indices = np.unique(patient_ids, return_inverse=True)
    maxima = np.full(len(unique_patient_ids), values.min(), values.dtype)
    np.maximum.at(maxima, patient_indices, values)
    return maxima


def choose_threshold(
    scores: NDArray[Any], has_polyp: NDArray[np.bool_], min_sensitivity: float | None = None
) -> float:
    """Return the highest threshold that reaches `min_sensitivity`.

    Without `min_sensitivity`, return the threshold that maximizes sensitivity plus specificity
    (Youden's index). The candidates are the midpoints between adjacent scores.
    """
    distinct_scores = np.unique(scores).astype(np.float64)
    if min_sensitivity:
        # Reaching the sensitivity may require a threshold below every score.
        distinct_scores = np.r_[0, distinct_scores]
    candidates = (distinct_scores[:-1] + distinct_scores[1:]) / 2
    if not candidates.size or has_polyp.all() or not has_polyp.any():
        return _FALLBACK_THRESHOLD
    miss_rates = _compute_fractions_below(scores[has_polyp], candidates)
    if min_sensitivity:
        best_index = np.flatnonzero(1 - miss_rates >= min_sensitivity - _ROUNDING_TOLERANCE)[-1]
    else:
        specificities = _compute_fractions_below(scores[~has_polyp], candidates)
        best_index = np.argmax(specificities - miss_rates)
    return float(np.clip(candidates[best_index], _MIN_THRESHOLD, 1 - _MIN_THRESHOLD))


def _compute_fractions_below(scores: NDArray[Any], thresholds: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.searchsorted(np.sort(scores), thresholds) / len(scores))
