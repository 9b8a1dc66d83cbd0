"""Decodes a data set once into a scratch file, so that memory use does not grow with its size."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydicom import Dataset

from toponode_model.datasets.dataset_manifest import Example, read_dataset
from toponode_model.dicom import is_synthetic, read_dicom
from toponode_model.enums import Label
from toponode_model.errors import DatasetError, ImageError
from toponode_model.preprocessing import extract_input_tensor, get_rejection_reason
from toponode_model.topogram import Topogram, read_topogram
from toponode_model.training.config import TrainingConfig
from toponode_model.training.metadata import ImageMetadata
from toponode_model.training.patient_matching import ImageIdentity, PatientGroups, PatientIndex
from toponode_model.utils.arrays import Floats
from toponode_model.utils.progress import Progress

# Computes an image's features for `evaluation.shortcut_baseline`. Training does not need them.
FeatureExtractor = Callable[[Dataset, Topogram], Any]

_FLOAT32_BYTES = 4
_DIGEST_LENGTH = 16
_DUPLICATE_REASON = "The image has the same pixels as another image in the data set."
_LABEL_CONFLICT_REASON = "Another image has the same pixels and a different label."


@dataclass(frozen=True)
class ImageRecord:
    """One usable image of a data set. Its input tensor is in the store's scratch file."""

    example: Example
    pixel_digest: str  # A digest of the upright pixels, which a mirrored or padded copy shares.
    is_synthetic: bool
    metadata: ImageMetadata = field(compare=False)
    scratch_offset_bytes: int
    identity: ImageIdentity = field(default=ImageIdentity(), compare=False)
    features: Any = field(default=None, compare=False)  # The result of the FeatureExtractor.


@dataclass(frozen=True)
class ExcludedImage:
    """An image that is listed in the data set's manifest and cannot be used."""

    example: Example
    reason: str


