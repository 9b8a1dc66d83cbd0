"""Reads and writes a data set: a directory of DICOM files with a manifest, `manifest.csv`."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from toponode_model.datasets.labels import LABEL_SYNTAX_HINT, parse_label
from toponode_model.datasets.table import Row, TableLayout, is_rounded_id, read_table
from toponode_model.enums import Label, View
from toponode_model.errors import DatasetError
from toponode_model.utils.csv_writer import write_csv
from toponode_model.utils.files import replace_atomically

MANIFEST_FILE_NAME = "manifest.csv"
IMAGES_DIRECTORY_NAME = "images"

_COLUMNS = ("patient", "file", "view", "label")
_LAYOUT = TableLayout(
    {"patient": {"patientid"}, "file": {"filename", "path"}, "view": (), "label": {"class"}},
    required_groups=[[column] for column in _COLUMNS],
    remedy=f"Give the columns the headings {', '.join(_COLUMNS)}.",
)


@dataclass(frozen=True)
class Example:
    """One row of a manifest: a topogram file with its patient's ID and label."""

    patient: str
    file: Path
    view: View
    label: Label


def check_output_directory(directory: Path) -> None:
    """Raise DatasetError unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise DatasetError(
            f"{directory} already exists and is not an empty directory. "
            "Choose another --out, or remove it."
        )


@contextmanager
def create_images_directory(dataset_directory: Path, *, mode: int | None = None) -> Iterator[Path]:
    """Create and yield the images directory of a new data set.

    `mode` sets the permissions of both directories. If the block raises, the images are deleted,
    so that the command can be repeated with the same `dataset_directory`.
    """
    check_output_directory(dataset_directory)
    images_directory = dataset_directory / IMAGES_DIRECTORY_NAME
    images_directory.mkdir(parents=True)
    if mode is not None:
        dataset_directory.chmod(mode)
        images_directory.chmod(mode)
    try:
        yield images_directory
    except BaseException:
        shutil.rmtree(images_directory, ignore_errors=True)
        raise


def write_dataset(directory: Path, examples: Iterable[Example]) -> None:
    """Write the manifest that lists `examples`, whose files must be under `directory`.

    The write is atomic, so a directory that has a manifest contains a complete data set.
    """
    rows = [
        (
            example.patient,
            example.file.relative_to(directory).as_posix(),
            example.view,
            example.label,
        )
        for example in examples
    ]
    with replace_atomically(directory / MANIFEST_FILE_NAME) as temporary_path:
        write_csv(temporary_path, _COLUMNS, rows)


def read_dataset(directory: Path) -> list[Example]:
    """Read the manifest in `directory`, and return at least one example.

    Raise DatasetError unless each file exists and is listed once, and each patient has one label.
    """
    manifest_path = directory / MANIFEST_FILE_NAME
    if not manifest_path.is_file():
        raise DatasetError(
            f"{directory} is not a data set: it has no {MANIFEST_FILE_NAME}. "
            "Create a data set with `toponode dataset`."
        )
    examples = []
    first_row_by_file: dict[Path, int] = {}
    first_row_and_label_by_patient: dict[str, tuple[int, Label]] = {}
    for row in read_table(manifest_path, _LAYOUT):
        location = f"{manifest_path}, row {row.number}"
        example = _parse_example(directory, row, location)
        first_row_number = first_row_by_file.setdefault(example.file, row.number)
        if first_row_number != row.number:
            raise DatasetError(
                f"{location}: row {first_row_number} lists the same file. Remove one of the rows."
            )
        first_row_number, first_label = first_row_and_label_by_patient.setdefault(
            example.patient, (row.number, example.label)
        )
        if first_label is not example.label:
            raise DatasetError(
                f"{location}: patient {example.patient!r} is labeled {example.label} here and "
                f"{first_label} in row {first_row_number}. Give each patient one label."
            )
        examples.append(example)
    if not examples:
        raise DatasetError(f"{manifest_path} lists no images. Add a row for each topogram.")
    return examples


def _parse_example(directory: Path, row: Row, location: str) -> Example:
    """Validate one row of a manifest. Each error message starts with `location`."""
    for column in _COLUMNS:
        if not row.cells[column]:
            raise DatasetError(f"{location}: the {column} is blank. Fill it in, or remove the row.")
    patient_id, relative_path, view_text, label_text = (row.cells[column] for column in _COLUMNS)
    if is_rounded_id(patient_id):
        raise DatasetError(
            f"{location}: a spreadsheet has rounded the patient ID to {patient_id!r}. "
            "Restore the IDs in a column that is formatted as text."
        )
    label = parse_label(label_text)
    if not isinstance(label, Label):
        raise DatasetError(
            f"{location}: the label {label_text!r} is not a class. {LABEL_SYNTAX_HINT}"
        )
    if view_text.lower() not in set(View):
        raise DatasetError(
            f"{location}: the view {view_text!r} is not valid. Write one of {', '.join(View)}."
        )
    path = directory / relative_path.replace("\\", "/")
    if not path.is_file():
        raise DatasetError(
            f"{location}: there is no file {relative_path!r}. "
            f"Write its path relative to {directory}, or remove the row."
        )
    return Example(patient_id, path, View(view_text.lower()), label)
