"""The upper bound on speed: Toponode's verdicts and reports without a queue, leases or an audit.

Images and reports are synced to disk, but nothing recovers from a crash. All steps overlap, and the
association to the PACS opens when the first image arrives.

Usage: queueless_node BUNDLE DIRECTORY PORT PACS_PORT. Each line of input pauses or resumes work.
"""

import gc
import os
import queue
import sys
import threading
from collections import defaultdict
from pathlib import Path

from pydicom.uid import CTImageStorage
from pynetdicom import evt

from tests.benchmarks.baseline_process import serve_pause_requests
from toponode.delivery.cstore import CStoreClient
from toponode.dimse.application_entity import ApplicationEntity
from toponode.dimse.server import DimseServer
from toponode.dimse.status_codes import SUCCESS
from toponode.reports.build import build_reports
from toponode.reports.report_input import (
    ImageResult,
    ReportInput,
    Revision,
    SourceImage,
    StudyResult,
)
from toponode.settings.schema import DicomDestination
from toponode.worker.result_mapping import build_result
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
from toponode_model.dicom import read_dicom
from toponode_model.topogram import read_topogram

_AE_TITLE = "TOPONODE"
_TOPOGRAMS_PER_STUDY = 2
_MAX_PENDING_ASSESSMENTS = 4
_ASSOCIATION_IDLE_TIMEOUT_SECONDS = 1


class Pipeline:
    """Three threads that classify, build reports and send them, connected by in-memory queues."""

    def __init__(self, classifier, directory, pacs_port):
        self._classifier = classifier
        self._directory = directory
        self._pacs_port = pacs_port
        self._received_instances = queue.Queue()
        self._pending_assessments = queue.Queue(_MAX_PENDING_ASSESSMENTS)
        self._outgoing_reports = queue.Queue()
        self.is_running = threading.Event()
        self.is_running.set()

    def start_threads(self):
        for target in (self._classify_images, self._build_reports, self._send_reports):
            threading.Thread(target=target, daemon=True).start()

    def handle_store(self, event):
        encoded_instance = event.encoded_dataset()
        self._write_durably(encoded_instance)
        self._received_instances.put(encoded_instance)
        return SUCCESS

    def _write_durably(self, *chunks):
        path = self._directory / str(threading.get_ident())
        with path.open("ab", buffering=0) as file:
            file.writelines(chunks)
            os.fdatasync(file)

    def _classify_images(self):
        while True:
            encoded_instance = self._received_instances.get()
            self.is_running.wait()
            self._outgoing_reports.put(())  # An empty batch opens the association early.
            dataset = read_dicom(encoded_instance)
            image = SourceImage(dataset, read_topogram(dataset))
            self._pending_assessments.put(
                (image, self._classifier.iter_assessments([image.topogram]))
            )

    def _build_reports(self):
        results_by_study = defaultdict(list)
        while True:
            image, (assessment,) = self._pending_assessments.get()
            result = build_result(self._classifier, image.source, assessment)
            study_uid = image.source.StudyInstanceUID
            results_by_study[study_uid].append(ImageResult(result, image))
            if len(results_by_study[study_uid]) < _TOPOGRAMS_PER_STUDY:
                continue
            image_results = results_by_study.pop(study_uid)
            study = StudyResult([image_result.result for image_result in image_results])
            revision = Revision(header=image.source)
            reports = build_reports(
                ReportInput(study, image_results, self._classifier.manifest, revision)
            )
            self._write_durably(*(report.data for report in reports))
            self._outgoing_reports.put(reports)

    def _send_reports(self):
        pacs = DicomDestination(
            name="pacs", ae_title="PACS", host="127.0.0.1", port=self._pacs_port
        )
        client = CStoreClient(pacs, _AE_TITLE)
        while True:
            try:
                reports = self._outgoing_reports.get(timeout=_ASSOCIATION_IDLE_TIMEOUT_SECONDS)
            except queue.Empty:
                client.close()
                continue
            client.open()
            for report in reports:
                client.send(report)


def main():
    bundle_directory, directory, port, pacs_port = sys.argv[1:]
    classifier = Classifier(open_bundle(Path(bundle_directory)))
    pipeline = Pipeline(classifier, Path(directory), int(pacs_port))
    pipeline.start_threads()
    entity = ApplicationEntity(_AE_TITLE)
    entity.add_supported_context(CTImageStorage)
    DimseServer(entity, ("127.0.0.1", int(port)), [(evt.EVT_C_STORE, pipeline.handle_store)])
    gc.freeze()  # The node does this too, after its startup.
    serve_pause_requests(pipeline.is_running)


if __name__ == "__main__":
    main()
