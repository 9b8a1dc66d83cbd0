"""A search finds every study however the PACS truncates matches, or reports what may be missing."""

import fnmatch
from datetime import date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset

from toponode.backfill.date_range import DateRange
from toponode.backfill.matches import FindResult
from toponode.backfill.search import search_by_accession, search_by_date
from toponode.cli.dates import parse_date_option
from toponode.errors import NodeError

START_TIME = datetime(2024, 1, 1)
YEAR = DateRange(date(2024, 1, 1), date(2024, 12, 31))
DAY_SECONDS = 86400
HOURLY_OFFSETS = range(0, DAY_SECONDS, 3600)


class FakeStudyIndex:
    """Responds to STUDY-level queries, comparing ranges as text as Orthanc does.

    It has one study at each of `offsets_seconds` after START_TIME.
    """

    def __init__(
        self, offsets_seconds=(), match_limit=None, reports_truncation=False, ignored_key=None
    ):
        self._match_limit = match_limit
        self._reports_truncation = reports_truncation  # In the final C-FIND status.
        self._range_keys = {"StudyDate", "StudyTime"} - {ignored_key}
        self.studies = []
        self.queries = []
        for offset in offsets_seconds:
            study_time = START_TIME + timedelta(seconds=offset)
            self.add_study(StudyDate=f"{study_time:%Y%m%d}", StudyTime=f"{study_time:%H%M%S}.5")

    def add_study(self, **attributes):
        study = Dataset()
        study.StudyInstanceUID = f"1.{len(self.studies) + 1}"
        study.update(attributes)
        self.studies.append(study)

    def find(self, query):
        self.queries.append(query)
        matches = [study for study in self.studies if self._matches(query, study)]
        is_truncated = self._reports_truncation and len(matches) > self._match_limit
        return FindResult(matches=matches[: self._match_limit], is_truncated=is_truncated)

    def _matches(self, query, study):
        for keyword in self._range_keys:
            low, dash, high = (query.get(keyword) or "-").partition("-")
            high = (high or "~") if dash else low
            if not low <= study.get(keyword, "") <= high:
                return False
        return fnmatch.fnmatchcase(study.get("AccessionNumber", ""), query.AccessionNumber or "*")


@given(
    offsets=st.sets(st.integers(0, 20_000) | st.integers(0, 10**7), max_size=25),
    match_limit=st.integers(3, 8),
    reports_truncation=st.booleans(),
)
def test_search_by_date_finds_every_study_despite_match_limit(
    offsets, match_limit, reports_truncation
):
    index = FakeStudyIndex([2 * offset for offset in offsets], match_limit, reports_truncation)

    result = search_by_date(index.find, YEAR)

    assert len(result.studies) == len(offsets)
    assert result.truncation_errors == []
    assert result.notices == []


def test_search_by_date_needs_few_queries_without_match_limit():
    index = FakeStudyIndex(range(0, 31 * DAY_SECONDS, 20_000))

    result = search_by_date(index.find, DateRange(date(2024, 1, 1), date(2024, 1, 31)))

    assert len(result.studies) == 134
    assert len(index.queries) == 3


@pytest.mark.parametrize("key_name", ["Study Date", "Study Time"])
@pytest.mark.parametrize("reports_truncation", [True, False])
def test_search_by_date_reports_ignored_key_instead_of_splitting(key_name, reports_truncation):
    index = FakeStudyIndex(
        HOURLY_OFFSETS,
        match_limit=5,
        reports_truncation=reports_truncation,
        ignored_key=key_name.replace(" ", ""),
    )

    result = search_by_date(index.find, YEAR)

    messages = result.truncation_errors if reports_truncation else result.notices
    assert "Studies of 2024-01-01" in messages[0]
    assert all(f"ignores {key_name}" in message for message in messages)
    assert len(index.queries) < 30


def test_search_by_date_reports_proven_silent_truncation_as_error():
    offsets = [*HOURLY_OFFSETS, 10 * DAY_SECONDS]
    index = FakeStudyIndex(offsets, match_limit=5, ignored_key="StudyTime")

    result = search_by_date(index.find, YEAR)

    assert len(result.studies) == 6
    assert result.truncation_errors[0].startswith("Studies of 2024-01-01 may be missing")


