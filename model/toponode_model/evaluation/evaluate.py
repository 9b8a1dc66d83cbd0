"""Evaluation of a bundle: predict, compute the metrics, write the model card, update the bundle."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from toponode_model.bundle import MODEL_CARD_FILE_NAME, Bundle, open_bundle
from toponode_model.errors import DatasetError
from toponode_model.evaluation import writers
from toponode_model.evaluation.bundle_update import save_evaluated_bundle, update_precision_checks
from toponode_model.evaluation.cohort import Cohort, ModelProvenance
from toponode_model.evaluation.controls import ControlTrainer
from toponode_model.evaluation.evaluation_log import (
    EvaluationLogEntry,
    append_log_entry,
    read_log_entries,
    record_evaluation,
)
from toponode_model.evaluation.holdout import (
    EvaluationData,
    count_leaked_samples,
    require_both_classes,
    select_external_data,
    select_held_out_data,
)
from toponode_model.evaluation.metrics import ImageMetrics, PatientMetrics
from toponode_model.evaluation.patients import aggregate_predictions
from toponode_model.evaluation.results import BundleResults, RuntimeMetrics
from toponode_model.evaluation.runtime_comparison import (
    RuntimePredictions,
    compute_runtime_metrics,
    predict_on_all_runtimes,
)
from toponode_model.evaluation.shortcut_baseline import fit_shortcut_baseline
from toponode_model.evaluation.shortcut_features import extract_shortcut_features
from toponode_model.evaluation.summary import summarize_bundle_results
from toponode_model.evaluation_record import Evaluation, Outcome
from toponode_model.manifest import Manifest
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.config import restore_training_config
from toponode_model.training.image_store import (
    ImageStore,
    compute_dataset_fingerprint,
    compute_findings_digest,
    compute_images_digest,
    open_image_store,
)
from toponode_model.training.predictions import Prediction, predict_samples
from toponode_model.utils.progress import Progress, ignore_progress


@dataclass(frozen=True)
class EvaluationRequest:
    """The arguments of `toponode evaluate` for a bundle."""

    bundle: Bundle
    output_directory: Path
    dataset: Path | None = None  # None selects the data set that trained the bundle.
    _: KW_ONLY
    held_out: bool = False  # `dataset` is the data set that trained the bundle, which has moved.
    shuffled_labels: bool = False  # Also train a control network on shuffled labels.
    fold_count: int | None = None  # Also cross-validate the bundle's training settings.

    @property
    def uses_held_out_patients(self) -> bool:
        """Whether the test set is the bundle's held-out patients, and not another data set."""
        return self.held_out or self.dataset is None

    @property
    def dataset_directory(self) -> Path:
        """The directory of the data set to evaluate on."""
        return self.dataset or self.training_dataset_directory

    @property
    def training_dataset_directory(self) -> Path:
        """The last recorded directory of the data set that trained the bundle."""
        return self.bundle.directory / self.bundle.manifest.training.dataset


@dataclass(frozen=True, kw_only=True)
class _Inference:
    """The results of every step that runs a network, and therefore needs the decoded images."""

    image_store: ImageStore  # Closed: only its metadata can still be read.
    data: EvaluationData
    runtime_predictions: list[RuntimePredictions]  # The first is the fp32 reference.
    validation_predictions: list[Prediction]
    shuffled_label_metrics: PatientMetrics | None
    cross_validation_metrics: PatientMetrics | None

    @property
    def reference_predictions(self) -> list[Prediction]:
        return self.runtime_predictions[0].predictions


def evaluate_bundle(
    request: EvaluationRequest, progress: Progress = ignore_progress
) -> BundleResults:
    """Evaluate a bundle, write the output files, and add the evaluation to its manifest.

    Raise DatasetError if the data set is missing, or has patients who took part in training.
    """
    _validate_request(request)
    bundle = request.bundle
    earlier_log_entries = read_log_entries(request.dataset_directory)
    inference = _run_inference(request, progress)

    log_entry = EvaluationLogEntry(
        model=bundle.manifest.name,
        checksum=bundle.manifest.checksum,
        fingerprint=compute_dataset_fingerprint(inference.image_store.records),
    )
    cohort = _build_cohort(request, inference, log_entry, earlier_log_entries)
    # Read the manifest again, because another evaluation may have finished in the meantime.
    stored_manifest = open_bundle(bundle.directory).manifest
    earlier_evaluations = _collect_earlier_evaluations(
        request, stored_manifest, earlier_log_entries
    )
    provenance = _build_provenance(request, inference, earlier_evaluations)
    evaluation, predictions = _evaluate_worst_runtime(inference, cohort, provenance)
    _log_failure(request, log_entry, evaluation)

    runtime_metrics = [
        compute_runtime_metrics(runtime_predictions, inference.reference_predictions)
        for runtime_predictions in inference.runtime_predictions
    ]
    manifest = bundle.manifest.model_copy(
        update={
            "evaluations": (*earlier_evaluations, evaluation),
            "trials": update_precision_checks(stored_manifest, runtime_metrics),
        }
    )
    results = _build_results(request, manifest, inference, cohort, predictions, runtime_metrics)
    _write_outputs(request, manifest, inference, cohort, predictions, results)
    return results


