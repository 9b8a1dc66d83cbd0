"""The shortcut baseline: a model that predicts the label from features that cannot show a polyp.

A shortcut is a property, such as the scanner or the scan's length, that happens to correlate with
the label. A network that does not exceed this baseline may have learned a shortcut.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from toponode_model.confidence_intervals import Z_95
from toponode_model.evaluation import statistics
from toponode_model.evaluation.patients import UNINFORMATIVE_SCORE, PatientResults, has_polyp
from toponode_model.evaluation.shortcut_features import Category, ShortcutFeatures
from toponode_model.evaluation.statistics import CHANCE_AUC, BoolArray, NumberArray, compute_auc
from toponode_model.records import Estimate
from toponode_model.training.image_store import ImageRecord

# In cross-validation, patients influence each other's scores, so the AUC varies more than that of a
# fixed model. Widened by this factor, the interval has its nominal coverage on random labels.
_INTERVAL_WIDENING_FACTOR = 1.6
_MIN_FOLD_COUNT = 3
_MAX_FOLD_COUNT = 5
_MAX_CATEGORY_COUNT = 200
_MAX_PATIENTS_PER_TREE = 2000
_MIN_STANDARD_DEVIATION = 1e-9


@dataclass(frozen=True, eq=False)
class ShortcutBaseline:
    """The baseline's scores for the test patients."""

    is_positive: BoolArray
    scores: NumberArray
    top_feature_description: str  # Describes the single feature that best separates the classes.

    def estimate_auc(self, z: float = Z_95) -> Estimate:
        """Return the baseline's AUC, with an interval that is widened for cross-validation."""
        auc = statistics.estimate_auc(self.is_positive, self.scores, _INTERVAL_WIDENING_FACTOR * z)
        assert auc is not None  # An evaluation always has both classes.
        return auc

    def estimate_auc_difference(self, model_scores: NumberArray, z: float = Z_95) -> Estimate:
        """Return the AUC of `model_scores` minus the baseline's AUC."""
        return statistics.estimate_auc_difference(
            self.is_positive, model_scores, self.scores, z, _INTERVAL_WIDENING_FACTOR * z
        )


def fit_shortcut_baseline(
    patients: PatientResults,
    test_images: Sequence[ImageRecord],
    training_images: Sequence[ImageRecord],
) -> ShortcutBaseline:
    """Score the test patients by the best of several models, chosen in nested cross-validation.

    Each candidate learns either from `training_images`, as the network did, or from the other test
    patients. A patient's own label influences neither their score nor the choice of its model.
    """
    test_groups = _group_by_patient(test_images)
    training_groups = list(_group_by_patient(training_images).values())
    features, descriptions = _build_feature_matrix([
        *(test_groups[patient_id] for patient_id in patients.patient_ids), *training_groups
    ])  # fmt: skip
    is_positive = patients.is_positive
    test_features, training_features = np.split(features, [len(is_positive)])

    is_training_positive = np.array([has_polyp(images[0]) for images in training_groups])
    training_fit_scores = []
    if _count_smaller_class(is_training_positive):
        training_fit_scores = [
            model.fit(training_features, is_training_positive).predict_scores(test_features)
            for model in _create_candidate_models()
        ]

    scores = _cross_validate(test_features, is_positive, training_fit_scores)
    if compute_auc(is_positive, scores) < CHANCE_AUC:
        # Exceeding a baseline that is worse than chance would show nothing.
        scores[:] = UNINFORMATIVE_SCORE
    top_feature_index = int(_compute_class_separation(test_features, is_positive).argmax())
    return ShortcutBaseline(is_positive, scores, descriptions[top_feature_index])


class _CandidateScores(NamedTuple):
    """One candidate's scores in one outer fold. No score comes from a fit on that patient."""

    selection_scores: NumberArray  # Of the patients outside the fold. They select the candidate.
    fold_scores: NumberArray


def _cross_validate(
    features: NumberArray, is_positive: BoolArray, training_fit_scores: Sequence[NumberArray]
) -> NumberArray:
    """Score each fold by the candidate that has the highest AUC on the other folds.

    `training_fit_scores` has the scores of each candidate that was fitted on the training patients.
    """
    scores = np.full(len(is_positive), UNINFORMATIVE_SCORE)
    for other_indices, fold_indices in _split_into_folds(is_positive):
        is_other_positive = is_positive[other_indices]
        candidates = [
            _CandidateScores(model_scores[other_indices], model_scores[fold_indices])
            for model_scores in training_fit_scores
        ]
        candidates += [
            model.fit_and_score(features[other_indices], is_other_positive, features[fold_indices])
            for model in _create_candidate_models()
        ]
        aucs = [
            compute_auc(is_other_positive, candidate.selection_scores) for candidate in candidates
        ]
        scores[fold_indices] = candidates[int(np.argmax(aucs))].fold_scores
    return scores


def _group_by_patient(images: Sequence[ImageRecord]) -> dict[str, list[ImageRecord]]:
    images_by_patient: dict[str, list[ImageRecord]] = defaultdict(list)
    for image in images:
        images_by_patient[image.example.patient].append(image)
    return images_by_patient


