"""Renders the stored reasons of jobs and deliveries with remedies that name console buttons.

A stored reason is written for the command line, so its remedy names a `toponode queue` command.
"""

import re

from markupsafe import Markup, escape

from toponode.console.formatting import format_inline_code
from toponode_db.reasons import APPROVAL_CODES, COMMAND_REMEDIES, ReasonCode

_RELEASE_REMEDY = "To classify this image, press <b>Release</b>."
_RETRY_DELIVERY_REMEDY = "To send the report again, press <b>Retry</b>."
_RESEARCH_ARCHIVE_REMEDY = (
    "If no clinician reads that destination, set <code>research_archive = true</code> for it, "
    "reload the settings, and press <b>Retry</b>."
)
# Maps a reason code to its remedy in HTML.
_BUTTON_REMEDIES: dict[str, str] = {
    ReasonCode.NOT_COLONOGRAPHY: _RELEASE_REMEDY,
    # The preceding cause says that the image may not be a topogram, so "one" means a topogram.
    ReasonCode.AMBIGUOUS_IMAGE_TYPE: "If it is one, press <b>Release</b>.",
    ReasonCode.EXPIRING: _RELEASE_REMEDY,
    ReasonCode.KEEPS_FAILING: "To try again, press <b>Retry</b>.",
    ReasonCode.DISPUTED: "Open the disputed job, and press <b>Resolve the dispute</b>.",
    ReasonCode.UNVALIDATED: _RESEARCH_ARCHIVE_REMEDY,
    ReasonCode.NO_PATIENT_ID: _RESEARCH_ARCHIVE_REMEDY,
    ReasonCode.WAS_CLINICAL: "To confirm that no clinician reads it there, press <b>Retry</b>.",
    ReasonCode.IDENTIFIED: "To build it again for every destination, press <b>Retry</b>.",
    ReasonCode.REFUSED: _RETRY_DELIVERY_REMEDY,
    ReasonCode.TIMED_OUT: _RETRY_DELIVERY_REMEDY,
    **dict.fromkeys(APPROVAL_CODES, "To send the report as it is, press <b>Deliver</b>."),
}

# Matches a command in the escaped text of a reason that release 0.1.0 stored without a code.
_LEGACY_COMMAND_PATTERN = re.compile(
    r"(?P<verb>[rR]un )?`toponode queue (?P<action>release|retry|resend)(?: \d+)?`"
    r"(?: with its (?:job&#39;s )?id)?"
)
_LEGACY_VERBS = {"run ": "press ", "Run ": "Press ", None: ""}


def format_reason(reason: str, reason_code: str | None) -> Markup:
    """Return `reason` as HTML, with the console's remedy for `reason_code` if there is one."""
    if reason_code is None or reason_code == ReasonCode.OTHER:
        return _format_legacy_reason(reason)
    if reason_code not in _BUTTON_REMEDIES:
        return format_inline_code(reason)
    cause = format_inline_code(remove_command_remedies(reason))
    return cause + " " + Markup(_BUTTON_REMEDIES[reason_code])


def remove_command_remedies(text: str) -> str:
    """Return `text`, which is a reason or quotes one, without the remedies that name a command."""
    for remedy in COMMAND_REMEDIES:
        text = text.replace(f" {remedy}", "")
    return text


def _format_legacy_reason(reason: str) -> Markup:
    def format_button(match: re.Match[str]) -> str:
        return f"{_LEGACY_VERBS[match['verb']]}<b>{match['action'].capitalize()}</b>"

    return format_inline_code(Markup(_LEGACY_COMMAND_PATTERN.sub(format_button, escape(reason))))
