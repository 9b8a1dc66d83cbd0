"""Downloads series with idc-index, and verifies each, because idc-index only logs its failures."""

import logging
import shutil
from collections.abc import Sequence
from http.client import HTTPException
from itertools import batched
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from idc_index import index as idc

from toponode_model.datasets.public.index import Series, sum_series_bytes
from toponode_model.dicom import get_text, list_visible_files, read_dicom
from toponode_model.errors import DatasetError, ImageError
from toponode_model.utils.progress import Progress

_CONCURRENT_SERIES_COUNT = 16
_MAX_ATTEMPT_COUNT = 2
_CONNECT_TIMEOUT_SECONDS = 30
_BYTES_PER_MB = 10**6
_RESUME_HINT = "Repeat the command to resume: complete series are not downloaded again."


def download_series(
    all_series: Sequence[Series], images_directory: Path, progress: Progress
) -> None:
    """Download each series into a directory named by its UID, unless it is already complete.

    Raise DatasetError if a series is still incomplete afterwards.
    """
    missing_series = [
        series for series in all_series if _find_index_mismatch(series, images_directory)
    ]
    if not missing_series:
        return
    total_bytes = sum_series_bytes(all_series)
    remaining_bytes = sum_series_bytes(missing_series)
    _check_free_space(images_directory, remaining_bytes)
    _check_archive_reachable()
    client = _create_client(missing_series)
    total_mb = total_bytes // _BYTES_PER_MB
    failures: dict[Series, str] = {}
    for batch in batched(missing_series, _CONCURRENT_SERIES_COUNT, strict=False):
        progress("Downloading (MB)", (total_bytes - remaining_bytes) // _BYTES_PER_MB, total_mb)
        batch_failures = _download_batch(client, batch, images_directory)
        failures |= batch_failures
        if len(batch_failures) == len(batch):
            break  # The connection has failed, so the remaining batches would fail too.
        remaining_bytes -= sum_series_bytes(
            series for series in batch if series not in batch_failures
        )
    if failures:
        failed_series, mismatch = next(iter(failures.items()))
        raise DatasetError(
            f"The download is incomplete: series {failed_series.uid} {mismatch}. {_RESUME_HINT} "
            "If the same series fails again, update the index with `pip install -U idc-index`."
        )
    progress("Downloading (MB)", total_mb, total_mb)


def _find_index_mismatch(series: Series, images_directory: Path) -> str | None:
    """Describe how the files of `series` differ from the index, or return None if they match."""
    series_directory = images_directory / series.uid
    paths = list_visible_files(series_directory) if series_directory.is_dir() else []
    if len(paths) != series.instance_count:
        return f"has {len(paths)} of its {series.instance_count} files"
    size_bytes = sum(path.stat().st_size for path in paths)
    if size_bytes != series.size_bytes:
        return f"has {size_bytes} bytes instead of {series.size_bytes}"
    try:
        headers = [read_dicom(path, pixels=False) for path in paths]
    except ImageError:
        return "has a file that is not DICOM"
    header_ids = {
        (get_text(header, "PatientID"), get_text(header, "SeriesInstanceUID")) for header in headers
    }
    if header_ids != {(series.patient_id, series.uid)}:
        return "has a file of another series"
    return None


def _check_free_space(images_directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(images_directory).free
    if required_bytes > free_bytes:
        raise DatasetError(
            f"The download needs {required_bytes / _BYTES_PER_MB:.0f} MB, but "
            f"{images_directory} has only {free_bytes / _BYTES_PER_MB:.0f} MB free. "
            "Free some space, or choose another --out."
        )


def _check_archive_reachable() -> None:
    """Fail early, because idc-index retries an unreachable host for minutes and gives no reason."""
    try:
        request = Request(idc.aws_endpoint_url, method="HEAD")
        urlopen(request, timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except HTTPError as error_response:
        error_response.close()  # Any HTTP status shows that the host is reachable.
    except (OSError, HTTPException) as error:
        raise DatasetError(
            f"The archive at {idc.aws_endpoint_url} cannot be reached ({error}). "
            f"Check the connection, and set HTTPS_PROXY if your site has a proxy. {_RESUME_HINT}"
        ) from error


def _create_client(missing_series: Sequence[Series]) -> idc.IDCClient:
    idc.logger.setLevel(logging.CRITICAL)
    client = idc.IDCClient()
    # Each download searches the client's whole index, so reduce the index to the required series.
    series_uids = [series.uid for series in missing_series]
    client.index = client.index[client.index["SeriesInstanceUID"].isin(series_uids)]
    return client


def _download_batch(
    client: idc.IDCClient, batch: Sequence[Series], images_directory: Path
) -> dict[Series, str]:
    """Download `batch` with retries. Return the mismatch of each series that still fails."""
    pending_series = batch
    for _ in range(_MAX_ATTEMPT_COUNT):
        for series in pending_series:
            shutil.rmtree(images_directory / series.uid, ignore_errors=True)
        client.download_from_selection(
            str(images_directory),
            seriesInstanceUID=[series.uid for series in pending_series],
            dirTemplate="%SeriesInstanceUID",
            show_progress_bar=False,
        )
        failures = {
            series: mismatch
            for series in pending_series
            if (mismatch := _find_index_mismatch(series, images_directory))
        }
        if not failures:
            break
        pending_series = list(failures)
    return failures