def _validate_request(request: EvaluationRequest) -> None:
    if request.dataset is None and not request.dataset_directory.is_dir():
        raise DatasetError(
            f"The data set that trained this bundle is no longer at {request.dataset_directory}. "
            "Give its new directory with --held-out, or give a data set of other patients."
        )
    is_split_by_patient = request.bundle.manifest.training.protocol == "patient"
    can_retrain = request.uses_held_out_patients and is_split_by_patient
    if (request.shuffled_labels or request.fold_count) and not can_retrain:
        raise DatasetError(
            "--shuffled-labels and --folds train again on the bundle's own data set, split by "
            "patient. Omit them for another data set, or for a bundle of the paper's protocol."
        )


def _run_inference(request: EvaluationRequest, progress: Progress) -> _Inference:
    """Classify the test and validation images, and train the requested control networks."""
    with _open_image_store(request.dataset_directory, request, progress) as image_store:
        data = _select_data(request, image_store, progress)
        require_both_classes(data.test_images)
        batch_loader = BatchLoader(image_store, restore_training_config(request.bundle.manifest))
        runtime_predictions = predict_on_all_runtimes(
            request.bundle, batch_loader, data.split.test, progress
        )
        reference_classifier = runtime_predictions[0].classifier
        trainer = ControlTrainer(
            bundle=request.bundle,
            dataset_directory=request.dataset_directory,
            output_directory=request.output_directory / "controls",
            batch_loader=batch_loader,
            progress=progress,
        )
        return _Inference(
            image_store=image_store,
            data=data,
            runtime_predictions=runtime_predictions,
            validation_predictions=predict_samples(
                reference_classifier, batch_loader, data.split.validation, progress
            ),
            shuffled_label_metrics=(
                trainer.evaluate_shuffled_labels() if request.shuffled_labels else None
            ),
            cross_validation_metrics=(
                trainer.cross_validate(request.fold_count) if request.fold_count else None
            ),
        )


def _open_image_store(
    dataset_directory: Path, request: EvaluationRequest, progress: Progress
) -> AbstractContextManager[ImageStore]:
    """Decode a data set with the bundle's preprocessing, and extract the shortcut features."""
    config = restore_training_config(request.bundle.manifest)
    extract_features = partial(extract_shortcut_features, framing=config.framing)
    return open_image_store(
        dataset_directory, config, progress, request.output_directory, extract_features
    )


def _select_data(
    request: EvaluationRequest, image_store: ImageStore, progress: Progress
) -> EvaluationData:
    if request.uses_held_out_patients:
        return select_held_out_data(request.bundle, image_store)
    # The training data set is optional here. Without it, Patient IDs cannot be compared.
    available_bundle_images = []
    with (
        suppress(DatasetError),
        _open_image_store(request.training_dataset_directory, request, progress) as training_store,
    ):
        available_bundle_images = training_store.records
    return select_external_data(request.bundle, image_store, available_bundle_images)


def _build_cohort(
    request: EvaluationRequest,
    inference: _Inference,
    log_entry: EvaluationLogEntry,
    earlier_log_entries: Sequence[EvaluationLogEntry],
) -> Cohort:
    """Fit the shortcut baseline, append `log_entry` to the log, and return the cohort."""
    name = request.dataset_directory.resolve().name
    shortcut_baseline = fit_shortcut_baseline(
        aggregate_predictions(inference.reference_predictions),
        inference.data.test_images,
        inference.data.training_images,
    )
    evaluation_count = record_evaluation(request.dataset_directory, log_entry, earlier_log_entries)
    return Cohort(
        name=f"{name}, held out" if request.uses_held_out_patients else name,
        image_store=inference.image_store,
        shortcut_baseline=shortcut_baseline,
        evaluation_count=evaluation_count,
        excluded_patients=inference.image_store.excluded_patients,
        is_held_out=request.uses_held_out_patients,
    )


def _collect_earlier_evaluations(
    request: EvaluationRequest,
    stored_manifest: Manifest,
    earlier_log_entries: Sequence[EvaluationLogEntry],
) -> tuple[Evaluation, ...]:
    """Return the manifest's evaluations, and the logged failures of the same weights.

    Such a failure may come from another bundle: a copy, or one that differs only in its threshold.
    """
    evaluations = stored_manifest.evaluations
    weights_checksum = request.bundle.manifest.weights_checksum
    for entry in (*earlier_log_entries, *read_log_entries(request.training_dataset_directory)):
        failure = entry.failure
        if failure and failure.weights_checksum == weights_checksum and failure not in evaluations:
            evaluations += (failure,)
    return evaluations


def _build_provenance(
    request: EvaluationRequest, inference: _Inference, earlier_evaluations: Sequence[Evaluation]
) -> ModelProvenance:
    manifest = request.bundle.manifest
    is_split_leaky = (
        request.uses_held_out_patients and restore_training_config(manifest).protocol == "paper"
    )
    return ModelProvenance(
        bundle_checksum=manifest.checksum,
        weights_checksum=manifest.weights_checksum,
        is_cohort_unseen=not is_split_leaky,
        shared_patient_count=inference.data.shared_patient_count,
        are_patient_ids_compared=inference.data.has_all_bundle_images,
        is_relabeled=_is_relabeled(request, inference, earlier_evaluations),
    )


