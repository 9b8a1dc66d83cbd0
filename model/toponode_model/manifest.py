"""The schema of a bundle's manifest.json, and the checksums that are derived from it."""

import hashlib
from datetime import datetime
from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from toponode_model.architectures import PUBLISHED_SETTINGS, Architecture
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, View, are_phantoms
from toponode_model.evaluation_record import Evaluation, Origin
from toponode_model.records import Record
from toponode_model.validation import ValidationStatus, compute_validation_status

BUNDLE_FORMAT_VERSION: Final = 2
WEIGHTS_FILE_NAME = "network.weights.h5"
MIN_PRECISION_CHECK_IMAGES = 30  # The minimum validation image count of a precision check.

# The tensor names in a bundle's ONNX graphs.
ONNX_INPUT_NAME = "pictures"
ONNX_OUTPUT_NAMES = ("logits", "features", "maps")

# How a data set is split: by patient, or by image after augmentation, as in the paper.
SplitProtocol = Literal["patient", "paper"]
# Where the field of view lies: over the colon, or at the center of the body, as in format 1.
Framing = Literal["colon", "centre"]


class NetworkSpec(Record):
    """The architecture of a network and its variations."""

    architecture: Architecture = Architecture.XCEPTION
    activation: Literal["swish", "relu"] = "swish"
    width: Annotated[float, Field(ge=0.03, le=2)] = 1.0  # Multiplies every layer's channel count.
    depth: Annotated[int, Field(ge=0, le=16)] = 8  # The module count of Xception's middle flow.

    @property
    def is_full_size(self) -> bool:
        """Whether the width and the depth are the published ones."""
        return self.width == 1 and self.depth == 8

    @property
    def title(self) -> str:
        """The network's name in the paper, such as "Xception-Swish"."""
        name = PUBLISHED_SETTINGS[self.architecture].name
        return f"{name}-Swish" if self.activation == "swish" else name

    @model_validator(mode="after")
    def _validate_scaling(self) -> Self:
        if not self.is_full_size and self.architecture is not Architecture.XCEPTION:
            raise ValueError(
                f"Only Xception's width and depth can be changed, not those of {self.architecture}"
            )
        return self


class Preprocessing(Record):
    """The parameters by which a topogram becomes the network's input tensor."""

    size: Annotated[int, Field(ge=32, le=1024)]  # The side length of the input, in pixels.
    spacing_mm: Annotated[float, Field(ge=0.1, le=20)]
    min_length_mm: Annotated[float, Field(ge=50)] = 250.0  # A shorter scan is not assessed.
    framing: Framing = "centre"

    @property
    def field_mm(self) -> float:
        """The side length of the network's square field of view."""
        return self.size * self.spacing_mm


class Calibration(Record):
    """The temperature scaling that calibrates the probabilities."""

    temperature: Annotated[float, Field(gt=0)]  # Divides the logits.


class Training(Record):
    """The data set and the settings with which a bundle was trained."""

    dataset: str  # The data set's directory, relative to the bundle's.
    fingerprint: str  # A digest of the data set's images, patients and labels.
    synthetic: bool
    protocol: SplitProtocol
    patients: int
    images: int
    seconds: float
    settings: dict[str, str | bool | int | float | None]
    origin: Origin = Origin()

    @property
    def disqualifiers(self) -> list[str]:
        """The reasons why no evaluation can validate a bundle with this training."""
        reasons = []
        if self.synthetic:
            reasons.append("it was trained on synthetic phantoms or inserted polyps")
        if self.protocol == "paper":
            reasons.append("it was trained under the paper's protocol")
        return reasons


class DistributionSummary(Record):
    """The distribution of results over a set of images, for detecting drift in service."""

    images: int
    flagged: int
    not_assessed: int
    scores: list[int]  # A histogram of the assessed images' scores, in ten equal bins.
    scanners: dict[str, int]  # The image count of each scanner.


class Margins(Record):
    """How far an image must be from each boundary for a reduced-precision runtime to decide."""

    score: float  # In logits, from the threshold.
    size: float  # In logits, from the boundary between small and large.
    distance: float  # Below the out-of-distribution limit.


