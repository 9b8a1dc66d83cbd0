"""Estimates with confidence intervals that remain valid for small samples and perfect scores.

Each `z` parameter is the standard normal quantile that sets an interval's width. The default gives
a 95% interval.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import brentq

from toponode_model.confidence_intervals import Z_95, compute_wilson_interval
from toponode_model.records import Estimate

BoolArray = NDArray[np.bool_]
NumberArray = NDArray[Any]

CHANCE_AUC = 0.5

_ROOT_BRACKET_MARGIN = 1e-12  # Keeps the root search away from the trivial roots at 0 and 1.
_MIN_VARIANCE = 1e-15  # A smaller variance is treated as zero.


def estimate_proportion(is_success: BoolArray, z: float = Z_95) -> Estimate | None:
    """Return the proportion of true values with its Wilson interval, or None for an empty array."""
    return compute_wilson_interval(int(is_success.sum()), is_success.size, z)


def compute_auc(is_positive: BoolArray, scores: NumberArray) -> float:
    """Return the area under the ROC curve. Both classes must be present."""
    positive_placements, _ = _compute_placement_values(is_positive, scores)
    return float(positive_placements.mean())


def estimate_auc(is_positive: BoolArray, scores: NumberArray, z: float = Z_95) -> Estimate | None:
    """Return the AUC with a score interval, or None if a class is missing.

    The interval uses Hanley and McNeil's variance. A bootstrap or DeLong interval would have zero
    width at an AUC of 1, however small the sample.
    """
    positive_count = int(is_positive.sum())
    negative_count = is_positive.size - positive_count
    if not positive_count or not negative_count:
        return None
    observed_auc = compute_auc(is_positive, scores)

    def compute_excess_distance(true_auc: float) -> float:
        """Return the distance from `true_auc` to `observed_auc`, minus `z` standard errors."""
        tail_terms = (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        size_factor = 1 + (is_positive.size / 2 - 1) * tail_terms
        variance = true_auc * (1 - true_auc) * size_factor / (positive_count * negative_count)
        return abs(observed_auc - true_auc) - z * math.sqrt(variance)

    interior_auc = min(max(observed_auc, _ROOT_BRACKET_MARGIN), 1 - _ROOT_BRACKET_MARGIN)
    return Estimate(
        value=observed_auc,
        low=brentq(compute_excess_distance, 0, interior_auc) if observed_auc > 0 else 0,
        high=brentq(compute_excess_distance, interior_auc, 1) if observed_auc < 1 else 1,
    )


def estimate_auc_difference(
    is_positive: BoolArray,
    scores: NumberArray,
    baseline_scores: NumberArray,
    z: float = Z_95,
    baseline_z: float = Z_95,
) -> Estimate:
    """Return the AUC of `scores` minus the AUC of `baseline_scores` on the same patients.

    The interval combines the two AUCs' intervals with DeLong's correlation (Zou and Donner's MOVER
    method), so its width is nonzero even if both AUCs are 1. Both classes must be present.
    """
    model = estimate_auc(is_positive, scores, z)
    baseline = estimate_auc(is_positive, baseline_scores, baseline_z)
    assert model is not None
    assert baseline is not None
    correlation = _compute_auc_correlation(is_positive, scores, baseline_scores)

    def combine_margins(model_margin: float, baseline_margin: float) -> float:
        cross_term = 2 * correlation * model_margin * baseline_margin
        return math.sqrt(max(0, model_margin**2 + baseline_margin**2 - cross_term))

    difference = model.value - baseline.value
    lower_margin = combine_margins(model.value - model.low, baseline.high - baseline.value)
    upper_margin = combine_margins(model.high - model.value, baseline.value - baseline.low)
    return Estimate(
        value=difference,
        low=max(-1, difference - lower_margin),
        high=min(1, difference + upper_margin),
    )


def _compute_auc_correlation(
    is_positive: BoolArray, scores: NumberArray, baseline_scores: NumberArray
) -> float:
    """Return DeLong's estimate of the correlation of two AUCs, or 0 if either has no variance."""
    covariance = np.zeros((2, 2))
    for placements, baseline_placements in zip(
        _compute_placement_values(is_positive, scores),
        _compute_placement_values(is_positive, baseline_scores),
        strict=True,
    ):
        covariance += np.cov(placements, baseline_placements, bias=True) / placements.size
    variance, baseline_variance = covariance.diagonal()
    if min(variance, baseline_variance) <= _MIN_VARIANCE:
        return 0
    return float(covariance[0, 1] / math.sqrt(variance * baseline_variance))


def _compute_placement_values(
    is_positive: BoolArray, scores: NumberArray
) -> tuple[NumberArray, NumberArray]:
    """Return DeLong's placement values of the positive patients and of the negative patients.

    A patient's placement value is the fraction of the other class that is ranked correctly
    relative to that patient. A tie counts as one half.
    """
    is_negative = ~is_positive
    ranks = stats.rankdata(scores)
    lower_negative_counts = ranks[is_positive] - stats.rankdata(scores[is_positive])
    lower_positive_counts = ranks[is_negative] - stats.rankdata(scores[is_negative])
    return lower_negative_counts / is_negative.sum(), 1 - lower_positive_counts / is_positive.sum()
