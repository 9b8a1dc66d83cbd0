"""The baseline for the node: a minimal script that uses the same libraries, and stores nothing.

Usage: baseline_script RUNTIME MODEL_FILE PORT PACS_PORT. Each line of input pauses or resumes the
work.
"""

import queue
import socket
import sys
import threading
from collections import defaultdict

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw
from pydicom.sr.codedict import codes
from pydicom.uid import ComprehensiveSRStorage, CTImageStorage, SecondaryCaptureImageStorage
from pynetdicom import AE, evt

from tests.benchmarks.baseline_process import serve_pause_requests
from tests.benchmarks.default_runtimes import INPUT_SIZE_PIXELS, RUNTIME_LOADERS

_TOPOGRAMS_PER_STUDY = 2


def disable_nagle_algorithm(event):
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def build_structured_report(source, score):
    device = hd.sr.DeviceObserverIdentifyingAttributes(uid=hd.UID())
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), "polyp"),
        finding_sites=[hd.sr.FindingSite(codes.SCT.Colon)],
        algorithm_id=hd.sr.AlgorithmIdentification("script", "1"),
        measurements=[hd.sr.Measurement(codes.DCM.Probability, score, codes.UCUM.NoUnits)],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(codes.SCT.PolypOfColon, codes.SCT.Present)
        ],
    )
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        codes.LN.CTUnspecifiedBodyRegion,
        [group],
    )
    return hd.sr.ComprehensiveSR(
        evidence=[source],
        content=content,
        series_instance_uid=hd.UID(),
        series_number=901,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="script",
    )


def build_secondary_capture(source, pixels, score):
    image = Image.fromarray((pixels * 255).astype(np.uint8)).convert("RGB")
    ImageDraw.Draw(image).text((8, 8), f"Polyp: {score:.0%}")
    return hd.sc.SCImage.from_ref_dataset(
        ref_dataset=source,
        pixel_array=np.asarray(image),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        series_instance_uid=hd.UID(),
        series_number=902,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="script",
        patient_orientation=("L", "F"),
    )


def classify_image(predict_logits, source):
    """Return the polyp score of `source`, and its pixels scaled to the range 0 to 1."""
    pixels = source.pixel_array.astype(np.float32)
    pixels = (pixels - pixels.min()) / np.ptp(pixels)
    resized_image = Image.fromarray(pixels).resize((INPUT_SIZE_PIXELS, INPUT_SIZE_PIXELS))
    (logits,) = predict_logits(np.asarray(resized_image)[None] * 2 - 1)
    return round(float(1 - np.exp(logits[0]) / np.exp(logits).sum()), 3), pixels


def send_reports(application_entity, pacs_port, reports):
    handlers = [(evt.EVT_CONN_OPEN, disable_nagle_algorithm)]
    association = application_entity.associate(
        "127.0.0.1", pacs_port, ae_title="PACS", evt_handlers=handlers
    )
    for report in reports:
        association.send_c_store(report)
    association.release()


def build_reports(source, image_results):
    """Return an SR with the study's highest score, and a capture of its images side by side."""
    scores, pixel_arrays = zip(*image_results, strict=True)
    row_count = min(map(len, pixel_arrays))
    pixels = np.hstack([pixel_array[:row_count] for pixel_array in pixel_arrays])
    score = max(scores)
    return build_structured_report(source, score), build_secondary_capture(source, pixels, score)


def main():
    runtime_name, model_path, port, pacs_port = sys.argv[1:]
    predict_logits = RUNTIME_LOADERS[runtime_name](model_path)
    predict_logits(np.zeros((1, INPUT_SIZE_PIXELS, INPUT_SIZE_PIXELS), np.float32))  # Warm up.
    received_datasets = queue.Queue()
    is_running = threading.Event()
    is_running.set()
    application_entity = AE("TOPONODE")
    application_entity.add_supported_context(CTImageStorage)
    application_entity.add_requested_context(ComprehensiveSRStorage)
    application_entity.add_requested_context(SecondaryCaptureImageStorage)

    def handle_store(event):
        event.dataset.file_meta = event.file_meta
        received_datasets.put(event.dataset)
        return 0

    def process_images():
        results_by_study = defaultdict(list)
        while True:
            source = received_datasets.get()
            is_running.wait()
            study_uid = source.StudyInstanceUID
            results_by_study[study_uid].append(classify_image(predict_logits, source))
            if len(results_by_study[study_uid]) == _TOPOGRAMS_PER_STUDY:
                reports = build_reports(source, results_by_study.pop(study_uid))
                send_reports(application_entity, int(pacs_port), reports)

    threading.Thread(target=process_images, daemon=True).start()
    handlers = [(evt.EVT_CONN_OPEN, disable_nagle_algorithm), (evt.EVT_C_STORE, handle_store)]
    application_entity.start_server(("127.0.0.1", int(port)), block=False, evt_handlers=handlers)
    serve_pause_requests(is_running)
    application_entity.shutdown()


if __name__ == "__main__":
    main()
