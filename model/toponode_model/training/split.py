"""Splits a data set into training, validation and test samples, and stores it as `split.csv`."""

import csv
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, get_class_index
from toponode_model.errors import DatasetError
from toponode_model.training.augment import Augmentation
from toponode_model.training.config import TrainingConfig
from toponode_model.training.image_store import ImageRecord
from toponode_model.training.patient_matching import ImageIdentity

_TEST_FRACTION = 0.3  # The fraction of each class's patients that is held out.
_VALIDATION_FRACTION = 0.2  # The fraction of the data outside the test part.
_PAPER_TEST_FRACTION = 0.1  # The fraction of all augmented copies that is held out.
_MIN_PATIENTS_PER_CLASS = 3  # One patient each for training, validation and test.
_CSV_HEADER = "part,picture_key,copies,uid_keys,pixel_marks"


@dataclass(frozen=True)
class Sample:
    """One input of the network: an image, and the augmentation to apply to it."""

    record: ImageRecord
    augmentation: Augmentation = Augmentation.ORIGINAL


@dataclass(frozen=True)
class Split:
    """The samples of a data set, in three parts. The test part is also called held out."""

    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]

    @property
    def parts(self) -> dict[str, list[Sample]]:
        """The samples of each part, by the part's name in `split.csv`."""
        return {"train": self.train, "validation": self.validation, "test": self.test}


def shuffle_patients_by_class(
    records: Sequence[ImageRecord], class_count: int, rng: np.random.Generator
) -> list[list[str]]:
    """Return the shuffled patient IDs of each class, in the order of the class indices.

    A patient belongs to the class of their most severe label. Raise DatasetError if the labels or
    the number of patients cannot support `class_count` classes.
    """
    if class_count == 3 and any(record.example.label is Label.POLYP for record in records):
        raise DatasetError(
            "The data set has polyps with no size, so it cannot be used for three classes. "
            "Label each polyp as small or large, or train with --classes 2."
        )
    class_indices: dict[str, int] = defaultdict(int)
    for record in records:
        patient_id = record.example.patient
        class_index = get_class_index(record.example.label, class_count)
        class_indices[patient_id] = max(class_indices[patient_id], class_index)
    class_groups: list[list[str]] = [[] for _ in range(class_count)]
    for patient_id in sorted(class_indices):
        class_groups[class_indices[patient_id]].append(patient_id)
    _check_class_sizes(class_groups)
    for patient_ids in class_groups:
        rng.shuffle(patient_ids)
    return class_groups


def _check_class_sizes(class_groups: Sequence[Sequence[str]]) -> None:
    if min(map(len, class_groups)) >= _MIN_PATIENTS_PER_CLASS:
        return
    labeled_groups = zip(LABELS_BY_CLASS_COUNT[len(class_groups)], class_groups, strict=True)
    counts = ", ".join(f"{len(patient_ids)} {label}" for label, patient_ids in labeled_groups)
    remedy = "Add patients, or use --classes 2." if len(class_groups) == 3 else "Add patients."
    raise DatasetError(
        f"Each class needs at least {_MIN_PATIENTS_PER_CLASS} patients with a usable image, but "
        f"the data set has {counts}. {remedy}"
    )


def split_images(records: Sequence[ImageRecord], config: TrainingConfig) -> Split:
    """Split `records` by the protocol and the seed of `config`."""
    rng = np.random.default_rng(config.seed)
    class_groups = shuffle_patients_by_class(records, config.classes, rng)
    if config.protocol == "paper":
        return _split_augmented_copies(records, rng)
    return _split_by_patient(records, class_groups, config, rng)


def _split_by_patient(
    records: Sequence[ImageRecord],
    class_groups: Sequence[list[str]],
    config: TrainingConfig,
    rng: np.random.Generator,
) -> Split:
    """Assign each patient to one part, stratified by class, and augment the training images."""
    test_ids: set[str] = set()
    validation_ids: set[str] = set()
    for patient_ids in class_groups:
        if config.folds:
            test_ids.update(patient_ids[config.fold :: config.folds])
        else:
            test_ids.update(_get_leading_fraction(patient_ids, _TEST_FRACTION))
        remaining_ids = [patient_id for patient_id in patient_ids if patient_id not in test_ids]
        validation_ids.update(_get_leading_fraction(remaining_ids, _VALIDATION_FRACTION))
    development_records = [record for record in records if record.example.patient not in test_ids]
    if config.shuffled_labels:
        development_records = _shuffle_labels(development_records, validation_ids, rng)
    training_samples: list[Sample] = []
    validation_samples: list[Sample] = []
    for record in development_records:
        if record.example.patient in validation_ids:
            validation_samples.append(Sample(record))
        else:
            training_samples.extend(Sample(record, augmentation) for augmentation in Augmentation)
    test_samples = [Sample(record) for record in records if record.example.patient in test_ids]
    return Split(training_samples, validation_samples, test_samples)


