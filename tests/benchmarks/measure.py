"""Timing in interleaved rounds, and formatting of the results as Markdown table rows."""

import time
from statistics import median


def measure_seconds(function, *arguments):
    """Return the wall-clock time of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_interleaved(round_count, *measurements):
    """Call each of `measurements` once in every round, and return each one's results.

    Interleaving exposes them all to the same machine load. An additional first round warms them up,
    and is discarded.
    """
    rounds = [[measure() for measure in measurements] for _ in range(round_count + 1)]
    return list(zip(*rounds[1:], strict=True))


def format_milliseconds(seconds):
    return f"{seconds * 1000:,.0f} ms"


def format_seconds(seconds):
    return f"{seconds:.1f} s"


def format_megabytes(megabytes):
    return f"{megabytes:.0f} MB"


def format_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*column_titles):
    return format_row(*column_titles) + "\n|" + "---|" * len(column_titles)


COMPARISON_HEADER = format_header(
    "Workload", "Toponode", "Baseline", "Baseline's result", "Ratio (range)"
)


def format_comparison(
    workload, costs, baseline_name, baseline_costs, format_cost=format_milliseconds
):
    """Return a row for COMPARISON_HEADER from Toponode's and the baseline's cost in each round.

    The ratio is the baseline's cost divided by Toponode's, so a ratio above 1 favors Toponode.
    """
    ratios = [baseline / cost for cost, baseline in zip(costs, baseline_costs, strict=True)]
    return format_row(
        workload,
        format_cost(median(costs)),
        baseline_name,
        format_cost(median(baseline_costs)),
        f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
    )
