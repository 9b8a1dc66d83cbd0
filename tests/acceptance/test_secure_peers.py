"""Tests TLS, storage commitment and STOW-RS with a real Orthanc and DCMTK."""

import os
import re
import signal
import socket
import subprocess

import pytest
from pynetdicom import build_context
from pynetdicom.sop_class import Verification

from tests.support import images
from tests.support.certificates import CertificateAuthority, create_ssl_context
from tests.support.console import ConsoleClient, start_console
from tests.support.images import create_topogram
from tests.support.ohif import DICOMWEB_PLUGIN
from tests.support.polling import wait_until
from tests.support.subprocesses import find_system_program, run_dcmtk
from toponode.service.demo import LOOPBACK, find_free_port

requires_dicomweb_plugin = pytest.mark.skipif(
    not DICOMWEB_PLUGIN.exists(), reason="orthanc-dicomweb is not installed"
)


@pytest.fixture(scope="module")
def certificate_authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("tls") / "trusted")


def list_delivery_states(node):
    return [delivery.state for job in node.list_jobs() for delivery in job.deliveries]


def test_orthanc_exchanges_objects_with_commitment_over_tls(
    node, start_orthanc, certificate_authority
):
    node_tls = certificate_authority.issue_certificate("toponode")
    orthanc_tls = certificate_authority.issue_certificate("orthanc")
    modality = {"AET": "TOPONODE", "Host": LOOPBACK, "Port": node.port, "UseDicomTls": True}
    archive = start_orthanc(
        DicomModalities={"toponode": modality},
        DicomTlsEnabled=True,
        DicomTlsCertificate=str(orthanc_tls["certificate"]),
        DicomTlsPrivateKey=str(orthanc_tls["key"]),
        DicomTlsTrustedCertificates=str(certificate_authority.ca_path),
    )
    destination = archive.build_destination_settings(
        research_archive=True, commitment=True, tls=node_tls
    )
    node.configure(destination, listen={"tls": node_tls}, senders=[{"ae_title": "ORTHANC"}])
    node.start()

    instance_id = archive.request_json("/instances", images.encode_dicom_file(create_topogram()))[
        "ID"
    ]
    archive.send_request("/modalities/toponode/store", [instance_id])
    wait_until(lambda: list_delivery_states(node) == ["committed"] * 2)
    assert len(archive.download_files()) == 3

    # A retraction adds a rejection note, and the SR and the capture of a withdrawal notice.
    node.run_command("queue", "retract", 1)
    wait_until(lambda: list_delivery_states(node) == ["committed"] * 5)


def test_dcmtk_exchanges_objects_over_tls(node, certificate_authority, tmp_path, exit_stack):
    node_tls = certificate_authority.issue_certificate("toponode")
    dcmtk_tls = certificate_authority.issue_certificate("dcmtk")
    tls_options = [
        "+tls",
        dcmtk_tls["key"],
        dcmtk_tls["certificate"],
        "+cf",
        certificate_authority.ca_path,
    ]
    output_directory = tmp_path / "received"
    output_directory.mkdir()
    storescp_port = find_free_port()
    storescp_process = subprocess.Popen(
        [find_system_program("storescp"), *tls_options, "-od", output_directory, str(storescp_port)]
    )
    exit_stack.enter_context(storescp_process)
    exit_stack.callback(storescp_process.kill)
    destination = {
        "name": "dcmtk",
        "ae_title": "ANY",
        "host": LOOPBACK,
        "port": storescp_port,
        "research_archive": True,
        "tls": node_tls,
    }
    misnamed_destination = destination | {
        "name": "misnamed",
        "tls": node_tls | {"server_name": "other.example"},
    }
    node.configure(destination, misnamed_destination, listen={"tls": node_tls})
    node.start()
    # A client that stalls in the TLS handshake must not block other senders.
    stalled_socket = exit_stack.enter_context(socket.create_connection((LOOPBACK, node.port)))
    stalled_socket.sendall(b"\x16\x03")

    image_path = images.save_dicom_file(create_topogram(), tmp_path / "topogram.dcm")
    run_dcmtk("storescu", *tls_options, "-aec", "TOPONODE", LOOPBACK, node.port, image_path)

    wait_until(lambda: list_delivery_states(node)[:2] == ["sent"] * 2)
    wait_until(lambda: "Hostname mismatch" in node.log)
    assert len(list(output_directory.iterdir())) == 2
    assert list_delivery_states(node)[2:] == ["pending"] * 2


def is_association_accepted(node, tls_files):
    """Return whether `node` accepts an association with `tls_files`, or with no TLS for None."""
    tls_args = None if tls_files is None else (create_ssl_context(tls_files), LOOPBACK)
    association = node.associate([build_context(Verification)], tls_args=tls_args)
    is_established = association.is_established
    association.release()
    return is_established


