"""Finds all studies in a date range or with given accession numbers, despite truncated results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum

from pydicom import Dataset

from toponode.backfill.date_range import DateRange
from toponode.backfill.identifiers import build_accession_query, build_date_query
from toponode.backfill.matches import FindResult, RemoteStudy
from toponode.errors import NodeError
from toponode_model.utils.progress import Progress, ignore_progress

type FindFunction = Callable[[Dataset], FindResult]

# Splitting a query cannot show whether a single match was truncated: one half repeats the match.
_MIN_TRUNCATED_MATCH_COUNT = 2


@dataclass
class SearchResult:
    """The studies that a search found, and messages about what it may have missed."""

    studies: dict[str, RemoteStudy] = field(default_factory=dict)  # By Study Instance UID.
    truncation_errors: list[str] = field(default_factory=list)  # For results known to be truncated.
    notices: list[str] = field(default_factory=list)
    ignored_count: int = 0  # Matches that did not meet the criteria, or had no usable UID.

    def add_studies(
        self, studies: Sequence[RemoteStudy], meets_criteria: Callable[[RemoteStudy], bool]
    ) -> int:
        """Add the `studies` that have a UID and meet the criteria, and return their number."""
        accepted = {study.uid: study for study in studies if study.uid and meets_criteria(study)}
        self.ignored_count += sum(study.uid not in accepted for study in studies)
        self.studies |= accepted
        return len(accepted)


def search_by_accession(
    find: FindFunction, accession_numbers: Sequence[str], progress: Progress = ignore_progress
) -> SearchResult:
    """Find the studies whose accession number is an exact match for any of `accession_numbers`."""
    # Building every query first rejects an invalid number before any query is sent.
    queries_by_number = {number: build_accession_query(number) for number in accession_numbers}
    result = SearchResult()
    for index, (accession_number, query) in enumerate(queries_by_number.items()):
        progress("Searching", index, len(queries_by_number))
        _add_accession_matches(result, accession_number, find(query))
    progress("Searching", len(queries_by_number), len(queries_by_number))
    return result


def search_by_date(
    find: FindFunction, date_range: DateRange, progress: Progress = ignore_progress
) -> SearchResult:
    """Find the studies in `date_range`, a month at a time."""
    date_search = _DateSearch(find, date_range)
    months = list(date_range.iter_months(date.today()))
    previous_page = None
    for index, month in enumerate(months):
        progress("Searching", index, len(months), str(month))
        page = date_search.fetch_page(month)
        is_repeated = previous_page is not None and previous_page.uids == page.uids
        if is_repeated and page.ignores_range and date_search.may_be_truncated(page):
            # Every later month would return the same page too.
            remaining_range = DateRange(month.first_date, date_range.last_date)
            date_search.record_gap(page, _GapCause.DATE_IGNORED, remaining_range)
            break
        date_search.complete_page(page)
        previous_page = page
    progress("Searching", len(months), len(months))
    return date_search.build_result()


def _add_accession_matches(
    result: SearchResult, accession_number: str, find_result: FindResult
) -> None:
    studies = [RemoteStudy.from_match(match) for match in find_result.matches]
    added_count = result.add_studies(
        studies, lambda study: study.accession_number == accession_number
    )
    if find_result.is_truncated:
        result.truncation_errors.append(
            f"The PACS truncated the matches for accession number {accession_number}. "
            "Search by date instead."
        )
    elif not added_count:
        result.notices.append(f"No study has accession number {accession_number}.")


class _GapCause(StrEnum):
    """Why narrower queries cannot recover a truncated result. The values complete a message."""

    DATE_IGNORED = "it ignores Study Date"
    TIME_IGNORED = "it ignores Study Time"
    SAME_TIME = "that many studies share one Study Time"
    TIME_MISSING = "some studies have no Study Time to narrow the query by"
    NO_NARROWER_MATCHES = "it matches nothing when the query is narrowed"


@dataclass(frozen=True)
class _Page:
    """The studies that one query for `date_range` returned."""

    date_range: DateRange
    studies: list[RemoteStudy]
    is_reported_truncated: bool  # The response itself indicated the truncation.

    @property
    def uids(self) -> set[str]:
        return {study.uid for study in self.studies}

    @property
    def is_empty(self) -> bool:
        """Whether the query had no matches, as opposed to too many to return any."""
        return not self.studies and not self.is_reported_truncated

    @property
    def ignores_range(self) -> bool:
        """Whether over half of the dated studies are outside the range that was queried."""
        dated_studies = [study for study in self.studies if study.study_date is not None]
        in_range_count = sum(
            self.date_range.contains(study.study_date, study.second_of_day)
            for study in dated_studies
        )
        return in_range_count < len(dated_studies) / 2

    @property
    def ignored_key_cause(self) -> _GapCause:
        """The cause to report if the source ignored the narrowest key of this page's query."""
        return _GapCause.TIME_IGNORED if self.date_range.has_time_range else _GapCause.DATE_IGNORED


