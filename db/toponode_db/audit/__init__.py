"""The audit trail: an append-only table in which each event's hash covers the previous event."""

from toponode_db.audit.chain import ChainVerifier, load_last_verification, verify_chain
from toponode_db.audit.queries import (
    ACCESS_ACTIONS,
    AuditFilter,
    find_patient,
    find_patient_studies,
    iter_events,
    load_event_page,
    load_job_events,
)
from toponode_db.audit.write import (
    record_access,
    record_event,
    record_event_if_changed,
    record_standalone_event,
)

__all__ = [
    "ACCESS_ACTIONS",
    "AuditFilter",
    "ChainVerifier",
    "find_patient",
    "find_patient_studies",
    "iter_events",
    "load_event_page",
    "load_job_events",
    "load_last_verification",
    "record_access",
    "record_event",
    "record_event_if_changed",
    "record_standalone_event",
    "verify_chain",
]
