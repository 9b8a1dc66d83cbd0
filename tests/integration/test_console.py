"""Tests the console's authentication, authorization, escaping, JSON API and monitoring routes."""

import csv
import io
import json
import re
import shutil
import socket
import time
from html import unescape
from types import SimpleNamespace
from typing import get_args

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import images
from tests.support.certificates import CertificateAuthority, create_ssl_context
from tests.support.console import PASSWORD, ConsoleClient, start_console
from tests.support.images import create_topogram
from tests.support.in_process_node import InProcessNode
from tests.support.markers import mark_slow
from tests.support.pacs import Pacs
from tests.support.polling import wait_until
from tests.support.raw_sender import RawSender
from toponode.admin.preconditions import Action
from toponode.console import dependencies
from toponode.console.routes import (
    api,
    audit_trail,
    disputes,
    downloads,
    erasure,
    jobs,
    login,
    monitoring,
    pages,
)
from toponode_db import audit
from toponode_model.bundle import MODEL_CARD_FILE_NAME, open_bundle

# Each has a special meaning in HTML, a spreadsheet, SQL or CSV.
SPECIAL_NAMES = ["<script>alert(1)</script>", "=cmd()", "O'Quote\"s", "100%_", "Line\nbreak"]
PUBLIC_PATHS = {"/login", "/healthz", "/metrics"}
AUTO_REFRESH_HEADERS = {"X-Live": "1"}
ROUTE_MODULES_BY_PREFIX = {
    "": [login, pages, audit_trail, jobs, disputes, erasure, downloads, monitoring],
    "/api": [api, downloads],
}
PATH_PARAMETER_VALUES = {
    "{kind}.dcm": ["topogram.dcm", "sr.dcm", "sc.dcm"],
    "{kind}.png": ["topogram.png", "sc.png"],
    "{form}": ["csv", "jsonl"],
    "{action}": get_args(Action),
}


def expand_path_template(template):
    """Return a path for each value of the template's parameter. The job ID is always 1."""
    path = template.replace("{job_id}", "1")
    for placeholder, values in PATH_PARAMETER_VALUES.items():
        if placeholder in path:
            return [path.replace(placeholder, value) for value in values]
    return [path]


def list_routes():
    """Return the HTTP method and a concrete path of every route, except for single sign-on."""
    return [
        (method, path)
        for prefix, modules in ROUTE_MODULES_BY_PREFIX.items()
        for module in modules
        for route in module.router.routes
        for path in expand_path_template(prefix + route.path)
        for method in route.methods
    ]


@pytest.fixture(scope="module", params=["sqlite", mark_slow("postgresql")])
def shared_node(tmp_path_factory, request):
    """A node on which job 1 is done, job 2 is held, and jobs 3 to 7 have the SPECIAL_NAMES."""
    directory = tmp_path_factory.mktemp("console")
    bundle_directory = shutil.copytree(open_bundle().directory, directory / "bundle")
    (bundle_directory / MODEL_CARD_FILE_NAME).write_text("<p>The card</p>")
    database_url = None
    if request.param == "postgresql":
        database_url = request.getfixturevalue("postgres").create_database()
    patient = {
        "PatientName": "Sécret^Name",
        "PatientID": "SECRET1",
        "SpecificCharacterSet": "ISO_IR 192",
    }
    with Pacs() as pacs, InProcessNode(directory / "node", url=database_url) as node:
        model_settings = {"bundle": bundle_directory, "shadow": "demo"}
        node.url = start_console(node, pacs.build_destination_settings(), model=model_settings)
        node.send(
            create_topogram("large", **patient, AccessionNumber="SECRET2"),
            create_topogram(**patient, StudyDescription="Chest"),
            *(
                create_topogram(
                    PatientName=name, PatientID=name, StudyDescription=f"{name} colonography"
                )
                for name in SPECIAL_NAMES
            ),
            images.copy_with_attributes(
                *images.create_phantom_study().scan_slices(1), **patient, AccessionNumber="SLICES"
            ),
        )
        with RawSender(node.port, calling="<b>STRANGER"):
            node.wait_until_idle(7)
        wait_until(lambda: node.get_audit_details("sender.refused"))
        wait_until(lambda: "other objects dropped" in node.log)
        yield node


