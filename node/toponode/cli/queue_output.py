"""The text output of the `queue` commands."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from toponode.admin import job_display
from toponode.admin.audit_messages import format_event_message
from toponode.cli.output import format_local_time, print_table
from toponode_db.records import DeliveryState, Job, OfferedReport

if TYPE_CHECKING:
    from toponode.admin.audited_queries import JobDetail
    from toponode_db.queue.studies import StudyCounts
    from toponode_db.stats.refusals import Refusal

_JOB_HEADINGS = (
    "ID", "RECEIVED", "SENDER", "PATIENT", "ACCESSION", "STATE", "VERDICT", "STUDY", "DELIVERY",
    "REASON",
)  # fmt: skip
# `print_job_detail` prints these keys of a job's JSON as separate tables.
_TABULAR_KEYS = ("deliveries", "events", "disputes")
_RETRACTION_STATE_TEXTS = {
    DeliveryState.PENDING: "is queued",
    DeliveryState.SENT: "was sent",
    DeliveryState.COMMITTED: "was sent",
    DeliveryState.FAILED: "has failed. `toponode queue retry --failed` sends it again",
    DeliveryState.WITHHELD: "will not be sent",
}
_INDENT = ""  # An empty first column indents a table.


def build_job_row(job: Job) -> tuple[object, ...]:
    """Return the cells of `job`'s row in the table of `queue list`."""
    verdict = None
    if job.result:
        verdict = f"{job.result.verdict} {job.result.size or ''}".rstrip()
    report_set = job_display.get_current_report_set(job)
    reasons = [job_display.get_waiting_reason(job), job_display.summarize_reason(job)]
    reasons += [job_display.summarize_reason(delivery) for delivery in job.deliveries]
    return (
        job.id,
        format_local_time(job.received_at),
        job.study.sender,
        job.study.patient_id,
        job.study.accession_number,
        job_display.format_job_state(job),
        verdict,
        report_set.headline if report_set else None,
        job_display.format_delivery_summary(job),
        " ".join(reason for reason in dict.fromkeys(reasons) if reason),
    )


def print_job_rows(rows: Iterable[Sequence[object]]) -> None:
    """Print the rows from `build_job_row` under their headings."""
    print_table([_JOB_HEADINGS, *rows])


def print_job_detail(detail: JobDetail) -> None:
    """Print a job's attributes, followed by its disputes, its deliveries and its history."""
    _print_job_attributes(detail)
    if detail.job.disputes:
        print("\nIn dispute with")
        print_table(
            (
                _INDENT,
                dispute.other_study.patient_id,
                dispute.other_study.patient_name,
                dispute.other_status,
                f"job {dispute.other_job_ids[0]}" if dispute.other_job_ids else "no job",
            )
            for dispute in detail.job.disputes
        )
    if detail.job.deliveries:
        print("\nDeliveries")
        print_table(
            (
                _INDENT,
                delivery.destination,
                delivery.report,
                delivery.sop_instance_uid,
                delivery.state,
                delivery.reason,
            )
            for delivery in detail.job.deliveries
        )
    print("\nHistory")
    print_table(
        (
            _INDENT,
            format_local_time(event.at),
            event.actor,
            event.action,
            format_event_message(event),
        )
        for event in detail.events
    )


def print_dropped_studies(dropped_studies: Sequence[StudyCounts]) -> None:
    """Print the table of `queue dropped`."""
    from toponode.admin.audited_queries import NO_TOPOGRAM_MESSAGE

    rows = [
        (
            format_local_time(counts.last_seen_at),
            counts.study.sender,
            counts.study.patient_id,
            counts.study.accession_number,
            counts.others,
        )
        for counts in dropped_studies
    ]
    print_table([("LAST SEEN", "SENDER", "PATIENT", "ACCESSION", "OBJECTS"), *rows])
    print(
        f"For each study: {NO_TOPOGRAM_MESSAGE}"
        if rows
        else "There are no dropped studies to list."
    )


def print_refusals(refusals: Iterable[Refusal]) -> None:
    """Print the table of `queue refused`."""
    rows = [
        (
            format_local_time(refusal.at),
            refusal.what,
            refusal.sender,
            refusal.address,
            refusal.count,
            refusal.reason,
        )
        for refusal in refusals
    ]
    print_table([("LAST SEEN", "KIND", "AE TITLE", "ADDRESS", "COUNT", "REASON"), *rows])


def print_withdrawn_reports(jobs: Sequence[Job], reports: Sequence[OfferedReport]) -> None:
    """Print the state of the retractions of `jobs`, and the `reports` that a PACS may hold."""
    if not reports:
        print("No report on these jobs had been sent, and none will be.")
        return
    retraction_messages = dict.fromkeys(
        f"The {delivery.report.retraction_name} to {delivery.destination} "
        f"{_RETRACTION_STATE_TEXTS[delivery.state]}."
        for job in jobs
        for delivery in job.deliveries
        if delivery.report.is_retraction
    )
    for message in retraction_messages:
        print(message)
    print("If the PACS does not remove these reports, delete them there manually:")
    rows = [
        (report.job_id, report.destination, report.kind, report.sop_instance_uid)
        for report in reports
    ]
    print_table([("JOB", "DESTINATION", "REPORT", "SOP INSTANCE UID"), *rows])


def _print_job_attributes(detail: JobDetail) -> None:
    """Print one line for each key of the job's JSON that has a value."""
    from toponode.admin.serializers import serialize_job_detail

    job = detail.job
    attributes = {
        key: _format_json_value(value)
        for key, value in serialize_job_detail(detail).items()
        if key not in _TABULAR_KEYS
    }
    if job.result and job.result.reason and job.result.probabilities:
        from toponode.reports.report_text import UNTRUSTED_SCORES_HEADING

        heading = UNTRUSTED_SCORES_HEADING.lower()
        attributes["probabilities"] = f"{heading}: {attributes['probabilities']}"
    attributes["state"] = job_display.format_job_state(job)
    attributes["waiting"] = job_display.get_waiting_reason(job)
    print_table(
        (key.replace("_", " "), value)
        for key, value in attributes.items()
        if value not in (None, "")
    )


def _format_json_value(value: object) -> object:
    """Flatten an object to one line and round a float. Return any other value unchanged."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_json_value(item)}" for key, item in value.items())
    return f"{value:.3f}" if isinstance(value, float) else value
