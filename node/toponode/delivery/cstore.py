"""Sends reports with C-STORE, on an association that consecutive reports share."""

from collections.abc import Callable, Sequence
from io import BytesIO

from pydicom import dcmread, uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association

from toponode.delivery import commitment
from toponode.delivery.response_status import check_dimse_status
from toponode.dimse.client import VERIFICATION_SOP_CLASS, DimseClient, DimseResponse
from toponode.dimse.errors import RefusedError
from toponode.settings.schema import DicomDestination
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind
from toponode_model.dicom import get_text

SOP_CLASSES = {
    ReportKind.SR: uid.ComprehensiveSRStorage,
    ReportKind.SC: uid.SecondaryCaptureImageStorage,
    ReportKind.KO: uid.KeyObjectSelectionDocumentStorage,
    ReportKind.TOPOGRAM: uid.CTImageStorage,
}
# The remedy for each report kind if its SOP class cannot be enabled on the destination.
_ALTERNATIVE_REMEDIES = {
    ReportKind.SR: 'set `reports = ["sc"]` for this destination',
    ReportKind.SC: 'set `reports = ["sr"]` for this destination',
    ReportKind.KO: "remove the retracted reports there by hand",
    ReportKind.TOPOGRAM: "use a destination that stores CT images",
}
_TRANSFER_SYNTAXES = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
_MAX_ERROR_COMMENT_LENGTH = 64  # The limit of the LO value representation.


class CStoreClient(DimseClient):
    """The client for a DICOM destination. `handlers` are bound to each of its associations."""

    def __init__(
        self,
        destination: DicomDestination,
        ae_title: str,
        handlers: Sequence[evt.EventHandlerType] = (),
    ) -> None:
        self._destination = destination
        sop_classes = [*SOP_CLASSES.values(), VERIFICATION_SOP_CLASS]
        if destination.commitment:
            sop_classes.append(commitment.STORAGE_COMMITMENT_SOP_CLASS)
        # Each transfer syntax gets its own context. Otherwise a peer that supports both could
        # choose Implicit VR, to which every report would have to be converted.
        contexts = [
            build_context(sop_class, transfer_syntax)
            for transfer_syntax in _TRANSFER_SYNTAXES
            for sop_class in sop_classes
        ]
        super().__init__(ae_title, destination, contexts, evt_handlers=list(handlers))

    def connect(self, kind: ReportKind) -> None:
        """Open the association, and raise RefusedError if the SOP class of `kind` is rejected."""
        sop_class = SOP_CLASSES[kind]
        if not self.accepts_sop_class(sop_class):
            raise RefusedError(
                f"{self._destination.name} does not accept {sop_class.name}. "
                f"Enable that SOP class there, or {_ALTERNATIVE_REMEDIES[kind]}."
            )

    def send(self, report: Report) -> None:
        """Send `report` with C-STORE, and raise a PeerError unless the destination stores it."""
        self.connect(report.kind)
        self._request(
            lambda association: (association.send_c_store(dcmread(BytesIO(report.data))), None)
        )

    def request_commitment(
        self, transaction_uid: str, references: Sequence[tuple[str, str]]
    ) -> None:
        """Request storage commitment for pairs of SOP Class UID and SOP Instance UID."""
        self._check_commitment_support()
        request = commitment.build_request(transaction_uid, references)
        self._request(
            lambda association: association.send_n_action(
                request,
                commitment.REQUEST_ACTION_TYPE_ID,
                commitment.STORAGE_COMMITMENT_SOP_CLASS,
                commitment.STORAGE_COMMITMENT_SOP_INSTANCE,
            )
        )

    def probe(self) -> None:
        """Check that the destination accepts each configured SOP class, and send a C-ECHO."""
        for kind_name in self._destination.reports:
            self.connect(ReportKind(kind_name))
        if self._destination.deidentify:
            self.connect(ReportKind.TOPOGRAM)
        if self._destination.commitment:
            self._check_commitment_support()
        self.send_echo()

    def _request(self, send: Callable[[Association], DimseResponse]) -> None:
        """Call `send` for a request that has one response, and check that response's status."""
        [(response, _)] = self.send_request(lambda association: [send(association)])
        error_comment = get_text(response, "ErrorComment")[:_MAX_ERROR_COMMENT_LENGTH]
        check_dimse_status(response.Status, self._destination.name, error_comment)

    def _check_commitment_support(self) -> None:
        if not self.accepts_sop_class(commitment.STORAGE_COMMITMENT_SOP_CLASS):
            raise RefusedError(
                f"{self._destination.name} does not accept the Storage Commitment Push Model. "
                "Enable that SOP class there, or set `commitment = false` for this destination."
            )
