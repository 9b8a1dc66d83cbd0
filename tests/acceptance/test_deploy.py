"""Tests the files in deploy/ with the programs that read them, such as systemd and Orthanc."""

import json
import os
import re
import socket
import ssl
import subprocess
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydicom.uid import CTImageStorage

from tests.support.console import ConsoleClient, start_console
from tests.support.images import (
    copy_with_attributes,
    create_phantom_study,
    create_topogram,
    encode_dicom_file,
)
from tests.support.ohif import DICOMWEB_PLUGIN
from tests.support.orthanc import FORWARDING_SCRIPT, Orthanc
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.subprocesses import TOPONODE_EXECUTABLE, find_system_program, run_program
from toponode.service.demo import LOOPBACK, find_free_port
from toponode.settings.loader import load_settings

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
STACK_DIRECTORY = DEPLOY_DIRECTORY / "stack"
ALERTS_PATH = DEPLOY_DIRECTORY / "prometheus" / "alerts.yml"
ORTHANC_PASSWORD = "test-password"


def read_with_replacements(path, replacements):
    """Return the text of `path` with `replacements` applied. Every key must occur in the file."""
    original_text = path.read_text()
    for old_text in replacements:
        assert old_text in original_text
    pattern = "|".join(map(re.escape, replacements))
    return re.sub(pattern, lambda match: replacements[match[0]], original_text)


# systemd


@pytest.mark.parametrize("drop_in_names", [[], ["gpu.conf"]], ids=["cpu", "gpu"])
def test_systemd_unit_is_valid_with_low_exposure_score(drop_in_names, tmp_path):
    systemd_analyze = find_system_program("systemd-analyze")
    unit_path = tmp_path / "toponode.service"
    unit_text = read_with_replacements(
        DEPLOY_DIRECTORY / unit_path.name, {"/opt/toponode/bin/toponode": TOPONODE_EXECUTABLE}
    )
    drop_in_text = "".join((DEPLOY_DIRECTORY / name).read_text() for name in drop_in_names)
    unit_path.write_text(unit_text + drop_in_text)

    # An unknown key causes only a warning, so the exit status is not sufficient.
    assert unit_path.name not in run_program(systemd_analyze, "verify", unit_path).stderr
    run_program(systemd_analyze, "security", "--offline=true", "--threshold=20", unit_path)


def wait_for_notification(notify_socket, expected_message, main_pid):
    """Read until `expected_message` arrives. systemd accepts messages from `main_pid` only."""
    message = None
    while message != expected_message:
        message, [(_, _, credentials)], _, _ = notify_socket.recvmsg(100, 100)
        sender_pid = memoryview(credentials).cast("i")[0]
        assert sender_pid == main_pid


