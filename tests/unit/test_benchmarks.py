"""Checks that the benchmarks, which are run manually, still work with the current code.

No test measures speed. Each runs one part of a benchmark on the smallest possible input.
"""

import importlib
import inspect
import re
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from pydicom.uid import ComprehensiveSRStorage, SecondaryCaptureImageStorage

from tests.benchmarks.baseline_process import Program, start_workload_process
from tests.support.pacs import Pacs
from tests.support.subprocesses import run_program
from toponode_model.bundle import open_bundle
from toponode_model.datasets.phantoms import write_phantoms

# The tests import most benchmark modules themselves, because importing them is slow.
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
REPORT_SOP_CLASSES = [ComprehensiveSRStorage, SecondaryCaptureImageStorage]
MAKEFILE_PROGRAMS = re.findall(r"-m (tests\.benchmarks\S*)", (ROOT / "Makefile").read_text())


def test_documented_bench_args_select_runnable_benchmarks():
    from tests.benchmarks.__main__ import BENCHMARKS

    documented_names = re.findall(r"(?m)^\| `([a-z]+)` \| (?:yes|no) \|", _read_speed_page())

    assert documented_names == list(BENCHMARKS)
    for benchmark in BENCHMARKS.values():
        assert inspect.isgeneratorfunction(benchmark.run_benchmark)
        assert benchmark.TABLE_HEADER.startswith("| ")


def test_documented_benchmark_files_exist():
    paths = re.findall(r"`(tests/benchmarks/\S+)`", _read_speed_page())

    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("module_name", [*map(str, Program), *MAKEFILE_PROGRAMS])
def test_program_started_by_name_has_entry_point(module_name):
    module = importlib.import_module(module_name)
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module_name}.__main__")

    assert 'if __name__ == "__main__":' in inspect.getsource(module)


def test_baseline_script_builds_both_reports():
    from tests.benchmarks import baseline_script, inputs

    images = next(inputs.iter_topogram_pairs())
    image_results = [
        baseline_script.classify_image(lambda tensors: np.zeros((1, 2)), image) for image in images
    ]

    reports = baseline_script.build_reports(images[0], image_results)

    assert [score for score, _ in image_results] == [0.5, 0.5]
    assert [report.SOPClassUID for report in reports] == REPORT_SOP_CLASSES


def test_step_timers_wrap_functions_that_node_calls(tmp_path):
    from tests.benchmarks import inputs, steps

    topogram_pairs = islice(inputs.iter_topogram_pairs(), 2)

    timer = steps.measure_steps(tmp_path, open_bundle(), topogram_pairs)

    uncalled_functions = {
        function
        for targets in steps.TIMED_FUNCTIONS.values()
        for _, function in targets
        if function not in timer.called_functions
    }
    # The demo bundle has no int8 graph.
    assert uncalled_functions == {
        function for _, function in steps.TIMED_FUNCTIONS[steps.INT8_STEP]
    }


def test_seeded_node_serves_every_benchmarked_page(tmp_path):
    from tests.benchmarks import console
    from tests.benchmarks.database_seed import start_seeded_node

    with start_seeded_node(tmp_path, job_count=200) as (node, client):
        statuses = {path: client.get(path).status_code for path in console.list_page_paths(200)}
        csv_lines = client.get("/jobs.csv").text.splitlines()
        queue_list_row = console.measure_queue_list("SQLite", node.database)

    assert {path: status for path, status in statuses.items() if status != 200} == {}
    assert len(csv_lines) == 1 + 200
    assert "`queue list`" in queue_list_row


def test_queueless_node_sends_both_reports(tmp_path):
    from tests.benchmarks import inputs, latency

    with (
        Pacs() as pacs,
        latency.start_server_program(
            Program.QUEUELESS_NODE, open_bundle().directory, tmp_path, pacs_port=pacs.port
        ) as server,
    ):
        latency.measure_round_trip(server.port, pacs, inputs.iter_topogram_pairs())

    assert {report.SOPClassUID for report in pacs.stored} == set(REPORT_SOP_CLASSES)


@pytest.mark.parametrize("program", [Program.TOPONODE_EPOCH, Program.BASELINE_EPOCH])
def test_epoch_program_writes_checkpoint(tmp_path, program):
    write_phantoms(tmp_path / "data", 2)
    settings = {"size": 64, "width": 0.03, "depth": 0, "learning_rate": 0.001}
    training_file_count = 2

    with start_workload_process(
        program, str(tmp_path / "data"), str(tmp_path / "out"), settings, training_file_count
    ) as run_epoch:
        run_epoch()

    assert any(path.is_file() for path in (tmp_path / "out").rglob("*"))


@pytest.mark.parametrize(
    ("backend", "can_export_onnx"),
    [("tensorflow", True), ("jax", False)],
    ids=["tensorflow", "jax"],
)
def test_gpu_check_runs_its_steps_on_cpu(backend, can_export_onnx, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build" / backend))
    variables = ("GPU_ARGS=--on-cpu", f"GPU_PYTHON={sys.executable}")

    stdout = run_program("make", "gpu-check", *variables, cwd=ROOT).stdout

    assert "agrees with the CPU on all 6 topograms" in stdout
    assert "per second" in stdout
    assert ("on onnx" in stdout) == can_export_onnx


def _read_speed_page():
    return (ROOT / "docs/speed.md").read_text()
