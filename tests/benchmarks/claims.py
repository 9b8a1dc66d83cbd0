"""The queue's throughput: jobs claimed and finished per second, without inference or reports."""

import multiprocessing
import os
from dataclasses import replace
from statistics import median

from tests.benchmarks.measure import format_header, format_row, measure_seconds
from tests.support.postgres import PostgresServer
from tests.support.queue import build_arrival, finish_with_result
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import jobs
from toponode_db.queue.enqueue import enqueue_arrival
from toponode_db.records import JobState

TABLE_HEADER = format_header("Database", "Workers", "Claims per second (range)")

_JOB_COUNT = 300
_ROUND_COUNT = 3
_WORKER_COUNTS = (1, 4)
_IMAGE_BYTES = 700_000
_BARRIER_TIMEOUT_SECONDS = 300


def run_benchmark(directory):
    with PostgresServer() as server:
        database_urls = {"SQLite": None, "PostgreSQL": server.create_database()}
        rates_by_case = {
            (backend_name, worker_count): []
            for backend_name in database_urls
            for worker_count in _WORKER_COUNTS
        }
        for _ in range(_ROUND_COUNT):
            for (backend_name, worker_count), rates in rates_by_case.items():
                url = database_urls[backend_name]
                rates.append(_measure_claim_rate(directory / backend_name, url, worker_count))
    for (backend_name, worker_count), rates in rates_by_case.items():
        rate_text = f"{median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        yield format_row(backend_name, worker_count, rate_text)


def _measure_claim_rate(data_directory, database_url, worker_count):
    """Fill the queue, and return the jobs per second at which the worker processes drain it."""
    with open_database(data_directory, database_url) as database:
        for _ in range(_JOB_COUNT):
            enqueue_arrival(
                database, replace(build_arrival(), image=os.urandom(_IMAGE_BYTES)), JobState.QUEUED
            )
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(worker_count + 1, timeout=_BARRIER_TIMEOUT_SECONDS)
    workers = [
        context.Process(target=_drain_queue, args=(data_directory, database_url, barrier))
        for _ in range(worker_count)
    ]
    for worker in workers:
        worker.start()
    barrier.wait()  # Every worker has opened the database.
    seconds = measure_seconds(barrier.wait)  # Every worker has found the queue empty.
    for worker in workers:
        worker.join()
    return _JOB_COUNT / seconds


def _drain_queue(data_directory, database_url, barrier):
    with open_database(data_directory, database_url) as database:
        barrier.wait()
        while leases := jobs.claim_jobs(database):
            finish_with_result(database, *leases)
        barrier.wait()
