"""Tests how the node recovers from failures of its worker, clock, database and disk."""

import os
import resource
import signal
import stat
import sys
import time
from contextlib import closing

import apsw
import pytest

from tests.support.faults import OffsetClock, fill_disk, mount_small_disk
from tests.support.images import create_topogram
from tests.support.in_process_node import InProcessNode
from tests.support.node import Node
from tests.support.polling import wait_until
from tests.support.raw_sender import RawSender, encode_data_set
from toponode.settings.loader import load_settings
from toponode.system.supervision.child_process import StartError
from toponode.system.supervision.supervisor import WorkerSupervisor
from toponode_db.queue.jobs import MAX_ATTEMPTS

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700

# No real image is known to crash or hang the worker, so this sitecustomize module makes the worker
# do so for particular Patient IDs.
FAULT_INJECTION_SOURCE = """
import os, sys, time

if "toponode.worker" in sys.orig_argv:
    from toponode_model import topogram

    original_read_topogram = topogram.read_topogram

    def read_topogram_with_faults(dataset):
        while dataset.PatientID == "WAIT" and not os.path.exists(f"{__file__}.resume"):
            time.sleep(0.01)
        if dataset.PatientID == "ABORT":
            os.abort()
        if dataset.PatientID == "HANG":
            time.sleep(999)
        return original_read_topogram(dataset)

    topogram.read_topogram = read_topogram_with_faults
"""


@pytest.fixture
def worker_faults(tmp_path, monkeypatch):
    """Install the faults, and return a function that unblocks the image of the patient "WAIT"."""
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION_SOURCE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    return (tmp_path / "sitecustomize.py.resume").touch


# Worker failures


@pytest.mark.process
def test_killed_worker_is_replaced_without_duplicating_reports(node, pacs, worker_faults):
    unblock_waiting_image = worker_faults
    node.configure(pacs.build_destination_settings())
    node.start()
    node.send(*(create_topogram() for _ in range(5)), create_topogram(PatientID="WAIT"))
    wait_until(lambda: node.list_jobs()[5].state == "running")
    node.send(*(create_topogram() for _ in range(6)))

    node.send_worker_signal(signal.SIGKILL)
    unblock_waiting_image()

    jobs = node.wait_until_idle(12)
    assert {job.state for job in jobs} == {"done"}
    assert jobs[5].attempts == 2
    assert len(pacs.offered) == 24
    assert "SIGKILL" in node.log


@pytest.mark.process
def test_backward_clock_step_does_not_delay_worker_restart(node, pacs, tmp_path):
    clock = OffsetClock(tmp_path)
    node.configure(pacs.build_destination_settings())
    node.start(command_prefix=clock.prefix)
    clock.set_offset(86400)
    time.sleep(1)  # The node's threads compute their next deadlines while the clock is ahead.
    clock.set_offset(0)

    node.send_worker_signal(signal.SIGKILL)
    node.send(create_topogram())

    assert node.wait_until_idle(1)[0].state == "done"
    assert "worker died" in node.log


@pytest.mark.slow
@pytest.mark.process
@pytest.mark.usefixtures("worker_faults")
@pytest.mark.parametrize(("patient_id", "expected_cause"), [("ABORT", "SIGABRT"), ("HANG", "hung")])
def test_image_that_crashes_or_hangs_worker_fails_only_its_own_job(
    node, pacs, patient_id, expected_cause
):
    node.configure(pacs.build_destination_settings(), limits={"job_seconds": 4})
    node.start()

    node.send_worker_signal(signal.SIGSTOP)  # The worker will claim the three jobs as one batch.
    node.send(create_topogram(), create_topogram(PatientID=patient_id), create_topogram())
    node.send_worker_signal(signal.SIGCONT)

    jobs = node.wait_until_idle(3, timeout_seconds=120)
    assert [job.state for job in jobs] == ["done", "failed", "done"]
    assert jobs[1].attempts == MAX_ATTEMPTS
    assert expected_cause in jobs[1].reason
    assert len(pacs.offered) == 4


@pytest.mark.process
@pytest.mark.slow
def test_worker_that_hangs_while_idle_is_replaced(node):
    node.configure(limits={"job_seconds": 4})
    node.start()

    node.send_worker_signal(signal.SIGSTOP)
    node.send(create_topogram())

    assert node.wait_until_idle(1)[0].state == "done"


@pytest.mark.process
@pytest.mark.slow
def test_worker_restart_is_retried_after_running_out_of_file_descriptors(node):
    node.start()
    main_pid = node.process.pid
    worker_pid = node.wait_for_child_pid("toponode.worker")
    soft_limit, hard_limit = resource.prlimit(main_pid, resource.RLIMIT_NOFILE)

    resource.prlimit(main_pid, resource.RLIMIT_NOFILE, (8, hard_limit))
    os.kill(worker_pid, signal.SIGKILL)
    wait_until(lambda: "worker cannot start" in node.log)
    resource.prlimit(main_pid, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))

    node.send(create_topogram())
    assert node.wait_until_idle(1)[0].state == "done"


