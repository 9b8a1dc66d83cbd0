"""Selection of a bundle's test images, and rejection of patients who took part in its training."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from toponode_model.bundle import SPLIT_FILE_NAME, Bundle
from toponode_model.errors import DatasetError
from toponode_model.evaluation.patients import has_polyp
from toponode_model.training.augment import Augmentation
from toponode_model.training.image_store import ImageRecord, ImageStore
from toponode_model.training.patient_matching import ImageIdentity, PatientIndex
from toponode_model.training.split import Sample, Split, SplitRow, read_split
from toponode_model.utils.text import format_count


@dataclass(frozen=True, kw_only=True)
class EvaluationData:
    """The samples to evaluate a bundle on, and what is known of the data set that trained it."""

    split: Split
    bundle_rows: list[SplitRow]  # The rows of the bundle's split.csv.
    bundle_images: list[ImageRecord]  # The images of those rows that are still available.
    # For another data set, the number of its patients that the bundle held out. None if unknown.
    shared_patient_count: int | None

    @property
    def test_images(self) -> list[ImageRecord]:
        """The image of each test sample."""
        return [sample.record for sample in self.split.test]

    @property
    def training_images(self) -> list[ImageRecord]:
        """The available training and validation images, from which the shortcut baseline learns.

        The list is empty under the paper's protocol, where those images are also test images.
        """
        training_digests = {row.pixel_digest for row in self.bundle_rows if row.part != "test"}
        if any(image.pixel_digest in training_digests for image in self.test_images):
            return []
        return [image for image in self.bundle_images if image.pixel_digest in training_digests]

    @property
    def has_all_bundle_images(self) -> bool:
        """Whether the whole data set that trained the bundle is available."""
        return len(self.bundle_images) == len({row.pixel_digest for row in self.bundle_rows})


def select_held_out_data(bundle: Bundle, image_store: ImageStore) -> EvaluationData:
    """Return the bundle's own split of `image_store`, which holds the data set that trained it."""
    split = restore_split(bundle, image_store)
    rows, images = _match_bundle_rows(bundle, image_store.records)
    return EvaluationData(
        split=split, bundle_rows=rows, bundle_images=images, shared_patient_count=None
    )


def select_external_data(
    bundle: Bundle, image_store: ImageStore, available_bundle_images: Sequence[ImageRecord]
) -> EvaluationData:
    """Return all of `image_store` as the test set.

    `available_bundle_images` are the remaining images of the bundle's own data set. Raise
    DatasetError if `image_store` has one of the bundle's training or validation patients.
    """
    rows, images = _match_bundle_rows(bundle, available_bundle_images)
    shared_patient_count = _count_shared_patients(rows, images, image_store.records)
    is_count_reliable = shared_patient_count > 0 or all(row.identity for row in rows)
    return EvaluationData(
        split=Split(train=[], validation=[], test=list(map(Sample, image_store.records))),
        bundle_rows=rows,
        bundle_images=images,
        shared_patient_count=shared_patient_count if is_count_reliable else None,
    )


def restore_split(bundle: Bundle, image_store: ImageStore) -> Split:
    """Rebuild the split that trained `bundle` from its split.csv and its data set.

    Raise DatasetError if an image is missing, or if a held-out patient is a training patient too.
    """
    images_by_digest = {image.pixel_digest: image for image in image_store.records}
    rows = read_split(bundle.get_verified_path(SPLIT_FILE_NAME))
    if missing_digests := {row.pixel_digest for row in rows} - images_by_digest.keys():
        raise DatasetError(
            f"This data set lacks {len(missing_digests)} of the images in the bundle's "
            f"{SPLIT_FILE_NAME}, so it "
            "is not the one that the bundle was trained on, or it has changed since. Restore that "
            "data set, or evaluate on a data set of other patients."
        )
    samples_by_part: dict[str, list[Sample]] = {"train": [], "validation": [], "test": []}
    for row in rows:
        image = images_by_digest[row.pixel_digest]
        samples_by_part[row.part] += [
            Sample(image, Augmentation(int(digit))) for digit in row.copies
        ]
    split = Split(
        train=samples_by_part["train"],
        validation=samples_by_part["validation"],
        test=samples_by_part["test"],
    )
    if bundle.manifest.training.protocol == "patient":
        _check_patients_are_disjoint(split)
    return split


