"""Confidence intervals for proportions. The node uses them, so SciPy is not imported."""

import math
from statistics import NormalDist

from toponode_model.records import Estimate


def compute_bonferroni_z(comparison_count: int) -> float:
    """Return the two-sided 95% z-score, with Bonferroni's correction for `comparison_count`."""
    return NormalDist().inv_cdf(1 - 0.025 / comparison_count)


Z_95 = compute_bonferroni_z(1)


def compute_wilson_interval(
    success_count: int, total_count: int, z: float = Z_95
) -> Estimate | None:
    """Return the proportion with its Wilson score interval, or None if `total_count` is 0."""
    if not total_count:
        return None
    failure_count = total_count - success_count
    denominator = total_count + z**2
    center = (success_count + z**2 / 2) / denominator
    half_width = z * math.sqrt(success_count * failure_count / total_count + z**2 / 4) / denominator
    return Estimate(
        value=success_count / total_count,
        low=max(0, center - half_width),
        high=min(1, center + half_width),
    )


def format_auc(estimate: Estimate | None) -> str:
    """Format an AUC as "0.85 (0.78 to 0.92)", or as a dash if `estimate` is None."""
    return _format_estimate(estimate, ".2f")


def format_proportion(estimate: Estimate | None) -> str:
    """Format a proportion as "85% (78% to 92%)", or as a dash if `estimate` is None."""
    return _format_estimate(estimate, ".0%")


def _format_estimate(estimate: Estimate | None, format_spec: str) -> str:
    if estimate is None:
        return "–"
    interval = f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}"
    return f"{estimate.value:{format_spec}} ({interval})"
