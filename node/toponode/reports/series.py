"""Assigns a new revision to the series of a study's earlier reports."""

from collections.abc import Sequence

from pydicom import Dataset

from toponode.reports.encoding import derive_uid
from toponode.reports.report_input import Revision
from toponode_db.queue.report_sets import StoredSet
from toponode_db.records import Report, Study
from toponode_db.report_kind import ReportKind


def get_patient_study_key(study: Study) -> tuple[str, str, str]:
    """Return what distinguishes `study` from another patient's study with the same UID."""
    patient = study.patient_id or study.patient_name
    return study.study_instance_uid, patient, study.issuer_of_patient_id


def build_next_revision(
    header: Dataset, study: Study, number: int, earlier_sets: Sequence[StoredSet]
) -> Revision:
    """Build the identified revision `number`, which follows `earlier_sets`."""
    return Revision(
        header=header,
        number=number,
        earlier_reports=_get_identified_reports(earlier_sets),
        sr_series_uid=_get_series_uid(study, earlier_sets, "sr"),
        capture_series_uid=_get_series_uid(study, earlier_sets, "sc"),
    )


def _get_series_uid(study: Study, earlier_sets: Sequence[StoredSet], kind: str) -> str:
    """Return the Series Instance UID for the study's identified reports of `kind`, "sr" or "sc".

    An existing series is reused, because the derived UID changes when a merge changes the patient.
    A series from release 0.1.0 is not reused, because its Instance Numbers increase.
    """
    numbered_sets = [
        stored_set for stored_set in earlier_sets if not stored_set.report_set.is_legacy
    ]
    for report in reversed(_get_identified_reports(numbered_sets)):
        if report.kind.base_kind == kind:
            return report.series_instance_uid
    return derive_uid("study", kind, *get_patient_study_key(study))


def _get_identified_reports(stored_sets: Sequence[StoredSet]) -> list[Report]:
    """Return the SRs and captures of `stored_sets` that are not de-identified, oldest first."""
    return [
        report
        for stored_set in stored_sets
        for report in stored_set.reports
        if report.kind != ReportKind.KO and not report.kind.is_deidentified
    ]
