"""`make gpu-check`: train briefly on the GPU, serve the bundle, and compare it with the CPU.

The check needs no network access. It runs on TensorFlow, or on JAX with KERAS_BACKEND=jax. Set
TORCH_PYTHON to a Python interpreter with torch and timm to measure the PyTorch baseline too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from tests.benchmarks.baseline_process import Program, start_workload_process
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_row,
    measure_seconds,
    run_interleaved,
)
from toponode.service.demo import run_demo_site
from toponode.settings.schema import ModelSettings
from toponode_db.queue import job_queries, search
from toponode_model.classifier import Classifier
from toponode_model.datasets.dataset_manifest import write_dataset
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.dicom import read_dicom
from toponode_model.manifest import PrecisionCheck
from toponode_model.preprocessing import extract_input_tensor, locate_frame
from toponode_model.runtimes.selection import open_runtime
from toponode_model.topogram import read_topogram
from toponode_model.training.config import create_training_config
from toponode_model.training.history import format_minutes_and_seconds
from toponode_model.utils.gpu import get_gpu_unavailable_reason

_PAPER_EPOCH_COUNT = 50
_PAPER_TRAINING_SECONDS = 67 * 60
_MIN_EPOCH_COUNT = 3  # The first epoch compiles, and the second is timed until the third starts.
_BATCH_SIZE = 32
_ROUND_COUNT = 7
_FP32_PROBABILITY_TOLERANCE = 1e-3
_HALF_PRECISION_RUNTIME = "keras-fp16"


class _WorkloadSize(NamedTuple):
    """The network settings and the image counts for one kind of device."""

    torch_device: str
    network_settings: dict
    training_file_count: int
    unseen_topogram_count: int


# The augmented copies of 455 files give the paper's 1,965 training images.
_GPU_WORKLOAD_SIZE = _WorkloadSize(
    "cuda", network_settings={}, training_file_count=455, unseen_topogram_count=512
)
_CPU_WORKLOAD_SIZE = _WorkloadSize(
    "cpu",
    network_settings={"size": 96, "width": 0.125, "depth": 1},
    training_file_count=18,
    unseen_topogram_count=64,
)


def main():
    arguments = _parse_arguments()
    if not arguments.on_cpu and (reason := get_gpu_unavailable_reason()):
        sys.exit(f"FAILED: there is no GPU to check. {reason}")
    workload_size = _CPU_WORKLOAD_SIZE if arguments.on_cpu else _GPU_WORKLOAD_SIZE
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        bundle, training_row = _train_bundle(directory, arguments.epochs, workload_size)
        for runtime_name, precision_check in bundle.manifest.trials.items():
            print(f"The {runtime_name} graph {precision_check.summary}.")
        for runtime_name in ("keras", "auto"):
            results = _serve_demo_studies(bundle, directory / "served", runtime_name)
            _check_results_against_cpu(bundle, results)

        half_precision_check = bundle.manifest.trials.get(_HALF_PRECISION_RUNTIME, PrecisionCheck())
        if half_precision_check.fault:
            sys.exit("FAILED: half precision does not run here. The node would serve in fp32.")
        topograms = create_unseen_topograms(
            directory / "unseen", workload_size.unseen_topogram_count
        )
        if half_precision_check.is_used:
            classifier = check_half_precision(bundle, topograms)
        else:
            classifier = Classifier(bundle, "keras")
        rows = _iter_throughput_rows(bundle, classifier, topograms, workload_size.torch_device)
        print(f"\n{COMPARISON_HEADER}", *rows, sep="\n")
    print("These results are for a small network on the CPU." if arguments.on_cpu else training_row)


def create_unseen_topograms(directory, topogram_count):
    """Write phantoms that were not in the training data, and return their topograms."""
    examples = write_phantoms(directory, topogram_count // 2, seed=1)
    return [read_topogram(read_dicom(example.file)) for example in examples]


def check_half_precision(bundle, topograms):
    """Exit unless half precision gives fp32's verdicts on `topograms`. Return its classifier."""
    runtime_name = _HALF_PRECISION_RUNTIME
    classifier = Classifier(bundle, runtime_name)
    if classifier.runtime.name != runtime_name:
        sys.exit(f"FAILED: {runtime_name} does not run here. {classifier.fallback_reason}")
    assessments = classifier.assess(topograms)
    expected_assessments = Classifier(bundle, "keras").assess(topograms)
    mismatch_count = sum(
        (actual.verdict, actual.size) != (expected.verdict, expected.size)
        for actual, expected in zip(assessments, expected_assessments, strict=True)
    )
    if mismatch_count:
        sys.exit(
            f"FAILED: {runtime_name} differs from fp32 on {mismatch_count} of {len(topograms)} "
            "topograms."
        )
    decided_count = sum(assessment.runtime == runtime_name for assessment in assessments)
    print(
        f"{runtime_name} decided {decided_count} of {len(topograms)} unseen topograms, and all are "
        "as fp32 classifies them."
    )
    return classifier


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--on-cpu", action="store_true", help="run the steps with a small network, without a GPU"
    )
    parser.add_argument(
        "--epochs",
        type=int,
        default=_MIN_EPOCH_COUNT,
        choices=range(_MIN_EPOCH_COUNT, _PAPER_EPOCH_COUNT + 1),
        metavar=f"{_MIN_EPOCH_COUNT}..{_PAPER_EPOCH_COUNT}",
        help=f"the number of epochs to train; the time is extrapolated to {_PAPER_EPOCH_COUNT}",
    )
    return parser.parse_args()


