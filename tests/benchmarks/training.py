"""One training epoch on the CPU, from DICOM files, including its validation and its checkpoint.

The warm-up round traces the graphs. Toponode decodes each file once in every round, although a real
training does so only before its first epoch.
"""

import os
from unittest.mock import patch

from tests.benchmarks.baseline_process import Program, start_workload_process
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_seconds,
    run_interleaved,
)
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.training.augment import Augmentation

TABLE_HEADER = COMPARISON_HEADER

# Toponode sets these variables itself. They are removed so that no child process inherits them.
_TUNING_VARIABLES = {"TF_CPU_ALLOCATOR_USE_BFC", "TF_ENABLE_ONEDNN_OPTS"}
_CPU_ONLY_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


def run_benchmark(directory):
    yield _compare_epochs(
        directory / "full",
        "One training epoch on the CPU, from DICOM files",
        network_settings={},
        training_file_count=4,
        validation_file_count=2,
        round_count=2,
    )
    yield _compare_epochs(
        directory / "narrow",
        "The same, for a narrow network at 96 pixels",
        network_settings={"size": 96, "width": 0.125, "depth": 2},
        training_file_count=40,
        validation_file_count=10,
        round_count=3,
    )


def _compare_epochs(
    directory,
    workload,
    *,
    network_settings,
    training_file_count,
    validation_file_count,
    round_count,
):
    """Return the table row of one network. Each training file is used with every augmentation."""
    dataset = directory / "data"
    write_phantoms(dataset, (training_file_count + validation_file_count) // 2)
    settings = network_settings | {"learning_rate": 0.001}
    environment = {
        name: value for name, value in os.environ.items() if name not in _TUNING_VARIABLES
    }

    def start_trainer(program, output_directory):
        arguments = (str(dataset), str(output_directory), settings, training_file_count)
        return start_workload_process(program, *arguments)

    with (
        patch.dict(os.environ, environment | _CPU_ONLY_ENVIRONMENT, clear=True),
        start_trainer(Program.TOPONODE_EPOCH, directory / "toponode") as measure_toponode,
        start_trainer(Program.BASELINE_EPOCH, directory / "baseline") as measure_baseline,
    ):
        durations, baseline_durations = run_interleaved(
            round_count, measure_toponode, measure_baseline
        )
    return format_comparison(
        f"{workload} ({training_file_count * len(Augmentation)} images)",
        durations,
        "Keras's `fit`, decoding on each use",
        baseline_durations,
        format_seconds,
    )
