"""A bundle's predictions on every runtime available on this machine, and their differences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from toponode_model.bundle import RUNTIME_FILES, Bundle
from toponode_model.classifier import Classifier
from toponode_model.enums import ReducedPrecisionRuntimeName
from toponode_model.evaluation.metrics import ImageMetrics, PatientMetrics
from toponode_model.evaluation.patients import aggregate_predictions
from toponode_model.evaluation.results import RuntimeMetrics
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.predictions import Prediction, predict_samples
from toponode_model.training.split import Sample
from toponode_model.utils.progress import Progress


class RuntimePredictions(NamedTuple):
    """The predictions of one runtime."""

    classifier: Classifier
    predictions: list[Prediction]


def predict_on_all_runtimes(
    bundle: Bundle, batch_loader: BatchLoader, samples: Sequence[Sample], progress: Progress
) -> list[RuntimePredictions]:
    """Classify `samples` on each available runtime. The first item is the fp32 reference."""
    return [
        RuntimePredictions(classifier, predict_samples(classifier, batch_loader, samples, progress))
        for classifier in _iter_classifiers(bundle)
    ]


def compute_runtime_metrics(
    runtime_predictions: RuntimePredictions, reference_predictions: Sequence[Prediction]
) -> RuntimeMetrics:
    """Return one runtime's metrics, with its deviation from `reference_predictions`."""
    classifier, predictions = runtime_predictions
    pairs = list(zip(predictions, reference_predictions, strict=True))
    differences = [
        np.subtract(prediction.probabilities, reference.probabilities)
        for prediction, reference in pairs
    ]
    runtime_name = classifier.runtime.name
    return RuntimeMetrics(
        file=RUNTIME_FILES[runtime_name],
        runtime=runtime_name,
        checksum=classifier.get_graph_checksum(runtime_name),
        images=ImageMetrics.from_predictions(predictions),
        patients=PatientMetrics.from_patients(aggregate_predictions(predictions)),
        largest_difference=float(np.abs(differences).max()),
        differed=sum(prediction.decision != reference.decision for prediction, reference in pairs),
    )


def _iter_classifiers(bundle: Bundle) -> Iterator[Classifier]:
    """Yield the fp32 classifiers, and then each reduced-precision one that runs on this machine."""
    if bundle.has_graph:
        yield Classifier(bundle, "onnx")
    yield Classifier(bundle, "keras")
    for runtime_name in get_args(ReducedPrecisionRuntimeName):
        precision_check = bundle.manifest.trials.get(runtime_name)
        if precision_check and precision_check.is_used:
            classifier = Classifier(bundle, runtime_name)
            if not classifier.fallback_reason:
                yield classifier
