"""Measures how far an image is from each decision boundary.

There are three boundaries: the score threshold, the boundary between small and large polyps, and
the out-of-distribution (OOD) limit. A gap is the signed distance from one of them.
"""

import numpy as np

from toponode_model.manifest import Manifest, Margins
from toponode_model.utils.arrays import Floats


def compute_boundary_gaps(manifest: Manifest, logits: Floats, distances: Floats) -> Floats:
    """Return one row of three gaps for each image, given its `logits` and its OOD distance.

    The gaps are positive if the score is above the threshold, if large is more likely than small,
    and if the image is within the OOD limit. The first two gaps are in uncalibrated logits.
    """
    temperature = manifest.calibration.temperature
    calibrated_logits = logits.astype(np.float64) / temperature
    polyp_log_odds = np.logaddexp.reduce(calibrated_logits[:, 1:], axis=1) - calibrated_logits[:, 0]
    threshold_log_odds = np.log(manifest.threshold / (1 - manifest.threshold))
    score_gaps = temperature * (polyp_log_odds - threshold_log_odds)
    size_gaps = logits[:, -1] - logits[:, 1]
    return np.stack([score_gaps, size_gaps, 1 - distances], axis=1)


def are_outside_margins(gaps: Floats, margins: Margins) -> list[bool]:
    """Return, for each row of `gaps`, whether an error within `margins` cannot change the result.

    The value is always False for an OOD image, because no error was measured on such images.
    """
    score_gaps, size_gaps, ood_gaps = gaps.T
    is_verdict_certain = np.abs(score_gaps) > margins.score
    is_size_certain = (score_gaps < 0) | (np.abs(size_gaps) >= margins.size)
    is_in_distribution = ood_gaps > margins.distance
    is_finite = np.isfinite(gaps).all(axis=1)
    return list(map(bool, is_verdict_certain & is_size_certain & is_in_distribution & is_finite))
