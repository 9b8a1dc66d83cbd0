"""Sends reports with DICOMweb's STOW-RS (PS3.18 10.5), and interprets the responses."""

import json
import time
import uuid
from typing import Any, NoReturn
from xml.etree import ElementTree

import urllib3

from toponode.delivery.response_status import check_failure_reason
from toponode.dimse.errors import RefusedError, TransientError, UnreachableError
from toponode.dimse.limits import CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS
from toponode.dimse.status_codes import PROCESSING_FAILURE, SUCCESS
from toponode.settings.schema import ClientTls, WebDestination
from toponode.settings.tls import get_client_context
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind

_MAX_RESPONSE_BYTES = 1 << 20
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \r\n\t"
# These HTTP statuses describe the server or its proxy, and not the report that was sent.
_UNAVAILABLE_STATUSES = (408, 429, 502, 503, 504)

# Tags, as the DICOM JSON Model writes them.
_FAILED_SOP_SEQUENCE = "00081198"
_REFERENCED_SOP_SEQUENCE = "00081199"
_REFERENCED_SOP_INSTANCE_UID = "00081155"
_FAILURE_REASON = "00081197"

_UNSPECIFIED_UID = ""  # The placeholder for the UID of a failed item that names no instance.
_INVALID_BODY_ERRORS = (
    AttributeError,
    ElementTree.ParseError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


class StowClient:
    """The client for a DICOMweb destination."""

    is_open = False  # The pool manages its connections, so there is never one to release.

    def __init__(self, destination: WebDestination) -> None:
        self._destination = destination
        tls = destination.tls or ClientTls()
        tls_options: dict[str, Any] = {
            "ssl_context": get_client_context(tls),
            "server_hostname": tls.server_name,
        }
        # The pool uses no proxy from the environment and follows no redirect, so that the node
        # connects only to its configured peers.
        self._pool = urllib3.PoolManager(
            retries=False,
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=RESPONSE_TIMEOUT_SECONDS),
            **(tls_options if destination.url.startswith("https") else {}),
        )
        self._headers = {"Accept": "application/dicom+json"} | _build_auth_headers(destination)

    def connect(self, kind: ReportKind) -> None:
        """Do nothing, because HTTP negotiates no SOP classes."""

    def send(self, report: Report) -> None:
        """Post `report`, and raise a PeerError unless the response confirms that it was stored."""
        boundary = uuid.uuid4().hex
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        closing_delimiter = f"\r\n--{boundary}--\r\n".encode()
        content_type = f'multipart/related; type="application/dicom"; boundary={boundary}'
        request_body = b"".join((part_header, report.data, closing_delimiter))
        status, body = self._send_request(
            "POST", "studies", request_body, {"Content-Type": content_type}
        )
        check_response(status, body, report.sop_instance_uid, self._destination.name)

    def probe(self) -> None:
        """Check the URL and the credentials with a QIDO-RS search that matches nothing.

        Other errors are ignored, because a server that only stores may refuse every search.
        """
        status, body = self._send_request("GET", "studies?StudyInstanceUID=2.25.1&limit=1")
        is_redirect = 300 <= status < 400
        if is_redirect or status in (401, 404) or status in _UNAVAILABLE_STATUSES:
            check_response(status, body, _UNSPECIFIED_UID, self._destination.name)

    def close(self) -> None:
        """Do nothing, so that the pool keeps its connection for the next report."""

    def _send_request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """Send a request to `path` under the DICOMweb root, and return the status and the body."""
        name, url = self._destination.name, self._destination.url
        try:
            with self._pool.request(
                method,
                f"{url}/{path}",
                body=body,
                headers=self._headers | (headers or {}),
                preload_content=False,
            ) as response:
                return response.status, _read_body(response)
        except urllib3.exceptions.SSLError as error:
            raise UnreachableError(
                f"TLS with {name} failed: {error}. Check the destination's `tls` settings."
            ) from error
        # This exception's subclasses cover a refused connection and an unknown host.
        except urllib3.exceptions.ConnectTimeoutError as error:
            raise UnreachableError(
                f"{name} ({url}) does not respond. "
                "Check that the server is running, and the destination's `url` setting."
            ) from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransientError(
                f"{name} did not respond to the request: the connection was closed or the "
                f"{RESPONSE_TIMEOUT_SECONDS:g} s timeout expired. The request will be retried."
            ) from error


