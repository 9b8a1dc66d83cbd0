"""Tests the tasks that administrators, auditors and readers perform on the console's pages."""

import csv
import io
import re
from datetime import date, timedelta
from html import unescape

import pytest
from pynetdicom import build_context
from pynetdicom.sop_class import Verification

from tests.support.console import PASSWORD, ConsoleClient, start_console
from tests.support.images import copy_with_attributes, create_phantom_study, create_topogram
from tests.support.polling import wait_until
from tests.support.sample_site_data import JOB_COUNT, run_sample_site
from toponode.admin.drift import format_drift_summary
from toponode.console.remedies import format_reason
from toponode_db.reasons import ReasonCode, create_reason
from toponode_model.manifest import DistributionSummary


@pytest.fixture(scope="module", params=["sqlite", pytest.param("pg", marks=pytest.mark.slow)])
def shared_node(tmp_path_factory, request):
    database_url = None
    if request.param == "pg":
        database_url = request.getfixturevalue("postgres").create_database()
    with run_sample_site(tmp_path_factory.mktemp("history"), database_url) as node:
        yield node


@pytest.fixture(scope="module")
def client(shared_node):
    return create_browser_client(shared_node.url)


def create_browser_client(console_url, user_name="operator"):
    """Return a logged-in client that follows redirects."""
    client = ConsoleClient(console_url, follow_redirects=True)
    client.log_in(user_name).raise_for_status()
    return client


def extract_text(response):
    """Return a page's text on one line, without the options of its drop-down lists."""
    text = re.sub(r"(?s)<select.*?</select>|<.*?>", " ", response.text)
    return " ".join(unescape(text).split())


def extract_job_ids(response):
    """Return the IDs of the jobs on a queue page, from top to bottom."""
    return [int(job_id) for job_id in re.findall(r'id="job-(\d+)"', response.text)]


def follow_link(client, response, link_text):
    """Request the target of the first link in `response` whose text is `link_text`."""
    match = re.search(rf'href="([^"]*)"[^>]*>[← ]*{link_text}<', response.text)
    return client.get(unescape(match[1]))


@pytest.mark.parametrize(
    ("search_text", "job_id"),
    [
        ("berg", 1), ("anneke berg", 1), ("MARIA, van der", 1), ("munoz", 2), ("jose garcia", 2),
        ("山田", 3), ("山田太郎", 3), ("太郎", 3), ("tarou", 3), ("smith zoe", 4), ("o'neill", 4),
        ("oneill", 4), ("O’Neill", 4), ("Berg, A.", 1), ("zo sm", 4), ("p17", 17), ("a0021", 21),
    ],
)  # fmt: skip
def test_search_matches_any_part_of_name(shared_node, client, search_text, job_id):
    assert extract_job_ids(client.get("/queue", params={"search": search_text})) == [job_id]
    cli_jobs = shared_node.run_json_command("queue", "list", "--search", search_text)
    assert [job["id"] for job in cli_jobs] == [job_id]


def test_search_reports_matches_hidden_by_filters(client):
    response = client.get("/queue?search=berg&state=held")
    assert "The filters hide 1 job" in extract_text(response)
    assert extract_job_ids(follow_link(client, response, "Search without the filters")) == [1]


def test_queue_paginates_in_both_directions(client):
    first_page = client.get("/queue?limit=7&state=done")
    second_page = follow_link(client, first_page, "Older")
    third_page = follow_link(client, second_page, "Older")

    pages = (first_page, second_page, third_page)
    job_ids = [job_id for page in pages for job_id in extract_job_ids(page)]
    assert job_ids == list(range(JOB_COUNT, JOB_COUNT - 21, -1))
    assert f"7 of {JOB_COUNT} jobs" in extract_text(third_page)
    assert extract_job_ids(follow_link(client, third_page, "Newer")) == extract_job_ids(second_page)


def test_job_page_links_back_to_last_queue_page(client):
    queue_page = follow_link(client, client.get("/queue?limit=7&state=done"), "Older")
    linked_page = follow_link(client, client.get("/jobs/12"), "Back to the list")
    assert extract_job_ids(linked_page) == extract_job_ids(queue_page)


def test_dropped_studies_page_paginates(client):
    second_page = follow_link(client, client.get("/dropped?limit=4"), "Older")
    assert "3 of 7 studies" in extract_text(second_page)


def test_queue_shows_time_zone(client):
    assert re.search(r"\d\d:\d\d:\d\d [A-Z+-]", extract_text(client.get("/queue?limit=7")))


