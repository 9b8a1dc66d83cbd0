"""Describes the structure of JSON, CSV and HTML output, without its wording or its data."""

import csv
import json
import re

# The keys of these objects are data, such as scanner or file names. They are recorded as "*".
DATA_KEYED_OBJECTS = {
    "by_age",
    "by_scanner",
    "by_sex",
    "checksums",
    "left_out",
    "rewritten",
    "scanners",
    "trials",
}
JSON_TYPE_NAMES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def describe_json(*documents, enumerated_keys=(), opaque_keys=()):
    """Map each key path in `documents` to the JSON types that occur there, apart from null.

    A path looks like `$.deliveries[].state`. For a key in `enumerated_keys`, the string values are
    recorded instead of their type, as `=done`. For a key in `opaque_keys`, only the key's presence
    is recorded.
    """
    types_by_path = {}

    def visit_value(value, path, key):
        types = types_by_path.setdefault(path, set())
        if value is None or key in opaque_keys:
            return
        if isinstance(value, str) and key in enumerated_keys:
            types.add(f"={value}")
        else:
            types.add(JSON_TYPE_NAMES[type(value)])
        if isinstance(value, list):
            for element in value:
                visit_value(element, f"{path}[]", key)
        elif isinstance(value, dict):
            is_data_keyed = key in DATA_KEYED_OBJECTS and not path.endswith("[]")
            for member_key, member in value.items():
                recorded_key = "*" if is_data_keyed else member_key
                visit_value(member, f"{path}.{recorded_key}", recorded_key)

    for document in documents:
        visit_value(document, "$", "")
    return {path: sorted(types) for path, types in types_by_path.items()}


def parse_json_lines(text):
    """Return the documents in JSON Lines `text`."""
    return [json.loads(line) for line in text.splitlines()]


def parse_csv(text):
    """Return the rows of CSV `text` as dictionaries, ignoring a byte order mark."""
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))


def describe_csv(text):
    """Map each column of CSV `text` to its index, so that only appended columns are compatible."""
    header = next(csv.reader(text.removeprefix("\ufeff").splitlines()))
    return {column: index for index, column in enumerate(header)}


def describe_file(path, **json_options):
    """Describe a CSV, JSON or JSON Lines file, according to its suffix."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".csv":
        return describe_csv(text)
    documents = parse_json_lines(text) if path.suffix == ".jsonl" else [json.loads(text)]
    return describe_json(*documents, **json_options)


def list_form_fields(html):
    """Return the sorted names of the form controls in `html`."""
    return sorted(set(re.findall(r'<(?:input|select|button)\b[^>]*\sname="([^"]+)"', html)))
