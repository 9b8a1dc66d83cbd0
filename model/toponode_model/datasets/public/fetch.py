"""Builds a data set from the public collections, and resumes an interrupted download."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from toponode_model.datasets.dataset_manifest import (
    IMAGES_DIRECTORY_NAME,
    MANIFEST_FILE_NAME,
    Example,
    check_output_directory,
    read_dataset,
    write_dataset,
)
from toponode_model.datasets.localizers import find_localizers
from toponode_model.datasets.public.attribution import ATTRIBUTION_FILE_NAME, format_attribution
from toponode_model.datasets.public.download import download_series
from toponode_model.datasets.public.index import (
    COLONOGRAPHY_COLLECTION,
    TCGA_COAD_COLLECTION,
    list_series,
)
from toponode_model.datasets.public.label_sheets import (
    download_label_sheets,
    has_label_sheets,
    read_label_sheets,
)
from toponode_model.datasets.public.plan import DownloadPlan, build_download_plan
from toponode_model.datasets.summary import DatasetSummary, Exclusion
from toponode_model.dicom import list_visible_files
from toponode_model.errors import DatasetError
from toponode_model.utils.progress import Progress, ignore_progress

# This file marks a directory that an earlier fetch created, in which a download may resume.
_RESUME_MARKER_FILE_NAME = ".toponode-fetch"
_SHEET_CACHE_DIRECTORY_NAME = "labels"
_NO_TOPOGRAM_REASON = "None of the patient's downloaded series contains a usable topogram."


def plan_fetch(
    output_directory: Path, sheets_directory: Path | None = None, *, include_tcga_coad: bool = False
) -> DownloadPlan:
    """Return what `fetch_dataset` would download, without leaving any file on disk."""
    with _open_label_sheets(output_directory, sheets_directory) as available_sheets_directory:
        return _build_plan(available_sheets_directory, include_tcga_coad=include_tcga_coad)


def fetch_dataset(
    output_directory: Path,
    sheets_directory: Path | None = None,
    *,
    include_tcga_coad: bool = False,
    progress: Progress = ignore_progress,
) -> DatasetSummary:
    """Download the labeled topograms of CT COLONOGRAPHY, and write the data set's manifest.

    The label sheets are downloaded too, unless `sheets_directory` contains them.
    """
    marker_path = output_directory / _RESUME_MARKER_FILE_NAME
    cache_directory = output_directory / _SHEET_CACHE_DIRECTORY_NAME
    if not marker_path.exists():
        check_output_directory(output_directory)
    with _open_label_sheets(output_directory, sheets_directory) as available_sheets_directory:
        plan = _build_plan(available_sheets_directory, include_tcga_coad=include_tcga_coad)
        output_directory.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
        were_sheets_downloaded = available_sheets_directory not in (
            sheets_directory,
            cache_directory,
        )
        if were_sheets_downloaded:
            shutil.copytree(available_sheets_directory, cache_directory, dirs_exist_ok=True)
    images_directory = output_directory / IMAGES_DIRECTORY_NAME
    images_directory.mkdir(exist_ok=True)
    download_series(plan.series, images_directory, progress)
    summary = _collect_topograms(plan, images_directory, progress)
    if summary.examples:
        _check_existing_manifest(output_directory, summary.examples)
        attribution = format_attribution({series.collection_id for series in plan.series})
        (output_directory / ATTRIBUTION_FILE_NAME).write_text(attribution, encoding="utf-8")
        write_dataset(output_directory, summary.examples)
    return summary


@contextmanager
def _open_label_sheets(output_directory: Path, sheets_directory: Path | None) -> Iterator[Path]:
    """Yield `sheets_directory`, or else an earlier run's cache, or else a temporary download."""
    cache_directory = output_directory / _SHEET_CACHE_DIRECTORY_NAME
    if sheets_directory:
        yield sheets_directory
    elif has_label_sheets(cache_directory):
        yield cache_directory
    else:
        with TemporaryDirectory() as temporary_directory:
            download_label_sheets(Path(temporary_directory))
            yield Path(temporary_directory)


def _build_plan(sheets_directory: Path, *, include_tcga_coad: bool) -> DownloadPlan:
    sheet_labels = read_label_sheets(sheets_directory)
    collection_ids = [COLONOGRAPHY_COLLECTION]
    if include_tcga_coad:
        collection_ids.append(TCGA_COAD_COLLECTION)
    return build_download_plan(list_series(collection_ids), sheet_labels)


def _collect_topograms(
    plan: DownloadPlan, images_directory: Path, progress: Progress
) -> DatasetSummary:
    """Select the downloaded files whose Image Type is LOCALIZER, and label them."""
    paths = [
        path for series in plan.series for path in list_visible_files(images_directory / series.uid)
    ]
    scan = find_localizers(paths, progress)
    examples = [
        Example(
            localizer.patient_key,
            localizer.path,
            localizer.view,
            plan.labels[localizer.patient_key],
        )
        for localizer in scan.localizers
    ]
    patients_without_topogram = [
        Exclusion("patient", patient_id, _NO_TOPOGRAM_REASON)
        for patient_id in sorted(plan.labels.keys() - {example.patient for example in examples})
    ]
    return DatasetSummary(
        examples=examples,
        exclusions=[*plan.exclusions, *patients_without_topogram, *scan.unreadable_files],
        other_object_count=scan.other_object_count,
    )


def _check_existing_manifest(output_directory: Path, examples: Sequence[Example]) -> None:
    """Raise DatasetError if writing `examples` would change an existing manifest."""
    manifest_path = output_directory / MANIFEST_FILE_NAME
    if manifest_path.exists() and set(read_dataset(output_directory)) != set(examples):
        raise DatasetError(
            f"{manifest_path} was edited, or was created with other options, so it was not "
            "replaced. To replace it, delete it and repeat the command; the images are kept."
        )
