"""Recognizes the same patient in two images, by UIDs, by pixel content or by Patient ID."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydicom import Dataset

from toponode_model.dicom import get_text
from toponode_model.utils.arrays import Floats

_SIGNATURE_LENGTH = 12
# Two crops of one image share at least this many values of their MinHash signatures.
_MIN_SHARED_SIGNATURE_VALUES = 3
# A 64-pixel run that changes direction this often follows the image's noise, and not the anatomy.
_MIN_DIRECTION_CHANGES = 14
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# A value that more patients share is a placeholder, such as the Patient ID "ANONYMOUS".
_MAX_PATIENTS_PER_VALUE = 3


@dataclass(frozen=True, kw_only=True)
class ImageIdentity:
    """The values that link one image to its patient. A bundle stores only the hashed values."""

    uid_hashes: tuple[str, ...] = ()  # Of the Study Instance UID and the SOP Instance UID.
    pixel_signature: tuple[str, ...] = ()
    patient_ids: tuple[str, ...] = ()  # From the data set's manifest and from the header.
    # The issuer and the birth date, which distinguish two people who have the same Patient ID.
    distinguishing_values: tuple[str, ...] = ()

    @classmethod
    def from_image(cls, manifest_patient_id: str, header: Dataset, pixels: Floats) -> Self:
        """Compute the identity of the image that has `header` and the decoded `pixels`."""
        uids = (get_text(header, "StudyInstanceUID"), get_text(header, "SOPInstanceUID"))
        patient_ids = {manifest_patient_id.casefold(), get_text(header, "PatientID").casefold()}
        return cls(
            uid_hashes=tuple(_hash_uid(uid) for uid in uids if uid),
            pixel_signature=_compute_pixel_signature(pixels),
            patient_ids=tuple(patient_ids - {""}),
            distinguishing_values=(
                get_text(header, "IssuerOfPatientID"),
                get_text(header, "PatientBirthDate"),
            ),
        )

    def is_different_person(self, other: ImageIdentity) -> bool:
        """Return True if both images have an issuer, or a birth date, and the values differ."""
        value_pairs = zip(self.distinguishing_values, other.distinguishing_values, strict=False)
        return any(first and second and first != second for first, second in value_pairs)


def _hash_uid(uid: str) -> str:
    return hashlib.sha256(uid.encode(errors="replace")).hexdigest()[:16]


def _compute_pixel_signature(pixels: Floats) -> tuple[str, ...]:
    """Return a MinHash signature of how the values rise and fall along runs of 64 pixels.

    The signature survives cropping, padding and a change of the gray scale. It does not survive
    resampling or lossy compression.
    """
    # Each element starts as one bit, which is set if the next pixel in the row is brighter. Each
    # iteration doubles the number of consecutive bits in an element, until there are 64.
    runs = (pixels[:, 1:] > pixels[:, :-1]).astype(np.uint64)
    for bit_count in (1, 2, 4, 8, 16, 32):
        runs = (runs[:, :-bit_count] << np.uint64(bit_count)) | runs[:, bit_count:]
    direction_change_counts = np.bitwise_count(runs ^ (runs >> np.uint64(1)))
    hashes = runs[direction_change_counts >= _MIN_DIRECTION_CHANGES] * _HASH_MULTIPLIER
    hashes = (hashes ^ (hashes >> np.uint64(32))) * _HASH_MULTIPLIER
    smallest_hashes = np.unique(np.sort(hashes)[: 100 * _SIGNATURE_LENGTH])[:_SIGNATURE_LENGTH]
    return tuple(f"{value & 0xFFFFFFFF:08x}" for value in smallest_hashes.tolist())


class _ValueIndex:
    """Maps one kind of identifying value to the patients whose images have that value."""

    def __init__(self) -> None:
        self._patients_by_value: dict[str, dict[str, ImageIdentity]] = defaultdict(dict)

    def add_values(self, values: Iterable[str], patient: str, identity: ImageIdentity) -> None:
        """Record that the image `identity` of `patient` has each of `values`."""
        for value in values:
            self._patients_by_value[value][patient] = identity

    def find_patients(self, value: str) -> dict[str, ImageIdentity]:
        """Return the patients who have `value`, or none if `value` is a placeholder."""
        patients = self._patients_by_value.get(value, {})
        return patients if len(patients) <= _MAX_PATIENTS_PER_VALUE else {}


class PatientIndex:
    """An index of known images that finds the patients to whom another image may belong."""

    def __init__(self, patient_identities: Iterable[tuple[str, ImageIdentity]]) -> None:
        """Index pairs of a patient and the identity of one of that patient's images."""
        self._uid_index = _ValueIndex()
        self._signature_index = _ValueIndex()
        self._patient_id_index = _ValueIndex()
        for patient, identity in patient_identities:
            self._uid_index.add_values(identity.uid_hashes, patient, identity)
            self._signature_index.add_values(identity.pixel_signature, patient, identity)
            self._patient_id_index.add_values(identity.patient_ids, patient, identity)

    def find_by_uid(self, identity: ImageIdentity) -> set[str]:
        """Return the patients who share a study or an instance UID with `identity`."""
        return {
            patient
            for uid_hash in identity.uid_hashes
            for patient in self._uid_index.find_patients(uid_hash)
        }

    def find_by_pixels(self, identity: ImageIdentity) -> set[str]:
        """Return the patients who have the same image as `identity`, possibly cropped."""
        shared_value_counts = Counter(
            patient
            for value in identity.pixel_signature
            for patient in self._signature_index.find_patients(value)
        )
        return {
            patient
            for patient, count in shared_value_counts.items()
            if count >= _MIN_SHARED_SIGNATURE_VALUES
        }

    def find_by_id(self, identity: ImageIdentity) -> set[str]:
        """Return the patients who share an ID with `identity` and may be the same person."""
        return {
            patient
            for patient_id in identity.patient_ids
            for patient, indexed_identity in self._patient_id_index.find_patients(
                patient_id
            ).items()
            if not identity.is_different_person(indexed_identity)
        }


class PatientGroups:
    """Groups the patient IDs that belong to one person, ignoring letter case.

    The canonical ID of a group is the ID that occurs first in `patient_ids`. If that ID occurs in
    several letter cases, the last spelling is used.
    """

    def __init__(self, patient_ids: Iterable[str]) -> None:
        """Start with a separate group for each of `patient_ids`."""
        self._spellings = {patient_id.casefold(): patient_id for patient_id in patient_ids}
        self._ranks = {patient_id: rank for rank, patient_id in enumerate(self._spellings.values())}
        self._parent_ids: dict[str, str] = {}

    @property
    def aliases(self) -> dict[str, str]:
        """The canonical ID for each ID that was merged into another."""
        return {alias: self.get_canonical_id(alias) for alias in self._parent_ids}

    def get_canonical_id(self, patient_id: str) -> str:
        """Return the ID that represents the group of `patient_id`."""
        canonical_id = self._spellings[patient_id.casefold()]
        while canonical_id in self._parent_ids:
            canonical_id = self._parent_ids[canonical_id]
        return canonical_id

    def merge_patients(self, first_id: str, second_id: str) -> None:
        """Record that `first_id` and `second_id` are the same person."""
        canonical_ids = (self.get_canonical_id(first_id), self.get_canonical_id(second_id))
        earlier_id, later_id = sorted(canonical_ids, key=self._ranks.__getitem__)
        if later_id != earlier_id:
            self._parent_ids[later_id] = earlier_id