def _train_bundle(directory, epoch_count, workload_size):
    """Return a trained bundle, and the table row for the total duration of `train`.

    That duration includes decoding, compilation, checkpoints and writing the bundle.
    """
    from toponode_model.training.train import train_model

    dataset = directory / "data"
    examples = write_phantoms(dataset, (workload_size.training_file_count + 1) // 2)
    write_dataset(dataset, examples[: workload_size.training_file_count])
    config = create_training_config(
        protocol="paper", epochs=epoch_count, **workload_size.network_settings
    )
    epoch_start_times = {}

    def record_epoch_start(task, completed_count, total_count, epoch_description=""):
        if task == "Training":
            epoch_start_times.setdefault(epoch_description, time.perf_counter())

    start_time = time.perf_counter()
    bundle = train_model(dataset, directory / "bundle", config, progress=record_epoch_start).bundle
    measured_seconds = time.perf_counter() - start_time
    *_, previous_start_time, last_start_time = epoch_start_times.values()
    epoch_seconds = last_start_time - previous_start_time
    total_seconds = measured_seconds + (_PAPER_EPOCH_COUNT - epoch_count) * epoch_seconds
    workload = f"`train`, for the paper's {_PAPER_EPOCH_COUNT} epochs"
    if epoch_count != _PAPER_EPOCH_COUNT:
        workload += f", extrapolated from {epoch_count}"
    row = format_comparison(
        workload,
        [total_seconds],
        "the paper, on a GTX 1070",
        [_PAPER_TRAINING_SECONDS],
        format_minutes_and_seconds,
    )
    return bundle, row


def _serve_demo_studies(bundle, directory, runtime_name):
    """Send the demo studies to a node, save each job's image, and return the results by path."""
    directory.mkdir(exist_ok=True)
    results_by_path = {}
    model_settings = ModelSettings(bundle=bundle.directory, runtime=runtime_name)
    with run_demo_site(console=False, model=model_settings) as site:
        list(site.send_studies())
        for job in search.find_jobs(site.node.database):
            if job.result:
                path = directory / f"{job.id}.dcm"
                path.write_bytes(job_queries.load_job_image(site.node.database, job.id))
                results_by_path[str(path)] = job.result
    return results_by_path


def _check_results_against_cpu(bundle, results_by_path):
    """Exit unless `toponode classify`, with the GPU hidden, gives the same results."""
    command = [sys.executable, "-m", "toponode", "classify", "--json", "--bundle", bundle.directory]
    command += ["--runtime", "onnx" if bundle.has_graph else "keras", *results_by_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    cpu_results = json.loads(subprocess.check_output(command, env=environment))
    for expected in cpu_results:
        actual = results_by_path[expected["file"]]
        max_difference = max(
            abs(actual.probabilities[label] - probability)
            for label, probability in expected["probabilities"].items()
        )
        has_same_verdict = (actual.verdict, actual.size) == (expected["verdict"], expected["size"])
        is_imprecise = actual.runtime == "keras" and max_difference > _FP32_PROBABILITY_TOLERANCE
        if not has_same_verdict or is_imprecise:
            sys.exit(
                f"FAILED: {actual.runtime} gave {actual.probabilities}, and the CPU {expected}."
            )
    runtime_names = " and ".join(sorted({result.runtime for result in results_by_path.values()}))
    print(
        f"The worker, on {runtime_names}, agrees with the CPU on all {len(cpu_results)} topograms."
    )


def _iter_throughput_rows(bundle, classifier, topograms, torch_device):
    """Yield the images per second of each runtime, and of complete classification.

    Every runtime returns its outputs in host memory, so the times include the device's work.
    """
    preprocessing = bundle.manifest.preprocessing
    frames = [locate_frame(topogram, preprocessing) for topogram in topograms]
    tensors = np.stack([
        extract_input_tensor(topogram, preprocessing, frame)
        for topogram, frame in zip(topograms, frames, strict=True)
    ])  # fmt: skip
    batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(tensors), _BATCH_SIZE)]

    def run_network(runtime):
        for batch in batches:
            runtime.run(tensors[batch])

    def classify_tensors():
        for batch in batches:
            classifier.classify_tensors(tensors[batch], frames[batch])

    def format_rate(seconds):
        return f"{len(tensors) / seconds:,.0f} per second"

    runtimes = {"keras": open_runtime(bundle, "keras"), classifier.runtime.name: classifier.runtime}
    workloads = {
        f"The network on `{name}`, in batches of {_BATCH_SIZE}": partial(run_network, runtime)
        for name, runtime in runtimes.items()
    }
    workloads["The same with verdicts, OOD detection, heat maps and fallbacks"] = classify_tensors
    measurements = [partial(measure_seconds, function) for function in workloads.values()]

    torch_python = os.environ.get("TORCH_PYTHON")
    if not torch_python:
        all_durations = run_interleaved(_ROUND_COUNT, *measurements)
        for workload, durations in zip(workloads, all_durations, strict=True):
            rate = format_rate(median(durations))
            yield format_row(workload, rate, "none without TORCH_PYTHON", "", "")
        return
    torch_arguments = (torch_device, len(batches), _BATCH_SIZE, preprocessing.size)
    with start_workload_process(
        Program.TIMM_XCEPTION, *torch_arguments, python=torch_python
    ) as measure_torch:
        torch_durations, *all_durations = run_interleaved(
            _ROUND_COUNT, measure_torch, *measurements
        )
    baseline_name = "timm's Xception with SiLU, eager PyTorch, fp32"
    for workload, durations in zip(workloads, all_durations, strict=True):
        yield format_comparison(workload, durations, baseline_name, torch_durations, format_rate)


if __name__ == "__main__":
    main()
