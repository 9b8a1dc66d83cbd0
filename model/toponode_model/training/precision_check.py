"""Creates a bundle's reduced-precision graphs, and measures their error on the validation samples.

A gap is a sample's signed distance from one of the three decision boundaries: the score threshold,
the boundary between small and large polyps, and the out-of-distribution (OOD) limit. A margin is
the smallest gap at which a reduced-precision result is accepted. A sample with a smaller gap is
classified again in fp32, which is called the fallback.
"""

import numpy as np

from toponode_model.bundle import (
    GRAPH_FILE_NAME,
    INT8_GRAPH_FILE_NAME,
    OOD_FILE_NAME,
    RUNTIME_FILES,
    Bundle,
)
from toponode_model.decision_margins import are_outside_margins, compute_boundary_gaps
from toponode_model.enums import ReducedPrecisionRuntimeName
from toponode_model.manifest import MIN_PRECISION_CHECK_IMAGES, Margins, PrecisionCheck
from toponode_model.ood import OodDetector
from toponode_model.runtimes import Runtime
from toponode_model.runtimes.selection import load_runtime
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.ood_fitting import compute_outputs
from toponode_model.training.split import Split
from toponode_model.utils.arrays import Floats
from toponode_model.utils.gpu import can_keras_use_gpu
from toponode_model.utils.progress import Progress

_CALIBRATION_IMAGE_COUNT = 96
# A smaller graph takes only a few milliseconds without quantization.
_MIN_QUANTIZED_GRAPH_BYTES = 8 << 20
# A margin is the greater of these multiples of the root mean square error and the maximum error.
_RMS_ERROR_FACTOR = 5
_MAX_ERROR_FACTOR = 2
# Few validation samples are near the OOD limit, so the error there cannot be measured well.
_MIN_DISTANCE_MARGIN = 0.25
# If a greater fraction of the samples needs the fallback, fp32 alone is about as fast.
_MAX_FALLBACK_FRACTION = 0.5
_MAX_ERROR_MESSAGE_LENGTH = 100


def add_reduced_precision_graphs(
    bundle: Bundle,
    reference_runtime: Runtime,
    loader: BatchLoader,
    split: Split,
    progress: Progress,
) -> tuple[Bundle, list[Runtime]]:
    """Check each applicable reduced-precision runtime against `reference_runtime`.

    Return the bundle, with the results in its manifest, and the runtimes that passed. The int8
    graph is deleted if its runtime fails the check.
    """
    runtime_names = _get_candidate_runtime_names(bundle)
    if len(split.validation) < MIN_PRECISION_CHECK_IMAGES or not runtime_names:
        return bundle, []
    ood_detector = OodDetector.load(bundle.get_verified_path(OOD_FILE_NAME))

    def measure_gaps(runtime: Runtime) -> Floats:
        task_name = f"Checking the precision of {runtime.name}"
        outputs = compute_outputs(runtime, loader, split.validation, task_name, progress)
        return compute_boundary_gaps(
            bundle.manifest, outputs.logits, ood_detector.compute_distances(outputs.descriptors)
        )

    reference_gaps = measure_gaps(reference_runtime)
    precision_checks = {}
    accepted_runtimes = []
    for runtime_name in runtime_names:
        file_name = RUNTIME_FILES[runtime_name]
        try:
            if file_name == INT8_GRAPH_FILE_NAME:
                _write_int8_graph(bundle, loader, split, progress)
            runtime = load_runtime(bundle.with_files(file_name), runtime_name)
            precision_check = compute_precision_check(reference_gaps, measure_gaps(runtime))
        except Exception as error:  # An optional graph must not make a finished training run fail.
            message = f"{type(error).__name__}: {error}"
            precision_check = PrecisionCheck(fault=message[:_MAX_ERROR_MESSAGE_LENGTH])
        precision_checks[runtime_name] = precision_check
        if precision_check.margins:
            bundle = bundle.with_files(file_name)
            accepted_runtimes.append(runtime)
        elif file_name == INT8_GRAPH_FILE_NAME:
            (bundle.directory / file_name).unlink(missing_ok=True)
    manifest = bundle.manifest.model_copy(update={"trials": precision_checks})
    return Bundle(bundle.directory, manifest), accepted_runtimes


def _get_candidate_runtime_names(bundle: Bundle) -> list[ReducedPrecisionRuntimeName]:
    """Return the reduced-precision runtimes that this machine can run and that may be faster."""
    runtime_names: list[ReducedPrecisionRuntimeName] = []
    if (
        bundle.has_graph
        and (bundle.directory / GRAPH_FILE_NAME).stat().st_size > _MIN_QUANTIZED_GRAPH_BYTES
    ):
        runtime_names.append("onnx-int8")
    if can_keras_use_gpu():
        runtime_names.append("keras-fp16")
    return runtime_names


def _write_int8_graph(
    bundle: Bundle, loader: BatchLoader, split: Split, progress: Progress
) -> None:
    """Quantize the bundle's ONNX graph, with random training samples as calibration data."""
    from toponode_model.networks.quantize import quantize_graph

    permutation = np.random.default_rng(loader.config.seed).permutation(len(split.train))
    samples = [split.train[index] for index in permutation[:_CALIBRATION_IMAGE_COUNT]]
    input_tensors = [loader.load_tensors([sample])[0] for sample in samples]
    progress("Quantizing the graph to int8", 0, 1)
    quantize_graph(
        bundle.directory / GRAPH_FILE_NAME, bundle.directory / INT8_GRAPH_FILE_NAME, input_tensors
    )
    progress("Quantizing the graph to int8", 1, 1)


def compute_precision_check(reference_gaps: Floats, reduced_gaps: Floats) -> PrecisionCheck:
    """Derive margins from the differences between the fp32 and the reduced-precision gaps.

    Each array has one row for each sample. The result has no margins if too many samples would
    need the fallback.
    """
    errors = (reduced_gaps - reference_gaps)[np.isfinite(reduced_gaps).all(axis=1)]
    # A negative error in the OOD gap (the last column) moves a sample toward the OOD limit. Such an
    # error can only cause a fallback, so it is clamped to 0.
    errors = np.abs(np.maximum(errors, (-np.inf, -np.inf, 0)))
    rms_errors = np.sqrt(np.mean(errors**2, axis=0))
    score_margin, size_margin, distance_margin = np.maximum(
        _RMS_ERROR_FACTOR * rms_errors, _MAX_ERROR_FACTOR * errors.max(axis=0)
    )
    margins = Margins(
        score=score_margin, size=size_margin, distance=max(distance_margin, _MIN_DISTANCE_MARGIN)
    )
    sample_count = len(reduced_gaps)
    fallback_count = are_outside_margins(reduced_gaps, margins).count(False)
    is_accepted = fallback_count <= _MAX_FALLBACK_FRACTION * sample_count
    return PrecisionCheck(
        images=sample_count, asked=fallback_count, margins=margins if is_accepted else None
    )
