"""Determines the node's health, its backlog and its recent daily activity."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Literal

from toponode.settings.enums import Role
from toponode.settings.schema import Destination, Settings
from toponode.settings.validation_warnings import iter_stranded_delivery_warnings
from toponode.system.disk import get_free_disk_bytes, is_disk_low
from toponode.system.health_conditions import Condition, Problem
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.errors import StorageError
from toponode_db.records import DeliveryState, DestinationState, JobState, LoadedModel
from toponode_db.stats import backlog, daily_counters, heartbeats, reachability
from toponode_db.stats.backlog import Backlog
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.utils.text import format_count, pluralize

OVERVIEW_DAY_COUNT = 30
NOT_RUNNING_MESSAGE = "The node is not running. Run `toponode serve`."
BROKEN_AUDIT_CHAIN_REMEDY = "Do not modify this database, and compare it with a backup."

_MISSING_HEARTBEAT_MESSAGE = (
    "A node is running, but has not written a recent heartbeat to this database. The node is "
    "starting, is frozen, or uses another database. Check its log, and restart it if this persists."
)
_MAX_LISTED_JOB_COUNT = 10

# "degraded": the node works, but needs an operator. "failing": new topograms get no result.
type HealthStatus = Literal["ok", "degraded", "failing"]


@dataclass(frozen=True, kw_only=True)
class DestinationStatus:
    """The reachability and the backlog of one destination."""

    name: str
    research_archive: bool
    reachable: bool | None  # None until the first connection attempt.
    problem: str | None  # Why the destination is unreachable.
    since: datetime | None  # When `reachable` last changed.
    deliveries: dict[DeliveryState, Backlog]
    delay_reason: str | None  # Why deliveries do not complete although the destination responds.

    @property
    def state(self) -> str:
        """The state to display: "up", "down", "stuck" or "not tried"."""
        if self.reachable is False:
            return "down"
        if self.delay_reason:
            return "stuck"
        return "up" if self.reachable else "not tried"


@dataclass(frozen=True, kw_only=True)
class Health:
    """The node's status, the problems that determine it, and the backlog."""

    status: HealthStatus
    problems: list[str]  # The most severe problem is first.
    conditions: list[Condition]
    jobs: dict[JobState, Backlog]
    destinations: list[DestinationStatus]
    free_bytes: int | None  # None on PostgreSQL, which does not report its free disk space.


@dataclass(frozen=True, kw_only=True)
class DailyActivity:
    """The topograms that were received and the reports that were sent on one day."""

    day: date
    received: int
    turnaround: dict[str, int]  # Report counts by the upper bound of their turnaround, in seconds.


@dataclass(frozen=True, kw_only=True)
class Overview:
    """The content of `toponode status` and of the console's first page."""

    health: Health
    model: LoadedModel | None
    days: list[DailyActivity]  # Oldest first. The last one is today.


def get_health(database: Database, settings: Settings) -> Health:
    """Return the health that `status`, `doctor`, /healthz, the metrics and the console report.

    A database error does not raise an exception. It is reported as the only problem.
    """
    job_backlog: dict[JobState, Backlog] = {}
    destination_statuses = []
    free_disk_bytes = None
    try:
        job_backlog = backlog.load_job_backlog(database)
        destination_states = reachability.load_destination_states(database)
        destination_statuses = [
            _load_destination_status(
                database, destination, destination_states.get(destination.name)
            )
            for destination in settings.destinations
        ]
        free_disk_bytes = get_free_disk_bytes(database)
        problems = [
            *_iter_node_problems(database, settings),
            *_iter_queue_problems(database, settings, job_backlog),
        ]
        for status in destination_statuses:
            problems += _iter_destination_problems(status)
    except StorageError as error:
        problems = [Problem(Condition.DATABASE, str(error))]

    severity_order = list(Condition)
    problems = sorted(
        dict.fromkeys(problems), key=lambda problem: severity_order.index(problem.condition)
    )
    conditions = list(dict.fromkeys(problem.condition for problem in problems))
    return Health(
        status=_get_health_status(conditions),
        problems=[problem.text for problem in problems],
        conditions=conditions,
        jobs=job_backlog,
        destinations=destination_statuses,
        free_bytes=free_disk_bytes,
    )


def load_overview(database: Database, settings: Settings) -> Overview:
    """Return the node's health, its active bundle, and its activity on each of the last 30 days."""
    return Overview(
        health=get_health(database, settings),
        model=get_loaded_model(database),
        days=_load_daily_activity(database),
    )


def _get_health_status(conditions: list[Condition]) -> HealthStatus:
    if any(condition.is_critical for condition in conditions):
        return "failing"
    return "degraded" if conditions else "ok"


def _load_destination_status(
    database: Database, destination: Destination, state: DestinationState | None
) -> DestinationStatus:
    return DestinationStatus(
        name=destination.name,
        research_archive=destination.research_archive,
        reachable=not state.problem if state else None,
        problem=state.problem if state else None,
        since=state.since if state else None,
        deliveries=backlog.load_delivery_backlog(database, destination.name),
        delay_reason=backlog.find_delivery_delay_reason(database, destination.name),
    )


