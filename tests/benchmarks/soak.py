"""Whether one node slows down, or leaks memory or file descriptors, over 20,000 topograms."""

from typing import NamedTuple

from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_megabytes,
    measure_seconds,
)
from tests.support.faults import count_open_files, get_memory_megabytes
from tests.support.images import copy_for_patient, create_phantom_study
from tests.support.node import Node
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.queue import is_database_idle
from tests.support.raw_sender import RawSender, encode_data_set
from toponode.dimse.status_codes import SUCCESS
from toponode_db.queue import job_queries
from toponode_model.phantom.scanner import SCANNERS

TABLE_HEADER = COMPARISON_HEADER

_IMAGE_COUNT = 20_000
_BATCH_SIZE = 1000
_IMAGES_PER_ASSOCIATION = 5
_BATCH_TIMEOUT_SECONDS = 900
_POLL_INTERVAL_SECONDS = 0.2


class _BatchUsage(NamedTuple):
    seconds: float
    megabytes: float
    open_file_count: int


def run_benchmark(directory):
    template_image = create_phantom_study("large", 0, scanner=SCANNERS[0]).scan_topogram()
    usages = []
    with Pacs() as pacs, Node(directory / "node") as node:

        def accept_and_discard(event):
            pacs.offered.clear()
            pacs.stored.clear()
            return SUCCESS

        pacs.respond_to_store = accept_and_discard
        node.configure(pacs.build_destination_settings()).start()
        pids = [node.process.pid, *node.child_pids]
        for first_index in range(0, _IMAGE_COUNT, _BATCH_SIZE):
            seconds = measure_seconds(_process_batch, node, template_image, first_index)
            usages.append(
                _BatchUsage(
                    seconds, sum(map(get_memory_megabytes, pids)), sum(map(count_open_files, pids))
                )
            )
    first, last = usages[0], usages[-1]
    for quantity, first_value, last_value, format_value in (
        ("Time for", first.seconds, last.seconds, "{:.0f} s".format),
        ("Memory after", first.megabytes, last.megabytes, format_megabytes),
        ("Open files after", first.open_file_count, last.open_file_count, str),
    ):
        workload = f"{quantity} the last {_BATCH_SIZE:,} of {_IMAGE_COUNT:,} topograms"
        baseline_name = f"the first {_BATCH_SIZE:,}"
        yield format_comparison(workload, [last_value], baseline_name, [first_value], format_value)


def _process_batch(node, template_image, first_index):
    """Send one batch of images, and wait until the node has delivered all of their reports."""
    end_index = first_index + _BATCH_SIZE
    for start_index in range(first_index, end_index, _IMAGES_PER_ASSOCIATION):
        with RawSender(node.port) as sender:
            for index in range(start_index, start_index + _IMAGES_PER_ASSOCIATION):
                assert (
                    sender.store(encode_data_set(copy_for_patient(template_image, index))).Status
                    == SUCCESS
                )
    for condition in (
        lambda: job_queries.count_jobs_by_state(node.database).get("done") == end_index,
        lambda: is_database_idle(node.database),
    ):
        wait_until(condition, _BATCH_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS)
