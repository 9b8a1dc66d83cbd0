"""The time from starting the node until it can classify a topogram, and its memory use."""

import re
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.benchmarks.baseline_process import Program
from tests.benchmarks.full_size_model import export_unmodified_graph, open_full_size_bundle
from tests.benchmarks.inputs import iter_topogram_pairs
from tests.benchmarks.latency import measure_round_trip, start_server_program
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_megabytes,
    format_seconds,
    measure_seconds,
    run_interleaved,
)
from tests.benchmarks.network import find_fastest_default_runtime
from tests.support.node import Node
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from toponode_model.bundle import WEIGHTS_FILE_NAME

TABLE_HEADER = COMPARISON_HEADER

# One mapping in /proc/PID/smaps. The three groups are the file's offset, device and inode; the
# resident size; and the anonymous part of the resident size.
_MAPPING_PATTERN = re.compile(
    r"^\S+-\S+ \S+ (\S+ \S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL
)
_ROUND_COUNT = 5
_BURST_STUDY_COUNT = 20  # Enough for some images to fall back to fp32.
_STARTUP = "Start to ready"
_IDLE_MEMORY = "Memory of all processes"
_BURST_MEMORY = f"The same, after a burst of {_BURST_STUDY_COUNT} more studies"
_FORMATTERS = {
    _STARTUP: format_seconds,
    _IDLE_MEMORY: format_megabytes,
    _BURST_MEMORY: format_megabytes,
}


def run_benchmark(directory):
    bundle = open_full_size_bundle()
    model_paths = {
        "Keras": bundle.directory / WEIGHTS_FILE_NAME,
        find_fastest_default_runtime(): export_unmodified_graph(),
    }
    with Pacs() as pacs, Node(directory / "node") as node:
        node.configure(
            pacs.build_destination_settings(),
            wait_seconds=900,
            model={"bundle": bundle.directory},
            console={},
        )
        node_rounds, *all_script_rounds = run_interleaved(
            _ROUND_COUNT,
            partial(_measure_node, node, pacs),
            *(partial(_measure_script, name, path, pacs) for name, path in model_paths.items()),
        )
    for workload, format_cost in _FORMATTERS.items():
        for runtime_name, script_rounds in zip(model_paths, all_script_rounds, strict=True):
            yield format_comparison(
                workload,
                [costs[workload] for costs in node_rounds],
                f"the script on {runtime_name}",
                [costs[workload] for costs in script_rounds],
                format_cost,
            )


def _measure_node(node, pacs):
    console_start_count = node.log.count("console ready")
    costs = {_STARTUP: measure_seconds(node.start)}
    wait_until(lambda: node.log.count("console ready") > console_start_count)
    costs |= _measure_memory(node.port, pacs, [node.process.pid, *node.child_pids])
    node.stop()
    return costs


def _measure_script(runtime_name, model_path, pacs):
    start_time = time.perf_counter()
    with start_server_program(
        Program.BASELINE_SCRIPT, runtime_name, model_path, pacs_port=pacs.port
    ) as script:
        costs = {_STARTUP: time.perf_counter() - start_time}
        return costs | _measure_memory(script.port, pacs, [script.process.pid])


def _measure_memory(port, pacs, pids):
    """Return the megabytes that `pids` use after one study, and after a burst of studies."""
    topogram_pairs = iter_topogram_pairs()
    costs = {}
    for workload, study_count in ((_IDLE_MEMORY, 1), (_BURST_MEMORY, _BURST_STUDY_COUNT)):
        measure_round_trip(port, pacs, topogram_pairs, study_count)
        costs[workload] = _read_resident_megabytes(pids)
    return costs


def _read_resident_megabytes(pids):
    """Return the total resident memory. A file that several processes have mapped counts once."""
    anonymous_kilobytes = 0
    kilobytes_by_file = Counter()
    for pid in pids:
        smaps_text = Path(f"/proc/{pid}/smaps").read_text()
        for file_key, resident_text, anonymous_text in _MAPPING_PATTERN.findall(smaps_text):
            anonymous_kilobytes += int(anonymous_text)
            file_kilobytes = int(resident_text) - int(anonymous_text)
            kilobytes_by_file[file_key] = max(kilobytes_by_file[file_key], file_kilobytes)
    return (anonymous_kilobytes + kilobytes_by_file.total()) / 1024
