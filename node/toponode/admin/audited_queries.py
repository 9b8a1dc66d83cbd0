"""The queries that return patient data. Each records the access before it returns anything."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import NamedTuple, Protocol

from toponode.admin.audit_messages import ACTION_CATEGORIES
from toponode.admin.dispute_parties import DisputeParty, load_dispute_parties
from toponode_db import audit, feedback
from toponode_db.database import Database
from toponode_db.errors import NoSuchPatientError, StateError
from toponode_db.feedback import Feedback
from toponode_db.pagination import Page, PageCursor
from toponode_db.queue import job_queries, search, studies
from toponode_db.queue.search import JobFilter
from toponode_db.queue.studies import StudyCounts
from toponode_db.records import CLOSED_STATUSES, AuditEvent, Job, Report, ReportSetState
from toponode_db.stats import refusals
from toponode_db.stats.refusals import Refusal

NO_TOPOGRAM_MESSAGE = (
    "None of its objects is a CT localizer. Check that the sender also forwards that series."
)

_MAX_JOB_EVENT_COUNT = 500
# An actor in the audit trail is one of these prefixes, a colon and a name.
_ACTOR_PREFIXES = ("user", "as", "token", "cli", "sender")
# Dates are clamped to this range, in which conversion to local time cannot overflow.
_MIN_DATE = date(1971, 1, 1)
_MAX_DATE = date(9000, 1, 1)


class AccessLog(Protocol):
    """A function that records an access to patient data in the audit trail."""

    def __call__(
        self, action: str, resource: str, job_ids: Collection[int], **detail: object
    ) -> None:
        """Record that `resource`, which contains data of the jobs `job_ids`, was accessed.

        `action` is "viewed" or "exported".
        """


@dataclass(frozen=True, kw_only=True)
class JobDetail:
    """A job, with everything that its page and `queue show` display."""

    job: Job
    counts: StudyCounts
    related_jobs: list[Job]  # The study's other jobs, and the jobs that `job` is in dispute with.
    feedback: Feedback | None
    events: list[AuditEvent]


@dataclass(frozen=True, kw_only=True)
class EventFilter:
    """A filter for audit events, with the values as a user enters them."""

    patient: str | None = None  # A Patient ID, or ID^^^ISSUER.
    user: str | None = None
    action: str | None = None  # An action, or a category in `ACTION_CATEGORIES`.
    since: date | None = None
    until: date | None = None  # Inclusive.


class TimeRange(NamedTuple):
    """A half-open range of times. None means that the range is unbounded at that end."""

    since: datetime | None
    before: datetime | None


def build_time_range(first_day: date | None, last_day: date | None) -> TimeRange:
    """Return the range from the start of `first_day` to the end of `last_day`, in local time."""
    return TimeRange(
        since=_get_local_midnight(first_day) if first_day else None,
        before=_get_local_midnight(last_day) + timedelta(days=1) if last_day else None,
    )


def _get_local_midnight(day: date) -> datetime:
    return datetime.combine(min(max(day, _MIN_DATE), _MAX_DATE), time()).astimezone()


@dataclass(frozen=True)
class AuditedQueries:
    """Reads patient data from `database`, and passes each access to `record_access`."""

    database: Database
    record_access: AccessLog

    def load_job_page(self, job_filter: JobFilter, cursor: PageCursor) -> Page[Job]:
        """Return one page of the jobs that match `job_filter`, newest first."""
        page = search.load_job_page(self.database, job_filter, cursor)
        if page.items:
            self.record_access("viewed", "list", [job.id for job in page.items])
        return page

    def iter_jobs(self, job_filter: JobFilter) -> Iterator[Job]:
        """Yield every job that matches `job_filter`, oldest first."""
        for jobs in search.iter_job_batches(self.database, job_filter):
            self.record_access("exported", "list", [job.id for job in jobs])
            yield from jobs

    def load_job_detail(self, job_id: int) -> JobDetail:
        """Return a job with its study's counts, related jobs, feedback and audit events."""
        job = job_queries.get_job(self.database, job_id)
        events = audit.load_job_events(self.database, job_id, _MAX_JOB_EVENT_COUNT)
        self.record_access("viewed", "job", [job_id])
        if job.disputes:
            # The detail of a disputed job also names the conflicting patients.
            conflicting_job_ids = [
                other_job_id for dispute in job.disputes for other_job_id in dispute.other_job_ids
            ]
            study_uids = tuple(
                dispute.other_study.study_instance_uid
                for dispute in job.disputes
                if not dispute.other_job_ids
            )
            self.record_access("viewed", "dispute", conflicting_job_ids, studies=study_uids or None)
        return JobDetail(
            job=job,
            counts=studies.load_study_counts(self.database, job.study_id),
            related_jobs=job_queries.load_related_jobs(self.database, job),
            feedback=feedback.load_study_feedback(self.database, job.study),
            events=events,
        )

    def load_dispute_parties(
        self, job_id: int, formerly_conflicting_job_ids: Sequence[int] = ()
    ) -> list[DisputeParty]:
        """Return the parties to a job's disputes, with the job's own party first."""
        with self.database.read() as connection:
            parties = load_dispute_parties(connection, job_id, formerly_conflicting_job_ids)
        job_ids = [job.id for party in parties for job in party.jobs]
        study_uids = tuple(party.study.study_instance_uid for party in parties if not party.jobs)
        self.record_access("viewed", "dispute", job_ids, studies=study_uids or None)
        return parties

    def load_image(self, job_id: int, action: str = "exported") -> bytes:
        """Return a job's topogram as a DICOM file, and record the access as `action`."""
        job_queries.get_job(self.database, job_id)  # Raises NoSuchJobError for an unknown ID.
        dicom_file = job_queries.load_job_image(self.database, job_id)
        if not dicom_file:
            raise StateError(
                f"Retention has removed the image of job {job_id}. Retrieve it from the PACS."
            )
        self.record_access(action, "topogram", [job_id])
        return dicom_file

    def load_reports(
        self, job_id: int, action: str = "exported", kind: str | None = None
    ) -> list[Report]:
        """Return a job's reports, or only those of `kind`, and record the access as `action`."""
        job = job_queries.get_job(self.database, job_id)
        job_reports = job_queries.load_job_reports(self.database, job_id, kind)
        if not job_reports:
            raise StateError(f"Job {job_id} has no reports: {_get_missing_reports_reason(job)}.")
        self.record_access(action, kind or "reports", [job_id])
        return job_reports

    def load_dropped_study_page(
        self,
        search_text: str | None,
        cursor: PageCursor,
        matches: search.StudyMatches | None = None,
    ) -> Page[StudyCounts]:
        """Return one page of the studies that arrived without a topogram, newest first."""
        page = search.find_studies_without_topogram(self.database, search_text, cursor, matches)
        if page.items:
            study_uids = tuple(counts.study.study_instance_uid for counts in page.items)
            self.record_access("viewed", "studies", [], studies=study_uids)
        return page

    def load_refusal_page(self, search_text: str | None, cursor: PageCursor) -> Page[Refusal]:
        """Return one page of refusals. They contain no patient data, so nothing is recorded."""
        return refusals.load_refusal_page(self.database, (search_text or "").strip(), cursor)

    def load_feedback(self) -> list[tuple[int, Feedback]]:
        """Return the ID of each job whose study has feedback, with that feedback."""
        labeled_jobs = feedback.load_labeled_jobs(self.database)
        if labeled_jobs:
            self.record_access("exported", "feedback", [job_id for job_id, _ in labeled_jobs])
        return labeled_jobs

    def load_event_page(self, event_filter: EventFilter, cursor: PageCursor) -> Page[AuditEvent]:
        """Return one page of audit events, newest first.

        Events name no patient, so the access is recorded only if the filter selects a patient.
        """
        audit_filter = self._build_audit_filter(event_filter)
        page = audit.load_event_page(self.database, audit_filter, cursor)
        if audit_filter.patient:
            self._record_audit_trail_access("viewed", audit_filter)
        return page

    def export_events(
        self, event_filter: EventFilter, after_event_id: int = 0
    ) -> Iterator[AuditEvent]:
        """Record an export of the audit trail, and return the matching events, oldest first."""
        audit_filter = self._build_audit_filter(event_filter)
        # The Patient ID is omitted, because the audit trail must not contain one.
        criteria = {
            "user": event_filter.user,
            "action": event_filter.action,
            "since": event_filter.since,
            "until": event_filter.until,
        }
        used_criteria = {name: str(value) for name, value in criteria.items() if value}
        self._record_audit_trail_access("exported", audit_filter, only=used_criteria or None)
        return audit.iter_events(self.database, audit_filter, after_event_id)

    def find_closed_job_ids(self, events: Sequence[AuditEvent]) -> set[int]:
        """Return the IDs of the jobs in `events` that have since been retracted or merged."""
        with self.database.read() as connection:
            jobs = job_queries.load_jobs(
                connection, [event.job_id for event in events if event.job_id]
            )
        return {job.id for job in jobs if job.identity_status in CLOSED_STATUSES}

    def _record_audit_trail_access(
        self, action: str, audit_filter: audit.AuditFilter, **detail: object
    ) -> None:
        patient = audit_filter.patient
        job_ids = patient.job_ids if patient else []
        study_uids = tuple(patient.study_uids) if patient and not job_ids else None
        self.record_access(action, "audit trail", job_ids, studies=study_uids, **detail)

    def _build_audit_filter(self, event_filter: EventFilter) -> audit.AuditFilter:
        """Resolve the Patient ID, the user name and the action category of `event_filter`."""
        patient = None
        if patient_id := (event_filter.patient or "").strip():
            patient = audit.find_patient(self.database, patient_id)
            if not patient:
                raise NoSuchPatientError(
                    "No study here has that Patient ID. To find the ID, search the queue for the "
                    "patient's name."
                )
        action = event_filter.action
        time_range = build_time_range(event_filter.since, event_filter.until)
        return audit.AuditFilter(
            patient=patient,
            actors=_get_actor_names((event_filter.user or "").strip()),
            actions=ACTION_CATEGORIES.get(action, [action]) if action else [],
            since=time_range.since,
            before=time_range.before,
        )


def _get_actor_names(user_name: str) -> list[str]:
    """Return each value that an audit event's `actor` can have for `user_name`."""
    if not user_name:
        return []
    actors = {user_name}
    for prefix in _ACTOR_PREFIXES:
        actors |= {f"{prefix}:{user_name}", f"{prefix}:{user_name.lower()}"}
    return sorted(actors)


def _get_missing_reports_reason(job: Job) -> str:
    if not job.reports:
        return (
            "its study has not been reported on yet"
            if job.counts_toward_study
            else f"it is {job.state}"
        )
    if job.reports.state is ReportSetState.WITHDRAWN:
        return "they have been withdrawn"
    return "retention has removed them"
