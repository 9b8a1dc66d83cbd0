"""Runs `toponode` commands and third-party programs, and checks their exit status.

Each function that runs a command takes `expect_success`: True requires exit status 0, False
requires any other status, and None accepts both.
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import structlog

from toponode.cli import main

TOPONODE_EXECUTABLE = str(Path(sys.executable).with_name("toponode"))


def find_system_program(name):
    """Return the path of the program `name`, or skip the test if it is not installed.

    Virtual environments are not searched, because pynetdicom installs scripts under DCMTK's names.
    """
    system_directories = [
        directory
        for directory in (*os.get_exec_path(), "/usr/sbin")
        if not (Path(directory).parent / "pyvenv.cfg").exists()
    ]
    program_path = shutil.which(name, path=os.pathsep.join(system_directories))
    if program_path is None:
        pytest.skip(f"{name} is not installed")
    return program_path


def run_program(*command_line, expect_success=True, **options):
    """Run `command_line` in a subprocess, and return the result. A traceback fails the test."""
    arguments = [str(argument) for argument in command_line]
    result = subprocess.run(arguments, capture_output=True, text=True, **options)
    _assert_exit_status(result, expect_success)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_toponode(*arguments, **options):
    """Run the installed `toponode` program in a subprocess, and return the result."""
    return run_program(TOPONODE_EXECUTABLE, *arguments, **options)


def run_toponode_json(*arguments, **options):
    """Run the installed `toponode` program with `--json`, and return the parsed output."""
    return json.loads(run_toponode(*arguments, "--json", **options).stdout)


def invoke_cli(*arguments, expect_success=True, cwd=".", input=""):
    """Run a `toponode` command in this process, and return a `CompletedProcess`.

    This avoids the import time of a new interpreter. An unexpected exception fails the test.
    """
    stdout = _create_output_stream()
    stderr = _create_output_stream()
    logging_config = structlog.get_config().copy()
    with (
        contextlib.chdir(cwd),
        patch.multiple(sys, argv=["toponode", *map(str, arguments)], stdin=io.StringIO(input)),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        exit_status = _call_main()
    structlog.configure(**logging_config)
    result = subprocess.CompletedProcess(
        arguments,
        exit_status,
        stdout=stdout.buffer.getvalue().decode(),
        stderr=stderr.buffer.getvalue().decode(),
    )
    _assert_exit_status(result, expect_success)
    assert "Error: unexpected" not in result.stderr, result.stderr
    return result


def invoke_cli_json(*arguments, **options):
    """Run a `toponode` command with `--json` in this process, and return the parsed output."""
    return json.loads(invoke_cli(*arguments, "--json", **options).stdout)


def run_dcmtk(name, *arguments, **options):
    """Run the DCMTK program `name` with Nagle's algorithm disabled, and return the result."""
    return run_program(
        find_system_program(name), *arguments, env=os.environ | {"TCP_NODELAY": "1"}, **options
    )


def _create_output_stream():
    """Return an in-memory text stream that has a binary `buffer`, as `sys.stdout` does."""
    return io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)


def _call_main():
    """Call the CLI's entry point, and return 0 for success or 1 for any failure."""
    try:
        main()
    except SystemExit as exit_request:
        if isinstance(exit_request.code, str):  # The interpreter would print this message.
            print(exit_request.code, file=sys.stderr)
        if exit_request.code:
            return 1
    return 0


def _assert_exit_status(result, expect_success):
    if expect_success is not None:
        has_succeeded = result.returncode == 0
        assert has_succeeded == expect_success, result.stdout + result.stderr
