"""Migration, erasure, audit forwarding and data set preparation, at two input sizes."""

import lzma
from functools import partial
from pathlib import Path

from tests.acceptance.test_syslog import run_rsyslog
from tests.benchmarks import command_scaling, inputs
from tests.benchmarks.database_seed import (
    AUDIT_EVENTS_PER_JOB,
    REPORT_KIND_SQL,
    TableSeed,
    seed_sqlite,
    start_seeded_node,
)
from tests.benchmarks.measure import measure_seconds
from tests.support import images
from tests.support.certificates import CertificateAuthority
from tests.support.node import Node
from tests.support.polling import wait_until
from tests.support.subprocesses import run_toponode
from toponode.atna.syslog import forward_audit_events
from toponode.service.demo import LOOPBACK, find_free_port
from toponode.settings.schema import SyslogSettings
from toponode_db.audit.forwarding import load_pending_events
from toponode_db.maintenance.migrate import open_database

TABLE_HEADER = command_scaling.TABLE_HEADER

_FIRST_RELEASE_DATABASE = Path(__file__).parents[1] / "releases/0.1.0/toponode.sqlite.xz"


def run_benchmark(directory):
    for workload, size, unit, measure_at_size in (
        ("Migration from release 0.1.0, with its backup", 100_000, "jobs", _measure_migration),
        ("`erase`", 100_000, "jobs", _measure_erasure),
        ("Forwarding to rsyslog", 10_000, "events", _measure_forwarding),
        ("`dataset import --deidentify`", 50, "patients", _measure_deidentified_import),
        ("`dataset insert`", 20, "patients", _measure_polyp_insertion),
        ("`classify`, on the longest of 40 phantoms", 100, "files", _measure_long_topograms),
    ):
        yield command_scaling.measure_growth(
            workload, size, unit, partial(measure_at_size, directory)
        )


def _measure_migration(directory, job_count):
    data_directory = inputs.create_unique_path(directory)
    data_directory.mkdir()
    database_path = data_directory / "toponode.sqlite"
    database_path.write_bytes(lzma.decompress(_FIRST_RELEASE_DATABASE.read_bytes()))
    seed_sqlite(database_path, _build_first_release_seeds(job_count))
    return measure_seconds(lambda: open_database(data_directory).close())


def _measure_erasure(directory, job_count):
    with start_seeded_node(inputs.create_unique_path(directory), job_count) as (node, _):
        node.send(images.create_topogram(PatientID="ERASED", StudyDescription="Chest"))
        return measure_seconds(
            node.run_command_in_subprocess, "erase", "--patient", "ERASED", "--yes"
        )


def _measure_forwarding(directory, event_count):
    run_directory = inputs.create_unique_path(directory)
    authority = CertificateAuthority(run_directory)
    port = find_free_port()
    syslog_settings = SyslogSettings(
        host=LOOPBACK, port=port, tls=authority.issue_certificate("node")
    )

    def forward_all_events(database):
        while load_pending_events(database, 1):
            forward_audit_events(database, syslog_settings, "TOPONODE")

    with (
        start_seeded_node(run_directory / "node", event_count // AUDIT_EVENTS_PER_JOB) as (node, _),
        run_rsyslog(run_directory, port, authority.issue_certificate("server")),
    ):
        wait_until((run_directory / "pid").exists)
        return measure_seconds(forward_all_events, node.database)


def _measure_deidentified_import(directory, patient_count):
    create_path = partial(inputs.create_unique_path, directory)
    studies_directory, label_table = inputs.write_site_export(create_path(), patient_count)
    options = ("--labels", label_table, "--out", create_path(), "--deidentify")
    with Node(create_path()) as node:
        return measure_seconds(
            node.run_command_in_subprocess, "dataset", "import", studies_directory, *options
        )


def _measure_polyp_insertion(directory, patient_count):
    dataset = inputs.create_unique_path(directory)
    phantom_options = ("--out", dataset, "--patients", patient_count, "--labels", "none")
    run_toponode("dataset", "phantoms", *phantom_options)
    options = ("--out", inputs.create_unique_path(directory), "--diameter", 15)
    return measure_seconds(run_toponode, "dataset", "insert", dataset, *options)


def _measure_long_topograms(directory, file_count):
    longest_image = max(
        (images.create_phantom_study("large").scan_topogram() for _ in range(40)),
        key=lambda image: image.Rows * image.PixelSpacing[0],
    )
    input_directory = inputs.create_unique_path(directory)
    inputs.write_copies(input_directory, [longest_image], file_count)
    return measure_seconds(run_toponode, "classify", input_directory)


def _build_first_release_seeds(job_count):
    """Return the table seeds for the schema of release 0.1.0, in which each job has two reports."""

    def build_study_overrides(number_sql):
        return {
            "study_instance_uid": f"'1.2.' || ({number_sql})",
            "patient_id": f"'P' || ({number_sql})",
        }

    job_overrides = build_study_overrides("n / 2") | dict.fromkeys(
        ("image_digest", "sop_instance_uid", "pixel_digest"), "'1.3.' || n"
    )
    report_overrides = {
        "job_id": "(n + 1) / 2",
        "sop_instance_uid": "'2.25.' || n",
        "kind": REPORT_KIND_SQL,
    }
    event_overrides = {
        "job_id": f"n / {AUDIT_EVENTS_PER_JOB}",
        "action": "'job.done'",
        "detail": "'{}'",
    }
    return {
        "studies": TableSeed(job_count // 2, build_study_overrides("n")),
        "jobs": TableSeed(job_count, job_overrides),
        "results": TableSeed(job_count, {"job_id": "n"}),
        "reports": TableSeed(2 * job_count, report_overrides),
        "deliveries": TableSeed(2 * job_count, {"report_id": "n"}),
        "audit_events": TableSeed(AUDIT_EVENTS_PER_JOB * job_count, event_overrides),
    }
