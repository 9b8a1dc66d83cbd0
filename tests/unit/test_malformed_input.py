"""A malformed topogram is queued, dropped or refused, and any report about it is valid."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pynetdicom.dsutils import encode

from tests.support.images import copy_with_attributes, create_phantom_study
from tests.support.markers import mark_slow
from tests.support.queue import open_test_database
from tests.support.validators import run_dciodvfy
from toponode.intake.header_parser import LimitError
from toponode.intake.receiver import ReceivedInstance, Receiver
from toponode.settings.schema import Sender, Settings
from toponode.worker.image_cache import ImageCache
from toponode.worker.job_processor import JobProcessor
from toponode.worker.study_reporter import StudyReporter
from toponode_db.queue import job_queries, jobs, search
from toponode_model.phantom.scanner import SCANNERS

SOURCE_IMAGE = copy_with_attributes(
    create_phantom_study("small", 0, scanner=SCANNERS[0]).scan_topogram(),
    SpecificCharacterSet="ISO_IR 100",
)
ENCODED_DATASETS = {
    uid.ExplicitVRLittleEndian: encode(SOURCE_IMAGE, is_implicit_vr=False, is_little_endian=True),
    uid.ImplicitVRLittleEndian: encode(SOURCE_IMAGE, is_implicit_vr=True, is_little_endian=True),
}
HEADER_LENGTH = len(ENCODED_DATASETS[uid.ExplicitVRLittleEndian]) - len(SOURCE_IMAGE.PixelData)
# A report copies the source's identifiers unchanged even if they are invalid. It also copies the
# bytes of a name whose character set is declared wrongly, which can be C1 control characters.
TOLERATED_ERROR_FRAGMENTS = (
    *(f"({code:#x})" for code in range(0x80, 0xA0)),
    "Patient ID",
    "Accession Number",
    "UID",
    "invalid data values for Value Representations",
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example_count", [40, mark_slow(300)])
def test_pipeline_survives_malformed_header(demo_classifier, tmp_path_factory, example_count):
    @settings(max_examples=example_count)
    @given(
        syntax=st.sampled_from(list(ENCODED_DATASETS)),
        overwrites=st.lists(
            st.tuples(st.integers(0, HEADER_LENGTH), st.binary(min_size=1, max_size=4)), max_size=4
        ),
        truncated_length=st.none() | st.integers(0, 2 * HEADER_LENGTH),
    )
    def check_example(syntax, overwrites, truncated_length):
        data = bytearray(ENCODED_DATASETS[syntax][:truncated_length])
        for offset, new_bytes in overwrites:
            data[offset : offset + len(new_bytes)] = new_bytes
        directory = tmp_path_factory.mktemp("malformed")

        with open_test_database(directory) as database:
            run_pipeline(database, demo_classifier, syntax, bytes(data))

            for job in search.find_jobs(database):
                assert job.state in ("done", "held", "skipped", "failed")
                assert "unexpected" not in str(job.reason).lower()
                for report in job_queries.load_job_reports(database, job.id):
                    assert find_validation_errors(report, directory) == []

    check_example()


def run_pipeline(database, classifier, syntax, data):
    """Receive the encoded data set `data`, classify it, and build its reports."""
    with contextlib.suppress(LimitError):
        instance = ReceivedInstance(uid.CTImageStorage, uid.UID("1.2"), syntax, data, len(data))
        Receiver(Settings(), database).receive(Sender(ae_title="CT"), instance)
    image_cache = ImageCache(database, 1)
    JobProcessor(database, classifier, image_cache).process_jobs(jobs.claim_jobs(database))
    node_settings = Settings(reports={"wait_seconds": 0})
    StudyReporter(database, node_settings, classifier.manifest, image_cache, "").review_due_studies(
        1
    )


def find_validation_errors(report, directory):
    """Return the errors of dciodvfy for `report`, except those that the source caused."""
    path = directory / "report.dcm"
    path.write_bytes(report.data)
    return [
        error
        for error in run_dciodvfy(path)
        if not any(fragment in error for fragment in TOLERATED_ERROR_FRAGMENTS)
    ]
