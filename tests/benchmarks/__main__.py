"""`make bench`: run the named benchmarks, and print their results as Markdown tables."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from tests.benchmarks import (
    agreement,
    claims,
    command_scaling,
    console,
    intake,
    latency,
    maintenance,
    network,
    soak,
    start,
    steps,
    training,
)
from tests.support.isolation import enter_network_namespace

# The keys are the values of BENCH_ARGS. Each module has a TABLE_HEADER, and a generator
# run_benchmark(directory) that yields the table's rows.
DEFAULT_BENCHMARKS = {
    "network": network,
    "latency": latency,
    "intake": intake,
    "start": start,
    "training": training,
    "agreement": agreement,
    "steps": steps,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "breadth": command_scaling,
    "upkeep": maintenance,
    "claims": claims,
    "console": console,
    "soak": soak,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        choices=BENCHMARKS,
        help=f"the benchmarks to run (default: {' '.join(DEFAULT_BENCHMARKS)})",
    )
    names = parser.parse_args().names or DEFAULT_BENCHMARKS

    enter_network_namespace()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    Path("build").mkdir(exist_ok=True)
    current_header = None
    for name in names:
        benchmark = BENCHMARKS[name]
        if current_header != benchmark.TABLE_HEADER:
            current_header = benchmark.TABLE_HEADER
            print(f"\n{current_header}")
        # Work in build/, because the system's temporary directory may be in memory.
        with tempfile.TemporaryDirectory(dir="build") as directory:
            for row in benchmark.run_benchmark(Path(directory).absolute()):
                print(row, flush=True)


if __name__ == "__main__":
    main()
