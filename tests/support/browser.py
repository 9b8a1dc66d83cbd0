"""Controls the system's Chromium through Playwright."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.console import PASSWORD
from tests.support.subprocesses import find_system_program
from toponode.service.demo import LOOPBACK

expect.set_options(timeout=20_000)

CHROMIUM_FLAGS = [
    "--disable-quic",
    "--no-proxy-server",
    # Only loopback resolves, even if the test does not run in its own network namespace.
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}, EXCLUDE localhost",
    # Render WebGL in software, without a GPU.
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]


@contextmanager
def launch_chromium():
    """Launch a headless browser that can reach only loopback. A thread can run one at a time."""
    executable_path = find_system_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def log_in(page, name="operator", password=PASSWORD):
    """Submit the login form that `page` shows, and wait for the next page to load."""
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Log out")).to_be_visible()
    page.wait_for_load_state()
