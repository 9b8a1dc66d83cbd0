"""Tests automatic refresh, keyboard shortcuts, disputes and session expiry in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.console import PASSWORD, start_console
from tests.support.images import copy_with_attributes, create_topogram
from tests.support.sample_site_data import run_sample_site
from tests.support.stepped_node import get_withdrawn_uids

HAS_NO_OVERFLOW_SCRIPT = """[document.documentElement, ...document.querySelectorAll(".card")]
    .every(element => element.scrollWidth <= element.clientWidth)"""
ARE_IMAGES_LOADED_SCRIPT = "[...document.images].every(image => image.naturalWidth)"


@pytest.fixture
def console_url(node, pacs, page):
    """The URL of a running console, to which `page` is logged in as an operator."""
    url = start_console(node, pacs.build_destination_settings())
    page.goto(url)
    log_in(page)
    return url


def create_chest_topogram():
    """Return a topogram whose job is held, because its study is not a colonography."""
    return create_topogram(StudyDescription="CT chest")


def test_queue_refresh_keeps_selection_with_its_jobs(node, console_url, page):
    node.send(*(create_chest_topogram() for _ in range(3)))
    page.goto(f"{console_url}/queue")
    page.get_by_label("Job 3").check()
    with page.expect_download():
        page.get_by_role("link", name="Export CSV").click()
    page.get_by_label("Job 2").check()
    node.send(create_chest_topogram())
    expect(page.get_by_label("Job 4")).to_be_visible()
    checkboxes = page.locator("[name=ids]:checked").all()
    assert [checkbox.get_attribute("value") for checkbox in checkboxes] == ["3", "2"]

    # Enter on a checkbox opens its job, and must not submit the form.
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{console_url}/jobs/2")
    node.send(create_chest_topogram())
    page.go_back()
    expect(page.get_by_label("Job 5")).to_be_visible()
    expect(page.locator("[name=ids]:checked")).to_have_count(0)
    assert {job.state for job in node.list_jobs()} == {"held"}
    page.get_by_label("Job 1").check()
    page.keyboard.press("Shift+L")
    expect(page.get_by_role("status")).to_have_text("Released job 1.")


@pytest.mark.slow
def test_overview_and_job_page_refresh_automatically(node, console_url, page):
    tile = page.locator("a.tile", has_text="Held")
    tile.focus()
    node.send(create_chest_topogram())
    expect(tile.locator("strong")).to_have_text("1")
    expect(tile).to_be_focused()
    page.goto(f"{console_url}/jobs/1")
    node.run_command("queue", "release", 1)
    page.get_by_alt_text("The Secondary Capture").click()
    expect(page.get_by_role("dialog").get_by_role("img")).to_be_visible()


def test_dispute_is_resolved_only_on_dispute_page(node, pacs, console_url, page):
    image = create_topogram("large", PatientName="Wrong^One", PatientID="W1")
    node.send(image)
    node.wait_until_idle(1)
    node.send(
        copy_with_attributes(
            image, PatientName="Right^One", PatientID="R1", StudyInstanceUID="2.25.9"
        )
    )
    node.wait_until_idle(2)
    page.goto(f"{console_url}/queue?state=disputed")
    page.get_by_label("Select every job").check()
    page.get_by_role("button", name="Release").click()
    expect(page.get_by_role("status").last).to_contain_text("Resolve the dispute")
    assert {job.identity_status for job in node.list_jobs()} == {"disputed"}

    page.get_by_role("link", name="View dispute").last.click()
    expect(page.locator(".parties .card")).to_contain_text(
        ["Structured Report", "No report has been sent"]
    )
    expect(page.locator(".parties img")).to_have_count(2)
    page.get_by_text("The claim for Wrong, One (ID W1), job 1, is wrong").click()
    page.get_by_role("button", name="Yes, retract it").click()
    expect(page.get_by_role("heading", name="the PACS may still hold")).to_be_visible()
    node.wait_until_idle(2)
    assert len(get_withdrawn_uids(pacs)) == 2
    assert [report.PatientID for report in pacs.stored if report.Modality == "KO"] == ["W1"]
    page.goto(f"{console_url}/queue?state=retracted")
    expect(page.locator("tbody tr")).to_contain_text(["W1"])
    expect(page.locator("tbody")).not_to_contain_text("Polyp found")


@pytest.mark.slow
def test_ended_session_clears_page_and_reports_lost_feedback(node, console_url, page):
    node.send(create_topogram(PatientName="Secret^Name"))
    node.wait_until_idle(1)
    page.goto(f"{console_url}/jobs/1")
    page.context.clear_cookies()
    expect(page.get_by_role("alert")).to_have_text("Your session has ended.")
    expect(page.locator("body")).not_to_contain_text("Secret")

    # A restart invalidates the CSRF token of the open login form.
    node.stop()
    node.start()
    log_in(page)
    expect(page).to_have_url(f"{console_url}/jobs/1")
    page.context.clear_cookies()
    page.keyboard.press("3")
    expect(page.get_by_role("alert")).to_contain_text("the feedback was not saved")

    # A login in another tab also replaces the token.
    other_tab = page.context.new_page()
    other_tab.goto(console_url)
    log_in(other_tab, "viewer", PASSWORD)
    log_in(page)
    expect(page.get_by_role("status")).to_contain_text("the feedback was not saved")
    assert page.url == f"{console_url}/jobs/1"
    assert not node.get_audit_details("feedback")


@pytest.mark.slow
def test_pages_fit_1024_pixels_and_load_their_images(page, tmp_path):
    page.set_viewport_size({"width": 1024, "height": 768})
    with run_sample_site(tmp_path) as node:
        page.goto(node.url)
        log_in(page)
        for path in ("", "queue", "dropped", "jobs/30", "model", "feedback", "audit", "account"):
            page.goto(f"{node.url}/{path}")
            assert page.evaluate(HAS_NO_OVERFLOW_SCRIPT), path
            assert page.evaluate(ARE_IMAGES_LOADED_SCRIPT), path
        page.goto("about:blank")
