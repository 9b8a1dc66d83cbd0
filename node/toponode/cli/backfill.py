"""The `backfill` command, which retrieves the topograms of past studies from a PACS."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option, Typer

from toponode.backfill import DEFAULT_STUDIES_PER_MINUTE
from toponode.backfill.date_range import DateRange
from toponode.cli.context import open_context
from toponode.cli.dates import parse_date_option
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag
from toponode.cli.output import escape_control_characters, print_json, print_table, show_progress
from toponode.errors import NodeError
from toponode.settings.enums import StudySelection
from toponode_db.errors import NoDatabaseError

if TYPE_CHECKING:
    from toponode.backfill.retriever import StudyOutcome
    from toponode.backfill.runner import BackfillResult, SearchCriteria
    from toponode_db.database import Database

app = Typer()

_MIN_STUDIES_PER_MINUTE = 0.001
_TABLE_HEADINGS = "DATE", "ACCESSION", "STATE", "IMAGES", "STUDY", "REASON"


# Typer gives an option one value, so the further values of --accession are extra arguments.
@app.command("backfill", context_settings={"allow_extra_args": True})
def backfill_studies(
    context: Context,
    *,
    source_name: Annotated[
        str | None,
        Option("--source", metavar="NAME", help="The source to query, if there are several."),
    ] = None,
    since: Annotated[
        str | None,
        Option("--since", metavar="DATE", help="The first Study Date, such as 2024-01-31."),
    ] = None,
    until: Annotated[
        str | None,
        Option("--until", metavar="DATE", help="The last Study Date. The default is today."),
    ] = None,
    accession_numbers: Annotated[
        list[str] | None,
        Option("--accession", metavar="N...", help="Search by accession number instead of date."),
    ] = None,
    studies: Annotated[
        StudySelection | None,
        Option("--studies", case_sensitive=False, help="Override the source's studies setting."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what would be retrieved, and change nothing.")
    ] = False,
    deliver: Annotated[
        bool, Option("--deliver", help="Send the reports, although past studies are signed.")
    ] = False,
    studies_per_minute: Annotated[
        float, Option("--rate", metavar="STUDIES_PER_MINUTE", help="The maximum retrieval rate.")
    ] = DEFAULT_STUDIES_PER_MINUTE,
    config: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Find past studies on a PACS, and retrieve only their topograms. Run it again to resume."""
    if context.args and not accession_numbers:
        raise NodeError(
            f"The argument {context.args[0]!r} belongs to no option. "
            "If it is an accession number, put --accession before it."
        )
    criteria = _parse_criteria(since, until, [*(accession_numbers or ()), *context.args])
    if not studies_per_minute >= _MIN_STUDIES_PER_MINUTE:  # Unlike `<`, this also rejects NaN.
        raise NodeError(
            f"--rate {studies_per_minute:g} is invalid. "
            f"Give at least {_MIN_STUDIES_PER_MINUTE} studies per minute."
        )

    import logging

    from toponode.backfill import runner
    from toponode.backfill.retriever import RetrievalOptions
    from toponode.settings.loader import load_settings
    from toponode.system.clock_monitor import ClockMonitor
    from toponode.system.logging_setup import start_logging

    start_logging(logging.WARNING)  # With C-GET, intake runs in this process.
    settings = load_settings(config)
    source = runner.select_source(settings, source_name, studies)
    if not dry_run:
        runner.check_move_destination(settings, source)
    with ClockMonitor(), ExitStack() as stack, show_progress() as progress:
        database, actor = _open_database(config, stack, dry_run=dry_run)
        options = RetrievalOptions(
            actor=actor, studies_per_minute=studies_per_minute, dry_run=dry_run, deliver=deliver
        )
        result = runner.run_backfill(settings, database, source, criteria, options, progress)

    if as_json:
        print_json(_serialize_result(result))
    else:
        _print_result(result)
    if result.error:
        raise result.error


def _parse_criteria(
    since: str | None, until: str | None, accession_numbers: Sequence[str]
) -> SearchCriteria:
    if accession_numbers and since is None and until is None:
        return [number.strip() for number in accession_numbers]
    if accession_numbers or since is None:
        raise NodeError("Give either --since DATE, with or without --until, or --accession N.")
    first_date = parse_date_option("--since", since)
    last_date = date.today() if until is None else parse_date_option("--until", until)
    if first_date > last_date:
        end = f"--until {last_date}" if until else f"today, {last_date}"
        raise NodeError(f"--since {first_date} is after {end}. Give an earlier date for --since.")
    return DateRange(first_date, last_date)


def _open_database(config: Path, stack: ExitStack, *, dry_run: bool) -> tuple[Database, str]:
    """Return the database and the audit actor.

    A dry run must not create the data directory, so it uses a temporary database if the node's
    database does not exist.
    """
    from toponode_db.maintenance.migrate import open_database

    try:
        admin_context = stack.enter_context(open_context(config, must_exist=dry_run))
    except NoDatabaseError:
        temporary_directory = Path(stack.enter_context(TemporaryDirectory()))
        return stack.enter_context(open_database(temporary_directory)), ""
    return admin_context.database, admin_context.actor


def _serialize_result(result: BackfillResult) -> dict[str, object]:
    return {
        "studies": [_serialize_outcome(outcome) for outcome in result.outcomes],
        "missing": result.truncation_errors,
        "notes": result.notices,
    }


def _serialize_outcome(outcome: StudyOutcome) -> dict[str, object]:
    """Return a study's JSON object, whose values are also a row under _TABLE_HEADINGS."""
    return {
        "study_date": outcome.study.study_date,
        "accession_number": outcome.study.accession_number,
        "state": outcome.state,
        "images": outcome.image_count,
        "study_instance_uid": outcome.study.uid,
        "reason": outcome.failure_reason,
    }


def _print_result(result: BackfillResult) -> None:
    from toponode.backfill.retriever import RetrievalState
    from toponode.backfill.runner import format_study_count

    outcomes = [
        outcome for outcome in result.outcomes if outcome.state is not RetrievalState.EXCLUDED
    ]
    if outcomes:
        rows = [list(_serialize_outcome(outcome).values()) for outcome in outcomes]
        print_table([_TABLE_HEADINGS, *rows])
        state_counts = Counter(outcome.state.replace("_", " ") for outcome in outcomes)
        breakdown = ", ".join(f"{state}: {count}" for state, count in state_counts.items())
        image_count = sum(outcome.image_count for outcome in outcomes)
        print(f"\n{format_study_count(len(outcomes))} ({breakdown}). Images: {image_count}.")
    for message in (*result.truncation_errors, *result.notices):
        print(escape_control_characters(message))
