"""The health conditions of a node. Each has a metric and an alert rule."""

from dataclasses import dataclass
from enum import StrEnum


class Condition(StrEnum):
    """A kind of health problem. docs/faults.md gives the remedy for each."""

    DATABASE = "database"
    DISK_LOW = "disk_low"
    REFUSING = "refusing"
    PART_DOWN = "part_down"
    JOBS_STUCK = "jobs_stuck"
    SENDER_REFUSED = "sender_refused"
    JOBS_FAILED = "jobs_failed"
    DESTINATION_DOWN = "destination_down"
    REPORTS_STUCK = "reports_stuck"
    REPORTS_FAILED = "reports_failed"
    DISPUTED_REPORTS = "disputed_reports"
    CONSOLE_DOWN = "console_down"
    POLLING = "polling"
    BACKUP_OVERDUE = "backup_overdue"
    HOUSEKEEPING = "housekeeping"
    AUDIT_BROKEN = "audit_broken"
    AUDIT_FORWARDING = "audit_forwarding"
    CERTIFICATE = "certificate"
    SETTINGS_CHANGED = "settings_changed"

    @property
    def is_critical(self) -> bool:
        """Whether this condition prevents new topograms from getting a result."""
        return self in _CRITICAL_CONDITIONS


_CRITICAL_CONDITIONS = (
    Condition.DATABASE,
    Condition.DISK_LOW,
    Condition.REFUSING,
    Condition.PART_DOWN,
    Condition.JOBS_STUCK,
)


@dataclass(frozen=True)
class Problem:
    """One occurrence of a health condition."""

    condition: Condition
    text: str  # The cause and the remedy. It never contains a patient's name.
