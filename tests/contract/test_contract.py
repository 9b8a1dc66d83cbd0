"""Checks that the documented interfaces of release 0.2.0 still exist and keep their meaning.

Each test observes a group of interfaces, and compares it with one file in `snapshots/`. Everything
in a snapshot must still be observed; additions are allowed. Message wording and report UIDs are not
part of the contract.

To add new interfaces to the snapshots, regenerate them:

    TOPONODE_UPDATE_CONTRACT=1 .venv/bin/pytest tests/contract

Then review the diff. A removed or changed entry is an incompatible change for users.
"""

import pytest

from tests.contract import declarations, model_scenario
from tests.contract.node_scenario import collect_node_interfaces
from tests.contract.snapshot import (
    SNAPSHOT_DIRECTORY,
    assert_matches_snapshot,
    find_violations,
    read_snapshot,
)
from tests.support import images


@pytest.fixture(scope="module")
def node_interfaces(tmp_path_factory):
    return collect_node_interfaces(tmp_path_factory.mktemp("contract"))


def test_commands_keep_their_parameters():
    assert_matches_snapshot("commands", declarations.collect_commands())


def test_settings_keep_their_keys_and_defaults():
    assert_matches_snapshot("settings", declarations.collect_settings())


def test_audit_actions_remain_selectable_and_documented():
    assert_matches_snapshot("audit-actions", declarations.collect_audit_actions())


def test_console_routes_keep_their_parameters(node):
    routes = declarations.collect_console_routes(node.config, node.database)
    assert_matches_snapshot("console-routes", routes)


def test_documented_python_names_keep_working(tmp_path):
    topogram_path = images.save_dicom_file(
        images.create_topogram("large", 301), tmp_path / "topogram.dcm"
    )
    assert_matches_snapshot("python-names", declarations.collect_python_names(topogram_path))


@pytest.mark.parametrize(
    ("snapshot_name", "sections"),
    [
        ("node-output", ["json output", "csv output", "example job", "demo bundle checksum"]),
        ("http", ["openapi", "http responses", "console pages"]),
        ("monitoring", ["metrics", "log events"]),
        ("audit-events", ["audit events"]),
    ],
    ids=["commands", "http", "monitoring", "audit"],
)
def test_running_node_keeps_its_output_formats(node_interfaces, snapshot_name, sections):
    observed = {section: node_interfaces[section] for section in sections}
    assert_matches_snapshot(snapshot_name, observed)


def test_classify_keeps_its_output_format(tmp_path):
    assert_matches_snapshot("classify", model_scenario.collect_classify_interfaces(tmp_path))


def test_dataset_commands_keep_their_output_formats(tmp_path):
    assert_matches_snapshot("datasets", model_scenario.collect_dataset_interfaces(tmp_path))


def test_dataset_fetch_keeps_its_output_formats(tmp_path, monkeypatch):
    assert_matches_snapshot("fetch", model_scenario.collect_fetch_interfaces(tmp_path, monkeypatch))


@pytest.mark.slow
def test_trained_bundle_keeps_its_file_formats(tiny_training_directory):
    assert_matches_snapshot(
        "bundle", model_scenario.collect_bundle_interfaces(tiny_training_directory)
    )


@pytest.mark.slow
def test_score_evaluation_keeps_its_output_formats(tmp_path, tiny_training_directory):
    observed = model_scenario.collect_score_evaluation_interfaces(tmp_path, tiny_training_directory)
    assert_matches_snapshot("score-evaluation", observed)


@pytest.mark.slow
def test_bundle_evaluation_and_comparison_keep_their_output_formats(
    tmp_path, tiny_training_directory
):
    observed = model_scenario.collect_bundle_evaluation_interfaces(
        tmp_path, tiny_training_directory
    )
    assert_matches_snapshot("bundle-evaluation", observed)


def test_every_json_command_has_a_recorded_case():
    recorded_commands = {
        case.partition(" --")[0]
        for path in SNAPSHOT_DIRECTORY.glob("*.json")
        for case in read_snapshot(path.stem).get("json output", {})
    }
    commands = declarations.collect_commands()
    json_commands = {name for name, parameters in commands.items() if "--json" in parameters}
    assert json_commands == recorded_commands


def test_every_api_route_has_a_recorded_case(node_interfaces):
    served_routes = node_interfaces["openapi"]["operations"]
    assert set(served_routes) == set(read_snapshot("http")["http responses"])


@pytest.mark.parametrize(
    ("observed", "expected_violations"),
    [
        ({"job": {"states": ["new", "held", "done"], "limit": 1, "added": 2}}, []),
        ({"job": {"states": ["done", "held"], "maximum": 1}}, ["job > limit: missing"]),
        (
            {"job": {"states": ["done", "held"], "limit": 2}},
            ["job > limit: expected 1, observed 2"],
        ),
        (
            {"job": {"states": ["done"], "limit": 1}},
            ["job > states: missing ['held'], observed ['done']"],
        ),
    ],
    ids=["addition", "renamed key", "changed value", "removed element"],
)
def test_find_violations_allows_only_additions(observed, expected_violations):
    snapshot = {"job": {"states": ["done", "held"], "limit": 1}}
    assert list(find_violations(snapshot, observed)) == expected_violations