def _iter_node_problems(database: Database, settings: Settings) -> Iterator[Problem]:
    """Yield the problems in the nodes' heartbeats, and any stopped role or missing heartbeat."""
    if not database.backend.is_node_running():
        yield Problem(Condition.PART_DOWN, NOT_RUNNING_MESSAGE)
        return
    roles_with_heartbeat: set[str] = set()
    for heartbeat in heartbeats.load_recent_heartbeats(database):
        roles_with_heartbeat.update(heartbeat.roles)
        for condition, message in heartbeat.problems:
            yield Problem(Condition(condition), message)

    required_roles = [Role.RECEIVER, Role.WORKER]
    if settings.destinations:
        required_roles.append(Role.COURIER)
    running_roles = set()
    for role in required_roles:
        if database.backend.is_node_running(role):
            running_roles.add(role)
        else:
            message = f"No {role} is running. Start one with `toponode serve --role {role}`."
            yield Problem(Condition.PART_DOWN, message)
    if not running_roles <= roles_with_heartbeat:
        yield _diagnose_missing_heartbeat(database)


def _diagnose_missing_heartbeat(database: Database) -> Problem:
    """Attribute a missing heartbeat to the database if it is not writable, or else to the node."""
    try:
        heartbeats.check_writable(database)
    except StorageError as error:
        return Problem(Condition.DATABASE, str(error))
    return Problem(Condition.PART_DOWN, _MISSING_HEARTBEAT_MESSAGE)


def _iter_queue_problems(
    database: Database, settings: Settings, job_backlog: dict[JobState, Backlog]
) -> Iterator[Problem]:
    if is_disk_low(database):
        yield Problem(
            Condition.DISK_LOW,
            "The disk of `data_dir` is nearly full, so topograms are refused. Free some space.",
        )
    if failed_count := job_backlog[JobState.FAILED].count:
        yield Problem(
            Condition.JOBS_FAILED,
            f"{format_count(failed_count, 'job')} failed. `toponode queue list --state failed` "
            "shows each reason. Fix the cause and retry, or retract the job.",
        )
    for message in iter_stranded_delivery_warnings(
        settings, backlog.count_pending_deliveries(database)
    ):
        yield Problem(Condition.REPORTS_STUCK, message)
    if disputed_job_ids := backlog.find_disputed_jobs_with_sent_reports(database):
        listed_ids = ", ".join(map(str, disputed_job_ids[:_MAX_LISTED_JOB_COUNT]))
        yield Problem(
            Condition.DISPUTED_REPORTS,
            f"Reports have been sent on {pluralize(len(disputed_job_ids), 'job')} {listed_ids}, "
            "whose patient is now disputed, so they may be in the wrong patient's record. "
            "Resolve the dispute.",
        )
    latest_record = audit.load_last_verification(database)
    if latest_record and (defect := latest_record.verification.problem):
        message = f"The audit chain is broken. {defect} {BROKEN_AUDIT_CHAIN_REMEDY}"
        yield Problem(Condition.AUDIT_BROKEN, message)


def _iter_destination_problems(destination: DestinationStatus) -> Iterator[Problem]:
    if destination.problem:
        yield Problem(Condition.DESTINATION_DOWN, destination.problem)
    elif destination.delay_reason:
        yield Problem(
            Condition.REPORTS_STUCK,
            f"Deliveries to destination {destination.name} do not complete. "
            f"{destination.delay_reason} Check the destination's log.",
        )
    if failed_count := destination.deliveries[DeliveryState.FAILED].count:
        yield Problem(
            Condition.REPORTS_FAILED,
            f"Delivery of {format_count(failed_count, 'report')} to destination {destination.name} "
            "failed. `toponode queue list --delivery failed` shows each reason. Fix the cause, "
            "then run `toponode queue retry --failed`.",
        )


def _load_daily_activity(database: Database) -> list[DailyActivity]:
    first_day = date.today() - timedelta(days=OVERVIEW_DAY_COUNT - 1)
    received_counts: Counter[date | None] = Counter()
    for counter in daily_counters.load_counters(database, daily_counters.RECEIVED, since=first_day):
        received_counts[counter.day] += counter.count
    report_counts = {
        (counter.day, counter.label): counter.count
        for counter in daily_counters.load_counters(
            database, daily_counters.TURNAROUND, since=first_day
        )
    }
    turnaround_bounds = [str(bound_seconds) for bound_seconds in daily_counters.TURNAROUND_BOUNDS]
    days = [first_day + timedelta(days=offset) for offset in range(OVERVIEW_DAY_COUNT)]
    return [
        DailyActivity(
            day=day,
            received=received_counts[day],
            turnaround={bound: report_counts.get((day, bound), 0) for bound in turnaround_bounds},
        )
        for day in days
    ]
