"""Stores the contract snapshots, and compares observed interfaces with them."""

import json
import os
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
UPDATE_VARIABLE = "TOPONODE_UPDATE_CONTRACT"


def read_snapshot(name):
    """Return the content of `snapshots/NAME.json`."""
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def assert_matches_snapshot(name, observed):
    """Fail unless `observed` contains the whole snapshot. In update mode, write it first."""
    if os.environ.get(UPDATE_VARIABLE):
        path = SNAPSHOT_DIRECTORY / f"{name}.json"
        path.write_text(format_snapshot(observed) + "\n", encoding="utf-8")
    violations = list(find_violations(read_snapshot(name), observed))
    if violations:
        heading = f"The interface is incompatible with snapshots/{name}.json:"
        raise AssertionError("\n  ".join([heading, *violations]))


def find_violations(expected, observed, path=()):
    """Yield a message for each part of `expected` that `observed` lacks or has changed.

    Objects may gain keys. Lists are unordered sets, and may gain elements. Other values must be
    equal.
    """
    location = " > ".join(path)
    if isinstance(expected, dict) and isinstance(observed, dict):
        for key, expected_value in expected.items():
            if key in observed:
                yield from find_violations(expected_value, observed[key], (*path, key))
            else:
                yield f"{' > '.join((*path, key))}: missing"
    elif isinstance(expected, list) and isinstance(observed, list):
        missing = [element for element in expected if element not in observed]
        if missing:
            yield f"{location}: missing {missing}, observed {observed}"
    elif expected != observed:
        yield f"{location}: expected {expected!r}, observed {observed!r}"


def format_snapshot(value, indent=""):
    """Format `value` as JSON with sorted keys, and each list on one line."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    inner_indent = indent + "  "
    members = [
        f"{inner_indent}{json.dumps(key)}: {format_snapshot(value[key], inner_indent)}"
        for key in sorted(value)
    ]
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"
