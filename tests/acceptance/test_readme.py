"""Runs the commands of the README's section "Send your own file" exactly as they are written."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.subprocesses import TOPONODE_EXECUTABLE, find_system_program

README_PATH = Path(__file__).parents[2] / "README.md"

# A reader pauses between commands, but a script does not. After each command that starts with one
# of these keys, the script polls until the corresponding shell condition is true.
WAIT_CONDITIONS = {
    "/usr/sbin/Orthanc": "grep -q 'Orthanc has started' orthanc.log",
    "toponode serve": "grep -q ready toponode.log",
    "toponode queue release": "grep -q \"report sent.*'sc'\" toponode.log",
}


def build_script(code_blocks):
    """Join the README's `code_blocks` into one bash script that stops at the first error."""
    script_lines = ["set -e", "shopt -s expand_aliases", f"alias toponode={TOPONODE_EXECUTABLE}"]
    for line in "".join(code_blocks).splitlines():
        script_lines.append(line)
        for command_prefix, condition in WAIT_CONDITIONS.items():
            if line.startswith(command_prefix):
                script_lines.append(f"until {condition}; do sleep 0.1; done")
    script_lines.append("wait")
    return "\n".join(script_lines)


def run_script(script, working_directory):
    """Run `script` and return its stdout. If it fails, kill its background processes."""
    program_directories = {
        str(Path(find_system_program(name)).parent) for name in ("storescu", "Orthanc", "curl")
    }
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=working_directory,
        env={"PATH": os.pathsep.join([*program_directories, os.defpath])},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=90)
        finally:
            if shell.returncode != 0:
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    return output


@pytest.mark.slow
def test_readme_walkthrough_stores_reports_in_orthanc(tmp_path, samples_directory):
    section = README_PATH.read_text().split("## Send your own file")[1].split("\n## ")[0]
    install_block, *code_blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert 'alias toponode="$PWD/.venv/bin/toponode"' in install_block
    shutil.copy(samples_directory / "topograms/ge-chest-jpeg-lossless.dcm", tmp_path / "scout.dcm")

    output = run_script(build_script(code_blocks), tmp_path)

    passed_doctor_checks = re.findall("(?m)^ok ", output)
    assert len(passed_doctor_checks) >= 6
    assert not re.search("(?m)^(warning|failed)", output)
    assert " held " in output
    assert "not_assessed" in output
    assert "unlike the synthetic phantoms" in output
    assert '"CountInstances" : 2' in output
    assert (tmp_path / "reports/job-1-sc.png").exists()
