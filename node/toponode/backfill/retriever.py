"""Retrieves the topograms that the node lacks from each study that a search found."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from pydicom import Dataset

from toponode.backfill.identifiers import (
    build_image_query,
    build_retrieve_identifier,
    build_series_query,
)
from toponode.backfill.matches import FindResult, RemoteStudy, get_count, map_matches_by_uid
from toponode.backfill.query_retrieve_client import QueryRetrieveClient
from toponode.backfill.responses import RefusedQueryError, RequestError
from toponode.backfill.selection import (
    SeriesSelection,
    is_eligible_series,
    may_contain_ct,
    select_images,
)
from toponode.intake.receiver import Receiver
from toponode.settings.schema import Sender, Settings
from toponode.study_attributes import read_study_attributes
from toponode.system.logging_setup import call_and_log_errors
from toponode_db.database import Database
from toponode_db.queue import retrievals
from toponode_db.queue.opt_outs import is_study_excluded_in_database
from toponode_db.queue.retrievals import Retrieval
from toponode_db.queue.studies import end_position_wait
from toponode_model.dicom import MAX_TOPOGRAMS_PER_SERIES

ARRIVAL_TIMEOUT_SECONDS = 10.0  # A PACS may send the images after its final response.
_ARRIVAL_POLL_INTERVAL_SECONDS = 0.1
_QUERY_ONLY_RATE_FACTOR = 10  # A study that is only queried costs the PACS far less.


class RetrievalState(StrEnum):
    """The outcome for a study or a series. The values are the `state` in the command's output."""

    RETRIEVED = "retrieved"
    WOULD_RETRIEVE = "would_retrieve"
    ALREADY_RETRIEVED = "already_retrieved"
    NO_LOCALIZER = "no_localizer"
    EXCLUDED = "passed_over"  # Not CT, excluded by `studies`, or its patient has opted out.
    FAILED = "failed"


# A study has the first of these states that one of its series has.
_STATE_PRECEDENCE = (
    RetrievalState.FAILED,
    RetrievalState.RETRIEVED,
    RetrievalState.WOULD_RETRIEVE,
    RetrievalState.ALREADY_RETRIEVED,
    RetrievalState.NO_LOCALIZER,
)


@dataclass(frozen=True)
class StudyOutcome:
    """The result of retrieving one study."""

    study: RemoteStudy
    state: RetrievalState
    image_count: int = 0  # The images that were retrieved, or that a dry run would retrieve.
    failure_reason: str | None = None


@dataclass(frozen=True)
class _SeriesOutcome:
    state: RetrievalState
    image_count: int = 0
    failure_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class RetrievalOptions:
    """How a Retriever paces its requests and records what it retrieves."""

    actor: str  # Named in the audit events.
    studies_per_minute: float
    dry_run: bool = False
    deliver: bool = False  # Send the reports even if `is_live` returns False for the study.
    # Whether a study is recent enough for its topograms to be treated as forwarded ones.
    is_live: Callable[[RemoteStudy], bool] = lambda study: False


