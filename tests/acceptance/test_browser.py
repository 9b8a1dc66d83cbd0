"""Tests an operator's routine tasks, and the demo's console, in Chromium."""

import re
import subprocess
from itertools import takewhile

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.console import PASSWORD, start_console
from tests.support.images import create_topogram
from tests.support.subprocesses import TOPONODE_EXECUTABLE


@pytest.mark.slow
def test_operator_searches_retries_releases_and_exports_jobs(node, pacs, page):
    url = start_console(node, pacs.build_destination_settings())
    # The PACS refuses the first reports with "Data Set does not match SOP Class".
    pacs.respond_to_store = lambda event: 0xA900
    node.send(
        create_topogram(
            "large", AccessionNumber="12345", PatientName="<img src=x onerror=alert(1)>"
        )
    )
    node.wait_until_idle(1)
    pacs.respond_to_store = lambda event: 0
    page.goto(url)
    log_in(page, "operator", PASSWORD)
    expect(page.get_by_role("heading", level=1)).to_have_text("Degraded: needs attention")

    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.type("12345\n")
    expect(page.locator("tbody tr")).to_contain_text(["Polyp found, large"])
    page.wait_for_load_state()
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("<img src=x onerror=alert(1)>")
    expect(page.get_by_alt_text("The Secondary Capture")).to_have_js_property("naturalWidth", 880)
    expect(page.locator(".report-text")).to_contain_text("Polyp found, large")

    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".badge.sent")).to_have_count(2)
    page.get_by_role("button", name="Large, 10 mm or more").click()
    expect(page.get_by_role("button", pressed=True)).to_have_text("Large, 10 mm or more")
    page.get_by_role("link", name="Feedback").click()
    expect(page.locator(".tile").first).to_contain_text("100% (21% to 100%)")

    page.get_by_role("link", name="Queue").click()
    node.send(*(create_topogram(StudyDescription="CT chest") for _ in range(2)))
    expect(page.locator(".badge.held")).to_have_count(2)  # The page refreshes itself.
    for job_id in (2, 3):
        page.get_by_label(f"Job {job_id}").check()
    page.get_by_role("button", name="Release").click()
    expect(page.get_by_role("status")).to_have_text("Released jobs 2, 3.")
    expect(page.locator(".badge.sent")).to_have_count(3)
    assert len(pacs.stored) == 6

    page.get_by_label("Verdict").select_option("polyp_found")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    _header, row = download.value.path().read_text().splitlines()
    assert "12345" in row
    assert "pacs: sent" in row

    node.run_command("users", "remove", "operator")
    expect(page.get_by_role("button", name="Log in")).to_be_visible()


@pytest.mark.slow
def test_demo_creates_account_and_waits_for_slow_console(page, tmp_path, monkeypatch):
    startup_delay = "import sys, time\ntime.sleep(10 * ('toponode.console' in sys.orig_argv))"
    (tmp_path / "sitecustomize.py").write_text(startup_delay)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with subprocess.Popen(
        [TOPONODE_EXECUTABLE, "demo", "--keep-running"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            output = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            page.goto(re.search(r"http://\S+", output)[0])
            log_in(page, "demo", re.search(r"password (\S+)", output)[1])
            expect(page.get_by_role("heading", level=1)).to_have_text("Healthy")
            page.get_by_role("link", name="Model").click()
            expect(page.get_by_role("heading", level=1)).to_have_text(
                "demo: not validated on patients"
            )
        finally:
            demo.terminate()
    assert demo.returncode == 0
