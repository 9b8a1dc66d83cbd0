"""Backfill from a real Orthanc and from DCMTK's dcmqrscp."""

from datetime import datetime, timedelta

import pytest
from pydicom.uid import JPEGLosslessSV1

from tests.support import images
from tests.support.sources import PAST_STUDY_TIME, Dcmqrscp, build_archived_study, get_instance_uids
from toponode.service.demo import LOOPBACK
from toponode_db.queue import studies

MARCH_OPTIONS = "--since", "2024-03-01", "--until", "2024-03-31", "--rate", "6000"


def start_orthanc_with_instances(start_orthanc, node, instances, **settings):
    archive = start_orthanc(DicomModalities={"node": ["TOPONODE", LOOPBACK, node.port]}, **settings)
    for instance in instances:
        archive.send_request("/instances", images.encode_dicom_file(instance))
    return archive


def assert_received_exactly(node, expected_topograms):
    """Assert that the node received each of `expected_topograms` once, and nothing else."""
    jobs = node.list_jobs()
    assert sorted(job.sop_instance_uid for job in jobs) == get_instance_uids(expected_topograms)
    for job in jobs:
        counts = studies.load_study_counts(node.database, job.study_id)
        assert counts.others == 0
        assert counts.repeats == 0


def get_delivery_states(jobs):
    return {delivery.state for job in jobs for delivery in job.deliveries}


@pytest.mark.parametrize("retrieve", ["move", "get"])
def test_backfill_from_orthanc_retrieves_only_localizers_and_sends_only_with_deliver(
    node, start_orthanc, pacs, tmp_path, retrieve
):
    march_study = build_archived_study(slices=20)
    march_study[1] = images.transcode_image(march_study[1], JPEGLosslessSV1, tmp_path)
    requested_study = build_archived_study(datetime(2023, 1, 1), slices=3, AccessionNumber="A*")
    head_study = build_archived_study(StudyDescription="CT head", AccessionNumber="A1")
    archive = start_orthanc_with_instances(
        start_orthanc, node, march_study + requested_study + head_study
    )
    node.configure(
        pacs.build_destination_settings(),
        sources=[archive.build_destination_settings(retrieve=retrieve)],
        wait_seconds=900,
    )
    node.start()

    node.run_command("backfill", *MARCH_OPTIONS)
    assert get_delivery_states(node.wait_until_idle(2)) == {"withheld"}
    assert pacs.stored == []

    node.run_json_command("backfill", "--accession", "A*", "--deliver", "--studies", "all")
    jobs = node.wait_until_idle(4)
    assert get_delivery_states(jobs[2:]) == {"sent"}
    assert {report.AccessionNumber for report in pacs.stored} == {"A*"}

    node.stop()
    assert_received_exactly(node, march_study[:2] + requested_study[:2])
    assert "Phantom^" not in node.log


def test_backfill_finds_every_study_despite_orthanc_match_limit(node, start_orthanc):
    study_times = [PAST_STUDY_TIME + timedelta(minutes=7 * index) for index in range(8)]
    study_times.append(datetime(2024, 3, 30))
    topograms = [build_archived_study(study_time)[0] for study_time in study_times]
    archive = start_orthanc_with_instances(start_orthanc, node, topograms, LimitFindResults=3)
    node.configure(sources=[archive.build_destination_settings()])

    output = node.run_json_command("backfill", *MARCH_OPTIONS, "--dry-run")

    assert [study["state"] for study in output["studies"]] == ["would_retrieve"] * 9
    assert output["missing"] == []
    assert output["notes"] == []


@pytest.mark.process
@pytest.mark.slow
def test_polling_orthanc_delivers_live_study(node, start_orthanc, pacs):
    supine, prone = build_archived_study(datetime.now())
    archive = start_orthanc_with_instances(start_orthanc, node, [supine])
    node.configure(
        pacs.build_destination_settings(),
        sources=[archive.build_destination_settings(every_minutes=0.005)],
    ).start()
    node.wait_until_idle(1)

    archive.send_request("/instances", images.encode_dicom_file(prone))

    assert get_delivery_states(node.wait_until_idle(2)) == {"sent"}
    check_statuses = {check["name"]: check["status"] for check in node.run_json_command("doctor")}
    assert check_statuses["source orthanc"] == "ok"
    assert node.stop() == 0
    assert "poll incomplete" not in node.log


@pytest.mark.parametrize("retrieve", ["move", "get"])
def test_backfill_from_dcmqrscp_retrieves_only_localizers(node, exit_stack, tmp_path, retrieve):
    archive = exit_stack.enter_context(Dcmqrscp(tmp_path / "dcmtk", node.port))
    long_study = build_archived_study(slices=30)
    later_study = build_archived_study(PAST_STUDY_TIME + timedelta(hours=5), slices=7)
    archive.store_instances(long_study + later_study)
    node.configure(sources=[archive.build_source_settings(retrieve=retrieve)])
    if retrieve == "move":
        node.start()

    output = node.run_json_command("backfill", *MARCH_OPTIONS)

    assert [study["state"] for study in output["studies"]] == ["retrieved"] * 2
    assert not any("may be missing" in notice for notice in output["notes"])
    assert "already retrieved: 2" in node.run_command("backfill", *MARCH_OPTIONS).stdout
    if retrieve == "move":
        node.stop()
    assert_received_exactly(node, long_study[:2] + later_study[:2])
