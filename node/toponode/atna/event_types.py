"""Maps the node's audit actions to the coded event types of DICOM PS3.15 A.5."""

from enum import StrEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

_FAILURE_SUFFIXES = (".failed", ".locked", ".refused", ".broken", ".down")


class CodedValue(NamedTuple):
    """A code, its meaning and its coding scheme."""

    value: str
    meaning: str
    scheme: str = "DCM"


class ActionCode(StrEnum):
    """The values of the EventActionCode attribute."""

    CREATE = "C"
    READ = "R"
    UPDATE = "U"
    DELETE = "D"
    EXECUTE = "E"


class EventType(NamedTuple):
    """The codes that identify an event in an audit message."""

    event_id: CodedValue
    action_code: ActionCode
    type_code: CodedValue | None = None


# Values of EventID.
APPLICATION_ACTIVITY = CodedValue("110100", "Application Activity")
AUDIT_LOG_USED = CodedValue("110101", "Audit Log Used")
INSTANCES_ACCESSED = CodedValue("110103", "DICOM Instances Accessed")
INSTANCES_TRANSFERRED = CodedValue("110104", "DICOM Instances Transferred")
EXPORT = CodedValue("110106", "Export")
PATIENT_RECORD = CodedValue("110110", "Patient Record")
QUERY = CodedValue("110112", "Query")
SECURITY_ALERT = CodedValue("110113", "Security Alert")
USER_AUTHENTICATION = CodedValue("110114", "User Authentication")

# Values of EventTypeCode.
_APPLICATION_START = CodedValue("110120", "Application Start")
_LOGIN = CodedValue("110122", "Login")
_LOGOUT = CodedValue("110123", "Logout")
_NODE_AUTHENTICATION = CodedValue("110126", "Node Authentication")
_NETWORK_CONFIGURATION = CodedValue("110128", "Network Configuration")
_SOFTWARE_CONFIGURATION = CodedValue("110131", "Software Configuration")
_USER_SECURITY_CHANGED = CodedValue("110137", "User Security Attributes Changed")
_LOCAL_SERVICE_STARTED = CodedValue("110141", "Local Service Operation Started")

# Each key is a glob pattern for an audit action. The first pattern that matches applies.
_EVENT_TYPES = {
    "login*": EventType(USER_AUTHENTICATION, ActionCode.EXECUTE, _LOGIN),
    "logout": EventType(USER_AUTHENTICATION, ActionCode.EXECUTE, _LOGOUT),
    "node.started": EventType(APPLICATION_ACTIVITY, ActionCode.EXECUTE, _APPLICATION_START),
    "* audit trail": EventType(AUDIT_LOG_USED, ActionCode.READ),
    "exported *": EventType(EXPORT, ActionCode.READ),
    "job.received": EventType(INSTANCES_TRANSFERRED, ActionCode.CREATE),
    "job.repeated": EventType(INSTANCES_TRANSFERRED, ActionCode.READ),
    "delivery.sent": EventType(INSTANCES_TRANSFERRED, ActionCode.READ),
    "retrieval": EventType(QUERY, ActionCode.EXECUTE),
    "viewed list": EventType(QUERY, ActionCode.EXECUTE),
    "viewed studies": EventType(QUERY, ActionCode.EXECUTE),
    "viewed *": EventType(INSTANCES_ACCESSED, ActionCode.READ),
    "job.purged": EventType(INSTANCES_ACCESSED, ActionCode.DELETE),
    "reported": EventType(INSTANCES_ACCESSED, ActionCode.CREATE),
    "job.*": EventType(INSTANCES_ACCESSED, ActionCode.UPDATE),
    "delivery.*": EventType(INSTANCES_ACCESSED, ActionCode.UPDATE),
    "result": EventType(INSTANCES_ACCESSED, ActionCode.UPDATE),
    "feedback": EventType(INSTANCES_ACCESSED, ActionCode.UPDATE),
    "erased": EventType(PATIENT_RECORD, ActionCode.DELETE),
    "opted_out": EventType(PATIENT_RECORD, ActionCode.UPDATE),
    "*.refused": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _NODE_AUTHENTICATION),
    "connection.*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _NODE_AUTHENTICATION),
    "destination.*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _NETWORK_CONFIGURATION),
    "user.*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _USER_SECURITY_CHANGED),
    "token.*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _USER_SECURITY_CHANGED),
    "settings": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _SOFTWARE_CONFIGURATION),
    "model.*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _SOFTWARE_CONFIGURATION),
    "*": EventType(SECURITY_ALERT, ActionCode.EXECUTE, _LOCAL_SERVICE_STARTED),
}


def get_event_type(action: str, resource: str | None) -> EventType:
    """Return the event type of the audit action `action`.

    The actions "viewed" and "exported" are matched together with `resource`, which is the "what"
    key of the event's detail.
    """
    name = f"{action} {resource}" if action in ("viewed", "exported") else action
    return next(
        event_type for pattern, event_type in _EVENT_TYPES.items() if fnmatchcase(name, pattern)
    )


def is_failure(action: str) -> bool:
    """Return whether the audit action `action` records a failure or a refusal."""
    return action.endswith(_FAILURE_SUFFIXES)
