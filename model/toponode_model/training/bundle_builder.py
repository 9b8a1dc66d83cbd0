"""Builds a bundle from trained weights: the graphs, the calibration and the self-check."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import keras
import numpy as np

from toponode_model.assessment import compute_polyp_score
from toponode_model.bundle import (
    GRAPH_FILE_NAME,
    OOD_FILE_NAME,
    SELF_CHECK_FILE_NAME,
    SPLIT_FILE_NAME,
    Bundle,
    write_manifest,
)
from toponode_model.classifier import compute_softmax
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label
from toponode_model.manifest import (
    WEIGHTS_FILE_NAME,
    Calibration,
    DistributionSummary,
    Manifest,
    Training,
)
from toponode_model.phantom.scanner import PhantomStudy
from toponode_model.preprocessing import extract_input_tensor
from toponode_model.runtimes import self_check
from toponode_model.runtimes.keras_runtime import KerasRuntime
from toponode_model.runtimes.onnx_runtime import OnnxRuntime
from toponode_model.runtimes.selection import open_runtime
from toponode_model.topogram import read_topogram
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.calibration import (
    choose_threshold,
    compute_patient_maxima,
    fit_temperature,
)
from toponode_model.training.ood_fitting import OodFit, fit_ood_detector
from toponode_model.training.precision_check import add_reduced_precision_graphs
from toponode_model.training.split import Sample, Split
from toponode_model.utils.arrays import Floats
from toponode_model.utils.progress import Progress

_SCORE_BIN_COUNT = 10
_MAX_IN_DISTRIBUTION_DISTANCE = 1


def build_bundle(
    *,
    weights_path: Path,
    bundle_directory: Path,
    bundle_name: str,
    loader: BatchLoader,
    split: Split,
    training: Training,
    progress: Progress,
) -> Bundle:
    """Export, calibrate and verify the network at `weights_path`, and write its bundle.

    `bundle_directory` must already contain `split.csv`. The manifest is written last, so a
    directory that has a manifest contains a complete bundle.
    """
    config = loader.config
    progress("Exporting", 0, 1)
    keras_runtime = KerasRuntime(weights_path, config.network, config.size, config.classes)
    # Unlike the checkpoint, this file omits the optimizer's state.
    keras_runtime.network.save_weights(bundle_directory / WEIGHTS_FILE_NAME)
    has_onnx_graph = keras.backend.backend() == "tensorflow"  # No other backend can export ONNX.
    network_file_names = [WEIGHTS_FILE_NAME]
    if has_onnx_graph:
        from toponode_model.networks.export import export_onnx

        export_onnx(keras_runtime.network, bundle_directory / GRAPH_FILE_NAME)
        network_file_names.append(GRAPH_FILE_NAME)
    progress("Exporting", 1, 1)

    # The Keras runtime has a batch size of 1 when it runs on a CPU.
    is_onnx_faster = has_onnx_graph and keras_runtime.batch_size == 1
    runtime = OnnxRuntime(bundle_directory / GRAPH_FILE_NAME) if is_onnx_faster else keras_runtime
    ood_fit = fit_ood_detector(runtime, loader, split, progress)
    ood_fit.detector.save(bundle_directory / OOD_FILE_NAME)

    manifest = _build_calibrated_manifest(bundle_name, loader, split.validation, ood_fit, training)
    bundle = Bundle(bundle_directory, manifest).with_files(
        *network_file_names, OOD_FILE_NAME, SPLIT_FILE_NAME
    )
    bundle, reduced_runtimes = add_reduced_precision_graphs(
        bundle, runtime, loader, split, progress
    )

    # The self-check uses a phantom, so that the bundle contains no patient's image.
    phantom_topogram = read_topogram(PhantomStudy(Label.LARGE, 0).scan_topogram())
    input_tensors = extract_input_tensor(phantom_topogram, config.preprocessing)[np.newaxis]
    self_check.write_self_check(
        bundle_directory / SELF_CHECK_FILE_NAME, input_tensors, keras_runtime, reduced_runtimes
    )
    bundle = bundle.with_files(SELF_CHECK_FILE_NAME)
    if has_onnx_graph:
        # Opening a runtime runs the self-check, which compares the graph with the Keras weights.
        open_runtime(bundle, "onnx")
    return write_manifest(bundle_directory, bundle.manifest)


def _build_calibrated_manifest(
    bundle_name: str,
    loader: BatchLoader,
    validation_samples: Sequence[Sample],
    ood_fit: OodFit,
    training: Training,
) -> Manifest:
    """Build a manifest whose temperature and threshold are fitted to the validation samples."""
    config = loader.config
    targets = loader.get_targets(validation_samples)
    temperature = fit_temperature(ood_fit.validation_logits, targets)
    scores = compute_polyp_score(compute_softmax(ood_fit.validation_logits / temperature))
    patient_ids = [sample.record.example.patient for sample in validation_samples]
    patient_scores = compute_patient_maxima(patient_ids, scores)
    patient_has_polyp = compute_patient_maxima(patient_ids, targets) > 0
    threshold = choose_threshold(patient_scores, patient_has_polyp, config.sensitivity)
    assessed_scores = scores[ood_fit.validation_distances <= _MAX_IN_DISTRIBUTION_DISTANCE]
    return Manifest(
        name=bundle_name,
        created=datetime.now(UTC).replace(microsecond=0),
        network=config.network,
        classes=LABELS_BY_CLASS_COUNT[config.classes],
        views=config.views,
        preprocessing=config.preprocessing,
        calibration=Calibration(temperature=temperature),
        threshold=threshold,
        training=training,
        reference=_summarize_distribution(validation_samples, assessed_scores, threshold),
        checksums={},
    )


def _summarize_distribution(
    samples: Sequence[Sample], assessed_scores: Floats, threshold: float
) -> DistributionSummary:
    """Summarize the scores and scanners of `samples`, as the reference for drift monitoring."""
    score_histogram, _ = np.histogram(assessed_scores, bins=_SCORE_BIN_COUNT, range=(0, 1))
    scanner_counts = Counter(sample.record.metadata.scanner for sample in samples)
    return DistributionSummary(
        images=len(samples),
        flagged=int((assessed_scores >= threshold).sum()),
        not_assessed=len(samples) - len(assessed_scores),
        scores=score_histogram.tolist(),
        scanners=dict(scanner_counts.most_common()),
    )
