"""Tests which peers the listener accepts, which instances it stores, and how it responds."""

import signal
from io import BytesIO
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pynetdicom import AllStoragePresentationContexts, build_context
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind, Verification

from tests.support import images
from tests.support.fast_discard import FAST_DISCARD_MODES, use_fast_discard_mode
from tests.support.images import copy_with_attributes, create_topogram
from tests.support.in_process_node import InProcessNode
from tests.support.polling import wait_until
from tests.support.raw_sender import DATA_FRAGMENT, RawSender, encode_data_set
from toponode.intake.receiver import ReceivedInstance, Receiver
from toponode.settings.schema import Sender, Settings
from toponode_db.queue import job_queries, search, studies
from toponode_db.reasons import ReasonCode

VERIFICATION_CONTEXTS = [build_context(Verification)]
CALLING_AE_TITLE_NOT_RECOGNIZED = 3
CALLED_AE_TITLE_NOT_RECOGNIZED = 7
C_STORE_RSP = 0x8001


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with InProcessNode(tmp_path_factory.mktemp("shared") / "node") as node:
        yield node.start()


def test_listener_accepts_only_configured_senders_that_call_its_ae_title(node):
    senders = [{"ae_title": "STORESCU", "host": "127.0.0.1"}, {"ae_title": "A.B-C D"}]
    node.configure(senders=senders).start()

    for calling_ae_title in ("STORESCU", "A.B-C D"):
        association = node.associate(VERIFICATION_CONTEXTS, calling_ae_title)
        assert association.send_c_echo().Status == 0
        association.release()

    for options, expected_reason in (
        ({"calling": "S"}, CALLING_AE_TITLE_NOT_RECOGNIZED),
        ({"bind_address": ("127.0.0.2", 0)}, CALLING_AE_TITLE_NOT_RECOGNIZED),
        ({"called": "ANY-SCP"}, CALLED_AE_TITLE_NOT_RECOGNIZED),
    ):
        association = node.associate(VERIFICATION_CONTEXTS, **options)
        assert association.is_rejected
        assert association.acceptor.primitive.diagnostic == expected_reason
    assert "Configure the sender to call TOPONODE" in node.log
    assert "[[senders]]" in node.log


def test_listener_rejects_association_without_configured_senders(node):
    node.configure(senders=[]).start()

    assert node.associate(VERIFICATION_CONTEXTS).is_rejected


def test_listener_accepts_every_storage_context_but_no_query(node):
    node.start()
    sop_class_contexts = [
        build_context(item.abstract_syntax) for item in AllStoragePresentationContexts
    ]
    transfer_syntax_contexts = [
        build_context(uid.CTImageStorage, syntax) for syntax in uid.AllTransferSyntaxes
    ]
    query_context = build_context(StudyRootQueryRetrieveInformationModelFind)

    # An association can propose at most 128 contexts.
    for storage_contexts in (
        sop_class_contexts[:120],
        sop_class_contexts[120:],
        transfer_syntax_contexts,
    ):
        association = node.associate([*storage_contexts, query_context])
        rejected_classes = [context.abstract_syntax for context in association.rejected_contexts]
        assert rejected_classes == [query_context.abstract_syntax]
        association.release()


def test_listener_prefers_lossless_transfer_syntax(node):
    syntaxes = [uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian]

    association = node.start().associate([build_context(uid.CTImageStorage, syntaxes)])

    assert association.accepted_contexts[0].transfer_syntax == [uid.JPEGLosslessSV1]
    association.release()


