"""Builds de-identified reports from de-identified headers. No existing report is ever edited."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from pydicom import Dataset

from toponode.reports import report_text
from toponode.reports.build import build_reports
from toponode.reports.deidentified.header import build_deidentified_header, derive_pseudonym
from toponode.reports.report_input import ImageResult, ReportInput, Revision, SourceImage
from toponode.study_attributes import build_corrected_header
from toponode_db.queue.report_sets import StoredSet
from toponode_db.queue.study_review import DueStudy
from toponode_db.records import Pseudonyms, Report, ReportSetState
from toponode_db.site_key import SiteKey


def build_deidentified_reports(
    report_input: ReportInput, due_study: DueStudy, job_ids: Sequence[int], key: SiteKey
) -> tuple[list[Report], Pseudonyms]:
    """Build the de-identified SR and capture, and return them with the pseudonyms that they use.

    `job_ids[i]` is the ID of the job of `report_input.images[i]`.
    """
    earlier_sets = [stored_set.report_set for stored_set in due_study.sets]
    used_pseudonyms = {
        report_set.pseudonyms.patient_id for report_set in earlier_sets if report_set.pseudonyms
    }
    revision = report_input.revision
    pseudonym = derive_pseudonym(revision.header, key, used_pseudonyms)
    generation = sum(report_set.state is ReportSetState.WITHDRAWN for report_set in earlier_sets)

    def deidentify_header(source: Dataset) -> Dataset:
        corrected_header = build_corrected_header(due_study.study, source)
        return build_deidentified_header(corrected_header, key, pseudonym, generation)

    header = deidentify_header(revision.header)
    images = [_deidentify_image(image, deidentify_header) for image in report_input.images]
    deidentified_input = ReportInput(
        study=replace(report_input.study, results=[image.result for image in images]),
        images=images,
        manifest=report_input.manifest,
        revision=replace(
            build_deidentified_revision(header, revision.number, due_study.sets, key),
            uid_seed=key.derive_uid(revision.uid_seed),
        ),
    )
    topograms = [
        (job_id, image.image.source.SOPInstanceUID, image.image.source.SeriesInstanceUID)
        for job_id, image in zip(job_ids, images, strict=True)
        if image.image
    ]
    return (
        [mark_as_deidentified(report) for report in build_reports(deidentified_input)],
        Pseudonyms(pseudonym, header.StudyInstanceUID, header.StudyDate, generation, topograms),
    )


def build_deidentified_revision(
    header: Dataset, number: int, earlier_sets: Sequence[StoredSet], key: SiteKey
) -> Revision:
    """Build revision `number` in the two series of the de-identified study in `header`."""
    sr_series_uid = key.derive_uid(header.StudyInstanceUID, "sr")
    capture_series_uid = key.derive_uid(header.StudyInstanceUID, "sc")
    return Revision(
        header=header,
        number=number,
        earlier_reports=[
            report
            for stored_set in earlier_sets
            for report in stored_set.reports
            if report.series_instance_uid in (sr_series_uid, capture_series_uid)
        ],
        sr_series_uid=sr_series_uid,
        capture_series_uid=capture_series_uid,
        substitute_time=get_substitute_time(header, number),
    )


def get_substitute_time(header: Dataset, revision_number: int) -> datetime:
    """Return midnight of the shifted Study Date plus one second for each revision.

    Content Date and Content Time then order the revisions without disclosing the true time.
    """
    return datetime.strptime(header.StudyDate, "%Y%m%d") + timedelta(seconds=revision_number)


def mark_as_deidentified(report: Report) -> Report:
    """Return `report` with the kind under which its de-identified copy is stored."""
    return replace(report, kind=report.kind.deidentified_kind)


def _deidentify_image(
    image_result: ImageResult, deidentify_header: Callable[[Dataset], Dataset]
) -> ImageResult:
    image = image_result.image
    header = deidentify_header(image.source if image else Dataset())
    result = replace(image_result.result, image_label=report_text.format_source_label(header))
    return ImageResult(result, SourceImage(header, image.topogram) if image else None)
