"""Creates databases and jobs for tests that use the queue without a node."""

import itertools
from datetime import UTC, datetime, timedelta
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import exists, select

from toponode_db import schema
from toponode_db.database import SQLITE_FILE_NAME
from toponode_db.maintenance.migrate import open_database
from toponode_db.queue import jobs, study_review
from toponode_db.queue.enqueue import enqueue_arrival
from toponode_db.records import (
    ACTIVE_JOB_STATES,
    Arrival,
    JobState,
    Pixels,
    Report,
    Result,
    Route,
    Study,
)
from toponode_db.report_kind import ReportKind

NEGATIVE_RESULT = Result(
    verdict="no_polyp_found",
    reason=None,
    size=None,
    probabilities={"none": 1.0},
    distance=0.1,
    image_label="supine",
    bundle="b",
    bundle_checksum="c",
    graph_checksum="g",
    runtime="onnx",
    validated=False,
)
SR_ROUTE = Route("pacs", ReportKind.SR)

# A preamble and file meta information of length zero, which the image digest excludes.
_FILE_HEADER = bytes(144)
_unique_numbers = itertools.count()


@cache
def _build_empty_database_file():
    with TemporaryDirectory() as directory:
        open_database(Path(directory)).close()
        return Path(directory, SQLITE_FILE_NAME).read_bytes()


def open_test_database(data_directory, url=None):
    """Open a database. A new SQLite file is copied from a template, to skip the migrations."""
    path = data_directory / SQLITE_FILE_NAME
    if not url and not path.exists():
        data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(_build_empty_database_file())
    return open_database(data_directory, url)


def build_arrival(**study_attributes):
    """Return a unique image, which is in a new study unless `study_instance_uid` is given."""
    number = next(_unique_numbers)
    defaults = {"sender": "CT", "study_instance_uid": f"1.{number}", "patient_id": "P"}
    data_set = b"image %d" % number
    return Arrival(
        study=Study(**defaults | study_attributes),
        sop_instance_uid=f"2.{number}",
        scanner="scanner",
        image=_FILE_HEADER + data_set,
        digest=sha256(data_set).hexdigest(),
    )


def add_job(database, state=JobState.QUEUED, **study_attributes):
    """Enqueue a unique image in `state`, and return its job ID."""
    return enqueue_arrival(database, build_arrival(**study_attributes), state).job_id


def finish_with_result(database, lease):
    """Finish the leased job with a negative result and unique pixels."""
    pixels = Pixels(f"pixels {next(_unique_numbers)}", "frontal", is_identifying=True)
    return jobs.finish_job(database, lease, pixels, NEGATIVE_RESULT)


def finish_with_report(database, lease, routes=(SR_ROUTE,)):
    """Finish the leased job, and store an SR for its study with deliveries on `routes`."""
    finish_with_result(database, lease)
    (study,) = study_review.find_due_studies(database, "", limit=9)
    report = Report(ReportKind.SR, "1.2", f"3.{next(_unique_numbers)}", "4.1", b"report")
    new_set = study_review.NewReportSet(
        job_ids=[lease.job_id],
        reports=[report],
        number=1,
        verdict=NEGATIVE_RESULT.verdict,
        size=None,
        is_incomplete=True,
        headline="None",
        is_validated=False,
    )
    study_review.store_reports(
        database, study, new_set, lambda context: routes, lambda transaction: None
    )


def conclude_due_reviews(database):
    """Conclude each due study review without changing any report."""
    for study in study_review.find_due_studies(database, "", limit=9):
        study_review.confirm_current_reports(
            database, study, [], lambda context: [], lambda transaction: None
        )


def is_database_idle(database):
    """Return True if no work is left, other than a long wait for a second patient position."""
    one_minute_from_now = datetime.now(UTC) + timedelta(minutes=1)
    query = select(
        exists().where(schema.jobs.c.state.in_(ACTIVE_JOB_STATES)),
        exists().where(schema.jobs.c.pixel_checks_left >= 0),
        exists().where(schema.studies.c.due_at < one_minute_from_now),
        exists().where(schema.deliveries.c.state == "pending"),
    )
    with database.read() as connection:
        return not any(connection.execute(query).one())
