"""The allowed state transitions of jobs, report sets and deliveries."""

from collections.abc import Collection, Mapping
from enum import StrEnum

from toponode_db.errors import StateError
from toponode_db.records import DeliveryState, IdentityStatus, JobState, ReportSetState

# Maps each state to the states that may follow it.
type TransitionTable[State] = Mapping[State, Collection[State]]

JOB_TRANSITIONS: TransitionTable[JobState] = {
    JobState.HELD: {JobState.QUEUED, JobState.HELD, JobState.SKIPPED},
    JobState.QUEUED: {JobState.RUNNING, JobState.HELD, JobState.SKIPPED},
    JobState.RUNNING: {
        JobState.DONE,
        JobState.FAILED,
        JobState.SKIPPED,
        JobState.HELD,
        JobState.QUEUED,
    },
    # A done job becomes queued for reclassification, or failed if its reports cannot be built.
    JobState.DONE: {JobState.QUEUED, JobState.FAILED},
    JobState.FAILED: {JobState.QUEUED, JobState.SKIPPED},
    JobState.SKIPPED: {JobState.QUEUED, JobState.HELD},
}

IDENTITY_TRANSITIONS: TransitionTable[IdentityStatus] = {
    IdentityStatus.UNQUESTIONED: {
        IdentityStatus.DISPUTED,
        IdentityStatus.VOUCHED,
        IdentityStatus.RETRACTED,
        IdentityStatus.MERGED,
    },
    IdentityStatus.DISPUTED: {
        IdentityStatus.UNQUESTIONED,
        IdentityStatus.VOUCHED,
        IdentityStatus.RETRACTED,
        IdentityStatus.MERGED,
    },
    IdentityStatus.VOUCHED: {
        IdentityStatus.UNQUESTIONED,
        IdentityStatus.DISPUTED,
        IdentityStatus.RETRACTED,
        IdentityStatus.MERGED,
    },
    IdentityStatus.RETRACTED: set(),
    IdentityStatus.MERGED: set(),
}

REPORT_SET_TRANSITIONS: TransitionTable[ReportSetState] = {
    ReportSetState.CURRENT: {ReportSetState.REPLACED, ReportSetState.WITHDRAWN},
    ReportSetState.REPLACED: {ReportSetState.WITHDRAWN},
    ReportSetState.WITHDRAWN: set(),
    ReportSetState.WITHDRAWAL_NOTICE: set(),
}

DELIVERY_TRANSITIONS: TransitionTable[DeliveryState] = {
    DeliveryState.PENDING: {
        DeliveryState.PENDING,
        DeliveryState.SENT,
        DeliveryState.FAILED,
        DeliveryState.WITHHELD,
    },
    DeliveryState.SENT: {DeliveryState.COMMITTED, DeliveryState.PENDING, DeliveryState.FAILED},
    DeliveryState.COMMITTED: {DeliveryState.PENDING},
    # A failed delivery becomes sent if another delivery worker's response arrives late.
    DeliveryState.FAILED: {DeliveryState.PENDING, DeliveryState.WITHHELD, DeliveryState.SENT},
    # A withheld delivery becomes sent if its transmission had already started.
    DeliveryState.WITHHELD: {DeliveryState.PENDING, DeliveryState.WITHHELD, DeliveryState.SENT},
}


def check_transition[State: StrEnum](
    table: TransitionTable[State], subject: str, old_state: State, new_state: State
) -> None:
    """Raise `StateError` unless `table` allows the transition. `subject` starts the message."""
    if new_state not in table[old_state]:
        raise StateError(f"{subject} is {old_state}, and cannot become {new_state}.")
