"""Downloads and reads the three label sheets of CT COLONOGRAPHY, which each list one class."""

from collections import defaultdict
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from toponode_model.datasets.labels import ParsedLabel, Unresolved, combine_labels
from toponode_model.datasets.table import TableLayout, read_table
from toponode_model.enums import Label
from toponode_model.errors import DatasetError

BASE_URL = "https://www.cancerimagingarchive.net/wp-content/uploads/"
LABELS_BY_SHEET_NAME = {
    "TCIA-CTC-no-polyp-found.xls": Label.NONE,
    "TCIA-CTC-6-to-9-mm-polyps.xls": Label.SMALL,
    "TCIA-CTC-large-10-mm-polyps.xls": Label.LARGE,
}

_TIMEOUT_SECONDS = 30
_REMEDY = (
    "Save the three label sheets from the CT COLONOGRAPHY page of The Cancer Imaging Archive "
    "in one directory, and pass it as --labels DIR."
)
_LAYOUT = TableLayout(
    {"patient": {"tciapatientid", "tcianumber", "patientid"}},
    required_groups=[["patient"]],
    remedy=_REMEDY,
)
_SHEET_CONFLICT = Unresolved("The patient is on both the no-polyp sheet and a polyp sheet.")


def has_label_sheets(directory: Path) -> bool:
    """Return True if `directory` contains all three sheets."""
    return all(_find_sheet(directory, sheet_name) for sheet_name in LABELS_BY_SHEET_NAME)


def _find_sheet(directory: Path, sheet_name: str) -> Path | None:
    """Find the sheet in its published format, or converted to XLSX or CSV."""
    paths = ((directory / sheet_name).with_suffix(suffix) for suffix in (".xls", ".xlsx", ".csv"))
    return next((path for path in paths if path.is_file()), None)


def read_label_sheets(directory: Path) -> dict[str, ParsedLabel]:
    """Return the label of each listed patient. A patient on both polyp sheets is labeled large."""
    listed_labels = defaultdict(list)
    for sheet_name, sheet_label in LABELS_BY_SHEET_NAME.items():
        sheet_path = _find_sheet(directory, sheet_name)
        if sheet_path is None:
            raise DatasetError(f"{directory} has no {sheet_name}. {_REMEDY}")
        for row in read_table(sheet_path, _LAYOUT):
            listed_labels[row.cells["patient"]].append(sheet_label)
    labels_by_patient: dict[str, ParsedLabel] = {}
    for patient_id, labels in listed_labels.items():
        label = combine_labels(labels)
        labels_by_patient[patient_id] = _SHEET_CONFLICT if isinstance(label, Unresolved) else label
    return labels_by_patient


def download_label_sheets(directory: Path) -> None:
    """Download the three sheets into `directory`, and check that each is a label sheet."""
    for sheet_name in LABELS_BY_SHEET_NAME:
        url = BASE_URL + sheet_name
        request = Request(url, headers={"User-Agent": "toponode"})
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            raise DatasetError(f"{url} cannot be downloaded ({error}). {_REMEDY}") from error
        (directory / sheet_name).write_bytes(content)
        try:
            read_table(directory / sheet_name, _LAYOUT)
        except DatasetError as error:
            raise DatasetError(
                f"The response from {url} is not a label sheet. {_REMEDY}"
            ) from error
