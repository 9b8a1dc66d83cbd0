"""The typed results of an action on a job, and the messages that describe them.

The value of each enum member below is its message template. `Outcome.message` fills in the
placeholders, so that one template serves for one job or for several.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, unique

from toponode_db.errors import StateError
from toponode_db.records import Job
from toponode_model.utils.text import format_count, pluralize


@unique
class ChangeKind(Enum):
    """The outcomes in which the action changed its jobs."""

    RELEASED = "Released {jobs}."
    QUEUED = "Queued {jobs}."
    SENDING = "Sending {reports} on {jobs} to {destinations}."
    REPORTS_DUE = "The reports on {jobs} will be built now, without further waiting."
    REGENERATING = "The reports on {jobs} will be regenerated and sent."
    RETRACTED = "Retracted {jobs}."
    MERGED = "Merged the two patients of {jobs} into the one that is kept."
    RETRACTION_QUEUED = "The {detail} for {jobs} is queued for {destinations}."
    RETRACTION_OBSOLETE = "The {detail} for {jobs} is no longer needed."
    RETRACTION_ABANDONED = "Abandoned the {detail} for {jobs} to {destinations}."


@unique
class NoChangeKind(Enum):
    """The outcomes in which nothing was left to do. Repeating an action is not an error."""

    ALREADY_RELEASED = "{Jobs} {have} already been released."
    ALREADY_RETRACTED = "{Jobs} {have} already been retracted."
    ALREADY_MERGED = "The patient of {jobs} has already been merged into another patient."
    ALREADY_UNDER_PATIENT = "{Jobs} {be} already filed under that patient."
    NOTHING_TO_SEND = "{Jobs} {have} no reports that need to be sent."
    NOTHING_TO_ABANDON = "{Jobs} {have} no unsent rejection note or withdrawal notice."


@unique
class ProblemKind(Enum):
    """The outcomes in which the action was refused, or did not achieve its purpose."""

    JOB_NOT_FOUND = "{Jobs} {be} not in the queue. `toponode queue list` shows the job IDs."
    RETRACTED = "{Jobs} {have} been retracted, and cannot be sent again or changed."
    MERGED = (
        "The patient of {jobs} has been merged into another patient. "
        "Use the jobs of the patient that was kept."
    )
    IMAGE_REMOVED = (
        "Retention has removed the image data and the reports of {jobs}. "
        "Send the image data to the node again."
    )
    NOT_HELD = (
        "{Jobs} {be} {detail}, not held. To process a finished job again, run "
        "`toponode queue retry`."
    )
    HELD = "{Jobs} {be} held, and cannot be retried. Run `toponode queue release {job_arguments}`."
    NOT_FINISHED = "{Jobs} {be} still {detail}, so there is nothing to retry yet."
    NOT_DONE = "{Jobs} {be} {detail}. Only a job that is done has reports to send."
    NO_CURRENT_REPORTS = "{Jobs} {have} no current reports to send. Retry when they exist."
    RESEND_DISPUTED = "{Jobs} {be} in dispute, and cannot be sent again. Resolve the dispute first."
    RESEND_NOT_ALLOWED = "{Jobs} cannot be sent again. {detail}"
    STILL_WITHHELD = "{Jobs} {be} still withheld. {detail}"
    WAITING_FOR_DISPUTE = "{Jobs} must wait. {detail}"
    NO_UNSENT_RETRACTION = "{Jobs} {have} no rejection note or withdrawal notice to abandon."
    DESTINATION_REMOVED = (
        "The {detail} for {jobs} is addressed to {destinations}, which is no longer in the "
        "settings and has no replacement. Restore that name, or abandon the delivery with "
        "`toponode queue retract --give-up {job_arguments}`."
    )
    CONFLICTING_JOB_VOUCHED = (
        "{Jobs} {be} in dispute with job {detail}, which an operator has already confirmed. "
        "Retract job {detail} first, or merge the two patients."
    )
    DISPUTED_IN_SELECTION = "{Jobs} {be} in dispute. Open the job, and press Resolve the dispute."
    NO_PATIENT_DISPUTE = (
        "{Jobs} {be} not in dispute with another patient, so there is nothing to merge. "
        "Have the PACS send the study again under the patient that is kept."
    )
    PATIENT_NOT_IN_DISPUTE = (
        "The given Patient ID is on neither side of the dispute of {jobs}. "
        "`toponode queue show {job_arguments}` shows both Patient IDs."
    )
    PATIENT_AMBIGUOUS = (
        "Several parties to the dispute of {jobs} have the given Patient ID. "
        "Give it as ID^^^ISSUER, or choose the patient on the console's dispute page."
    )
    SEVERAL_CONFLICTING_PATIENTS = (
        "{Jobs} {be} in dispute with several patients. Give a job of the patient that is not "
        "kept, and retract the jobs of any other patient first."
    )
    OTHER = "{detail}"  # An error from the database package, whose text is already complete.


type OutcomeKind = ChangeKind | NoChangeKind | ProblemKind


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One change that an action made, or one reason why it made no change."""

    kind: OutcomeKind
    job_ids: tuple[int, ...]
    report_count: int = 0
    destinations: tuple[str, ...] = ()
    detail: str = ""  # The value of the {detail} placeholder, such as a job state or a reason.

    @property
    def message(self) -> str:
        """The sentence that describes this outcome to an operator."""
        job_id_texts = [str(job_id) for job_id in self.job_ids]
        jobs = f"{pluralize(len(job_id_texts), 'job')} {', '.join(job_id_texts)}"
        is_single_job = len(job_id_texts) == 1
        template: str = self.kind.value
        return template.format(
            jobs=jobs,
            Jobs=jobs.capitalize(),
            be="is" if is_single_job else "are",
            have="has" if is_single_job else "have",
            job_arguments=" ".join(job_id_texts),
            reports=format_count(self.report_count, "report"),
            destinations=", ".join(self.destinations),
            detail=self.detail,
        )


def create_job_outcome(kind: OutcomeKind, job: Job, detail: str = "") -> Outcome:
    """Return an outcome that concerns only `job`."""
    return Outcome(kind=kind, job_ids=(job.id,), detail=detail)


@dataclass(frozen=True)
class ActionResult:
    """All the outcomes of one action on one job."""

    outcomes: Sequence[Outcome]
    job: Job | None = None  # The job after the action, or None if the action was refused.

    @property
    def message(self) -> str:
        """The joined messages of the outcomes that are not problems."""
        return " ".join(
            outcome.message
            for outcome in self.outcomes
            if not isinstance(outcome.kind, ProblemKind)
        )

    @property
    def changed_job_ids(self) -> list[int]:
        """The IDs of the jobs that changed, which can include other jobs of the same study."""
        changes = (outcome for outcome in self.outcomes if isinstance(outcome.kind, ChangeKind))
        return list(dict.fromkeys(job_id for change in changes for job_id in change.job_ids))

    @property
    def problems(self) -> list[str]:
        """The message of each outcome that is a problem."""
        return [
            outcome.message for outcome in self.outcomes if isinstance(outcome.kind, ProblemKind)
        ]


class ActionRefusedError(StateError):
    """The state of a job does not allow an action. `outcome` gives the reason."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.message)
        self.outcome = outcome
