"""Describes the state of a job in the short texts that lists and job pages display."""

from datetime import UTC, datetime

from toponode_db.reasons import ReasonCode, format_dispute_wait_reason, format_position_wait_reason
from toponode_db.records import (
    CLOSED_STATUSES,
    Delivery,
    DisputeStatus,
    IdentityStatus,
    Job,
    ReportSet,
    ReportSetState,
)

# The stored reason of each of these codes includes a remedy, which is too long for a list.
_REASON_SUMMARIES: dict[str | None, str] = {
    ReasonCode.NOT_COLONOGRAPHY: "The study does not match the sender's `studies` setting.",
    ReasonCode.AMBIGUOUS_IMAGE_TYPE: "Image Type does not say whether the image is a topogram.",
    ReasonCode.EXPIRING: "The held image will be removed soon.",
    ReasonCode.EXPIRED: "The image was removed, because no operator released it.",
    ReasonCode.UNEXPECTED_ERROR: "The image caused an unexpected error.",
    ReasonCode.INTERRUPTED: "Classification was interrupted.",
    ReasonCode.KEEPS_FAILING: "Processing failed on every attempt.",
    ReasonCode.DAMAGED: "The stored data is corrupt.",
    ReasonCode.DISPUTED: "Another patient or another image claims this study or image.",
    ReasonCode.MERGED: "The patient has been merged into another patient.",
    ReasonCode.FORMER_PATIENT: "The patient has been merged into another patient.",
    ReasonCode.UNVALIDATED: "The model is not validated on patients from this scanner.",
    ReasonCode.NO_PATIENT_ID: "The image has no Patient ID.",
    ReasonCode.PAST_STUDY: "The report is on a past study, and needs approval.",
    ReasonCode.RECLASSIFIED: "The report replaces an earlier result, and needs approval.",
    ReasonCode.RESTORED: "The report is from a restored backup, and needs approval.",
    ReasonCode.MAY_QUOTE: "The report is from release 0.1.0, and needs approval.",
    ReasonCode.WAS_CLINICAL: "The study's reports were withheld from a clinical destination.",
    ReasonCode.IDENTIFIED: "The report has no de-identified copy.",
    ReasonCode.ABANDONED: "An operator abandoned this delivery.",
    ReasonCode.TIMED_OUT: "The delivery timed out.",
}


def summarize_reason(subject: Job | Delivery) -> str:
    """Return the cause of a job's or a delivery's state without the remedy, or "" if it has none.

    A reason whose code has no summary is returned unchanged.
    """
    if not subject.reason:
        return ""
    if isinstance(subject, Job) and subject.reason_code == ReasonCode.DISPUTED:
        for dispute in subject.disputes:
            if dispute.status in (DisputeStatus.OPEN, DisputeStatus.RETRACTED):
                return dispute.conflict.format_description(dispute.other_job_ids)
    return _REASON_SUMMARIES.get(subject.reason_code, subject.reason)


def get_current_report_set(job: Job) -> ReportSet | None:
    """Return the report set that states the current result of `job`'s study, if there is one.

    A set from release 0.1.0 does not qualify, because it covers one image instead of the study.
    """
    report_set = job.reports
    if report_set is None or job.undecided_job or not job.counts_toward_study:
        return None
    if report_set.is_legacy or report_set.state is not ReportSetState.CURRENT:
        return None
    return report_set


def get_waiting_reason(job: Job) -> str | None:
    """Return why `job`'s reports are delayed: by a dispute, or for a second patient position."""
    if not job.counts_toward_study:
        return None
    if job.undecided_job:
        return format_dispute_wait_reason(job.undecided_job)
    if job.reports_due_at and job.reports_due_at > datetime.now(UTC):
        return format_position_wait_reason(job.reports_due_at)
    return None


def format_job_state(job: Job) -> str:
    """Return the state to display. A retracted or merged job must never appear as "done"."""
    if job.identity_status in CLOSED_STATUSES:
        return job.identity_status
    return f"{job.state}, disputed" if job.identity_status is IdentityStatus.DISPUTED else job.state


def get_delivery_states(job: Job) -> dict[str, list[str]]:
    """Return the distinct states of `job`'s deliveries, by destination name in sorted order."""
    states_by_destination: dict[str, list[str]] = {}
    for delivery in sorted(job.deliveries, key=lambda delivery: delivery.destination):
        states = states_by_destination.setdefault(delivery.destination, [])
        state = _format_delivery_state(job, delivery)
        if state not in states:
            states.append(state)
    return states_by_destination


def format_delivery_summary(job: Job) -> str:
    """Return the states of `job`'s deliveries on one line, such as "pacs: sent/failed"."""
    return ", ".join(
        f"{destination}: {'/'.join(states)}"
        for destination, states in get_delivery_states(job).items()
    )


def _format_delivery_state(job: Job, delivery: Delivery) -> str:
    if delivery.report.is_withdrawal_notice:
        return f"withdrawal {delivery.state}"
    if delivery.report.is_rejection_note:
        return f"note {delivery.state}"
    if job.reports and job.reports.state is ReportSetState.WITHDRAWN:
        return "withdrawn"
    return delivery.state
