"""Exits with installation instructions if pip must compile pyjpegls and cannot.

highdicom depends on pyjpegls, which publishes no wheel for Python 3.14. Run this script with the
Python of the target environment. Its arguments are passed to `pip install`.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGE = "pyjpegls"
CONSTRAINTS_PATH = Path(__file__).parents[1] / "constraints.txt"
PYTHON_VERSION = sysconfig.get_python_version()

INSTALL_INSTRUCTIONS = f"""\
Install a C++ compiler and Python's headers, then run the command again:
  Debian, Ubuntu:  sudo apt install g++ python{PYTHON_VERSION}-dev
  Fedora, RHEL:    sudo dnf install gcc-c++ python{PYTHON_VERSION}-devel
Omit the second package if your Python did not come from the distribution: it includes its headers.
To use another compiler, set CXX. To install without one, see "With no network" in docs/deploy.md.\
"""


def can_compile(compiler_command: list[str], header: str) -> bool:
    """Return whether `compiler_command` accepts a C++ source file that includes `header`."""
    include_option = f"-I{sysconfig.get_path('include')}"
    command = [*compiler_command, include_option, "-fsyntax-only", "-x", "c++", "-"]
    try:
        process = subprocess.run(
            command, input=f"#include <{header}>\n", capture_output=True, text=True
        )
    except OSError:
        return False
    return process.returncode == 0


def find_build_problem() -> str | None:
    """Describe the missing build tool, or return None if a C++ extension module can be built."""
    compiler_command = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX"))
    if not can_compile(compiler_command, "cstddef"):
        return f"the C++ compiler `{compiler_command[0]}` is missing or does not work"
    if not can_compile(compiler_command, "Python.h"):
        return f"Python's headers (Python.h) are missing from {sysconfig.get_path('include')}"
    return None


def run_pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run this interpreter's pip with `arguments`, and capture its output."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def is_binary_available(pip_options: list[str]) -> bool:
    """Return whether the pinned version is installed, or pip can find or has cached its wheel."""
    version = re.findall(rf"(?m)^{PACKAGE}==(\S+)", CONSTRAINTS_PATH.read_text())[0]
    wheel_only_options = ["--dry-run", "--no-deps", "--only-binary", ":all:", *pip_options]
    if run_pip("install", *wheel_only_options, f"{PACKAGE}=={version}").returncode == 0:
        return True
    # With --only-binary, pip ignores the wheels that it has compiled and cached.
    python_tag = f"cp{sysconfig.get_config_var('py_version_nodot')}"
    wheel_pattern = f"{PACKAGE}-{version}-{python_tag}-"
    return bool(run_pip("cache", "list", "--format=abspath", wheel_pattern).stdout.strip())


def main() -> None:
    """Exit with installation instructions if pyjpegls must be compiled and cannot be."""
    problem = find_build_problem()
    if problem and not is_binary_available(sys.argv[1:]):
        sys.exit(
            f"Toponode needs highdicom, whose dependency {PACKAGE} must be compiled for Python "
            f"{PYTHON_VERSION}, but {problem}.\n{INSTALL_INSTRUCTIONS}"
        )


if __name__ == "__main__":
    main()
