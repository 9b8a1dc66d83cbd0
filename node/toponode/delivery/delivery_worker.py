"""Sends the due reports to one destination, and records the outcome of each attempt.

Each destination has its own delivery worker, so that a slow destination delays no other. If
several nodes share a database, the worker that holds the destination's leader lock sends, and the
others are on standby. The role, the audit actor and the lock call a delivery worker "courier".
"""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import structlog
from pynetdicom import evt

from toponode.delivery import commitment, timing
from toponode.delivery.clients import create_client
from toponode.delivery.commitment_requester import CommitmentRequester
from toponode.delivery.cstore import CStoreClient
from toponode.delivery.deidentified_images import iter_deidentified_topograms
from toponode.delivery.reachability_monitor import ReachabilityMonitor
from toponode.delivery.routing import MANUAL_REMOVAL_REMEDY, check_retraction, get_withhold_reason
from toponode.dimse.errors import PeerError, RefusedError, UnreachableError
from toponode.settings.schema import Destination, DicomDestination
from toponode.system.backoff import compute_backoff_delay
from toponode.system.clock_monitor import ClockMonitor
from toponode.system.health_conditions import Condition, Problem
from toponode.system.redaction import describe_error
from toponode_db.backends.base import Topic
from toponode_db.database import Database
from toponode_db.errors import CorruptBlobError, StorageError
from toponode_db.queue import delivery_attempts, storage_commitment, study_review
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import DeliveryState, DueDelivery
from toponode_db.report_kind import ReportKind
from toponode_model.errors import ImageError

log = structlog.get_logger()

_POLL_INTERVAL_SECONDS = 30.0  # The fallback for a missed database notification.
_STANDBY_POLL_INTERVAL_SECONDS = 2.0  # Between attempts to acquire the leader lock.
_LEADER_LOCK_TIMEOUT_SECONDS = 300.0  # A hung worker loses its lock after this time.
_STEP_TIMEOUT_SECONDS = 50.0  # Exceeds the sum of the connect and response timeouts.
_ERROR_DELAY_SECONDS = 2.0  # After an unexpected exception or a database error.
# A deferral is an attempt that ends in a TransientError. Sending is throttled after more than this
# many deferrals without a success.
_MAX_UNTHROTTLED_DEFERRAL_COUNT = 10
_THROTTLE_DELAY_SECONDS = 0.5

_REBUILD_REMEDY = "To rebuild the report, run `toponode queue retry --reclassify --deliver JOB_ID`."


