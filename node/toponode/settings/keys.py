"""Lists the keys of the settings schema by their dotted names, such as "listen.port"."""

from collections.abc import Iterator
from typing import get_args

from pydantic import SecretStr

from toponode.settings.schema import Section, Settings


def list_keys() -> list[str]:
    """Return the name of every key and section once, in the order of the schema."""
    return list(dict.fromkeys(key for key, _ in _iter_fields(Settings, "")))


def list_secret_keys() -> list[str]:
    """Return the name of every key whose value is a `SecretStr`."""
    return [
        key
        for key, annotation in _iter_fields(Settings, "")
        if SecretStr in _iter_types(annotation)
    ]


def _iter_fields(section: type[Section], prefix: str) -> Iterator[tuple[str, object]]:
    """Yield the dotted name and the type annotation of each field, including nested fields."""
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        for field_type in _iter_types(field.annotation):
            if issubclass(field_type, Section):
                yield from _iter_fields(field_type, f"{prefix}{name}.")


def _iter_types(annotation: object) -> Iterator[type]:
    """Yield the classes that occur in `annotation`, looking inside unions and generic types."""
    if isinstance(annotation, type):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_types(argument)
