"""The record of one evaluation that a bundle stores, and the criteria by which it passes."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from toponode_model.records import Estimate, Record

MIN_PATIENTS_PER_CLASS = 25  # Applies to the patients with polyps, and to those without.
_MIN_AUC = 0.70
_MIN_PROPORTION = 0.60  # Applies to sensitivity, specificity and the recall of large polyps.


class Outcome(StrEnum):
    """How a confidence interval, or a whole evaluation, compares with the criteria."""

    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    PASSED = "passed"


@dataclass(frozen=True)
class Criterion:
    """A validation criterion: a metric's estimate, and the minimum that its bounds must reach."""

    name: str
    estimate: Estimate | None
    minimum: float  # A minimum of 0 is exclusive, and any other is inclusive.

    @property
    def outcome(self) -> Outcome:
        """Passed if the lower bound reaches the minimum, and failed if the upper bound does not."""
        if self.estimate is None:
            return Outcome.INCONCLUSIVE
        if self._is_met_by(self.estimate.low):
            return Outcome.PASSED
        return Outcome.INCONCLUSIVE if self._is_met_by(self.estimate.high) else Outcome.FAILED

    @property
    def shortfall(self) -> str:
        """A clause that says which bound misses the minimum, if the criterion is not passed."""
        bound_name = "upper" if self.outcome is Outcome.FAILED else "lower"
        comparison = f"under {self.minimum:.2f}" if self.minimum else "not above 0"
        return f"the {bound_name} bound of {self.name} is {comparison}"

    def _is_met_by(self, bound: float) -> bool:
        return bound >= self.minimum if self.minimum else bound > 0


def list_shortfalls(criteria: list[Criterion], outcome: Outcome) -> list[str]:
    """Return the shortfall of each of `criteria` that has `outcome`."""
    return [criterion.shortfall for criterion in criteria if criterion.outcome is outcome]


class Origin(Record):
    """Where and when a data set's images were acquired, according to their headers."""

    sites: tuple[str, ...] = ()
    months: tuple[str, ...] = ()  # The first and the last month, such as "2031-04".

    def __str__(self) -> str:
        period = " to ".join(dict.fromkeys(self.months)) or "dates not stated"
        return f"{', '.join(self.sites) or 'site not stated'}; {period}"


class DetectionMetrics(Record):
    """Patient-level detection metrics. A patient's score is the highest score of their images."""

    with_polyps: int
    without_polyps: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    auc: Estimate | None
    auc_over_shortcuts: Estimate | None = None  # The AUC minus that of the shortcut baseline.

    @property
    def criteria(self) -> list[Criterion]:
        """The criteria for the detection of polyps."""
        return [
            Criterion("the AUC", self.auc, _MIN_AUC),
            Criterion("sensitivity", self.sensitivity, _MIN_PROPORTION),
            Criterion("specificity", self.specificity, _MIN_PROPORTION),
            Criterion("the AUC's lead over the shortcut baseline", self.auc_over_shortcuts, 0),
        ]

    @property
    def minority_class_count(self) -> int:
        """The number of patients with polyps or the number without, whichever is smaller."""
        return min(self.with_polyps, self.without_polyps)


class SizeMetrics(Record):
    """Size metrics, among the true positive patients whose polyp size is known."""

    auc: Estimate | None = None
    # The recall of large polyps. A model can have a high AUC and still classify all as small.
    large_called_large: Estimate | None = None

    @property
    def criteria(self) -> list[Criterion]:
        """The criteria for reporting a polyp's size."""
        return [
            Criterion("the AUC of small against large", self.auc, _MIN_AUC),
            Criterion("the recall of large polyps", self.large_called_large, _MIN_PROPORTION),
        ]


