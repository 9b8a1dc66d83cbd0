"""The reasons for the state of a job or a delivery.

Code depends only on a reason's code. The text is for operators, and is stored with the row. Its
first sentence gives the cause, and any further sentences give the remedy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


class ReasonCode(StrEnum):
    """The machine-readable part of a reason. The values are stored and appear in JSON output."""

    # Reasons of a job.
    NOT_COLONOGRAPHY = "not_colonography"
    AMBIGUOUS_IMAGE_TYPE = (
        "in_doubt"  # The Image Type does not show whether the image is a topogram.
    )
    EXPIRING = "expiring"
    EXPIRED = "expired"
    UNREADABLE = "unreadable"
    UNEXPECTED_ERROR = "unexpected_error"
    OTHER_VIEW = "other_view"  # The bundle does not classify the topogram's view.
    SAME_PIXELS = "same_pixels"
    NOT_ASSESSED = "not_assessed"
    INTERRUPTED = "interrupted"
    KEEPS_FAILING = "keeps_failing"  # The job has reached the maximum number of attempts.
    # Reasons of a job or of a delivery.
    DAMAGED = "damaged"
    DISPUTED = "disputed"
    RETRACTED = "retracted"
    MERGED = "merged"
    OTHER = "other"  # Release 0.1.0 stored only the text.
    # Reasons for withholding a delivery.
    REPLACED = "replaced"
    OUTDATED = "outdated"
    UNROUTED = "unrouted"
    UNVALIDATED = "unvalidated"
    NO_PATIENT_ID = "no_patient_id"
    PAST_STUDY = "past_study"
    RECLASSIFIED = "reclassified"
    RESTORED = "restored"
    MAY_QUOTE = "may_quote"  # Release 0.1.0 built the report, which may quote another verdict.
    FORMER_PATIENT = "former_patient"
    ABANDONED = "given_up"  # An operator has canceled the delivery.
    BURNED_IN = "burned_in"
    IDENTIFIED = "identified"  # The report has no de-identified copy.
    WAS_CLINICAL = "was_clinical"  # The reports were withheld from a clinical destination.
    # Reasons of a delivery that has been attempted.
    UNREACHABLE = "unreachable"
    DEFERRED = "put_off"  # The destination is reachable, but has deferred the report.
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    NOT_COMMITTED = "not_committed"


# The reasons for withholding that an operator overrides with `toponode queue retry --deliver`.
APPROVAL_CODES = (
    ReasonCode.PAST_STUDY,
    ReasonCode.RECLASSIFIED,
    ReasonCode.RESTORED,
    ReasonCode.MAY_QUOTE,
    ReasonCode.FORMER_PATIENT,
)
# The reasons which mean that a report must not reach a clinician.
CLINICAL_WITHHOLD_CODES = (
    ReasonCode.UNVALIDATED,
    ReasonCode.NO_PATIENT_ID,
    ReasonCode.WAS_CLINICAL,
)

# Never change this separator. Retention truncates stored reasons at it, to remove patient names.
_PEER_COMMENT_SEPARATOR = " It said: "

_RELEASE_REMEDY = "To classify this image, run `toponode queue release` with its id."
_RELEASE_IF_TOPOGRAM_REMEDY = "If it is one, run `toponode queue release` with its id."
_RETRY_JOB_REMEDY = "To try again, run `toponode queue retry` with the job's id."
_DISPUTE_REMEDY = "`toponode queue show` explains how to resolve the dispute."
_DELIVER_REMEDY = "To send the report, run `toponode queue retry --deliver`."
_DELIVER_UNCHANGED_REMEDY = "To send the report unchanged, run `toponode queue retry --deliver`."
_RESEARCH_ARCHIVE_REMEDY = (
    "If no clinician reads that destination, set research_archive = true for it, reload the "
    "settings, and run `toponode queue retry`."
)
_CONFIRM_REMEDY = "To confirm that no clinician reads that destination, run `toponode queue retry`."
_REBUILD_REMEDY = "To build it again for every destination, run `toponode queue retry`."
_RETRY_DELIVERY_REMEDY = "To send the report again, run `toponode queue retry`."
# The template sentences that name a command. The console removes these sentences from a reason's
# text and refers to a button instead. To match exactly, they must contain no placeholders.
COMMAND_REMEDIES = (
    _RELEASE_REMEDY,
    _RELEASE_IF_TOPOGRAM_REMEDY,
    _RETRY_JOB_REMEDY,
    _DISPUTE_REMEDY,
    _DELIVER_REMEDY,
    _DELIVER_UNCHANGED_REMEDY,
    _RESEARCH_ARCHIVE_REMEDY,
    _CONFIRM_REMEDY,
    _REBUILD_REMEDY,
    _RETRY_DELIVERY_REMEDY,
)

_CLINICAL_DESTINATION_TEXT = (
    f"and {{destination}} is a clinical destination. {_RESEARCH_ARCHIVE_REMEDY}"
)
# The text for a code that has no template is its cause: a message from the decoder, the model or
# the network code.
_TEMPLATES = {
    ReasonCode.NOT_COLONOGRAPHY: (
        f"{{cause}}. {_RELEASE_REMEDY} "
        'To classify all such studies, set studies = "{wider}" for sender {sender}.'
    ),
    ReasonCode.AMBIGUOUS_IMAGE_TYPE: (
        "The Image Type does not say whether this image is a topogram. "
        f"{_RELEASE_IF_TOPOGRAM_REMEDY}"
    ),
    ReasonCode.DAMAGED: "{cause} {remedy}",
    ReasonCode.EXPIRING: "The image will be removed on {day:%Y-%m-%d}. {cause}",
    ReasonCode.EXPIRED: (
        "No operator released this job, so its image was removed. "
        "To classify the image, send it again."
    ),
    ReasonCode.UNEXPECTED_ERROR: (
        "The image caused an unexpected error ({cause}). Report the error to Toponode's developers."
    ),
    ReasonCode.SAME_PIXELS: "Job {job} has classified the same pixels.",
    ReasonCode.INTERRUPTED: "{cause} The job will be tried again.",
    ReasonCode.KEEPS_FAILING: (
        "{cause} The job was tried {attempts} times, so the image may be the cause. "
        f"{_RETRY_JOB_REMEDY}"
    ),
    ReasonCode.DISPUTED: (
        "This study or image conflicts with one of another patient, or with another image. "
        f"{_DISPUTE_REMEDY}"
    ),
    ReasonCode.RETRACTED: "The job has been retracted.",
    ReasonCode.MERGED: (
        "The patient has been merged into another patient, who gets the reports. "
        "If that patient's study lacks this image, send it from the PACS under that patient."
    ),
    ReasonCode.FORMER_PATIENT: (
        "The patient has been merged into another patient. Send this study from the PACS under "
        f"the surviving patient. {_DELIVER_UNCHANGED_REMEDY}"
    ),
    ReasonCode.REPLACED: "A later result replaces this report.",
    ReasonCode.OUTDATED: "The report is out of date, so a new revision is built instead.",
    ReasonCode.UNROUTED: "No destination in the settings takes this report.",
    ReasonCode.UNVALIDATED: (
        f"The model is not validated on patients from this scanner, {_CLINICAL_DESTINATION_TEXT}"
    ),
    ReasonCode.NO_PATIENT_ID: f"The image has no Patient ID, {_CLINICAL_DESTINATION_TEXT}",
    ReasonCode.PAST_STUDY: (
        f"The report is for a past study, which has been signed already. {_DELIVER_REMEDY}"
    ),
    ReasonCode.RECLASSIFIED: (
        f"The report replaces an earlier result, which may have been read. {_DELIVER_REMEDY}"
    ),
    ReasonCode.RESTORED: (
        "The report comes from a restored backup, and may have been retracted since the backup "
        f"was made. {_DELIVER_REMEDY}"
    ),
    ReasonCode.MAY_QUOTE: (
        "Release 0.1.0 built this report, which may quote another model's verdict to a clinical "
        f"destination. {_DELIVER_REMEDY} To build a new report instead, run "
        "`toponode queue retry --reclassify --deliver`."
    ),
    ReasonCode.WAS_CLINICAL: (
        "This study's reports were withheld from a clinical destination, which may have been "
        f"{{destination}}. {_CONFIRM_REMEDY}"
    ),
    ReasonCode.BURNED_IN: (
        "An image of this study has text in its pixels, so the report cannot be de-identified."
    ),
    ReasonCode.IDENTIFIED: (
        f"The report was built before any destination had deidentify set. {_REBUILD_REMEDY}"
    ),
    ReasonCode.ABANDONED: (
        "An operator gave up this delivery. "
        "Remove the retracted reports from the destination by hand."
    ),
    ReasonCode.REFUSED: f"{{cause}} {_RETRY_DELIVERY_REMEDY}",
    ReasonCode.TIMED_OUT: (
        f"Given up after {{days}} days. {_RETRY_DELIVERY_REMEDY} "
        "The last attempt failed with: {cause}"
    ),
}


@dataclass(frozen=True)
class Reason:
    """A reason code, and its explanation for operators."""

    code: ReasonCode
    text: str


def create_reason(code: ReasonCode, cause: object = "", **template_values: object) -> Reason:
    """Create the reason for `code`, by inserting `cause` and `template_values` in its template."""
    template = _TEMPLATES.get(code, "{cause}")
    return Reason(code, template.format(cause=cause, **template_values))


def append_peer_comment(reason_text: str, peer_comment: str) -> str:
    """Return `reason_text` followed by a peer's Error Comment, if there is one."""
    if not peer_comment:
        return reason_text
    return f'{reason_text}{_PEER_COMMENT_SEPARATOR}"{peer_comment}"'