class ImageStore:
    """The usable, distinct images of a data set, and the reasons why the others are excluded."""

    def __init__(
        self,
        examples: Sequence[Example],
        config: TrainingConfig,
        scratch_file: IO[bytes],
        progress: Progress,
        extract_features: FeatureExtractor | None,
    ) -> None:
        """Decode `examples`, and write their input tensors to `scratch_file`."""
        self._scratch_file = scratch_file
        self._preprocessing = config.preprocessing
        self._views = config.views
        self._extract_features = extract_features
        self.excluded_images: list[ExcludedImage] = []
        records = []
        for done_count, example in enumerate(examples, 1):
            try:
                records.append(self._decode_image(example))
            except ImageError as error:
                self.excluded_images.append(ExcludedImage(example, str(error)))
            progress("Reading images", done_count, len(examples))
        scratch_file.flush()
        patient_groups = _group_patients(records)
        self.aliases = patient_groups.aliases
        self.records: list[ImageRecord] = []
        for record in self._exclude_duplicates(records):
            patient_id = patient_groups.get_canonical_id(record.example.patient)
            example = replace(record.example, patient=patient_id)
            self.records.append(replace(record, example=example))

    def read_tensor(self, record: ImageRecord) -> Floats:
        """Read the input tensor of `record` from the scratch file. This is thread-safe."""
        size = self._preprocessing.size
        byte_count = _FLOAT32_BYTES * size**2
        data = os.pread(self._scratch_file.fileno(), byte_count, record.scratch_offset_bytes)
        return np.frombuffer(data, np.float32).reshape(size, size)

    @property
    def excluded_patients(self) -> list[ExcludedImage]:
        """The first excluded image of each patient who has no usable image."""
        included_ids = {alias.casefold() for alias in self.aliases}
        included_ids.update(record.example.patient.casefold() for record in self.records)
        first_exclusions: dict[str, ExcludedImage] = {}
        for exclusion in self.excluded_images:
            first_exclusions.setdefault(exclusion.example.patient.casefold(), exclusion)
        excluded_ids = sorted(first_exclusions.keys() - included_ids)
        return [first_exclusions[patient_id] for patient_id in excluded_ids]

    def _decode_image(self, example: Example) -> ImageRecord:
        """Append the input tensor of `example` to the scratch file, or raise ImageError."""
        dicom_dataset = read_dicom(example.file)
        topogram = read_topogram(dicom_dataset)
        if topogram.view not in self._views:
            raise ImageError(
                f"The view is {topogram.view}, and the model uses only {' and '.join(self._views)} "
                "views."
            )
        if rejection_reason := get_rejection_reason(topogram, self._preprocessing):
            raise ImageError(rejection_reason)
        pixel_digest = hashlib.sha256(topogram.pixels.data).hexdigest()[:_DIGEST_LENGTH]
        features = (
            self._extract_features(dicom_dataset, topogram) if self._extract_features else None
        )
        record = ImageRecord(
            example=example,
            pixel_digest=pixel_digest,
            is_synthetic=is_synthetic(dicom_dataset),
            metadata=ImageMetadata.from_header(dicom_dataset),
            scratch_offset_bytes=self._scratch_file.tell(),
            identity=ImageIdentity.from_image(example.patient, dicom_dataset, topogram.pixels),
            features=features,
        )
        self._scratch_file.write(extract_input_tensor(topogram, self._preprocessing).tobytes())
        return record

    def _exclude_duplicates(self, records: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return the first of each set of identical images, and record the others as excluded.

        If the labels within a set conflict, its first image is excluded too.
        """
        first_records: dict[str, ImageRecord] = {}
        conflicting_digests = set()
        for record in records:
            first_record = first_records.setdefault(record.pixel_digest, record)
            if first_record is not record:
                self.excluded_images.append(ExcludedImage(record.example, _DUPLICATE_REASON))
                if record.example.label != first_record.example.label:
                    conflicting_digests.add(record.pixel_digest)
        for pixel_digest in sorted(conflicting_digests):
            example = first_records.pop(pixel_digest).example
            self.excluded_images.append(ExcludedImage(example, _LABEL_CONFLICT_REASON))
        return list(first_records.values())


def _group_patients(records: Sequence[ImageRecord]) -> PatientGroups:
    """Merge the manifest's patient IDs that share an image or a study.

    The Patient IDs in the headers are not compared, because sites that pool their images may each
    number their patients from 1.
    """
    groups = PatientGroups(record.example.patient for record in records)
    patient_index = PatientIndex(
        (groups.get_canonical_id(record.example.patient), record.identity) for record in records
    )
    first_patient_by_digest: dict[str, str] = {}
    for record in records:
        patient_id = record.example.patient
        matching_ids = patient_index.find_by_uid(record.identity) | patient_index.find_by_pixels(
            record.identity
        )
        matching_ids.add(first_patient_by_digest.setdefault(record.pixel_digest, patient_id))
        for matching_id in sorted(matching_ids):
            groups.merge_patients(matching_id, patient_id)
    return groups


def compute_dataset_fingerprint(records: Iterable[ImageRecord]) -> str:
    """Return a digest that changes with any image, patient ID or label."""
    return _hash_rows(
        (record.pixel_digest, record.example.patient, record.example.label.value)
        for record in records
    )


def compute_findings_digest(records: Iterable[ImageRecord]) -> str:
    """Return a digest that changes with any image, patient ID or presence of a polyp.

    Unlike the data set's fingerprint, this digest ignores the size of a polyp.
    """
    return _hash_rows(
        (record.pixel_digest, record.example.patient, str(record.example.label is Label.NONE))
        for record in records
    )


def compute_images_digest(records: Iterable[ImageRecord]) -> str:
    """Return a digest of the images alone, which ignores patient IDs and labels."""
    return _hash_rows((record.pixel_digest,) for record in records)


def _hash_rows(rows: Iterable[tuple[str, ...]]) -> str:
    # Bundles store these digests, so the encoding of the rows must not change.
    return hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:_DIGEST_LENGTH]


@contextmanager
def open_image_store(
    dataset_directory: Path,
    config: TrainingConfig,
    progress: Progress,
    scratch_directory: Path,
    extract_features: FeatureExtractor | None = None,
) -> Iterator[ImageStore]:
    """Decode a data set, and yield a store whose tensors are readable until the context exits.

    Pass the output directory as `scratch_directory`, because the system's temporary directory may
    be in memory. Raise DatasetError if no image is usable.
    """
    examples = read_dataset(dataset_directory)
    scratch_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch_directory) as scratch_file:
        store = ImageStore(examples, config, scratch_file, progress, extract_features)
        if not store.records:
            first_exclusion = store.excluded_images[0]
            raise DatasetError(
                f"The data set {dataset_directory} has no usable image. The first excluded file "
                f"is {first_exclusion.example.file}: {first_exclusion.reason}"
            )
        yield store