def create_browser_client(node, user_name):
    """Return a client that has a session cookie."""
    client = ConsoleClient(node.url)
    assert client.log_in(user_name).status_code == 303
    return client


def create_api_client(node, user_name):
    """Return a client that has a new API token, which replaces the user's earlier one."""
    token = node.run_command("users", "token", user_name).stdout.strip()
    return ConsoleClient(node.url, headers={"Authorization": f"Bearer {token}"})


def test_list_routes_covers_every_openapi_path(shared_node):
    path_templates = ConsoleClient(shared_node.url).get("/api/openapi.json").json()["paths"]
    assert len(path_templates) > 12
    for template in path_templates:
        pattern = re.sub(r"{\w+}", r"\\w+", template)
        assert any(re.fullmatch(pattern, path) for _, path in list_routes()), template


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer guess"}], ids=["none", "guess"])
def test_routes_reveal_and_change_nothing_without_credentials(shared_node, headers):
    jobs_before = shared_node.list_jobs()
    client = ConsoleClient(shared_node.url, headers=headers)
    for method, path in list_routes():
        form = {"csrf": client.get_csrf_token(), "ids": 2, "action": "release", "label": "none"}
        response = client.request(
            method, path, params={"search": "SECRET1"}, data=form if method == "POST" else None
        )
        if path not in PUBLIC_PATHS and response.status_code != 401:
            assert response.headers["location"].startswith("/login"), path
        assert not re.search("(?i)s[eé]cret|phantom-|DICM|PNG", response.text), path
        assert "default-src 'none'" in response.headers["content-security-policy"]
    assert shared_node.list_jobs() == jobs_before
    assert not shared_node.get_audit_details("feedback")


def test_viewer_reads_every_page_and_changes_only_feedback(shared_node):
    jobs_before = shared_node.list_jobs()
    browser_client = create_browser_client(shared_node, "viewer")
    api_client = create_api_client(shared_node, "viewer")
    for method, path in list_routes():
        if path in ("/login", "/logout", "/session", "/account", "/audit/verify", "/erase"):
            continue
        if method == "GET":
            client = api_client if path.startswith("/api") else browser_client
            assert client.get(path).status_code == 200, path
        elif path.startswith("/api"):
            response = api_client.request(method, path, json={"label": "large"})
            assert response.status_code == (204 if "feedback" in path else 403), path
        else:
            response = browser_client.submit_form(path, ids=2, action="release", label="large")
            assert response.status_code == (303 if "feedback" in path else 403), path
    assert browser_client.get("/erase").status_code == 403
    assert browser_client.submit_form("/erase", patient="SECRET1").status_code == 403
    assert shared_node.list_jobs() == jobs_before
    assert len(shared_node.get_audit_details("feedback")) == 2
    assert 'value="release"' not in browser_client.get("/jobs/2").text


def test_api_rejects_session_cookie(shared_node):
    assert create_browser_client(shared_node, "viewer").get("/api/jobs").status_code == 401


def test_pages_reject_api_token(shared_node):
    assert create_api_client(shared_node, "viewer").get("/queue").status_code == 303


def test_form_with_wrong_csrf_token_changes_nothing(shared_node):
    client = create_browser_client(shared_node, "operator")
    other_session_token = ConsoleClient(shared_node.url).get_csrf_token()
    for token in ("", "é", other_session_token):
        response = client.post("/jobs", data={"csrf": token, "ids": 2, "action": "release"})
        assert response.status_code == 403
    assert shared_node.list_jobs()[1].state == "held"


@pytest.mark.parametrize(
    "next_url", ["//elsewhere.example", "/\\elsewhere.example", "https://elsewhere.example"]
)
def test_login_does_not_redirect_to_another_host(shared_node, next_url):
    response = ConsoleClient(shared_node.url).log_in("viewer", then=next_url)
    assert response.headers["location"] == "/"


@pytest.mark.parametrize("search_text", ["SECRET2", " secret2 ", "secret, na", "SÉCRET^N"])
def test_search_ignores_case_accents_and_separators(shared_node, search_text):
    client = create_browser_client(shared_node, "viewer")
    assert 'href="/jobs/1"' in client.get("/queue", params={"search": search_text}).text