class PrecisionCheck(Record):
    """The comparison of a reduced-precision graph with fp32 on the validation images."""

    images: int = 0
    asked: int = 0  # The number of images that the graph would have deferred to fp32.
    margins: Margins | None = None  # None if the graph was rejected.
    fault: str | None = None  # The error, if the graph could not be built or run.
    differed: int = 0  # Verdicts or sizes that differed from fp32's in a later evaluation.

    @property
    def is_used(self) -> bool:
        """Whether the graph may be used: it has margins, and has never differed from fp32."""
        return self.margins is not None and not self.differed

    @property
    def summary(self) -> str:
        """The predicate of a sentence about the graph, which starts "is used" or "is not used"."""
        if self.fault:
            return f"is not used: it could not be built or run ({self.fault})"
        if self.differed:
            return f"is not used: it differed from fp32 on {self.differed} of a cohort's images"
        deferrals = f"it leaves {self.asked} of {self.images} validation images to fp32"
        return f"is used: {deferrals}" if self.margins else f"is not used: {deferrals}"


class Manifest(Record):
    """The contents of manifest.json, which describes everything in a bundle."""

    format: Literal[1, 2] = BUNDLE_FORMAT_VERSION
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,39}$")]
    created: datetime
    network: NetworkSpec
    classes: tuple[Label, ...]
    views: tuple[View, ...]
    preprocessing: Preprocessing
    calibration: Calibration
    threshold: Annotated[float, Field(gt=0, lt=1)]  # A score at or above it is `polyp_found`.
    training: Training
    reference: DistributionSummary  # The distribution of results over the validation images.
    trials: dict[str, PrecisionCheck] = Field(default_factory=dict)  # Keyed by runtime name.
    # Format 1 stored `gates` instead of margins, so its reduced-precision graphs are not used.
    gates: dict[str, object] = Field(default_factory=dict, exclude=True)
    evaluations: tuple[Evaluation, ...] = ()
    checksums: dict[str, str]  # The SHA-256 of each file, keyed by file name.
    # The SHA-256 of files that were rewritten after training. These do not change `checksum`.
    rewritten: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        if self.classes not in LABELS_BY_CLASS_COUNT.values():
            raise ValueError(
                "classes must be [none, polyp] or [none, small, large], "
                f"not [{', '.join(self.classes)}]"
            )
        return self

    @property
    def checksum(self) -> str:
        """The SHA-256 of everything that determines a result. Evaluations do not change it.

        Results and evaluations store this value, so the order and the types of the hashed values
        must never change.
        """
        preprocessing = self.preprocessing
        values: list[object] = [
            [str(name) for name in (*self.classes, *self.views)],
            (preprocessing.size, preprocessing.spacing_mm),
            (preprocessing.min_length_mm, self.calibration.temperature),
            self.threshold,
            sorted(self.checksums.items()),
        ]
        if preprocessing.framing != "centre":  # Checksums of format 1 include no framing.
            values.append(preprocessing.framing)
        for runtime_name in sorted(self.trials):
            if margins := self.trials[runtime_name].margins:
                values.append((runtime_name, margins.score, margins.size, margins.distance))
        return _hash_values(tuple(values))

    @property
    def trained_on(self) -> str:
        """The kind of training images, as a noun phrase for reports."""
        if not self.training.synthetic:
            return "images"
        if are_phantoms(self.reference.scanners):
            return "synthetic phantoms"
        return "images with synthetic polyps"

    @property
    def weights_checksum(self) -> str | None:
        """The SHA-256 of the Keras weights file."""
        return self.checksums.get(WEIGHTS_FILE_NAME)

    @property
    def validation_status(self) -> ValidationStatus:
        """The validation status, which is computed from the stored evaluations."""
        return compute_validation_status(
            self.evaluations,
            bundle_checksum=self.checksum,
            weights_checksum=self.weights_checksum,
            training_disqualifiers=self.training.disqualifiers,
        )

    @property
    def validated(self) -> bool:
        """Whether the bundle meets all four conditions of validation."""
        return self.validation_status.validated

    def is_validated_for(self, scanner_name: str) -> bool:
        """Return True if the bundle is validated and `scanner_name` is in its scope."""
        return scanner_name in self.validation_status.scanners

    @property
    def reports_size(self) -> bool:
        """Whether results include the polyp size.

        An unvalidated three-class bundle always reports sizes, because none of its reports reach
        a clinical record.
        """
        return len(self.classes) > 2 and not self.validation_status.size_shortfalls

    @property
    def fingerprint(self) -> str:
        """A digest of `checksum`, the validated scanners and `reports_size`.

        Results with equal fingerprints come from the same bundle with the same validation status.
        """
        status = self.validation_status
        if not status.validated:
            return self.checksum
        return _hash_values((self.checksum, status.scanners, self.reports_size))


def _hash_values(values: tuple[object, ...]) -> str:
    """Return the SHA-256 of the `repr` of `values`, which must contain only built-in types."""
    return hashlib.sha256(repr(values).encode()).hexdigest()
