"""Enumerations that settings and command-line options use. Importing them is cheap."""

from enum import StrEnum


class Role(StrEnum):
    """A part of a node that can run on a machine of its own."""

    RECEIVER = "receiver"
    WORKER = "worker"
    COURIER = "courier"  # Delivers reports.
    CONSOLE = "console"


class StudySelection(StrEnum):
    """Which studies from a sender or a source are classified without an operator's release."""

    COLONOGRAPHY = "colonography"
    COLONOGRAPHY_OR_UNNAMED = "colonography_or_unnamed"
    ALL = "all"