def test_audit_page_lists_every_access_to_patient(shared_node, client):
    viewer_client = create_browser_client(shared_node.url, "viewer")
    for path in ("/queue?search=number", "/jobs.csv", "/jobs/9", "/jobs/10"):
        viewer_client.get(path)
    filters = {"patient": "p9", "user": "viewer", "action": "seen"}

    page_text = extract_text(client.get("/audit", params=filters))
    accesses = re.findall(r"(?:Viewed|Exported) \w+ \w+", page_text)
    assert accesses == ["Viewed the job", "Exported a list", "Viewed a list"]
    rows = csv.DictReader(io.StringIO(client.get("/audit.csv", params=filters).text))
    assert [row["action"] for row in rows] == ["viewed", "exported", "viewed"]

    # The export is audited under the patient's job, without the Patient ID.
    latest_export_text = extract_text(client.get("/audit?action=exported&limit=1"))
    assert "9 Exported the audit trail" in latest_export_text
    assert "p9" not in str(shared_node.get_audit_details("exported")).lower()
    assert "Viewed" not in extract_text(client.get("/jobs/9"))


def test_audit_page_reports_unknown_patient(client):
    page_text = extract_text(client.get("/audit?patient=P999"))
    assert "No study on this node has that Patient ID" in page_text
    assert client.get("/audit.csv?patient=P999").status_code == 404


def test_audit_page_reports_empty_date_range(client):
    filters = {"until": str(date.today() - timedelta(days=99))}
    assert "No event matches" in extract_text(client.get("/audit", params=filters))


def test_audit_page_verifies_chain_on_request(client):
    page_text = extract_text(client.submit_form("/audit/verify"))
    assert re.search(r"last verified at .* events, all intact", page_text)


@pytest.mark.parametrize(
    ("link_text", "expected_job_ids"),
    [
        ("2", [6, 3]),
        ("4", [5, 4, 2, 1]),
        ("Studies without feedback", list(range(JOB_COUNT, 6, -1))),
    ],
)
def test_feedback_page_links_counts_to_their_jobs(client, link_text, expected_job_ids):
    queue_page = follow_link(client, client.get("/feedback"), link_text)
    assert extract_job_ids(queue_page) == expected_job_ids


def test_model_page_shows_drift_and_links_to_shadow_disagreements(shared_node, client):
    # A reclassified image must be counted once.
    shared_node.run_command("queue", "retry", 7, "--reclassify")
    shared_node.wait_until_idle(JOB_COUNT)

    model_page = client.get("/model")
    assert "This site's images are like the training images" in extract_text(model_page)
    assert f"Images {JOB_COUNT} " in extract_text(model_page)
    negative_job_ids = [job_id for job_id in range(JOB_COUNT, 0, -1) if job_id % 3]
    assert extract_job_ids(follow_link(client, model_page, "20")) == negative_job_ids


def build_distribution(image_count, not_assessed_count, scanner):
    return DistributionSummary(
        images=image_count,
        flagged=0,
        not_assessed=not_assessed_count,
        scores=[],
        scanners={scanner: image_count},
    )


@pytest.mark.parametrize(
    ("distribution", "expected_text"),
    [
        (build_distribution(2, 2, "A"), "too early"),
        (build_distribution(40, 20, "A"), "50% were not assessed"),
        (build_distribution(40, 0, "B"), "100% are from scanners"),
    ],
)
def test_drift_summary_names_difference_from_reference(distribution, expected_text):
    assert expected_text in format_drift_summary(distribution, build_distribution(200, 2, "A"))


def test_bulk_action_reports_unchanged_jobs(client):
    page_text = extract_text(client.submit_form("/jobs", action="retry", ids=[1, 2, 3]))
    assert "Nothing was done for 3 of the 3 jobs" in page_text
    assert "Sending" not in page_text


def test_bulk_action_without_selection_asks_for_one(client):
    assert "Select at least one job" in extract_text(client.submit_form("/jobs", action="retry"))


def test_bulk_resend_reports_what_it_sends(shared_node, client):
    stored_count = len(shared_node.pacs.stored)
    page_text = extract_text(client.submit_form("/jobs", action="resend", ids=[1, 2]))
    assert "Sending 8 reports on jobs 1, 2" in page_text
    shared_node.wait_until_idle(JOB_COUNT)
    assert len(shared_node.pacs.stored) == stored_count + 4


@pytest.mark.parametrize("path", ["/queue?since=1/2/3", "/queue?state=x", "/jobs/x", "/nowhere"])
def test_error_page_hides_framework_messages(client, path):
    response = client.get(path)
    assert response.is_client_error
    assert not re.search("Input should|Not Found", response.text)


def test_refusals_page_counts_repeated_refusals(shared_node, client):
    for _ in range(6):
        shared_node.associate([build_context(Verification)], calling="STRANGER")
    wait_until(lambda: "6 since" in extract_text(client.get("/refused")))


