"""The time from the start of a study's first C-STORE until both of its reports are at the PACS."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import build_context

from tests.benchmarks.baseline_process import Program
from tests.benchmarks.full_size_model import export_unmodified_graph, open_full_size_bundle
from tests.benchmarks.inputs import iter_topogram_pairs
from tests.benchmarks.intake import send_slices, write_slices
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_seconds,
    run_interleaved,
)
from tests.benchmarks.network import find_fastest_default_runtime
from tests.support.node import Node, request_association
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from toponode.service.demo import find_free_port

TABLE_HEADER = COMPARISON_HEADER

_IDLE_SECONDS = 1.2  # Before each measurement, so that no association to the PACS is still open.
_LATENCY_ROUND_COUNT = 8
_STUDIES_PER_ROUND = 5
_DRAIN_ROUND_COUNT = 3
_QUEUED_STUDY_COUNT = 250
_REPORTS_PER_STUDY = 2
_QUEUELESS_WORKLOAD = "The same, with no queue, leases or audit trail"


class ServerProgram(NamedTuple):
    """A running baseline_script or queueless_node."""

    port: int
    process: subprocess.Popen

    def toggle_pause(self):
        self.process.stdin.write(b"\n")


@contextmanager
def start_server_program(program, *arguments, pacs_port):
    """Start `program` on a free port, and yield it once it is ready."""
    port = find_free_port()
    command = [sys.executable, "-m", program, *arguments, str(port), str(pacs_port)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        if not process.stdout.readline():
            raise SystemExit(f"{program} exited with status {process.wait()}.")
        yield ServerProgram(port, process)


def run_benchmark(directory):
    bundle = open_full_size_bundle()
    slice_directory = write_slices(directory / "study")
    runtime_name = find_fastest_default_runtime()
    script_name = f"a plain script on {runtime_name}"
    with (
        Pacs() as pacs,
        start_server_program(
            Program.BASELINE_SCRIPT, runtime_name, export_unmodified_graph(), pacs_port=pacs.port
        ) as script,
        start_server_program(
            Program.QUEUELESS_NODE, bundle.directory, directory, pacs_port=pacs.port
        ) as queueless,
        Node(directory / "node") as node,
    ):
        node.configure(
            pacs.build_destination_settings(), wait_seconds=900, model={"bundle": bundle.directory}
        ).start()
        yield from _iter_latency_rows(pacs, node, script, queueless, script_name, slice_directory)
        yield from _iter_drain_rows(pacs, node, script, queueless, script_name)


def measure_round_trip(port, pacs, topogram_pairs, study_count=1):
    """Send `study_count` studies, and return the seconds until their last report arrives."""
    images = _take_images(topogram_pairs, study_count)
    with _open_association(port, pacs) as association:
        time.sleep(_IDLE_SECONDS)
        start_time = time.perf_counter()
        for image in images:
            association.send_c_store(image)
        return _wait_for_reports(pacs, study_count) - start_time


def _measure_drain(port, pacs, pause_work, resume_work):
    """Queue studies while paused, and return the seconds from resuming until the last report."""
    images = _take_images(iter_topogram_pairs(), _QUEUED_STUDY_COUNT)
    with _open_association(port, pacs) as association:
        pause_work()
        time.sleep(_IDLE_SECONDS)
        for image in images:
            association.send_c_store(image)
        start_time = time.perf_counter()
        resume_work()
        return _wait_for_reports(pacs, _QUEUED_STUDY_COUNT) - start_time


def _iter_latency_rows(pacs, node, script, queueless, script_name, slice_directory):
    def measure_median_latency(port, topogram_pairs):
        return median(
            measure_round_trip(port, pacs, topogram_pairs) for _ in range(_STUDIES_PER_ROUND)
        )

    def measure_under_load(topogram_pairs):
        with _send_slices_continuously(slice_directory, node.port):
            return measure_median_latency(node.port, topogram_pairs)

    idle_durations, script_durations, queueless_durations, loaded_durations = run_interleaved(
        _LATENCY_ROUND_COUNT,
        partial(measure_median_latency, node.port, iter_topogram_pairs()),
        partial(measure_median_latency, script.port, iter_topogram_pairs()),
        partial(measure_median_latency, queueless.port, iter_topogram_pairs()),
        partial(measure_under_load, iter_topogram_pairs()),
    )
    workload = "From sending a study's two topograms to receiving both reports"
    yield format_comparison(workload, idle_durations, script_name, script_durations)
    yield format_comparison(_QUEUELESS_WORKLOAD, queueless_durations, script_name, script_durations)
    workload = "A study's reports, while slices arrive continuously"
    yield format_comparison(workload, loaded_durations, "Toponode, idle", idle_durations)


def _iter_drain_rows(pacs, node, script, queueless, script_name):
    pause_worker = partial(node.send_worker_signal, signal.SIGSTOP)
    resume_worker = partial(node.send_worker_signal, signal.SIGCONT)
    node_durations = []
    script_durations = []
    queueless_durations = []
    for _ in range(_DRAIN_ROUND_COUNT):
        node_durations.append(_measure_drain(node.port, pacs, pause_worker, resume_worker))
        for server, durations in ((script, script_durations), (queueless, queueless_durations)):
            toggle_pause = server.toggle_pause
            durations.append(_measure_drain(server.port, pacs, toggle_pause, toggle_pause))
    for workload, durations in (
        (f"Drain {_QUEUED_STUDY_COUNT} queued studies", node_durations),
        (_QUEUELESS_WORKLOAD, queueless_durations),
    ):
        yield format_comparison(workload, durations, script_name, script_durations, format_seconds)


def _take_images(topogram_pairs, study_count):
    return [image for pair in itertools.islice(topogram_pairs, study_count) for image in pair]


@contextmanager
def _open_association(port, pacs):
    """Yield an association to `port`, after clearing the reports that `pacs` has received."""
    association = request_association(port, [build_context(CTImageStorage, ExplicitVRLittleEndian)])
    pacs.stored.clear()
    pacs.offered.clear()
    try:
        yield association
    finally:
        association.release()


def _wait_for_reports(pacs, study_count):
    """Wait for the reports of `study_count` studies, and return the last one's arrival time."""
    report_count = _REPORTS_PER_STUDY * study_count
    wait_until(
        lambda: len(pacs.stored) == report_count,
        timeout_seconds=30 + study_count,
        interval_seconds=0.05,
    )
    return pacs.last_arrival


@contextmanager
def _send_slices_continuously(slice_directory, port):
    should_stop = threading.Event()

    def send_until_stopped():
        while not should_stop.is_set():
            send_slices(slice_directory, "TOPONODE", port)

    sender = threading.Thread(target=send_until_stopped)
    sender.start()
    try:
        yield
    finally:
        should_stop.set()
        sender.join()