@pytest.mark.process
def test_main_process_sends_systemd_notifications(node, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind("")  # The kernel assigns an abstract address.
        notify_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        notify_socket.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{notify_socket.getsockname()[1:].decode()}")
        monkeypatch.setenv("WATCHDOG_USEC", "1500000")

        node.start(wait_until_ready=False)
        main_pid = node.process.pid
        wait_for_notification(notify_socket, b"READY=1", main_pid)
        assert node.is_listening()
        wait_for_notification(notify_socket, b"WATCHDOG=1", main_pid)
        wait_for_notification(notify_socket, b"WATCHDOG=1", main_pid)

        node.process.terminate()
        wait_for_notification(notify_socket, b"STOPPING=1", main_pid)
        assert node.process.wait(60) == 0


# Container images


def read_dockerfiles():
    names = ("Dockerfile", "Dockerfile.gpu")
    return "".join((DEPLOY_DIRECTORY / name).read_text() for name in names)


def test_container_images_run_as_unprivileged_user():
    assert re.findall(r"(?m)^USER (.*)", read_dockerfiles()) == ["10001:10001"] * 2


def test_container_health_check_fails_without_running_node(node):
    [health_check] = set(re.findall(r"(?m)^HEALTHCHECK .* CMD (.*)", read_dockerfiles()))
    program_name, *arguments = json.loads(health_check)

    process = run_program(
        Path(TOPONODE_EXECUTABLE).with_name(program_name),
        *arguments,
        cwd=node.directory,
        expect_success=False,
    )

    assert "not running" in process.stderr


# The Compose stack and the Prometheus alerts


def run_compose_config(orthanc_password, **run_options):
    arguments = [find_system_program("docker-compose"), "--file", "compose.yaml", "config"]
    environment = {"PATH": os.defpath, "ORTHANC_PASSWORD": orthanc_password}
    return run_program(*arguments, cwd=STACK_DIRECTORY, env=environment, **run_options)


@pytest.fixture
def compose_services():
    return yaml.safe_load((STACK_DIRECTORY / "compose.yaml").read_text())["services"]


def test_compose_file_requires_orthanc_password():
    assert "ORTHANC_PASSWORD" in run_compose_config("", expect_success=False).stderr


def test_compose_file_is_valid_with_orthanc_password():
    assert run_compose_config(ORTHANC_PASSWORD).returncode == 0


def test_compose_file_publishes_ports_on_loopback_only(compose_services):
    for service in compose_services.values():
        for port_mapping in service.get("ports", []):
            assert port_mapping.startswith("127.0.0.1:")


def test_compose_file_mounts_existing_files(compose_services):
    for service in compose_services.values():
        for volume in service.get("volumes", []):
            if volume.startswith("."):
                assert (STACK_DIRECTORY / volume.split(":")[0]).is_file()


def test_stack_files_use_consistent_addresses(compose_services):
    def get_ip_address(service_name):
        return compose_services[service_name]["networks"]["default"]["ipv4_address"]

    settings = load_settings(STACK_DIRECTORY / "toponode.toml")
    modalities = json.loads((STACK_DIRECTORY / "orthanc.json").read_text())["DicomModalities"]

    assert settings.find_sender("ORTHANC", get_ip_address("orthanc"))
    assert str(settings.console.proxy) == f"{get_ip_address('proxy')}/32"
    assert modalities["toponode"] == [settings.listen.ae_title, "toponode", settings.listen.port]


def test_alert_rules_pass_promtool_checks():
    run_program(find_system_program("promtool"), "check", "rules", ALERTS_PATH)
    run_program(
        find_system_program("promtool"), "test", "rules", ALERTS_PATH.with_suffix(".test.yml")
    )


def start_proxy(exit_stack, working_directory, console_port, orthanc_port):
    """Start Caddy with the stack's Caddyfile on free ports.

    Return an HTTPS client for the console and one for the viewer.
    """
    console_proxy_port = find_free_port()
    viewer_proxy_port = find_free_port()
    replacements = {
        "localhost:8443": f"localhost:{console_proxy_port}",
        "localhost:3000": f"localhost:{viewer_proxy_port}",
        "localhost:8042": f"localhost:{find_free_port()}",
        "admin off": f"admin off\ndefault_bind {LOOPBACK}",
        "toponode:8080": f"{LOOPBACK}:{console_port}",
        "orthanc:8042": f"{LOOPBACK}:{orthanc_port}",
        "viewer:80": f"{LOOPBACK}:{find_free_port()}",
        "/srv": f'"{STACK_DIRECTORY}"',
    }
    caddyfile_text = read_with_replacements(STACK_DIRECTORY / "Caddyfile", replacements)
    (working_directory / "Caddyfile").write_text(caddyfile_text)
    caddy_process = subprocess.Popen(
        [find_system_program("caddy"), "run"],
        cwd=working_directory,
        env={"HOME": working_directory},
    )
    exit_stack.enter_context(caddy_process)
    exit_stack.callback(caddy_process.kill)
    root_certificate_path = working_directory / ".local/share/caddy/pki/authorities/local/root.crt"

    def try_connect(port):
        try:
            tls_context = ssl.create_default_context(cafile=root_certificate_path)
            client = exit_stack.enter_context(
                ConsoleClient(f"https://localhost:{port}", verify=tls_context)
            )
            client.get("/app-config.js")
        except OSError, httpx.TransportError:  # Caddy has not issued its certificates yet.
            return None
        return client

    console = wait_until(lambda: try_connect(console_proxy_port), interval_seconds=0.1)
    viewer = wait_until(lambda: try_connect(viewer_proxy_port))
    return console, viewer


def assert_alert_metrics_exist(metrics_text):
    """Assert that `metrics_text` has a sample for every selector in the alert rules."""
    families = text_string_to_metric_families(metrics_text)
    metric_samples = [sample for family in families for sample in family.samples]
    for metric_name, selector in re.findall(r"(toponode_\w+)(\{.*?\})?", ALERTS_PATH.read_text()):
        required_labels = set(re.findall(r'(\w+)="(.*?)"', selector))
        label_sets = [sample.labels for sample in metric_samples if sample.name == metric_name]
        assert any(required_labels <= labels.items() for labels in label_sets), (
            metric_name + selector
        )


def test_stack_processes_study_end_to_end(start_orthanc, node, exit_stack, tmp_path):
    """Run Orthanc, Toponode and Caddy with the stack's settings, but on loopback addresses."""
    if not DICOMWEB_PLUGIN.exists():
        pytest.skip(f"{DICOMWEB_PLUGIN} is missing")
    orthanc_settings = json.loads((STACK_DIRECTORY / "orthanc.json").read_text()) | {
        "DicomModalities": {"toponode": ["TOPONODE", LOOPBACK, node.port]},
        "StorageDirectory": str(tmp_path / "storage"),
        "RegisteredUsers": {"admin": ORTHANC_PASSWORD},
    }
    archive = start_orthanc(
        lua=FORWARDING_SCRIPT, Plugins=[str(DICOMWEB_PLUGIN)], **orthanc_settings
    )
    node_settings = tomllib.loads((STACK_DIRECTORY / "toponode.toml").read_text())
    start_console(
        node,
        node_settings["destinations"][0] | {"host": LOOPBACK, "port": archive.port},
        senders=[node_settings["senders"][0] | {"host": LOOPBACK}],
        console={"proxy": LOOPBACK},
        wait_seconds=900,
    )
    console, viewer = start_proxy(exit_stack, tmp_path, node.console_port, archive.http_port)

    phantom_study = create_phantom_study("large", number=0)
    # A blank image adds the verdict "not_assessed" to the metrics.
    template_image = phantom_study.scan_topogram()
    blank_pixels = template_image.pixel_array * 0 + 1
    blank_image = copy_with_attributes(template_image, blank_pixels, SOPInstanceUID="2.25.1")
    for image in (*phantom_study.scan_topograms(), *phantom_study.scan_slices(2), blank_image):
        archive.send_request("/instances", encode_dicom_file(image))
    assert {delivery.state for job in node.wait_until_idle(3) for delivery in job.deliveries} == {
        "sent"
    }
    # Orthanc forwarded the three topograms, but no slice and no report.
    assert len(archive.request_json("/jobs")) == 3
    node.run_command("status")

    assert console.log_in("viewer").is_redirect
    assert console.get("/").status_code == 200
    assert "/dicom-web" in viewer.get("/app-config.js").text
    assert viewer.get("/dicom-web/studies").status_code == 401
    [study_attributes] = viewer.get("/dicom-web/studies", auth=("admin", ORTHANC_PASSWORD)).json()
    modalities_in_study = study_attributes["00080061"]["Value"]
    retrieve_url = study_attributes["00081190"]["Value"][0]
    assert set(modalities_in_study) == {"CT", "OT", "SR"}
    assert retrieve_url.startswith(str(viewer.base_url))

    wait_until(lambda: "destination up" in node.log)
    assert_alert_metrics_exist(console.get("/metrics").text)


# The forwarding rules for Orthanc and dcm4chee


def get_outbox_path(archive):
    """Return the file in which the Lua script lists the instances that it has yet to forward."""
    return archive.directory / "storage" / "toponode-outbox"


def store_undeliverable_topogram(archive):
    """Store a topogram while the node is down, and return its Orthanc ID once it is queued."""
    previous_job_ids = set(archive.request_json("/jobs"))
    instance_id = archive.request_json("/instances", encode_dicom_file(create_topogram()))["ID"]
    [job_id] = wait_until(lambda: set(archive.request_json("/jobs")) - previous_job_ids)
    wait_until(lambda: archive.request_json(f"/jobs/{job_id}")["State"] == "Failure")
    wait_until(lambda: get_outbox_path(archive).read_text().endswith(instance_id))
    return instance_id


@pytest.mark.slow
def test_orthanc_script_retries_until_node_accepts_topogram(node, tmp_path):
    archive = Orthanc(
        tmp_path / "orthanc",
        FORWARDING_SCRIPT,
        DicomModalities={"toponode": ["TOPONODE", LOOPBACK, node.port]},
        ExecuteLuaEnabled=True,
        StableAge=3600,  # Otherwise a series that becomes stable would trigger a retry.
    )
    outbox_path = get_outbox_path(archive)
    node.configure(senders=[{"ae_title": "ORTHANC"}])

    def is_outbox_empty_after_heartbeat():
        # Debian's Orthanc does not call OnHeartBeat, so the test does.
        script_output = archive.send_request("/tools/execute-script", b"OnHeartBeat()")
        return script_output or not outbox_path.read_text()

    with archive:
        instance_ids = [store_undeliverable_topogram(archive) for _ in range(3)]
        archive.send_request(f"/instances/{instance_ids[1]}", method="DELETE")
    node.start()
    with archive:  # The first block ended with SIGKILL, so this is a restart after a crash.
        node.wait_until_idle(2)
        wait_until(lambda: not outbox_path.read_text())

        node.stop()
        store_undeliverable_topogram(archive)
        node.start()
        wait_until(is_outbox_empty_after_heartbeat, interval_seconds=0.2)
        node.wait_until_idle(3)


def test_orthanc_script_keeps_refused_topogram_without_blocking_others(start_orthanc, exit_stack):
    refused_image = create_topogram()
    accepted_image = create_topogram(ImageType=["DERIVED", "SECONDARY", "LOCALIZER", "X"])

    def choose_status(event):
        if event.dataset.SOPInstanceUID == refused_image.SOPInstanceUID:
            return 0xA700
        return 0

    peer = exit_stack.enter_context(Pacs(classes=[CTImageStorage]))
    peer.respond_to_store = choose_status
    modalities = {"toponode": ["PACS", LOOPBACK, peer.port]}
    archive = start_orthanc(lua=FORWARDING_SCRIPT, DicomModalities=modalities)
    refused_instance_id = archive.request_json("/instances", encode_dicom_file(refused_image))["ID"]
    wait_until(
        lambda: [job["State"] for job in archive.request_json("/jobs?expand")] == ["Failure"]
    )

    for image in (
        create_topogram(ImageType=None),
        create_topogram(ImageType="AXIAL"),
        accepted_image,
    ):
        archive.send_request("/instances", encode_dicom_file(image))

    wait_until(lambda: peer.stored)
    wait_until(lambda: get_outbox_path(archive).read_text() == refused_instance_id)
    assert [image.SOPInstanceUID for image in peer.stored] == [accepted_image.SOPInstanceUID]


def test_orthanc_script_callbacks_do_not_raise_errors(start_orthanc):
    # The modality "toponode" is not configured, so every attempt to forward fails.
    archive = start_orthanc(lua=FORWARDING_SCRIPT, ExecuteLuaEnabled=True)
    archive.send_request("/instances", encode_dicom_file(create_topogram()))
    wait_until(get_outbox_path(archive).exists)

    script = b"print((pcall(OnHeartBeat)), (pcall(OnStableSeries)), (pcall(OnStoredInstance)))"
    script_output = archive.send_request("/tools/execute-script", script)

    assert script_output.strip().endswith(b"true, true, true")


def test_dcm4chee_queue_retries_for_one_week():
    ldif_text = (DEPLOY_DIRECTORY / "dcm4chee/toponode.ldif").read_text()
    attributes = dict(re.findall(r"(dcm\w+): (?:PT)?(\d+)", ldif_text))

    # The delay must be constant (100%). dcm4chee multiplies it in a 64-bit integer and applies
    # the maximum only afterward, so a growing delay would overflow.
    assert attributes["dcmRetryDelayMultiplier"] == "100"
    total_minutes = int(attributes["dcmMaxRetries"]) * int(attributes["dcmRetryDelay"])
    assert total_minutes == 7 * 24 * 60
