"""Runs one backfill: chooses the source, searches it, retrieves, and summarizes the outcome."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toponode.backfill.date_range import DateRange
from toponode.backfill.query_retrieve_client import QueryRetrieveClient
from toponode.backfill.retriever import RetrievalOptions, RetrievalState, Retriever, StudyOutcome
from toponode.backfill.search import SearchResult, search_by_accession, search_by_date
from toponode.errors import USER_FACING_ERRORS, NodeError
from toponode.settings.enums import Role, StudySelection
from toponode.settings.schema import Settings, Source
from toponode.system.database import is_role_running
from toponode_db.database import Database
from toponode_model.utils.progress import Progress, ignore_progress

type SearchCriteria = DateRange | Sequence[str]  # A range of Study Dates, or accession numbers.


@dataclass(frozen=True, kw_only=True)
class BackfillResult:
    """The outcomes and messages of one backfill, even if an error ended it early."""

    outcomes: list[StudyOutcome]  # Oldest study first.
    truncation_errors: list[str]
    notices: list[str]
    error: Exception | None  # Set if the backfill is incomplete. The caller must raise it.


def select_source(
    settings: Settings, name: str | None, studies: StudySelection | None = None
) -> Source:
    """Return the source called `name`, or the only configured source if `name` is None.

    `studies`, if given, overrides the source's `studies` setting.
    """
    if not settings.sources:
        raise NodeError("The settings have no PACS to query. Add a [[sources]] entry for it.")
    sources = [source for source in settings.sources if name in (None, source.name)]
    if len(sources) != 1:
        cause = "There are several sources" if sources else f"No source is named {name!r}"
        names = ", ".join(source.name for source in settings.sources)
        raise NodeError(f"{cause}. Give --source with one of: {names}.")
    return sources[0].model_copy(update={"studies": studies}) if studies else sources[0]


def check_move_destination(settings: Settings, source: Source) -> None:
    """Raise NodeError if `source` uses C-MOVE and no node is running to receive the images."""
    if source.retrieve == "move" and not is_role_running(settings, Role.RECEIVER):
        raise NodeError(
            f"With C-MOVE, {source.name} sends the images to the node, which is not running. "
            'Start `toponode serve`, or set retrieve = "get" for this source.'
        )


def run_backfill(
    settings: Settings,
    database: Database,
    source: Source,
    criteria: SearchCriteria,
    options: RetrievalOptions,
    progress: Progress = ignore_progress,
) -> BackfillResult:
    """Retrieve the topograms of the studies that match `criteria`, oldest first.

    An error during the search is raised. A user-facing error during retrieval is returned in
    `BackfillResult.error`, together with the outcomes so far.
    """
    outcomes: list[StudyOutcome] = []
    fatal_error = None
    with QueryRetrieveClient(source, settings.listen.ae_title) as client:
        if isinstance(criteria, DateRange):
            search_result = search_by_date(client.find, criteria, progress)
        else:
            search_result = search_by_accession(client.find, criteria, progress)
        studies = sorted(search_result.studies.values(), key=lambda study: study.chronological_key)
        retriever = Retriever(client, settings, database, options)
        try:
            for outcome in retriever.retrieve_studies(studies, threading.Event()):
                outcomes.append(outcome)
                progress("Studies", len(outcomes), len(studies))
        except USER_FACING_ERRORS as error:
            fatal_error = error

    state_counts = Counter(outcome.state for outcome in outcomes)
    return BackfillResult(
        outcomes=outcomes,
        truncation_errors=search_result.truncation_errors,
        notices=[
            *_iter_search_notices(source, criteria, search_result),
            *_iter_retrieval_notices(source, options, state_counts),
        ],
        error=fatal_error or _build_incomplete_error(source, search_result, state_counts),
    )


def format_study_count(count: int) -> str:
    """Return text such as "1 study" or "2 studies"."""
    return "1 study" if count == 1 else f"{count} studies"


def _iter_search_notices(
    source: Source, criteria: SearchCriteria, search_result: SearchResult
) -> Iterator[str]:
    yield from search_result.notices
    if isinstance(criteria, DateRange) and not search_result.studies:
        yield f"{source.name} returned no study for {criteria}."
    if ignored_count := search_result.ignored_count:
        yield f"Matches ignored for being outside the query or lacking a UID: {ignored_count}."


def _iter_retrieval_notices(
    source: Source, options: RetrievalOptions, state_counts: Counter[RetrievalState]
) -> Iterator[str]:
    if passed_over_count := state_counts[RetrievalState.EXCLUDED]:
        cause = "not described as CT colonography. `--studies all` selects every CT study"
        if source.studies is StudySelection.ALL:
            cause = "not CT"
        yield f"Passed over {format_study_count(passed_over_count)}: {cause}."
    remedy = "To send them, select their jobs with `toponode queue retry --deliver`."
    if options.deliver and state_counts[RetrievalState.ALREADY_RETRIEVED]:
        yield f"--deliver does not affect the reports that an earlier run withheld. {remedy}"
    elif not options.deliver and state_counts[RetrievalState.RETRIEVED]:
        yield f"The reports are withheld. {remedy}"


def _build_incomplete_error(
    source: Source, search_result: SearchResult, state_counts: Counter[RetrievalState]
) -> NodeError | None:
    if failed_count := state_counts[RetrievalState.FAILED]:
        return NodeError(
            f"{format_study_count(failed_count)} failed. "
            "Run the same command again to retry the remaining series."
        )
    if search_result.truncation_errors:
        return NodeError(
            f"{source.name} truncated its matches, so studies may be missing. "
            "The output names the affected dates or accession numbers."
        )
    return None
