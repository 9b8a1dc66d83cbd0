"""Runs an operator's actions on jobs. Each action is checked and applied in one transaction."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from toponode.admin.action_executor import ActionExecutor
from toponode.admin.action_results import (
    ActionRefusedError,
    ActionResult,
    NoChangeKind,
    Outcome,
    ProblemKind,
    create_job_outcome,
)
from toponode.admin.preconditions import Action, find_unmet_precondition, get_mergeable_disputes
from toponode.delivery.routing import create_router
from toponode.settings.enums import Role
from toponode.settings.schema import Settings
from toponode_db.database import Database, Transaction
from toponode_db.errors import NoSuchJobError, StateError
from toponode_db.queue import job_queries, operator_actions, studies
from toponode_db.reasons import ReasonCode
from toponode_db.records import (
    DeliveryState,
    IdentityStatus,
    Job,
    JobState,
    OfferedReport,
    Route,
    Router,
)
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.utils.text import format_count

# These actions can send reports that were withheld from a clinical destination. The operator must
# confirm such a delivery.
_CONFIRMABLE_ACTIONS = ("retry", "reclassify", "deliver", "resend")
# The result of these actions lists each report that is still withheld as a problem.
_SENDING_ACTIONS = ("release", "deliver", "retry", "resend")
_DISPUTE_RESOLVING_ACTIONS = ("release", "retract", "merge")
# A delivery that is withheld for one of these reasons is obsolete, and is not a problem.
_OBSOLETE_REASON_CODES = (
    ReasonCode.UNROUTED,
    ReasonCode.REPLACED,
    ReasonCode.OUTDATED,
    ReasonCode.RETRACTED,
    ReasonCode.MERGED,
)
_MAX_JOB_ID = 2**63 - 1  # The database cannot bind a larger integer.


@dataclass(frozen=True, kw_only=True)
class _ActionArguments:
    """The arguments that only some of the actions use."""

    deliver: bool
    bundle_fingerprint: str
    patient: str
    kept_study_id: int | None


@dataclass(frozen=True)
class JobActions:
    """The actions on jobs, which are recorded in the audit trail under the name `actor`."""

    database: Database
    settings: Settings
    actor: str
    # The operator has accepted the prompt from `get_confirmation_prompt`.
    is_confirmed: bool = False

    def get_confirmation_prompt(self, action: Action, job_ids: Iterable[int]) -> str | None:
        """Return the prompt that the operator must accept before `action`, or None.

        A prompt is needed if reports that were withheld from a clinical destination would now be
        sent, because the destination has since been configured as a research archive.
        """
        if action not in _CONFIRMABLE_ACTIONS:
            return None
        study_routes: set[tuple[int, Route]] = set()
        with self.database.read() as connection:
            for job_id in job_ids:
                for job in job_queries.load_jobs(connection, [min(job_id, _MAX_JOB_ID)]):
                    study_routes.update(
                        operator_actions.find_unconfirmed_routes(connection, job, self._router)
                    )
        if not study_routes:
            return None
        study_count = len({study_id for study_id, _ in study_routes})
        destinations = " and ".join(sorted({route.destination for _, route in study_routes}))
        return (
            f"This would send {format_count(len(study_routes), 'report')}, on {study_count} "
            f"{'study' if study_count == 1 else 'studies'}, to {destinations}. They were withheld "
            "from a clinical destination, and may go only to a research archive in which no "
            "clinician reads them."
        )

    def run_action(
        self,
        action: Action,
        job_id: int,
        *,
        deliver: bool = False,
        patient: str = "",
        kept_study_id: int | None = None,
    ) -> ActionResult:
        """Apply `action` to one job, or raise `StateError` if that is not allowed.

        With `deliver`, "retry" and "reclassify" also approve the reports for delivery. For "merge",
        `kept_study_id` or else the Patient ID `patient` identifies the patient that is kept.
        """
        if not self.is_confirmed and (prompt := self.get_confirmation_prompt(action, [job_id])):
            raise StateError(f"{prompt} This action requires confirmation.")
        # Slow imports and file reads happen before the write lock is taken.
        if action in ("retract", "merge"):
            _preload_report_builder()
        arguments = _ActionArguments(
            deliver=deliver,
            bundle_fingerprint=self._active_bundle_fingerprint if action == "retry" else "",
            patient=patient.strip(),
            kept_study_id=kept_study_id,
        )
        with self.database.write() as transaction:
            job = job_queries.load_job(transaction.connection, job_id)
            if action == "merge" and _is_merge_complete(transaction, job, arguments.patient):
                outcome = create_job_outcome(NoChangeKind.ALREADY_UNDER_PATIENT, job)
                return ActionResult([outcome], job)
            if failure := find_unmet_precondition(action, job):
                if isinstance(failure.kind, ProblemKind):
                    raise ActionRefusedError(failure)
                return ActionResult([failure], job)
            outcomes = self._execute_action(transaction, action, job, arguments)
            job = job_queries.load_job(transaction.connection, job_id)
        if action in _SENDING_ACTIONS:
            outcomes += _get_withheld_outcomes(job)
        return ActionResult(list(dict.fromkeys(outcomes)), job)

    def run_bulk_action(
        self,
        action: Action,
        job_ids: Iterable[int],
        *,
        deliver: bool = False,
        patient: str = "",
        kept_study_id: int | None = None,
    ) -> Iterator[ActionResult]:
        """Apply `action` to each job, and yield each result, including the refusals.

        A job is skipped if the action on an earlier job has already changed it.
        """
        changed_job_ids: set[int] = set()
        for job_id in dict.fromkeys(job_ids):
            if job_id in changed_job_ids:
                continue
            try:
                result = self.run_action(
                    action, job_id, deliver=deliver, patient=patient, kept_study_id=kept_study_id
                )
            except StateError as error:
                result = ActionResult([_convert_error_to_outcome(error, job_id)])
            changed_job_ids.update(result.changed_job_ids)
            yield result

    def run_selection_action(self, action: Action, job_ids: Sequence[int]) -> list[ActionResult]:
        """Apply `action` to jobs that were selected from a list, without resolving any dispute.

        A list does not show the other party to a dispute, which the operator must see first.
        """
        disputed_jobs = []
        if action in _DISPUTE_RESOLVING_ACTIONS:
            with self.database.read() as connection:
                jobs = job_queries.load_jobs(connection, job_ids)
            disputed_jobs = [job for job in jobs if job.identity_status is IdentityStatus.DISPUTED]
        disputed_job_ids = {job.id for job in disputed_jobs}
        other_job_ids = [job_id for job_id in job_ids if job_id not in disputed_job_ids]
        refusals = [
            ActionResult([create_job_outcome(ProblemKind.DISPUTED_IN_SELECTION, job)])
            for job in disputed_jobs
        ]
        return [*self.run_bulk_action(action, other_job_ids), *refusals]

    def load_withdrawn_reports(self, job: Job) -> list[OfferedReport]:
        """Return the withdrawn reports of `job`'s study that a destination may still hold."""
        with self.database.read() as connection:
            return job_queries.load_withdrawn_reports(connection, job.study_id)

    def _execute_action(
        self, transaction: Transaction, action: Action, job: Job, arguments: _ActionArguments
    ) -> list[Outcome]:
        if self.is_confirmed and action in _CONFIRMABLE_ACTIONS:
            operator_actions.confirm_research_destinations(
                transaction, self.actor, job, self._router
            )
        executor = ActionExecutor(
            transaction=transaction,
            settings=self.settings,
            router=self._router,
            actor=self.actor,
            job=job,
        )
        match action:
            case "release":
                return executor.release()
            case "deliver":
                return executor.deliver()
            case "retry":
                return executor.retry(arguments.bundle_fingerprint, deliver=arguments.deliver)
            case "reclassify":
                return executor.reclassify(deliver=arguments.deliver)
            case "resend":
                return executor.resend()
            case "merge":
                return executor.merge(arguments.patient, arguments.kept_study_id)
            case "retract":
                return executor.retract()
            case "give_up":
                return executor.abandon_retractions()

    @cached_property
    def _router(self) -> Router:
        return create_router(self.settings.destinations)

    @cached_property
    def _active_bundle_fingerprint(self) -> str:
        """The fingerprint of the bundle that would classify a job now."""
        from toponode_model.bundle import open_bundle

        # A running worker can have a newer or an older bundle than `self.settings` names.
        model = get_loaded_model(self.database)
        if model and self.database.backend.is_node_running(Role.WORKER):
            return model.fingerprint
        return open_bundle(self.settings.model.bundle).manifest.fingerprint


