"""A Study Root Query/Retrieve client for one source."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from pydicom import Dataset, uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association

from toponode.backfill.matches import FindResult
from toponode.backfill.responses import (
    RequestError,
    check_retrieve_response,
    count_suboperations,
    is_result_truncated,
)
from toponode.dimse.client import VERIFICATION_SOP_CLASS, DimseClient, DimseResponse
from toponode.dimse.errors import RefusedError, TransientError
from toponode.dimse.status_codes import OUT_OF_RESOURCES, PENDING_STATUSES
from toponode.intake.presentation_contexts import LOSSLESS_TRANSFER_SYNTAXES
from toponode.settings.schema import Source

FIND_TIMEOUT_SECONDS = 120.0  # For each response.
RETRIEVE_TIMEOUT_SECONDS = 600.0  # A PACS may be silent while it recalls a study from its archive.
MAX_MATCHES = 20_000  # A query that reaches this many matches aborts the association.

_STUDY_ROOT_FIND = uid.UID("1.2.840.10008.5.1.4.1.2.2.1")
_STUDY_ROOT_MOVE = uid.UID("1.2.840.10008.5.1.4.1.2.2.2")
_STUDY_ROOT_GET = uid.UID("1.2.840.10008.5.1.4.1.2.2.3")
_ALTERNATIVE_RETRIEVE_SETTINGS = {_STUDY_ROOT_MOVE: "get", _STUDY_ROOT_GET: "move"}

_UNCOMPRESSED_SYNTAXES = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
_LOSSY_SYNTAXES = uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000
_CT_SYNTAXES = tuple(
    dict.fromkeys((*_UNCOMPRESSED_SYNTAXES, *LOSSLESS_TRANSFER_SYNTAXES, *_LOSSY_SYNTAXES))
)
# If the source's matches omit the SOP Class UID, a retrieved series may contain objects of these
# classes. Intake discards them.
_OTHER_STORAGE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.XRayRadiationDoseSRStorage,
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.EncapsulatedPDFStorage,
)


class QueryRetrieveClient(DimseClient):
    """Queries and retrieves from `source`. As a context manager, it closes the association.

    With C-GET, images arrive on the same association and are passed to `on_store`.
    """

    def __init__(self, source: Source, ae_title: str) -> None:
        self.source = source
        self.on_store: Callable[[evt.Event], int | Dataset] = lambda event: OUT_OF_RESOURCES
        self._ae_title = ae_title
        self._retrieve_model = _STUDY_ROOT_MOVE if source.retrieve == "move" else _STUDY_ROOT_GET
        sop_classes = [_STUDY_ROOT_FIND, self._retrieve_model, VERIFICATION_SOP_CLASS]
        contexts = [
            build_context(sop_class, [*_UNCOMPRESSED_SYNTAXES]) for sop_class in sop_classes
        ]
        options: dict[str, Any] = {}
        if source.retrieve == "get":
            # With one context for each syntax, the PACS can send an image as it is stored.
            contexts += [build_context(uid.CTImageStorage, syntax) for syntax in _CT_SYNTAXES]
            contexts += [
                build_context(sop_class, [*_UNCOMPRESSED_SYNTAXES])
                for sop_class in _OTHER_STORAGE_CLASSES
            ]
            options["ext_neg"] = [
                build_role(sop_class, scp_role=True)
                for sop_class in (uid.CTImageStorage, *_OTHER_STORAGE_CLASSES)
            ]
            options["evt_handlers"] = [(evt.EVT_C_STORE, lambda event: self.on_store(event))]
        super().__init__(ae_title, source, contexts, **options)

    def find(self, query: Dataset, cancel_after_count: int | None = None) -> FindResult:
        """Send a C-FIND, and cancel it once it has `cancel_after_count` matches."""

        def send_query(association: Association) -> Iterable[DimseResponse]:
            return association.send_c_find(query, _STUDY_ROOT_FIND)

        matches = []
        for response, match in self._iter_responses(send_query, FIND_TIMEOUT_SECONDS):
            if response.Status not in PENDING_STATUSES:
                break
            matches.append(match or Dataset())
            if len(matches) == cancel_after_count:
                self._send_cancel(_STUDY_ROOT_FIND)
            elif len(matches) >= MAX_MATCHES:
                self.abort()
                return FindResult(matches=matches, is_truncated=True)
        if cancel_after_count and len(matches) >= cancel_after_count:
            self.close()  # Some PACS disconnect after a C-CANCEL for a query that has finished.
        is_truncated = is_result_truncated(response.Status, len(matches), self.source)
        return FindResult(matches=matches, is_truncated=is_truncated)

    def retrieve(self, identifier: Dataset, *, expected_count: int, max_count: int) -> None:
        """Send a C-MOVE or C-GET, and return once the source reports `expected_count` images sent.

        Raise RequestError if the source reports fewer, or starts to send more than `max_count`.
        """

        def send_retrieve(association: Association) -> Iterable[DimseResponse]:
            if self.source.retrieve == "move":
                return association.send_c_move(identifier, self._ae_title, _STUDY_ROOT_MOVE)
            return association.send_c_get(identifier, _STUDY_ROOT_GET)

        association = self.open()
        for response, _ in self._iter_responses(send_retrieve, RETRIEVE_TIMEOUT_SECONDS):
            if response.Status in PENDING_STATUSES and count_suboperations(response) > max_count:
                self._send_cancel(self._retrieve_model)
                association.abort()
                raise RequestError(
                    f"{self.source.name} started to send more than {max_count} images for one "
                    "series, so the retrieve was canceled. If the PACS was still receiving the "
                    "study, run the command again."
                )
        check_retrieve_response(response, expected_count, self.source, self._ae_title)

    def probe(self) -> None:
        """Check that the source accepts queries and retrieves, and responds to C-ECHO."""
        self._check_information_models()
        self.send_echo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is KeyboardInterrupt:  # A-RELEASE would wait for the current request.
            self.abort()
        self.close()

    def _send_cancel(self, information_model: uid.UID) -> None:
        assert self._association
        with contextlib.suppress(RuntimeError):  # The association has already ended.
            # DimseProvider replaces this Message ID with that of the last request.
            self._association.send_c_cancel(1, query_model=information_model)

    def _iter_responses(
        self, send: Callable[[Association], Iterable[DimseResponse]], timeout_seconds: float
    ) -> Iterator[DimseResponse]:
        """Send a request and yield its responses. Raise RequestError on a timeout or an abort."""
        self._check_information_models()
        try:
            yield from self.send_request(send, timeout_seconds)
        except TransientError:
            raise RequestError(
                f"{self.source.name} disconnected or did not respond within {timeout_seconds:g} s. "
                f"Check that the PACS allows {self._ae_title} to query and retrieve, and check "
                "its log."
            ) from None

    def _check_information_models(self) -> None:
        for model in (_STUDY_ROOT_FIND, self._retrieve_model):
            if self.accepts_sop_class(model):
                continue
            self.close()
            remedy = f"Enable it on the PACS for {self._ae_title}"
            if alternative := _ALTERNATIVE_RETRIEVE_SETTINGS.get(model):
                remedy += f', or set retrieve = "{alternative}" for this source'
            raise RefusedError(f"{self.source.name} does not offer {model.name}. {remedy}.")