def _read_body(response: urllib3.BaseHTTPResponse) -> bytes:
    """Read a response's body, within a size limit and one overall timeout.

    The pool's timeout applies to each read, so it would not end a body that arrives slowly.
    """
    deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
    body = b""
    while len(body) < _MAX_RESPONSE_BYTES and (chunk := response.read1(_MAX_RESPONSE_BYTES)):
        if time.monotonic() > deadline:
            raise TimeoutError
        body += chunk
    return body


def _build_auth_headers(destination: WebDestination) -> dict[str, str]:
    if token := destination.get_secret("token"):
        return {"Authorization": f"Bearer {token}"}
    if destination.username:
        credentials = f"{destination.username}:{destination.get_secret('password')}"
        # urllib3 encodes the text as Latin-1, so this conversion makes it send UTF-8.
        return urllib3.make_headers(basic_auth=credentials.encode().decode("latin-1"))
    return {}


def check_response(status: int, body: bytes, sop_instance_uid: str, destination_name: str) -> None:
    """Raise a PeerError unless a STOW-RS response confirms that `sop_instance_uid` is stored.

    A Failure Reason in `body` takes precedence over the HTTP `status`.
    """
    statuses_by_uid = _parse_instance_statuses(body)
    instance_status = statuses_by_uid.get(sop_instance_uid, statuses_by_uid.get(_UNSPECIFIED_UID))
    if instance_status is None:
        is_stored = status == 200 and not body.strip()
    elif instance_status == SUCCESS:
        is_stored = status < 300
    else:
        check_failure_reason(instance_status, destination_name)
        return
    if not is_stored:
        _raise_for_http_status(status, destination_name)


def _raise_for_http_status(status: int, destination_name: str) -> NoReturn:
    """Raise the error for a response that gives no Failure Reason and confirms no storage."""
    cause = f"{destination_name} returned HTTP {status}"
    if status in _UNAVAILABLE_STATUSES:
        raise UnreachableError(f"{cause}. Reports will wait until the server is available.")
    if status >= 500:
        raise TransientError(f"{cause}. The request will be retried.")
    if status in (401, 403):
        raise RefusedError(
            f"{cause}. Check the destination's `token`, or its `username` and `password`."
        )
    if status < 300:  # For example, the login page of a proxy.
        raise RefusedError(
            f"{cause}, but did not list the report as stored. Check the destination's `url`."
        )
    raise RefusedError(
        f"{cause}. Check that the destination's `url` is the DICOMweb root, "
        "and check the server's log."
    )


def _parse_instance_statuses(body: bytes) -> dict[str, int]:
    """Return SUCCESS or the Failure Reason by SOP Instance UID, or {} if `body` is invalid."""
    try:
        dataset = _parse_dataset(body)
        statuses_by_uid: dict[str, int] = {}
        for item in _get_values(dataset, _REFERENCED_SOP_SEQUENCE):
            uids = _get_values(item, _REFERENCED_SOP_INSTANCE_UID)
            statuses_by_uid |= dict.fromkeys(uids, SUCCESS)
        for item in _get_values(dataset, _FAILED_SOP_SEQUENCE):
            uids = _get_values(item, _REFERENCED_SOP_INSTANCE_UID) or [_UNSPECIFIED_UID]
            failure_reason = int(max(_get_values(item, _FAILURE_REASON), default=0))
            statuses_by_uid |= dict.fromkeys(uids, failure_reason or PROCESSING_FAILURE)
    except _INVALID_BODY_ERRORS:
        return {}
    return statuses_by_uid


def _parse_dataset(body: bytes) -> Any:
    """Parse a JSON or XML body into the DICOM JSON Model, without validating its structure."""
    if body.lstrip(_BOM_AND_WHITESPACE).startswith(b"<"):
        return _convert_xml_dataset(ElementTree.fromstring(body))
    document = json.loads(body)
    if isinstance(document, list):  # The data set may be the only element of an array.
        (document,) = document
    return document


def _get_values(dataset: Any, tag: str) -> list[Any]:
    return list(dataset.get(tag, {}).get("Value") or [])


def _convert_xml_dataset(element: ElementTree.Element) -> dict[str, Any]:
    """Convert a data set from the Native DICOM Model (PS3.19 A.1) to the DICOM JSON Model."""
    dataset = {}
    for attribute in element:
        values = [
            _convert_xml_dataset(child)
            if child.tag.endswith("Item")
            else (child.text or "").strip()
            for child in attribute
        ]
        dataset[attribute.get("tag", "").upper()] = {"Value": values}
    return dataset
