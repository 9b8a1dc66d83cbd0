"""Runs the node's real components synchronously, so that a test controls the order of events.

The module also builds the topograms of a study, and reads the reports that a PACS has stored.
"""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import cache
from unittest.mock import patch

from pynetdicom.dsutils import encode
from sqlalchemy import select, update
from structlog.testing import capture_logs

from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.node import Node
from toponode.admin.job_actions import JobActions
from toponode.delivery.delivery_worker import DeliveryWorker
from toponode.intake.receiver import ReceivedInstance, Receiver
from toponode.settings.loader import load_settings
from toponode.worker.loop import WorkerLoop
from toponode_db import schema
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier

# A report's headline is its first sentence, which states the study's result.
LARGE_POLYP_HEADLINE = "Polyp found, large (10 mm or more)"
WITHDRAWN_HEADLINE = "Result withdrawn"
NO_POLYP_HEADLINE = "No polyp found"
SUPINE_ONLY_HEADLINE = "Incomplete: supine only, no polyp found"
PRONE_ONLY_HEADLINE = "Incomplete: prone only, no polyp found"
SENDER_AE_TITLES = ("STORESCU", "FORWARDER")

_MAX_WORKER_STEPS = 100
_TIME_SHIFT = timedelta(hours=1)
_SHARED_STUDY_KEYWORDS = (
    "PatientID",
    "PatientName",
    "StudyInstanceUID",
    "AccessionNumber",
    "StudyDescription",
)


@cache
def load_cached_classifier(bundle_directory):
    """Return the bundle's classifier, which is cached so that a restart does not load it again."""
    return Classifier(open_bundle(bundle_directory), "onnx")


class SteppedNode(Node):
    """A node without a listener or background threads, in the test's process.

    A test calls a method for each stage: receiving, classifying and delivering. Each of those
    methods returns the node, so calls can be chained.
    """

    def __init__(self, directory, url=None, data_dir=None):
        self.running_components = ExitStack()
        self.log_events = []  # The log events since the last restart.
        super().__init__(directory, data_dir, url)

    def configure(self, *destinations, wait_seconds=900, **settings):
        """Replace the settings file, and restart the components with the new settings."""
        settings.setdefault("senders", [{"ae_title": ae_title} for ae_title in SENDER_AE_TITLES])
        super().configure(*destinations, wait_seconds=wait_seconds, **settings)
        self.settings = load_settings(self.config)
        self.actions = JobActions(self.database, self.settings, "test")
        return self.restart()

    def restart(self):
        """Replace the receiver, the worker and the delivery workers with new instances."""
        self.running_components.close()
        self.log_events = self.running_components.enter_context(capture_logs())
        self._receiver = Receiver(self.settings, self.database)
        with patch(
            "toponode.worker.loop.Classifier",
            lambda bundle, _: load_cached_classifier(bundle.directory),
        ):
            self.worker = WorkerLoop(self.settings, lambda: "worker")
        self.running_components.callback(self.worker.close)
        self.delivery_workers = [
            DeliveryWorker(destination, "TOPONODE", self.database)
            for destination in self.settings.destinations
        ]
        for delivery_worker in self.delivery_workers:
            self.running_components.callback(delivery_worker.close)
        return self

    def send(self, *images, calling=SENDER_AE_TITLES[0]):
        """Pass `images` directly to the receiver, as if the AE title `calling` had sent them."""
        sender = self.settings.find_sender(calling, "127.0.0.1")
        for image in images:
            data = encode(image, is_implicit_vr=False, is_little_endian=True)
            syntax = image.file_meta.TransferSyntaxUID
            instance = ReceivedInstance(
                image.SOPClassUID, image.SOPInstanceUID, syntax, data, len(data)
            )
            self._receiver.receive(sender, instance)
        self._receiver.flush()
        return self

    def run_worker(self):
        """Run the worker until it has no job to classify and no report to build."""
        for _ in range(_MAX_WORKER_STEPS):
            if not self.worker.step():
                return self
        raise AssertionError(f"The worker is still busy after {_MAX_WORKER_STEPS} steps.")

    def deliver(self):
        """Attempt each pending delivery once. An unreachable destination gets only one attempt."""
        self._backdate_column(schema.deliveries.c.due_at)
        for delivery_worker in self.delivery_workers:
            delivery_worker.run_until_idle()
        return self

    def run_worker_and_deliver(self):
        """Run the worker, and then deliver the pending reports."""
        return self.run_worker().deliver()

    def expire_study_waits(self):
        """Simulate the passing of an hour, which ends each study's wait for a second position."""
        self._backdate_column(schema.studies.c.due_at)
        self._backdate_column(schema.studies.c.wait_from)
        return self

    def _backdate_column(self, time_column):
        """Subtract `_TIME_SHIFT` from each time in the column that is not that old already."""
        table = time_column.table
        is_recent = time_column > datetime.now(UTC) - _TIME_SHIFT
        with self.database.write() as transaction:
            connection = transaction.connection
            rows = connection.execute(select(table.c.id, time_column).where(is_recent)).all()
            for row_id, stored_time in rows:
                new_values = {time_column.name: stored_time - _TIME_SHIFT}
                connection.execute(update(table).where(table.c.id == row_id), new_values)

    def __exit__(self, *exception_info):
        self.running_components.close()
        super().__exit__(*exception_info)


def create_topogram_pair(supine="none", prone="none", **attributes):
    """Return the supine and the prone topogram of a new study, with the polyp label of each."""
    supine_image = copy_with_attributes(create_phantom_study(supine).scan_topogram(), **attributes)
    return supine_image, create_topogram_in_study(supine_image, prone, PatientPosition="FFP")


def create_topogram_in_study(study_image, label="none", **attributes):
    """Return a new topogram that has the patient and study attributes of `study_image`."""
    study_attributes = {keyword: study_image.get(keyword) for keyword in _SHARED_STUDY_KEYWORDS}
    return create_topogram(label, **(study_attributes | attributes))


def get_headline(report):
    """Return the headline of an SR or a secondary capture."""
    if report.Modality == "SR":
        return report.ContentSequence[0].ContentSequence[0].TextValue.split(".\r\n")[0]
    return report.ImageComments.split(". ")[0]


def get_patient_headlines(pacs):
    """Return the Patient ID and the headline of each SR in `pacs`, in order of arrival."""
    return [
        (report.PatientID, get_headline(report))
        for report in pacs.stored
        if report.Modality == "SR"
    ]


def get_headlines(pacs):
    """Return the headline of each SR in `pacs`, in order of arrival."""
    return [report_headline for _, report_headline in get_patient_headlines(pacs)]


def get_withdrawn_uids(pacs):
    """Return the SOP Instance UIDs that the rejection notes in `pacs` reference."""
    rejection_notes = [report for report in pacs.stored if report.Modality == "KO"]
    return {
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        for rejection_note in rejection_notes
        for item in rejection_note.ContentSequence[1:]
    }
