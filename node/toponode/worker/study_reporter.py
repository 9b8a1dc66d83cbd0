"""Reviews each due study: confirms its reports, postpones it, or builds a new revision."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import NamedTuple

import structlog

from toponode.delivery.routing import create_router
from toponode.reports import report_text
from toponode.reports.build import build_reports
from toponode.reports.deidentified.reports import build_deidentified_reports
from toponode.reports.deidentified.topogram import has_burned_in_text
from toponode.reports.report_input import ImageResult, ReportInput, StudyResult
from toponode.reports.retraction import build_withdrawal_notice
from toponode.reports.series import build_next_revision, get_patient_study_key
from toponode.settings.schema import Settings
from toponode.study_attributes import build_corrected_header, find_corrected_attributes
from toponode.system.redaction import describe_error
from toponode.worker.image_cache import ImageCache
from toponode.worker.job_processor import get_failure_reason
from toponode.worker.review_decision import ReviewDecision, ReviewState, decide_review
from toponode.worker.study_result import (
    compute_study_result,
    deduplicate_by_pixels,
    get_bundle_fingerprint,
    is_already_reported,
    select_counted_jobs,
    would_drop_positive_result,
)
from toponode_db.database import Database, Transaction
from toponode_db.errors import CorruptBlobError, StorageError, StudyChangedError
from toponode_db.queue import job_queries, study_review, withdrawal_notices
from toponode_db.queue.study_review import DueStudy, NewReportSet
from toponode_db.queue.withdrawal_notices import NoticeRequest
from toponode_db.reasons import (
    Reason,
    ReasonCode,
    create_reason,
    format_dispute_wait_reason,
    format_position_wait_reason,
)
from toponode_db.records import DeidentifiedCopies, Job, Pseudonyms, Report, ReportSetState, Router
from toponode_db.site_key import get_or_create_site_key, load_site_key
from toponode_model.dicom import read_dicom
from toponode_model.manifest import Manifest

log = structlog.get_logger()


class _Copies(NamedTuple):
    """The de-identified copies of a revision."""

    status: DeidentifiedCopies
    reports: Sequence[Report] = ()
    pseudonyms: Pseudonyms | None = None


@dataclass(frozen=True)
class StudyReporter:
    """Keeps each study's reports consistent with the results of its jobs."""

    database: Database
    settings: Settings
    manifest: Manifest
    image_cache: ImageCache
    worker_id: str

    @cached_property
    def _router(self) -> Router:
        return create_router(self.settings.destinations)

    def review_due_studies(self, max_count: int) -> bool:
        """Review at most `max_count` due studies. Return False if none was due."""
        due_studies = study_review.find_due_studies(self.database, self.worker_id, max_count)
        for study in due_studies:
            with contextlib.suppress(StudyChangedError):  # A changed study is due again.
                self._review_study(study)
        return bool(due_studies)

    def _review_study(self, study: DueStudy) -> None:
        counted_jobs = select_counted_jobs(study.jobs)
        job_ids = [job.id for job in counted_jobs]
        result = compute_study_result(study.jobs, counted_jobs)
        is_changed = bool(job_ids) and not is_already_reported(study.current, counted_jobs, result)
        if not is_changed and self._confirm_reports(study, job_ids):
            return
        self._apply_review_decision(study, job_ids, result, is_changed=is_changed)

    def _apply_review_decision(
        self, study: DueStudy, job_ids: list[int], result: StudyResult, *, is_changed: bool
    ) -> None:
        """Decide on a study whose reports cannot be confirmed, and apply the decision."""
        # A new revision uses only results of the bundle that this worker has loaded.
        fingerprint = self.manifest.fingerprint
        reportable_jobs = select_counted_jobs(study.jobs, fingerprint)
        outdated_job_ids = [
            job.id for job in reportable_jobs if get_bundle_fingerprint(job) != fingerprint
        ]
        undecided_job_id = study.jobs[0].undecided_job
        wait_deadline = self._get_wait_deadline(study) if result.is_missing_position else None
        state = ReviewState(
            has_undecided_dispute=bool(undecided_job_id),
            is_result_changed=is_changed,
            can_wait_for_position=wait_deadline is not None,
            has_results_of_other_bundle=bool(outdated_job_ids),
            has_counted_jobs=bool(reportable_jobs),
            attempt_count=study.attempts,
        )
        match decide_review(state):
            case ReviewDecision.WAIT_FOR_DISPUTE:
                assert undecided_job_id
                self._postpone_review(study, state, deadline=None)
                log.info(
                    "study waits", jobs=job_ids, reason=format_dispute_wait_reason(undecided_job_id)
                )
            case ReviewDecision.WAIT_FOR_POSITION:
                assert wait_deadline
                self._postpone_review(study, state, wait_deadline)
                log.info(
                    "study waits", jobs=job_ids, reason=format_position_wait_reason(wait_deadline)
                )
            case ReviewDecision.RECLASSIFY:
                study_review.requeue_jobs(self.database, study, outdated_job_ids)
                reason = "Another bundle classified them."
                log.info("jobs queued again", jobs=outdated_job_ids, reason=reason)
            case ReviewDecision.SKIP:
                self._confirm_reports(study, job_ids=[])
            case ReviewDecision.FAIL:
                self._fail_after_repeated_crashes(study, reportable_jobs)
            case ReviewDecision.REPORT:
                self._create_revision(study, reportable_jobs)

    def _confirm_reports(self, study: DueStudy, job_ids: Sequence[int]) -> bool:
        """Keep the current reports. Return False if they are out of date and must be rebuilt."""
        after_review = partial(self._queue_withdrawal_notices, study)
        return study_review.confirm_current_reports(
            self.database, study, job_ids, self._router, after_review
        )

    def _postpone_review(
        self, study: DueStudy, state: ReviewState, deadline: datetime | None
    ) -> None:
        after_review = partial(self._queue_withdrawal_notices, study)
        study_review.postpone_review(
            self.database, study, deadline, after_review, is_result_stale=state.is_result_changed
        )

    def _get_wait_deadline(self, study: DueStudy) -> datetime | None:
        """Return when the wait for a second position ends, or None if the study does not wait."""
        wait_seconds = self.settings.reports.wait_seconds
        if not (study.wait_from and wait_seconds):
            return None
        deadline = study.wait_from + timedelta(seconds=wait_seconds)
        return deadline if deadline > self.database.get_current_time() else None

    def _queue_withdrawal_notices(self, study: DueStudy, transaction: Transaction) -> None:
        def build_notice(request: NoticeRequest) -> list[Report]:
            try:
                return build_withdrawal_notice(request, load_site_key(transaction.connection))
            except Exception as error:  # Raising would make the study block the worker forever.
                job_ids = [job.id for job in study.jobs]
                log.error("withdrawal notice failed", jobs=job_ids, reason=describe_error(error))
                return []

        if any(
            stored_set.report_set.state is ReportSetState.WITHDRAWN for stored_set in study.sets
        ):
            withdrawal_notices.queue_notices(transaction, study.id, build_notice)

    def _create_revision(self, study: DueStudy, counted_jobs: Sequence[Job]) -> None:
        """Build the study's reports, and store them with their deliveries."""
        lease_duration = timedelta(seconds=self.settings.limits.job_seconds)
        study_review.acquire_lease(self.database, study, self.worker_id, lease_duration)
        job_ids = [job.id for job in counted_jobs]
        try:
            report_input = self._build_report_input(study, counted_jobs)
            reports = build_reports(report_input)
            copies = self._build_deidentified_copies(report_input, study, counted_jobs)
        except StorageError:
            raise
        except Exception as error:
            # If only some images are damaged, the next study review reports the other images.
            failed_job_ids = self._find_damaged_job_ids(job_ids) or job_ids
            self._fail_jobs(study, dict.fromkeys(failed_job_ids, get_failure_reason(error)))
            return
        result = report_input.study
        drops_positive_result = would_drop_positive_result(study.jobs, result)
        new_set = NewReportSet(
            job_ids=job_ids,
            reports=[*reports, *copies.reports],
            needs_approval=ReasonCode.RECLASSIFIED if drops_positive_result else None,
            number=report_input.revision.number,
            verdict=result.verdict,
            size=result.size,
            is_incomplete=result.is_incomplete,
            headline=report_text.format_study_headline(result),
            is_validated=result.is_validated,
            deidentified_copies=copies.status,
            pseudonyms=copies.pseudonyms,
        )
        after_review = partial(self._queue_withdrawal_notices, study)
        withhold_reasons = study_review.store_reports(
            self.database, study, new_set, self._router, after_review
        )
        log.info("study reported", jobs=job_ids, result=new_set.headline)
        for name, reason in withhold_reasons.items():
            log.warning("reports withheld", jobs=job_ids, destination=name, reason=reason.text)

    def _build_report_input(self, due_study: DueStudy, counted_jobs: Sequence[Job]) -> ReportInput:
        study = due_study.study
        images = [
            ImageResult(job.result, self.image_cache.load_image(job.id) if job.has_image else None)
            for job in deduplicate_by_pixels(counted_jobs)
            if job.result
        ]
        # The header comes from the newest image among those that need the smallest correction.
        sources = [image.image.source for image in reversed(images) if image.image]
        best_source = min(
            sources, key=lambda source: len(find_corrected_attributes(study, source)), default=None
        )
        revision = build_next_revision(
            build_corrected_header(study, best_source),
            study,
            due_study.next_revision_number,
            due_study.sets,
        )
        result = compute_study_result(due_study.jobs, counted_jobs)
        # A revision that is rebuilt from a restored backup gets the same UIDs.
        uid_seed = (
            *get_patient_study_key(study),
            study.patient_name,
            study.accession_number,
            revision.number,
            self.manifest.checksum,
            (str(result.verdict), str(result.size or ""), result.is_incomplete),
            *((job.sop_instance_uid, job.pixel_digest) for job in counted_jobs),
        )
        revision = replace(revision, uid_seed=ascii(uid_seed))
        return ReportInput(result, images, self.manifest, revision)

    def _build_deidentified_copies(
        self, report_input: ReportInput, study: DueStudy, counted_jobs: Sequence[Job]
    ) -> _Copies:
        """Build the de-identified copies, if a destination needs them and the images allow it."""
        if not any(destination.deidentify for destination in self.settings.destinations):
            return _Copies(DeidentifiedCopies.NOT_REQUESTED)
        job_ids = [job.id for job in deduplicate_by_pixels(counted_jobs)]
        for job_id in job_ids:
            image_bytes = job_queries.load_job_image(self.database, job_id)
            if image_bytes and has_burned_in_text(read_dicom(image_bytes)):
                return _Copies(DeidentifiedCopies.IMPOSSIBLE)
        key = get_or_create_site_key(self.database)
        reports, pseudonyms = build_deidentified_reports(report_input, study, job_ids, key)
        return _Copies(DeidentifiedCopies.AVAILABLE, reports, pseudonyms)

    def _find_damaged_job_ids(self, job_ids: Sequence[int]) -> list[int]:
        damaged_job_ids = []
        for job_id in job_ids:
            try:
                job_queries.load_job_image(self.database, job_id)
            except CorruptBlobError:
                damaged_job_ids.append(job_id)
        return damaged_job_ids

    def _fail_after_repeated_crashes(self, study: DueStudy, jobs: Sequence[Job]) -> None:
        cause = "The worker stopped while it built this study's reports."
        reasons = {
            job.id: create_reason(
                ReasonCode.KEEPS_FAILING, cause, attempts=study.attempts, job=job.id
            )
            for job in jobs
        }
        self._fail_jobs(study, reasons)

    def _fail_jobs(self, study: DueStudy, reasons: dict[int, Reason]) -> None:
        study_review.fail_jobs(self.database, study, reasons)
        for job_id, reason in reasons.items():
            log.error("job failed", job=job_id, reason=reason.text)
