"""Handles each received instance: stores a topogram as a job, or counts and discards the rest."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import structlog
from pydicom import Dataset
from pydicom.uid import UID, CTImageStorage
from pynetdicom import evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode_file_meta

from toponode.dimse.pynetdicom_patches.dimse_provider import DataSetBuffer
from toponode.dimse.status_codes import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, SUCCESS
from toponode.intake.discard_counter import DiscardCounter
from toponode.intake.header_parser import (
    HeaderError,
    LimitError,
    build_summary_key,
    read_full_header,
    read_summary,
)
from toponode.intake.hold_policy import get_hold_reason, is_ambiguous_localizer, is_axial
from toponode.intake.refusals import RefusalKind, RefusalRecorder
from toponode.settings.schema import Sender, Settings
from toponode.study_attributes import get_truncated_text, read_study_attributes
from toponode.system.disk import is_disk_low
from toponode.system.health_conditions import Condition, Problem
from toponode.system.logging_setup import log_disputes
from toponode.system.redaction import describe_error
from toponode_db.database import Database
from toponode_db.errors import StorageError
from toponode_db.queue.enqueue import enqueue_arrival, probe_enqueue
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import Arrival, JobState, Study
from toponode_model.dicom import get_scanner_name, is_localizer

log = structlog.get_logger()

_MAX_PREFILTER_CACHE_SIZE = 100  # The cache has about one entry for each series.
_MAX_SCANNER_NAME_LENGTH = 128
_FILE_PREFIX = bytes(128) + b"DICM"  # The preamble and prefix of a DICOM file (PS3.10 7.1).


@dataclass(frozen=True)
class ReceivedInstance:
    """An instance as a C-STORE request delivered it."""

    sop_class_uid: UID
    sop_instance_uid: UID
    transfer_syntax: UID
    data: bytes  # The encoded data set, which is truncated if it exceeded the size limit.
    received_size: int  # The size of the data set before any truncation.

    @classmethod
    def from_event(cls, event: evt.Event) -> ReceivedInstance:
        """Return the instance in a C-STORE event."""
        request = event.request
        assert isinstance(request, C_STORE)
        assert isinstance(request.DataSet, DataSetBuffer)
        return cls(
            sop_class_uid=UID(request.AffectedSOPClassUID or ""),
            sop_instance_uid=UID(request.AffectedSOPInstanceUID or ""),
            transfer_syntax=event.context.transfer_syntax,
            data=request.DataSet.getvalue(),
            received_size=request.DataSet.received_size,
        )


class Receiver:
    """The storage service behind the listener, and behind a backfill's C-GET."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self.refusals = RefusalRecorder(database)
        self._discard_counter = DiscardCounter(database)
        self._prefilter_cache: dict[tuple[object, ...], Study] = {}
        self._storage_failure_reason: str | None = None
        self._last_failed_job: tuple[Arrival, JobState] | None = None  # For probing storage.

    def apply(self, settings: Settings) -> None:
        """Use `settings` for the instances that arrive from now on."""
        self._settings = settings

    def iter_problems(self) -> Iterator[Problem]:
        """Yield intake's health problems: failing storage, and refused senders."""
        if reason := self._storage_failure_reason:
            yield Problem(Condition.REFUSING, f"Topograms are being refused. {reason}")
        yield from self.refusals.iter_problems()

    def on_store(self, event: evt.Event, sender: Sender) -> int | Dataset:
        """Handle a C-STORE request from `sender`, and return the response's status."""
        response = Dataset()
        try:
            self.receive(sender, ReceivedInstance.from_event(event))
            return SUCCESS
        except LimitError as error:
            response.Status = CANNOT_UNDERSTAND
            response.ErrorComment = str(error)
            reason = f"{error} Send the scanner's original image."
            self.set_transfer_problem(sender, reason)
        except Exception as error:
            # Senders retry after this status, but may not after pynetdicom's default of 0xC211.
            response.Status = OUT_OF_RESOURCES
            response.ErrorComment = "Not stored. Send it again later."
            reason = describe_error(error)
            if not self._storage_failure_reason:
                log.error("cannot store topograms", reason=reason)
            self._storage_failure_reason = reason
        address = event.assoc.remote["address"]
        self.refusals.record_refusal(RefusalKind.IMAGE, sender.ae_title, address, reason)
        return response

    def receive(self, sender: Sender, instance: ReceivedInstance) -> None:
        """Store or discard `instance`. Once this returns, it is safe to respond with Success.

        Raise LimitError if a possible topogram exceeds a limit.
        """
        header = Dataset()
        try:
            header = read_summary(instance.data, instance.transfer_syntax)
            if _may_be_topogram(header):
                header = read_full_header(
                    instance.data, instance.transfer_syntax, instance.received_size
                )
                self._receive_possible_topogram(sender, instance, header)
            else:
                self._discard_instance(sender, header)
        except (HeaderError, LimitError) as error:
            self._receive_unreadable_instance(sender, instance, header, error)

    def prefilter_instance(
        self, sender: Sender, transfer_syntax: UID, first_bytes: bytes
    ) -> Callable[[], None] | None:
        """Return a callback that counts the instance, if `first_bytes` shows it is no topogram.

        Return None if the instance must be received in full. The fast discard path calls this.
        """
        summary_key = build_summary_key(first_bytes, transfer_syntax)
        if not summary_key:
            return None
        cache_key = sender.ae_title, summary_key
        study = self._prefilter_cache.get(cache_key)
        if not study:
            try:
                summary = read_summary(first_bytes, transfer_syntax)
                if _may_be_topogram(summary):
                    return None
            except HeaderError, LimitError:
                return None
            if len(self._prefilter_cache) > _MAX_PREFILTER_CACHE_SIZE:
                self._prefilter_cache.clear()
            study = self._prefilter_cache[cache_key] = read_study_attributes(
                summary, sender.ae_title
            )
        return partial(self._discard_counter.count_instance, study)

    def set_transfer_problem(self, sender: Sender, reason: str) -> None:
        """Report a health problem for `sender` until one of its topograms is stored."""
        self.refusals.set_problem(_get_transfer_problem_key(sender), sender.ae_title, reason)

    def probe_storage(self) -> None:
        """Clear the storage problem if the last refused topogram could now be stored.

        The probe stores nothing. Without it, the problem would last until the sender retries.
        """
        if not (failed_job := self._last_failed_job):
            return
        arrival, state = failed_job
        with contextlib.suppress(Exception):  # The failure is already being reported.
            self._check_disk_space()
            probe_enqueue(self._database, arrival, state, self._settings.limits.queued_jobs)
            self._clear_storage_failure()

    def flush_counts(self) -> None:
        """Write the buffered refusals and the counts of discarded instances."""
        self.refusals.flush()
        self._discard_counter.flush()

    def flush(self) -> None:
        """Write all buffered refusals and counts, before the receiver is discarded."""
        self.refusals.end_window()
        self.flush_counts()

    def _receive_possible_topogram(
        self, sender: Sender, instance: ReceivedInstance, header: Dataset
    ) -> None:
        if is_localizer(header):
            reason = get_hold_reason(header, sender, self._settings.colonography_patterns)
            state = JobState.HELD if reason else JobState.QUEUED
            self._store_job(sender, instance, header, state, reason)
        elif is_axial(header):
            self._discard_instance(sender, header)
        else:
            self._store_job(
                sender,
                instance,
                header,
                JobState.HELD,
                create_reason(ReasonCode.AMBIGUOUS_IMAGE_TYPE),
            )

    def _receive_unreadable_instance(
        self,
        sender: Sender,
        instance: ReceivedInstance,
        header: Dataset,
        error: HeaderError | LimitError,
    ) -> None:
        """Store a failed job if the instance may be a topogram. `header` is what could be read."""
        if instance.sop_class_uid != CTImageStorage and not is_localizer(header):
            self._discard_instance(sender, header)
            return
        if isinstance(error, LimitError):
            raise error
        if instance.received_size > len(instance.data):
            raise LimitError("The image is unreadable, and too large to store.") from error
        message = f"The CT image cannot be read: {error}. Send the scanner's original image."
        reason = create_reason(ReasonCode.UNREADABLE, message)
        self._store_job(sender, instance, header, JobState.FAILED, reason)

    def _discard_instance(self, sender: Sender, header: Dataset) -> None:
        self._discard_counter.count_instance(read_study_attributes(header, sender.ae_title))

    def _store_job(
        self,
        sender: Sender,
        instance: ReceivedInstance,
        header: Dataset,
        state: JobState,
        reason: Reason | None,
    ) -> None:
        """Commit `instance` and its job, and log the outcome."""
        arrival = _build_arrival(sender, instance, header)
        try:
            self._check_disk_space()
            max_queued_jobs = self._settings.limits.queued_jobs
            outcome = enqueue_arrival(self._database, arrival, state, reason, max_queued_jobs)
        except Exception:
            self._last_failed_job = arrival, state
            raise
        self._clear_storage_failure()
        self.refusals.clear_problem(_get_transfer_problem_key(sender))
        if not outcome:
            log.info(
                "topogram dropped",
                reason="The node itself created the image, or its patient has opted out.",
            )
            return
        job_log = log.bind(job=outcome.job_id, sender=sender.ae_title)
        if not outcome.state:
            job_log.info("repeat counted")
        elif reason and outcome.state is state:
            job_log.warning(f"job {state}", reason=reason.text)
        else:
            job_log.info(f"job {outcome.state}")
        log_disputes(outcome.disputed)

    def _check_disk_space(self) -> None:
        if is_disk_low(self._database):
            raise StorageError(
                f"The disk that holds {self._database.data_directory} is nearly full. "
                "Free some space."
            )

    def _clear_storage_failure(self) -> None:
        if self._storage_failure_reason:
            self._storage_failure_reason = None
            self._last_failed_job = None
            log.info("storing topograms again")


