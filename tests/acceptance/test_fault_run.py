"""Injects faults in a seeded random order while ten senders store images.

No acknowledged image may be lost or reported twice, and the node's health must show each fault
that persists.
"""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto

import pytest
from sqlalchemy import select

from tests.support.faults import OffsetClock, corrupt_stored_file, fill_disk, mount_small_disk
from tests.support.images import copy_for_patient, create_phantom_study
from tests.support.node import Node
from tests.support.polling import wait_until
from tests.support.postgres import PostgresServer, set_server_as_owner
from tests.support.raw_sender import RawSender, encode_data_set
from toponode_db import audit, schema
from toponode_model.phantom.scanner import SCANNERS

SENDER_AE_TITLES = [f"CT{index}" for index in range(10)]
CLUSTER_ROLES = ["receiver"] * 2 + ["worker"] * 3 + ["courier"] * 2
OUT_OF_RESOURCES = 0xA700


class Fault(Enum):
    KILL_WORKER_PROCESS = auto()
    KILL_RECEIVER_NODE = auto()
    KILL_WORKER_NODE = auto()  # Kills the main process together with its children.
    KILL_DELIVERY_NODE = auto()
    CLOCK_STEP = auto()
    PACS_DOWN = auto()
    PACS_REFUSES = auto()
    PACS_HANGS = auto()
    DISK_FULL = auto()
    DATABASE_DOWN = auto()


KILL_FAULTS = [
    Fault.KILL_WORKER_PROCESS,
    Fault.KILL_RECEIVER_NODE,
    Fault.KILL_WORKER_NODE,
    Fault.KILL_DELIVERY_NODE,
]

# Each of these faults persists until the node's health has one of the listed conditions.
EXPECTED_CONDITIONS = {
    Fault.PACS_DOWN: {"destination_down"},
    Fault.PACS_REFUSES: {"reports_stuck"},
    Fault.PACS_HANGS: {"reports_stuck"},
    Fault.DISK_FULL: {"disk_low", "refusing", "database"},
    Fault.DATABASE_DOWN: {"database"},
}


def wait_until_under_load(condition):
    """Poll `condition` slowly, because it queries a database that is under load."""
    return wait_until(condition, 60, 0.3)


def send_until_acknowledged(ports, calling_ae_title, image):
    """Send `image` to `ports` in turn until one returns Success, as a scanner does."""
    port_cycle = itertools.cycle(ports)

    def try_store():
        with (
            contextlib.suppress(OSError),
            RawSender(next(port_cycle), calling=calling_ae_title) as sender,
        ):
            if sender.accepted:
                response = sender.store(encode_data_set(image), sop_instance=image.SOPInstanceUID)
                return response and response.Status == 0
        return False

    wait_until(try_store, timeout_seconds=600, interval_seconds=0.3)


