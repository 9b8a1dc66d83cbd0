"""The rule by which a bundle counts as validated.

Each evaluation is a dictionary of overrides for a passing evaluation on a second cohort. The
argument of `make_estimate` is the lower confidence bound.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.report_factories import copy_with_evaluations, make_estimate, make_manifest
from toponode_model.evaluation_record import DetectionMetrics, SizeMetrics
from toponode_model.manifest import WEIGHTS_FILE_NAME
from toponode_model.records import Estimate

HELD_OUT = {"held_out": True}
SECOND_COHORT = {}
MINIMAL_PASS = {
    "with_polyps": 25,
    "without_polyps": 25,
    "sensitivity": make_estimate(0.6),
    "specificity": make_estimate(0.6),
    "auc": make_estimate(0.7),
    "auc_over_shortcuts": make_estimate(0.001),
}
DISQUALIFYING_EVALUATIONS = [
    {"auc": make_estimate(0.49)},
    {"sensitivity": make_estimate(0.39), "with_polyps": 10},
    {"specificity": make_estimate(0.39), "shared_patients": 9},
    {"auc_over_shortcuts": make_estimate(-0.3)},
    {"auc": make_estimate(0.4), "bundle_checksum": "with another threshold"},
    {"auc": make_estimate(0.4), "bundle_checksum": None, "weights_checksum": None},
]
NEUTRAL_EVALUATIONS = [
    {"auc": make_estimate(0.55)},
    {"auc": make_estimate(0.4), "synthetic": True},
    {"auc": make_estimate(0.4), "relabelled": True, "pictures": "others"},
    {"auc": make_estimate(0.4), "bundle_checksum": "other", "weights_checksum": "other"},
]


def build_evaluated_manifest(*evaluations):
    """Build a three-class manifest with `evaluations`, or by default a validated one."""
    return copy_with_evaluations(make_manifest(3), *evaluations)


def test_minimal_pass_validates_despite_inconclusive_held_out_evaluation():
    inconclusive_held_out = HELD_OUT | {"with_polyps": 5, "auc": make_estimate(0.55)}
    assert build_evaluated_manifest(inconclusive_held_out, MINIMAL_PASS).validated


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"auc": make_estimate(0.699)}, "lower bound of the AUC is under 0.70"),
        ({"auc_over_shortcuts": make_estimate(0)}, "shortcut baseline is not above 0"),
        ({"sensitivity": make_estimate(0.599)}, "sensitivity is under 0.60"),
        ({"specificity": make_estimate(0.599)}, "specificity is under 0.60"),
        ({"with_polyps": 24}, "fewer than 25"),
        ({"without_polyps": 24}, "fewer than 25"),
        ({"synthetic": True}, "synthetic"),
        ({"unseen": False}, "seen in training"),
        ({"relabelled": True}, "labels or patient IDs have changed"),
        ({"shared_patients": 1}, "1 of the patients are in the data set"),
        ({"shared_patients": None}, "could not be compared with the bundle's own patients"),
        ({"looks": None}, "not writable"),
        (
            {"widened": DetectionMetrics(**MINIMAL_PASS | {"auc": make_estimate(0.69)})},
            "AUC is under",
        ),
        (HELD_OUT, "not passed on a second cohort"),
    ],
)
def test_validation_rejects_second_cohort_below_minimal_pass(overrides, expected_reason):
    status = build_evaluated_manifest(HELD_OUT, MINIMAL_PASS | overrides).validation_status

    assert not status.validated
    assert expected_reason in status.unmet_reasons[0]
    assert "second cohort" in status.next_step
    assert status.quoted_evaluation is None
    assert status.scanners == []


@pytest.mark.parametrize(
    ("first_evaluation", "expected_next_step"),
    [(SECOND_COHORT, "on its held-out"), (HELD_OUT | {"relabelled": True}, "Restore the labels")],
)
def test_validation_requires_sound_held_out_evaluation(first_evaluation, expected_next_step):
    status = build_evaluated_manifest(first_evaluation, SECOND_COHORT).validation_status
    assert expected_next_step in status.next_step


@pytest.mark.parametrize("overrides", [{"protocol": "paper"}, {"synthetic": True}])
def test_validation_rejects_disqualified_training(overrides):
    manifest = build_evaluated_manifest()
    training = manifest.training.model_copy(update=overrides)
    assert not manifest.model_copy(update={"training": training}).validated


@given(
    data=st.data(),
    neutral_evaluations=st.lists(st.sampled_from(NEUTRAL_EVALUATIONS)),
    failures=st.lists(st.sampled_from(DISQUALIFYING_EVALUATIONS), max_size=2),
)
def test_validation_is_revoked_only_by_failure_of_same_weights(data, neutral_evaluations, failures):
    evaluations = [HELD_OUT, SECOND_COHORT, *neutral_evaluations, *failures]
    manifest = build_evaluated_manifest(*data.draw(st.permutations(evaluations)))
    assert manifest.validated == (not failures)


def test_validation_is_revoked_by_change_that_affects_results():
    manifest = build_evaluated_manifest()
    for overrides in (
        {"threshold": 0.9999},
        {"checksums": {WEIGHTS_FILE_NAME: "1"}},
        {"calibration": manifest.calibration.model_copy(update={"temperature": 2})},
        {"preprocessing": manifest.preprocessing.model_copy(update={"framing": "colon"})},
    ):
        status = manifest.model_copy(update=overrides).validation_status
        assert "has changed since" in status.unmet_reasons[0]


def test_validation_quotes_least_sensitive_cohort_with_enough_patients():
    weak_cohort = {"sensitivity": make_estimate(0.6), "dataset": "weak"}
    tiny_cohort = {"sensitivity": make_estimate(0.55), "with_polyps": 3}
    status = build_evaluated_manifest(
        HELD_OUT, SECOND_COHORT, weak_cohort, tiny_cohort
    ).validation_status
    assert status.quoted_evaluation.dataset == "weak"


def build_size_metrics(auc_bound, recall_bound):
    return SizeMetrics(auc=make_estimate(auc_bound), large_called_large=make_estimate(recall_bound))


@pytest.mark.parametrize(
    ("metrics_by_cohort", "is_size_reported"),
    [
        ([build_size_metrics(0.7, 0.6)], True),
        ([build_size_metrics(0.69, 0.9)], False),
        ([build_size_metrics(0.9, 0.59)], False),
        ([SizeMetrics()], False),
        ([SizeMetrics(), build_size_metrics(0.7, 0.6)], True),
        ([build_size_metrics(0.4, 0.9), build_size_metrics(0.9, 0.9)], False),
    ],
)
def test_size_reporting_is_validated_separately(metrics_by_cohort, is_size_reported):
    second_cohorts = [{"size": metrics} for metrics in metrics_by_cohort]

    manifest = build_evaluated_manifest(HELD_OUT, *second_cohorts)

    assert manifest.validated
    assert manifest.reports_size is is_size_reported
    assert (manifest.fingerprint == build_evaluated_manifest().fingerprint) is is_size_reported


def test_scanner_scope_requires_ten_patients_per_class_in_passing_cohort():
    def build_metrics(**overrides):
        return DetectionMetrics(
            **MINIMAL_PASS | {"with_polyps": 10, "without_polyps": 10} | overrides
        )

    passing_cohort = {
        "scanners": {
            "qualified": build_metrics(),
            "too few patients": build_metrics(with_polyps=9),
            "insensitive": build_metrics(sensitivity=make_estimate(0.1)),
            "at chance": build_metrics(auc=Estimate(value=0.5, low=0.25, high=0.75)),
            "": build_metrics(),
        }
    }
    inconclusive_cohort = {
        "auc": make_estimate(0.6),
        "scanners": {"only here": build_metrics(), "too few patients": build_metrics()},
    }

    manifest = build_evaluated_manifest(
        HELD_OUT | {"scanners": {}}, passing_cohort, inconclusive_cohort
    )

    assert manifest.validation_status.scanners == ["qualified"]


@pytest.mark.parametrize(
    ("corrected_metrics", "is_validated"), [({}, True), ({"auc": make_estimate(0.3)}, False)]
)
def test_corrected_labels_revoke_pass_unless_they_pass_too(corrected_metrics, is_validated):
    original = {"pictures": "a"}
    corrected = original | {"relabelled": True} | corrected_metrics
    assert build_evaluated_manifest(HELD_OUT, original, corrected).validated is is_validated
