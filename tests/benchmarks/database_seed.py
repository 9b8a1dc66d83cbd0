"""Fills a node's database with many jobs, by copying the rows of one real job in SQL."""

from contextlib import closing, contextmanager
from typing import NamedTuple

import apsw

from tests.support.console import ConsoleClient, start_console
from tests.support.images import create_topogram
from tests.support.node import Node
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.postgres import open_connection

AUDIT_EVENTS_PER_JOB = 5
REPORT_KIND_SQL = "CASE n % 2 WHEN 1 THEN 'sr' ELSE 'sc' END"
_VERDICT_SQL = (
    "CASE n % 7 WHEN 0 THEN 'polyp_found' WHEN 1 THEN 'not_assessed' ELSE 'no_polyp_found' END"
)
_DELIVERY_STATE_SQL = (
    "CASE WHEN n % 100000 = 0 THEN 'failed' WHEN n % 10 = 0 THEN 'withheld' ELSE 'sent' END"
)


class TableSeed(NamedTuple):
    """How to fill one table with copies of its first row."""

    row_count: int
    overrides: dict[str, str]  # An SQL expression by column. `n` is the ID of the new row.


@contextmanager
def start_seeded_node(directory, job_count, database_url=None):
    """Yield a running node with `job_count` jobs, and a client that is logged in to its console."""
    with (
        Pacs() as pacs,
        Node(directory / "node", url=database_url) as node,
        ConsoleClient(start_console(node, pacs.build_destination_settings())) as client,
    ):
        node.send(create_topogram("large"))
        node.wait_until_idle(1)
        node.run_command_in_subprocess("feedback", "add", 1, "large")
        node.stop()
        if database_url:
            _seed_postgres(database_url, _build_table_seeds(job_count))
        else:
            seed_sqlite(node.database.sqlite_path, _build_table_seeds(job_count))
        node.start()
        wait_until(lambda: node.log.count("console ready") == 2)
        client.log_in("operator")
        yield node, client


def seed_sqlite(database_path, seeds_by_table):
    with closing(apsw.Connection(str(database_path))) as connection:
        connection.execute("PRAGMA cache_size = -1000000")
        for table, seed in seeds_by_table.items():
            _insert_copies(connection, table, seed)


def _seed_postgres(database_url, seeds_by_table):
    with closing(open_connection(database_url)) as connection:
        for table, seed in seeds_by_table.items():
            _insert_copies(connection, table, seed)
            sequence = f"pg_get_serial_sequence('{table}', 'id')"
            connection.execute(f"SELECT setval({sequence}, {seed.row_count})")
            # A database that had grown gradually would have been analyzed by autovacuum.
            connection.execute(f"VACUUM ANALYZE {table}")


def _insert_copies(connection, table, seed):
    columns = _read_column_names(connection, table)
    expressions = seed.overrides | {"id": "n"}
    column_list = ", ".join(f'"{column}"' for column in columns)
    value_list = ", ".join(expressions.get(column, f't."{column}"') for column in columns)
    connection.execute(
        f"WITH RECURSIVE numbers(n) AS (SELECT max(id) + 1 FROM {table} "
        f"UNION ALL SELECT n + 1 FROM numbers WHERE n < {seed.row_count}) "
        f"INSERT INTO {table} ({column_list}) SELECT {value_list} FROM numbers, {table} t "
        "WHERE t.id = 1"
    )


def _read_column_names(connection, table):
    cursor = connection.execute(f"SELECT * FROM {table} LIMIT 1")
    column_names = [description[0] for description in cursor.description]
    cursor.fetchall()
    return column_names


def _build_patient_overrides(number_sql):
    """Return the columns that identify a patient and a study, derived from `number_sql`."""
    return {
        "study_instance_uid": f"'1.2.' || ({number_sql})",
        "patient_id": f"'P' || ({number_sql})",
        "patient_name": f"'NAME' || ({number_sql}) || '^GIVEN' || (({number_sql}) % 977)",
        "name_key": f"'name' || ({number_sql}) || ' given' || (({number_sql}) % 977)",
        "accession_number": f"'A' || ({number_sql})",
    }


def _build_table_seeds(job_count):
    """Return each table's seed. A study has two jobs and two reports. All jobs share one image."""
    study_count = job_count // 2 + 1
    report_count = 2 * study_count
    study_overrides = _build_patient_overrides("n - 1") | {"topograms": "sign(n % 20)"}
    job_overrides = _build_patient_overrides("n / 2") | {
        "image_digest": "'d' || n",
        "sop_instance_uid": "'1.3.' || n",
        "study_id": "n / 2 + 1",
        "pixel_digest": "'d' || n",
        "verdict": _VERDICT_SQL,
        "state": "CASE n % 50 WHEN 1 THEN 'held' ELSE 'done' END",
    }
    report_overrides = {
        "set_id": "(n + 1) / 2",
        "sop_instance_uid": "'2.25.' || n",
        "kind": REPORT_KIND_SQL,
    }
    event_overrides = {
        "job_id": f"n / {AUDIT_EVENTS_PER_JOB}",
        "actor": "CASE n % 5 WHEN 0 THEN 'user:u' || (n % 41) ELSE 'worker' END",
        "action": "CASE n % 5 WHEN 0 THEN 'viewed' ELSE 'job.done' END",
        "detail": "'{}'",
    }
    return {
        "studies": TableSeed(study_count, study_overrides),
        "jobs": TableSeed(job_count, job_overrides),
        "results": TableSeed(job_count, {"job_id": "n", "verdict": _VERDICT_SQL}),
        "report_sets": TableSeed(study_count, {"study_id": "n"}),
        "covers": TableSeed(job_count, {"set_id": "n / 2 + 1", "job_id": "n"}),
        "reports": TableSeed(report_count, report_overrides),
        "deliveries": TableSeed(report_count, {"report_id": "n", "state": _DELIVERY_STATE_SQL}),
        "feedback": TableSeed(job_count // 100, _build_patient_overrides("n * 7")),
        "audit_events": TableSeed(AUDIT_EVENTS_PER_JOB * job_count, event_overrides),
    }
