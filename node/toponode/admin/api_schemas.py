"""The shapes of the JSON documents that the HTTP API declares in its OpenAPI document.

The class names are the OpenAPI schema names and the field names are JSON keys, so clients depend
on both. `serializers` converts the internal types, whose names are free to change, into these.
"""

from datetime import date, datetime
from typing import Literal, TypedDict

from toponode.system.health_conditions import Condition
from toponode_db.records import DeliveryState, JobState
from toponode_model.manifest import DistributionSummary, Manifest
from toponode_model.records import Estimate

# The OpenAPI schema names of the model package's classes, where they differ from the class names.
MODEL_SCHEMA_NAMES = {
    "DetectionMetrics": "Figures",
    "DistributionSummary": "Mix",
    "PrecisionCheck": "Trial",
    "SizeMetrics": "SizeFigures",
}


class Waiting(TypedDict):
    """The number of jobs or deliveries in one state, and when the next one began to wait."""

    count: int
    since: datetime | None


class DestinationView(TypedDict):
    """The reachability and the backlog of one destination."""

    name: str
    research_archive: bool
    reachable: bool | None
    problem: str | None
    since: datetime | None
    deliveries: dict[DeliveryState, Waiting]
    why_stuck: str | None


class Health(TypedDict):
    """The node's status, its problems in order of severity, and its backlog."""

    status: Literal["ok", "degraded", "failing"]
    problems: list[str]
    conditions: list[Condition]
    jobs: dict[JobState, Waiting]
    destinations: list[DestinationView]
    free_bytes: int | None


class LoadedModel(TypedDict):
    """The bundle that the worker loaded most recently."""

    bundle: str
    checksum: str
    stamp: str
    validated: bool
    folder: str
    since: datetime


class Day(TypedDict):
    """The topograms received on one day, and its reports by turnaround time in seconds."""

    day: date
    received: int
    turnaround: dict[str, int]


class Overview(TypedDict):
    """The node's health, its bundle and its recent daily activity."""

    health: Health
    model: LoadedModel | None
    days: list[Day]


class Week(TypedDict):
    """The distribution of the results in one week."""

    monday: date
    mix: DistributionSummary


class ShadowAgreement(TypedDict):
    """The agreement between the shadow bundle and the primary bundle."""

    bundle: str
    agreement: Estimate | None
    verdicts: dict[str, dict[str, int]]


class ModelView(TypedDict):
    """The active bundle, and how the site's images compare with its reference images."""

    loaded: LoadedModel | None
    manifest: Manifest | None
    here: DistributionSummary
    weeks: list[Week]
    shadow: ShadowAgreement | None
    likeness: str


class Counts(TypedDict):
    """The number of studies with each verdict."""

    flagged: int
    not_flagged: int
    not_assessed: int


class SiteAccuracy(TypedDict):
    """The accuracy of the active bundle for each study, according to readers' feedback."""

    bundle: str | None
    with_polyps: Counts
    without_polyps: Counts
    sensitivity: Estimate | None
    specificity: Estimate | None
    left_out: dict[str, int]


class Refusal(TypedDict):
    """All the refusals of one kind, from one sender and address, for one reason."""

    what: str
    sender: str
    address: str
    reason: str
    count: int
    first_at: datetime
    at: datetime
