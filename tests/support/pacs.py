"""A scripted PACS on a real socket."""

import time

from pydicom.uid import (
    ComprehensiveSRStorage,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    KeyObjectSelectionDocumentStorage,
    SecondaryCaptureImageStorage,
)
from pynetdicom import evt
from pynetdicom.sop_class import Verification

from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.errors import CANCELED
from toponode.dimse.server import DimseServer, get_connection
from toponode.dimse.status_codes import SUCCESS
from toponode.service.demo import LOOPBACK, find_free_port

REPORT_STORAGE_SOP_CLASSES = (
    ComprehensiveSRStorage,
    SecondaryCaptureImageStorage,
    KeyObjectSelectionDocumentStorage,
)


class Pacs:
    """A storage SCP that records each C-STORE, and returns the status from `respond_to_store`."""

    def __init__(self, name="pacs", classes=REPORT_STORAGE_SOP_CLASSES):
        self.name = name
        self.port = find_free_port()
        self.entity = ApplicationEntity("PACS", classes)
        self.entity.require_called_aet = True
        for sop_class in (*classes, Verification):
            self.entity.add_supported_context(
                sop_class, [ExplicitVRLittleEndian, ImplicitVRLittleEndian]
            )
        # A test replaces this to script the response.
        self.respond_to_store = lambda event: SUCCESS
        self.handlers = []  # Additional pynetdicom handlers, which `start` binds.
        self.offered = []  # The encoded data set of every C-STORE request.
        self.stored = []  # The data sets whose request got Success.

    def build_destination_settings(self, **settings):
        """Return the settings of a destination for this PACS, by default a research archive."""
        address = {"name": self.name, "ae_title": "PACS", "host": LOOPBACK, "port": self.port}
        return address | {"research_archive": True} | settings

    def start(self, tls=None):
        handlers = [(evt.EVT_C_STORE, self._handle_store), *self.handlers]
        self._server = DimseServer(self.entity, (LOOPBACK, self.port), handlers, tls)
        return self

    def stop(self):
        if server := self._server:
            self._server = None
            server.stop_listening()
            for association in server.active_associations:
                get_connection(association).abort(CANCELED)

    def _handle_store(self, event):
        self.last_arrival = time.perf_counter()
        self.offered.append(event.encoded_dataset())
        status = self.respond_to_store(event)
        if status == SUCCESS:
            dataset = event.dataset
            dataset.file_meta = event.file_meta
            self.stored.append(dataset)
        return status

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
