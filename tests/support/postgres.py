"""A real PostgreSQL server that runs from a temporary directory."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import psycopg

from tests.support.subprocesses import find_system_program, run_program
from toponode.service.demo import LOOPBACK, find_free_port

PASSWORD = "p@ss w/rd"  # Contains the characters that a URL must percent-encode.
ENCODED_PASSWORD = "p%40ss%20w%2Frd"

# PostgreSQL refuses to run as root, so tests that run as root start it as another user.
_SERVER_USER = "nobody" if os.geteuid() == 0 else None


def _find_server_program(name):
    """Return the path of a PostgreSQL program, or skip the test. Debian has them outside PATH."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return debian_paths[-1] if debian_paths else find_system_program(name)


def _run_as_server_user(program, *arguments):
    options = {"user": _SERVER_USER, "cwd": "/"} if _SERVER_USER else {}
    run_program(program, *arguments, **options)


def set_server_as_owner(path):
    """Make the server's user the owner of `path`, and return `path`."""
    if _SERVER_USER:
        shutil.chown(path, _SERVER_USER)
    return path


def open_connection(url):
    """Open a psycopg connection in autocommit mode, independently of the node's own code."""
    return psycopg.connect(url.replace("+psycopg", ""), autocommit=True)


class PostgresServer:
    """A server on a free loopback port. As a context manager, it starts and is then deleted."""

    def __init__(self):
        self._pg_ctl_path = _find_server_program("pg_ctl")
        self.port = find_free_port()
        self.directory = set_server_as_owner(Path(tempfile.mkdtemp(prefix="postgres-")))
        self._data_directory = self.directory / "data"
        self._database_numbers = itertools.count()
        password_path = self.directory / "password"
        password_path.write_text(PASSWORD)
        # The ICU locale sorts text by language and not by code point, as most sites' servers do.
        _run_as_server_user(
            _find_server_program("initdb"),
            self._data_directory,
            "--username=postgres",
            "--encoding=UTF8",
            "--locale=C",
            "--locale-provider=icu",
            "--icu-locale=en",
            "--auth=scram-sha-256",
            "--no-sync",
            f"--pwfile={password_path}",
        )
        with (self._data_directory / "postgresql.conf").open("a") as config_file:
            config_file.write(
                f"port = {self.port}\n"
                f"listen_addresses = '{LOOPBACK}'\n"
                "unix_socket_directories = ''\n"
                "timezone = 'Asia/Tokyo'\n"  # Exposes code that assumes a server in UTC.
            )

    def get_url(self, database_name, user="toponode"):
        """Return a value for the setting `database_url`."""
        address = f"{LOOPBACK}:{self.port}"
        return f"postgresql+psycopg://{user}:{ENCODED_PASSWORD}@{address}/{database_name}"

    def create_database(self, options=""):
        """Create an empty database whose owner has no other privileges, and return its URL."""
        database_name = f"queue{next(self._database_numbers)}"
        self.execute(f"CREATE DATABASE {database_name} OWNER toponode {options}")
        return self.get_url(database_name)

    def execute(self, statement):
        """Run `statement` as the superuser."""
        with open_connection(self.get_url("postgres", user="postgres")) as connection:
            connection.execute(statement)

    def start(self):
        """Start the server, and wait until it accepts connections."""
        _run_as_server_user(
            self._pg_ctl_path, "start", "-D", self._data_directory, "-l", self.directory / "log"
        )

    def stop(self, mode="immediate"):
        """Stop the server. The default `mode` has the same effect as a crash."""
        _run_as_server_user(self._pg_ctl_path, "stop", "-D", self._data_directory, "-m", mode)

    def __enter__(self):
        self.start()
        self.execute(f"CREATE USER toponode PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.directory)
