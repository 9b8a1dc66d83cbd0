"""Runs the demo: a node, a minimal PACS and a phantom scanner, all on the loopback interface."""

import logging
import queue
import secrets
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import evt

from toponode.admin.accounts import add_user
from toponode.delivery.cstore import SOP_CLASSES
from toponode.dimse import status_codes
from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.server import DimseServer
from toponode.errors import NodeError
from toponode.service.serve import run_node
from toponode.settings.schema import ModelSettings, Settings
from toponode.system.logging_setup import start_logging
from toponode_db.accounts import UserRole
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, View
from toponode_model.phantom.scanner import UNSEEN_SEED, PhantomStudy

if TYPE_CHECKING:
    from toponode.service.node import Node

LOOPBACK = "127.0.0.1"
SLICE_COUNT = 20

_REPORT_TIMEOUT_SECONDS = 60.0

_allocated_ports: set[int] = set()


@dataclass(frozen=True)
class DemoStudyReports:
    """The reports that the PACS received for one phantom study, with the phantom's true label."""

    truth: Label
    sr: Dataset
    sc: Dataset


def find_free_port() -> int:
    """Return an unused TCP port. No port is returned twice, because it may not be bound yet."""
    while True:
        with socket.create_server((LOOPBACK, 0)) as probe_socket:
            port: int = probe_socket.getsockname()[1]
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


@contextmanager
def run_demo_pacs() -> Iterator[tuple[int, queue.Queue[Dataset]]]:
    """Run a storage SCP, and yield its port and the queue of the reports that it receives."""
    received_reports: queue.Queue[Dataset] = queue.Queue()

    def handle_store(event: evt.Event) -> int:
        event.dataset.file_meta = event.file_meta
        received_reports.put(event.dataset)
        return status_codes.SUCCESS

    entity = ApplicationEntity("PACS", SOP_CLASSES.values())
    for sop_class in SOP_CLASSES.values():
        entity.add_supported_context(sop_class, ExplicitVRLittleEndian)
    server = DimseServer(entity, (LOOPBACK, 0), [(evt.EVT_C_STORE, handle_store)])
    try:
        yield server.server_address[1], received_reports
    finally:
        server.stop_listening()


@dataclass(frozen=True)
class DemoSite:
    """The demo's running node, and the reports that its PACS has received."""

    node: Node
    received_reports: queue.Queue[Dataset]

    def send_studies(self) -> Iterator[DemoStudyReports]:
        """Send one phantom study of each class, and yield its reports when they arrive."""
        for number, label in enumerate(LABELS_BY_CLASS_COUNT[3]):
            study = PhantomStudy(label, number, UNSEEN_SEED)
            self._send_images(
                [
                    *study.scan_topograms(),
                    study.scan_topogram(view=View.LATERAL),
                    *study.scan_slices(SLICE_COUNT),
                ]
            )
            yield DemoStudyReports(label, self._await_report(), self._await_report())

    def open_console(self) -> str:
        """Add the user "demo", wait for the console, and return the user's password.

        A held job and a study without a topogram are added too, to populate the console's lists.
        """
        chest_topogram = PhantomStudy(Label.SMALL, 3, UNSEEN_SEED).scan_topogram()
        chest_topogram.StudyDescription = "CT chest (synthetic phantom)"
        slices = PhantomStudy(Label.NONE, 4, UNSEEN_SEED).scan_slices(SLICE_COUNT)
        self._send_images([chest_topogram, *slices])
        password = secrets.token_urlsafe(12)
        add_user(self.node.database, "demo", "demo", UserRole.OPERATOR, password)
        self.node.await_console()
        return password

    def _send_images(self, images: Sequence[Dataset]) -> None:
        scanner = ApplicationEntity("PHANTOM_CT")
        listen = self.node.settings.listen
        scanner.add_requested_context(CTImageStorage, ExplicitVRLittleEndian)
        association = scanner.associate(listen.host, listen.port, ae_title=listen.ae_title)
        try:
            for image in images:
                is_open = association.is_established
                response = association.send_c_store(image) if is_open else Dataset()
                if response.get("Status") != status_codes.SUCCESS:
                    raise NodeError("The demo's node refused an image. See its log above.")
        finally:
            association.release()

    def _await_report(self) -> Dataset:
        try:
            return self.received_reports.get(timeout=_REPORT_TIMEOUT_SECONDS)
        except queue.Empty:
            raise NodeError(
                f"No report arrived within {_REPORT_TIMEOUT_SECONDS:g} s. See the node's log above."
            ) from None


@contextmanager
def run_demo_site(*, console: bool, model: ModelSettings | None = None) -> Iterator[DemoSite]:
    """Run the PACS and a node on a temporary database, with the demo bundle by default."""
    with tempfile.TemporaryDirectory() as data_directory, run_demo_pacs() as (pacs_port, reports):
        pacs = {"name": "pacs", "ae_title": "PACS", "host": LOOPBACK, "port": pacs_port}
        settings = Settings.model_validate({
            "data_dir": Path(data_directory),
            "listen": {"port": find_free_port()},
            "console": {"enabled": console, "port": find_free_port()},
            "model": model or ModelSettings(runtime="onnx"),
            "senders": [{"ae_title": "PHANTOM_CT", "host": LOOPBACK}],
            "destinations": [pacs | {"research_archive": True}],
        })  # fmt: skip
        start_logging(logging.ERROR)
        with run_node(settings, logging.ERROR) as node:
            yield DemoSite(node, reports)