def _build_feature_matrix(
    patient_groups: Sequence[Sequence[ImageRecord]],
) -> tuple[NumberArray, list[str]]:
    """Return a matrix with one row for each patient's images, and a description of each column.

    A shortcut may be in only one of a patient's images, so the row has both the minimum and the
    maximum of each numeric feature.
    """
    feature_groups = [list(map(_get_features, images)) for images in patient_groups]
    category_sets = [
        {category for features in group for category in features.categories}
        for group in feature_groups
    ]
    common_categories = _select_common_categories(category_sets)
    rows = []
    for group, category_set in zip(feature_groups, category_sets, strict=True):
        indicators = [category in category_set for category in common_categories]
        values = [features.numeric_values for features in group]
        rows.append(np.r_[len(group), indicators, np.fmin.reduce(values), np.fmax.reduce(values)])
    numeric_descriptions = feature_groups[0][0].numeric_descriptions
    descriptions = [
        "the number of images",
        *(category.description for category in common_categories),
        *numeric_descriptions,
        *numeric_descriptions,
    ]
    # Standardized ranks make outliers and units irrelevant. A missing value ranks lowest.
    ranks = stats.rankdata(np.nan_to_num(rows, nan=-np.inf), axis=0)
    standard_deviations = np.maximum(ranks.std(axis=0), _MIN_STANDARD_DEVIATION)
    return (ranks - ranks.mean(axis=0)) / standard_deviations, descriptions


def _get_features(image: ImageRecord) -> ShortcutFeatures:
    """Return the features that `extract_shortcut_features` attached when `image` was decoded."""
    features: ShortcutFeatures = image.features
    return features


def _select_common_categories(category_sets: Sequence[set[Category]]) -> list[Category]:
    """Return the most frequent categories that occur in several patients, in a stable order."""
    counts = Counter(category for categories in category_sets for category in sorted(categories))
    return [category for category, count in counts.most_common(_MAX_CATEGORY_COUNT) if count > 1]


def _compute_class_separation(features: NumberArray, is_positive: BoolArray) -> NumberArray:
    """Return the absolute difference between the two classes' means in each column."""
    positive_means = features[is_positive].mean(axis=0)
    negative_means = features[~is_positive].mean(axis=0)
    return np.asarray(np.abs(positive_means - negative_means))


def _count_smaller_class(is_positive: BoolArray) -> int:
    positive_count = int(is_positive.sum())
    return min(positive_count, is_positive.size - positive_count)


def _split_into_folds(is_positive: BoolArray) -> list[tuple[NumberArray, NumberArray]]:
    """Return the indices outside and inside each fold, or no folds if a class is too small."""
    fold_count = min(_MAX_FOLD_COUNT, _count_smaller_class(is_positive))
    if fold_count < _MIN_FOLD_COUNT:
        return []
    splitter = StratifiedKFold(fold_count, shuffle=True, random_state=0)
    return list(splitter.split(is_positive, is_positive))


class _LogisticModel:
    """A logistic regression on the features that best separate the classes, or on all features."""

    def __init__(self, feature_count: int | None) -> None:
        self._feature_count = feature_count

    def fit(self, features: NumberArray, is_positive: BoolArray) -> Self:
        """Select the features, and fit the regression. The penalty grows with their count."""
        separation = _compute_class_separation(features, is_positive)
        self._columns = np.argsort(-separation, kind="stable")[: self._feature_count]
        penalty = math.sqrt(len(self._columns))
        self._regression = LogisticRegression(alpha=penalty, class_weight="balanced")
        self._regression.fit(features[:, self._columns], is_positive)
        return self

    def predict_scores(self, features: NumberArray) -> NumberArray:
        """Return the probability of the positive class for each row of `features`."""
        return np.asarray(self._regression.predict_proba(features[:, self._columns])[:, 1])

    def fit_and_score(
        self, features: NumberArray, is_positive: BoolArray, fold_features: NumberArray
    ) -> _CandidateScores:
        """Score `features` by inner cross-validation, and `fold_features` by a fit on them all."""
        selection_scores = np.full(len(is_positive), UNINFORMATIVE_SCORE)
        for other_indices, inner_indices in _split_into_folds(is_positive):
            self.fit(features[other_indices], is_positive[other_indices])
            selection_scores[inner_indices] = self.predict_scores(features[inner_indices])
        self.fit(features, is_positive)
        return _CandidateScores(selection_scores, self.predict_scores(fold_features))


class _ForestModel:
    """A random forest, which finds non-monotonic shortcuts and combinations of shortcuts."""

    def fit(self, features: NumberArray, is_positive: BoolArray) -> Self:
        """Fit a new forest with a fixed seed."""
        self._forest: Any = RandomForestClassifier(
            n_estimators=60,
            max_features=0.4,
            max_depth=6,
            class_weight="balanced",
            oob_score=True,
            max_samples=min(len(features), _MAX_PATIENTS_PER_TREE),
            random_state=0,
        ).fit(features, is_positive)
        return self

    def predict_scores(self, features: NumberArray) -> NumberArray:
        """Return the probability of the positive class for each row of `features`."""
        return np.asarray(self._forest.predict_proba(features)[:, 1])

    def fit_and_score(
        self, features: NumberArray, is_positive: BoolArray, fold_features: NumberArray
    ) -> _CandidateScores:
        """Fit on `features`, and return their out-of-bag scores and those of `fold_features`."""
        self.fit(features, is_positive)
        out_of_bag_scores = self._forest.oob_decision_function_[:, 1]
        return _CandidateScores(out_of_bag_scores, self.predict_scores(fold_features))


def _create_candidate_models() -> list[_LogisticModel | _ForestModel]:
    return [
        _LogisticModel(feature_count=1),
        _LogisticModel(feature_count=8),
        _LogisticModel(feature_count=None),
        _ForestModel(),
    ]
