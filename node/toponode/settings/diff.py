"""Compares two versions of the settings, and determines what a running node can apply."""

from collections.abc import Iterator

from toponode.settings.schema import Section, Settings

RESTART_REQUIRED_KEYS = (
    "data_dir",
    "database_url",
    "listen.host",
    "listen.port",
    "console.enabled",
    "console.host",
    "console.port",
    "console.proxy",
    "console.tls",
)


def iter_changed_keys(old: Section, new: Section, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each key whose value differs between `old` and `new`.

    A section's own name is yielded only if the section was added or removed.
    """
    for name, old_value in old:
        new_value = getattr(new, name)
        if isinstance(old_value, Section) and isinstance(new_value, Section):
            yield from iter_changed_keys(old_value, new_value, f"{prefix}{name}.")
        elif _normalize_sequence(old_value) != _normalize_sequence(new_value):
            yield prefix + name


def merge_reloadable_settings(old: Settings, new: Settings) -> Settings:
    """Return `new`, but with the value from `old` for each key that requires a restart."""
    merged = new
    for key in set(iter_changed_keys(old, new)).intersection(RESTART_REQUIRED_KEYS):
        merged = _copy_value(old, merged, key)
    return merged


def _normalize_sequence(value: object) -> object:
    """Convert a list to a tuple, because an omitted list is () and an empty one is []."""
    return tuple(value) if isinstance(value, list) else value


def _copy_value[SectionT: Section](source: SectionT, target: SectionT, dotted_key: str) -> SectionT:
    """Return a copy of `target` in which `dotted_key` has its value from `source`."""
    name, _, nested_key = dotted_key.partition(".")
    value = getattr(source, name)
    if nested_key:
        value = _copy_value(value, getattr(target, name), nested_key)
    return target.model_copy(update={name: value})
