"""The result of building a data set: what was included, and what was excluded and why."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from toponode_model.datasets.dataset_manifest import Example
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label


@dataclass(frozen=True)
class Exclusion:
    """A patient, a label table row or a file that was not included in a data set."""

    kind: Literal["patient", "row", "file"]
    identifier: str | int  # The Patient ID, the row number or the path.
    reason: str
    # For a patient, the rows or directories that gave the labels. For a row, its IDs. For a file
    # of another examination, its study description.
    sources: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """The contents of a new data set. If `examples` is empty, no data set was written."""

    examples: Sequence[Example]
    exclusions: Sequence[Exclusion]
    other_object_count: int = 0  # DICOM objects that are not CT localizers.
    notes: Sequence[str] = ()

    @property
    def patient_counts(self) -> dict[Label, int]:
        """The number of included patients who have each label."""
        return count_patients({example.patient: example.label for example in self.examples})


def count_patients(labels_by_patient: Mapping[str, Label]) -> dict[Label, int]:
    """Count the patients of the three classes, and those with a polyp of unknown size, if any."""
    return dict.fromkeys(LABELS_BY_CLASS_COUNT[3], 0) | Counter(labels_by_patient.values())
