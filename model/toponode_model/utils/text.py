"""Text formatting for messages."""


def pluralize(count: int, noun: str) -> str:
    """Return `noun` if `count` is 1, and otherwise its regular plural."""
    return noun if count == 1 else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the matching number, such as "2 patients"."""
    return f"{count} {pluralize(count, noun)}"
