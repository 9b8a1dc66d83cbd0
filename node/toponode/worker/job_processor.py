"""Classifies a batch of leased jobs, and stores their results."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

from toponode.reports.patient_study import build_patient_study_dataset, get_instance_uids
from toponode.reports.report_input import SourceImage
from toponode.system.logging_setup import log_disputes
from toponode.system.redaction import describe_error
from toponode.worker.image_cache import ImageCache
from toponode.worker.result_mapping import build_pixel_record, build_result
from toponode_db.database import Database
from toponode_db.errors import CorruptBlobError, LeaseLostError, StorageError
from toponode_db.queue import job_queries, jobs
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import JobState, Lease, Result
from toponode_model.assessment import Assessment
from toponode_model.classifier import Classifier
from toponode_model.dicom import read_dicom
from toponode_model.errors import ImageError
from toponode_model.pixels.orientation import get_view, read_cosines

log = structlog.get_logger()


def get_failure_reason(error: Exception) -> Reason:
    """Return the reason to store on a job whose image raised `error`."""
    if isinstance(error, ImageError):
        return create_reason(ReasonCode.UNREADABLE, error)
    if isinstance(error, CorruptBlobError):
        return create_reason(ReasonCode.DAMAGED, error, remedy="Send the image again.")
    return create_reason(ReasonCode.UNEXPECTED_ERROR, describe_error(error))


@dataclass(frozen=True)
class JobProcessor:
    """Runs the primary model, and any shadow model, on jobs."""

    database: Database
    classifier: Classifier
    image_cache: ImageCache
    shadow_classifier: Classifier | None = None

    def process_jobs(self, leases: Sequence[Lease]) -> None:
        """Classify the leased jobs. An error in one image fails only that job."""
        images = {}
        for lease in leases:
            with self._isolate_job_failure(lease):
                images[lease] = self.image_cache.load_image(lease.job_id)
        # An inference error is not isolated: it ends the process, and each job is retried alone.
        assessments = self.classifier.iter_assessments(
            [image.topogram for image in images.values()]
        )
        for (lease, image), assessment in zip(images.items(), assessments, strict=True):
            with self._isolate_job_failure(lease):
                self._finish_job(lease, image, assessment)

    def check_next_held_job(self) -> bool:
        """Check one held job for duplicate pixels. Return False if all held jobs are checked.

        A held image is not classified, but it can reveal that an image with the same pixels is
        filed under the wrong patient.
        """
        job_id = jobs.claim_pixel_check(self.database)
        if not job_id:
            return False
        try:
            pixels = build_pixel_record(self.image_cache.load_image(job_id))
        except StorageError:
            raise
        except Exception:  # The job reports this error if an operator releases it.
            pixels = None
        log_disputes(jobs.finish_pixel_check(self.database, job_id, pixels))
        return True

    def _finish_job(self, lease: Lease, image: SourceImage, assessment: Assessment) -> None:
        pixels = build_pixel_record(image)
        if skip_reason := self.classifier.get_skip_reason(image.topogram):
            reason = create_reason(ReasonCode.OTHER_VIEW, skip_reason)
            outcome = jobs.skip_job(self.database, lease, pixels, reason)
        else:
            # These two calls raise ImageError if no report could be filed for the image.
            build_patient_study_dataset(image.source)
            get_instance_uids(image.source)
            result = build_result(self.classifier, image.source, assessment)
            shadow_result = self._run_shadow_model(lease, image)
            outcome = jobs.finish_job(self.database, lease, pixels, result, shadow_result)
        log_fields = {"reason": outcome.reason.text} if outcome.reason else {}
        if outcome.state is JobState.DONE:
            log_fields["verdict"] = str(assessment.verdict)
            if assessment.size:
                log_fields["size"] = str(assessment.size)
        log.info(f"job {outcome.state}", job=lease.job_id, **log_fields)
        log_disputes(outcome.disputed)

    def _run_shadow_model(self, lease: Lease, image: SourceImage) -> Result | None:
        """Return the shadow model's result, if there is one.

        A job's last attempt skips the shadow model, so that a shadow model that crashes the worker
        cannot fail the job.
        """
        classifier = self.shadow_classifier
        if not classifier or lease.attempt >= jobs.MAX_ATTEMPTS:
            return None
        try:
            (assessment,) = classifier.assess([image.topogram])
            return build_result(classifier, image.source, assessment)
        except Exception as error:
            log.error("shadow failed", job=lease.job_id, reason=describe_error(error))
            return None

    def _read_view_from_header(self, job_id: int) -> str | None:
        """Return the view of a failed job's image, or None if its header is unreadable.

        The view is stored because a failed lateral image does not make the study incomplete.
        """
        with contextlib.suppress(ImageError, CorruptBlobError):
            header = read_dicom(
                job_queries.load_job_image(self.database, job_id) or b"", pixels=False
            )
            return get_view(read_cosines(header))
        return None

    @contextmanager
    def _isolate_job_failure(self, lease: Lease) -> Iterator[None]:
        """Fail the leased job on any error that its image could have caused."""
        try:
            try:
                yield
            except StorageError, LeaseLostError:
                raise
            except Exception as error:
                reason = get_failure_reason(error)
                jobs.fail_job(
                    self.database, lease, reason, self._read_view_from_header(lease.job_id)
                )
                log.error("job failed", job=lease.job_id, reason=reason.text)
        except LeaseLostError as error:
            log.warning("lease lost", job=lease.job_id, reason=str(error))
