"""The cohort on which a model is evaluated, and the construction of its results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from toponode_model.confidence_intervals import compute_bonferroni_z
from toponode_model.enums import Label
from toponode_model.evaluation import metrics
from toponode_model.evaluation.metrics import CalibrationMetrics, PatientMetrics
from toponode_model.evaluation.patients import PatientResults
from toponode_model.evaluation.results import EvaluationResults, ExclusionCounts
from toponode_model.evaluation.shortcut_baseline import ShortcutBaseline
from toponode_model.evaluation_record import DetectionMetrics, Evaluation
from toponode_model.training.image_store import (
    ExcludedImage,
    ImageStore,
    compute_findings_digest,
    compute_images_digest,
)
from toponode_model.training.metadata import summarize_origin


@dataclass(frozen=True, kw_only=True)
class ModelProvenance:
    """Identifies the evaluated model, and states how its training data relate to the cohort."""

    bundle_checksum: str | None = None  # Both checksums are None for another model's scores.
    weights_checksum: str | None = None
    is_cohort_unseen: bool  # No patient and no image of the cohort took part in training.
    shared_patient_count: int | None  # Patients also in the training data set. None if unknown.
    are_patient_ids_compared: bool = True  # False if the training data set was not available.
    is_relabeled: bool = False  # Labels or patient IDs changed after the bundle first used them.


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The patients on whom a model is evaluated, with the shortcut baseline that it must exceed."""

    name: str
    image_store: ImageStore
    shortcut_baseline: ShortcutBaseline
    # The evaluations on this data set, including this one. None if its log is not writable.
    evaluation_count: int | None
    excluded_patients: Sequence[ExcludedImage]  # One image of each excluded patient.
    is_held_out: bool = False

    def build_evaluation(self, patients: PatientResults, provenance: ModelProvenance) -> Evaluation:
        """Return the record of `patients`' results that decides whether a bundle is validated.

        Except on held-out patients, repeated evaluations add Bonferroni-widened intervals.
        """
        images = self.image_store.records
        comparison_count = 1 if self.is_held_out else (self.evaluation_count or 1)
        widened_metrics = None
        if comparison_count > 1:
            widened_metrics = self._compute_metrics(patients, comparison_count)
        scanner_masks = metrics.build_subgroup_masks(patients, metrics.get_scanner_group)
        return Evaluation(
            **dict(self._compute_metrics(patients, comparison_count=1)),
            at=datetime.now(UTC).replace(microsecond=0),
            dataset=self.name,
            synthetic=any(image.is_synthetic for image in images),
            unseen=provenance.is_cohort_unseen,
            bundle_checksum=provenance.bundle_checksum,
            weights_checksum=provenance.weights_checksum,
            held_out=self.is_held_out,
            shared_patients=provenance.shared_patient_count,
            ids_compared=provenance.are_patient_ids_compared,
            relabelled=provenance.is_relabeled,
            pictures=compute_images_digest(images),
            fingerprint=compute_findings_digest(images),
            looks=self.evaluation_count,
            widened=widened_metrics,
            size=metrics.compute_size_metrics(patients, compute_bonferroni_z(comparison_count)),
            scanners={
                scanner: metrics.compute_validation_metrics(patients, mask)
                for scanner, mask in scanner_masks.items()
            },
            origin=summarize_origin([image.metadata for image in images]),
        )

    def build_results(
        self, model_name: str, threshold: float, patients: PatientResults, evaluation: Evaluation
    ) -> EvaluationResults:
        """Return `evaluation` with the subgroup metrics and exclusions, but no conclusion yet."""
        by_label = metrics.compute_subgroup_metrics(
            patients, lambda image: image.example.label.value
        )
        return EvaluationResults(
            model=model_name,
            threshold=threshold,
            evaluation=evaluation,
            patients=PatientMetrics.from_patients(patients),
            calibration=CalibrationMetrics.from_patients(patients),
            by_size={label: by_label[label] for label in by_label if label != Label.NONE},
            by_age=metrics.compute_subgroup_metrics(patients, metrics.get_age_group),
            by_sex=metrics.compute_subgroup_metrics(patients, metrics.get_sex_group),
            by_scanner=metrics.compute_subgroup_metrics(patients, metrics.get_scanner_group),
            shortcuts_auc=self.shortcut_baseline.estimate_auc(),
            most_telling_shortcut=self.shortcut_baseline.top_feature_description,
            left_out={
                image.example.file.name: image.reason for image in self.image_store.excluded_images
            },
            patients_left_out=len(self.excluded_patients),
            why_left_out=self._count_exclusions(),
        )

    def _compute_metrics(self, patients: PatientResults, comparison_count: int) -> DetectionMetrics:
        """Return the validation metrics, with intervals widened for `comparison_count`."""
        z = compute_bonferroni_z(comparison_count)
        auc_difference = self.shortcut_baseline.estimate_auc_difference(patients.scores, z)
        validation_metrics = metrics.compute_validation_metrics(patients, z=z)
        return validation_metrics.model_copy(update={"auc_over_shortcuts": auc_difference})

    def _count_exclusions(self) -> list[ExclusionCounts]:
        total_counts = Counter(image.reason for image in self.excluded_patients)
        negative_counts = Counter(
            image.reason for image in self.excluded_patients if image.example.label is Label.NONE
        )
        return [
            ExclusionCounts(
                reason=reason,
                with_polyps=total_count - negative_counts[reason],
                without_polyps=negative_counts[reason],
            )
            for reason, total_count in sorted(total_counts.items())
        ]
