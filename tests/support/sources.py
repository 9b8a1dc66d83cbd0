"""Query/Retrieve sources for backfill tests: a scripted PACS, and DCMTK's dcmqrscp."""

import socket
import subprocess
from collections import defaultdict
from datetime import datetime

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid
from pynetdicom import evt
from pynetdicom.sop_class import (
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
)

from tests.support import images
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.subprocesses import find_system_program, run_dcmtk
from toponode.service.demo import LOOPBACK, find_free_port
from toponode_model.dicom import get_text

PAST_STUDY_TIME = datetime(2024, 3, 5, 9, 30)
PENDING = 0xFF00
_UNIQUE_KEYS_BY_LEVEL = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}


def build_archived_study(study_time=PAST_STUDY_TIME, slices=0, **attributes):
    """Return a supine and a prone topogram, followed by a series of `slices` tiny slices.

    The topograms' Series Description does not reveal that they are topograms.
    """
    study = images.create_phantom_study()
    topograms = [
        images.copy_with_attributes(image, SeriesDescription="2.0")
        for image in study.scan_topograms()
    ]
    template = images.copy_with_attributes(study.scan_slices(1)[0], np.zeros((2, 2), np.int16))
    axial_images = [
        images.copy_with_attributes(template, SOPInstanceUID=generate_uid()) for _ in range(slices)
    ]
    timestamp = {"StudyDate": f"{study_time:%Y%m%d}", "StudyTime": f"{study_time:%H%M%S}"}
    return [
        images.copy_with_attributes(image, **timestamp | attributes)
        for image in topograms + axial_images
    ]


def get_instance_uids(instances):
    """Return the sorted SOP Instance UIDs of `instances`."""
    return sorted(instance.SOPInstanceUID for instance in instances)


def build_find_responses(query, matches):
    """Return what a conformant C-FIND handler yields for `matches`."""
    return [(PENDING, match) for match in matches]


def build_retrieve_responses(instances):
    """Return what a conformant C-GET handler yields to send `instances`."""
    return [len(instances), *((PENDING, instance) for instance in instances)]


class ScriptedSource(Pacs):
    """Serves C-FIND and C-GET from `images`, and records the identifiers that it receives.

    To script its behavior, a test replaces `respond_to_find` or `respond_to_retrieve`.
    """

    def __init__(self):
        super().__init__()
        self.entity.add_supported_context(StudyRootQueryRetrieveInformationModelFind)
        self.entity.add_supported_context(StudyRootQueryRetrieveInformationModelGet)
        self.entity.add_supported_context(CTImageStorage, scu_role=True, scp_role=True)
        self.handlers = [(evt.EVT_C_FIND, self._on_find), (evt.EVT_C_GET, self._on_get)]
        self.images = []
        self.queries = []
        self.retrieves = []
        self.respond_to_find = build_find_responses
        self.respond_to_retrieve = build_retrieve_responses

    def build_source_settings(self, **overrides):
        """Return this PACS as a [[sources]] entry."""
        address = {"name": "pacs", "ae_title": "PACS", "host": LOOPBACK, "port": self.port}
        return address | {"retrieve": "get"} | overrides

    def enable_move(self, on_move):
        """Restart the server, with `on_move` as its C-MOVE handler."""
        self.entity.add_supported_context(StudyRootQueryRetrieveInformationModelMove)
        self.handlers.append((evt.EVT_C_MOVE, on_move))
        self.stop()
        self.start()

    def enable_move_without_destinations(self):
        """Respond to every C-MOVE with Move Destination Unknown."""
        self.enable_move(lambda event: iter([(None, None)]))

    def count_queries(self, level):
        """Return the number of queries received at the Query/Retrieve Level `level`."""
        return sum(query.QueryRetrieveLevel == level for query in self.queries)

    def find_images(self, identifier):
        """Return the images that match the UIDs and the Study Date of `identifier`."""
        uids = {
            keyword: get_text(identifier, keyword) for keyword in _UNIQUE_KEYS_BY_LEVEL.values()
        }
        first_date, _, last_date = get_text(identifier, "StudyDate").partition("-")
        return [
            image
            for image in self.images
            if all(image.get(keyword) == uid for keyword, uid in uids.items() if uid)
            and (not first_date or first_date <= image.StudyDate <= (last_date or first_date))
        ]

    def _on_find(self, event):
        query = event.identifier
        self.queries.append(query)
        unique_key = _UNIQUE_KEYS_BY_LEVEL[query.QueryRetrieveLevel]
        images_by_uid = defaultdict(list)
        for image in self.find_images(query):
            images_by_uid[image.get(unique_key)].append(image)
        matches = [_build_match(query, instances) for instances in images_by_uid.values()]
        yield from self.respond_to_find(query, matches)

    def _on_get(self, event):
        self.retrieves.append(event.identifier)
        yield from self.respond_to_retrieve(self.find_images(event.identifier))


def _build_match(query, instances):
    """Return the keys of `query` for the study, series or image that `instances` make up."""
    match = Dataset()
    for key in query:
        is_count = key.keyword.endswith("Instances")
        setattr(match, key.keyword, len(instances) if is_count else instances[0].get(key.keyword))
    match.QueryRetrieveLevel = query.QueryRetrieveLevel
    return match


class Dcmqrscp:
    """DCMTK's archive, which returns no counts, no Modalities in Study and no Image Type."""

    def __init__(self, directory, node_port):
        self.port = find_free_port()
        self._storage_directory = directory / "storage"
        self._storage_directory.mkdir(parents=True)
        self._log_path = directory / "log"
        self._config_path = directory / "dcmqrscp.cfg"
        self._config_path.write_text(
            f"NetworkTCPPort = {self.port}\nMaxPDUSize = 131072\nMaxAssociations = 16\n"
            f"HostTable BEGIN\nnode = (TOPONODE, {LOOPBACK}, {node_port})\nHostTable END\n"
            "VendorTable BEGIN\nVendorTable END\n"
            f"AETable BEGIN\nDCMTK {self._storage_directory} RW (100, 1024mb) ANY\nAETable END\n"
        )

    def build_source_settings(self, **overrides):
        """Return this archive as a [[sources]] entry."""
        address = {"name": "dcmtk", "ae_title": "DCMTK", "host": LOOPBACK, "port": self.port}
        return address | overrides

    def store_instances(self, instances):
        """Write `instances` to the archive's directory, and index them."""
        paths = [
            images.save_dicom_file(instance, self._storage_directory / instance.SOPInstanceUID)
            for instance in instances
        ]
        run_dcmtk("dcmqridx", self._storage_directory, *paths)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def __enter__(self):
        command = [find_system_program("dcmqrscp"), "--config", self._config_path]
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(command, stderr=log, env={"TCP_NODELAY": "1"})
        wait_until(self._is_listening)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
