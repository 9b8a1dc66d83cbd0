"""Erases a patient's data, and lists the copies of that data which the node cannot erase."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from toponode.admin.context import AdminContext
from toponode.errors import NodeError
from toponode_db.errors import StorageError
from toponode_db.maintenance.migrate import list_database_copies
from toponode_db.patient_identity import PatientIdentifier
from toponode_db.queue import erasure
from toponode_db.queue.erasure import PatientData
from toponode_model.utils.text import format_count

UNKNOWN_PATIENT_MESSAGE = "No study here has that Patient ID."

_OBSTACLE_TIMEOUT_SECONDS = 30.0
_OBSTACLE_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Erasure:
    """The erasure of one patient, together with every patient who was merged with them."""

    context: AdminContext
    patient: str  # A Patient ID, or ID^^^ISSUER.

    def __post_init__(self) -> None:
        if not PatientIdentifier.parse(self.patient).patient_id:
            raise NodeError("The Patient ID is empty. Give a Patient ID, or ID^^^ISSUER.")

    @property
    def copies(self) -> list[Path]:
        """The paths of the database copies that a migration or a move to PostgreSQL created."""
        return list_database_copies(self.context.settings.data_dir)

    def load_patient_data(self) -> PatientData:
        """Return the data that would be erased, and record the access in the audit trail."""
        patient_data = erasure.find_patient_data(self.context.database, self.patient)
        if patient_data.studies:
            job_ids = [job.id for job in patient_data.jobs]
            self.context.queries.record_access("viewed", "erasure", job_ids)
        return patient_data

    def erase_patient(self, *, opt_out: bool) -> list[str]:
        """Erase the patient's data, and return the messages that say what was done.

        With `opt_out`, the node also drops every later study of this patient.
        """
        database = self.context.database
        patient_data = self._wait_until_erasable()
        if patient_data.studies or opt_out:
            patient_data = erasure.erase_patient(
                database, self.context.actor, self.patient, opt_out=opt_out
            )
        self.scrub_erased_data()
        messages = []
        if patient_data.studies:
            messages.append(f"Erased {format_data_counts(patient_data)}.")
        if opt_out:
            messages.append(
                f"Later studies under {_format_patient_ids(patient_data)} will be dropped."
            )
        return messages

    def scrub_erased_data(self) -> None:
        """Remove the bytes of erased records from the database's files, if any remain."""
        try:
            erasure.scrub_erased_data(self.context.database, self.context.actor)
        except StorageError as error:
            raise NodeError(
                "The patient's records are deleted, but their bytes may still be in the "
                f"database's files. {error} Then erase the same Patient ID again."
            ) from error

    def delete_copies(self) -> str:
        """Delete the files in `copies`, and return a message that names them."""
        paths = self.copies
        for path in paths:
            path.unlink()
        return f"Deleted {', '.join(path.name for path in paths)}."

    def describe_remaining_copies(self, patient_data: PatientData) -> list[str]:
        """Describe each location that can still contain `patient_data` after the erasure."""
        settings = self.context.settings
        backup_example = f", such as those in {settings.backup.folder}" if settings.backup else ""
        locations = [
            f"Backups{backup_example}. After a restore, erase this patient again.",
            "Exported data sets and files, and bundles that were trained on them.",
            *_describe_sent_reports(patient_data),
        ]
        if patient_data.ambiguous_job_ids:
            locations.append(
                f"Jobs {', '.join(map(str, patient_data.ambiguous_job_ids))}, "
                "which have this patient's "
                "images under another Patient ID, or this Patient ID without an issuer. Check "
                "whether they belong to this patient."
            )
        if settings.audit.syslog:
            locations.append("The audit repository, whose messages contain the Patient ID.")
        if settings.database_url:
            locations.append("PostgreSQL's write-ahead log, its archives and its replicas.")
        locations += [f"{path}, a copy of the whole database." for path in self.copies]
        return locations

    def _wait_until_erasable(self) -> PatientData:
        """Poll until no temporary obstacle blocks the erasure, and return the patient's data.

        A temporary obstacle is unfinished work that a running node completes without an operator,
        such as sending a rejection note. Polling also ends on timeout, or if no node is running.
        """
        database = self.context.database
        deadline = time.monotonic() + _OBSTACLE_TIMEOUT_SECONDS
        while (
            patient_data := erasure.find_patient_data(database, self.patient)
        ).is_obstacle_temporary:
            if time.monotonic() > deadline or not database.backend.is_node_running():
                break
            time.sleep(_OBSTACLE_POLL_INTERVAL_SECONDS)
        return patient_data


def format_data_counts(patient_data: PatientData) -> str:
    """Return the number of studies, jobs, images, reports and feedback labels as one phrase."""
    study_count = len(patient_data.studies)
    counts = [
        f"{study_count} {'study' if study_count == 1 else 'studies'}",
        format_count(len(patient_data.jobs), "job"),
        format_count(sum(job.has_image for job in patient_data.jobs), "image"),
        format_count(patient_data.report_count, "report"),
        format_count(patient_data.feedback_count, "feedback label"),
    ]
    return ", ".join(counts)


def _describe_sent_reports(patient_data: PatientData) -> list[str]:
    uids_by_destination: dict[str, list[str]] = defaultdict(list)
    for report in patient_data.offered_reports:
        uids_by_destination[report.destination].append(report.sop_instance_uid)
    return [
        f"The {format_count(len(uids), 'report')} that went to {destination}, and any images that "
        f"were sent there too: {', '.join(uids)}"
        for destination, uids in uids_by_destination.items()
    ]


def _format_patient_ids(patient_data: PatientData) -> str:
    return " and ".join(
        f"{patient_id} of {issuer or 'any issuer'}"
        for patient_id, issuer in patient_data.identities
    )