def _may_be_topogram(summary: Dataset) -> bool:
    """Return False if `summary` rules out a topogram. Raise HeaderError without a SOP class."""
    if "SOPClassUID" not in summary:
        raise HeaderError("the data set has no SOP Class UID")
    return is_localizer(summary) or is_ambiguous_localizer(summary)


def _build_arrival(sender: Sender, instance: ReceivedInstance, header: Dataset) -> Arrival:
    """Return the queue's input for `instance`, with the data set wrapped as a DICOM file."""
    file_meta = create_file_meta(
        sop_class_uid=instance.sop_class_uid,
        sop_instance_uid=instance.sop_instance_uid,
        transfer_syntax=instance.transfer_syntax,
    )
    return Arrival(
        read_study_attributes(header, sender.ae_title),
        sop_instance_uid=get_truncated_text(header, "SOPInstanceUID") or instance.sop_instance_uid,
        scanner=get_scanner_name(header)[:_MAX_SCANNER_NAME_LENGTH],
        image=b"".join((_FILE_PREFIX, encode_file_meta(file_meta), instance.data)),
        digest=hashlib.sha256(instance.data).hexdigest(),
    )


def _get_transfer_problem_key(sender: Sender) -> str:
    """Return the problem key for the transfers of `sender`.

    The key differs from the AE title, because an accepted association clears the problem that is
    keyed by the AE title.
    """
    return f"image {sender.ae_title}"
