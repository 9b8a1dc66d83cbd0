"""Evaluation of another model's scores, with a bundle's metrics and shortcut baseline."""

from functools import partial
from pathlib import Path

from toponode_model.bundle import compute_file_checksum
from toponode_model.datasets.dataset_manifest import read_dataset
from toponode_model.enums import Verdict, View
from toponode_model.errors import DatasetError
from toponode_model.evaluation.cohort import Cohort, ModelProvenance
from toponode_model.evaluation.evaluation_log import (
    EvaluationLogEntry,
    read_log_entries,
    record_evaluation,
)
from toponode_model.evaluation.holdout import require_both_classes
from toponode_model.evaluation.patients import ScoredImage, aggregate_by_patient
from toponode_model.evaluation.results import EvaluationResults
from toponode_model.evaluation.score_table import ScoresByExample, read_scores
from toponode_model.evaluation.shortcut_baseline import fit_shortcut_baseline
from toponode_model.evaluation.shortcut_features import extract_shortcut_features
from toponode_model.evaluation.summary import summarize_score_results
from toponode_model.evaluation.writers import write_results, write_score_card
from toponode_model.training.config import create_training_config
from toponode_model.training.image_store import (
    ExcludedImage,
    ImageRecord,
    ImageStore,
    compute_dataset_fingerprint,
    open_image_store,
)
from toponode_model.utils.progress import Progress, ignore_progress

_DEFAULT_THRESHOLD = 0.5
_UNSCORED_REASON = "The score table has no row for this patient."
_INPUT_SIZE_PIXELS = 71  # No network reads these images, so a small size saves time.


def evaluate_scores(
    table_path: Path,
    dataset_directory: Path,
    output_directory: Path,
    threshold: float | None = None,
    progress: Progress = ignore_progress,
) -> EvaluationResults:
    """Evaluate the scores in `table_path` against a data set's labels, and write the output files.

    Patients without a row are excluded from the metrics. They may be the other model's training
    patients, so the shortcut baseline is fitted on them. `threshold` defaults to 0.5 if every score
    is between 0 and 1.
    """
    scores = read_scores(table_path, read_dataset(dataset_directory))
    if threshold is None:
        _check_scores_are_probabilities(scores, table_path)
        threshold = _DEFAULT_THRESHOLD
    earlier_log_entries = read_log_entries(dataset_directory)
    image_store = _read_images(dataset_directory, output_directory, progress)
    scored_images = _apply_threshold(image_store.records, scores, threshold)
    require_both_classes([scored.image for scored in scored_images])
    patients = aggregate_by_patient(scored_images)

    scored_ids = set(patients.patient_ids)
    test_images = [image for image in image_store.records if image.example.patient in scored_ids]
    unscored_images = [
        image for image in image_store.records if image.example.patient not in scored_ids
    ]
    unscored_patients = {
        image.example.patient: ExcludedImage(image.example, _UNSCORED_REASON)
        for image in unscored_images
    }
    log_entry = EvaluationLogEntry(
        model=table_path.name,
        checksum=f"{compute_file_checksum(table_path)} {threshold}",
        fingerprint=compute_dataset_fingerprint(image_store.records),
    )
    cohort = Cohort(
        name=dataset_directory.resolve().name,
        image_store=image_store,
        shortcut_baseline=fit_shortcut_baseline(patients, test_images, unscored_images),
        evaluation_count=record_evaluation(dataset_directory, log_entry, earlier_log_entries),
        excluded_patients=[*image_store.excluded_patients, *unscored_patients.values()],
    )

    provenance = ModelProvenance(is_cohort_unseen=True, shared_patient_count=0)
    evaluation = cohort.build_evaluation(patients, provenance)
    results = cohort.build_results(table_path.name, threshold, patients, evaluation)
    results = results.model_copy(update={"conclusion": summarize_score_results(results)})
    write_results(output_directory, results, cohort)
    write_score_card(output_directory, results, cohort, patients)
    return results


def _check_scores_are_probabilities(scores: ScoresByExample, table_path: Path) -> None:
    for score in scores.values():
        if score is not None and not 0 <= score <= 1:
            raise DatasetError(
                f"{table_path} has the score {score:g}, which is outside 0 to 1, so its scores are "
                "not probabilities. Pass --threshold with the lowest score that counts as positive."
            )


def _read_images(
    dataset_directory: Path, scratch_directory: Path, progress: Progress
) -> ImageStore:
    """Return a closed store with the metadata and shortcut features of images of every view."""
    config = create_training_config(size=_INPUT_SIZE_PIXELS, views=tuple(View))
    extract_features = partial(extract_shortcut_features, framing=config.framing)
    with open_image_store(
        dataset_directory, config, progress, scratch_directory, extract_features
    ) as image_store:
        return image_store


def _apply_threshold(
    images: list[ImageRecord], scores: ScoresByExample, threshold: float
) -> list[ScoredImage]:
    """Return a verdict for each image that has a row. A blank score gives "not assessed"."""
    # Match by file, because the image store may have merged patient IDs.
    scores_by_file = {example.file: score for example, score in scores.items()}
    scored_images = []
    for image in images:
        if image.example.file not in scores_by_file:
            continue
        score = scores_by_file[image.example.file]
        if score is None:
            scored_images.append(ScoredImage(image, Verdict.NOT_ASSESSED, score=0))
        else:
            verdict = Verdict.POLYP_FOUND if score >= threshold else Verdict.NO_POLYP_FOUND
            scored_images.append(ScoredImage(image, verdict, score))
    return scored_images
