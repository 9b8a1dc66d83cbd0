"""The values that the database package accepts from its callers and returns to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Any

from toponode_db.patient_identity import PatientIdentifier
from toponode_db.reasons import Reason, ReasonCode
from toponode_db.report_kind import ReportKind

WITHDRAWAL_HEADLINE = "Result withdrawn"
TEST_PATIENT_ID = "TOPONODE-TEST"  # The patient of the node's own test objects.


class JobState(StrEnum):
    """The processing state of one received topogram."""

    HELD = "held"  # It is not classified until an operator releases it.
    SKIPPED = "skipped"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


class DeliveryState(StrEnum):
    """The state of one report's delivery to one destination."""

    PENDING = "pending"
    SENT = "sent"
    COMMITTED = "committed"  # The destination has confirmed it by storage commitment.
    WITHHELD = "withheld"  # A routing rule forbids sending it.
    FAILED = "failed"


class IdentityStatus(StrEnum):
    """Whether a job's image is known to belong to the patient whom it names."""

    UNQUESTIONED = "unquestioned"
    DISPUTED = "disputed"  # Another patient or image claims its study, its UID or its pixels.
    VOUCHED = "vouched"  # An operator has reviewed the dispute and confirmed this party.
    RETRACTED = "retracted"  # An operator has retracted the job.
    MERGED = "merged"  # Its patient was merged into one whose study has another UID.


class ReportSetState(StrEnum):
    """Whether a report set still states its study's result."""

    CURRENT = "current"
    REPLACED = "replaced"
    WITHDRAWN = "withdrawn"  # It covers a retracted job.
    WITHDRAWAL_NOTICE = "withdrawal_notice"  # It has no result, and says "Result withdrawn".


class Conflict(StrEnum):
    """The cause of a dispute."""

    STUDY_UID = "study_uid"  # One Study Instance UID arrived under two patients.
    IMAGE_UID = "image_uid"  # One SOP Instance UID arrived under two patients.
    PIXELS = "pixels"  # The same pixels arrived under two patients.
    OTHER_PIXELS = "other_pixels"  # One SOP Instance UID arrived with different pixels.
    RETURN = "return"  # A retracted image arrived again.

    def format_description(self, other_job_ids: Sequence[int]) -> str:
        """Return a sentence that describes this conflict with the party that has these jobs."""
        other_party = (
            f"Job {other_job_ids[0]}" if other_job_ids else "An object that is not a topogram"
        )
        return _CONFLICT_TEMPLATES[self].format(other_party=other_party)


_CONFLICT_TEMPLATES = {
    Conflict.STUDY_UID: "{other_party} has the same Study Instance UID under another patient.",
    Conflict.IMAGE_UID: "{other_party} has the same SOP Instance UID under another patient.",
    Conflict.PIXELS: "{other_party} has the same pixels under another patient.",
    Conflict.OTHER_PIXELS: "{other_party} has the same SOP Instance UID with other pixels.",
    Conflict.RETURN: "{other_party} is the same image, and has been retracted.",
}


class DisputeStatus(StrEnum):
    """The status of one party to a dispute."""

    OPEN = "open"  # No operator has confirmed or retracted this party.
    VOUCHED = "vouched"  # An operator has confirmed this party.
    UPHELD = "upheld"  # The other party has been retracted.
    RETRACTED = "retracted"


class ResultKind(StrEnum):
    """The role of a stored classification result."""

    PRIMARY = "primary"
    SHADOW = "shadow"
    SUPERSEDED = "superseded"  # The job has been classified again since.


class DeidentifiedCopies(Enum):
    """Whether a report set has de-identified copies of its reports."""

    NOT_REQUESTED = auto()  # No destination had `deidentify` set when the reports were built.
    IMPOSSIBLE = auto()  # An image has burned-in text.
    AVAILABLE = auto()


ACTIVE_JOB_STATES = (JobState.QUEUED, JobState.RUNNING)
DELIVERED_STATES = (DeliveryState.SENT, DeliveryState.COMMITTED)
# A withheld delivery counts as neither delivered nor unsent.
UNSENT_STATES = (DeliveryState.PENDING, DeliveryState.FAILED)
TRUSTED_STATUSES = (IdentityStatus.UNQUESTIONED, IdentityStatus.VOUCHED)
# A job with one of these identity statuses is closed: its status is final, and it has no result.
CLOSED_STATUSES = (IdentityStatus.RETRACTED, IdentityStatus.MERGED)


