"""The rate at which the node receives a whole CT study from DCMTK's storescu."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial

from tests.benchmarks.measure import (
    COMPARISON_HEADER,
    format_comparison,
    measure_seconds,
    run_interleaved,
)
from tests.support import images
from tests.support.node import Node
from tests.support.orthanc import Orthanc
from tests.support.polling import wait_until
from tests.support.subprocesses import find_system_program, run_dcmtk
from toponode.service.demo import find_free_port

TABLE_HEADER = COMPARISON_HEADER

_SLICE_COUNT = 1100
_ROUND_COUNT = 15
_MAX_PDU_BYTES = 131072
_ORTHANC_SETTINGS = {
    "MaximumPduLength": _MAX_PDU_BYTES,
    "SyncStorageArea": False,
    "StorageCompression": False,
}
_ORTHANC_LOCALIZER_FILTER = """
function ReceivedInstanceFilter(dicom, origin, info)
  return string.find(dicom.ImageType or '', 'LOCALIZER') ~= nil
end
"""


def run_benchmark(directory):
    measure_transfer = partial(measure_seconds, send_slices, write_slices(directory / "study"))
    with (
        Node(directory / "node") as node,
        Orthanc(directory / "orthanc", _ORTHANC_LOCALIZER_FILTER, **_ORTHANC_SETTINGS) as orthanc,
        _start_discarding_receiver() as storescp_port,
    ):
        node.start()
        durations, orthanc_durations, storescp_durations = run_interleaved(
            _ROUND_COUNT,
            partial(measure_transfer, "TOPONODE", node.port),
            partial(measure_transfer, "ORTHANC", orthanc.port),
            partial(measure_transfer, "ANY", storescp_port),
        )
    workload = f"Receive {_SLICE_COUNT:,} slices"
    for baseline_name, baseline_durations in (
        ("Orthanc, tuned, dropping slices in a filter", orthanc_durations),
        ("`storescp --ignore`, which discards them unread", storescp_durations),
    ):
        yield format_comparison(
            workload, durations, baseline_name, baseline_durations, _format_rate
        )


def write_slices(directory):
    for index, image in enumerate(images.create_phantom_study().scan_slices(_SLICE_COUNT)):
        images.save_dicom_file(image, directory / f"{index:04d}.dcm")
    return directory


def send_slices(slice_directory, called_ae_title, port):
    run_dcmtk("storescu", "+sd", "-aec", called_ae_title, "127.0.0.1", port, slice_directory)


def _format_rate(seconds):
    return f"{_SLICE_COUNT / seconds:,.0f} per second"


@contextmanager
def _start_discarding_receiver():
    """Yield the port of DCMTK's storescp, which neither parses nor stores what it receives."""
    port = find_free_port()
    command = [
        find_system_program("storescp"),
        "--ignore",
        "--max-pdu",
        str(_MAX_PDU_BYTES),
        str(port),
    ]
    with subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"}) as process:
        try:
            wait_until(
                lambda: run_dcmtk("echoscu", "127.0.0.1", port, expect_success=None).returncode == 0
            )
            yield port
        finally:
            process.kill()
