"""The time of each command and console page, at a typical input size and at ten times that size.

Growth above 10× indicates a superlinear algorithm.
"""

import shutil
from functools import partial
from statistics import median

from pydicom import uid

from tests.benchmarks import inputs
from tests.benchmarks.console import list_page_paths, request_page
from tests.benchmarks.database_seed import start_seeded_node
from tests.benchmarks.measure import format_header, format_milliseconds, format_row, measure_seconds
from tests.support.node import Node
from tests.support.subprocesses import run_toponode, run_toponode_json

TABLE_HEADER = format_header("Workload", "Typical size", "Time", "Time at 10× the size", "Growth")

_MAX_RUN_COUNT = 5
_TIME_BUDGET_SECONDS = 2.0  # A workload is not repeated once its runs have taken this long.
_JOB_COUNT = 5_000
_COMPRESSED_SYNTAXES = {
    "JPEG lossless": uid.JPEGLosslessSV1,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000Lossless,
}
_STARTUP_COMMANDS = ("queue list", "status", "users list", "audit verify", "drift", "doctor")
_QUEUE_COMMANDS = ("queue list", "queue list --json", "queue list --csv", "audit export", "status")


def run_benchmark(directory):
    scratch_directory = directory / "scratch"
    for iter_rows in (
        _iter_startup_rows,
        _iter_classify_rows,
        _iter_dataset_rows,
        _iter_backfill_rows,
        _iter_queue_rows,
    ):
        scratch_directory.mkdir()
        yield from iter_rows(scratch_directory)
        shutil.rmtree(scratch_directory)


def measure_growth(workload, size, unit, measure_at_size):
    """Return a table row with the durations from `measure_at_size` at `size` and 10 × `size`."""
    return _format_growth(
        workload, f"{size:,} {unit}", measure_at_size(size), measure_at_size(10 * size)
    )


def _format_growth(workload, size_text, typical_seconds, tenfold_seconds=None):
    tenfold_cells = ("–", "–")
    if tenfold_seconds is not None:
        growth = tenfold_seconds / typical_seconds
        tenfold_cells = (format_milliseconds(tenfold_seconds), f"{growth:.1f}×")
    return format_row(workload, size_text, format_milliseconds(typical_seconds), *tenfold_cells)


def _measure_median(function, *arguments):
    """Return the median duration of as many runs as fit into the time budget."""
    durations = []
    while len(durations) < _MAX_RUN_COUNT and sum(durations) < _TIME_BUDGET_SECONDS:
        durations.append(measure_seconds(function, *arguments))
    return median(durations)


def _iter_startup_rows(directory):
    yield _format_growth("`--help`", "–", _measure_median(run_toponode, "--help"))
    init_seconds = _measure_median(
        lambda: run_toponode("init", "--config", inputs.create_unique_path(directory))
    )
    yield _format_growth("`init`", "–", init_seconds)
    with Node(directory / "node") as node:
        node.start()
        for command in _STARTUP_COMMANDS:
            seconds = _measure_median(node.run_command_in_subprocess, *command.split())
            yield _format_growth(f"`{command}`", "no jobs", seconds)


def _measure_classify(directory, images, file_count, *, write_reports=False):
    input_directory = inputs.write_copies(inputs.create_unique_path(directory), images, file_count)

    def classify_files():
        options = ["--out", inputs.create_unique_path(directory)] if write_reports else []
        results = run_toponode_json("classify", input_directory, *options)
        assert [result["state"] for result in results] == ["done"] * file_count, results[0]

    return _measure_median(classify_files)


def _iter_classify_rows(directory):
    measure_uncompressed = partial(_measure_classify, directory, inputs.create_topograms())
    yield measure_growth("`classify`", 1, "file", measure_uncompressed)
    yield measure_growth("`classify`", 100, "files", measure_uncompressed)
    measure_with_reports = partial(measure_uncompressed, write_reports=True)
    yield measure_growth("`classify --out`", 10, "files", measure_with_reports)
    for syntax_name, syntax in _COMPRESSED_SYNTAXES.items():
        images = inputs.create_compressed_topograms(syntax, directory)
        measure_compressed = partial(_measure_classify, directory, images)
        yield measure_growth(f"`classify`, {syntax_name}", 10, "files", measure_compressed)
    small_seconds, medium_seconds, large_seconds = (
        _measure_classify(directory, [inputs.create_topogram_of_size(megabytes)], file_count=1)
        for megabytes in (0.6, 6, 60)
    )
    yield _format_growth("`classify`, one file", "0.6 MB", small_seconds, medium_seconds)
    yield _format_growth("`classify`, one file", "6 MB", medium_seconds, large_seconds)


def _iter_dataset_rows(directory):
    create_path = partial(inputs.create_unique_path, directory)

    def measure_import(patient_count):
        studies_directory, label_table = inputs.write_site_export(create_path(), patient_count)

        def import_dataset():
            options = ("--labels", label_table, "--out", create_path())
            summary = run_toponode_json("dataset", "import", studies_directory, *options)
            assert summary["images"] == 2 * patient_count

        return _measure_median(import_dataset)

    def measure_evaluate(patient_count):
        dataset = inputs.write_unseen_phantoms(create_path(), patient_count)
        return _measure_median(
            lambda: run_toponode("evaluate", "demo", dataset, "--out", create_path())
        )

    unit = f"patients, each with 2 topograms and {inputs.SLICES_PER_STUDY} slices"
    yield measure_growth("`dataset import`", 50, unit, measure_import)
    yield measure_growth("`evaluate`", 30, "patients", measure_evaluate)


def _iter_backfill_rows(directory):
    create_path = partial(inputs.create_unique_path, directory)

    def run_backfill(node, source, study_count):
        node.configure(sources=[source.build_source_settings()], data_dir=create_path())
        options = (*inputs.BACKFILL_PERIOD_OPTIONS, "--rate", 1e9, "--config", node.config)
        summary = run_toponode_json("backfill", *options)
        assert [study["state"] for study in summary["studies"]] == ["retrieved"] * study_count

    def measure_backfill(study_count):
        with inputs.IndexedSource(study_count) as source, Node(create_path()) as node:
            return _measure_median(run_backfill, node, source, study_count)

    yield measure_growth("`backfill` by C-GET, with no rate limit", 20, "studies", measure_backfill)


def _iter_queue_rows(directory):
    typical_seconds = _measure_queue_workloads(directory / "typical", _JOB_COUNT)
    tenfold_seconds = _measure_queue_workloads(directory / "tenfold", 10 * _JOB_COUNT)
    for workload, seconds in typical_seconds.items():
        yield _format_growth(workload, f"{_JOB_COUNT:,} jobs", seconds, tenfold_seconds[workload])


def _measure_queue_workloads(directory, job_count):
    """Return the seconds of each workload on a database of `job_count` jobs."""
    with start_seeded_node(directory, job_count) as (node, client):
        page_seconds = [
            _measure_median(request_page, client, path) for path in list_page_paths(job_count)
        ]
        command_seconds = {
            f"`{command}`": _measure_median(node.run_command_in_subprocess, *command.split())
            for command in _QUEUE_COMMANDS
        }
        return command_seconds | {
            f"The median of {len(page_seconds)} console pages": median(page_seconds),
            "The slowest of those pages": max(page_seconds),
            "The console's CSV export": _measure_median(request_page, client, "/jobs.csv"),
        }
