"""Builds a data set from a directory of a site's own DICOM files."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from toponode_model.datasets.dataset_manifest import (
    MANIFEST_FILE_NAME,
    Example,
    check_output_directory,
    create_images_directory,
    write_dataset,
)
from toponode_model.datasets.localizers import Localizer, LocalizerScan, find_localizers
from toponode_model.datasets.site.label_table import read_label_table
from toponode_model.datasets.site.matching import (
    match_directories,
    match_rows,
    read_class_directories,
)
from toponode_model.datasets.site.selection import find_other_examinations, select_localizers
from toponode_model.datasets.summary import DatasetSummary, Exclusion
from toponode_model.dicom import list_visible_files
from toponode_model.enums import Label
from toponode_model.errors import DatasetError, ImageError
from toponode_model.utils.progress import Progress, ignore_progress
from toponode_model.utils.text import format_count

# De-identifies the file at a path, and returns the pseudonymous Patient ID and the new content.
# It raises ImageError if the file must be excluded.
Deidentifier = Callable[[Path], tuple[str, bytes]]


def import_site(
    source_directory: Path,
    output_directory: Path,
    label_table_path: Path | None = None,
    progress: Progress = ignore_progress,
    *,
    all_studies: bool = False,
    deidentify: Deidentifier | None = None,
) -> DatasetSummary:
    """Copy the labeled CT localizers under `source_directory` into a new data set.

    Without `label_table_path`, the names of the subdirectories are the labels. Studies that are
    described as another examination are excluded unless `all_studies` is set. If no localizer has
    a usable label, nothing is written, and the summary gives the reasons.
    """
    check_output_directory(output_directory)
    if not source_directory.is_dir():
        raise DatasetError(
            f"{source_directory} is not a directory. "
            "Pass the directory that contains the DICOM files."
        )
    # The labels are read before the slow scan of the files, so that their errors appear at once.
    unmatched_rows: list[Exclusion] = []
    if label_table_path:
        label_rows = read_label_table(label_table_path)
        scan = _scan_directory(source_directory, progress, ignored_path=label_table_path)
        assignments, unmatched_rows = match_rows(label_rows, scan.localizers)
    else:
        directory_labels = read_class_directories(source_directory)
        scan = _scan_directory(source_directory, progress)
        assignments = match_directories(source_directory, directory_labels, scan.localizers)
    other_examinations = {} if all_studies else find_other_examinations(scan.localizers)
    selection = select_localizers(
        [localizer for localizer in scan.localizers if localizer not in other_examinations],
        [
            assignment
            for assignment in assignments
            if assignment.localizer not in other_examinations
        ],
    )
    examples, failed_copies = _copy_localizers(
        selection.labels, output_directory, progress, deidentify
    )
    return DatasetSummary(
        examples=examples,
        exclusions=[
            *selection.exclusions,
            *other_examinations.values(),
            *unmatched_rows,
            *scan.unreadable_files,
            *failed_copies,
        ],
        other_object_count=scan.other_object_count,
        notes=selection.notes,
    )


def _scan_directory(
    source_directory: Path, progress: Progress, ignored_path: Path | None = None
) -> LocalizerScan:
    """Find the localizers at any depth. Raise DatasetError if there are only other objects."""
    # Walking each top-level entry separately follows a link to a class's or a patient's directory.
    paths = [
        path
        for entry in sorted(source_directory.glob("[!.]*"))
        for path in list_visible_files(entry)
        if path != ignored_path and path.is_file()
    ]
    scan = find_localizers(paths, progress)
    if not scan.localizers and not scan.unreadable_files:
        raise DatasetError(
            f"{source_directory} contains no CT localizer, and "
            f"{format_count(scan.other_object_count, 'other DICOM object')}. "
            "Export the studies with their topogram (scout) series."
        )
    return scan


def _copy_localizers(
    labels: Mapping[Localizer, Label],
    output_directory: Path,
    progress: Progress,
    deidentify: Deidentifier | None,
) -> tuple[list[Example], list[Exclusion]]:
    """Write the data set, readable only by its owner. Return its examples and the failed files."""
    if not labels:
        return [], []
    examples_by_path = {}
    exclusions = []
    with create_images_directory(output_directory, mode=0o700) as images_directory:
        for done_count, (localizer, label) in enumerate(labels.items(), 1):
            progress("Copying topograms", done_count, len(labels))
            try:
                if deidentify:
                    patient_id, content = deidentify(localizer.path)
                else:
                    patient_id, content = localizer.patient_key, localizer.path.read_bytes()
            except ImageError as error:
                exclusions.append(Exclusion("file", str(localizer.path), str(error)))
                continue
            path = images_directory / f"{hashlib.sha256(content).hexdigest()[:24]}.dcm"
            path.touch(0o600)
            path.write_bytes(content)
            examples_by_path[path] = Example(patient_id, path, localizer.view, label)
        examples = list(examples_by_path.values())
        if not examples:
            images_directory.rmdir()
            return [], exclusions
        if deidentify:
            # The order of the source files could reveal the alphabetical order of patients' names.
            examples.sort(key=lambda example: example.file)
        write_dataset(output_directory, examples)
    (output_directory / MANIFEST_FILE_NAME).chmod(0o600)
    return examples, exclusions
