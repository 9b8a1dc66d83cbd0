"""Decodes the images of jobs, and caches them for reuse when the study's reports are built."""

from functools import lru_cache

from toponode.reports.report_input import SourceImage
from toponode_db.database import Database
from toponode_db.queue import job_queries
from toponode_model.dicom import read_dicom
from toponode_model.errors import ImageError
from toponode_model.topogram import read_topogram


class ImageCache:
    """A cache of the `capacity` most recently used images, by job ID."""

    def __init__(self, database: Database, capacity: int) -> None:
        self._database = database
        self._load_cached = lru_cache(capacity)(self._decode_image)

    def load_image(self, job_id: int) -> SourceImage:
        """Return the job's decoded image. Raise ImageError if it is removed or unreadable."""
        return self._load_cached(job_id)

    def _decode_image(self, job_id: int) -> SourceImage:
        image_bytes = job_queries.load_job_image(self._database, job_id)
        if not image_bytes:
            raise ImageError("Retention has removed the image. Send it again.")
        source = read_dicom(image_bytes)
        topogram = read_topogram(source)
        del source.PixelData  # `topogram` has the pixels.
        return SourceImage(source, topogram)
