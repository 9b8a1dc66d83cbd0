"""Interprets a destination's status code: the request succeeded, is deferred, or is refused."""

from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS

from toponode.dimse.errors import PeerError, RefusedError, TransientError
from toponode.dimse.status_codes import (
    DUPLICATE_SOP_INSTANCE,
    OUT_OF_RESOURCES_RANGE,
    PROCESSING_FAILURE,
    RESOURCE_LIMITATION,
    SUCCESS,
    is_warning,
)

# Failure Reasons of the Azure DICOM service.
_AZURE_ALREADY_STORED = 45070
_AZURE_BEING_STORED = 45071
# dcm4chee uses this part of the Out of Resources range for permanent refusals, such as that of a
# conflicting Patient ID.
_DCM4CHEE_REFUSAL_RANGE = range(0xA770, 0xA77A)


def check_dimse_status(status: int, destination_name: str, error_comment: str = "") -> None:
    """Raise TransientError or RefusedError unless `status` means that the request was performed.

    Duplicate SOP Instance is a success: an earlier attempt arrived, and its response was lost.
    """
    if status not in (SUCCESS, DUPLICATE_SOP_INSTANCE) and not is_warning(status):
        raise _build_error(status, destination_name, error_comment)


def check_failure_reason(failure_reason: int, destination_name: str) -> None:
    """Raise an error for a STOW-RS Failure Reason, unless the report was already stored."""
    if failure_reason == _AZURE_BEING_STORED:
        raise TransientError(
            f"{destination_name} is already storing this report for an earlier request. "
            "The request will be retried."
        )
    if failure_reason not in (DUPLICATE_SOP_INSTANCE, _AZURE_ALREADY_STORED):
        raise _build_error(failure_reason, destination_name)


def _build_error(status: int, destination_name: str, error_comment: str = "") -> PeerError:
    cause = f"{destination_name} returned status 0x{status:04X} ({_describe_failure(status)})."
    if _is_transient(status):
        return TransientError(f"{cause} The request will be retried.", error_comment)
    return RefusedError(f"{cause} Check the destination's log for the cause.", error_comment)


def _describe_failure(status: int) -> str:
    """Return the standard's description of `status`, or "Failure" where that would mislead."""
    is_nonstandard_use = status in _DCM4CHEE_REFUSAL_RANGE or is_warning(status)
    if is_nonstandard_use or status not in STORAGE_SERVICE_CLASS_STATUS:
        return "Failure"
    _, description = STORAGE_SERVICE_CLASS_STATUS[status]
    return description


def _is_transient(status: int) -> bool:
    if status in _DCM4CHEE_REFUSAL_RANGE:
        return False
    return status in (PROCESSING_FAILURE, RESOURCE_LIMITATION) or status in OUT_OF_RESOURCES_RANGE
