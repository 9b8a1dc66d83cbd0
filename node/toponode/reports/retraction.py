"""Builds the objects that follow a retraction: the rejection note and the withdrawal notice.

A withdrawal notice is the revision that says "Result withdrawn". Both objects are filed under the
same patient and study as the retracted reports, or under their pseudonyms.
"""

from collections.abc import Sequence

from pydicom import Dataset
from pydicom.uid import CTImageStorage

from toponode.reports.build import build_rejection_note, build_withdrawal_reports
from toponode.reports.deidentified.header import build_pseudonymous_patient
from toponode.reports.deidentified.reports import (
    build_deidentified_revision,
    get_substitute_time,
    mark_as_deidentified,
)
from toponode.reports.patient_study import InstanceUids
from toponode.reports.report_input import Revision
from toponode.reports.series import build_next_revision
from toponode.study_attributes import build_corrected_header
from toponode_db.queue.withdrawal_notices import NoticeRequest
from toponode_db.records import OfferedReport, Pseudonyms, Report, Study
from toponode_db.site_key import SiteKey
from toponode_model.dicom import read_dicom


def build_study_rejection_note(
    study: Study,
    image_bytes: bytes | None,
    rejected_reports: Sequence[OfferedReport],
    pseudonyms: Pseudonyms | None,
) -> Report:
    """Build the rejection note for `rejected_reports`.

    With `pseudonyms`, the note is de-identified, and also lists the de-identified topograms.
    """
    if not pseudonyms:
        revision = Revision(header=_build_identified_header(study, image_bytes))
        return build_rejection_note(revision, rejected_reports)
    header = _build_pseudonymous_header(pseudonyms)
    revision = Revision(header=header, substitute_time=get_substitute_time(header, 0))
    topograms = [
        InstanceUids(CTImageStorage, sop_instance_uid, series_instance_uid)
        for _, sop_instance_uid, series_instance_uid in pseudonyms.topograms
    ]
    return mark_as_deidentified(build_rejection_note(revision, [*rejected_reports, *topograms]))


def build_withdrawal_notice(request: NoticeRequest, key: SiteKey | None) -> list[Report]:
    """Build the SR and the capture of a withdrawal notice, in the series of the earlier reports."""
    if request.pseudonyms:
        assert key is not None  # The pseudonyms were derived from it.
        header = _build_pseudonymous_header(request.pseudonyms)
        revision = build_deidentified_revision(header, request.number, request.earlier_sets, key)
        return [mark_as_deidentified(report) for report in build_withdrawal_reports(revision)]
    header = _build_identified_header(request.study, request.image_bytes)
    revision = build_next_revision(header, request.study, request.number, request.earlier_sets)
    return list(build_withdrawal_reports(revision))


def _build_identified_header(study: Study, image_bytes: bytes | None) -> Dataset:
    return build_corrected_header(
        study, read_dicom(image_bytes, pixels=False) if image_bytes else None
    )


def _build_pseudonymous_header(pseudonyms: Pseudonyms) -> Dataset:
    header = build_pseudonymous_patient(pseudonyms.patient_id)
    header.StudyInstanceUID = pseudonyms.study_instance_uid
    header.StudyDate = pseudonyms.study_date
    return header
