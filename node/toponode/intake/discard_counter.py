"""Counts the discarded instances of each study, and writes the counts in batches."""

import contextlib
import threading
from collections import Counter

import structlog

from toponode.system.logging_setup import log_disputes
from toponode_db.database import Database
from toponode_db.errors import StorageError
from toponode_db.queue.enqueue import record_dropped_objects
from toponode_db.records import Study

log = structlog.get_logger()

_MAX_RECENT_STUDIES = 100


class DiscardCounter:
    """Buffers the counts in memory, because a commit for each slice would halve intake's speed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._unwritten_counts: Counter[Study] = Counter()
        self._recent_studies: set[Study] = set()

    def count_instance(self, study: Study) -> None:
        """Count one discarded instance of `study`.

        The first instance of a study is written at once, because its patient attributes may reveal
        that reports are about to be sent under the wrong patient.
        """
        with self._lock:
            self._unwritten_counts[study] += 1
            is_new_study = study not in self._recent_studies
            if len(self._recent_studies) > _MAX_RECENT_STUDIES:
                self._recent_studies.clear()
            self._recent_studies.add(study)
        if is_new_study:
            with contextlib.suppress(StorageError):  # The next flush retries.
                self.flush()

    def flush(self) -> None:
        """Write the buffered counts. On StorageError, they remain buffered."""
        with self._lock:
            counts, self._unwritten_counts = self._unwritten_counts, Counter()
        if not counts:
            return
        try:
            log_disputes(record_dropped_objects(self._database, counts))
        except StorageError:
            with self._lock:
                self._unwritten_counts.update(counts)
            raise
        log.info("other objects dropped", count=counts.total(), studies=len(counts))
