"""Per-image metrics as the paper reports them, and per-patient diagnostic metrics.

The field names of the records in this module are keys in `evaluation.json` and `comparison.json`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from sklearn.metrics import accuracy_score, confusion_matrix, precision_recall_fscore_support

from toponode_model.assessment import compute_polyp_score
from toponode_model.confidence_intervals import Z_95
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, get_class_index
from toponode_model.evaluation.patients import PatientResults
from toponode_model.evaluation.statistics import (
    BoolArray,
    NumberArray,
    estimate_auc,
    estimate_proportion,
)
from toponode_model.evaluation_record import DetectionMetrics, SizeMetrics
from toponode_model.records import Estimate, Record
from toponode_model.training.image_store import ImageRecord
from toponode_model.training.predictions import Prediction

_CALIBRATION_BIN_COUNT = 5
_ALL_PATIENTS = slice(None)
_UNKNOWN_GROUP = "not stated"
_SEX_GROUPS = {"F": "female", "M": "male", "O": "other"}


class ClassProbabilities(NamedTuple):
    """The reference classes and the predicted probabilities of a set of images."""

    classes: tuple[Label, ...]
    true_indices: NumberArray  # For each image, the index of its label in `classes`.
    probabilities: NumberArray  # One row for each image, and one column for each class.


def tabulate_probabilities(predictions: Sequence[Prediction]) -> ClassProbabilities:
    """Arrange `predictions` by class. The two sizes are merged if any polyp's size is unknown."""
    labels = [prediction.sample.record.example.label for prediction in predictions]
    probabilities = np.array([prediction.probabilities for prediction in predictions])
    if Label.POLYP in labels:
        probabilities = np.column_stack([probabilities[:, 0], compute_polyp_score(probabilities)])
    class_count = probabilities.shape[1]
    true_indices = np.array([get_class_index(label, class_count) for label in labels])
    return ClassProbabilities(LABELS_BY_CLASS_COUNT[class_count], true_indices, probabilities)


class ImageMetrics(Record):
    """Multiclass metrics, in which each image is predicted as its most probable class."""

    images: int
    accuracy: float
    precision: float  # Precision, recall and F1 are macro averages over the classes.
    recall: float
    f1: float
    confusion: list[list[int]]  # One row for each true class, one column for each predicted class.

    @classmethod
    def from_class_indices(
        cls, true_indices: Sequence[int], predicted_indices: Sequence[int], class_count: int
    ) -> Self:
        """Compute the metrics from each image's true and predicted class index."""
        labels = range(class_count)
        precision, recall, f1, _ = precision_recall_fscore_support(
            true_indices, predicted_indices, labels=labels, average="macro", zero_division=0
        )
        return cls(
            images=len(true_indices),
            accuracy=accuracy_score(true_indices, predicted_indices),
            precision=precision,
            recall=recall,
            f1=f1,
            confusion=confusion_matrix(true_indices, predicted_indices, labels=labels).tolist(),
        )

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction]) -> Self:
        """Compute the metrics from the probabilities in `predictions`, ignoring the verdicts."""
        classes, true_indices, probabilities = tabulate_probabilities(predictions)
        predicted_indices = probabilities.argmax(axis=1)
        return cls.from_class_indices(
            true_indices.tolist(), predicted_indices.tolist(), len(classes)
        )


class PatientMetrics(DetectionMetrics):
    """Binary metrics of polyp against no polyp. A metric is None if its denominator is zero."""

    not_assessed: int  # The number of patients with no verdict, who count as misclassified.
    positive_predictive_value: Estimate | None
    negative_predictive_value: Estimate | None
    accuracy: Estimate | None

    @classmethod
    def from_patients(
        cls, patients: PatientResults, subset: BoolArray | slice = _ALL_PATIENTS
    ) -> Self:
        """Compute the metrics of the patients that `subset` selects."""
        is_positive = patients.is_positive[subset]
        is_flagged = patients.is_flagged[subset]
        return cls(
            **dict(compute_validation_metrics(patients, subset)),
            not_assessed=int((~patients.is_assessed[subset]).sum()),
            positive_predictive_value=estimate_proportion(is_positive[is_flagged]),
            negative_predictive_value=estimate_proportion(~is_positive[~is_flagged]),
            accuracy=estimate_proportion(is_positive == is_flagged),
        )