def test_job_filters_give_same_jobs_in_api_and_cli(shared_node):
    client = create_api_client(shared_node, "viewer")
    report_uid = shared_node.list_jobs()[0].deliveries[0].sop_instance_uid
    start_date = time.strftime("%Y-%m-%d", time.localtime(time.time() - 600))
    for name, value, expected_ids in (
        ("state", "held", [2]),
        ("verdict", "polyp_found", [1]),
        ("delivery", "sent", [1, 3, 4, 5, 6, 7]),
        ("sender", "NOBODY", []),
        ("until", "2001-01-01", []),
        ("since", start_date, [1, 2, 3, 4, 5, 6, 7]),
        ("search", report_uid, [1]),
        ("limit", 2, [6, 7]),
    ):
        oldest_first_jobs = client.get("/api/jobs", params={name: value}).json()[::-1]
        assert [job["id"] for job in oldest_first_jobs] == expected_ids
        assert oldest_first_jobs == shared_node.run_json_command(
            "queue", "list", f"--{name}", value
        )


def test_api_paginates_and_ignores_empty_filter(shared_node):
    response = create_api_client(shared_node, "viewer").get("/api/jobs?before=3&state=")
    assert [job["id"] for job in response.json()] == [2, 1]


def test_api_error_names_invalid_parameter(shared_node):
    response = create_api_client(shared_node, "viewer").get("/api/jobs?since=01/02/2024")
    assert "since" in response.json()["detail"]


def test_api_distinguishes_unknown_job_from_missing_report(shared_node):
    client = create_api_client(shared_node, "viewer")
    assert client.get("/api/jobs/99").status_code == 404
    assert client.get(f"/api/jobs/{10**30}").status_code == 404
    assert client.get("/api/jobs/2/sr.dcm").status_code == 409


def test_search_finds_study_without_topogram(shared_node):
    client = create_browser_client(shared_node, "viewer")
    assert "None of its objects is a CT localizer" in client.get("/queue?search=SLICES").text
    assert shared_node.run_json_command("queue", "dropped", "--search", "SLICES")[0]["objects"] == 1


def test_search_finds_refused_sender_with_reason(shared_node):
    html = create_browser_client(shared_node, "viewer").get("/queue?search=stranger").text
    assert "&lt;b&gt;STRANGER" in html
    assert "No [[senders]] entry" in html
    assert shared_node.run_json_command("queue", "refused")[0]["sender"] == "<b>STRANGER"


@pytest.mark.parametrize(("job_id", "name"), list(enumerate(SPECIAL_NAMES, 3)))
def test_special_characters_in_name_are_escaped_in_every_output(shared_node, job_id, name):
    client = create_browser_client(shared_node, "operator")
    queue_html = client.get("/queue", params={"search": name}).text
    assert re.findall(r'href="/jobs/(\d+)"', queue_html) == [str(job_id)]
    for html in (queue_html, client.get(f"/jobs/{job_id}").text):
        assert name in unescape(html)
        assert "<script>alert" not in html
        assert 'Quote"s' not in html
    (row,) = csv.DictReader(io.StringIO(client.get("/jobs.csv", params={"search": name}).text))
    assert row["patient_name"] == ("'=cmd()" if name == "=cmd()" else name)
    assert len(shared_node.run_command("queue", "list", "--search", name).stdout.splitlines()) == 2
    assert name not in shared_node.log


def test_search_does_not_treat_percent_sign_as_wildcard(shared_node):
    client = create_browser_client(shared_node, "operator")
    assert 'href="/jobs/' not in client.get("/queue?search=%25").text


