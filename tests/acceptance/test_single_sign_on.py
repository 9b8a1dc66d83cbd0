"""Tests login through a real OpenID Connect provider, in Chromium."""

import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.console import start_console
from tests.support.subprocesses import find_system_program
from toponode.service.demo import find_free_port

pytestmark = pytest.mark.slow
REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def provider_process(node):
    """A running provider, with `node` started as its client."""
    package_directory = REPOSITORY_ROOT / "build/oidc"
    if not package_directory.exists():
        pytest.skip("`make build/oidc` has not been run")
    port = find_free_port()
    callback_url = f"http://127.0.0.1:{node.console_port}/login/sso/callback"
    command = [
        find_system_program("node"),
        REPOSITORY_ROOT / "tests/support/provider.mjs",
        package_directory,
        str(port),
        callback_url,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line == "ready\n" for line in process.stdout)
        oidc_settings = {
            "issuer": f"http://127.0.0.1:{port}",
            "client_id": "toponode",
            "client_secret": "test-client-secret",
            "operators": ["admins"],
            "viewers": "readers",
        }
        node.url = start_console(node, console={"oidc": oidc_settings})
        yield process
        process.kill()


def log_in_at_provider(page, console_url, user_name):
    """Start a new session as `user_name`, which provider.mjs splits at "+" into groups."""
    page.context.clear_cookies()
    page.goto(f"{console_url}/queue?state=held")
    page.get_by_role("link", name="Use single sign-on").click()
    page.locator("[name=login]").fill(user_name)
    page.locator("[name=password]").fill("any")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Continue").click()


def test_single_sign_on_maps_groups_to_roles_and_rejects_invalid_tokens(
    node, provider_process, page
):
    assert "single sign-on: answers" in node.run_command("doctor").stdout
    for name, role in (("readers", "viewer"), ("readers+admins", "operator")):
        log_in_at_provider(page, node.url, name)
        expect(page.get_by_role("link", name=f"sso:{name} ({role})")).to_be_visible()
        assert page.url == f"{node.url}/queue?state=held"
    assert (
        "local one"
        in node.run_command("users", "token", "sso:readers", expect_success=False).stderr
    )
    log_in_at_provider(page, node.url, "unmapped-group")
    expect(page.get_by_role("alert")).to_contain_text("None of your groups has a role")
    for claim in ("iss", "aud", "nonce", "signature"):
        log_in_at_provider(page, node.url, f"admins+wrong-{claim}")
        expect(page.get_by_role("alert")).to_contain_text("Single sign-on failed")
        assert claim in node.log.splitlines()[-1].lower()
    assert len(node.get_audit_details("login")) == 2

    provider_process.kill()
    page.get_by_role("link", name="Use single sign-on").click()
    expect(page.get_by_role("alert")).to_contain_text("A local account still works")
    log_in(page)
