"""Runs a measured workload in a child process, to isolate its settings and its memory.

This module imports only the standard library, because the child may use another Python environment.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path

_REPOSITORY_ROOT = Path(__file__).parents[2]


class Program(StrEnum):
    """The modules that the benchmarks start with `python -m`."""

    BASELINE_EPOCH = "tests.benchmarks.baseline_epoch"
    BASELINE_SCRIPT = "tests.benchmarks.baseline_script"
    QUEUELESS_NODE = "tests.benchmarks.queueless_node"
    TIMM_XCEPTION = "tests.benchmarks.timm_xception"
    TOPONODE_EPOCH = "tests.benchmarks.toponode_epoch"


@contextmanager
def start_workload_process(program, *arguments, python=sys.executable):
    """Start `program`, and yield a function that runs its workload once and returns the seconds.

    `program` must call `serve_workload`. `arguments` are passed to it as JSON.
    """
    command = [python, "-m", program, *map(json.dumps, arguments)]
    with subprocess.Popen(
        command, cwd=_REPOSITORY_ROOT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:

        def read_response():
            if not (line := child.stdout.readline()):
                raise SystemExit(f"{program} exited with status {child.wait()}.")
            return line

        def measure_workload():
            print(file=child.stdin, flush=True)
            return float(read_response())

        read_response()  # Wait for "ready", so that the startup slows no other measurement.
        yield measure_workload


def serve_workload(create_workload):
    """In the child, run the workload once for each line of input, and print its duration.

    `create_workload` receives the command's arguments, and returns the function to time.
    """
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Send the libraries' output to stderr, so that it is not read as a response.
    run_workload = create_workload(*map(json.loads, sys.argv[1:]))
    print("ready", file=responses)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        run_workload()
        print(time.perf_counter() - start_time, file=responses)


def serve_pause_requests(is_running):
    """In a DICOM server program, print "ready", and toggle `is_running` for each line of input."""
    print("ready", flush=True)
    for _ in sys.stdin:
        if is_running.is_set():
            is_running.clear()
        else:
            is_running.set()
