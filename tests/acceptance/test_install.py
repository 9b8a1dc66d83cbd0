"""Installs Toponode as a user does: outside the checkout, with no extras, network or compiler."""

import os
import shlex
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.subprocesses import find_system_program, run_program

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[2]
WHEELS_DIRECTORY = REPOSITORY_ROOT / "build" / "wheels"
PACKAGE_PREFIXES = ("node/toponode/", "model/toponode_model/", "db/toponode_db/")

# Ignores the user's Python, pip and Git settings, and has a compiler that always fails.
ISOLATED_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "CC": "false",
    "CXX": "false",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": WHEELS_DIRECTORY.as_uri(),
}


def run_isolated(*arguments, **run_options):
    return run_program(*arguments, env=ISOLATED_ENVIRONMENT, **run_options)


def run_git(git_directory, *arguments):
    return run_isolated(
        find_system_program("git"), f"--git-dir={git_directory}", *arguments, cwd=REPOSITORY_ROOT
    )


def select_package_paths(paths):
    return {path for path in paths if path.startswith(PACKAGE_PREFIXES)}


def strip_first_component(path):
    return path.split("/", 1)[1]


@pytest.fixture(scope="module")
def git_directory(tmp_path_factory):
    """Return a new bare repository whose only commit is the current working tree."""
    directory = tmp_path_factory.mktemp("repository")
    author_options = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run_git(directory, "init", "--bare")
    run_git(directory, "--work-tree=.", "add", ".")
    run_git(directory, "--work-tree=.", *author_options, "commit", "--message=All")
    return directory


@pytest.fixture(scope="module")
def tracked_paths(git_directory):
    return set(run_git(git_directory, "ls-files").stdout.splitlines())


@pytest.fixture(scope="module")
def dist_directory(tmp_path_factory):
    """Build the source archive, and the wheel from that archive, as `make dist` does."""
    directory = tmp_path_factory.mktemp("dist")
    run_program(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, REPOSITORY_ROOT
    )
    return directory


@pytest.fixture(scope="module")
def venv_directory(tmp_path_factory):
    """Create one virtual environment for all tests, so the libraries are unpacked only once."""
    if not WHEELS_DIRECTORY.exists():
        pytest.skip("build/wheels does not exist. Run `make build/wheels`")
    directory = tmp_path_factory.mktemp("environment")
    run_isolated(sys.executable, "-m", "venv", directory)
    return directory


@pytest.fixture(scope="module", params=["wheel", "git"])
def requirement(request, dist_directory, git_directory):
    """Return the argument for `pip install`: the wheel's path, or the repository's URL."""
    if request.param == "wheel":
        return str(next(dist_directory.glob("*.whl")))
    return f"git+{git_directory.as_uri()}"


@pytest.fixture(scope="module")
def installed_program(venv_directory, requirement):
    """Install `requirement` into the virtual environment, and yield the path of `toponode`."""
    bin_directory = venv_directory / "bin"
    run_isolated(bin_directory / "pip", "install", "--no-compile", requirement, cwd=bin_directory)
    yield bin_directory / "toponode"
    run_isolated(bin_directory / "pip", "uninstall", "--yes", "toponode", cwd=bin_directory)


def test_wheel_contains_exactly_the_package_files(dist_directory, tracked_paths):
    package_paths = select_package_paths(tracked_paths)
    with zipfile.ZipFile(next(dist_directory.glob("*.whl"))) as wheel:
        wheel_paths = {path for path in wheel.namelist() if ".dist-info/" not in path}

    assert any("demo_bundle" in path for path in package_paths)
    assert wheel_paths == {strip_first_component(path) for path in package_paths}


def test_source_archive_adds_only_deployment_and_metadata_files(dist_directory, tracked_paths):
    deployment_paths = {path for path in tracked_paths if path.startswith("deploy/")}
    with tarfile.open(next(dist_directory.glob("*.tar.gz"))) as source_archive:
        archive_paths = {strip_first_component(path) for path in source_archive.getnames()}

    assert archive_paths - select_package_paths(tracked_paths) - deployment_paths == {
        ".dockerignore",
        ".gitignore",
        "CHANGELOG.md",
        "LICENSE",
        "PKG-INFO",
        "README.md",
        "constraints.txt",
        "pyproject.toml",
    }


def test_demo_runs_in_empty_directory_without_tensorflow(
    installed_program, venv_directory, tmp_path
):
    package_names = {path.name for path in venv_directory.glob("lib/*/site-packages/*")}
    assert "toponode" in package_names
    assert package_names.isdisjoint({"tensorflow", "keras"})

    demo_output = run_isolated(installed_program, "demo", cwd=tmp_path).stdout

    assert "3 reports and 3 captures came back" in demo_output
    assert len(list(tmp_path.glob("demo-output/*.png"))) == 3


@pytest.mark.usefixtures("installed_program")
def test_offline_install_includes_compiled_jpeg_ls_extension(venv_directory):
    script = "import _CharLS; print(_CharLS.__file__)"
    extension_path = run_isolated(venv_directory / "bin/python", "-c", script).stdout.strip()
    assert Path(extension_path).is_relative_to(venv_directory)


def test_train_without_extra_prints_working_install_command(installed_program, tmp_path):
    process = run_isolated(
        installed_program, "train", ".", "--out", "bundle", cwd=tmp_path, expect_success=False
    )

    *pip_arguments, train_requirement = shlex.split(process.stderr.partition("Run: ")[2])
    assert Path(pip_arguments[0]).parent == installed_program.parent
    assert "[train]" in train_requirement
    # build/wheels does not have TensorFlow, so the command is tried with a smaller extra.
    postgres_requirement = train_requirement.replace("[train]", "[postgres]")
    dry_run = run_isolated(*pip_arguments, postgres_requirement, "--dry-run", cwd=tmp_path)
    assert "psycopg" in dry_run.stdout.partition("Would install")[2]


def test_database_url_without_extra_prints_install_command(installed_program, tmp_path):
    (tmp_path / "toponode.toml").write_text('database_url = "postgresql://127.0.0.1:1/toponode"')

    process = run_isolated(installed_program, "queue", "list", cwd=tmp_path, expect_success=False)

    assert "pip install" in process.stderr
    assert "[postgres]" in process.stderr