def test_listener_refuses_sender_without_trusted_certificate(node, certificate_authority, tmp_path):
    node.configure(listen={"tls": certificate_authority.issue_certificate("toponode")})
    node.start()
    no_certificate = {"ca": certificate_authority.ca_path}
    untrusted_certificate = CertificateAuthority(tmp_path / "untrusted").issue_certificate("ct") | {
        "ca": certificate_authority.ca_path
    }

    assert not is_association_accepted(node, None)
    assert not is_association_accepted(node, no_certificate)
    assert not is_association_accepted(node, untrusted_certificate)
    assert is_association_accepted(node, certificate_authority.issue_certificate("ct"))

    wait_until(lambda: len(node.get_audit_details("sender.refused")) >= 3)
    assert len(node.get_audit_details("sender.refused")) == 3


def test_serve_rejects_key_that_does_not_match_certificate(node, certificate_authority):
    mismatched_files = certificate_authority.issue_certificate("one") | {
        "key": certificate_authority.issue_certificate("other")["key"]
    }
    node.configure(listen={"tls": mismatched_files})

    assert (
        "key must be the certificate's"
        in node.run_command_in_subprocess("serve", expect_success=False).stderr
    )


def get_state_labels(console_client, path):
    """Return the sorted text of the state badges on the console page at `path`."""
    return sorted(re.findall(r'class="badge [^"]*">(.*?)<', console_client.get(path).text))


@requires_dicomweb_plugin
def test_console_shows_states_of_dimse_and_stow_rs_deliveries(node, start_orthanc):
    archive = start_orthanc(DicomModalities={"toponode": ["TOPONODE", LOOPBACK, node.port]})
    stow_archive = start_orthanc("vna", Plugins=[str(DICOMWEB_PLUGIN)])
    dimse_destination = archive.build_destination_settings(research_archive=True, commitment=True)
    stow_url = f"{stow_archive.url}/dicom-web"
    stow_destination = {"name": "web", "url": stow_url, "research_archive": True}
    console_client = ConsoleClient(start_console(node, dimse_destination, stow_destination))
    console_client.log_in("operator")

    node.send(create_topogram())
    delivered_labels = ["committed", "committed", "sent", "sent"]
    wait_until(
        lambda: get_state_labels(console_client, "/jobs/1") == delivered_labels,
        interval_seconds=0.1,
    )
    assert get_state_labels(console_client, "/") == ["up", "up"]
    assert "Healthy" in console_client.get("/").text

    console_client.submit_form("/jobs", action="retract", ids=1)
    retracted_labels = [
        "note committed",
        "note sent",
        "retracted",
        "withdrawal committed",
        "withdrawal sent",
        "withdrawn",
        "withdrawn",
    ]
    wait_until(
        lambda: get_state_labels(console_client, "/queue") == retracted_labels, interval_seconds=0.1
    )
    for instances in (archive.download_datasets(), stow_archive.download_datasets()):
        assert sorted(instance.Modality for instance in instances) == ["KO", "OT", "OT", "SR", "SR"]


@requires_dicomweb_plugin
def test_stow_rs_authenticates_with_password_from_environment(node, start_orthanc, monkeypatch):
    archive = start_orthanc(
        Plugins=[str(DICOMWEB_PLUGIN)],
        AuthenticationEnabled=True,
        RegisteredUsers={"node": "s3cret"},
    )
    destination = {
        "name": "web",
        "url": f"{archive.url}/dicom-web/",
        "username": "node",
        "research_archive": True,
    }
    node.configure(
        destination | {"password_env": "WEB_PASSWORD"},
        destination | {"name": "wrong", "password": "guess"},
    )
    assert (
        "WEB_PASSWORD, which is not set"
        in node.run_command_in_subprocess("serve", expect_success=False).stderr
    )

    monkeypatch.setenv("WEB_PASSWORD", "s3cret")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")  # The node must ignore this variable.
    node.start()
    node.send(create_topogram())

    [job] = node.wait_until_idle(1)
    assert list_delivery_states(node) == ["sent", "sent", "failed", "failed"]
    assert "HTTP 401" in job.deliveries[-1].reason
    assert len(list((archive.directory / "storage").glob("??/??/*"))) == 2
    checks = node.run_json_command("doctor", expect_success=False)
    destination_checks = [check for check in checks if check["name"].startswith("destination")]
    assert [check["status"] for check in destination_checks] == ["ok", "failed"]
    assert "s3cret" not in node.log
    assert "guess" not in node.log


@pytest.mark.process
@pytest.mark.slow
def test_node_connects_only_to_configured_peers(node, pacs, tmp_path):
    trace_path = tmp_path / "trace"
    strace_options = ["-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg", "-o", trace_path]
    node.configure(pacs.build_destination_settings())
    node.start(command_prefix=[find_system_program("strace"), *strace_options])

    node.send(images.transcode_image(create_topogram(), images.LOSSLESS_SYNTAXES[4], tmp_path))
    node.wait_until_idle(1)
    wait_until(lambda: "destination up" in node.log)
    # `node.process` is strace, the node's parent.
    os.kill(node.wait_for_child_pid("serve"), signal.SIGTERM)
    node.process.wait(30)

    addresses = re.findall(r'sin6?_port=htons\((\d+)\).*?"(.*?)"', trace_path.read_text())
    # To sort addresses, the C library connects a UDP socket to port 0, which sends nothing.
    contacted_addresses = {(host, int(port)) for port, host in addresses if port != "0"}
    assert contacted_addresses == {(LOOPBACK, pacs.port)}