def _preload_report_builder() -> None:
    from toponode.reports.build import preload_standard_tables

    preload_standard_tables()


def _is_merge_complete(transaction: Transaction, job: Job, patient: str) -> bool:
    """Return True if another patient has already been merged into `job`'s patient.

    `patient` must identify `job`'s patient, and `job` must have no mergeable dispute left.
    """
    is_kept_patient = job.study.has_patient_identifier(patient) and not get_mergeable_disputes(job)
    return is_kept_patient and studies.has_merged_study(transaction.connection, job.study_id)


def _get_withheld_outcomes(job: Job) -> list[Outcome]:
    """Return a problem for each report of `job` that is withheld although it is still current."""
    if job.state is not JobState.DONE or job.identity_status is IdentityStatus.RETRACTED:
        return []
    return [
        create_job_outcome(ProblemKind.STILL_WITHHELD, job, delivery.reason or "")
        for delivery in job.deliveries
        if delivery.state is DeliveryState.WITHHELD
        and not delivery.report.is_retraction
        and delivery.reason_code not in _OBSOLETE_REASON_CODES
    ]


def _convert_error_to_outcome(error: StateError, job_id: int) -> Outcome:
    if isinstance(error, ActionRefusedError):
        return error.outcome
    if isinstance(error, NoSuchJobError):
        return Outcome(kind=ProblemKind.JOB_NOT_FOUND, job_ids=(job_id,))
    return Outcome(kind=ProblemKind.OTHER, job_ids=(job_id,), detail=str(error))