@dataclass(frozen=True)
class Study:
    """The patient and study attributes of a received object, and the name of its sender."""

    sender: str
    study_instance_uid: str = ""
    patient_id: str = ""
    issuer_of_patient_id: str = ""
    patient_name: str = ""
    accession_number: str = ""
    study_date: str = ""
    study_description: str = ""

    @property
    def patient_identifier(self) -> PatientIdentifier:
        """The Patient ID together with its issuer."""
        return PatientIdentifier(self.patient_id, self.issuer_of_patient_id)

    def has_patient_identifier(self, identifier: str) -> bool:
        """Return True if `identifier`, a Patient ID or ID^^^ISSUER, names this study's patient."""
        return self.patient_identifier.matches(identifier)

    def has_same_patient(self, other: Study) -> bool:
        """Return True if `other` belongs to the same patient.

        Patient IDs decide, because a name may be corrected. An empty issuer matches any issuer.
        The names are compared only if neither study has a Patient ID.
        """
        if self.patient_id != other.patient_id:
            return False
        known_issuers = {self.issuer_of_patient_id, other.issuer_of_patient_id} - {""}
        if len(known_issuers) > 1:
            return False
        if self.patient_id:
            return True
        name = self.patient_name.casefold().rstrip("^ ")
        return name == other.patient_name.casefold().rstrip("^ ")


@dataclass(frozen=True)
class Arrival:
    """A topogram that intake has received."""

    study: Study
    sop_instance_uid: str
    scanner: str
    image: bytes  # A DICOM file.
    digest: str  # The SHA-256 digest of the data set, without the file meta information.


@dataclass(frozen=True)
class Result:
    """The classification of one topogram by one bundle."""

    verdict: str
    reason: str | None  # Why the topogram was not assessed.
    size: str | None
    probabilities: dict[str, float] | None
    distance: float | None  # The out-of-distribution distance.
    image_label: str  # The patient position and the time, by which reports name the image.
    bundle: str
    bundle_checksum: str
    graph_checksum: str
    runtime: str
    validated: bool  # Whether the bundle is validated for this image's scanner.
    position: str | None = None  # Supine, prone, or left or right decubitus.
    attention: dict[str, Any] | None = None  # The attention map of a positive result.
    is_partial: bool = False  # Part of the colon was outside the scan, or was not examined.
    fingerprint: str = ""  # Identifies the bundle and its validation claims at that time.


@dataclass(frozen=True)
class Pixels:
    """The properties of an image that are known only after decoding."""

    digest: str
    view: str
    # Whether the pixels identify a patient. Those of a blank image or a de-identified copy do not.
    is_identifying: bool


@dataclass(frozen=True)
class Report:
    """A DICOM file that the node has built, with its identifying UIDs."""

    kind: ReportKind
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str
    data: bytes


@dataclass(frozen=True)
class Pseudonyms:
    """The identifiers of a report set's de-identified copies.

    They are stored, so that later corrections and retention do not change them.
    """

    patient_id: str
    study_instance_uid: str
    study_date: str
    # Incremented after each rejection note, because an archive may refuse a rejected UID.
    generation: int
    # The job ID, the SOP Instance UID and the Series Instance UID of each topogram.
    topograms: Sequence[tuple[int, str, str]]


