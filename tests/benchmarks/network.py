"""The time to classify one topogram, compared with default runtimes on the unmodified export."""

import time
from functools import cache, partial
from statistics import mean, median
from typing import NamedTuple

from tests.benchmarks.default_runtimes import RUNTIME_LOADERS
from tests.benchmarks.full_size_model import export_unmodified_graph, open_full_size_bundle
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    measure_seconds,
    run_interleaved,
)
from tests.support.images import create_topogram
from toponode_model.classifier import Classifier
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.preprocessing import extract_input_tensor, locate_frame
from toponode_model.topogram import read_topogram

TABLE_HEADER = COMPARISON_HEADER

_ROUND_COUNT = 9
_BASELINE_NAMES = ("ONNX Runtime", "OpenVINO")
_COOLDOWN_SECONDS = 0.5  # Lets the previous runtime's threads stop spinning.


class _Comparison(NamedTuple):
    baseline_name: str  # The fastest default runtime.
    baseline_durations: tuple[float, ...]
    durations_by_workload: dict[str, tuple[float, ...]]


def run_benchmark(directory):
    baseline_name, baseline_durations, durations_by_workload = _compare_runtimes()
    for workload, durations in durations_by_workload.items():
        yield format_comparison(
            workload, durations, baseline_name, baseline_durations, _format_precise_milliseconds
        )


def find_fastest_default_runtime():
    """Return the name of the runtime that the other benchmarks use as their baseline."""
    return _compare_runtimes().baseline_name


@cache
def _compare_runtimes():
    classifier = Classifier(open_full_size_bundle())
    preprocessing = classifier.manifest.preprocessing
    topograms = [read_topogram(create_topogram(label)) for label in LABELS_BY_CLASS_COUNT[3] * 10]
    tensors = [extract_input_tensor(image, preprocessing)[None] for image in topograms]
    frames = [locate_frame(topograms[0], preprocessing)]

    def classify_tensor(tensor):
        classifier.classify_tensors(tensor, frames)

    def assess_topogram(image):
        classifier.assess([image])

    baseline_functions = [
        RUNTIME_LOADERS[name](export_unmodified_graph()) for name in _BASELINE_NAMES
    ]
    *baseline_results, median_durations, mean_durations, assess_durations = run_interleaved(
        _ROUND_COUNT,
        *(partial(_measure_average, function, tensors, median) for function in baseline_functions),
        partial(_measure_average, classify_tensor, tensors, median),
        partial(_measure_average, classify_tensor, tensors, mean),
        partial(_measure_average, assess_topogram, topograms, median),
    )
    durations_by_baseline = dict(zip(_BASELINE_NAMES, baseline_results, strict=True))
    fastest_name = min(_BASELINE_NAMES, key=lambda name: median(durations_by_baseline[name]))
    durations_by_workload = {
        "Classify one preprocessed topogram: median": median_durations,
        "The same: mean, which includes the fallbacks to fp32": mean_durations,
        "The same with preprocessing: median": assess_durations,
    }
    return _Comparison(fastest_name, durations_by_baseline[fastest_name], durations_by_workload)


def _measure_average(function, inputs, compute_average):
    time.sleep(_COOLDOWN_SECONDS)
    return compute_average(measure_seconds(function, value) for value in inputs)


def _format_precise_milliseconds(seconds):
    return f"{1000 * seconds:.1f} ms"
