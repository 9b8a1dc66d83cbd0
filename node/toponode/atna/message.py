"""Encodes an audit event as a DICOM audit message (PS3.15 A.5)."""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from toponode.atna.event_types import (
    EXPORT,
    INSTANCES_TRANSFERRED,
    QUERY,
    CodedValue,
    EventType,
    get_event_type,
    is_failure,
)
from toponode_db.audit.forwarding import PendingEvent
from toponode_db.records import AuditEvent

_INVALID_XML_CHARACTER = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

# Values of EventOutcomeIndicator, NetworkAccessPointTypeCode and AuditSourceTypeCode.
_OUTCOME_SUCCESS = 0
_OUTCOME_MINOR_FAILURE = 4
_ACCESS_POINT_MACHINE_NAME = 1
_ACCESS_POINT_IP_ADDRESS = 2
_SOURCE_APPLICATION_SERVER = 4

# Values of RoleIDCode.
_APPLICATION_ROLE = CodedValue("110150", "Application")
_DESTINATION_ROLE = CodedValue("110152", "Destination Role ID")
_SOURCE_ROLE = CodedValue("110153", "Source Role ID")


class _ObjectKind(NamedTuple):
    """The codes that classify a participant object, which is something that an event concerns."""

    type_code: int  # 1 is a person, and 2 is a system object.
    role_code: int  # 1 is a patient, 3 is a report, and 13 is a security resource.
    id_type: CodedValue


_PATIENT_OBJECT = _ObjectKind(1, 1, CodedValue("2", "Patient Number", "RFC-3881"))
_STUDY_OBJECT = _ObjectKind(2, 3, CodedValue("110180", "Study Instance UID"))
_AUDIT_EVENT_OBJECT = _ObjectKind(2, 13, CodedValue("12", "URI", "RFC-3881"))


@dataclass(frozen=True, kw_only=True)
class _Participant:
    """A person or an application that took part in an event."""

    user_id: str
    role: CodedValue | None
    is_requestor: bool
    address: str | None = None


def build_audit_message(pending_event: PendingEvent, ae_title: str, host_name: str) -> bytes:
    """Return the XML audit message for an event of the node `ae_title` on `host_name`."""
    event = pending_event.event
    detail = json.loads(event.detail)
    event_type = get_event_type(event.action, detail.get("what"))

    message = Element("AuditMessage")
    _add_event_identification(message, event, event_type)
    for participant in _get_participants(event.actor, event_type, detail, ae_title, host_name):
        _add_participant(message, participant, host_name)
    source_id = f"{ae_title}@{host_name}"
    source = _add_element(message, "AuditSourceIdentification", {"AuditSourceID": source_id})
    _add_element(source, "AuditSourceTypeCode", {"csd-code": _SOURCE_APPLICATION_SERVER})
    _add_participant_objects(message, pending_event)
    return tostring(message, "UTF-8", xml_declaration=True)  # type: ignore[no-any-return]


def _add_event_identification(message: Element, event: AuditEvent, event_type: EventType) -> None:
    outcome = _OUTCOME_MINOR_FAILURE if is_failure(event.action) else _OUTCOME_SUCCESS
    attributes = {
        "EventActionCode": event_type.action_code,
        "EventDateTime": event.at.isoformat(),
        "EventOutcomeIndicator": outcome,
    }
    identification = _add_element(message, "EventIdentification", attributes)
    _add_coded_value(identification, "EventID", event_type.event_id)
    if event_type.type_code:
        _add_coded_value(identification, "EventTypeCode", event_type.type_code)
    _add_element(identification, "EventOutcomeDescription", {}).text = event.action