@dataclass(frozen=True)
class ReportSet:
    """One revision of a study's result, which an SR and a Secondary Capture state."""

    id: int
    number: int  # The revision number within the study, from 1. It is 0 for a legacy set.
    state: ReportSetState
    verdict: str
    size: str | None
    is_incomplete: bool
    headline: str
    is_outdated: bool  # The patient details have been corrected since the reports were built.
    pseudonyms: Pseudonyms | None = None

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1.0 built the set, for one image instead of a whole study."""
        return self.number == 0

    @property
    def coded_result(self) -> str:
        """The verdict, or "incomplete" if it is negative and the study was not fully assessed."""
        return "incomplete" if self.is_incomplete else self.verdict


@dataclass(frozen=True)
class RoutingContext:
    """The properties of a report set that decide where it goes and whether it may be sent."""

    senders: frozenset[str]
    patient_id: str
    validated: bool
    state: ReportSetState = ReportSetState.CURRENT
    # The statuses of the jobs that the reports describe.
    identity_statuses: frozenset[IdentityStatus] = frozenset()
    needs_approval: ReasonCode | None = None
    is_outdated: bool = False
    # Release 0.1.0 built the reports, so they may include any model's verdict on another image.
    may_quote: bool = False
    deidentified_copies: DeidentifiedCopies = DeidentifiedCopies.NOT_REQUESTED
    # The study's destinations that have no barred delivery, or None if no delivery is barred. If
    # set, reports that are unvalidated or have no Patient ID may go only to these destinations.
    cleared_for: frozenset[str] | None = None
    # Each destination and kind for which a later revision supersedes this report set.
    superseded_routes: frozenset[tuple[str, ReportKind]] = frozenset()


@dataclass(frozen=True)
class Route:
    """The decision to send one kind of report to one destination, or to withhold it."""

    destination: str
    report: ReportKind
    withheld: Reason | None = None  # Why the report must not be sent.


# Applies the node's destination settings to a report set, inside a database transaction.
type Router = Callable[[RoutingContext], Sequence[Route]]


@dataclass(frozen=True)
class Delivery:
    """The delivery of one report to one destination."""

    id: int
    destination: str
    report: ReportKind
    sop_instance_uid: str
    state: DeliveryState
    reason: str | None
    reason_code: str | None
    attempts: int
    updated_at: datetime


@dataclass(frozen=True)
class Dispute:
    """A dispute from the point of view of one party."""

    conflict: Conflict
    status: DisputeStatus
    other_study: Study
    other_study_id: int
    other_status: DisputeStatus
    # The other party's jobs that are neither retracted nor merged. Empty if it has no topogram.
    other_job_ids: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """One received topogram, with its results, reports, deliveries and disputes."""

    id: int
    state: JobState
    reason: str | None
    reason_code: str | None
    study: Study
    study_id: int
    sop_instance_uid: str
    scanner: str
    identity_status: IdentityStatus
    needs_approval: ReasonCode | None  # Why its reports need an operator's approval.
    has_image: bool  # False once retention has removed the image.
    pixel_digest: str | None
    view: str | None
    attempts: int
    repeats: int  # How many times the identical image was received again.
    received_at: datetime
    updated_at: datetime
    reports_due_at: datetime | None = None  # When the worker next reviews its study's reports.
    # The lowest ID among the study's jobs that are in a dispute in which both parties are open.
    undecided_job: int | None = None
    result: Result | None = None  # None for a retracted or merged job.
    shadow: Result | None = None
    reports: ReportSet | None = None  # The latest report set that covers the job.
    # The deliveries of `reports`, and of every rejection note and withdrawal notice for the job.
    deliveries: tuple[Delivery, ...] = ()
    disputes: tuple[Dispute, ...] = ()

    @property
    def counts_toward_study(self) -> bool:
        """Whether the job's result counts toward its study's result."""
        return self.state is JobState.DONE and self.identity_status in TRUSTED_STATUSES

    @property
    def is_verdict_unnecessary(self) -> bool:
        """Whether the job was skipped because its study does not need a verdict from it."""
        return self.state is JobState.SKIPPED and self.reason_code != ReasonCode.EXPIRED


@dataclass(frozen=True)
class Lease:
    """A worker's exclusive right to finish a job."""

    job_id: int
    attempt: int
    token: str


@dataclass(frozen=True)
class DueDelivery:
    """A pending delivery that is due, with what the delivery worker needs to check and send it."""

    delivery_id: int
    study_id: int
    set_id: int
    job_ids: tuple[int, ...]
    attempts: int
    queued_at: datetime
    received_at: datetime  # When the last image that the report covers was received.
    routing_context: RoutingContext
    report_id: int
    kind: ReportKind


@dataclass(frozen=True)
class OfferedReport:
    """A report that a destination may hold, because sending has started at least once."""

    job_id: int
    destination: str
    state: DeliveryState
    kind: ReportKind
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str


@dataclass(frozen=True)
class LoadedModel:
    """The bundle that the worker last loaded, which can differ from the settings file's."""

    bundle: str
    checksum: str
    fingerprint: str
    validated: bool
    directory: str
    since: datetime


@dataclass(frozen=True)
class DestinationState:
    """The outcome of the latest attempt to contact a destination."""

    name: str
    problem: str | None  # None while the destination is reachable.
    since: datetime
    checked_at: datetime


@dataclass(frozen=True)
class AuditEvent:
    """One entry of the hash-chained audit trail."""

    id: int
    at: datetime
    actor: str
    action: str
    job_id: int | None
    detail: str  # A JSON object, exactly as it was hashed.
    hash: str
