"""The schema of `evaluation.json`. Each field name is a JSON key, so none may be renamed."""

from toponode_model.enums import Label
from toponode_model.evaluation.metrics import CalibrationMetrics, ImageMetrics, PatientMetrics
from toponode_model.evaluation_record import Evaluation
from toponode_model.manifest import SplitProtocol
from toponode_model.records import Estimate, Record


class ExclusionCounts(Record):
    """The numbers of patients who were excluded from an evaluation for one reason."""

    reason: str
    with_polyps: int
    without_polyps: int


class EvaluationResults(Record):
    """The metrics that can be computed from scores alone, for a bundle or a score table."""

    model: str  # The name of the bundle or of the score table.
    threshold: float
    evaluation: Evaluation  # The part that a bundle stores in its manifest.
    patients: PatientMetrics
    calibration: CalibrationMetrics
    by_size: dict[str, PatientMetrics]
    by_age: dict[str, PatientMetrics]
    by_sex: dict[str, PatientMetrics]
    by_scanner: dict[str, PatientMetrics]
    shortcuts_auc: Estimate  # The AUC of the shortcut baseline.
    most_telling_shortcut: str  # A description of that baseline's most predictive feature.
    left_out: dict[str, str]  # The reason for each excluded image, by file name.
    patients_left_out: int
    why_left_out: list[ExclusionCounts]
    validated: bool = False
    conclusion: list[str] = []  # noqa: RUF012 (pydantic copies the default)


class RuntimeMetrics(Record):
    """The metrics of one runtime, and its deviation from the reference (first fp32) runtime."""

    file: str  # The bundle's file that the runtime loads.
    runtime: str
    checksum: str
    images: ImageMetrics
    patients: PatientMetrics
    largest_difference: float  # The maximum absolute deviation of any probability.
    differed: int  # The number of images with a different verdict or size.


class BundleResults(EvaluationResults):
    """The results of a bundle.

    The top-level metrics are those of the runtime with the worst outcome. The lower AUC breaks a
    tie.
    """

    bundle: str
    bundle_checksum: str
    network: str
    classes: tuple[Label, ...]
    protocol: SplitProtocol
    training_seconds: float
    held_out: bool  # True for the bundle's held-out patients, and False for another data set.
    test_images_with_siblings: int  # Test images that have an augmented copy in the training set.
    images: ImageMetrics
    validation_images: ImageMetrics | None  # Corresponds to the paper's Tables 3 to 6.
    graphs: list[RuntimeMetrics]
    shuffled_labels: PatientMetrics | None
    folds: int | None
    cross_validation: PatientMetrics | None
    earlier_evaluations: tuple[Evaluation, ...]