def require_both_classes(images: Sequence[ImageRecord]) -> None:
    """Raise DatasetError unless `images` has both a positive and a negative label."""
    positive_count = sum(map(has_polyp, images))
    if positive_count in (0, len(images)):
        raise DatasetError(
            f"An evaluation needs patients with polyps and without, but {positive_count} of the "
            f"{len(images)} test images are labeled with a polyp. Add patients of the other class."
        )


def count_leaked_samples(split: Split) -> int:
    """Return the number of test samples whose source image has a copy in the training set."""
    training_digests = {sample.record.pixel_digest for sample in split.train}
    return sum(sample.record.pixel_digest in training_digests for sample in split.test)


def _check_patients_are_disjoint(split: Split) -> None:
    training_ids = {sample.record.example.patient for sample in (*split.train, *split.validation)}
    test_ids = {sample.record.example.patient for sample in split.test}
    if overlapping_ids := training_ids & test_ids:
        raise DatasetError(
            "According to the data set's manifest or its images, the bundle was both tested and "
            f"trained on {_describe_patients(overlapping_ids)}. Train again on the data set as it "
            "is now."
        )


def _match_bundle_rows(
    bundle: Bundle, available_images: Sequence[ImageRecord]
) -> tuple[list[SplitRow], list[ImageRecord]]:
    """Return the rows of the bundle's split.csv, and those of `available_images` that they name.

    If a row's image is available, the image's `identity` replaces the row's, because split.csv
    stores only part of an identity.
    """
    images_by_digest = {image.pixel_digest: image for image in available_images}
    rows = []
    matched_images: dict[str, ImageRecord] = {}
    for row in read_split(bundle.get_verified_path(SPLIT_FILE_NAME)):
        if image := images_by_digest.get(row.pixel_digest):
            matched_images[image.pixel_digest] = image
            rows.append(replace(row, identity=image.identity))
        else:
            rows.append(row)
    return rows, list(matched_images.values())


def _count_shared_patients(
    bundle_rows: Sequence[SplitRow],
    bundle_images: Sequence[ImageRecord],
    test_images: Sequence[ImageRecord],
) -> int:
    """Return how many patients of `test_images` are among the bundle's held-out patients.

    Raise DatasetError if any is a training patient. Validation patients count as training patients,
    because they determine the threshold.
    """
    # If a row's image is unavailable, its pixel digest substitutes for the unknown patient ID.
    patient_by_digest = {row.pixel_digest: row.pixel_digest for row in bundle_rows}
    patient_by_digest |= {image.pixel_digest: image.example.patient for image in bundle_images}
    patient_index = PatientIndex(
        [
            (patient_by_digest[row.pixel_digest], row.identity or ImageIdentity())
            for row in bundle_rows
        ]
    )
    training_patients = {
        patient_by_digest[row.pixel_digest] for row in bundle_rows if row.part != "test"
    }

    leaked_ids_by_method: dict[str, set[str]] = {"ID": set(), "UID": set(), "pixel data": set()}
    shared_ids: set[str] = set()
    for image in test_images:
        exact_matches = (
            {patient_by_digest[image.pixel_digest]}
            if image.pixel_digest in patient_by_digest
            else set()
        )
        matches_by_method = {
            "ID": patient_index.find_by_id(image.identity),
            "UID": patient_index.find_by_uid(image.identity),
            "pixel data": patient_index.find_by_pixels(image.identity) | exact_matches,
        }
        for method, matches in matches_by_method.items():
            if matches & training_patients:
                leaked_ids_by_method[method].add(image.example.patient)
            elif matches:
                shared_ids.add(image.example.patient)
    _check_no_patient_leaked(leaked_ids_by_method)
    return len(shared_ids)


def _check_no_patient_leaked(leaked_ids_by_method: dict[str, set[str]]) -> None:
    descriptions = [
        f"{_describe_patients(patient_ids)} by {method}"
        for method, patient_ids in leaked_ids_by_method.items()
        if patient_ids
    ]
    if descriptions:
        raise DatasetError(
            f"This data set has patients from the bundle's training: {'; '.join(descriptions)}. "
            "Remove them from the data set's manifest. If this is the data set that trained the "
            "bundle, add --held-out. If different people have the same Patient IDs, give them new "
            "IDs, both in the manifest and in the images."
        )


def _describe_patients(patient_ids: Collection[str]) -> str:
    return f"{format_count(len(patient_ids), 'patient')} (such as {min(patient_ids)!r})"
