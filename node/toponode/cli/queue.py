"""The `queue` commands that list and show jobs, dropped studies and refusals."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from toponode.cli import queue_actions, queue_output
from toponode.cli.context import open_context
from toponode.cli.options import (
    DEFAULT_CONFIG_PATH,
    ConfigOption,
    JsonFlag,
    SinceOption,
    UntilOption,
    convert_to_date,
)
from toponode.cli.output import create_private_file, print_json, print_json_array, write_chunks
from toponode_db.records import DeliveryState, IdentityStatus, JobState
from toponode_model.enums import Verdict
from toponode_model.utils.text import format_count

if TYPE_CHECKING:
    from toponode.admin.audited_queries import AuditedQueries
    from toponode_db.database import Database
    from toponode_db.queue.search import JobFilter

app = Typer(help="List, inspect and change the jobs in the queue.", no_args_is_help=True)
app.add_typer(queue_actions.app)

_JOB_STATE_NAMES = ", ".join(JobState)
_DELIVERY_STATE_NAMES = ", ".join(DeliveryState)
_VERDICT_NAMES = ", ".join(Verdict)
_IDENTITY_STATUS_NAMES = ", ".join(IdentityStatus)

_SearchOption = Annotated[
    str | None,
    Option(
        "--search",
        metavar="TEXT",
        help="Search for a Patient ID, an accession number, a UID or parts of a patient's name.",
    ),
]
_LimitOption = Annotated[
    int, Option("--limit", min=1, metavar="COUNT", help="List at most this many of the newest.")
]


@app.command("list")
def list_jobs(
    *,
    states: list[JobState] | None = Option(
        None,
        "--state",
        case_sensitive=False,
        metavar="STATE",
        help=f"List only jobs in this state: {_JOB_STATE_NAMES}. Repeat it for several states.",
    ),
    delivery_state: DeliveryState | None = Option(
        None,
        "--delivery",
        case_sensitive=False,
        metavar="STATE",
        help=f"List only jobs with a delivery in this state: {_DELIVERY_STATE_NAMES}.",
    ),
    verdict: Verdict | None = Option(
        None,
        "--verdict",
        case_sensitive=False,
        metavar="VERDICT",
        help=f"List only jobs with this verdict: {_VERDICT_NAMES}.",
    ),
    sender: str | None = Option(
        None, "--sender", metavar="AE_TITLE", help="List only jobs from this sender."
    ),
    identity_status: IdentityStatus | None = Option(
        None,
        "--identity",
        case_sensitive=False,
        metavar="STATUS",
        help=f"List only jobs with this identity status: {_IDENTITY_STATUS_NAMES}.",
    ),
    search_text: _SearchOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: int | None = Option(
        None,
        "--limit",
        min=1,
        max=10_000,
        metavar="COUNT",
        help="List at most this many of the newest jobs.",
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
    as_csv: bool = Option(False, "--csv", help="Print CSV instead of text."),
) -> None:
    """List jobs, oldest first."""
    from toponode.admin.audited_queries import build_time_range
    from toponode.admin.exports import iter_jobs_csv
    from toponode.admin.serializers import serialize_job
    from toponode_db.pagination import PageCursor
    from toponode_db.queue.search import JobFilter

    time_range = build_time_range(convert_to_date(since), convert_to_date(until))
    job_filter = JobFilter(
        states=states or (),
        delivery=delivery_state,
        verdict=verdict,
        sender=sender,
        search=search_text,
        since=time_range.since,
        before=time_range.before,
        identity_status=identity_status,
    )
    with open_context(config_path) as context:
        if limit:
            jobs = reversed(context.queries.load_job_page(job_filter, PageCursor(limit)).items)
        else:
            jobs = context.queries.iter_jobs(job_filter)
        if as_json:
            print_json_array(map(serialize_job, jobs))
        elif as_csv:
            write_chunks(iter_jobs_csv(jobs), output_path=None)
        elif rows := [queue_output.build_job_row(job) for job in jobs]:
            queue_output.print_job_rows(rows)
        else:
            print(_explain_empty_list(context.database, job_filter))


def _explain_empty_list(database: Database, job_filter: JobFilter) -> str:
    """Return the message for a `job_filter` that matches no job."""
    from toponode_db.queue.search import JobFilter, count_jobs

    if job_filter == JobFilter():
        return "No jobs yet."
    if job_filter.search:
        match_count = count_jobs(database, JobFilter(search=job_filter.search))
        if match_count:
            return f"No jobs match, but --search alone finds {format_count(match_count, 'job')}."
    return (
        "No jobs match. For images that got no job, see `toponode queue dropped` and "
        "`toponode queue refused`."
    )


@app.command("show")
def show_job(
    job_id: Annotated[int, Argument(metavar="JOB_ID", help="The ID that `queue list` shows.")],
    *,
    report_directory: Path | None = Option(
        None, "--out", metavar="DIR", help="Save the job's reports in this directory."
    ),
    image_path: Path | None = Option(
        None, "--image", metavar="FILE", help="Save the job's topogram as this DICOM file."
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Show a job's patient, result, deliveries and history."""
    from toponode.admin.serializers import serialize_job_detail

    with open_context(config_path) as context:
        detail = context.queries.load_job_detail(job_id)
        saved_paths = _save_job_files(context.queries, job_id, report_directory, image_path)
    if as_json:
        print_json(serialize_job_detail(detail) | {"saved": saved_paths})
        return
    queue_output.print_job_detail(detail)
    for path in saved_paths:
        print(f"Saved {path}")


def _save_job_files(
    queries: AuditedQueries, job_id: int, report_directory: Path | None, image_path: Path | None
) -> list[Path]:
    """Save the reports and the topogram, each only if its path is given. Return the new paths."""
    saved_paths: list[Path] = []
    if report_directory:
        from toponode.reports.export import save_reports

        saved_paths += save_reports(queries.load_reports(job_id), report_directory, f"job-{job_id}")
    if image_path:
        dicom_file = queries.load_image(job_id)
        with create_private_file(image_path) as image_file:
            image_file.write(dicom_file)
        saved_paths.append(image_path)
    return saved_paths


@app.command("dropped")
def list_dropped_studies(
    *,
    search_text: _SearchOption = None,
    limit: _LimitOption = 100,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """List the studies that arrived without a topogram, newest first."""
    from toponode.admin.serializers import serialize_dropped_study
    from toponode_db.pagination import PageCursor

    with open_context(config_path) as context:
        dropped_studies = context.queries.load_dropped_study_page(
            search_text, PageCursor(limit)
        ).items
    if as_json:
        print_json_array(map(serialize_dropped_study, dropped_studies))
    else:
        queue_output.print_dropped_studies(dropped_studies)


@app.command("refused")
def list_refusals(
    *,
    search_text: str | None = Option(
        None, "--search", metavar="TEXT", help="Search for an AE title or an address."
    ),
    limit: _LimitOption = 100,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """List refused senders, refused images and interrupted connections, newest first."""
    from toponode.admin.serializers import serialize_refusal
    from toponode_db.pagination import PageCursor

    with open_context(config_path) as context:
        refusals = context.queries.load_refusal_page(search_text, PageCursor(limit)).items
    if as_json:
        print_json_array(map(serialize_refusal, refusals))
    else:
        queue_output.print_refusals(refusals)
