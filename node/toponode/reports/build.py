"""Builds encoded reports with highdicom.

Every function raises ImageError if the header has no usable UID, Patient ID or Accession Number.
pydicom's validation is disabled throughout, because it would quote a source's invalid UID.
"""

from collections.abc import Sequence
from functools import cache

from pydicom import config

from toponode.reports import report_text
from toponode.reports.encoding import build_dataset, create_uid, encode_instance
from toponode.reports.patient_study import ReferencedInstance, build_patient_study_dataset
from toponode.reports.rejection_note import build_key_object_selection
from toponode.reports.report_input import ReportInput, Revision
from toponode.reports.secondary_capture import build_result_capture, build_withdrawal_capture
from toponode.reports.structured_report import build_result_sr, build_withdrawal_sr
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind


def build_reports(report_input: ReportInput) -> tuple[Report, Report]:
    """Build the SR and the Secondary Capture that state a study's result."""
    full_text = report_text.format_full_text(report_input)
    patient_study = build_patient_study_dataset(report_input.revision.header, full_text)
    with config.disable_value_validation():
        return (
            encode_instance(ReportKind.SR, build_result_sr(report_input, patient_study)),
            encode_instance(ReportKind.SC, build_result_capture(report_input, patient_study)),
        )


def build_withdrawal_reports(revision: Revision) -> tuple[Report, Report]:
    """Build the SR and the Secondary Capture that say "Result withdrawn"."""
    patient_study = build_patient_study_dataset(revision.header)
    with config.disable_value_validation():
        return (
            encode_instance(ReportKind.SR_WITHDRAWAL, build_withdrawal_sr(revision, patient_study)),
            encode_instance(
                ReportKind.SC_WITHDRAWAL, build_withdrawal_capture(revision, patient_study)
            ),
        )


def build_rejection_note(
    revision: Revision, rejected_instances: Sequence[ReferencedInstance]
) -> Report:
    """Build a note that lists `rejected_instances`, with the header and the time of `revision`."""
    patient_study = build_patient_study_dataset(revision.header)
    with config.disable_value_validation():
        note = build_key_object_selection(rejected_instances, patient_study, revision.content_time)
        return encode_instance(ReportKind.KO, note)


@cache
def preload_standard_tables() -> None:
    """Make highdicom load its tables of the DICOM standard, by building one unused SR.

    Loading takes several tenths of a second, which should delay neither the first study nor a
    write transaction.
    """
    header = build_dataset(StudyInstanceUID=create_uid())
    build_withdrawal_sr(Revision(header=header), build_patient_study_dataset(header))
