"""The worker's main loop: loads the model, and processes the queue until it is stopped."""

import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

import structlog

from toponode.reports.build import preload_standard_tables
from toponode.settings.schema import Settings
from toponode.system.database import open_database
from toponode.system.health_conditions import Condition
from toponode.system.logging_setup import call_and_log_errors
from toponode.worker.image_cache import ImageCache
from toponode.worker.job_processor import JobProcessor
from toponode.worker.study_reporter import StudyReporter
from toponode_db.backends.base import Topic
from toponode_db.errors import StorageError
from toponode_db.queue import jobs, rescheduling, study_review
from toponode_db.records import Lease
from toponode_db.stats import heartbeats, loaded_models
from toponode_model.bundle import Bundle, open_bundle
from toponode_model.classifier import Classifier

log = structlog.get_logger()

_POLL_INTERVAL_SECONDS = 10.0  # The fallback for a missed database notification.
_STORAGE_RETRY_DELAY_SECONDS = 2.0


class WorkerLoop:
    """Alternates between classifying jobs, checking held jobs and reporting on studies.

    The constructor loads the model first, and then calls `await_node`, which blocks until the
    database may be used and returns this worker's ID.
    """

    def __init__(self, settings: Settings, await_node: Callable[[], str]) -> None:
        model_settings = settings.model
        bundle = open_bundle(model_settings.bundle)
        shadow_bundle = open_bundle(model_settings.shadow) if model_settings.shadow else None
        classifier = Classifier(bundle, model_settings.runtime)
        shadow_classifier = None
        if shadow_bundle:
            shadow_classifier = Classifier(shadow_bundle, model_settings.runtime)
        preload_standard_tables()

        self._worker_id = await_node()
        self._database = open_database(settings)
        image_cache = ImageCache(self._database, 2 * classifier.prefetch_count)
        self.job_processor = JobProcessor(
            self._database, classifier, image_cache, shadow_classifier
        )
        self._reporter = StudyReporter(
            self._database, settings, bundle.manifest, image_cache, self._worker_id
        )
        self._leases: list[Lease] = []
        self._is_paused = False
        self._lease_duration = timedelta(seconds=settings.limits.job_seconds)
        self._wakeup = self._database.backend.create_wakeup(Topic.JOBS)
        self._stop_event = threading.Event()
        # reports.wait_seconds may have changed.
        call_and_log_errors(lambda: rescheduling.reschedule_pending_work(self._database))
        if classifier.fallback_reason:
            log.info("faster runtime passed over", reason=classifier.fallback_reason)
        self._record_loaded_model("shadow", shadow_bundle, shadow_classifier)
        self._record_loaded_model("primary", bundle, classifier)

    def run(self) -> None:
        """Process the queue until `stop` is called. Pause while the database is unavailable."""
        while not self._stop_event.is_set():
            try:
                had_work = self.step()
                self._clear_pause_report()
                if not had_work:
                    self._wakeup.wait(self._get_idle_seconds())
            except StorageError as error:
                log.error("worker paused", reason=str(error))
                call_and_log_errors(partial(self._report_pause, error))
                self._stop_event.wait(_STORAGE_RETRY_DELAY_SECONDS)
        self.close()

    def step(self) -> bool:
        """Process one batch of each kind of work. Return False if there was none."""
        batch_size = self.job_processor.classifier.prefetch_count
        if self._leases:
            # A storage failure interrupted these jobs. Claiming them again would use an attempt.
            jobs.renew_leases(self._database, self._leases, self._lease_duration)
        else:
            self._leases = jobs.claim_jobs(
                self._database, batch_size, self._lease_duration, self._worker_id
            )
        self.job_processor.process_jobs(self._leases)
        had_jobs = bool(self._leases)
        self._leases = []
        for _ in range(batch_size):
            if not self.job_processor.check_next_held_job():
                break
            had_jobs = True
        had_due_studies = self._reporter.review_due_studies(batch_size)
        return had_jobs or had_due_studies

    def apply(self, settings: Settings) -> None:
        """Switch to reloaded `settings`, except the model, which needs a new worker process."""
        self._reporter = replace(self._reporter, settings=settings)
        self._lease_duration = timedelta(seconds=settings.limits.job_seconds)

    def stop(self) -> None:
        """Make `run` return after the current step."""
        self._stop_event.set()
        self._wakeup.notify()

    def close(self) -> None:
        """Close the database connections."""
        self._wakeup.close()
        self._database.close()

    def _get_idle_seconds(self) -> float:
        due_at = study_review.find_next_due_time(self._database, self._worker_id)
        if not due_at:
            return _POLL_INTERVAL_SECONDS
        return min(
            _POLL_INTERVAL_SECONDS, (due_at - self._database.get_current_time()).total_seconds()
        )

    def _report_pause(self, error: StorageError) -> None:
        """Write a heartbeat that reports `error`.

        The watchdog cannot detect the pause, because it counts lease renewals as progress.
        """
        problem = Condition.JOBS_STUCK.value, f"The worker cannot continue. {error}"
        heartbeats.write_heartbeat(
            self._database, heartbeats.Heartbeat(self._worker_id, [], [problem])
        )
        self._is_paused = True

    def _clear_pause_report(self) -> None:
        if self._is_paused:
            heartbeats.delete_heartbeats(self._database, self._worker_id)
            self._is_paused = False

    def _record_loaded_model(
        self, role: str, bundle: Bundle | None, classifier: Classifier | None
    ) -> None:
        description = None
        if bundle and classifier:
            manifest = bundle.manifest
            description = loaded_models.BundleDescription(
                name=manifest.name,
                is_validated=manifest.validated,
                checksum=manifest.checksum,
                fingerprint=manifest.fingerprint,
                directory=str(bundle.directory),
            )
            log.info(
                "model loaded",
                role=role,
                bundle=manifest.name,
                validated=manifest.validated,
                runtime=classifier.runtime.name,
            )
        call_and_log_errors(
            lambda: loaded_models.record_loaded_model(self._database, role, description)
        )
