"""Aggregation of per-image results into one result for each patient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from toponode_model.enums import Label, Verdict
from toponode_model.evaluation.statistics import BoolArray, NumberArray
from toponode_model.study_aggregation import combine_verdicts
from toponode_model.training.image_store import ImageRecord
from toponode_model.training.predictions import Prediction

UNINFORMATIVE_SCORE = 0.5  # Every patient's score if no ranking of the patients is possible.

_MIN_DENOMINATOR = 1e-30


@dataclass(frozen=True)
class ScoredImage:
    """The result for one image, from a bundle or from another model's score table."""

    image: ImageRecord
    verdict: Verdict
    score: float
    # The probability that a polyp is large rather than small. None if the model has no sizes.
    large_probability: float | None = None

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        """Convert a bundle's prediction."""
        large_probability = None
        match prediction.probabilities:
            case [_, small, large]:
                large_probability = large / max(small + large, _MIN_DENOMINATOR)
        return cls(
            prediction.sample.record,
            prediction.assessment.verdict,
            prediction.assessment.score or 0,
            large_probability,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PatientResults:
    """Parallel sequences with one item for each patient, sorted by patient ID."""

    patient_ids: list[str]
    is_positive: BoolArray  # The reference label says that the patient has a polyp.
    scores: NumberArray
    is_flagged: BoolArray  # The patient counts as predicted positive.
    is_assessed: BoolArray  # At least one of the patient's images has a verdict.
    representative_images: list[ImageRecord]  # An image with the patient's most severe label.
    large_probabilities: NumberArray  # The maximum over the flagged images, or NaN.


def aggregate_predictions(predictions: Sequence[Prediction]) -> PatientResults:
    """Combine a bundle's per-image predictions by patient."""
    return aggregate_by_patient(map(ScoredImage.from_prediction, predictions))


def aggregate_by_patient(scored_images: Iterable[ScoredImage]) -> PatientResults:
    """Combine images by patient as the node does: the highest score of an assessed image counts.

    A "not assessed" verdict must not improve the metrics. A patient with no assessed image
    therefore counts as misclassified in either class, and contributes to the AUC at chance level.
    """
    images_by_patient: dict[str, list[ScoredImage]] = defaultdict(list)
    for scored_image in scored_images:
        images_by_patient[scored_image.image.example.patient].append(scored_image)
    patient_ids = sorted(images_by_patient)
    image_groups = [images_by_patient[patient_id] for patient_id in patient_ids]

    representative_images = [_select_most_severe_image(group) for group in image_groups]
    is_positive = np.array([has_polyp(image) for image in representative_images])
    verdicts = np.array(
        [combine_verdicts(scored.verdict for scored in group) for group in image_groups]
    )
    is_assessed = verdicts != Verdict.NOT_ASSESSED
    scores = np.array([_get_max_assessed_score(group) for group in image_groups])
    _impute_unassessed_scores(scores, is_positive, is_assessed)
    return PatientResults(
        patient_ids=patient_ids,
        is_positive=is_positive,
        scores=scores,
        is_flagged=np.where(is_assessed, verdicts == Verdict.POLYP_FOUND, ~is_positive),
        is_assessed=is_assessed,
        representative_images=representative_images,
        large_probabilities=np.array([_get_max_large_probability(group) for group in image_groups]),
    )


def has_polyp(image: ImageRecord) -> bool:
    """Return True if the reference label of `image` is a polyp of any size."""
    return image.example.label is not Label.NONE


def _select_most_severe_image(scored_images: Sequence[ScoredImage]) -> ImageRecord:
    labels_by_severity = list(Label)
    return max(
        (scored.image for scored in scored_images),
        key=lambda image: labels_by_severity.index(image.example.label),
    )


def _get_max_assessed_score(scored_images: Sequence[ScoredImage]) -> float:
    scores = (
        scored.score for scored in scored_images if scored.verdict is not Verdict.NOT_ASSESSED
    )
    return max(scores, default=np.nan)


def _get_max_large_probability(scored_images: Sequence[ScoredImage]) -> float:
    probabilities = (
        scored.large_probability
        for scored in scored_images
        if scored.verdict is Verdict.POLYP_FOUND and scored.large_probability is not None
    )
    return max(probabilities, default=np.nan)


def _impute_unassessed_scores(
    scores: NumberArray, is_positive: BoolArray, is_assessed: BoolArray
) -> None:
    """Set each unassessed patient's item of `scores` to the median of the opposite class.

    If either class has no assessed patient, set every score to `UNINFORMATIVE_SCORE`.
    """
    if not (is_assessed & is_positive).any() or not (is_assessed & ~is_positive).any():
        scores[:] = UNINFORMATIVE_SCORE
        return
    for is_in_class in (is_positive, ~is_positive):
        scores[is_in_class & ~is_assessed] = np.median(scores[is_assessed & ~is_in_class])
