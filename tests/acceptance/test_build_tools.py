"""The check for a C++ compiler and Python's headers that precedes each installation by make."""

import os
import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.subprocesses import find_system_program, run_program

REPOSITORY_ROOT = Path(__file__).parents[2]
CHECK_SCRIPT = REPOSITORY_ROOT / "deploy/check_build_tools.py"
MISSING_COMPILER = "/nonexistent/g++"


@pytest.fixture
def environment(tmp_path):
    """Environment variables with no compiler, no package index and an empty pip cache."""
    return {
        "PATH": os.environ["PATH"],
        "CXX": MISSING_COMPILER,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_CACHE_DIR": str(tmp_path / "cache"),
    }


def run_check_as_if_not_installed(environment, expect_success):
    return run_program(
        sys.executable,
        CHECK_SCRIPT,
        "--ignore-installed",
        env=environment,
        expect_success=expect_success,
    )


def write_pyjpegls_wheel(directory):
    """Write a wheel that contains only metadata."""
    name = f"pyjpegls-{version('pyjpegls')}"
    python_tag = f"cp{sysconfig.get_config_var('py_version_nodot')}"
    platform_tag = sysconfig.get_platform().replace("-", "_")
    directory.mkdir(parents=True)
    path = directory / f"{name}-{python_tag}-{python_tag}-{platform_tag}.whl"
    metadata = f"Metadata-Version: 2.1\nName: pyjpegls\nVersion: {version('pyjpegls')}\n"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.mark.slow
def test_make_stops_before_pip_and_explains_how_to_install_a_compiler(environment, tmp_path):
    (tmp_path / "deploy").mkdir()
    shutil.copy(CHECK_SCRIPT, tmp_path / "deploy")
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)

    for target in ("demo", "install", "test", "dist", "build/wheels"):
        command = find_system_program("make"), target, f"PYTHON={sys.executable}"
        process = run_program(*command, cwd=tmp_path, env=environment, expect_success=False)
        assert f"the C++ compiler `{MISSING_COMPILER}` is missing" in process.stderr
        assert "sudo apt install g++" in process.stderr
        assert "sudo dnf install gcc-c++" in process.stderr
        assert "pip" not in process.stdout


def test_check_reports_missing_python_headers(environment, tmp_path):
    compiler_without_headers = tmp_path / "compiler"
    compiler_without_headers.write_text(
        f"#!/bin/sh\nexec {find_system_program('g++')} -fsyntax-only -x c++ -\n"
    )
    compiler_without_headers.chmod(0o755)
    environment["CXX"] = str(compiler_without_headers)
    message = run_check_as_if_not_installed(environment, expect_success=False).stderr
    assert "Python's headers (Python.h) are missing" in message
    assert f"python{sysconfig.get_python_version()}-dev" in message


def test_check_passes_with_a_compiler(environment):
    environment["CXX"] = find_system_program("g++")
    assert run_check_as_if_not_installed(environment, expect_success=True).stderr == ""


def test_check_needs_no_compiler_if_pyjpegls_is_installed(environment):
    assert run_program(sys.executable, CHECK_SCRIPT, env=environment).stderr == ""


def test_check_needs_no_compiler_if_pip_finds_a_wheel(environment, tmp_path):
    write_pyjpegls_wheel(tmp_path / "wheels")
    environment["PIP_FIND_LINKS"] = str(tmp_path / "wheels")
    assert run_check_as_if_not_installed(environment, expect_success=True).stderr == ""


def test_check_needs_no_compiler_if_pip_has_cached_a_wheel(environment):
    write_pyjpegls_wheel(Path(environment["PIP_CACHE_DIR"]) / "wheels")
    assert run_check_as_if_not_installed(environment, expect_success=True).stderr == ""
