"""Selects the series to download: the short series of labeled patients.

The index has no Image Type, and series descriptions miss some topograms. A topogram series has few
images, so every short series is downloaded, and its files are checked afterwards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toponode_model.datasets.labels import ParsedLabel, Unresolved
from toponode_model.datasets.public.index import TCGA_COAD_COLLECTION, Series, sum_series_bytes
from toponode_model.datasets.summary import Exclusion, count_patients
from toponode_model.dicom import MAX_TOPOGRAMS_PER_SERIES
from toponode_model.enums import Label

_UNLABELED = Unresolved(
    "The patient is on no label sheet, and an unlabeled patient does not count as negative."
)
_NOT_INDEXED_REASON = "The patient is on a label sheet, but not in the collection."
_NO_SHORT_SERIES_REASON = (
    "The patient has no series that could be a topogram, "
    f"with at most {MAX_TOPOGRAMS_PER_SERIES} images."
)


@dataclass(frozen=True)
class DownloadPlan:
    """The series to download, their patients' labels, and the patients who are excluded."""

    series: Sequence[Series]
    labels: Mapping[str, Label]  # By Patient ID.
    exclusions: Sequence[Exclusion]

    @property
    def patient_counts(self) -> dict[Label, int]:
        """The number of included patients who have each label."""
        return count_patients(self.labels)

    @property
    def image_count(self) -> int:
        """The number of files to download."""
        return sum(series.instance_count for series in self.series)

    @property
    def size_bytes(self) -> int:
        """The total size of the files to download."""
        return sum_series_bytes(self.series)


def build_download_plan(
    indexed_series: Sequence[Series], sheet_labels: Mapping[str, ParsedLabel]
) -> DownloadPlan:
    """Select the short series among `indexed_series` whose patients have a usable label."""
    # The paper counts every cancer patient of TCGA-COAD as having a large polyp.
    parsed_labels: dict[str, ParsedLabel] = {
        series.patient_id: Label.LARGE
        for series in indexed_series
        if series.collection_id == TCGA_COAD_COLLECTION
    }
    parsed_labels.update(sheet_labels)
    short_series = [
        series for series in indexed_series if series.instance_count <= MAX_TOPOGRAMS_PER_SERIES
    ]
    indexed_patient_ids = {series.patient_id for series in indexed_series}
    patient_ids_with_short_series = {series.patient_id for series in short_series}
    labels = {}
    exclusions = []
    for patient_id in sorted(indexed_patient_ids | parsed_labels.keys()):
        label = parsed_labels.get(patient_id, _UNLABELED)
        if isinstance(label, Unresolved):
            exclusions.append(Exclusion("patient", patient_id, label.reason))
        elif patient_id not in indexed_patient_ids:
            exclusions.append(Exclusion("patient", patient_id, _NOT_INDEXED_REASON))
        elif patient_id not in patient_ids_with_short_series:
            exclusions.append(Exclusion("patient", patient_id, _NO_SHORT_SERIES_REASON))
        else:
            labels[patient_id] = label
    selected_series = [series for series in short_series if series.patient_id in labels]
    return DownloadPlan(selected_series, labels, exclusions)
