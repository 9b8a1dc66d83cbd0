"""Parses the `database_url` setting. No part of its password may appear in a message."""

import os
import re
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from toponode_db.backends.hosts import is_loopback
from toponode_db.errors import StorageError

# After an unencoded "/" or "@" in a password, libpq would read the rest of the password as the
# host or the database name, and both appear in messages. This pattern rejects such a URL.
_URL_PATTERN = re.compile(r"[a-z+]+://([^/@]*@)?[^@]*")
_INVALID_URL_MESSAGE = (
    "database_url is not a valid URL. Write it as postgresql://USER:PASSWORD@HOST/DATABASE, with "
    "any @, /, ? or % inside a component percent-encoded. You can also pass the password in the "
    "environment variable PGPASSWORD."
)


class ConnectionTarget(NamedTuple):
    """A parsed database URL."""

    display_name: str  # Such as "toponode on db.example". It is safe to show in messages.
    options: dict[str, Any]  # libpq's connection parameters, which can include the password.


def parse_database_url(url: str) -> ConnectionTarget:
    """Parse `url`, and require verified TLS for a remote server unless `sslmode` is set.

    libpq's own default would fall back to an unencrypted connection.
    """
    if not _URL_PATTERN.fullmatch(url):
        raise StorageError(_INVALID_URL_MESSAGE)
    try:
        options: dict[str, Any] = conninfo_to_dict(url.replace("+psycopg://", "://", 1))
    except psycopg.Error:
        raise StorageError(_INVALID_URL_MESSAGE) from None  # libpq's message quotes the URL.
    host = _get_option(options, "host")
    service = _get_option(options, "service")
    addresses = [*host.split(","), *_get_option(options, "hostaddr").split(",")]
    # A service file can name any host, so a service counts as remote.
    if service or not all(_is_local_address(address) for address in addresses):
        options["sslmode"] = _get_option(options, "sslmode") or "verify-full"
    display_name = f"{options.get('dbname', '')} on {host or service or 'this machine'}".strip()
    return ConnectionTarget(display_name, options)


def _get_option(options: dict[str, Any], name: str) -> str:
    """Return a libpq parameter from the URL, or else from its environment variable."""
    return options.get(name) or os.environ.get(f"PG{name.upper()}", "")


def _is_local_address(address: str) -> bool:
    is_unix_socket = not address or address.startswith(("/", "@"))
    return is_unix_socket or is_loopback(address)
