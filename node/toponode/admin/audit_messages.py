"""Groups the audit actions into categories, and describes each audit event in a sentence."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from toponode_db.records import AuditEvent

# The message template of each action, by category. A placeholder is a key of the event's detail.
_TEMPLATES_BY_CATEGORY = {
    "seen": {"viewed": "Viewed {what}", "exported": "Exported {what}"},
    "decisions": {
        "job.disputed": "Marked the job as disputed",
        "job.dispute_ended": "Ended the job's dispute",
        "job.vouched": "Confirmed the job's patient",
        "job.merged": "Merged the job's patient into another patient",
        "job.retracted": "Retracted the job",
        "job.corrected": "Corrected the {what}",
        "job.cleared_for_delivery": "Approved the job's reports for delivery",
        "erased": "Erased a patient, with the jobs {erased_jobs}",
        "opted_out": "Recorded a patient's opt-out",
        "feedback": "Recorded the finding of the full examination: {label}",
    },
    "images": {
        "job.received": "Received the image",
        "job.repeated": "Received the same image again",
        "job.repaired": "Replaced the corrupt image",
        "retrieval": "Requested a series from {source}",
        "job.queued": "Queued the job",
        "job.running": "Started to classify the image",
        "job.done": "Finished the job",
        "job.held": "Held the job",
        "job.skipped": "Skipped the job",
        "job.failed": "The job failed",
        "job.purged": "Removed the image and its reports",
    },
    "results": {
        "result": "The {role} bundle {bundle} gave the verdict: {verdict}",
        "reported": "Built the study's reports: {headline}",
    },
    "deliveries": {
        "delivery.pending": "Queued the {report} for {destination}",
        "delivery.sent": "Sent the {report} to {destination}",
        "delivery.committed": "Destination {destination} committed to storing the {report}",
        "delivery.withheld": "Withheld the {report} from {destination}",
        "delivery.failed": "Failed to send the {report} to {destination}",
    },
    "access": {
        "login": "Logged in from {address}",
        "login.failed": "Failed to log in as {user} from {address}",
        "login.locked": "Locked {user} out at {address}, after too many failed logins",
        "logout": "Logged out",
        "token.issued": "Issued an API token for {user}",
        "user.added": "Added user {user} as {role}",
        "user.password": "Set the password of {user}",
        "user.removed": "Removed user {user}",
    },
    "peers": {
        "sender.refused": "Refused an association from {sender} at {address}",
        "image.refused": "Refused an image from {sender}",
        "connection.broken": "The connection from {sender} at {address} was interrupted",
        "destination.up": "Destination {destination} is reachable",
        "destination.down": "Destination {destination} is unreachable",
    },
    "upkeep": {
        "node.started": "Started version {version} on {host}",
        "settings": "Applied new settings",
        "model.primary": "Loaded the bundle {bundle}",
        "model.shadow": "Loaded the shadow bundle {bundle}",
        "scrubbed": "Overwrote the erased data in the database's files",
        "test.sent": "Sent the test study to {destination}",
        "test.committed": "Received the storage commitment result for the test study",
        "backup": "Wrote the backup {file}",
        "restore": "Restored the backup {file}",
        "migrated": "Migrated the database from schema {before} to {after}",
        "moved": "Moved the database to PostgreSQL",
    },
}
# The actions of each category. The category names are values of `audit export --action`.
ACTION_CATEGORIES = {
    category: list(templates) for category, templates in _TEMPLATES_BY_CATEGORY.items()
}
_TEMPLATES = {
    action: template
    for templates in _TEMPLATES_BY_CATEGORY.values()
    for action, template in templates.items()
}

# The detail keys whose values are codes, and the text that replaces each code in a message.
_CODED_DETAIL_KEYS = ("what", "report", "verdict")
_DISPLAY_NAMES = {
    "sr": "Structured Report",
    "sc": "capture",
    "ko": "rejection note",
    "sr_deidentified": "de-identified Structured Report",
    "sc_deidentified": "de-identified capture",
    "ko_deidentified": "de-identified rejection note",
    "sr_withdrawal": "withdrawal notice's Structured Report",
    "sc_withdrawal": "withdrawal notice's capture",
    "sr_withdrawal_deidentified": "de-identified withdrawal notice's Structured Report",
    "sc_withdrawal_deidentified": "de-identified withdrawal notice's capture",
    "list": "a list",
    "job": "the job",
    "studies": "studies with no topogram",
    "dispute": "a dispute",
    "erasure": "the data that an erasure would remove",
    "topogram": "the topogram",
    "audit trail": "the audit trail",
    "polyp_found": "polyp found",
    "no_polyp_found": "no polyp found",
    "not_assessed": "not assessed",
}
_MAX_DISPLAYED_RANGE_COUNT = 6


def format_event_message(event: AuditEvent) -> str:
    """Return a sentence that describes `event`, followed by its reason if it has one."""
    detail = json.loads(event.detail)
    message = _format_action(event.action, detail)
    if job_id_ranges := detail.get("jobs"):
        message += f", with jobs {_format_job_id_ranges(job_id_ranges)}"
    return f"{message}. {detail.get('reason', '')}".strip()


def _format_action(action: str, detail: Mapping[str, Any]) -> str:
    if action == "model.shadow" and "bundle" not in detail:
        return "Unloaded the shadow bundle"
    if detail.get("label") == "removed":
        return "Removed the feedback"
    # An event from an earlier release can lack a key that the template uses.
    values = defaultdict(lambda: "unknown", detail)
    for key in _CODED_DETAIL_KEYS:
        if key in detail:
            values[key] = _DISPLAY_NAMES.get(detail[key], detail[key])
    return _TEMPLATES.get(action, action).format_map(values)


def _format_job_id_ranges(job_id_ranges: Sequence[tuple[int, int]]) -> str:
    text = ", ".join(
        str(first_id) if first_id == last_id else f"{first_id} to {last_id}"
        for first_id, last_id in job_id_ranges[:_MAX_DISPLAYED_RANGE_COUNT]
    )
    return f"{text} and more" if len(job_id_ranges) > _MAX_DISPLAYED_RANGE_COUNT else text
