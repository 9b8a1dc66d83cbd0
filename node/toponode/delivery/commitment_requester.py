"""Requests storage commitment for the reports that were sent to one destination."""

from datetime import timedelta

import structlog
from pydicom.uid import generate_uid

from toponode.delivery import timing
from toponode.delivery.cstore import CStoreClient
from toponode.dimse.errors import PeerError
from toponode.system.backoff import compute_backoff_delay
from toponode.system.clock_monitor import ClockMonitor
from toponode_db.database import Database
from toponode_db.queue import storage_commitment

log = structlog.get_logger()


class CommitmentRequester:
    """Sends storage commitment requests in batches, on the delivery worker's association.

    The results arrive later, and the `commitment` module records them.
    """

    def __init__(
        self,
        destination_name: str,
        client: CStoreClient,
        database: Database,
        clock_monitor: ClockMonitor,
    ) -> None:
        self._destination_name = destination_name
        self._client = client
        self._database = database
        self._clock_monitor = clock_monitor
        self._last_failure_reason: str | None = None  # A repeated failure is logged only once.

    def send_due_request(self) -> None:
        """Request commitment for one batch of due reports, and record whether it was accepted."""
        transaction_uid = generate_uid(prefix=None)
        # A forward clock step must not make reports time out.
        forward_skew = self._clock_monitor.get_forward_skew(self._database.get_current_time())
        references = storage_commitment.begin_request(
            self._database,
            self._destination_name,
            transaction_uid,
            _compute_retry_delay,
            timing.DELIVERY_TIMEOUT + forward_skew,
        )
        if not references:
            return
        try:
            self._client.request_commitment(transaction_uid, references)
        except PeerError as error:
            self._record_failure(transaction_uid, str(error))
        else:
            self._last_failure_reason = None
            storage_commitment.record_request_accepted(
                self._database, self._destination_name, transaction_uid
            )

    def _record_failure(self, transaction_uid: str, reason: str) -> None:
        if reason != self._last_failure_reason:
            log.warning("commitment not asked", destination=self._destination_name, reason=reason)
        self._last_failure_reason = reason
        retry_delay = _compute_retry_delay(request_count=1)
        storage_commitment.record_request_failure(
            self._database, transaction_uid, reason, retry_delay
        )


def _compute_retry_delay(request_count: int) -> timedelta:
    """Return how long to wait for a result after a report's `request_count`-th request."""
    initial_seconds = timing.INITIAL_COMMITMENT_DELAY_SECONDS
    max_factor = timing.MAX_COMMITMENT_DELAY_SECONDS / initial_seconds
    return initial_seconds * compute_backoff_delay(request_count, max_factor)