def test_audit_trail_records_views_and_exports_but_not_refreshes(shared_node):
    client = create_browser_client(shared_node, "viewer")
    last_event_id = max(
        event.id for event in audit.iter_events(shared_node.database, audit.AuditFilter())
    )
    for path in ("/queue", "/jobs/1", "/jobs/1/sr.dcm", "/jobs.csv", "/dropped", "/jobs/3"):
        client.get(path)
    client.get("/queue", headers=AUTO_REFRESH_HEADERS)

    export = shared_node.run_command("audit", "export", "--patient", "SECRET1", "--json").stdout
    events = [json.loads(line) for line in export.splitlines()]
    # The last event records the export command itself.
    accesses = [
        (event["actor"], event["action"], event["detail"]["what"])
        for event in events[:-1]
        if event["id"] > last_event_id
    ]
    assert accesses == [
        ("user:viewer", "viewed", "list"),
        ("user:viewer", "viewed", "job"),
        ("user:viewer", "exported", "sr"),
        ("user:viewer", "exported", "list"),
        ("user:viewer", "viewed", "studies"),
    ]
    assert not re.search("(?i)s[eé]cret", shared_node.run_command("audit", "export").stdout)


def test_healthz_reports_ok(shared_node):
    assert ConsoleClient(shared_node.url).get("/healthz").json() == {"status": "ok"}


def test_metrics_count_topograms_jobs_results_and_reports(shared_node):
    exposition = ConsoleClient(shared_node.url).get("/metrics").text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }
    assert samples["toponode_topograms_total", "STORESCU"] == 7
    assert samples["toponode_jobs", "held"] == 1
    assert samples["toponode_results_total", "polyp_found"] == 1
    assert samples["toponode_turnaround_seconds_bucket", "+Inf"] == 12


def test_drift_command_agrees_with_api(shared_node):
    drift = shared_node.run_json_command("drift")
    api_model = create_api_client(shared_node, "viewer").get("/api/model").json()
    assert drift["here"] == api_model["here"]
    assert drift["here"]["images"] == 6
    assert drift["here"]["flagged"] == 1
    assert drift["shadow"]["agreement"]["value"] == 1
    assert "the bundle's own" in shared_node.run_command("drift").stdout


def test_status_command_agrees_with_api(shared_node):
    api_overview = create_api_client(shared_node, "viewer").get("/api/overview").json()
    assert shared_node.run_json_command("status")["days"] == api_overview["days"]
    assert "7 today" in shared_node.run_command("status").stdout


def test_model_card_is_sandboxed(shared_node):
    response = create_browser_client(shared_node, "viewer").get("/model/card")
    assert "sandbox" in response.headers["content-security-policy"]


def test_oversized_request_is_rejected(shared_node):
    assert ConsoleClient(shared_node.url).post("/login", content=bytes(100_000)).status_code == 413


def test_console_has_no_account_until_one_is_added(node):
    node.configure(console={}).start()
    wait_until(lambda: "toponode users add" in node.log)
    client = ConsoleClient(f"http://127.0.0.1:{node.console_port}")
    assert "toponode users add" in client.get("/login").text
    assert client.log_in("admin", "admin").status_code == 401

    assert (
        "too short"
        in node.run_command("users", "add", "Reader", input="short\n", expect_success=False).stderr
    )
    node.run_command("users", "add", "Reader", input=f"{PASSWORD}\n")
    assert client.log_in("READER").status_code == 303
    assert "No topogram has been received yet" in client.get("/queue").text
    users = node.run_json_command("users", "list")
    assert [(user["name"], user["role"]) for user in users] == [("reader", "viewer")]
    database_paths = node.database.sqlite_path.parent.glob("*.sqlite*")
    assert PASSWORD.encode() not in b"".join(path.read_bytes() for path in database_paths)

    node.run_command("users", "remove", "reader")
    assert client.get("/queue").status_code == 303


def test_failed_logins_are_rate_limited_and_audited(node):
    client = ConsoleClient(start_console(node))
    passwords = ["1", "2", "3", "4", "5", "6", PASSWORD]
    status_codes = [client.log_in("operator", password).status_code for password in passwords]
    assert status_codes == [401] * 5 + [429] * 2
    assert client.log_in("viewer").status_code == 303

    client.log_in(PASSWORD, "the fields were swapped")
    audited_names = [event.get("user") for event in node.get_audit_details("login.failed")]
    assert audited_names == ["operator"] * 5 + [None]


