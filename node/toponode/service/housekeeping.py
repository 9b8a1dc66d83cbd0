"""The periodic maintenance tasks: retention, backups and verification of the audit chain."""

from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta

import structlog

from toponode.settings.schema import BackupSettings, RetentionSettings
from toponode.system.clock_monitor import ClockMonitor
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.maintenance import backup
from toponode_db.queue import retention

log = structlog.get_logger()

_AUDIT_PAGES_PER_RUN = 5
_MAX_EXPIRY_NOTICE_PERIOD = timedelta(days=7)
_BACKUP_NAME_FORMAT = "toponode-%Y%m%d-%H%M%S.sqlite"  # The time is in UTC.
BACKUP_NAME_GLOB = f"toponode-{'[0-9]' * 8}-{'[0-9]' * 6}.sqlite"


def run_with_lock(database: Database, lock_name: str, task: Callable[[], None]) -> None:
    """Run `task` while holding the cluster-wide lock `lock_name`.

    Return without running `task` if another node holds the lock.
    """
    with closing(database.backend.create_lock(lock_name)) as lock:
        if lock.try_acquire():
            task()


def apply_retention(
    database: Database, retention_settings: RetentionSettings, clock_monitor: ClockMonitor
) -> None:
    """Remove expired images, reports and names. A forward clock step does not count as age."""
    skew = clock_monitor.get_forward_skew(database.get_current_time())
    max_age = timedelta(days=retention_settings.days) + skew
    max_held_age = timedelta(days=retention_settings.held_days)
    notice_period = min(_MAX_EXPIRY_NOTICE_PERIOD, max_held_age / 4)
    if expired_job_ids := retention.expire_held_jobs(database, skew):
        reason = "No operator released them within retention.held_days."
        log.warning("held images removed", jobs=expired_job_ids, reason=reason)
    if expiring_job_ids := retention.schedule_expiry(database, max_held_age + skew, notice_period):
        reason = (
            "To keep an image, run `toponode queue release JOB_ID`. "
            "`toponode queue show JOB_ID` shows its removal date."
        )
        log.warning("held images will be removed", jobs=expiring_job_ids, reason=reason)
    if purged_job_count := retention.purge_old_files(database, max_age):
        log.info("old images and reports removed", jobs=purged_job_count)
    if redacted_study_count := retention.redact_patient_names(database, max_age):
        log.info("old names removed", studies=redacted_study_count)
    database.backend.reclaim_free_space()


def back_up_if_due(database: Database, backup_settings: BackupSettings) -> None:
    """Write a backup if the newest is older than `backup.every_hours`, and delete surplus ones.

    The time of the last backup comes from its file name, so a restart does not affect the schedule.
    """
    directory = backup_settings.folder
    now = datetime.now(UTC)
    cutoff_name = (now - timedelta(hours=backup_settings.every_hours)).strftime(_BACKUP_NAME_FORMAT)
    new_path = directory / now.strftime(_BACKUP_NAME_FORMAT)
    for partial_path in directory.glob(f".{BACKUP_NAME_GLOB}.part*"):  # Left by a killed node.
        partial_path.unlink()
    # A backup that is dated in the future was made under a wrong clock, and counts as the oldest.
    existing_paths = sorted(
        directory.glob(BACKUP_NAME_GLOB), key=lambda path: (path <= new_path, path)
    )
    if existing_paths and cutoff_name < existing_paths[-1].name <= new_path.name:
        return
    backup.write_backup(database, new_path)
    audit.record_standalone_event(database, "housekeeping", "backup", file=new_path.name)
    log.info("backup written", file=str(new_path))
    for surplus_path in [*existing_paths, new_path][: -backup_settings.keep]:
        surplus_path.unlink()


class IncrementalAuditCheck:
    """Verifies the audit chain a few pages at a time, so that a long chain delays no topogram."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._verifier: audit.ChainVerifier | None = None

    def verify_next_pages(self) -> None:
        """Continue the verification. At the end of the chain, record the result and start over."""
        verifier = self._verifier = self._verifier or audit.ChainVerifier(self._database)
        for _ in range(_AUDIT_PAGES_PER_RUN):
            if verification := verifier.verify_next_batch():
                self._verifier = None
                verifier.store_result(verification)
                return
