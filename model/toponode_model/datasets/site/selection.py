"""Selects the localizers for a data set: those of patients who have one unambiguous label."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from toponode_model.colonography import is_unnamed
from toponode_model.datasets.labels import ParsedLabel, Unresolved, combine_labels
from toponode_model.datasets.localizers import Localizer
from toponode_model.datasets.site.matching import LabelAssignment
from toponode_model.datasets.summary import Exclusion
from toponode_model.enums import Label

_UNLABELED_REASON = "There is no label, and an unlabeled study does not count as negative."
_DUPLICATE_REASON = "The file is a duplicate of another file."
_OTHER_EXAMINATION_REASON = (
    "The study is described as another examination. To include it, pass --all-studies."
)


@dataclass
class Selection:
    """The localizers to copy with their labels, and what to report about the selection."""

    labels: dict[Localizer, Label] = field(default_factory=dict)
    exclusions: list[Exclusion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_other_examinations(localizers: Sequence[Localizer]) -> dict[Localizer, Exclusion]:
    """Return the localizers whose study is evidently not a colonography.

    Without this filter, a patient's label would also apply to a chest scan of that patient.
    """
    colonography_uids_by_patient: dict[str, set[str]] = defaultdict(set)
    for localizer in localizers:
        if localizer.description.is_colonography():
            colonography_uids_by_patient[localizer.patient_key].add(localizer.study_uid)
    exclusions = {}
    for localizer in localizers:
        if _is_other_examination(localizer, colonography_uids_by_patient[localizer.patient_key]):
            descriptions = [text for text in localizer.description.study if text]
            exclusions[localizer] = Exclusion(
                "file", str(localizer.path), _OTHER_EXAMINATION_REASON, descriptions[:1]
            )
    return exclusions


def _is_other_examination(localizer: Localizer, colonography_study_uids: set[str]) -> bool:
    """Classify `localizer`, given the UIDs of its patient's recognized colonographies."""
    if localizer.study_uid and localizer.study_uid in colonography_study_uids:
        return False
    description = localizer.description
    if description.names_another_examination:
        return True
    # Some sites order a colonography as "CT abdomen". Such a description is therefore accepted,
    # unless the patient has another study that is recognized as the colonography.
    if not colonography_study_uids or is_unnamed(description.study):
        return False
    return not description.is_colonography()


def select_localizers(
    localizers: Sequence[Localizer], assignments: Sequence[LabelAssignment]
) -> Selection:
    """Resolve each patient's label from `assignments`, and select the labeled localizers."""
    localizers_by_patient = defaultdict(list)
    for localizer in localizers:
        localizers_by_patient[localizer.patient_key].append(localizer)
    assignments_by_patient = defaultdict(list)
    for assignment in assignments:
        assignments_by_patient[assignment.localizer.patient_key].append(assignment)
    selection = Selection()
    for patient_key, patient_localizers in localizers_by_patient.items():
        patient_assignments = assignments_by_patient[patient_key]
        label = _resolve_patient_label(patient_assignments)
        if isinstance(label, Unresolved):
            sources = _get_sources(patient_assignments)
            selection.exclusions.append(Exclusion("patient", patient_key, label.reason, sources))
        else:
            _add_patient_localizers(selection, patient_localizers, patient_assignments, label)
            selection.notes += _build_patient_notes(
                patient_localizers[0], patient_assignments, label
            )
    return selection


def _resolve_patient_label(assignments: Sequence[LabelAssignment]) -> ParsedLabel:
    """Return the label on which all labeled studies of one patient agree."""
    if not assignments:
        return Unresolved(_UNLABELED_REASON)
    issuers = {assignment.localizer.issuer for assignment in assignments} - {""}
    if len(issuers) > 1:
        return Unresolved("Several issuers use this Patient ID. Give each person a unique ID.")
    labels_by_study = defaultdict(list)
    for assignment in assignments:
        labels_by_study[assignment.localizer.study_uid].append(assignment.label)
    study_labels = {combine_labels(labels) for labels in labels_by_study.values()}
    if len(study_labels) > 1:
        return Unresolved(
            "The labels of the patient's studies conflict. Label only one of the studies."
        )
    return study_labels.pop()


def _add_patient_localizers(
    selection: Selection,
    localizers: Sequence[Localizer],
    assignments: Sequence[LabelAssignment],
    label: Label,
) -> None:
    """Add one patient's `localizers` to `selection`, excluding unlabeled and duplicate files."""
    labeled_localizers = {assignment.localizer for assignment in assignments}
    selected_digests = set()
    for localizer in localizers:
        if localizer not in labeled_localizers:
            selection.exclusions.append(Exclusion("file", str(localizer.path), _UNLABELED_REASON))
        elif localizer.file_digest in selected_digests:
            selection.exclusions.append(Exclusion("file", str(localizer.path), _DUPLICATE_REASON))
        else:
            selected_digests.add(localizer.file_digest)
            selection.labels[localizer] = label


def _build_patient_notes(
    first_localizer: Localizer, assignments: Sequence[LabelAssignment], label: Label
) -> list[str]:
    """Describe the assumptions that were made to include one patient."""
    patient = f"{first_localizer.patient_key} ({', '.join(_get_sources(assignments))})"
    notes = []
    if len({assignment.label for assignment in assignments}) > 1:
        notes.append(f"Patient {patient} has several polyp sizes, and is labeled {label}.")
    study_count = len({assignment.localizer.study_uid for assignment in assignments})
    if study_count > 1:
        notes.append(f"Patient {patient} has {study_count} studies, which are all labeled {label}.")
    if not first_localizer.patient_id:
        notes.append(f"A study has no Patient ID, and is included as patient {patient}.")
    return notes


def _get_sources(assignments: Sequence[LabelAssignment]) -> list[str]:
    return list(dict.fromkeys(assignment.source for assignment in assignments))
