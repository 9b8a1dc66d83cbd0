"""Converts pydantic's validation errors to messages that name the key and the remedy."""

import difflib
from collections.abc import Sequence

from pydantic_core import ErrorDetails

from toponode.settings.keys import list_keys, list_secret_keys
from toponode.settings.schema import DICOM_DESTINATION_TAG, WEB_DESTINATION_TAG

_URL_KEYS_WITH_POSSIBLE_CREDENTIALS = ("destinations.url", "console.oidc.issuer")
_MIN_SUGGESTION_SIMILARITY = 0.5


def format_validation_error(error: ErrorDetails) -> str:
    """Format a one-line message for an invalid key, quoting the value unless it may be secret."""
    path = [
        part for part in error["loc"] if part not in (DICOM_DESTINATION_TAG, WEB_DESTINATION_TAG)
    ]
    location = _format_location(path)
    key = ".".join(part for part in path if isinstance(part, str))
    match error["type"]:
        case "extra_forbidden" if key in list_keys():
            preposition = "with" if WEB_DESTINATION_TAG in error["loc"] else "without"
            return f"{location} does not apply to a destination {preposition} a url. Remove it."
        case "extra_forbidden":
            names = [part for part in path if isinstance(part, str)]
            return f"{location} is not a setting. {_suggest_correction(names)}"
        case "missing":
            return f"{location} is missing. Add it."
        case "is_instance_of" | "sequence_str":
            return (
                f"{location} is a list: start each entry with [[{location}]], in double brackets."
            )
        case "model_type":
            return f"{location} is a section: start it with [{location}], and put its keys below."
    return _format_invalid_value(error, key, location)


def _format_invalid_value(error: ErrorDetails, key: str, location: str) -> str:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "the value should")
    if not location:
        return f"{message}."  # A validator of the whole file names the keys itself.
    # A dictionary is a whole section, which can contain secret keys.
    if isinstance(error["input"], dict) or _may_contain_secret(key):
        return f"{location}: {message}."
    return f"{location} is {error['input']!r}: {message}."


def _may_contain_secret(key: str) -> bool:
    """Return True for a secret, a URL, or a KEY_env into which a secret may have been pasted."""
    return (
        key.removesuffix("_env") in list_secret_keys() or key in _URL_KEYS_WITH_POSSIBLE_CREDENTIALS
    )


def _format_location(path: Sequence[str | int]) -> str:
    """Return a path such as "senders[1].host", in which list entries are numbered from 1."""
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(parts).lstrip(".")


def _suggest_correction(path: Sequence[str]) -> str:
    """Return advice for an unknown key: its proper section, a similar name, or the valid names."""
    *section_path, name = path
    sibling_names = []
    valid_locations = []
    for key in list_keys():
        *key_section_path, key_name = key.split(".")
        if key_section_path == section_path:
            sibling_names.append(key_name)
        if key_name == name:
            section = ".".join(key_section_path)
            valid_locations.append(f"under {section}" if section else "above the first section")
    if valid_locations:
        return f"It belongs {' or '.join(valid_locations)}."
    similar_names = difflib.get_close_matches(
        name.lower(), sibling_names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    if similar_names:
        return f"Did you mean {similar_names[0]}?"
    return f"The valid keys in this section are {', '.join(sibling_names)}."
