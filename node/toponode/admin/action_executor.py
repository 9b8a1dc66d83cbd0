"""The changes that each action makes to a job, once its precondition has been checked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from toponode.admin.action_results import (
    ActionRefusedError,
    ChangeKind,
    NoChangeKind,
    Outcome,
    ProblemKind,
    create_job_outcome,
)
from toponode.admin.preconditions import (
    FINISHED_JOB_STATES,
    get_mergeable_disputes,
    get_unsent_retractions,
)
from toponode.delivery.routing import get_routed_kinds, get_withhold_reason
from toponode.settings.schema import Settings
from toponode_db.database import Transaction
from toponode_db.queue import (
    delivery_planning,
    dispute_resolution,
    job_queries,
    operator_actions,
    report_sets,
)
from toponode_db.queue.transitions import load_covered_job_ids, request_immediate_review
from toponode_db.reasons import ReasonCode, format_dispute_wait_reason
from toponode_db.records import (
    UNSENT_STATES,
    Delivery,
    IdentityStatus,
    Job,
    JobState,
    ReportSet,
    ReportSetState,
    Router,
)
from toponode_db.report_kind import ReportKind
from toponode_db.rules.delivery_planning import PlanMode


@dataclass(frozen=True, kw_only=True)
class ActionExecutor:
    """Applies one action to `job` within `transaction`. Each public method is one action."""

    transaction: Transaction
    settings: Settings
    router: Router
    actor: str
    job: Job  # As it was before the action.

    def release(self) -> list[Outcome]:
        """Vouch for the job if it is disputed, and queue the held jobs of its study."""
        jobs_before = self._load_study_jobs()
        if self.job.identity_status is IdentityStatus.DISPUTED:
            dispute_resolution.vouch_for_party(self.transaction, self.actor, self.job)
        jobs_after = self._load_study_jobs()
        held_jobs = [
            job
            for job in jobs_after
            if job.state is JobState.HELD and job.identity_status is not IdentityStatus.DISPUTED
        ]
        operator_actions.requeue_jobs(self.transaction, self.actor, held_jobs)
        for report_set_id in _get_current_report_set_ids(jobs_after):
            delivery_planning.plan_deliveries(
                self.transaction, self.actor, report_set_id, self.router, PlanMode.AUTOMATIC
            )

        released_job_ids = {job.id for job in held_jobs}
        for job_before, job_after in zip(jobs_before, jobs_after, strict=True):
            if job_before.identity_status != job_after.identity_status:
                released_job_ids.add(job_after.id)
        return [Outcome(kind=ChangeKind.RELEASED, job_ids=tuple(sorted(released_job_ids)))]

    def retry(self, bundle_fingerprint: str, *, deliver: bool) -> list[Outcome]:
        """Retry what is unfinished: rejection notes, withdrawal notices, the job or its reports.

        A done job is classified again if its result is not from the bundle `bundle_fingerprint`,
        unless it still has a pending or failed delivery.
        """
        job = self.job
        outcomes = [self._retry_retraction(delivery) for delivery in get_unsent_retractions(job)]
        is_finished = job.state in FINISHED_JOB_STATES
        if job.identity_status is IdentityStatus.RETRACTED or not job.has_image or not is_finished:
            return outcomes
        has_unsent_delivery = any(delivery.state in UNSENT_STATES for delivery in job.deliveries)
        is_result_stale = job.result is None or job.result.fingerprint != bundle_fingerprint
        if job.state is not JobState.DONE or (is_result_stale and not has_unsent_delivery):
            return outcomes + self.reclassify(deliver=deliver)
        if deliver:
            return outcomes + self.deliver()
        return [*outcomes, self._send_reports(PlanMode.RETRY)]

    def reclassify(self, *, deliver: bool) -> list[Outcome]:
        """Queue the job for classification again.

        If the job counts toward its study's result, every other job that counts toward that result
        and still has its image is queued too.

        Reports that replace earlier ones are withheld for approval, unless `deliver` is True.
        """
        jobs = [self.job]
        if self.job.counts_toward_study:
            jobs = [
                job for job in self._load_study_jobs() if job.counts_toward_study and job.has_image
            ]
        approval_reason = None
        if deliver:
            operator_actions.approve_delivery(self.transaction, self.actor, self.job)
        elif self.job.state is JobState.DONE and self.job.reports:
            approval_reason = ReasonCode.RECLASSIFIED
        operator_actions.requeue_jobs(self.transaction, self.actor, jobs, approval_reason)
        return [Outcome(kind=ChangeKind.QUEUED, job_ids=tuple(job.id for job in jobs))]

    def deliver(self) -> list[Outcome]:
        """Approve and send the reports that are withheld for approval, without reclassifying."""
        operator_actions.approve_delivery(self.transaction, self.actor, self.job)
        return [self._send_reports(PlanMode.RETRY)]

    def resend(self) -> list[Outcome]:
        """Send the reports again even if they were delivered, for a PACS that has lost them."""
        outcome = self._send_reports(PlanMode.RESEND)
        if outcome.kind is NoChangeKind.NOTHING_TO_SEND and self.job.reports:
            routing = delivery_planning.load_routing_context(
                self.transaction.connection, self.job.reports.id
            )
            reasons = (route.withheld.text for route in self.router(routing) if route.withheld)
            reason = next(reasons, "No destination in the settings accepts these reports.")
            raise ActionRefusedError(
                create_job_outcome(ProblemKind.RESEND_NOT_ALLOWED, self.job, reason)
            )
        return [outcome]

    def retract(self) -> list[Outcome]:
        """Retract the job and the jobs that depend on it, and queue their rejection notes."""
        from toponode.reports.retraction import build_study_rejection_note

        job_ids = dispute_resolution.retract_party(
            self.transaction, self.actor, self.job, build_study_rejection_note
        )
        return [Outcome(kind=ChangeKind.RETRACTED, job_ids=tuple(job_ids))]

    def abandon_retractions(self) -> list[Outcome]:
        """Stop trying to deliver the job's rejection notes and withdrawal notices."""
        retractions = get_unsent_retractions(self.job)
        operator_actions.give_up_deliveries(
            self.transaction, self.actor, [delivery.id for delivery in retractions]
        )
        report_names = dict.fromkeys(delivery.report.retraction_name for delivery in retractions)
        outcome = Outcome(
            kind=ChangeKind.RETRACTION_ABANDONED,
            job_ids=(self.job.id,),
            destinations=tuple(dict.fromkeys(delivery.destination for delivery in retractions)),
            detail=" and ".join(report_names),
        )
        return [outcome]

    def merge(self, patient: str, kept_study_id: int | None) -> list[Outcome]:
        """Merge the two patients of the job's dispute.

        `kept_study_id`, or else the Patient ID `patient`, identifies the patient that is kept.
        """
        from toponode.reports.retraction import build_study_rejection_note

        surviving_study_id = self._find_surviving_study_id(patient, kept_study_id)
        merged_study_id = self.job.study_id
        if surviving_study_id == self.job.study_id:
            conflicting_study_ids = {
                dispute.other_study_id for dispute in get_mergeable_disputes(self.job)
            }
            if len(conflicting_study_ids) > 1:
                raise self._create_refusal(ProblemKind.SEVERAL_CONFLICTING_PATIENTS)
            (merged_study_id,) = conflicting_study_ids
        job_ids = dispute_resolution.merge_patients(
            self.transaction,
            self.actor,
            merged_study_id,
            surviving_study_id,
            build_study_rejection_note,
        )
        return [Outcome(kind=ChangeKind.MERGED, job_ids=tuple(sorted({*job_ids, self.job.id})))]

    def _find_surviving_study_id(self, patient: str, kept_study_id: int | None) -> int:
        """Return the ID of the one study in the dispute that belongs to the patient to keep."""
        studies = {
            dispute.other_study_id: dispute.other_study
            for dispute in get_mergeable_disputes(self.job)
        }
        studies[self.job.study_id] = self.job.study
        if kept_study_id:
            matching_ids = [study_id for study_id in studies if study_id == kept_study_id]
        else:
            matching_ids = [
                study_id
                for study_id, study in studies.items()
                if study.has_patient_identifier(patient)
            ]
        if not matching_ids:
            raise self._create_refusal(ProblemKind.PATIENT_NOT_IN_DISPUTE)
        if len(matching_ids) > 1:
            raise self._create_refusal(ProblemKind.PATIENT_AMBIGUOUS)
        return matching_ids[0]

    def _retry_retraction(self, delivery: Delivery) -> Outcome:
        """Queue a rejection note or withdrawal notice again, rerouting it if necessary."""
        outcome = Outcome(
            kind=ChangeKind.RETRACTION_QUEUED,
            job_ids=(self.job.id,),
            destinations=(delivery.destination,),
            detail=delivery.report.retraction_name,
        )
        configured_names = {destination.name for destination in self.settings.destinations}
        if delivery.destination in configured_names:
            delivery_planning.restart_delivery(self.transaction, self.actor, delivery.id)
            return outcome
        candidate_names = self._find_replacement_destinations(delivery)
        new_destination_names = operator_actions.redirect_retraction(
            self.transaction, self.actor, self.job.study_id, delivery, candidate_names
        )
        if new_destination_names is None:
            return replace(outcome, kind=ProblemKind.DESTINATION_REMOVED)
        if not new_destination_names:
            return replace(outcome, kind=ChangeKind.RETRACTION_OBSOLETE, destinations=())
        return replace(outcome, destinations=tuple(new_destination_names))

    def _find_replacement_destinations(self, delivery: Delivery) -> list[str]:
        """Return the names of the destinations that can replace `delivery.destination`.

        The current settings would route the retracted reports to these destinations.
        """
        routing = operator_actions.load_unretracted_routing_context(self.transaction, delivery.id)
        return [
            destination.name
            for destination in self.settings.destinations
            if destination.deidentify == delivery.report.is_deidentified
            and delivery.report.base_kind in (ReportKind.KO, *destination.reports)
            and not get_withhold_reason(
                destination, get_routed_kinds(destination, routing)[0], routing
            )
        ]

    def _send_reports(self, mode: PlanMode) -> Outcome:
        """Queue the deliveries of the job's reports, or request a study review to build them."""
        job = self.job
        if job.identity_status is IdentityStatus.DISPUTED and not job.reports:
            return create_job_outcome(ProblemKind.STILL_WITHHELD, job, job.reason or "")
        if job.counts_toward_study:
            if job.undecided_job:
                reason = format_dispute_wait_reason(job.undecided_job)
                return create_job_outcome(ProblemKind.WAITING_FOR_DISPUTE, job, reason)
            has_current_reports = (
                job.reports is not None and job.reports.state is ReportSetState.CURRENT
            )
            if job.reports_due_at or not has_current_reports:
                request_immediate_review(self.transaction, job.study_id)
            if not has_current_reports:
                return create_job_outcome(ChangeKind.REPORTS_DUE, job)
        assert job.reports
        return self._plan_deliveries(job.reports, mode)

    def _plan_deliveries(self, report_set: ReportSet, mode: PlanMode) -> Outcome:
        """Queue the deliveries of `report_set`, or request its regeneration if required."""
        job_ids = tuple(load_covered_job_ids(self.transaction, report_set.id))
        if delivery_planning.needs_regeneration(self.transaction, report_set, self.router, mode):
            report_sets.regenerate_reports(self.transaction, self.actor, self.job)
            return Outcome(kind=ChangeKind.REGENERATING, job_ids=job_ids)
        routes = delivery_planning.plan_deliveries(
            self.transaction, self.actor, report_set.id, self.router, mode
        )
        permitted_routes = [route for route in routes if not route.withheld]
        if not permitted_routes:
            return create_job_outcome(NoChangeKind.NOTHING_TO_SEND, self.job)
        return Outcome(
            kind=ChangeKind.SENDING,
            job_ids=job_ids,
            report_count=len(permitted_routes),
            destinations=tuple(dict.fromkeys(route.destination for route in permitted_routes)),
        )

    def _load_study_jobs(self) -> list[Job]:
        return job_queries.load_study_jobs(self.transaction.connection, self.job.study_id)

    def _create_refusal(self, kind: ProblemKind) -> ActionRefusedError:
        return ActionRefusedError(create_job_outcome(kind, self.job))


def _get_current_report_set_ids(jobs: Iterable[Job]) -> set[int]:
    """Return the IDs of the current report sets of those `jobs` that count toward their study."""
    return {
        job.reports.id
        for job in jobs
        if job.counts_toward_study and job.reports and job.reports.state is ReportSetState.CURRENT
    }