class Retriever:
    """Retrieves topograms with `client`, and stores those that arrive by C-GET."""

    def __init__(
        self,
        client: QueryRetrieveClient,
        settings: Settings,
        database: Database,
        options: RetrievalOptions,
    ) -> None:
        self._client = client
        self._source = client.source
        self._settings = settings
        self._database = database
        self._options = options
        self._sender = Sender(ae_title=self._source.ae_title, studies=self._source.studies)
        self._receiver = Receiver(settings, database)
        client.on_store = lambda event: self._receiver.on_store(event, self._sender)

    def retrieve_studies(
        self, studies: Iterable[RemoteStudy], stop_event: threading.Event
    ) -> Iterator[StudyOutcome]:
        """Retrieve `studies` at the configured rate until `stop_event` is set, yielding outcomes.

        An error that affects one study is its outcome. One that would affect all is raised.
        """
        next_start_time = time.monotonic()
        try:
            for study in studies:
                if self._is_excluded(study):
                    yield StudyOutcome(study, RetrievalState.EXCLUDED)
                    continue
                if stop_event.wait(max(0, next_start_time - time.monotonic())):
                    return
                start_time = time.monotonic()
                outcome = self._retrieve_study(study)
                next_start_time = start_time + self._get_interval_seconds(outcome)
                yield outcome
        finally:
            call_and_log_errors(self._receiver.flush)

    def _is_excluded(self, study: RemoteStudy) -> bool:
        if not may_contain_ct(study):
            return True
        return is_study_excluded_in_database(
            self._database, read_study_attributes(study.match, self._sender.ae_title)
        )

    def _get_interval_seconds(self, outcome: StudyOutcome) -> float:
        """Return the minimum time from the start of `outcome`'s study to the start of the next."""
        interval_seconds = 60 / self._options.studies_per_minute
        if outcome.state in (RetrievalState.RETRIEVED, RetrievalState.FAILED):
            return interval_seconds
        return interval_seconds / _QUERY_ONLY_RATE_FACTOR

    def _retrieve_study(self, study: RemoteStudy) -> StudyOutcome:
        try:
            listing = self._client.find(build_series_query(study.uid))
        except RequestError as error:
            return StudyOutcome(study, RetrievalState.FAILED, failure_reason=str(error))
        series_by_uid = map_matches_by_uid(
            listing.matches, "SeriesInstanceUID", StudyInstanceUID=study.uid
        )
        series_outcomes = []
        if _is_series_listing_incomplete(study, listing, len(series_by_uid)):
            reason = (
                f"{self._source.name} listed only {len(series_by_uid)} of the study's series, so a "
                "topogram may be missing. Increase the PACS's limit on matches, or forward the "
                "study to the node."
            )
            series_outcomes.append(_SeriesOutcome(RetrievalState.FAILED, failure_reason=reason))
        for series_uid, match in series_by_uid.items():
            if is_eligible_series(study, match, self._sender, self._settings.colonography_patterns):
                series_outcomes.append(self._retrieve_series(study, series_uid, match))
        outcome = _combine_outcomes(study, series_outcomes)
        if outcome.state is RetrievalState.RETRIEVED and not self._options.is_live(study):
            # A past study will get no further topogram.
            end_position_wait(self._database, study.uid)
        return outcome

    def _retrieve_series(
        self, study: RemoteStudy, series_uid: str, series_match: Dataset
    ) -> _SeriesOutcome:
        reported_count = get_count(series_match, "NumberOfSeriesRelatedInstances")
        if reported_count and reported_count > MAX_TOPOGRAMS_PER_SERIES:
            return _SeriesOutcome(RetrievalState.NO_LOCALIZER)
        if reported_count and self._is_retrieved(study, series_uid, reported_count):
            return _SeriesOutcome(RetrievalState.ALREADY_RETRIEVED)
        try:
            listing = self._list_images(study.uid, series_uid)
            selected = select_images(study.uid, series_uid, reported_count, listing)
            if not selected:
                return _SeriesOutcome(RetrievalState.NO_LOCALIZER)
            if self._is_retrieved(study, series_uid, selected.instance_count):
                return _SeriesOutcome(RetrievalState.ALREADY_RETRIEVED)
            if self._options.dry_run:
                return _SeriesOutcome(RetrievalState.WOULD_RETRIEVE, selected.expected_count)
            self._retrieve_images(study, series_uid, selected)
        except RequestError as error:
            return _SeriesOutcome(RetrievalState.FAILED, failure_reason=str(error))
        return _SeriesOutcome(RetrievalState.RETRIEVED, selected.expected_count)

    def _list_images(self, study_uid: str, series_uid: str) -> FindResult:
        """Query the series' images, and cancel once there are too many for a topogram series."""
        try:
            query = build_image_query(study_uid, series_uid)
            return self._client.find(query, cancel_after_count=MAX_TOPOGRAMS_PER_SERIES + 1)
        except RefusedQueryError:  # Some PACS refuse IMAGE-level queries. Their count may suffice.
            return FindResult(matches=[], is_truncated=True)

    def _retrieve_images(
        self, study: RemoteStudy, series_uid: str, selected: SeriesSelection
    ) -> None:
        """Retrieve the selected images, and record the series as done once they have arrived."""
        retrieval = self._build_retrieval(study, series_uid, selected.instance_count)
        retrieval_id = retrievals.begin_retrieval(self._database, self._options.actor, retrieval)
        initial_count, _ = retrievals.load_study_arrivals(self._database, study.uid)
        for image_uid in selected.image_uids or [None]:
            self._client.retrieve(
                build_retrieve_identifier(study.uid, series_uid, image_uid),
                expected_count=1 if image_uid else selected.expected_count,
                max_count=MAX_TOPOGRAMS_PER_SERIES,
            )
        self._receiver.flush_counts()
        self._wait_for_arrival(study.uid, initial_count, selected)
        retrievals.complete_retrieval(self._database, retrieval_id)

    def _wait_for_arrival(
        self, study_uid: str, initial_count: int, selected: SeriesSelection
    ) -> None:
        """Wait until the database has the images, which the PACS may have sent elsewhere."""
        deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            received_count, stored_uids = retrievals.load_study_arrivals(self._database, study_uid)
            has_all_images = received_count - initial_count >= selected.expected_count
            if has_all_images and selected.localizer_uids <= stored_uids:
                return
            time.sleep(_ARRIVAL_POLL_INTERVAL_SECONDS)
        raise RequestError(
            f"{self._source.name} reported that it sent the images, but they did not arrive within "
            f"{ARRIVAL_TIMEOUT_SECONDS:g} s. Check the address and port that the PACS has for "
            f"{self._settings.listen.ae_title}, and run `toponode queue refused`."
        )

    def _is_retrieved(self, study: RemoteStudy, series_uid: str, instance_count: int) -> bool:
        retrieval = self._build_retrieval(study, series_uid, instance_count)
        return retrievals.is_retrieved(self._database, retrieval)

    def _build_retrieval(
        self, study: RemoteStudy, series_uid: str, instance_count: int
    ) -> Retrieval:
        is_live_study = self._options.is_live(study)
        return Retrieval(
            source=self._source.name,
            study_instance_uid=study.uid,
            series_instance_uid=series_uid,
            instances=instance_count,
            live=is_live_study,
            deliver=is_live_study or self._options.deliver,
        )


def _is_series_listing_incomplete(
    study: RemoteStudy, listing: FindResult, usable_count: int
) -> bool:
    """Return True if `study` may have more series than the `usable_count` that `listing` names."""
    if listing.is_truncated or usable_count < (study.series_count or 0):
        return True
    return bool(listing.matches) and usable_count == 0


def _combine_outcomes(study: RemoteStudy, outcomes: Sequence[_SeriesOutcome]) -> StudyOutcome:
    """Return the outcome of `study`, given those of its eligible series."""
    if not outcomes:
        return StudyOutcome(study, RetrievalState.EXCLUDED)
    state = min((outcome.state for outcome in outcomes), key=_STATE_PRECEDENCE.index)
    image_count = sum(outcome.image_count for outcome in outcomes)
    reasons = [outcome.failure_reason for outcome in outcomes if outcome.failure_reason]
    return StudyOutcome(study, state, image_count, " ".join(dict.fromkeys(reasons)) or None)
