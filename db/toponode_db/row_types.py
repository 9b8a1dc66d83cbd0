"""Typed table rows, which the queue loads and passes to the functions in `toponode_db.rules`."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from toponode_db.reasons import ReasonCode
from toponode_db.records import (
    CLOSED_STATUSES,
    Conflict,
    DeliveryState,
    DisputeStatus,
    IdentityStatus,
    JobState,
    ReportSetState,
    Study,
)
from toponode_db.report_kind import ReportKind


@dataclass(frozen=True, kw_only=True, slots=True)
class StudyRow:
    """A row of the table `studies`: one Study Instance UID under one patient."""

    id: int
    study: Study
    topogram_count: int
    repeat_count: int
    other_object_count: int
    last_seen_at: datetime
    # The digests of the patient details from before each correction.
    former_detail_digests: frozenset[str]
    merged_into: int | None  # The ID of the study that survived a merge with this one.
    version: int
    due_at: datetime | None  # When a worker must next review the study's reports.
    # When the wait for a topogram in a second patient position began. None if it is waived.
    wait_from: datetime | None
    attempt_count: int
    lease_holder: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class JobRow:
    """A row of the table `jobs`. Unlike a `Job`, it has no results, reports or disputes."""

    id: int
    study_id: int
    study: Study
    state: JobState
    reason_code: str | None
    identity_status: IdentityStatus
    needs_approval: ReasonCode | None
    sop_instance_uid: str
    scanner: str
    pixel_digest: str | None  # None until the image has been decoded.
    has_identifying_pixels: bool | None  # None if it is unknown.
    blob_id: int | None  # None once retention has removed the image.
    repeat_count: int
    repeated_by: tuple[str, ...]  # The other senders of the identical image.
    lease_token: str | None

    @property
    def is_closed(self) -> bool:
        """Whether the job is retracted or merged, which is final."""
        return self.identity_status in CLOSED_STATUSES


class Party(NamedTuple):
    """One party to a dispute: a job, or a whole study if `job_id` is None."""

    study_id: int
    job_id: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class DisputeRow:
    """A row of the table `disputes`. Each dispute has two rows, one for each party."""

    id: int
    party: Party
    other_party: Party
    conflict: Conflict
    status: DisputeStatus  # The status of `party`.
    came_later: bool  # Whether `party` arrived after `other_party`.


@dataclass(frozen=True, kw_only=True, slots=True)
class DeliveryRow:
    """A row of the table `deliveries`, with the kind of its report."""

    id: int
    destination: str
    kind: ReportKind
    state: DeliveryState
    reason_code: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class StudyDeliveryRow:
    """The delivery of any of a study's reports, with the report set that contains the report."""

    destination: str
    kind: ReportKind
    state: DeliveryState
    reason_code: str | None
    is_offered: bool  # Sending has started at least once, so the destination may hold the report.
    is_barred: bool  # It was withheld from a clinical destination, and no operator has cleared it.
    set_id: int
    set_state: ReportSetState


@dataclass(frozen=True, kw_only=True, slots=True)
class RoutingJobRow:
    """The columns of a job that affect the routing of one of its study's report sets."""

    id: int
    state: JobState
    senders: frozenset[str]  # Every sender from which the image has arrived.
    identity_status: IdentityStatus
    needs_approval: ReasonCode | None
    pixel_digest: str | None
    received_at: datetime
    is_covered: bool  # Whether the report set covers this job.
