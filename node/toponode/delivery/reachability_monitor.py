"""Tracks whether one destination is up or down, for the health report and the log."""

import math
import time
from contextlib import closing

import structlog

from toponode.delivery import timing
from toponode.delivery.clients import create_client
from toponode.dimse.errors import PeerError
from toponode.settings.schema import Destination
from toponode_db.database import Database
from toponode_db.stats import reachability

log = structlog.get_logger()


class ReachabilityMonitor:
    """Records the outcome of each contact with a destination, and probes an idle destination."""

    def __init__(self, destination: Destination, ae_title: str, database: Database) -> None:
        self._destination = destination
        self._ae_title = ae_title
        self._database = database
        self._last_contact_time = -math.inf  # From time.monotonic(). Failed contacts count too.
        self._is_down: bool | None = None  # The last recorded state, or None if it is unknown.

    def probe_if_due(self) -> None:
        """Probe the destination if there has been no contact for one probe interval.

        The probe uses its own client, so it may run on another thread than the deliveries.
        """
        interval_seconds = (
            timing.OUTAGE_PROBE_INTERVAL_SECONDS if self._is_down else timing.PROBE_INTERVAL_SECONDS
        )
        if time.monotonic() - self._last_contact_time < interval_seconds:
            return
        try:
            with closing(create_client(self._destination, self._ae_title)) as client:
                client.probe()
        except PeerError as error:
            self.record_failure(str(error))
        else:
            self.record_success()

    def record_success(self) -> None:
        """Record that the destination is up. A repeated success causes no database write."""
        self._last_contact_time = time.monotonic()
        if self._is_down is False:
            return
        if reachability.record_outcome(self._database, self._destination.name, None):
            log.info("destination up", destination=self._destination.name)
        self._is_down = False

    def record_failure(self, reason: str) -> None:
        """Record that the destination is down, and log the start of an outage."""
        self._last_contact_time = time.monotonic()
        if reachability.record_outcome(self._database, self._destination.name, reason):
            log.warning("destination down", destination=self._destination.name, reason=reason)
        self._is_down = True

    def clear_cached_state(self) -> None:
        """Treat the recorded state as unknown, because another node may now change it."""
        self._is_down = None