def remove_peer_comment(reason_text: str) -> str:
    """Return `reason_text` without the peer's Error Comment, which may name a patient."""
    return reason_text.partition(_PEER_COMMENT_SEPARATOR)[0]


def format_position_wait_reason(until: datetime) -> str:
    """Return the message for a study that waits for a second position, in local time."""
    return f"The study waits for a second position until {until.astimezone():%Y-%m-%d %H:%M:%S %Z}."


def format_dispute_wait_reason(job_id: int) -> str:
    """Return the message for a study whose reports wait for the dispute of `job_id`."""
    return f"The study gets no new reports until job {job_id}'s dispute is resolved."


def format_dispute_reason(
    job_id: int, conflict_text: str, sent_reports: Sequence[str], *, has_conflicting_job: bool
) -> str:
    """Return the reason text of a disputed job, with the commands that resolve the dispute.

    `sent_reports` describes each report that has been sent for either party.
    """
    if has_conflicting_job:
        retract_remedy = "To withdraw the wrong job, run `toponode queue retract`."
    else:
        retract_remedy = "If this job is wrong, run `toponode queue retract`."
    sentences = [
        conflict_text,
        "Check both at the sender.",
        retract_remedy,
        f"If both are one person, run `toponode queue merge {job_id} --patient KEPT`.",
        f"To confirm that this job is correct, run `toponode queue release {job_id}`.",
    ]
    if sent_reports:
        sentences.append(f"These reports have already been sent: {', '.join(sent_reports)}.")
    return " ".join(sentences)