class Deployment:
    """The nodes of one installation, and the PACS, disk, database and clock for fault injection."""

    def __init__(self, nodes, pacs, disk_directory, clock, server=None):
        """`server` is the PostgreSQL server, or None if the only node uses SQLite."""
        self.nodes = nodes
        self.pacs = pacs
        self.disk_directory = disk_directory
        self.clock = clock
        self.server = server
        self.rng = random.Random(4)

    def list_nodes(self, role):
        return [node for node in self.nodes if node.has_role(role)]

    def restart_stopped_nodes(self):
        """Start every node that is not running, as systemd would. Return whether all are ready."""
        for node in self.nodes:
            if not node.process or node.process.poll() is not None:
                node.start(wait_until_ready=False, command_prefix=self.clock.prefix)
        return all(node.is_ready() for node in self.nodes)

    def wait_until_ready(self):
        wait_until(self.restart_stopped_nodes, timeout_seconds=120)

    def get_health_conditions(self):
        node = self.nodes[0]
        return node.get_health().conditions

    def get_newest_job(self):
        node = self.nodes[0]
        return node.list_jobs()[-1]

    def plan_faults(self, kill_count):
        """Return `kill_count` kills, and the other faults once for each 15 kills, shuffled."""
        other_faults = [
            Fault.PACS_DOWN,
            Fault.PACS_REFUSES,
            Fault.DISK_FULL,
            Fault.CLOCK_STEP,
            Fault.DATABASE_DOWN if self.server else Fault.PACS_HANGS,
        ]
        faults = list(itertools.islice(itertools.cycle(KILL_FAULTS), kill_count))
        faults += other_faults * max(1, kill_count // 15)
        self.rng.shuffle(faults)
        return faults

    def inject_fault(self, fault, send_next_image):
        """Inject `fault`. Unless it is a kill, send an image during the fault and then end it."""
        if fault in KILL_FAULTS:
            self._kill_process(fault)
        elif fault is Fault.CLOCK_STEP:
            for offset_seconds in (30 * 86400, 0):
                self.clock.set_offset(offset_seconds)
                send_next_image()
                time.sleep(2)
        else:
            self.wait_until_ready()
            expected_conditions = EXPECTED_CONDITIONS[fault]
            with self._sustain_fault(fault):
                send_next_image()
                wait_until_under_load(
                    lambda: expected_conditions.intersection(self.get_health_conditions())
                )

    def _kill_process(self, fault):
        roles = {Fault.KILL_RECEIVER_NODE: "receiver", Fault.KILL_DELIVERY_NODE: "courier"}
        node = self.rng.choice(self.list_nodes(roles.get(fault, "worker")))
        if fault is Fault.KILL_WORKER_PROCESS:
            node.send_worker_signal(signal.SIGKILL)
        elif fault is Fault.KILL_WORKER_NODE:
            node.kill_all_processes()
        else:
            node.stop(signal.SIGKILL)

    @contextlib.contextmanager
    def _sustain_fault(self, fault):
        if fault is Fault.DISK_FULL:
            with fill_disk(self.disk_directory):
                yield
        elif fault in (Fault.PACS_DOWN, Fault.DATABASE_DOWN):
            service = self.pacs if fault is Fault.PACS_DOWN else self.server
            service.stop()
            yield
            service.start()
        else:
            fault_ended = threading.Event()

            def refuse_report(_event):
                if fault is Fault.PACS_HANGS:
                    fault_ended.wait(90)
                return OUT_OF_RESOURCES

            original_handler = self.pacs.respond_to_store
            self.pacs.respond_to_store = refuse_report
            yield
            self.pacs.respond_to_store = original_handler
            fault_ended.set()

    def corrupt_and_recover(self, image, port):
        """Corrupt the stored `image` and then its stored reports, and recover from both failures.

        The workers are suspended, and the PACS is down, so nothing is used before it is corrupted.
        """
        node = self.nodes[0]
        self.pacs.stop()
        self._signal_workers(signal.SIGSTOP)
        send_until_acknowledged([port], SENDER_AE_TITLES[0], image)
        corrupt_stored_file(node.database, schema.jobs, self.get_newest_job().id)
        self._signal_workers(signal.SIGCONT)
        wait_until_under_load(lambda: "jobs_failed" in self.get_health_conditions())

        def get_job_with_deliveries():
            job = self.get_newest_job()
            return job if job.deliveries else None

        def get_delivery_states():
            return {delivery.state for delivery in self.get_newest_job().deliveries}

        send_until_acknowledged([port], SENDER_AE_TITLES[0], image)
        job = wait_until_under_load(get_job_with_deliveries)
        with node.database.read() as connection:
            report_id_query = select(schema.reports.c.id).filter_by(set_id=job.reports.id)
            for report_id in connection.scalars(report_id_query).all():
                corrupt_stored_file(node.database, schema.reports, report_id)
        self.pacs.start()
        wait_until_under_load(lambda: get_delivery_states() == {"failed"})
        assert "reports_failed" in self.get_health_conditions()
        node.run_command("queue", "retry", job.id, "--reclassify", "--deliver")

    def _signal_workers(self, signal_number):
        for node in self.list_nodes("worker"):
            node.send_worker_signal(signal_number)


def deploy_single_node(directory, pacs, disk_megabytes, exit_stack):
    """Create one node with every role, whose SQLite database is on a small disk."""
    disk_directory = exit_stack.enter_context(mount_small_disk(directory / "disk", disk_megabytes))
    node = exit_stack.enter_context(Node(directory / "node", disk_directory / "data"))
    return Deployment([node], pacs, disk_directory, OffsetClock(directory))


def deploy_cluster(directory, pacs, disk_megabytes, exit_stack):
    """Create one node for each of `CLUSTER_ROLES`, on a shared PostgreSQL database.

    Only the tables are on the small disk, because PostgreSQL exits if it cannot write its WAL.
    """
    server = exit_stack.enter_context(PostgresServer())
    disk_directory = exit_stack.enter_context(
        mount_small_disk(server.directory / "disk", disk_megabytes)
    )
    tablespace_directory = disk_directory / "tables"
    tablespace_directory.mkdir()
    server.execute(
        f"CREATE TABLESPACE small LOCATION '{set_server_as_owner(tablespace_directory)}'"
    )
    database_url = server.create_database("TABLESPACE small")
    nodes = [
        exit_stack.enter_context(Node(directory / f"{role}{index}", url=database_url, roles=[role]))
        for index, role in enumerate(CLUSTER_ROLES)
    ]
    return Deployment(nodes, pacs, disk_directory, OffsetClock(directory), server)


def record_report_versions(pacs):
    """Return a dictionary in which `pacs` records the distinct reports that it receives.

    A key is (Patient ID, Modality), and a value is a set of (SOP Instance UID, content hash).
    """
    report_versions = defaultdict(set)

    def record_report(event):
        # Discard the data sets, to limit memory use in a long run.
        pacs.offered.clear()
        pacs.stored.clear()
        report = event.dataset
        version = (report.SOPInstanceUID, hash(event.encoded_dataset()))
        report_versions[report.PatientID, report.Modality].add(version)
        return 0

    pacs.respond_to_store = record_report
    return report_versions


def send_images_during_faults(deployment, template_image, image_count, faults):
    """Send `image_count` images between `faults`, and more during them. Return the total."""
    rng = deployment.rng
    receiver_ports = [node.port for node in deployment.list_nodes("receiver")]
    futures = []
    with ThreadPoolExecutor(len(SENDER_AE_TITLES)) as executor:

        def send_next_image():
            image_index = len(futures)
            ports = rng.sample(receiver_ports, len(receiver_ports))
            ae_title = SENDER_AE_TITLES[image_index % len(SENDER_AE_TITLES)]
            image = copy_for_patient(template_image, image_index)
            futures.append(executor.submit(send_until_acknowledged, ports, ae_title, image))

        for fault_index, fault in enumerate(faults):
            if rng.random() < 0.85:  # Otherwise the fault may occur while a node is starting.
                deployment.wait_until_ready()
            for _ in range(fault_index, image_count, len(faults)):
                send_next_image()
            time.sleep(rng.uniform(0.05, 1.5))
            deployment.inject_fault(fault, send_next_image)
            deployment.restart_stopped_nodes()
        deployment.wait_until_ready()
        for future in futures:
            future.result()
    return len(futures)


def assert_one_version_per_report(report_versions, jobs):
    """Assert that the PACS received exactly one SR and one capture for each of `jobs`."""
    received_uids = {
        key: [sop_instance_uid for sop_instance_uid, _ in versions]
        for key, versions in report_versions.items()
    }
    assert received_uids == {
        (job.study.patient_id, modality): [delivery.sop_instance_uid]
        for job in jobs
        for modality, delivery in zip(("SR", "OT"), job.deliveries, strict=True)
    }


@pytest.mark.timeout(3600)
@pytest.mark.parametrize_thorough("run_size", [(100, 9)], [(2000, 105)])
@pytest.mark.parametrize("deploy", [deploy_single_node, deploy_cluster], ids=["single", "cluster"])
@pytest.mark.slow
def test_acknowledged_images_are_reported_exactly_once_despite_faults(
    tmp_path, pacs, exit_stack, run_size, deploy
):
    image_count, kill_count = run_size
    template_image = create_phantom_study("large", 0, scanner=SCANNERS[0]).scan_topogram()
    deployment = deploy(tmp_path, pacs, 100 + 3 * image_count, exit_stack)
    faults = deployment.plan_faults(kill_count)
    report_versions = record_report_versions(pacs)
    senders = [{"ae_title": ae_title} for ae_title in SENDER_AE_TITLES]
    # Each study has one topogram and waits for a second, so faults also occur during that wait.
    for node in deployment.nodes:
        node.configure(
            pacs.build_destination_settings(),
            senders=senders,
            wait_seconds=4,
            limits={"job_seconds": 12},
        )
    deployment.wait_until_ready()

    sent_count = send_images_during_faults(deployment, template_image, image_count, faults)
    node = deployment.nodes[0]
    node.wait_until_idle(sent_count, timeout_seconds=1200)
    node.wait_for_conditions()
    receiver_port = deployment.list_nodes("receiver")[0].port
    deployment.corrupt_and_recover(copy_for_patient(template_image, sent_count), receiver_port)
    jobs = node.wait_until_idle(sent_count + 1)
    node.wait_for_conditions()

    assert {job.state for job in jobs} == {"done"}
    assert {job.result.size for job in jobs} == {"large"}
    # The image whose reports were corrupted was classified twice.
    assert len(node.get_audit_details("result")) == sent_count + 2
    assert not audit.verify_chain(node.database).problem
    assert_one_version_per_report(report_versions, jobs)
    retried_jobs = [job for job in jobs if job.attempts > 1]
    print(f"{len(retried_jobs)} jobs were interrupted and retried")