def test_credentials_expire_on_idle_timeout_logout_and_replacement(node, monkeypatch):
    node.url = start_console(node, console={"idle_minutes": 10})
    idle_client = create_browser_client(node, "viewer")
    login_time = time.time()

    def refresh_after(minutes):
        clock = SimpleNamespace(time=lambda: login_time + 60 * minutes)
        with monkeypatch.context() as patcher:
            patcher.setattr(dependencies, "time", clock)
            return idle_client.get("/queue", headers=AUTO_REFRESH_HEADERS)

    # The first refresh must not restart the idle timeout.
    assert refresh_after(minutes=6).status_code == 200
    assert refresh_after(minutes=12).status_code == 303

    client = create_browser_client(node, "viewer")
    copied_cookie_client = ConsoleClient(node.url, cookies=dict(client.cookies))
    client.submit_form("/logout")
    assert copied_cookie_client.get("/queue").status_code == 303

    old_token_client = create_api_client(node, "viewer")
    new_token_client = create_api_client(node, "viewer")
    assert old_token_client.get("/api/jobs").status_code == 401
    assert new_token_client.get("/api/jobs").status_code == 200


def test_console_on_public_address_requires_tls_or_proxy(node):
    result = node.configure(console={"host": "0.0.0.0"}).run_command_in_subprocess(
        "serve", expect_success=False
    )
    assert "console.tls" in result.stderr


def test_console_with_tls_sets_secure_cookie(node, tmp_path):
    tls_files = CertificateAuthority(tmp_path / "tls").issue_certificate("console")
    tls_settings = {"certificate": tls_files["certificate"], "key": tls_files["key"]}
    url = start_console(node, console={"tls": tls_settings}).replace("http", "https")
    response = ConsoleClient(url, verify=create_ssl_context({"ca": tls_files["ca"]})).log_in(
        "viewer"
    )
    assert response.status_code == 303
    assert "secure" in response.headers["set-cookie"].lower()


@pytest.mark.parametrize(("proxy", "expected_status"), [("127.0.0.1", 200), ("127.0.0.2", 403)])
def test_forwarded_proto_is_trusted_only_from_configured_proxy(node, proxy, expected_status):
    client = ConsoleClient(start_console(node, console={"proxy": proxy}))
    assert client.get("/login").status_code == 403
    response = client.get("/login", headers={"X-Forwarded-Proto": "https"})
    assert response.status_code == expected_status


@pytest.mark.process
@pytest.mark.slow
def test_node_classifies_while_console_port_is_in_use(node):
    with socket.create_server(("127.0.0.1", node.console_port)):
        node.configure(console={}).start()
        node.send(create_topogram())
        assert node.wait_until_idle(1)[0].state == "done"
        wait_until(lambda: "console.port" in node.log)
    wait_until(lambda: "console ready" in node.log)


def test_pages_and_api_follow_job_through_dispute_merge_and_retraction(node, pacs):
    node.url = start_console(node, pacs.build_destination_settings(), wait_seconds=900)
    browser_client = create_browser_client(node, "operator")
    api_client = create_api_client(node, "operator")
    image = create_topogram("large", PatientID="OLD")
    node.send(image)
    node.wait_until_idle(1)
    for path in ("/queue", "/jobs/1"):
        assert "waits for a second position until" in browser_client.get(path).text

    node.send(images.copy_with_attributes(image, PatientID="KEPT"))
    node.wait_until_idle(2)
    assert "has kept as" in browser_client.get("/jobs/1/dispute").text
    assert api_client.get("/api/jobs/1").json()["disputes"][0]["other_patient_id"] == "KEPT"
    assert api_client.post("/api/jobs/1/resend").status_code == 409

    merge_result = api_client.post("/api/jobs/1/merge", json={"patient": "KEPT"}).json()
    assert merge_result["changed"] == [1]
    node.wait_until_idle(2)
    assert [report.PatientID for report in pacs.stored] == ["KEPT"] * 2

    browser_client.submit_form("/jobs", ids=1, action="retract")
    node.wait_until_idle(2)
    for path in ("/queue", "/jobs/1", "/jobs.csv"):
        # The timeline and the filter's options are expected to contain the verdict.
        text = re.sub(r"(?s)<h2>Timeline.*|<select.*?</select>", "", browser_client.get(path).text)
        assert "retracted" in text, path
        assert not re.search("(?i)polyp.found", text), path
    assert browser_client.get("/jobs/1/sc.png").status_code == 409
