"""The node's DICOM application entity: its implementation identity and its timeouts."""

from collections.abc import Collection

from pydicom import config
from pydicom.uid import UID, CTImageStorage

from toponode import IMPLEMENTATION_NAME, IMPLEMENTATION_UID
from toponode.dimse import limits
from toponode.dimse.pynetdicom_patches.association import PatchedAE


class ApplicationEntity(PatchedAE):
    """An application entity whose connections enforce the limits in `limits`.

    A received instance is buffered in full only if its SOP class is one of `stored_sop_classes`.
    Of any other instance, only the first MAX_HEADER_BYTES are buffered.
    """

    def __init__(
        self, ae_title: str, stored_sop_classes: Collection[str] = (CTImageStorage,)
    ) -> None:
        super().__init__(ae_title, stored_sop_classes)
        # Validation would only write warnings to pydicom's log, which the node discards.
        config.settings.reading_validation_mode = config.IGNORE
        self.implementation_class_uid = UID(IMPLEMENTATION_UID)
        self.implementation_version_name = IMPLEMENTATION_NAME
        self.maximum_pdu_size = limits.MAX_PDU_BYTES
        self.connection_timeout = limits.CONNECT_TIMEOUT_SECONDS
        self.acse_timeout = limits.RESPONSE_TIMEOUT_SECONDS
        self.dimse_timeout = limits.RESPONSE_TIMEOUT_SECONDS
        self.network_timeout = limits.IDLE_TIMEOUT_SECONDS