@pytest.mark.parametrize(
    ("reason_code", "button"),
    [
        (ReasonCode.NOT_COLONOGRAPHY, "Release"),
        (ReasonCode.AMBIGUOUS_IMAGE_TYPE, "Release"),
        (ReasonCode.KEEPS_FAILING, "Retry"),
        (ReasonCode.DISPUTED, "Resolve the dispute"),
        (ReasonCode.UNVALIDATED, "Retry"),
        (ReasonCode.WAS_CLINICAL, "Retry"),
        (ReasonCode.IDENTIFIED, "Retry"),
        (ReasonCode.REFUSED, "Retry"),
        (ReasonCode.TIMED_OUT, "Retry"),
        (ReasonCode.PAST_STUDY, "Deliver"),
        (ReasonCode.FORMER_PATIENT, "Deliver"),
    ],
)
def test_format_reason_names_button_instead_of_command(reason_code, button):
    template_values = {"wider": "all", "sender": "CT", "attempts": 3, "days": 7}
    reason = create_reason(reason_code, "<i>", destination="pacs", **template_values)
    html = format_reason(reason.text, reason.code)
    assert f"press <b>{button}</b>." in html
    assert "toponode queue" not in html
    assert "<i>" not in html


def test_format_reason_rewrites_command_in_reason_without_code():
    html = format_reason("<i> To classify it, run `toponode queue release 7`.", ReasonCode.OTHER)
    assert html == "&lt;i&gt; To classify it, press <b>Release</b>."


def test_pages_explain_jobs_without_verdict(node):
    client = create_browser_client(start_console(node, model={"shadow": "demo"}))
    rotated_images = [
        copy_with_attributes(image, image.pixel_array.T)
        for image in (create_topogram(), create_topogram())
    ]
    held_image = create_topogram(StudyDescription="Chest")
    unreadable_image = create_topogram(Rows=7)
    node.send(*rotated_images, held_image, unreadable_image)
    assert [job.result.verdict for job in node.wait_until_idle(4)[:2]] == ["not_assessed"] * 2

    # Two bundles that both leave an image unassessed do not count as agreeing.
    assert "their agreement is unknown" in extract_text(client.get("/model"))

    client.submit_form("/jobs/3/feedback", label="none")
    assert "Excluded from these metrics: 1 with no verdict" in extract_text(client.get("/feedback"))

    held_job_page = client.get("/jobs/3")
    assert "press Release" in extract_text(held_job_page)
    assert "toponode q" not in held_job_page.text
    assert client.get("/jobs/4/topogram.png").content.startswith(b"\x89PNG")


def test_password_change_ends_sessions_and_login_resets_rate_limit(node):
    url = start_console(node)
    client = create_browser_client(url)
    other_session_client = create_browser_client(url)
    new_password = "another long password"

    response = client.submit_form("/account", old="wrong", new=new_password, again=new_password)
    assert "The password was not changed" in extract_text(response)
    response = client.submit_form("/account", old=PASSWORD, new=new_password, again=new_password)
    assert "has been changed" in extract_text(response)
    assert other_session_client.get("/queue").url.path == "/login"

    node.run_command("users", "password", "operator", input=f"{PASSWORD}\n")
    assert client.get("/queue").url.path == "/login"

    passwords = [*["wrong"] * 4, PASSWORD, *["wrong"] * 5, PASSWORD]
    status_codes = [
        ConsoleClient(url).log_in("operator", password).status_code for password in passwords
    ]
    assert status_codes == [401] * 4 + [303] + [401] * 5 + [429]
    audit_page = create_browser_client(url, "viewer").get("/audit?user=operator")
    assert "Locked operator out" in extract_text(audit_page)


def test_merge_keeps_selected_patient_when_only_issuers_differ(node, pacs):
    client = create_browser_client(
        start_console(node, pacs.build_destination_settings(), wait_seconds=900)
    )
    image = create_topogram(PatientName="Wrong", PatientID="7", IssuerOfPatientID="A")
    node.send(image)
    node.send(copy_with_attributes(image, PatientName="Right", IssuerOfPatientID="B"))
    node.wait_until_idle(2)
    assert (
        "ID^^^ISSUER"
        in node.run_command("queue", "merge", 1, "--patient", "7", expect_success=False).stderr
    )
    assert "7^^^A, 7^^^B" in extract_text(client.get("/audit?patient=7"))

    dispute_html = client.get("/jobs/1/dispute").text
    form_html = re.search(r"(?s)kept as Right \(ID 7 of B\)(.*?)</form>", dispute_html)[1]
    hidden_fields = dict(re.findall(r'name="(side|kept|was_with)" value="(\d+)"', form_html))
    client.submit_form("/jobs/1/dispute", action="merge", **hidden_fields)
    node.wait_until_idle(2)
    assert [report.PatientName for report in pacs.stored] == ["Right"] * 2


def test_dispute_with_slice_is_audited_and_retraction_marks_results(node, pacs):
    client = create_browser_client(start_console(node, pacs.build_destination_settings()))
    ct_study = create_phantom_study("large")
    node.send(ct_study.scan_topogram())
    node.wait_until_idle(1)
    node.send(copy_with_attributes(ct_study.scan_slices(1)[0], PatientID="S"))

    assert "This permanently retracts job 1." in extract_text(client.get("/jobs/1/dispute"))
    assert "Viewed a dispute" in extract_text(client.get("/audit?patient=S&action=seen"))
    client.submit_form("/jobs/1/dispute", action="retract", side=1)
    assert extract_text(client.get("/audit?action=results")).count("Later withdrawn") == 2
