"""Tests that a real rsyslog server receives the whole audit trail over TLS."""

import re
import subprocess
from base64 import b64decode
from contextlib import contextmanager
from xml.etree import ElementTree

from tests.support.certificates import CertificateAuthority
from tests.support.images import create_topogram
from tests.support.polling import wait_until
from tests.support.subprocesses import find_system_program
from toponode.service.demo import LOOPBACK, find_free_port
from toponode_db import audit

RSYSLOG_CONFIG_TEMPLATE = """
global(maxMessageSize="64k" defaultNetstreamDriverCAFile="{ca}"
    defaultNetstreamDriverCertFile="{certificate}" defaultNetstreamDriverKeyFile="{key}")
module(load="imtcp" StreamDriver.Name="gtls" StreamDriver.Mode="1"
    StreamDriver.AuthMode="x509/name" PermittedPeer=["{permitted_peer}"])
input(type="imtcp" address="127.0.0.1" port="{port}")
template(name="line" type="string" string="%msgid% %msg%\\n")
if $app-name == "toponode" then action(type="omfile" file="{directory}/received" template="line")
"""
# The error that a client gets from a rejected certificate depends on the timing of the rejection.
REJECTION_PATTERN = "closed the connection|reset|EOF|alert|pipe"


@contextmanager
def run_rsyslog(directory, port, tls_files, permitted_peer="node"):
    """Run an rsyslog server that appends each message to `directory`/received."""
    config_path = directory / "rsyslog.conf"
    config_path.write_text(
        RSYSLOG_CONFIG_TEMPLATE.format(
            **tls_files, port=port, directory=directory, permitted_peer=permitted_peer
        )
    )
    command = [find_system_program("rsyslogd"), "-n", "-f", config_path, "-i", directory / "pid"]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


def read_received_messages(directory):
    """Return the complete audit messages that rsyslog has written, by audit event ID."""
    output_path = directory / "received"
    if not output_path.exists():
        return {}
    messages = {}
    for record in output_path.read_text().split("</AuditMessage>\n")[:-1]:
        assert record.startswith("IHE+RFC-3881 ")
        event_id = int(re.search(r"urn:toponode:event:(\d+)", record)[1])
        xml = record[record.index("<AuditMessage") :] + "</AuditMessage>"
        messages[event_id] = ElementTree.fromstring(xml)
    return messages


def test_forwarding_delivers_every_event_despite_outage_and_rejection(
    node, pacs, tmp_path, monkeypatch
):
    monkeypatch.setattr("toponode.service.background_tasks._INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr("toponode.service.scheduler._MIN_RETRY_DELAY_SECONDS", 0.2)
    authority = CertificateAuthority(tmp_path / "tls")
    port = find_free_port()
    server_tls_files = authority.issue_certificate("server")
    syslog_settings = {"host": LOOPBACK, "port": port, "tls": authority.issue_certificate("node")}

    def get_events_if_all_received():
        stored_events = {
            event.id: event for event in audit.iter_events(node.database, audit.AuditFilter())
        }
        is_complete = read_received_messages(tmp_path).keys() == stored_events.keys()
        return stored_events if is_complete else None

    with run_rsyslog(tmp_path, port, server_tls_files):
        node.configure(pacs.build_destination_settings(), audit={"syslog": syslog_settings}).start()
        node.send(create_topogram(PatientID="<P&1>", PatientName="Secret^Name"))
        node.wait_until_idle(1)
        wait_until(get_events_if_all_received)

    # The server is down.
    node.send(create_topogram())
    node.wait_until_idle(2)
    assert "The events stay queued" in node.wait_for_conditions("audit_forwarding")

    # The server rejects the node's certificate.
    with run_rsyslog(tmp_path, port, server_tls_files, permitted_peer="another"):
        wait_until(lambda: re.search(REJECTION_PATTERN, " ".join(node.get_health().problems)))

    # The forwarding cursor survives a restart.
    node.stop()
    node.start()
    with run_rsyslog(tmp_path, port, server_tls_files):
        events = wait_until(get_events_if_all_received)
        node.wait_for_conditions()

    messages = read_received_messages(tmp_path)
    for event_id, event in events.items():
        hash_element = messages[event_id].find(".//ParticipantObjectDetail[@type='hash']")
        assert b64decode(hash_element.get("value")).decode() == event.hash
    receipt_event = next(event for event in events.values() if event.action == "job.received")
    receipt_message = messages[receipt_event.id]
    assert receipt_message.find(".//EventID").get("csd-code") == "110104"
    patient_element = receipt_message.find("ParticipantObjectIdentification")
    assert patient_element.get("ParticipantObjectID") == "<P&1>"
    assert "Secret" not in (tmp_path / "received").read_text()
