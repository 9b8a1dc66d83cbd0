"""Names for the states and events of the upper layer state machine (PS3.8 9.2).

The values are the identifiers that pynetdicom.fsm uses.
"""

from enum import StrEnum


class DulState(StrEnum):
    """The states that the patches test for."""

    IDLE = "Sta1"
    ESTABLISHED = "Sta6"
    AWAITING_CLOSE = "Sta13"


class DulEvent(StrEnum):
    """The events that the patches raise or observe."""

    ABORT_RECEIVED = "Evt16"
    CONNECTION_CLOSED = "Evt17"
    INVALID_PDU_RECEIVED = "Evt19"
