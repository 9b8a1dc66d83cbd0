"""`toponode backfill` and the poller, against a scripted PACS."""

import json
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import pytest
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import build_context
from structlog.testing import capture_logs

from tests.support import queue
from tests.support.images import copy_with_attributes
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.sources import (
    PAST_STUDY_TIME,
    PENDING,
    ScriptedSource,
    build_archived_study,
    build_find_responses,
    build_retrieve_responses,
    get_instance_uids,
)
from tests.support.subprocesses import TOPONODE_EXECUTABLE
from toponode.backfill import poller, query_retrieve_client, retriever
from toponode.dimse import limits
from toponode.service.demo import LOOPBACK
from toponode.settings.loader import load_settings
from toponode_db.queue import job_queries, jobs

MARCH_OPTIONS = "--since", "2024-03-01", "--until", "20240331"
LATER_STUDY_TIME = PAST_STUDY_TIME + timedelta(days=20)


class BackfillOutput(NamedTuple):
    stdout: str
    error: str  # Empty if the command succeeded.

    @property
    def states(self):
        """The state of each study, if the command was run with --json."""
        return [study["state"] for study in json.loads(self.stdout)["studies"]]


@pytest.fixture
def source(node, exit_stack):
    source = exit_stack.enter_context(ScriptedSource())
    node.configure(sources=[source.build_source_settings()])
    return source


def run_backfill(node, *arguments):
    result = node.run_command("backfill", "--rate", "6000", *arguments, expect_success=None)
    _, _, error = result.stderr.partition("Error: ")
    return BackfillOutput(result.stdout, error)


def create_poller(node, monkeypatch):
    monkeypatch.setattr(poller, "DEFAULT_STUDIES_PER_MINUTE", 6000)
    settings = load_settings(node.config)
    return poller.Poller(settings.sources[0], settings, node.database)


def get_received_uids(node):
    return sorted(job.sop_instance_uid for job in node.list_jobs())


def test_live_jobs_are_claimed_before_backfilled_jobs(node, source):
    source.images = build_archived_study(slices=7)

    output = run_backfill(node, *MARCH_OPTIONS)
    live_job_id = queue.add_job(node.database)

    assert not output.error
    assert "The reports are withheld" in output.stdout
    assert [claim.job_id for claim in jobs.claim_jobs(node.database, 3)] == [live_job_id, 1, 2]


def test_dry_run_retrieves_and_records_nothing(node, source):
    source.images = build_archived_study() + build_archived_study(
        LATER_STUDY_TIME, StudyDescription="CT head"
    )

    output = run_backfill(node, *MARCH_OPTIONS, "--dry-run", "--json")

    assert output.states == ["would_retrieve", "passed_over"]
    assert source.retrieves == []
    assert node.list_jobs() == []
    assert node.get_audit_details("retrieval") == []


def test_dry_run_does_not_create_data_directory(node, source, tmp_path):
    source.images = build_archived_study() + build_archived_study(
        LATER_STUDY_TIME, StudyDescription="CT head"
    )
    node.configure(sources=[source.build_source_settings()], data_dir=tmp_path / "new")

    output = run_backfill(node, *MARCH_OPTIONS, "--dry-run", "--studies", "all")

    assert "would retrieve: 2" in output.stdout
    assert not (tmp_path / "new").exists()


def test_study_selected_by_studies_option_is_not_held(node, source):
    source.images = build_archived_study(StudyDescription="", AccessionNumber="B2")

    output = run_backfill(node, "--accession", "B1", "B2", "--studies", "colonography_or_unnamed")

    assert "No study has accession number B1." in output.stdout
    assert [job.state for job in node.list_jobs()] == ["queued"] * 2


def test_backfill_reports_empty_result(node, source):
    output = run_backfill(node, *MARCH_OPTIONS)

    assert output.stdout == "pacs returned no study for 2024-03-01 to 2024-03-31.\n"
    assert not output.error


def test_rate_option_delays_next_study(node, source):
    retrieve_times = []

    def record_retrieve_time(instances):
        retrieve_times.append(time.monotonic())
        return build_retrieve_responses(instances)

    source.images = build_archived_study() + build_archived_study(LATER_STUDY_TIME)
    source.respond_to_retrieve = record_retrieve_time
    start_time = time.monotonic()

    run_backfill(node, *MARCH_OPTIONS, "--rate", "60")

    assert retrieve_times[2] - start_time >= 1  # The first study needs two retrieves.


