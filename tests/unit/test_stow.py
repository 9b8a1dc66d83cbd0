"""Tests how the STOW-RS client interprets a response."""

import json

import pytest

from toponode.delivery.stow import check_response
from toponode.dimse.errors import RefusedError, TransientError, UnreachableError

REPORT_UID = "1.2"
REFERENCED_SOP_SEQUENCE = "00081199"
FAILED_SOP_SEQUENCE = "00081198"
REFERENCED_SOP_INSTANCE_UID = "00081155"
FAILURE_REASON = "00081197"


def build_json_body(stored_items=(), failed_items=()):
    dataset = {
        REFERENCED_SOP_SEQUENCE: {"Value": stored_items},
        FAILED_SOP_SEQUENCE: {"Value": failed_items},
    }
    return json.dumps(dataset).encode()


def build_item(uid):
    return {REFERENCED_SOP_INSTANCE_UID: {"vr": "UI", "Value": [uid]}}


def build_stored_body(uid=REPORT_UID):
    return build_json_body(stored_items=[build_item(uid)])


def build_failed_body(failure_reason):
    item = build_item(REPORT_UID) | {FAILURE_REASON: {"vr": "US", "Value": [failure_reason]}}
    return build_json_body(failed_items=[item])


def build_xml_body(sequence_tag):
    """Return a Native DICOM Model body that lists the report in the sequence `sequence_tag`."""
    return (
        '<?xml version="1.0"?><NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models">'
        f'<DicomAttribute tag="{sequence_tag}"><Item number="1">'
        f'<DicomAttribute tag="{REFERENCED_SOP_INSTANCE_UID}">'
        f'<Value number="1">{REPORT_UID}</Value></DicomAttribute>'
        "</Item></DicomAttribute></NativeDicomModel>"
    ).encode()


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, build_stored_body()),
        (202, build_stored_body()),
        (200, b""),
        (409, build_failed_body(0x0111)),
        (409, build_failed_body(45070)),
        (200, build_xml_body(REFERENCED_SOP_SEQUENCE)),
    ],
)
def test_check_response_accepts_stored_report(status, body):
    assert check_response(status, body, REPORT_UID, "web") is None


@pytest.mark.parametrize(
    ("status", "body", "expected_error", "expected_text"),
    [
        (200, build_failed_body(0xC000), RefusedError, "0xC000"),
        (202, build_failed_body(0xA700), TransientError, "0xA700"),
        (409, build_failed_body(0x0122), RefusedError, "0x0122"),
        (409, build_failed_body(45071), TransientError, "already"),
        (409, build_failed_body(0xB000), RefusedError, "0xB000"),
        (409, build_failed_body(0xA778), RefusedError, "0xA778"),
        (200, build_xml_body(FAILED_SOP_SEQUENCE), TransientError, "0x0110"),
        (200, build_stored_body("9.9"), RefusedError, "did not list the report"),
        (200, b"<html>Please log in</html>", RefusedError, "did not list the report"),
        (200, b'{"00081199": 7}', RefusedError, "did not list the report"),
        (200, build_failed_body(float("inf")), RefusedError, "did not list the report"),
        (302, b"", RefusedError, "DICOMweb root"),
        (401, b"", RefusedError, "token"),
        (500, b"", TransientError, "retried"),
        (503, b"", UnreachableError, "wait"),
    ],
)
def test_check_response_raises_for_unstored_report(status, body, expected_error, expected_text):
    with pytest.raises(expected_error, match=expected_text):
        check_response(status, body, REPORT_UID, "web")
