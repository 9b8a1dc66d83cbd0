"""Decides whether a topogram corrects the patient name or the Accession Number of its study."""

import hashlib
from dataclasses import dataclass, replace

from toponode_db.records import Study
from toponode_db.row_types import StudyRow

_DIGEST_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class DetailsDecision:
    """The patient details that are valid after a topogram has arrived."""

    study: Study  # The topogram's attributes, with the valid patient details.
    corrected_columns: tuple[str, ...]  # "patient_name", "accession_number", both or neither.
    replaced_digests: frozenset[str]  # The digests of the values that the corrections replace.


def decide_patient_details(study_row: StudyRow, received: Study) -> DetailsDecision:
    """Combine a study's stored patient details with those of a topogram, `received`.

    A new name or Accession Number corrects the stored one, unless the new value is empty, is
    undecodable, or was replaced by an earlier correction. The received Issuer of Patient ID is used
    if none is stored. A topogram of a patient who was merged into the study's patient changes
    nothing.
    """
    stored = study_row.study
    stored_values = _get_correctable_values(stored)
    corrections = {}
    issuer = stored.issuer_of_patient_id
    if received.has_same_patient(stored):
        issuer = issuer or received.issuer_of_patient_id
        known_digests = study_row.former_detail_digests | compute_detail_digests(stored)
        corrections = {
            column: value
            for column, value in _get_correctable_values(received).items()
            if _is_nonempty_and_decodable(value)
            and _compute_digest(column, value) not in known_digests
        }
    valid_values = stored_values | corrections
    return DetailsDecision(
        study=replace(
            received,
            patient_id=stored.patient_id,
            issuer_of_patient_id=issuer,
            patient_name=valid_values["patient_name"],
            accession_number=valid_values["accession_number"],
        ),
        corrected_columns=tuple(corrections),
        replaced_digests=frozenset(
            _compute_digest(column, stored_values[column]) for column in corrections
        ),
    )


def compute_detail_digests(study: Study) -> frozenset[str]:
    """Return the digests of the study's patient name and Accession Number.

    Digests let the queue recognize a former, wrong name without storing that name.
    """
    values = _get_correctable_values(study)
    return frozenset(_compute_digest(column, value) for column, value in values.items())


def _get_correctable_values(study: Study) -> dict[str, str]:
    """Return the correctable details by column name. Stored digests depend on these names."""
    return {"patient_name": study.patient_name, "accession_number": study.accession_number}


def _is_nonempty_and_decodable(value: str) -> bool:
    return bool(value) and "\N{REPLACEMENT CHARACTER}" not in value


def _compute_digest(column: str, value: str) -> str:
    message = f"{column} {value.rstrip('^ ')}".encode(errors="replace")
    return hashlib.sha256(message).hexdigest()[:_DIGEST_LENGTH]
