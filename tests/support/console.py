"""Starts the console, and provides an HTTP client for it that needs no browser."""

import re

import httpx

from tests.support.polling import wait_until
from toponode.admin.accounts import add_user
from toponode_db.accounts import UserRole

PASSWORD = "a password for tests"


def start_console(node, *destinations, console=None, **settings):
    """Start `node` with the accounts "viewer" and "operator", and return the console's URL."""
    for role in UserRole:
        add_user(node.database, "test", role, role, PASSWORD)
    node.configure(*destinations, console=console or {}, **settings).start()
    wait_until(lambda: "console ready" in node.log)
    return f"http://127.0.0.1:{node.console_port}"


class ConsoleClient(httpx.Client):
    """An HTTP client that can submit the console's forms."""

    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, timeout=60, **options)

    def get_csrf_token(self):
        """Return the CSRF token of this client's session."""
        return re.search(r'name="csrf" value="(.*?)"', self.get("/login").text)[1]

    def submit_form(self, path, **fields):
        """Submit `fields` to `path` as a form with a valid CSRF token."""
        return self.post(path, data={"csrf": self.get_csrf_token()} | fields)

    def log_in(self, name, password=PASSWORD, **fields):
        """Submit the login form, and return the response."""
        return self.submit_form("/login", name=name, password=password, **fields)
