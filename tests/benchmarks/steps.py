"""The time that each step of a study takes, with the steps run sequentially in one process."""

import gc
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import islice
from unittest.mock import patch

from tests.benchmarks.full_size_model import open_full_size_bundle
from tests.benchmarks.inputs import iter_topogram_pairs
from tests.benchmarks.measure import format_header, format_milliseconds, format_row
from tests.support import stepped_node
from tests.support.pacs import Pacs
from toponode.delivery.cstore import CStoreClient
from toponode.intake.receiver import Receiver
from toponode.worker import image_cache, study_reporter
from toponode_db.queue import delivery_attempts, jobs, study_review
from toponode_model import classifier as classifier_module
from toponode_model.classifier import Classifier
from toponode_model.dicom import read_dicom
from toponode_model.preprocessing import extract_input_tensor, locate_frame
from toponode_model.runtimes.onnx_runtime import OnnxRuntime
from toponode_model.runtimes.openvino_runtime import OpenVinoRuntime
from toponode_model.topogram import read_topogram

TABLE_HEADER = format_header("Step", "Elapsed time per study", "CPU time of all cores")

INT8_STEP = "The network in int8"
# Each step's functions, with the module or class in which their callers look them up. They are
# references rather than strings, so that a renamed function fails at import.
TIMED_FUNCTIONS = {
    "Storing both images, durably": [(Receiver, Receiver.receive)],
    "Decoding and preprocessing": [
        (image_cache, read_dicom),
        (image_cache, read_topogram),
        (classifier_module, locate_frame),
        (classifier_module, extract_input_tensor),
    ],
    INT8_STEP: [(OpenVinoRuntime, OpenVinoRuntime.run)],
    "The network in fp32": [(OnnxRuntime, OnnxRuntime.run)],
    "Leases, results and their audit events": [
        (jobs, jobs.claim_jobs),
        (jobs, jobs.finish_job),
        (study_review, study_review.find_due_studies),
        (study_review, study_review.acquire_lease),
    ],
    "Building both reports": [(study_reporter, study_reporter.build_reports)],
    "Storing the reports, and recording their delivery": [
        (study_review, study_review.store_reports),
        (delivery_attempts, delivery_attempts.find_due_delivery),
        (delivery_attempts, delivery_attempts.load_due_report),
        (delivery_attempts, delivery_attempts.mark_send_started),
        (delivery_attempts, delivery_attempts.record_attempt),
    ],
    "Associating and sending, including the PACS's time": [
        (CStoreClient, CStoreClient._request_association),
        (CStoreClient, CStoreClient._request),
    ],
}

_STUDY_COUNT = 90


class StepTimer:
    """Accumulates the time that is spent in TIMED_FUNCTIONS, by step."""

    def __init__(self):
        self.elapsed_seconds = Counter()
        self.cpu_seconds = Counter()
        self.called_functions = set()

    @contextmanager
    def patch_functions(self):
        with ExitStack() as exit_stack:
            for step, targets in TIMED_FUNCTIONS.items():
                for owner, function in targets:
                    wrapper = self._wrap_function(step, function)
                    exit_stack.enter_context(patch.object(owner, function.__name__, wrapper))
            yield

    def _wrap_function(self, step, function):
        def call_timed(*arguments, **keyword_arguments):
            self.called_functions.add(function)
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            try:
                return function(*arguments, **keyword_arguments)
            finally:
                self.elapsed_seconds[step] += time.perf_counter() - start_time
                self.cpu_seconds[step] += time.process_time() - start_cpu_time

        return call_timed


def run_benchmark(directory):
    topogram_pairs = islice(iter_topogram_pairs(), 1 + _STUDY_COUNT)
    timer = measure_steps(directory, open_full_size_bundle(), topogram_pairs)
    for step in TIMED_FUNCTIONS:
        yield _format_step(step, timer.elapsed_seconds[step], timer.cpu_seconds[step])
    yield _format_step("Total", timer.elapsed_seconds.total(), timer.cpu_seconds.total())


def measure_steps(directory, bundle, topogram_pairs):
    """Process the iterator `topogram_pairs`, and return a StepTimer for all but the first pair."""
    timer = StepTimer()
    with Pacs() as pacs, stepped_node.SteppedNode(directory / "node") as node:
        # The stepped node always uses fp32. Select the runtime as the real node does.
        factory_name = stepped_node.load_cached_classifier.__name__
        with patch.object(stepped_node, factory_name, lambda _: Classifier(bundle)):
            node.configure(pacs.build_destination_settings(), model={"bundle": bundle.directory})
        node.send(*next(topogram_pairs)).run_worker_and_deliver()
        gc.freeze()  # The node does this too, after its startup.
        with timer.patch_functions():
            for first_image, second_image in topogram_pairs:
                node.send(first_image).run_worker()
                node.send(second_image).run_worker_and_deliver()
        gc.unfreeze()
    return timer


def _format_step(step, elapsed_seconds, cpu_seconds):
    return format_row(
        step,
        format_milliseconds(elapsed_seconds / _STUDY_COUNT),
        format_milliseconds(cpu_seconds / _STUDY_COUNT),
    )
