"""Assigns labels to localizers, from the rows of a table or from the names of directories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from toponode_model.datasets.labels import ParsedLabel, Unresolved, is_numeric_code, parse_label
from toponode_model.datasets.localizers import Localizer
from toponode_model.datasets.site.identifiers import IdResolver
from toponode_model.datasets.site.label_table import KeyColumn, LabelRow
from toponode_model.datasets.summary import Exclusion
from toponode_model.enums import Label
from toponode_model.errors import DatasetError

_DIRECTORY_REMEDY = (
    "Pass --labels TABLE, or name the directories none, small and large (or none and polyp)."
)


@dataclass(frozen=True)
class LabelAssignment:
    """The label that one row or one directory gives to one localizer."""

    localizer: Localizer
    label: ParsedLabel
    source: str  # Names the row or the directory in messages, such as "row 7".


def match_rows(
    label_rows: Sequence[LabelRow], localizers: Sequence[Localizer]
) -> tuple[list[LabelAssignment], list[Exclusion]]:
    """Return the assignments that `label_rows` make, and the rows that match no localizer."""
    localizer_index = _LocalizerIndex(label_rows, localizers)
    assignments: list[LabelAssignment] = []
    unmatched_rows = []
    for row in label_rows:
        matches = localizer_index.find_localizers(row)
        if isinstance(matches, Unresolved):
            unmatched_rows.append(
                Exclusion("row", row.number, matches.reason, list(row.ids.values()))
            )
        elif row.label:
            source = f"row {row.number}"
            assignments.extend(
                LabelAssignment(localizer, row.label, source) for localizer in matches
            )
    return assignments, unmatched_rows


class _LocalizerIndex:
    """Finds localizers by the IDs in the rows of one label table."""

    def __init__(self, label_rows: Sequence[LabelRow], localizers: Sequence[Localizer]) -> None:
        self._localizers_by_id = {
            column: _group_localizers(localizers, column) for column in KeyColumn
        }
        table_ids = {
            column: [row.ids[column] for row in label_rows if column in row.ids]
            for column in KeyColumn
        }
        self._id_resolvers = {
            column: IdResolver(column, self._localizers_by_id[column], table_ids[column])
            for column in KeyColumn
        }
        # If the images were anonymized, none of the table's Patient IDs occurs in them. A row's
        # Patient ID then cannot confirm its more specific ID.
        patient_id_resolver = self._id_resolvers[KeyColumn.PATIENT_ID]
        self._has_matching_patient_ids = any(
            isinstance(patient_id_resolver.resolve_id(table_id), str)
            for table_id in table_ids[KeyColumn.PATIENT_ID]
        )

    def find_localizers(self, row: LabelRow) -> list[Localizer] | Unresolved:
        """Return the localizers that `row` identifies, or the reason why there are none."""
        if not row.ids:
            return Unresolved("The row identifies no patient or study. Fill in an ID.")
        column = self._choose_key_column(row)
        image_id = self._id_resolvers[column].resolve_id(row.ids[column])
        if isinstance(image_id, Unresolved):
            return image_id
        localizers = self._localizers_by_id[column][image_id]
        if column is not KeyColumn.PATIENT_ID:
            localizers = self._filter_by_patient_id(localizers, row)
        if not localizers:
            return Unresolved(
                f"The {column} belongs to another patient in the images. Correct the row."
            )
        if len({localizer.patient_id for localizer in localizers if localizer.patient_id}) > 1:
            return Unresolved(f"Several patients have this {column}. Add a 'patient ID' column.")
        return localizers

    def _choose_key_column(self, row: LabelRow) -> KeyColumn:
        """Return the row's most specific column, skipping any that is blank in all images."""
        for column in row.ids:
            if self._localizers_by_id[column]:
                return column
        return next(iter(row.ids))

    def _filter_by_patient_id(self, localizers: list[Localizer], row: LabelRow) -> list[Localizer]:
        """Remove the localizers whose Patient ID contradicts the one in `row`."""
        if not self._has_matching_patient_ids or KeyColumn.PATIENT_ID not in row.ids:
            return localizers
        patient_id = self._id_resolvers[KeyColumn.PATIENT_ID].resolve_id(
            row.ids[KeyColumn.PATIENT_ID]
        )
        return [localizer for localizer in localizers if localizer.patient_id in (patient_id, "")]


def _group_localizers(
    localizers: Sequence[Localizer], column: KeyColumn
) -> dict[str, list[Localizer]]:
    """Group `localizers` by their ID for `column`, omitting those in which that ID is blank."""
    groups = defaultdict(list)
    for localizer in localizers:
        ids = {
            KeyColumn.STUDY_UID: localizer.study_uid,
            KeyColumn.ACCESSION_NUMBER: localizer.accession_number,
            KeyColumn.PATIENT_ID: localizer.patient_id,
        }
        if ids[column]:
            groups[ids[column]].append(localizer)
    return groups


def read_class_directories(source_directory: Path) -> dict[Path, ParsedLabel]:
    """Parse the name of each subdirectory of `source_directory` as a label.

    Raise DatasetError if no name is a class, or if a name is an ambiguous number.
    """
    directories = sorted(path for path in source_directory.glob("[!.]*") if path.is_dir())
    labels = {}
    for directory in directories:
        if is_numeric_code(directory.name):
            raise DatasetError(
                f"The directory name {directory.name!r} in {source_directory} is not a class. "
                f"{_DIRECTORY_REMEDY}"
            )
        if label := parse_label(directory.name):
            labels[directory] = label
    if not any(isinstance(label, Label) for label in labels.values()):
        raise DatasetError(
            f"No directory in {source_directory} is named after a class. {_DIRECTORY_REMEDY}"
        )
    return labels


def match_directories(
    source_directory: Path,
    directory_labels: Mapping[Path, ParsedLabel],
    localizers: Sequence[Localizer],
) -> list[LabelAssignment]:
    """Assign to each localizer the label of the top-level directory that contains it."""
    assignments = []
    for localizer in localizers:
        directory_name = localizer.path.relative_to(source_directory).parts[0]
        if label := directory_labels.get(source_directory / directory_name):
            assignments.append(LabelAssignment(localizer, label, f"directory {directory_name}"))
    return assignments