@dataclass(frozen=True)
class _Gap:
    """A range whose studies may be missing if `page` was truncated."""

    page: _Page
    cause: _GapCause
    date_range: DateRange


class _DateSearch:
    """Splits each query whose result may be truncated, until every result is complete.

    A PACS may truncate a result without reporting it. No result is longer than the PACS's limit, so
    a result that is as long as the longest one so far may be truncated.
    """

    def __init__(self, find: FindFunction, date_range: DateRange) -> None:
        self._find = find
        self._date_range = date_range
        self._result = SearchResult()
        self._max_match_count = _MIN_TRUNCATED_MATCH_COUNT
        self._proven_limits: set[int] = set()  # Sizes of pages whose halves had further studies.
        self._gaps: list[_Gap] = []

    def fetch_page(self, date_range: DateRange) -> _Page:
        """Query `date_range`, and add its studies to the result."""
        find_result = self._find(build_date_query(date_range))
        studies = [RemoteStudy.from_match(match) for match in find_result.matches]
        self._result.add_studies(studies, lambda study: self._date_range.contains(study.study_date))
        self._max_match_count = max(self._max_match_count, len(studies))
        return _Page(date_range, studies, is_reported_truncated=find_result.is_truncated)

    def may_be_truncated(self, page: _Page) -> bool:
        """Return True if the source reported `page` as truncated, or no page has been longer."""
        return page.is_reported_truncated or len(page.studies) >= self._max_match_count

    def complete_page(self, page: _Page) -> None:
        """Find the studies that `page` may lack, by querying its halves recursively."""
        if not self.may_be_truncated(page):
            return
        half_ranges = page.date_range.split_in_half()
        if not half_ranges:
            self._record_unsplittable_page(page)
            return
        first_half, second_half = map(self.fetch_page, half_ranges)
        if (first_half.uids | second_half.uids) - page.uids:
            self._proven_limits.add(len(page.studies))
        if cause := self._diagnose_identical_halves(first_half, second_half):
            self.record_gap(page, cause)
            return
        if cause := _diagnose_unmatched_studies(page, first_half, second_half):
            self.record_gap(page, cause)
        for half in (first_half, second_half):
            if half.ignores_range:
                self.record_gap(half, half.ignored_key_cause)
            else:
                self.complete_page(half)

    def record_gap(
        self, page: _Page, cause: _GapCause, date_range: DateRange | None = None
    ) -> None:
        """Record that studies of `date_range`, by default that of `page`, may be missing."""
        self._gaps.append(_Gap(page, cause, date_range or page.date_range))

    def build_result(self) -> SearchResult:
        """Return the result, with a message for each gap whose page may still be truncated."""
        for gap in self._gaps:
            if not self.may_be_truncated(gap.page):
                continue
            if gap.page.is_reported_truncated or len(gap.page.studies) in self._proven_limits:
                self._result.truncation_errors.append(_format_gap(gap, "truncated"))
            else:
                self._result.notices.append(_format_gap(gap, "may have truncated"))
        return self._result

    def _record_unsplittable_page(self, page: _Page) -> None:
        if not page.studies:
            raise NodeError(
                "The PACS refuses even the narrowest query, with a status for too many matches or "
                "no resources. Check the PACS's log, and try again later."
            )
        self.record_gap(page, _GapCause.SAME_TIME)

    def _diagnose_identical_halves(self, first_half: _Page, second_half: _Page) -> _GapCause | None:
        """Return the cause if both halves have the same studies and may be truncated."""
        is_identical = first_half.studies and first_half.uids == second_half.uids
        if not is_identical or not self.may_be_truncated(first_half):
            return None
        shared_second = first_half.date_range.end_second
        if all(study.second_of_day == shared_second for study in first_half.studies):
            return _GapCause.SAME_TIME
        return first_half.ignored_key_cause


def _diagnose_unmatched_studies(
    page: _Page, first_half: _Page, second_half: _Page
) -> _GapCause | None:
    """Return the cause if the queries for the halves cannot match every study of `page`'s range."""
    is_first_time_split = (
        first_half.date_range.has_time_range and not page.date_range.has_time_range
    )
    if is_first_time_split and any(study.second_of_day is None for study in page.studies):
        return _GapCause.TIME_MISSING
    if page.studies and first_half.is_empty and second_half.is_empty:
        return _GapCause.NO_NARROWER_MATCHES
    return None


def _format_gap(gap: _Gap, verb_phrase: str) -> str:
    return (
        f"Studies of {gap.date_range} may be missing: the PACS {verb_phrase} its matches at "
        f"{len(gap.page.studies)}, and {gap.cause}. Increase the PACS's limit on matches, or "
        "request the studies with --accession."
    )
