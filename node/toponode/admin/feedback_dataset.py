"""Builds a training data set from the topograms on which readers have given feedback."""

import tempfile
from pathlib import Path

from toponode.admin.audited_queries import AuditedQueries
from toponode.admin.exports import iter_feedback_csv
from toponode.errors import NodeError
from toponode_db.queue import job_queries
from toponode_model.datasets.site.importer import Deidentifier, import_site
from toponode_model.datasets.summary import DatasetSummary
from toponode_model.utils.progress import Progress


def import_feedback(
    queries: AuditedQueries,
    output_directory: Path,
    progress: Progress,
    deidentify: Deidentifier | None,
) -> DatasetSummary:
    """Import the labeled topograms into a new data set in `output_directory`.

    If retention has removed a study's images, the summary lists its label as unmatched.
    """
    labeled_jobs = queries.load_feedback()
    if not labeled_jobs:
        raise NodeError(
            "There is no feedback yet. Record some in the console, or with `toponode feedback add`."
        )
    job_ids = [job_id for job_id, _ in labeled_jobs]
    queries.record_access("exported", "topograms", job_ids)
    # The temporary files contain patient data, so they stay in the private data directory.
    data_directory = queries.database.data_directory
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory) as temporary_directory:
        image_directory = Path(temporary_directory, "images")
        image_directory.mkdir()
        for job_id in job_ids:
            if dicom_file := job_queries.load_job_image(queries.database, job_id):
                (image_directory / f"job-{job_id}.dcm").write_bytes(dicom_file)
        label_table_path = Path(temporary_directory, "feedback.csv")
        label_table_path.write_text("".join(iter_feedback_csv(labeled_jobs)), "utf-8")
        return import_site(
            image_directory,
            output_directory,
            label_table_path,
            progress,
            all_studies=True,
            deidentify=deidentify,
        )
