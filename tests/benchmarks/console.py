"""The console and `queue list` with a million jobs. Every page should take under 200 ms."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from tests.benchmarks.database_seed import start_seeded_node
from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    format_megabytes,
    format_milliseconds,
    measure_seconds,
    run_interleaved,
)
from tests.support.faults import get_memory_megabytes
from tests.support.images import create_topogram
from tests.support.postgres import PostgresServer
from toponode.admin.audited_queries import AuditedQueries
from toponode_db import audit
from toponode_db.queue.search import JobFilter

TABLE_HEADER = COMPARISON_HEADER

_JOB_COUNT = 1_000_000
_ROUND_COUNT = 5
_TARGET_SECONDS = 0.2
_IMAGES_PER_ASSOCIATION = 20


def run_benchmark(directory):
    with start_seeded_node(directory / "sqlite", _JOB_COUNT) as (node, client):
        yield _measure_pages("SQLite", client)
        yield measure_queue_list("SQLite", node.database)
        yield from _iter_export_rows(node, client)
    with (
        PostgresServer() as server,
        start_seeded_node(directory, _JOB_COUNT, server.create_database()) as (node, client),
    ):
        yield _measure_pages("PostgreSQL", client)
        yield measure_queue_list("PostgreSQL", node.database)


def list_page_paths(job_count):
    """Return the console pages to time. Their filters match rare, common and no seeded rows."""
    return [
        "/",
        "/queue",
        f"/queue?search=a{job_count * 3 // 9}",
        "/queue?search=name12",
        "/queue?search=n",
        "/queue?search=nothing",
        "/queue?search=wu",
        "/queue?search=given12+ame77",
        "/queue?search=name777&state=held",
        "/queue?state=disputed",
        "/queue?state=retracted",
        "/queue?feedback=missing",
        "/queue?feedback=polyp>polyp_found",
        "/queue?shadow=polyp_found>no_polyp_found",
        f"/queue?after={job_count // 3}",
        "/queue?state=held",
        "/queue?state=running",
        "/queue?verdict=polyp_found&sender=NOBODY",
        "/queue?until=2001-01-01",
        "/queue?delivery=failed",
        f"/queue?delivery=sent&before={job_count // 2}",
        "/queue?delivery=withheld&verdict=not_assessed",
        "/jobs/1",
        f"/jobs/{job_count // 2}",
        "/jobs/1/sc.png",
        "/dropped",
        "/refused",
        "/model",
        "/feedback",
        "/audit",
        "/audit?patient=p77777",
        "/audit?user=u7&action=seen",
        "/audit?user=u7&action=decisions",
        "/audit?user=worker&action=seen",
        "/audit?until=2001-01-01",
        f"/audit?action=images&before={job_count}",
        "/dropped?search=given12",
        "/jobs/1/dispute",
        "/healthz",
        "/metrics",
    ]


def request_page(client, path):
    client.get(path).raise_for_status()


def measure_queue_list(backend_name, database):
    """Return the table row of the slowest filter of `queue list`, without the process's startup."""
    queries = AuditedQueries(database, partial(audit.record_access, database, "bench"))

    def list_jobs(job_filter):
        return list(queries.iter_jobs(job_filter))

    job_filters = (
        JobFilter(search="A77777"),
        JobFilter(states=["failed"]),
        JobFilter(delivery="failed"),
    )
    durations = [_measure_durations(list_jobs, job_filter) for job_filter in job_filters]
    workload = f"The slowest filtered `queue list`, excluding startup, {backend_name}"
    return _format_target_comparison(workload, max(durations, key=median))


def _measure_durations(function, *arguments):
    (durations,) = run_interleaved(_ROUND_COUNT, partial(measure_seconds, function, *arguments))
    return durations


def _format_target_comparison(workload, durations):
    return format_comparison(workload, durations, "the target", [_TARGET_SECONDS] * len(durations))


def _measure_pages(backend_name, client):
    """Return the table row of the slowest page, and print every page's time to stderr."""
    durations_by_path = {
        path: _measure_durations(request_page, client, path) for path in list_page_paths(_JOB_COUNT)
    }
    for path, durations in durations_by_path.items():
        print(f"{path}: {format_milliseconds(median(durations))}", file=sys.stderr)
    page_count = len(durations_by_path)
    workload = f"The slowest of {page_count} pages with {_JOB_COUNT:,} jobs, {backend_name}"
    return _format_target_comparison(workload, max(durations_by_path.values(), key=median))


def _iter_export_rows(node, client):
    """Yield the effect of a CSV export of all jobs on intake and on the console's memory."""

    def measure_c_store():
        images = [create_topogram(StudyDescription="Chest") for _ in range(_IMAGES_PER_ASSOCIATION)]
        return measure_seconds(node.send, *images) / len(images)

    def count_exported_lines():
        with client.stream("GET", "/jobs.csv") as response:
            return sum(chunk.count(b"\n") for chunk in response.iter_bytes())

    idle_durations = [measure_c_store() for _ in range(_ROUND_COUNT)]
    console_pid = node.wait_for_child_pid("toponode.console")
    initial_peak_megabytes = get_memory_megabytes(console_pid, "VmHWM")
    with ThreadPoolExecutor(max_workers=1) as executor:
        export_started_at = time.perf_counter()
        export = executor.submit(count_exported_lines)
        busy_durations = [measure_c_store() for _ in range(_ROUND_COUNT)]
        assert export.running()
    export_seconds = time.perf_counter() - export_started_at
    assert export.result() > _JOB_COUNT
    yield format_comparison(
        "A C-STORE while all jobs are exported", busy_durations, "with no export", idle_durations
    )
    yield format_comparison(
        f"The console's peak memory after that export, which took {export_seconds:.0f} s",
        [get_memory_megabytes(console_pid, "VmHWM")],
        "before the export",
        [initial_peak_megabytes],
        format_megabytes,
    )
