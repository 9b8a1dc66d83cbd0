"""Creates a node with five weeks of sample data, a validated bundle and a shadow bundle."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from tests.support.bundles import copy_demo_bundle
from tests.support.console import start_console
from tests.support.images import (
    copy_for_patient,
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
)
from tests.support.in_process_node import InProcessNode
from tests.support.pacs import Pacs
from tests.support.stepped_node import SteppedNode
from toponode_db import feedback
from toponode_model.bundle import open_bundle

PATIENT_NAMES = [
    "van der Berg^Anneke^Maria",
    "García Muñoz^José",
    "Yamada^Tarou=山田^太郎=やまだ^たろう",
    "O'Neill-Smith^Zoë",
]
LONG_PATIENT_ID = "urn:oid:2.999.1.2.3.4.5.6.7.8.9.10.11.12.13.14:00000000012345678"
JOB_COUNT = 30
FEEDBACK_COUNT = 6
DROPPED_STUDY_COUNT = 7


@contextmanager
def run_sample_site(directory, database_url=None):
    """Run a node with the sample data, two destinations and the console.

    Job n belongs to patient Pn, and every third job has a polyp. The first six jobs have feedback.
    The shadow bundle classifies every image as positive.
    """
    primary_bundle = copy_demo_bundle(directory / "site-bundle", validated=True)
    flat_calibration = open_bundle().manifest.calibration.model_copy(update={"temperature": 1000})
    shadow_bundle = copy_demo_bundle(directory / "flags-all", calibration=flat_calibration)
    model_settings = {"bundle": primary_bundle, "shadow": shadow_bundle}
    with Pacs() as pacs, Pacs("research-archive-of-the-university") as archive:
        destinations = [
            pacs.build_destination_settings(research_archive=False),
            archive.build_destination_settings(),
        ]
        with SteppedNode(directory / "past", database_url, directory / "data") as stepped_node:
            _add_sample_data(
                stepped_node.configure(*destinations, wait_seconds=0, model=model_settings)
            )
        with InProcessNode(directory / "node", directory / "data", database_url) as node:
            node.url = start_console(node, *destinations, model=model_settings)
            node.pacs = pacs
            yield node


def _add_sample_data(stepped_node):
    images_by_label = {"none": create_topogram(), "large": create_topogram("large")}
    patient_names = dict(enumerate(PATIENT_NAMES, 1))
    for job_id in range(1, JOB_COUNT + 1):
        label = "none" if job_id % 3 else "large"
        image = copy_with_attributes(
            copy_for_patient(images_by_label[label], job_id),
            SpecificCharacterSet="ISO_IR 192",
            PatientName=patient_names.get(job_id, f"Phantom^Number {job_id}"),
            PatientID=LONG_PATIENT_ID if job_id == JOB_COUNT else f"P{job_id}",
            AccessionNumber=f"A{job_id:04d}",
        )
        age = timedelta(days=1.2 * (JOB_COUNT - job_id), hours=2)
        with _set_clock_back(stepped_node.database, age):
            stepped_node.send(image).run_worker().expire_study_waits().run_worker_and_deliver()
        if job_id <= FEEDBACK_COUNT:
            feedback.record_feedback(stepped_node.database, "user:viewer", job_id, label)
    stepped_node.expire_study_waits().run_worker_and_deliver()

    axial_slice = create_phantom_study().scan_slices(1)[0]
    for number in range(1, DROPPED_STUDY_COUNT + 1):
        stepped_node.send(copy_with_attributes(axial_slice, StudyInstanceUID=f"2.25.{number}"))


def _set_clock_back(database, offset):
    """Return a context manager in which the clock of `database` is behind by `offset`."""
    backend_class = type(database.backend)
    return patch.object(backend_class, "get_current_time", lambda _: datetime.now(UTC) - offset)
