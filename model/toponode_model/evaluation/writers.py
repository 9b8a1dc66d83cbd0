"""The files that an evaluation writes to its output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from toponode_model.bundle import HISTORY_FILE_NAME, MODEL_CARD_FILE_NAME, Bundle
from toponode_model.confidence_intervals import format_auc, format_proportion
from toponode_model.enums import Label
from toponode_model.evaluation import plots
from toponode_model.evaluation.cohort import Cohort
from toponode_model.evaluation.patients import PatientResults, aggregate_predictions
from toponode_model.evaluation.results import BundleResults, EvaluationResults
from toponode_model.manifest import Manifest
from toponode_model.training.history import format_minutes_and_seconds, read_history
from toponode_model.training.predictions import Prediction
from toponode_model.training.split import Sample, Split
from toponode_model.utils.csv_writer import write_csv

_SAMPLE_COLUMNS = ("patient", "file", "label", "copy")


def write_split_table(output_directory: Path, split: Split) -> None:
    """Write `splits.csv`, which gives the part of `split` that each sample belongs to."""
    samples_by_part = {"train": split.train, "validation": split.validation, "test": split.test}
    rows = (
        (*_get_sample_cells(sample), part)
        for part, samples in samples_by_part.items()
        for sample in samples
    )
    write_csv(output_directory / "splits.csv", (*_SAMPLE_COLUMNS, "part"), rows)


def write_prediction_table(
    output_directory: Path,
    predictions_by_runtime: Mapping[str, Sequence[Prediction]],
    classes: Sequence[Label],
) -> None:
    """Write `predictions.csv`, which has one row for each test sample on each runtime."""
    header = (*_SAMPLE_COLUMNS, "runtime", "verdict", "score", "distance", *classes, "decided_by")
    rows = (
        (
            *_get_sample_cells(prediction.sample),
            runtime_name,
            prediction.assessment.verdict,
            prediction.assessment.score,
            prediction.assessment.distance,
            *prediction.probabilities,
            prediction.assessment.runtime,
        )
        for runtime_name, predictions in predictions_by_runtime.items()
        for prediction in predictions
    )
    write_csv(output_directory / "predictions.csv", header, rows)


def write_results(output_directory: Path, results: EvaluationResults, cohort: Cohort) -> None:
    """Write `evaluation.json`, and `left-out.csv`, which lists the excluded images."""
    json_text = results.model_dump_json(indent=2)
    (output_directory / "evaluation.json").write_text(json_text, encoding="utf-8")
    excluded_images = dict.fromkeys(
        [*cohort.excluded_patients, *cohort.image_store.excluded_images]
    )
    rows = (
        (image.example.patient, image.example.file.resolve(), image.example.label, image.reason)
        for image in excluded_images
    )
    write_csv(output_directory / "left-out.csv", ("patient", "file", "label", "reason"), rows)


def write_score_card(
    output_directory: Path, results: EvaluationResults, cohort: Cohort, patients: PatientResults
) -> None:
    """Write the model card of another model's scores, which has only per-patient results."""
    plot_urls = {"patients": _plot_patients(results, cohort, patients)}
    _write_card(output_directory, results, plot_urls, manifest=None)


def write_bundle_card(
    output_directory: Path,
    results: BundleResults,
    cohort: Cohort,
    bundle: Bundle,
    predictions: Sequence[Prediction],
) -> None:
    """Write the model card of a bundle, which also has its per-image results and its training."""
    plot_urls = {
        "patients": _plot_patients(results, cohort, aggregate_predictions(predictions)),
        "images": plots.plot_image_results(predictions),
        "history": plots.plot_training_history(read_history(bundle.directory / HISTORY_FILE_NAME)),
    }
    _write_card(output_directory, results, plot_urls, bundle.manifest)


def _plot_patients(results: EvaluationResults, cohort: Cohort, patients: PatientResults) -> str:
    baseline_scores = cohort.shortcut_baseline.scores
    return plots.plot_patient_results(patients, baseline_scores, results.calibration)


def _write_card(
    output_directory: Path,
    results: EvaluationResults,
    plot_urls: Mapping[str, str],
    manifest: Manifest | None,
) -> None:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "as_decimal": format_auc,
        "as_percentage": format_proportion,
        "as_duration": format_minutes_and_seconds,
    }
    template = environment.get_template(MODEL_CARD_FILE_NAME)
    html = template.render(results=results, manifest=manifest, plot_urls=plot_urls)
    (output_directory / MODEL_CARD_FILE_NAME).write_text(html, encoding="utf-8")


def _get_sample_cells(sample: Sample) -> tuple[str, ...]:
    example = sample.record.example
    return (
        example.patient,
        str(example.file.resolve()),
        example.label,
        sample.augmentation.name.lower(),
    )
