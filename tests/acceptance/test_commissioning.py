"""Tests `toponode doctor --send`, and the confirmation that withheld reports require."""

import pytest

from tests.support.console import ConsoleClient, start_console
from tests.support.images import copy_with_attributes, create_topogram, encode_dicom_file
from tests.support.orthanc import FORWARDING_SCRIPT
from tests.support.polling import wait_until
from tests.support.stepped_node import LARGE_POLYP_HEADLINE, create_topogram_pair, get_headline
from toponode.service.demo import LOOPBACK


def test_clinical_orthanc_receives_test_study_but_no_patient_report(node, start_orthanc):
    modalities = {"toponode": ["TOPONODE", LOOPBACK, node.port]}
    archive = start_orthanc(lua=FORWARDING_SCRIPT, DicomModalities=modalities)
    node.configure(
        archive.build_destination_settings(commitment=True), senders=[{"ae_title": "ORTHANC"}]
    )
    node.start()
    archive.send_request("/instances", encode_dicom_file(create_topogram("large")))
    [patient_job] = node.wait_until_idle(1)
    assert {delivery.state for delivery in patient_job.deliveries} == {"withheld"}

    doctor_output = node.run_command("doctor", "--send", "orthanc").stdout

    assert "has committed to all 4" in doctor_output
    assert LARGE_POLYP_HEADLINE in doctor_output
    assert "To remove it" in doctor_output
    # Orthanc forwards the two test topograms back to the node, which must not queue them.
    wait_until(lambda: node.log.count("topogram dropped") == 2)
    assert len(node.list_jobs()) == 1
    assert not node.run_json_command("queue", "dropped")
    instances = archive.download_datasets()
    assert len(instances) == 5
    reports = [instance for instance in instances if instance.Modality != "CT"]
    assert [report.PatientID for report in reports] == ["TOPONODE-TEST"] * 2
    assert [get_headline(report) for report in reports] == [LARGE_POLYP_HEADLINE] * 2

    unknown_destination_error = node.run_command(
        "doctor", "--send", "x", expect_success=False
    ).stderr
    assert "The settings have: orthanc" in unknown_destination_error
    node.wait_for_conditions()


def test_withheld_reports_are_sent_only_after_confirmation(node, pacs):
    console_client = ConsoleClient(
        start_console(node, pacs.build_destination_settings(research_archive=False))
    )
    node.send(create_topogram(), create_topogram(), create_topogram())
    node.wait_until_idle(3)
    # The destination is now a research archive.
    node.configure(pacs.build_destination_settings(), console={})
    node.reload()
    console_client.log_in("operator")
    api_token = node.run_command("users", "token", "operator").stdout.strip()
    api_headers = {"Authorization": f"Bearer {api_token}"}

    # Without confirmation, the CLI, the console and the API send nothing.
    for arguments in (
        ["retry", "--withheld"],
        ["retry", 1, 2, 3, "--deliver"],
        ["resend", 1, 2, 3],
    ):
        assert (
            "6 reports, on 3 studies"
            in node.run_command("queue", *arguments, expect_success=False).stdout
        )
    assert (
        "4 reports, on 2 studies"
        in console_client.submit_form("/jobs", action="retry", ids=[1, 2]).text
    )
    assert console_client.post("/api/jobs/1/retry", headers=api_headers).status_code == 409
    node.wait_until_idle(3)
    assert not pacs.offered

    # With confirmation, each interface sends the two reports of one study.
    console_client.submit_form("/jobs", action="retry", ids=1, confirm="true")
    console_client.post("/api/jobs/2/retry", headers=api_headers, json={"confirm": True})
    node.run_command("queue", "retry", "--withheld", input="y\n")
    node.wait_until_idle(3)
    assert len(pacs.stored) == 6


@pytest.mark.parametrize("destination_name", ["pacs", "renamed"])
def test_new_images_do_not_bypass_confirmation(site, pacs, destination_name):
    supine_image, prone_image = create_topogram_pair()
    site.configure(pacs.build_destination_settings(research_archive=False), wait_seconds=0)
    site.send(supine_image).run_worker_and_deliver()
    site.configure(pacs.build_destination_settings(name=destination_name), wait_seconds=0)

    site.send(supine_image, calling="FORWARDER").run_worker_and_deliver()
    site.send(prone_image).run_worker_and_deliver()
    site.send(copy_with_attributes(prone_image, PatientName="Corrected")).run_worker_and_deliver()
    assert (
        "2 reports" in site.run_command("queue", "retry", "--withheld", expect_success=False).stdout
    )
    site.run_worker_and_deliver()
    assert not pacs.offered

    site.run_command("queue", "retry", "--withheld", "--yes")
    site.run_worker_and_deliver()
    assert [report.PatientName for report in pacs.stored] == ["Corrected"] * 2