def _get_leading_fraction(patient_ids: list[str], fraction: float) -> list[str]:
    """Return the first `fraction` of `patient_ids`, and at least one."""
    return patient_ids[: max(1, round(fraction * len(patient_ids)))]


def _split_augmented_copies(records: Sequence[ImageRecord], rng: np.random.Generator) -> Split:
    """Augment every image first, and then split the copies at random, as the paper does.

    This leaks data: nearly every test sample has a copy of the same image in the training part.
    """
    samples = [Sample(record, augmentation) for record in records for augmentation in Augmentation]
    samples = [samples[index] for index in rng.permutation(len(samples))]
    test_end = round(_PAPER_TEST_FRACTION * len(samples))
    validation_end = test_end + math.ceil(_VALIDATION_FRACTION * (len(samples) - test_end))
    return Split(
        train=samples[validation_end:],
        validation=samples[test_end:validation_end],
        test=samples[:test_end],
    )


def _shuffle_labels(
    records: list[ImageRecord], validation_ids: set[str], rng: np.random.Generator
) -> list[ImageRecord]:
    """Permute the patients' labels within each part, which preserves the part's class balance."""
    true_labels = {record.example.patient: record.example.label for record in records}
    training_ids = true_labels.keys() - validation_ids
    shuffled_labels = {}
    for patient_ids in (sorted(validation_ids), sorted(training_ids)):
        permutation = rng.permutation(len(patient_ids))
        for patient_id, index in zip(patient_ids, permutation, strict=True):
            shuffled_labels[patient_id] = true_labels[patient_ids[index]]
    return [
        replace(
            record, example=replace(record.example, label=shuffled_labels[record.example.patient])
        )
        for record in records
    ]


@dataclass(frozen=True)
class SplitRow:
    """One row of `split.csv`: an image in one part. The file contains no Patient ID."""

    part: str
    pixel_digest: str
    copies: str  # One digit for each augmentation of the image that is in this part.
    identity: ImageIdentity | None  # Bundles of format 1 store no identity.


def build_split_rows(split: Split) -> list[SplitRow]:
    """Return one row for each combination of a part and an image in `split`."""
    augmentation_digits: dict[tuple[str, ImageRecord], str] = defaultdict(str)
    for part_name, samples in split.parts.items():
        for sample in samples:
            augmentation_digits[part_name, sample.record] += str(sample.augmentation.value)
    return [
        SplitRow(part_name, record.pixel_digest, digits, record.identity)
        for (part_name, record), digits in augmentation_digits.items()
    ]


def encode_split_csv(rows: Sequence[SplitRow]) -> bytes:
    """Encode `rows` as the content of `split.csv`."""
    lines = [_CSV_HEADER]
    for row in rows:
        identity = row.identity or ImageIdentity()
        uid_hashes = " ".join(identity.uid_hashes)
        pixel_signature = " ".join(identity.pixel_signature)
        lines.append(f"{row.part},{row.pixel_digest},{row.copies},{uid_hashes},{pixel_signature}")
    return "".join(f"{line}\n" for line in lines).encode()


def read_split(path: Path) -> list[SplitRow]:
    """Read the rows of a `split.csv` of any bundle format."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            SplitRow(cells["part"], cells["picture_key"], cells["copies"], _parse_identity(cells))
            for cells in csv.DictReader(file)
            # Format 1 has an extra row, with no copies, for each alias of a patient.
            if cells["copies"]
        ]


def _parse_identity(cells: Mapping[str, str]) -> ImageIdentity | None:
    uid_hashes = tuple(cells.get("uid_keys", "").split())
    pixel_signature = tuple(cells.get("pixel_marks", "").split())
    if not uid_hashes and not pixel_signature:
        return None
    return ImageIdentity(uid_hashes=uid_hashes, pixel_signature=pixel_signature)