def test_worker_start_times_out_if_bundle_loading_hangs(node, tmp_path, monkeypatch):
    monkeypatch.setattr("toponode.system.supervision.child_process._START_TIMEOUT_SECONDS", 0.5)
    bundle_directory = tmp_path / "bundle"
    bundle_directory.mkdir()
    os.mkfifo(bundle_directory / "manifest.json")  # Opening a FIFO with no writer blocks forever.
    node.configure(model={"bundle": bundle_directory})
    supervisor = WorkerSupervisor(load_settings(node.config), 20)

    with closing(supervisor), pytest.raises(StartError, match="hung"):
        supervisor.await_start()


# Back pressure and shutdown


@pytest.mark.process
def test_full_queue_refuses_images_until_jobs_finish(node):
    node.configure(limits={"queued_jobs": 2})
    node.start()
    node.send_worker_signal(signal.SIGSTOP)
    images = [create_topogram() for _ in range(3)]

    assert node.send(*images) == [SUCCESS, SUCCESS, OUT_OF_RESOURCES]
    assert "limits.queued_jobs" in node.log

    node.send_worker_signal(signal.SIGCONT)
    node.wait_until_idle(2)
    assert node.send(images[2]) == [SUCCESS]


@pytest.mark.process
def test_sigterm_completes_transfer_in_progress(node):
    image_bytes = encode_data_set(create_topogram())
    node.start()
    with RawSender(node.port) as sender, RawSender(node.port) as idle_sender:
        sender.send_command()
        sender.send_fragment(image_bytes[:5000], 0)

        node.process.terminate()

        assert idle_sender.read_pdu_type() is None  # The node has closed the idle connection.
        assert sender.finish_store(image_bytes[5000:]).Status == SUCCESS
    assert node.process.wait(20) == 0
    assert node.list_jobs()[0].state in ("queued", "done")


# The database and the disk


def test_locked_database_refuses_images_until_unlocked(node, pacs, monkeypatch):
    monkeypatch.setattr("toponode_db.backends.sqlite.backend.BUSY_TIMEOUT_SECONDS", 0.5)
    image = create_topogram()
    node.configure(pacs.build_destination_settings())
    node.start()

    with closing(apsw.Connection(str(node.database.sqlite_path))) as locking_connection:
        locking_connection.execute("BEGIN IMMEDIATE")
        assert node.send(image) == [OUT_OF_RESOURCES]
        assert "locked" in node.log

    assert node.send(image) == [SUCCESS]
    assert node.wait_until_idle(1)[0].state == "done"


@pytest.mark.slow
def test_full_disk_loses_no_acknowledged_job(tmp_path, pacs):
    # The node's log is on the small disk too.
    with mount_small_disk(tmp_path / "disk", 100) as disk, Node(disk / "node") as node:
        node.configure(pacs.build_destination_settings(), limits={"job_seconds": 5})
        node.start()
        node.send_worker_signal(signal.SIGSTOP)
        queued_image = create_topogram()
        refused_image = create_topogram()
        assert node.send(queued_image) == [SUCCESS]

        with fill_disk(disk):
            node.send_worker_signal(signal.SIGCONT)
            assert node.send(refused_image) == [OUT_OF_RESOURCES]
            node.stop(signal.SIGKILL)
            node.start(wait_until_ready=False)
            wait_until(
                lambda: node.is_listening() and node.send(refused_image) == [OUT_OF_RESOURCES]
            )

        assert node.send(refused_image) == [SUCCESS]
        assert [job.state for job in node.wait_until_idle(2)] == ["done"] * 2
        assert len(pacs.offered) == 4
        assert "storing topograms again" in node.log


def test_nearly_full_disk_refuses_images_until_space_is_freed(tmp_path):
    image = create_topogram()
    with (
        mount_small_disk(tmp_path / "disk", 20) as disk,
        InProcessNode(tmp_path / "node", disk / "data") as node,
    ):
        node.start()

        with fill_disk(disk):
            assert node.send(image) == [OUT_OF_RESOURCES]
            assert "nearly full" in node.log

        assert node.send(image) == [SUCCESS]
        assert node.wait_until_idle(1)[0].state == "done"


@pytest.mark.process
def test_data_files_are_private_regardless_of_umask(node):
    node.configure(data_dir="fresh/data", backup={"folder": "fresh/backups"})
    node.start(command_prefix=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    node.send(create_topogram())
    wait_until(lambda: "backup written" in node.log)

    created_paths = list((node.directory / "fresh").rglob("*"))

    assert len(created_paths) > 5
    group_and_other_bits = stat.S_IRWXG | stat.S_IRWXO
    assert [path for path in created_paths if path.stat().st_mode & group_and_other_bits] == []
