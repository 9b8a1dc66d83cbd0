"""Polls a source for new topograms, for a site that cannot forward them to the node."""

import threading
import time
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import NamedTuple

import structlog

from toponode.backfill import DEFAULT_STUDIES_PER_MINUTE
from toponode.backfill.date_range import DateRange
from toponode.backfill.matches import RemoteStudy
from toponode.backfill.query_retrieve_client import QueryRetrieveClient
from toponode.backfill.retriever import RetrievalOptions, RetrievalState, Retriever
from toponode.backfill.search import search_by_date
from toponode.backfill.selection import is_live
from toponode.settings.schema import Settings, Source
from toponode.system.health_conditions import Condition, Problem
from toponode.system.redaction import describe_error
from toponode_db.database import Database

log = structlog.get_logger()

_MAX_REPORTED_PROBLEMS = 3
_INTERRUPT_INTERVAL_SECONDS = 0.05
_STOP_TIMEOUT_SECONDS = 10.0


class _PollFailure(NamedTuple):
    reason: str
    study_uid: str | None = None  # Set if the failure affects only one study.


class Poller:
    """Retrieves the topograms of yesterday's and today's studies from one source."""

    def __init__(self, source: Source, settings: Settings, database: Database) -> None:
        self.name = source.name
        self.interval_seconds = 60 * (source.every_minutes or 0)  # The interval between polls.
        self._client = QueryRetrieveClient(source, settings.listen.ae_title)
        options = RetrievalOptions(
            actor="node",
            studies_per_minute=DEFAULT_STUDIES_PER_MINUTE,
            is_live=lambda study: is_live(study, datetime.now()),
        )
        self._retriever = Retriever(self._client, settings, database, options)
        self._stop_event = threading.Event()
        self._poll_lock = threading.Lock()
        # RemoteStudy equality includes the series and instance counts, so a study that has gained
        # images no longer matches its entry in this set.
        self._completed_studies: set[RemoteStudy] = set()
        self._current_failures: set[_PollFailure] = set()
        self._next_poll_time = 0.0

    def poll_if_due(self) -> None:
        """Poll if the interval has elapsed, or if the previous poll ended with an error."""
        if time.monotonic() >= self._next_poll_time:
            self.poll()

    def poll(self) -> None:
        """Poll the source once. Failures are logged and reported as problems, and never raised."""
        with self._poll_lock:
            if self._stop_event.is_set():
                return
            try:
                with self._client:
                    failures = self._retrieve_recent_studies()
                self._next_poll_time = time.monotonic() + self.interval_seconds
            except Exception as error:
                # The poll did not finish, so the earlier failures may still apply.
                failures = [*self._current_failures, _PollFailure(describe_error(error))]
            if not self._stop_event.is_set():
                self._update_failures(failures)

    def iter_problems(self) -> Iterator[Problem]:
        """Yield a health problem for each of the first few distinct failure reasons."""
        reasons = sorted({failure.reason for failure in self._current_failures})
        for reason in reasons[:_MAX_REPORTED_PROBLEMS]:
            yield Problem(Condition.POLLING, f"Polling {self.name} is incomplete. {reason}")

    def stop(self) -> None:
        """Interrupt a running poll, and wait up to `_STOP_TIMEOUT_SECONDS` for it to end.

        Later calls do nothing. The next poller requests an interrupted series again.
        """
        if self._stop_event.is_set():
            return
        self._stop_event.set()
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while not self._poll_lock.acquire(timeout=_INTERRUPT_INTERVAL_SECONDS):
            if time.monotonic() > deadline:  # The poll is blocked outside the association.
                return
            self._client.interrupt()
        self._poll_lock.release()

    def _retrieve_recent_studies(self) -> list[_PollFailure]:
        """Retrieve the studies that are new or have changed, newest first. Return the failures."""
        today = date.today()
        result = search_by_date(self._client.find, DateRange(today - timedelta(days=1), today))
        failures = [_PollFailure(text) for text in (*result.truncation_errors, *result.notices)]
        studies = set(result.studies.values())
        self._completed_studies &= studies
        pending_studies = sorted(
            studies - self._completed_studies,
            key=lambda study: study.chronological_key,
            reverse=True,
        )
        for outcome in self._retriever.retrieve_studies(pending_studies, self._stop_event):
            study = outcome.study
            if outcome.image_count:
                log.info("retrieved", source=self.name, study=study.uid, images=outcome.image_count)
            if outcome.state is RetrievalState.FAILED:
                failures.append(_PollFailure(outcome.failure_reason or "", study.uid))
            elif study.instance_count:  # Without a count, a later change could not be detected.
                self._completed_studies.add(study)
        return failures

    def _update_failures(self, failures: list[_PollFailure]) -> None:
        """Replace the current failures. Log each new failure, and the recovery if none remains."""
        for failure in failures:
            if failure not in self._current_failures:
                study_field = {"study": failure.study_uid} if failure.study_uid else {}
                log.warning(
                    "poll incomplete", source=self.name, **study_field, reason=failure.reason
                )
        if self._current_failures and not failures:
            log.info("polling works again", source=self.name)
        self._current_failures = set(failures)
