"""The filters and pagination parameters of the lists, parsed from the query string."""

from datetime import date
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field, model_validator

from toponode.admin.accuracy import find_group_job_ids
from toponode.admin.audited_queries import EventFilter, build_time_range
from toponode.admin.drift import build_disagreement_filter
from toponode_db.database import Database
from toponode_db.pagination import PageCursor
from toponode_db.queue.search import JobFilter
from toponode_db.records import DeliveryState, IdentityStatus, JobState
from toponode_model.enums import Verdict

MISSING_FEEDBACK = "missing"  # The value of `feedback` that selects studies without feedback.

ShortText = Annotated[str, Field(max_length=256)]
RowId = Annotated[int, Field(ge=1, lt=2**63)]
PageSize = Annotated[int, Field(ge=1, le=1000)]


class PageQuery(BaseModel):
    """Selects one page of a list that is sorted by descending ID."""

    before: RowId | None = Field(None, description="For the next page: the last ID on this page")
    after: RowId | None = Field(
        None, description="For the previous page: the first ID on this page"
    )
    limit: PageSize = 100

    @model_validator(mode="before")
    @classmethod
    def _remove_empty_values(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        """Ignore empty parameters, which a form submits for each filter that is not set."""
        return {name: value for name, value in parameters.items() if value != ""}

    @property
    def cursor(self) -> PageCursor:
        """The position and size of the requested page."""
        return PageCursor(self.limit, self.before, self.after)

    @property
    def active_filters(self) -> dict[str, Any]:
        """The parameters that are set, apart from those for pagination."""
        pagination_names = set(PageQuery.model_fields)
        return self.model_dump(mode="json", exclude_defaults=True, exclude=pagination_names)


class SearchQuery(PageQuery):
    """The parameters of a list whose only filter is a search text."""

    search: ShortText | None = None


class JobQuery(PageQuery):
    """The parameters of the job list."""

    search: ShortText | None = Field(
        None, description="A Patient ID, Accession Number or UID, or parts of a patient's name"
    )
    state: JobState | Literal["disputed", "retracted"] | None = None
    verdict: Verdict | None = None
    delivery: DeliveryState | None = None
    sender: ShortText | None = None
    since: date | None = None
    until: date | None = None
    feedback: ShortText | None = Field(
        None, description='"missing", or FEEDBACK>VERDICT, such as "polyp>polyp_found"'
    )
    shadow: ShortText | None = Field(
        None, description="Two verdicts that differ, as PRIMARY_VERDICT>SHADOW_VERDICT"
    )
    limit: PageSize = 50

    def build_filter(self, database: Database) -> JobFilter:
        """Return the job filter. The `feedback` and `shadow` parameters need `database`."""
        job_states: list[JobState] = []
        identity_status = None
        if isinstance(self.state, JobState):
            job_states = [self.state]
        elif self.state:
            identity_status = IdentityStatus(self.state)
        job_ids = None
        if self.feedback and self.feedback != MISSING_FEEDBACK:
            job_ids = find_group_job_ids(database, self.feedback)
        time_range = build_time_range(self.since, self.until)
        return JobFilter(
            states=job_states,
            delivery=self.delivery,
            verdict=self.verdict,
            sender=self.sender,
            search=self.search,
            since=time_range.since,
            before=time_range.before,
            identity_status=identity_status,
            disagreement=build_disagreement_filter(database, self.shadow) if self.shadow else None,
            lacks_feedback=self.feedback == MISSING_FEEDBACK,
            ids=job_ids,
        )


class EventQuery(PageQuery):
    """The parameters of the audit event list."""

    patient: ShortText | None = Field(None, description="A Patient ID")
    user: ShortText | None = None
    action: ShortText | None = None
    since: date | None = None
    until: date | None = None

    def build_filter(self) -> EventFilter:
        """Return the audit event filter."""
        return EventFilter(
            patient=self.patient,
            user=self.user,
            action=self.action,
            since=self.since,
            until=self.until,
        )


JobParameters = Annotated[JobQuery, Query()]
EventParameters = Annotated[EventQuery, Query()]
SearchParameters = Annotated[SearchQuery, Query()]
