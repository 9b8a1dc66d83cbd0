"""Compares the current JSON output with the output that an earlier release recorded."""


def matches_recorded_json(actual, expected):
    """Return True if `actual` equals `expected`, apart from additional keys at any depth.

    A later release may add keys, but may not remove a key or change its value.
    """
    if isinstance(expected, dict):
        return all(
            key in actual and matches_recorded_json(actual[key], value)
            for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            map(matches_recorded_json, actual, expected, strict=True)
        )
    return actual == expected