@pytest.mark.parametrize("failure", [0xA702, 0xB000, "disconnect"])
def test_failed_series_is_skipped_and_retried_by_next_run(node, source, failure):
    def fail_first_retrieve(instances):
        if len(source.retrieves) > 1:
            return build_retrieve_responses(instances)
        if failure == "disconnect":
            source.stop()
            source.start()
            return []
        return [1, (failure, None)]

    source.images = build_archived_study() + build_archived_study(LATER_STUDY_TIME)
    source.respond_to_retrieve = fail_first_retrieve

    first_output = run_backfill(node, *MARCH_OPTIONS, "--json")
    second_output = run_backfill(node, *MARCH_OPTIONS, "--json")

    assert first_output.states == ["failed", "retrieved"]
    assert first_output.error.startswith("1 study failed")
    assert second_output.states == ["retrieved", "already_retrieved"]
    assert len(source.retrieves) == 5
    assert get_received_uids(node) == get_instance_uids(source.images)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_resumed_run_skips_finished_series(node, source, signal_number):
    process_ended = threading.Event()

    def block_after_first_retrieve(instances):
        if len(source.retrieves) > 1:
            assert process_ended.wait(60)
        return build_retrieve_responses(instances)

    source.images = build_archived_study()
    source.respond_to_retrieve = block_after_first_retrieve
    command = [TOPONODE_EXECUTABLE, "backfill", *MARCH_OPTIONS, "--config", node.config]
    # A process that a shell starts in the background inherits an ignored SIGINT.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint
    ) as process:
        wait_until(lambda: len(source.retrieves) == 2, 60)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=10)
    process_ended.set()

    run_backfill(node, *MARCH_OPTIONS)

    assert "Traceback" not in stderr
    supine_uid, prone_uid = (image.SeriesInstanceUID for image in source.images)
    retrieved_uids = [identifier.SeriesInstanceUID for identifier in source.retrieves]
    assert retrieved_uids == [supine_uid, prone_uid, prone_uid]
    assert get_received_uids(node) == get_instance_uids(source.images)


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("series_uid", ["", "*"])
def test_series_without_usable_uid_is_never_retrieved(node, source, series_uid):
    source.images = [copy_with_attributes(build_archived_study()[0], SeriesInstanceUID=series_uid)]

    assert run_backfill(node, *MARCH_OPTIONS, "--json").states == ["failed"]
    assert source.retrieves == []


def test_retrieve_is_canceled_if_series_has_grown_since_query(node, source):
    supine, _, *slices = build_archived_study(slices=40)
    source.images = [supine]
    source.respond_to_retrieve = lambda _: build_retrieve_responses(slices)

    assert "more than 6 images" in run_backfill(node, *MARCH_OPTIONS).stdout


def test_series_count_is_used_if_image_queries_are_refused(node, source):
    def refuse_image_queries(query, matches):
        if query.QueryRetrieveLevel == "IMAGE":
            return [(0xA900, None)]
        return build_find_responses(query, matches)

    source.images = build_archived_study(slices=7)
    source.respond_to_find = refuse_image_queries

    assert not run_backfill(node, *MARCH_OPTIONS).error
    assert get_received_uids(node) == get_instance_uids(source.images[:2])


def test_truncation_that_cannot_be_narrowed_fails_run(node, source):
    def return_only_first_study(query, matches):
        if query.QueryRetrieveLevel == "STUDY" and matches:
            return [(PENDING, matches[0]), (0xA700, None)]
        return build_find_responses(query, matches)

    source.images = build_archived_study() + build_archived_study()
    source.respond_to_find = return_only_first_study

    output = run_backfill(node, *MARCH_OPTIONS)

    assert "retrieved: 1" in output.stdout
    assert "Studies of 2024-03-05 may be missing" in output.stdout
    assert "may be missing" in output.error


def test_retrieve_uses_retrieve_timeout(node, source, monkeypatch, exit_stack):
    test_finished = threading.Event()
    exit_stack.callback(test_finished.set)

    def never_respond(_):
        test_finished.wait(60)
        return []

    monkeypatch.setattr(query_retrieve_client, "RETRIEVE_TIMEOUT_SECONDS", 0.1)
    source.images = build_archived_study()[:1]
    source.respond_to_retrieve = never_respond

    assert "did not respond within 0.1 s" in run_backfill(node, *MARCH_OPTIONS).stdout


def test_move_requires_running_node_that_pacs_knows(node, source):
    source.images = build_archived_study() + build_archived_study(LATER_STUDY_TIME)
    node.configure(sources=[source.build_source_settings(retrieve="move")])
    assert "Start `toponode serve`" in run_backfill(node, *MARCH_OPTIONS).error

    with closing(node.database.backend.create_node_lock(["receiver"])) as running_node_lock:
        running_node_lock.try_acquire()
        assert 'or set retrieve = "get"' in run_backfill(node, *MARCH_OPTIONS).error

        source.enable_move_without_destinations()
        error = run_backfill(node, *MARCH_OPTIONS).error
        assert "does not know TOPONODE as a move destination" in error

    assert len(node.get_audit_details("retrieval")) == 1  # The run stopped at the first series.


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ((), "Give either --since"),
        (("--until", "2024-01-01"), "Give either --since"),
        ((*MARCH_OPTIONS, "--accession", "1"), "Give either --since"),
        (("--since", "2024-02-01", "--until", "2024-01-01"), "is after --until"),
        ((*MARCH_OPTIONS, "--rate", "0"), "--rate"),
        ((*MARCH_OPTIONS, "--source", "other"), "one of: pacs"),
        ((*MARCH_OPTIONS, "B1"), "belongs to no option"),
    ],
)
def test_invalid_options_are_rejected_before_any_query(node, source, arguments, expected_error):
    assert expected_error in run_backfill(node, *arguments).error
    assert source.queries == []