@pytest.mark.parametrize(
    ("study_time", "expected_cause"),
    [("090000", "share one Study Time"), ("091507", "share one Study Time"), ("", "no Study Time")],
)
def test_search_by_date_reports_studies_that_time_cannot_separate(study_time, expected_cause):
    index = FakeStudyIndex(match_limit=3, reports_truncation=True)
    for _ in range(4):
        index.add_study(StudyDate="20240305", StudyTime=study_time)

    result = search_by_date(index.find, YEAR)

    assert expected_cause in result.truncation_errors[0]


def test_search_by_date_reports_pacs_that_matches_no_time_range():
    index = FakeStudyIndex(HOURLY_OFFSETS, match_limit=5, reports_truncation=True)

    def find_without_time_matching(query):
        if query.StudyTime:
            return FindResult(matches=[], is_truncated=False)
        return index.find(query)

    result = search_by_date(find_without_time_matching, YEAR)

    assert "matches nothing when the query is narrowed" in result.truncation_errors[0]


def test_search_by_date_ignores_match_outside_range():
    index = FakeStudyIndex([200 * DAY_SECONDS])
    (earlier_study,) = FakeStudyIndex([-DAY_SECONDS]).studies
    earlier_study.StudyInstanceUID = "9.9"

    def find_or_return_earlier_study(query):
        return FindResult(matches=index.find(query).matches or [earlier_study], is_truncated=False)

    result = search_by_date(find_or_return_earlier_study, YEAR)

    assert list(result.studies) == ["1.1"]
    assert result.ignored_count > 0


def test_search_by_date_fails_if_every_query_is_refused():
    with pytest.raises(NodeError, match="narrowest query"):
        search_by_date(lambda query: FindResult(matches=[], is_truncated=True), YEAR)


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("study_uid", ["", "*", "1.2.*", "1.?", "1.2\\1.3"])
def test_search_by_date_ignores_study_without_usable_uid(study_uid):
    index = FakeStudyIndex()
    index.add_study(StudyDate="20240305", StudyInstanceUID=study_uid)

    result = search_by_date(index.find, YEAR)

    assert result.studies == {}
    assert result.ignored_count == 1


@pytest.mark.parametrize(
    ("requested", "expected"),
    [("A1", ["A1"]), ("A*", ["A*"]), ("A?", ["A?"]), ("*", []), ("A1\\A2", []), ("Å1", ["Å1"])],
)
def test_search_by_accession_matches_special_characters_literally(requested, expected):
    index = FakeStudyIndex()
    for accession_number in ("A1", "A2", "A*", "A?", "A12", "Å1"):
        index.add_study(AccessionNumber=accession_number)

    result = search_by_accession(index.find, [requested])

    assert [study.accession_number for study in result.studies.values()] == expected
    assert result.notices == ([] if expected else [f"No study has accession number {requested}."])
    assert "*" not in index.queries[0].AccessionNumber
    assert "\\" not in index.queries[0].AccessionNumber


def test_search_by_accession_rejects_empty_number_before_any_query():
    index = FakeStudyIndex()

    with pytest.raises(NodeError, match="not an accession number"):
        search_by_accession(index.find, ["A1", ""])

    assert index.queries == []


@pytest.mark.parametrize("value", ["2024-02-01", "20240201", "2024.02.01", " 2024-02-01 "])
def test_parse_date_option_accepts_iso_and_dicom_formats(value):
    assert parse_date_option("--since", value) == date(2024, 2, 1)


def test_parse_date_option_suggests_both_meanings_of_ambiguous_date():
    with pytest.raises(NodeError, match="2024-02-01 for February 1, or 2024-01-02 for January 2"):
        parse_date_option("--since", "01/02/2024")


@pytest.mark.parametrize("value", ["", "2024-02-30", "01022024", "25/12/2024", "2024", "today"])
def test_parse_date_option_rejects_other_values_with_example(value):
    with pytest.raises(NodeError, match="Write it as 2024-01-31"):
        parse_date_option("--since", value)
