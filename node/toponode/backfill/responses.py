"""Interprets a source's responses to C-FIND, C-MOVE and C-GET (PS3.4 C.4)."""

from pydicom import Dataset

from toponode.dimse import status_codes
from toponode.errors import NodeError
from toponode.settings.schema import Source

# The standard has no status for "too many matches", so any of these may mean it.
_TOO_MANY_MATCHES_STATUSES = (
    status_codes.CANCEL,
    status_codes.UNABLE_TO_PROCESS,  # dcm4chee uses this one.
    *status_codes.OUT_OF_RESOURCES_RANGE,
    *status_codes.WARNING_RANGE,
)
_SUBOPERATION_STATES = "Remaining", "Completed", "Failed", "Warning"


class RequestError(NodeError):
    """One request failed, but requests for other studies may succeed."""


class RefusedQueryError(RequestError):
    """The source responded to a query with a failure status."""


def is_result_truncated(final_status: int, match_count: int, source: Source) -> bool:
    """Return True if a query's `final_status` means that its matches may be incomplete.

    Raise RefusedQueryError if the query failed without a match, unless `final_status` can mean
    "too many matches".
    """
    if final_status == status_codes.SUCCESS:
        return False
    if not match_count and final_status not in _TOO_MANY_MATCHES_STATUSES:
        raise RefusedQueryError(
            f"{source.name} refused a query with status 0x{final_status:04X}. Check the PACS's log."
        )
    return True


def count_suboperations(response: Dataset) -> int:
    """Return the total number of images in a retrieve, as far as `response` reports it."""
    return sum(_get_suboperation_count(response, state) or 0 for state in _SUBOPERATION_STATES)


def check_retrieve_response(
    final_response: Dataset, expected_count: int, source: Source, ae_title: str
) -> None:
    """Raise RequestError unless `final_response` reports that `expected_count` images were sent.

    Raise NodeError if the source does not know the node's `ae_title`, because every other retrieve
    would fail too. The messages omit the response's Error Comment, which may name a patient.
    """
    status = final_response.Status
    if status == status_codes.MOVE_DESTINATION_UNKNOWN:
        raise NodeError(
            f"{source.name} does not know {ae_title} as a move destination (status 0xA801). Add "
            'the node\'s AE title, address and port to the PACS, or set retrieve = "get" for this '
            "source."
        )
    sent_count = _count_sent_images(final_response)
    if _reports_no_failure(final_response) and (sent_count is None or sent_count >= expected_count):
        return
    if source.retrieve == "move":
        remedy = (
            f"Check that the PACS knows {ae_title} and can reach the node's port, "
            "and check both logs."
        )
    else:
        remedy = "Check the PACS's log."
    raise RequestError(
        f"{source.name} sent {sent_count or 0} of {expected_count} images and responded with "
        f"status 0x{status:04X}. {remedy}"
    )


def _reports_no_failure(response: Dataset) -> bool:
    """Return True for Success without failed sub-operations, or a warning that reports 0 failed."""
    failed_count = _get_suboperation_count(response, "Failed")
    if response.Status == status_codes.SUCCESS:
        return not failed_count
    return response.Status in status_codes.WARNING_RANGE and failed_count == 0


def _count_sent_images(response: Dataset) -> int | None:
    """Return the number of images that were stored, or None if `response` has no count."""
    completed_count = _get_suboperation_count(response, "Completed")
    if completed_count is None:
        return None
    return completed_count + (_get_suboperation_count(response, "Warning") or 0)


def _get_suboperation_count(response: Dataset, state: str) -> int | None:
    count: int | None = response.get(f"NumberOf{state}Suboperations")
    return count