def test_poller_retrieves_only_changed_studies_and_approves_live_ones(node, source, monkeypatch):
    poller = create_poller(node, monkeypatch)
    supine, prone = build_archived_study(datetime.now() - timedelta(hours=1))
    older_topogram, _ = build_archived_study(datetime.now() - timedelta(hours=7))
    source.images = [older_topogram, supine, *build_archived_study()]
    poller.poll()

    series_query_count = source.count_queries("SERIES")
    with capture_logs() as log_entries:
        poller.poll()
    assert log_entries == []
    assert source.count_queries("SERIES") == series_query_count

    source.images.append(prone)
    poller.poll()
    claims = jobs.claim_jobs(node.database, 9)
    claimed_jobs = [job_queries.get_job(node.database, claim.job_id) for claim in claims]
    assert [(job.sop_instance_uid, bool(job.needs_approval)) for job in claimed_jobs] == [
        (supine.SOPInstanceUID, False),
        (prone.SOPInstanceUID, False),
        (older_topogram.SOPInstanceUID, True),
    ]
    assert len(source.retrieves) == 3


def test_poller_logs_failure_and_recovery_once(node, source, monkeypatch):
    poller = create_poller(node, monkeypatch)
    source.stop()

    with capture_logs() as log_entries:
        poller.poll()
        poller.poll()
        source.start()
        poller.poll()
        poller.poll()

    assert [entry["event"] for entry in log_entries] == ["poll incomplete", "polling works again"]


@pytest.mark.parametrize("blocked_request", ["association", "query", "retrieve"])
def test_poller_stop_interrupts_blocked_request(
    node, source, exit_stack, monkeypatch, blocked_request
):
    monkeypatch.setattr(limits, "RESPONSE_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(query_retrieve_client, "FIND_TIMEOUT_SECONDS", 3600)
    poller = create_poller(node, monkeypatch)
    source.images = build_archived_study(datetime.now())
    request_received = threading.Event()
    test_finished = threading.Event()
    exit_stack.callback(test_finished.set)

    def never_respond(*_):
        request_received.set()
        test_finished.wait()
        return []

    if blocked_request == "association":
        source.stop()
        silent_server = exit_stack.enter_context(socket.create_server((LOOPBACK, source.port)))
    elif blocked_request == "query":
        source.respond_to_find = never_respond
    else:
        source.respond_to_retrieve = never_respond

    with capture_logs() as log_entries:
        threading.Thread(target=poller.poll, daemon=True).start()
        if blocked_request == "association":
            connection, _ = silent_server.accept()
            exit_stack.enter_context(connection)
        else:
            assert request_received.wait(30)
        poller.stop()

    assert log_entries == []


def test_past_study_is_reported_without_waiting_for_second_position(site, exit_stack):
    source = exit_stack.enter_context(ScriptedSource())
    source.images = build_archived_study()[:1]

    site.configure(sources=[source.build_source_settings()]).run_command("backfill", *MARCH_OPTIONS)

    assert site.run_worker_and_deliver().list_jobs()[0].reports.is_incomplete


def test_images_moved_to_wrong_address_are_retrieved_by_next_run(
    node, source, exit_stack, monkeypatch
):
    def handle_move(event):
        contexts = [build_context(CTImageStorage, ExplicitVRLittleEndian)]
        yield LOOPBACK, destination_port, {"contexts": contexts}
        yield from build_retrieve_responses(source.find_images(event.identifier))

    monkeypatch.setattr(retriever, "ARRIVAL_TIMEOUT_SECONDS", 0.3)
    wrong_destination = exit_stack.enter_context(Pacs(classes=[CTImageStorage]))
    wrong_destination.entity.require_called_aet = False
    source.images = build_archived_study()
    source.enable_move(handle_move)
    node.configure(sources=[source.build_source_settings(retrieve="move")]).start()

    destination_port = wrong_destination.port
    assert "they did not arrive" in run_backfill(node, *MARCH_OPTIONS).stdout
    assert len(wrong_destination.stored) == 2

    destination_port = node.port
    assert not run_backfill(node, *MARCH_OPTIONS).error
    assert len(node.list_jobs()) == 2


def test_backfill_tolerates_missing_parent_uids_and_refused_large_queries(node, source):
    def respond_like_limited_pacs(query, matches):
        if query.QueryRetrieveLevel != "STUDY":
            return [
                (PENDING, copy_with_attributes(match, StudyInstanceUID=None)) for match in matches
            ]
        if len(matches) > 1:
            return [(0xC000, None)]
        return build_find_responses(query, matches)

    source.images = build_archived_study() + build_archived_study(LATER_STUDY_TIME)
    source.respond_to_find = respond_like_limited_pacs

    assert not run_backfill(node, *MARCH_OPTIONS).error
    assert len(node.list_jobs()) == 4