@pytest.mark.parametrize("mode", FAST_DISCARD_MODES)
def test_intake_creates_jobs_for_topograms_and_counts_other_instances(node, exit_stack, mode):
    exit_stack.enter_context(use_fast_discard_mode(mode))
    study = images.create_phantom_study()
    topograms = study.scan_topograms()
    slices = study.scan_slices(5)
    private_instance = copy_with_attributes(slices[0], SOPClassUID="1.3.12.2.1107.5.9.1")
    mr_localizer = copy_with_attributes(topograms[0], SOPClassUID=uid.MRImageStorage)

    statuses = node.start().send(*topograms, *slices, private_instance, mr_localizer, topograms[0])

    assert set(statuses) == {0}
    repeated_job, _ = node.wait_until_idle(2)
    wait_until(lambda: studies.load_study_counts(node.database, repeated_job.study_id).others == 7)
    counts = studies.load_study_counts(node.database, repeated_job.study_id)
    assert counts.topograms == 2
    assert counts.repeats == 1
    assert repeated_job.repeats == 1


@pytest.mark.process
def test_intake_stores_image_durably_before_responding(node):
    image = create_topogram()
    assert node.start().send(image) == [0]

    node.stop(signal.SIGKILL)

    assert dcmread(BytesIO(job_queries.load_job_image(node.database, 1))) == image
    assert node.start().wait_until_idle(1)[0].state == "done"


@pytest.mark.parametrize("syntax", images.LOSSLESS_SYNTAXES[:3], ids=lambda syntax: syntax.keyword)
def test_intake_reads_header_in_every_encoding(node, syntax, tmp_path):
    image = create_topogram("large")

    assert node.start().send(images.transcode_image(image, syntax, tmp_path)) == [0]

    (job,) = node.wait_until_idle(1)
    assert job.study.patient_id == image.PatientID
    assert job.result.size == "large"


@pytest.mark.parametrize("data", [b"", b"junk" * 99, bytes(500)], ids=["empty", "text", "zeros"])
def test_receiver_stores_unreadable_instance_only_if_it_is_ct(database, data):
    receiver = Receiver(Settings(), database)

    for sop_class in (uid.CTImageStorage, uid.MRImageStorage):
        instance = ReceivedInstance(
            sop_class, uid.UID("1.2"), uid.ExplicitVRLittleEndian, data, len(data)
        )
        receiver.receive(Sender(ae_title="CT"), instance)

    (job,) = search.find_jobs(database)
    assert job.state == "failed"
    assert job.reason_code == ReasonCode.UNREADABLE
    assert job_queries.load_job_image(database, job.id).endswith(data)


@pytest.mark.parametrize("mode", FAST_DISCARD_MODES)
@settings(max_examples=60)
@given(
    is_topogram=st.booleans(),
    is_complete=st.booleans(),
    split_offsets=st.sets(st.integers(1, 3800), max_size=4),
)
def test_intake_stores_only_complete_topograms_for_any_fragmentation(
    shared_node, mode, is_topogram, is_complete, split_offsets
):
    (image,) = images.create_phantom_study().scan_slices(1)
    image = copy_with_attributes(image, PixelData=bytes(3000))
    if is_topogram:
        image.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        image.StudyDescription = "Chest"  # The job is held, so no time is spent on inference.
    data_set = encode_data_set(image)

    with use_fast_discard_mode(mode), RawSender(shared_node.port) as sender:
        sender.send_command(image.SOPInstanceUID)
        for start, end in pairwise([0, *sorted(split_offsets), None]):
            sender.send_fragment(data_set[start:end], DATA_FRAGMENT)
        if is_complete:
            response = sender.finish_store()
            assert response.Status == 0
            assert response.AffectedSOPInstanceUID == image.SOPInstanceUID
            assert response.CommandField == C_STORE_RSP
            assert response.MessageIDBeingRespondedTo == 1
            next_slice = copy_with_attributes(image, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
            assert sender.store(encode_data_set(next_slice)).Status == 0

    database = shared_node.database
    jobs = list(search.find_jobs(database, search.JobFilter(search=image.SOPInstanceUID)))
    if is_topogram and is_complete:
        (job,) = jobs
        assert job_queries.load_job_image(database, job.id).endswith(data_set)
    else:
        assert jobs == []
