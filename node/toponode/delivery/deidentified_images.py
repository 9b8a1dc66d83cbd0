"""Builds the de-identified topograms that are sent before a de-identified report."""

from collections.abc import Iterator

from toponode_db.database import Database
from toponode_db.queue import job_queries
from toponode_db.records import Report
from toponode_db.site_key import get_or_create_site_key
from toponode_model.dicom import read_dicom


def iter_deidentified_topograms(database: Database, set_id: int) -> Iterator[Report]:
    """Yield a de-identified copy of each still-stored topogram of the report set `set_id`.

    The copies use the set's stored pseudonyms, so that the copies match the set's reports.
    """
    # Only a node with a de-identifying destination needs these modules.
    from toponode.reports.deidentified.header import build_deidentified_header
    from toponode.reports.deidentified.topogram import build_deidentified_topogram
    from toponode.study_attributes import build_corrected_header

    with database.read() as connection:
        report_set = job_queries.load_report_set(connection, set_id)
        if report_set is None or report_set.pseudonyms is None:  # The patient has been erased.
            return
        pseudonyms = report_set.pseudonyms
        jobs = job_queries.load_jobs(connection, [job_id for job_id, *_ in pseudonyms.topograms])
    key = get_or_create_site_key(database)
    for job in jobs:
        if image_bytes := job_queries.load_job_image(database, job.id):
            source = read_dicom(image_bytes)
            header = build_deidentified_header(
                build_corrected_header(job.study, source),
                key,
                pseudonyms.patient_id,
                pseudonyms.generation,
            )
            yield build_deidentified_topogram(source, header)