class DeliveryWorker(threading.Thread):
    """The thread that sends the reports and the storage commitment requests of one destination."""

    def __init__(
        self,
        destination: Destination,
        ae_title: str,
        database: Database,
        clock_monitor: ClockMonitor | None = None,
    ) -> None:
        super().__init__(name=f"courier {destination.name}", daemon=True)
        self._destination = destination
        self._database = database
        self._clock_monitor = clock_monitor or ClockMonitor()
        self._log = log.bind(destination=destination.name)

        commitment_handler = (
            evt.EVT_N_EVENT_REPORT,
            commitment.handle_commitment_result,
            [database],
        )
        self._client = create_client(destination, ae_title, [commitment_handler])
        self._reachability_monitor = ReachabilityMonitor(destination, ae_title, database)
        self._commitment_requester: CommitmentRequester | None = None
        if isinstance(destination, DicomDestination) and destination.commitment:
            assert isinstance(self._client, CStoreClient)
            self._commitment_requester = CommitmentRequester(
                destination.name, self._client, database, self._clock_monitor
            )

        self._wakeup = database.backend.create_wakeup(Topic.DELIVERIES)
        self._leader_lock = database.backend.create_lock(
            f"courier {destination.name}", _LEADER_LOCK_TIMEOUT_SECONDS
        )
        self._is_leader = False
        self._stop_event = threading.Event()

        self._connect_failure_count = 0  # Consecutive attempts that found the destination down.
        self._deferral_count = 0  # Reports that were deferred since the last success.
        self._commitment_batch_size = 0  # Reports sent since the last check for due commitment.
        self._retry_delay_seconds = 0.0  # Set by a failed attempt; delays the next step.
        self._preconnect_kind: ReportKind | None = None  # The last kind sent, until _preconnect().
        # The set ID and queue time of the last delivery whose topograms were sent.
        self._last_topogram_batch: tuple[int, datetime] | None = None
        self._step_start_time: float | None = None  # From time.monotonic().
        self._error_description: str | None = None  # Set if the last step raised an exception.

    def run(self) -> None:
        """Send the due reports and commitment requests until `stop` is called."""
        while not self._stop_event.wait(self._retry_delay_seconds):
            try:
                self._step_start_time = time.monotonic()
                idle_seconds = self._run_step()
                self._step_start_time = None
                self._error_description = None
                self._wait_for_work(idle_seconds)
            except Exception as error:  # The delivery remains pending, and is retried.
                description = describe_error(error)
                if description != self._error_description:
                    self._log.error("courier paused", reason=description)
                self._error_description = description
                self._retry_delay_seconds = _ERROR_DELAY_SECONDS
        self._client.close()

    def run_until_idle(self) -> None:
        """Run all due steps on the caller's thread, and then release the association.

        This replaces `start` for a caller that controls the order of events. It also returns when
        a failed attempt requires a retry delay.
        """
        while True:
            idle_seconds = self._run_step()
            if idle_seconds or self._retry_delay_seconds:
                break
        self._client.close()

    def stop(self) -> None:
        """Make the thread exit after its current step, without waiting for it."""
        self._stop_event.set()
        self._wakeup.notify()

    def close(self) -> None:
        """Stop the thread, let the report in flight finish, and release the resources."""
        self.stop()
        if self.ident:
            self.join(_STEP_TIMEOUT_SECONDS)
        if self.is_alive():  # The thread is hung, and still uses the resources.
            return
        self._client.close()
        self._wakeup.close()
        self._leader_lock.close()

    def iter_problems(self) -> Iterator[Problem]:
        """Yield a health problem if the last step raised an exception or the thread is hung."""
        start_time = self._step_start_time
        if self._error_description:
            cause = self._error_description
        elif start_time and time.monotonic() - start_time > _STEP_TIMEOUT_SECONDS:
            cause = f"The delivery worker has hung for over {_STEP_TIMEOUT_SECONDS:g} s. "
            cause += "Restart the node."
        else:
            return
        message = f"Reports cannot be sent to {self._destination.name}. {cause}"
        yield Problem(Condition.REPORTS_STUCK, message)

    def probe_if_due(self) -> None:
        """Probe an idle destination. A scheduler thread calls this periodically.

        No probe is sent while deliveries fail to connect, because those errors are more specific.
        """
        if self._is_leader and self._connect_failure_count == 0:
            self._reachability_monitor.probe_if_due()

    def _wait_for_work(self, idle_seconds: float) -> None:
        """Wait for a notification or `idle_seconds`, and release an association that stays idle."""
        max_seconds = _POLL_INTERVAL_SECONDS
        if self._client.is_open:
            max_seconds = timing.ASSOCIATION_IDLE_TIMEOUT_SECONDS
        if idle_seconds and not self._wakeup.wait(min(idle_seconds, max_seconds)):
            self._client.close()

    def _run_step(self) -> float:
        """Perform one due task and return 0, or return the seconds until a task will be due."""
        name = self._destination.name
        self._retry_delay_seconds = 0
        self._is_leader = self._leader_lock.try_acquire()
        if not self._is_leader:
            self._client.close()
            self._reachability_monitor.clear_cached_state()
            return _STANDBY_POLL_INTERVAL_SECONDS

        # Reports take precedence over commitment requests until a full batch has been sent.
        delivery = delivery_attempts.find_due_delivery(self._database, name)
        if delivery and self._commitment_batch_size < storage_commitment.MAX_REPORTS_PER_REQUEST:
            self._attempt_delivery(delivery)
            return 0

        self._commitment_batch_size = 0
        self._connect_failure_count = 0
        commitment_due_at = storage_commitment.find_next_due_time(self._database, name)
        now = self._database.get_current_time()
        if commitment_due_at:
            if self._commitment_requester is None:  # The `commitment` setting was turned off.
                storage_commitment.cancel_requests(self._database, name)
                return 0
            if commitment_due_at <= now:
                self._commitment_requester.send_due_request()
                return 0
        if delivery:
            return 0

        self._preconnect()
        due_times = delivery_attempts.find_next_due_time(self._database, name), commitment_due_at
        delays = [(due_at - now).total_seconds() for due_at in due_times if due_at]
        return max(0, min(delays, default=_POLL_INTERVAL_SECONDS))

    def _preconnect(self) -> None:
        """Open the association while reports are being built, to reduce their delivery latency.

        This happens at most once after a sent report, so a destination that the new reports are
        not routed to gets at most one needless association.
        """
        kind = self._preconnect_kind
        if not kind or self._client.is_open or not study_review.is_any_study_leased(self._database):
            return
        self._preconnect_kind = None
        try:
            self._client.connect(kind)
        except UnreachableError as error:
            # Otherwise a hung destination would be reported only after a second timeout.
            self._reachability_monitor.record_failure(str(error))
        except PeerError:  # The report's own attempt records this error.
            pass

    def _attempt_delivery(self, delivery: DueDelivery) -> None:
        """Send a due report if the routing rules still allow it, and record the outcome."""
        destination = self._destination
        # The settings may have changed since the delivery was planned.
        if reason := get_withhold_reason(destination, delivery.kind, delivery.routing_context):
            self._record_attempt(delivery, DeliveryState.WITHHELD, reason)
            return
        if delivery.kind.is_withdrawal_notice and delivery_attempts.defer_behind_rejection_notes(
            self._database, delivery, destination.name
        ):
            return
        if reason := check_retraction(destination, delivery.kind):
            self._record_attempt(delivery, DeliveryState.FAILED, reason)
            return
        try:
            is_sent = self._send_report(delivery)
        except (CorruptBlobError, ImageError) as error:
            remedy = MANUAL_REMOVAL_REMEDY if delivery.kind.is_retraction else _REBUILD_REMEDY
            reason = create_reason(ReasonCode.DAMAGED, error, remedy=remedy)
            self._record_attempt(delivery, DeliveryState.FAILED, reason)
        except PeerError as error:
            self._handle_peer_error(delivery, error)
        else:
            if is_sent:
                self._handle_success(delivery)

    def _send_report(self, delivery: DueDelivery) -> bool:
        """Send the report. Return False if it was erased or withheld in the meantime."""
        base_kind = delivery.kind.base_kind
        # Connect first, so that a report is not marked as offered to a destination that is down.
        self._client.connect(base_kind)
        report = delivery_attempts.load_due_report(self._database, delivery)
        if report is None or not delivery_attempts.mark_send_started(self._database, delivery):
            return False
        if delivery.kind.is_deidentified and not delivery.kind.is_retraction:
            self._send_deidentified_topograms(delivery)
        self._client.send(replace(report, kind=base_kind))
        return True

    def _send_deidentified_topograms(self, delivery: DueDelivery) -> None:
        """Send the topograms that a report references, once for both the SR and the capture."""
        batch = delivery.set_id, delivery.queued_at
        if batch == self._last_topogram_batch:
            return
        for topogram in iter_deidentified_topograms(self._database, delivery.set_id):
            self._client.send(topogram)
        self._last_topogram_batch = batch

    def _handle_success(self, delivery: DueDelivery) -> None:
        self._record_attempt(delivery, DeliveryState.SENT)
        self._reachability_monitor.record_success()
        self._preconnect_kind = delivery.kind.base_kind
        self._connect_failure_count = 0
        self._deferral_count = 0
        if self._commitment_requester:
            self._commitment_batch_size += 1

    def _handle_peer_error(self, delivery: DueDelivery, error: PeerError) -> None:
        """Fail the delivery if it was refused or has timed out; otherwise leave it pending."""
        now = self._database.get_current_time()
        if not isinstance(error, UnreachableError):
            self._connect_failure_count = 0
        pending_duration = now - self._clock_monitor.get_forward_skew(now) - delivery.queued_at
        if isinstance(error, RefusedError):
            reason = create_reason(ReasonCode.REFUSED, error)
            self._record_attempt(delivery, DeliveryState.FAILED, reason, error.comment)
        elif pending_duration > timing.DELIVERY_TIMEOUT:
            reason = create_reason(ReasonCode.TIMED_OUT, error, days=timing.DELIVERY_TIMEOUT.days)
            self._record_attempt(delivery, DeliveryState.FAILED, reason, error.comment)
        elif isinstance(error, UnreachableError):
            self._handle_outage(delivery, create_reason(ReasonCode.UNREACHABLE, error))
        else:
            reason = create_reason(ReasonCode.DEFERRED, error)
            self._record_attempt(delivery, DeliveryState.PENDING, reason, error.comment)
            self._deferral_count += 1
            if self._deferral_count > _MAX_UNTHROTTLED_DEFERRAL_COUNT:
                self._retry_delay_seconds = _THROTTLE_DELAY_SECONDS

    def _handle_outage(self, delivery: DueDelivery, reason: Reason) -> None:
        """Delay the whole worker, because an unreachable destination affects every report.

        All pending deliveries get `reason` and remain due, without an attempt of their own.
        """
        self._connect_failure_count += 1
        self._reachability_monitor.record_failure(reason.text)
        delivery_attempts.record_attempt(self._database, delivery, DeliveryState.PENDING, reason)
        delivery_attempts.set_pending_reason(self._database, self._destination.name, reason)
        delay = compute_backoff_delay(
            self._connect_failure_count, timing.MAX_RECONNECT_DELAY_SECONDS
        )
        self._retry_delay_seconds = delay.total_seconds()

    def _record_attempt(
        self,
        delivery: DueDelivery,
        state: DeliveryState,
        reason: Reason | None = None,
        peer_comment: str = "",
    ) -> None:
        """Store and log an attempt's outcome, retrying the write until it succeeds.

        Without the retries, the report would be sent repeatedly for as long as the disk is full.
        """
        retry_delay = compute_backoff_delay(
            delivery.attempts + 1, timing.MAX_REPORT_RETRY_DELAY_SECONDS
        )
        while True:
            try:
                delivery_attempts.record_attempt(
                    self._database,
                    delivery,
                    state,
                    reason,
                    retry_delay,
                    peer_comment,
                    request_commitment=self._commitment_requester is not None,
                )
                break
            except StorageError as error:
                self._log.error("courier paused", reason=str(error))
                if self._stop_event.wait(_ERROR_DELAY_SECONDS):
                    return
        delivery_log = self._log.bind(jobs=list(delivery.job_ids), report=str(delivery.kind))
        if reason is None:
            delivery_log.info(f"report {state}")
        # A report that remains pending is logged only on attempts 1, 2, 3, 5, 9, 17 and so on.
        elif state is not DeliveryState.PENDING or _is_zero_or_power_of_two(delivery.attempts):
            delivery_log.warning(f"report {state}", reason=reason.text)


def _is_zero_or_power_of_two(number: int) -> bool:
    return number.bit_count() <= 1
