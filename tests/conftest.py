"""Defines the pytest options, hooks and fixtures that all tests share."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support import images
from tests.support.browser import launch_chromium
from tests.support.bundles import TINY_TRAINING_SETTINGS, format_cli_options
from tests.support.in_process_node import InProcessNode
from tests.support.isolation import enter_network_namespace
from tests.support.node import Node
from tests.support.orthanc import Orthanc
from tests.support.pacs import Pacs
from tests.support.postgres import PostgresServer
from tests.support.queue import open_test_database
from tests.support.stepped_node import SteppedNode
from tests.support.subprocesses import invoke_cli
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier

_FIRST_PHANTOM_NUMBER = 300
_LOG_TAIL_CHARACTERS = 6000

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Even with `derandomize`, Hypothesis draws literals from the project's modules that are imported
# at the time, so the examples would depend on which tests ran earlier. No public setting disables
# this, so the private function that collects the literals is replaced with an empty collection.
providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--thorough", action="store_true", help="run the long forms of tests")


def pytest_generate_tests(metafunc):
    """Add the parameters of the project's markers, which pyproject.toml describes."""
    if metafunc.definition.get_closest_marker("both_databases") and "url" in metafunc.fixturenames:
        metafunc.parametrize("url", ["sqlite", "postgresql"], indirect=True)
    is_thorough = metafunc.config.getoption("--thorough")
    for marker in metafunc.definition.iter_markers("parametrize_thorough"):
        parameter_name, default_values, thorough_values = marker.args
        metafunc.parametrize(parameter_name, thorough_values if is_thorough else default_values)


def pytest_configure():
    enter_network_namespace()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Report a skipped test as failed if `--no-skips` is set."""
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="module", autouse=True)
def reset_phantom_sequence():
    """Start every test module at the same phantom.

    The demo model misclassifies a few phantoms, so a module's phantoms must not depend on which
    modules ran earlier.
    """
    images.reset_patient_numbers(_FIRST_PHANTOM_NUMBER)


@pytest.fixture(scope="session")
def samples_directory():
    """Return the directory of real DICOM files, or skip the test if none is configured."""
    directory = os.environ.get("TOPONODE_SAMPLES")
    if not directory:
        pytest.skip("Set TOPONODE_SAMPLES to a directory of real DICOM files to run this test.")
    return Path(directory)


@pytest.fixture(scope="session")
def demo_classifier():
    """Return a classifier for the demo bundle."""
    return Classifier(open_bundle(), "onnx")


@pytest.fixture(scope="session")
def tiny_training_directory(tmp_path_factory):
    """Return a directory with a phantom data set in `data/` and its trained bundle in `model/`.

    All xdist workers share the directory, so that the bundle is trained only once.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = base_directory / "tiny"
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not (directory / "model/manifest.json").exists():
            invoke_cli("dataset", "phantoms", "--out", "data", "--patients", 24, cwd=directory)
            invoke_cli(
                "train",
                "data",
                "--out",
                "model",
                *format_cli_options(TINY_TRAINING_SETTINGS),
                "--epochs",
                1,
                cwd=directory,
            )
    return directory


@pytest.fixture(scope="session")
def postgres():
    """Yield a running PostgreSQL server."""
    with PostgresServer() as server:
        yield server


@pytest.fixture
def url(request):
    """Return the URL of a new PostgreSQL database, or None if the test runs on SQLite.

    A test runs on SQLite only, unless it is marked `both_databases`.
    """
    backend_name = getattr(request, "param", "sqlite")
    if backend_name == "postgresql":
        return request.getfixturevalue("postgres").create_database()
    return None


@pytest.fixture
def database(tmp_path, url):
    """Yield an empty database that has the current schema."""
    with open_test_database(tmp_path / "data", url) as test_database:
        yield test_database


@pytest.fixture
def exit_stack():
    """Yield an `ExitStack` that is closed when the test ends."""
    with ExitStack() as test_resources:
        yield test_resources


@pytest.fixture
def pacs(exit_stack):
    """Return a running PACS that accepts every report."""
    return exit_stack.enter_context(Pacs())


@pytest.fixture
def node(request, tmp_path, url, exit_stack):
    """Yield a node that the test configures and starts.

    The node runs in the test's process, unless the test is marked `process`.
    """
    node_class = Node if request.node.get_closest_marker("process") else InProcessNode
    test_node = exit_stack.enter_context(node_class(tmp_path / "node", url=url))
    yield test_node
    print(test_node.log[-_LOG_TAIL_CHARACTERS:])  # pytest shows this only if the test fails.


@pytest.fixture
def site(tmp_path, url, exit_stack):
    """Return a node without background threads, whose components the test runs step by step."""
    return exit_stack.enter_context(SteppedNode(tmp_path / "site", url))


@pytest.fixture
def start_orthanc(tmp_path, exit_stack):
    """Return a function that starts an Orthanc server, which runs until the test ends."""

    def start_server(name="orthanc", **orthanc_settings):
        return exit_stack.enter_context(Orthanc(tmp_path / name, **orthanc_settings))

    return start_server


@pytest.fixture
def page():
    """Yield a Chromium page. A script error or content security policy violation fails the test."""
    errors = []

    def record_policy_violation(message):
        if "Policy" in message.text:
            errors.append(message.text)

    with launch_chromium() as browser:
        browser_page = browser.new_context().new_page()
        # Playwright sets an attribute on each handler, which a built-in method does not allow.
        browser_page.on("pageerror", lambda error: errors.append(error))
        browser_page.on("console", record_policy_violation)
        yield browser_page
        assert errors == []