def _is_relabeled(
    request: EvaluationRequest, inference: _Inference, earlier_evaluations: Sequence[Evaluation]
) -> bool:
    """Return True if labels or patient IDs have changed since the bundle first used these images.

    Labels that change after the scores are known could have been fitted to the scores.
    """
    if request.uses_held_out_patients:
        training_fingerprint = request.bundle.manifest.training.fingerprint
        return compute_dataset_fingerprint(inference.data.bundle_images) != training_fingerprint
    images = inference.image_store.records
    image_digest = compute_images_digest(images)
    for evaluation in earlier_evaluations:
        if evaluation.pictures == image_digest:
            return evaluation.fingerprint != compute_findings_digest(images)
    return False


def _evaluate_worst_runtime(
    inference: _Inference, cohort: Cohort, provenance: ModelProvenance
) -> tuple[Evaluation, list[Prediction]]:
    """Return the evaluation and predictions of the runtime with the worst outcome.

    Among runtimes with the same outcome, the one with the lowest AUC is selected.
    """
    candidates = [
        (cohort.build_evaluation(aggregate_predictions(predictions), provenance), predictions)
        for _, predictions in inference.runtime_predictions
    ]
    outcomes_worst_first = (Outcome.FAILED, Outcome.INCONCLUSIVE, Outcome.PASSED)

    def get_sort_key(candidate: tuple[Evaluation, list[Prediction]]) -> tuple[int, float]:
        evaluation, _ = candidate
        auc = evaluation.auc.value if evaluation.auc else 0
        return outcomes_worst_first.index(evaluation.outcome), auc

    return min(candidates, key=get_sort_key)


def _log_failure(
    request: EvaluationRequest, log_entry: EvaluationLogEntry, evaluation: Evaluation
) -> None:
    """Append a failed `evaluation` without disqualifiers to the logs of both data sets.

    Every copy of the bundle reads the logs of the evaluated and of the training data set.
    """
    if evaluation.outcome is not Outcome.FAILED or evaluation.disqualifiers:
        return
    failure_entry = log_entry.model_copy(update={"failure": evaluation})
    for directory in {request.dataset_directory, request.training_dataset_directory}:
        append_log_entry(directory, failure_entry)


def _build_results(
    request: EvaluationRequest,
    manifest: Manifest,
    inference: _Inference,
    cohort: Cohort,
    predictions: Sequence[Prediction],
    runtime_metrics: list[RuntimeMetrics],
) -> BundleResults:
    """Return the content of `evaluation.json`. The last evaluation of `manifest` is the new one."""
    common_results = cohort.build_results(
        manifest.name,
        manifest.threshold,
        aggregate_predictions(predictions),
        manifest.evaluations[-1],
    )
    validation_metrics = None
    if inference.validation_predictions:
        validation_metrics = ImageMetrics.from_predictions(inference.validation_predictions)
    results = BundleResults(
        **dict(common_results),
        bundle=manifest.name,
        bundle_checksum=manifest.checksum,
        network=manifest.network.title,
        classes=manifest.classes,
        protocol=restore_training_config(manifest).protocol,
        training_seconds=manifest.training.seconds,
        held_out=request.uses_held_out_patients,
        test_images_with_siblings=count_leaked_samples(inference.data.split),
        images=ImageMetrics.from_predictions(predictions),
        validation_images=validation_metrics,
        graphs=runtime_metrics,
        shuffled_labels=inference.shuffled_label_metrics,
        folds=request.fold_count,
        cross_validation=inference.cross_validation_metrics,
        earlier_evaluations=manifest.evaluations[:-1],
    )
    conclusion = summarize_bundle_results(results, manifest)
    return results.model_copy(update={"validated": manifest.validated, "conclusion": conclusion})


def _write_outputs(
    request: EvaluationRequest,
    manifest: Manifest,
    inference: _Inference,
    cohort: Cohort,
    predictions: Sequence[Prediction],
    results: BundleResults,
) -> None:
    """Write the files of the output directory, and then save `manifest` in the bundle."""
    directory = request.output_directory
    bundle = Bundle(request.bundle.directory, manifest)
    predictions_by_runtime = {
        run.classifier.runtime.name: run.predictions for run in inference.runtime_predictions
    }
    writers.write_split_table(directory, inference.data.split)
    writers.write_prediction_table(directory, predictions_by_runtime, manifest.classes)
    writers.write_results(directory, results, cohort)
    writers.write_bundle_card(directory, results, cohort, bundle, predictions)
    is_demo_bundle = bundle.directory == open_bundle().directory
    if not is_demo_bundle:  # The demo bundle is part of the installed package.
        save_evaluated_bundle(
            bundle, inference.data, request.dataset_directory, directory / MODEL_CARD_FILE_NAME
        )
