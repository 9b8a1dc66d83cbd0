"""The tables of allowed state transitions."""

import pytest

from toponode_db.errors import StateError
from toponode_db.records import DeliveryState, IdentityStatus, JobState, ReportSetState
from toponode_db.rules.transitions import (
    DELIVERY_TRANSITIONS,
    IDENTITY_TRANSITIONS,
    JOB_TRANSITIONS,
    REPORT_SET_TRANSITIONS,
    check_transition,
)

TABLES_BY_STATE_TYPE = {
    JobState: JOB_TRANSITIONS,
    IdentityStatus: IDENTITY_TRANSITIONS,
    ReportSetState: REPORT_SET_TRANSITIONS,
    DeliveryState: DELIVERY_TRANSITIONS,
}


@pytest.mark.parametrize("state_type", TABLES_BY_STATE_TYPE)
def test_transition_table_has_entry_for_every_state(state_type):
    assert set(TABLES_BY_STATE_TYPE[state_type]) == set(state_type)


@pytest.mark.parametrize(
    ("old_state", "new_state"),
    [
        (JobState.HELD, JobState.RUNNING),
        (JobState.QUEUED, JobState.DONE),
        (IdentityStatus.RETRACTED, IdentityStatus.UNQUESTIONED),
        (IdentityStatus.RETRACTED, IdentityStatus.VOUCHED),
        (IdentityStatus.MERGED, IdentityStatus.DISPUTED),
        (ReportSetState.WITHDRAWN, ReportSetState.CURRENT),
        (ReportSetState.REPLACED, ReportSetState.CURRENT),
        (DeliveryState.SENT, DeliveryState.WITHHELD),
        (DeliveryState.PENDING, DeliveryState.COMMITTED),
    ],
)
def test_check_transition_rejects_unsafe_transition(old_state, new_state):
    table = TABLES_BY_STATE_TYPE[type(old_state)]

    with pytest.raises(StateError, match=f"Item 1 is {old_state}, and cannot become {new_state}"):
        check_transition(table, "Item 1", old_state, new_state)