class Evaluation(DetectionMetrics):
    """The metrics of one evaluation, and the circumstances that decide whether it counts.

    An evaluation of bundle format 1 stores only `auc_over_headers` and the required fields.
    """

    at: datetime
    dataset: str
    synthetic: bool
    unseen: bool  # No evaluated patient or image was used in training.
    auc_over_headers: Estimate | None = None  # Format 1's predecessor of `auc_over_shortcuts`.
    bundle_checksum: str | None = None
    weights_checksum: str | None = None
    held_out: bool = False  # The patients are the test split of the bundle's own data set.
    shared_patients: int | None = None  # The count also in the bundle's data set, if known.
    ids_compared: bool = True  # False if the bundle's own data set was not available.
    relabelled: bool = False  # Labels or patient IDs changed since these images were first used.
    pictures: str | None = None  # A digest of the data set's images.
    fingerprint: str | None = None  # A digest of its images, patient IDs and binary labels.
    looks: int | None = None  # Evaluations on this data set, including this one; None if unknown.
    # The metrics with intervals that are Bonferroni-corrected for `looks`; None if `held_out`.
    widened: DetectionMetrics | None = None
    size: SizeMetrics = SizeMetrics()  # Its intervals have the same correction as `widened`.
    scanners: dict[str, DetectionMetrics] = {}  # noqa: RUF012
    origin: Origin = Origin()

    @property
    def criteria(self) -> list[Criterion]:
        """The criteria for the detection of polyps, with the corrected intervals if any."""
        return self.widened.criteria if self.widened else super().criteria

    @property
    def disqualifiers(self) -> list[str]:
        """The reasons why the metrics count neither for nor against the bundle."""
        reasons = []
        if self.synthetic:
            reasons.append("the test images are synthetic")
        if not self.unseen:
            reasons.append("the test patients were seen in training")
        if self.relabelled:
            reasons.append("labels or patient IDs have changed since the bundle first used them")
        return reasons

    @property
    def outcome(self) -> Outcome:
        """The outcome of the metrics alone, whether or not the evaluation counts."""
        if list_shortfalls(self.criteria, Outcome.FAILED):
            return Outcome.FAILED
        return Outcome.INCONCLUSIVE if self.shortfalls else Outcome.PASSED

    @property
    def shortfalls(self) -> list[str]:
        """The reasons why the metrics fail, or else why they are inconclusive."""
        if failures := list_shortfalls(self.criteria, Outcome.FAILED):
            return failures
        reasons = []
        if self.minority_class_count < MIN_PATIENTS_PER_CLASS:
            reasons.append(
                f"there are fewer than {MIN_PATIENTS_PER_CLASS} patients with polyps, "
                f"or fewer than {MIN_PATIENTS_PER_CLASS} without"
            )
        return reasons + list_shortfalls(self.criteria, Outcome.INCONCLUSIVE)

    @property
    def second_cohort_disqualifiers(self) -> list[str]:
        """The reasons why the patients are not a second cohort, independent of the training set."""
        if self.held_out:
            return ["these are the bundle's held-out patients"]
        reasons = []
        if self.shared_patients is None:
            reasons.append("the patients could not be compared with the bundle's own patients")
        elif self.shared_patients:
            reasons.append(
                f"{self.shared_patients} of the patients are in the data set that the bundle "
                "was trained from"
            )
        if self.looks is None:
            reasons.append(
                "the evaluation could not be logged, because the data set's directory is "
                "not writable"
            )
        return reasons

    @property
    def is_eligible_cohort(self) -> bool:
        """Whether the evaluation counts, and is of the held-out patients or a second cohort."""
        return not self.disqualifiers and (self.held_out or not self.second_cohort_disqualifiers)

    def describe_outcome(self, bundle_checksum: str) -> str:
        """Return a phrase for this evaluation's effect on the bundle with `bundle_checksum`."""
        if self.disqualifiers:
            return f"does not count: {self.disqualifiers[0]}"
        if self.outcome is Outcome.FAILED:
            return self.outcome
        if self.bundle_checksum != bundle_checksum:
            return "no longer counts"
        if not self.is_eligible_cohort:
            return f"not a second cohort: {self.second_cohort_disqualifiers[0]}"
        return self.outcome