def _get_participants(
    actor: str, event_type: EventType, detail: Mapping[str, Any], ae_title: str, host_name: str
) -> list[_Participant]:
    """Return the two participants of an event, the requestor first.

    The node is the requestor of a delivery. In all other events, the requestor is the sender in
    `detail`, or `actor` if there is no sender.
    """
    if event_type.event_id == INSTANCES_TRANSFERRED and "destination" in detail:
        return [
            _Participant(user_id=ae_title, role=_SOURCE_ROLE, is_requestor=True, address=host_name),
            _Participant(user_id=detail["destination"], role=_DESTINATION_ROLE, is_requestor=False),
        ]
    if event_type.event_id in (INSTANCES_TRANSFERRED, QUERY):
        requestor_role, node_role = _SOURCE_ROLE, _DESTINATION_ROLE
    elif event_type.event_id == EXPORT:
        requestor_role, node_role = _DESTINATION_ROLE, _SOURCE_ROLE
    else:
        requestor_role, node_role = None, _APPLICATION_ROLE
    return [
        _Participant(
            user_id=detail.get("sender") or actor,
            role=requestor_role,
            is_requestor=True,
            address=detail.get("address"),
        ),
        _Participant(user_id=ae_title, role=node_role, is_requestor=False, address=host_name),
    ]


def _add_participant(message: Element, participant: _Participant, host_name: str) -> None:
    attributes: dict[str, object] = {
        "UserID": participant.user_id,
        "UserIsRequestor": "true" if participant.is_requestor else "false",
    }
    if participant.address:
        is_host_name = participant.address == host_name
        attributes["NetworkAccessPointID"] = participant.address
        attributes["NetworkAccessPointTypeCode"] = (
            _ACCESS_POINT_MACHINE_NAME if is_host_name else _ACCESS_POINT_IP_ADDRESS
        )
    element = _add_element(message, "ActiveParticipant", attributes)
    if participant.role:
        _add_coded_value(element, "RoleIDCode", participant.role)


def _add_participant_objects(message: Element, pending_event: PendingEvent) -> None:
    """Add the patient and the study, if the event has them, and the stored event itself."""
    if patient_id := pending_event.patient_id:
        if pending_event.issuer_of_patient_id:
            patient_id = f"{patient_id}^^^{pending_event.issuer_of_patient_id}"
        _add_participant_object(message, patient_id, _PATIENT_OBJECT)
    if pending_event.study_instance_uid:
        _add_participant_object(message, pending_event.study_instance_uid, _STUDY_OBJECT)

    event = pending_event.event
    event_uri = f"urn:toponode:event:{event.id}"
    element = _add_participant_object(message, event_uri, _AUDIT_EVENT_OBJECT)
    details = {
        "actor": event.actor,
        "job_id": event.job_id,
        "detail": event.detail,
        "hash": event.hash,
    }
    for name, value in details.items():
        if value:
            encoded_value = b64encode(str(value).encode(errors="replace")).decode()
            _add_element(element, "ParticipantObjectDetail", {"type": name, "value": encoded_value})


def _add_participant_object(message: Element, object_id: str, kind: _ObjectKind) -> Element:
    attributes = {
        "ParticipantObjectID": object_id,
        "ParticipantObjectTypeCode": kind.type_code,
        "ParticipantObjectTypeCodeRole": kind.role_code,
    }
    element = _add_element(message, "ParticipantObjectIdentification", attributes)
    _add_coded_value(element, "ParticipantObjectIDTypeCode", kind.id_type)
    # The name stays empty, because the audit trail contains no patient names.
    _add_element(element, "ParticipantObjectName", {})
    return element


def _add_coded_value(parent: Element, tag: str, code: CodedValue) -> None:
    attributes = {
        "csd-code": code.value,
        "codeSystemName": code.scheme,
        "originalText": code.meaning,
    }
    _add_element(parent, tag, attributes)


def _add_element(parent: Element, tag: str, attributes: Mapping[str, object]) -> Element:
    """Add a child element. In `attributes`, "?" replaces each character that XML 1.0 forbids."""
    sanitized_attributes = {
        name: _INVALID_XML_CHARACTER.sub("?", str(value)) for name, value in attributes.items()
    }
    return SubElement(parent, tag, sanitized_attributes)