def compute_validation_metrics(
    patients: PatientResults, subset: BoolArray | slice = _ALL_PATIENTS, z: float = Z_95
) -> DetectionMetrics:
    """Return the sensitivity, specificity and AUC that the validation criteria test."""
    is_positive = patients.is_positive[subset]
    is_flagged = patients.is_flagged[subset]
    return DetectionMetrics(
        with_polyps=int(is_positive.sum()),
        without_polyps=int((~is_positive).sum()),
        sensitivity=estimate_proportion(is_flagged[is_positive], z),
        specificity=estimate_proportion(~is_flagged[~is_positive], z),
        auc=estimate_auc(is_positive, patients.scores[subset], z),
    )


def compute_size_metrics(patients: PatientResults, z: float) -> SizeMetrics:
    """Return the metrics of large against small, among flagged patients with a known polyp size."""
    labels = np.array([image.example.label for image in patients.representative_images])
    has_known_size = np.isin(labels, (Label.SMALL, Label.LARGE))
    is_included = has_known_size & ~np.isnan(patients.large_probabilities)
    is_large = labels[is_included] == Label.LARGE
    large_probabilities = patients.large_probabilities[is_included]
    return SizeMetrics(
        auc=estimate_auc(is_large, large_probabilities, z),
        large_called_large=estimate_proportion(large_probabilities[is_large] > 0.5, z),
    )


def build_subgroup_masks(
    patients: PatientResults, get_group: Callable[[ImageRecord], str]
) -> dict[str, BoolArray]:
    """Return a mask of the patients for each group name that `get_group` gives, sorted by name."""
    group_names = np.array([get_group(image) for image in patients.representative_images])
    return {name: group_names == name for name in np.unique(group_names).tolist()}


def compute_subgroup_metrics(
    patients: PatientResults, get_group: Callable[[ImageRecord], str]
) -> dict[str, PatientMetrics]:
    """Return the metrics of each subgroup, by the group name that `get_group` gives."""
    return {
        name: PatientMetrics.from_patients(patients, mask)
        for name, mask in build_subgroup_masks(patients, get_group).items()
    }


def get_age_group(image: ImageRecord) -> str:
    """Return the name of the age band of the patient in `image`."""
    age_years = image.metadata.age_years
    if age_years is None:
        return _UNKNOWN_GROUP
    if age_years < 50:
        return "49 or under"
    if age_years < 65:
        return "50 to 64"
    return "65 or over"


def get_sex_group(image: ImageRecord) -> str:
    """Return the display name of the Patient's Sex code of `image`."""
    return _SEX_GROUPS.get(image.metadata.sex, _UNKNOWN_GROUP)


def get_scanner_group(image: ImageRecord) -> str:
    """Return the manufacturer and model of the scanner that acquired `image`."""
    return image.metadata.scanner


class CalibrationBin(Record):
    """The patients whose scores are in one interval of the calibration plot."""

    patients: int
    mean_score: float
    with_polyps: float  # The fraction of these patients who have a polyp.


class CalibrationMetrics(Record):
    """The Brier score and the non-empty calibration bins of the assessed patients."""

    brier: float | None
    bins: list[CalibrationBin]

    @classmethod
    def from_patients(cls, patients: PatientResults) -> Self:
        """Compute the metrics, which are empty if another model's scores are not probabilities."""
        is_positive = patients.is_positive[patients.is_assessed]
        scores = patients.scores[patients.is_assessed]
        if not scores.size or ((scores < 0) | (scores > 1)).any():
            return cls(brier=None, bins=[])
        bin_indices = np.minimum(
            (scores * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1
        )
        bin_masks = [bin_indices == bin_index for bin_index in np.unique(bin_indices)]
        return cls(
            brier=float(np.mean((scores - is_positive) ** 2)),
            bins=[
                CalibrationBin(
                    patients=int(mask.sum()),
                    mean_score=scores[mask].mean(),
                    with_polyps=is_positive[mask].mean(),
                )
                for mask in bin_masks
            ],
        )
