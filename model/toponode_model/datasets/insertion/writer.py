"""Writes a data set in which half of the patients have an inserted synthetic polyp."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from toponode_model.anatomy import Anatomy
from toponode_model.datasets.dataset_manifest import (
    Example,
    check_output_directory,
    create_images_directory,
    read_dataset,
    write_dataset,
)
from toponode_model.datasets.insertion.polyp import Position, Trunk, project_sphere
from toponode_model.datasets.labels import MIN_LARGE_POLYP_MM, MIN_SMALL_POLYP_MM
from toponode_model.datasets.summary import DatasetSummary, Exclusion
from toponode_model.dicom import SYNTHETIC_IMAGE_TYPE, get_scanner_name, get_text, read_dicom
from toponode_model.enums import Label, View
from toponode_model.errors import DatasetError, ImageError
from toponode_model.manifest import Preprocessing
from toponode_model.preprocessing import get_rejection_reason
from toponode_model.topogram import Topogram, read_topogram
from toponode_model.utils.csv_writer import write_csv
from toponode_model.utils.progress import Progress, ignore_progress
from toponode_model.utils.text import format_count

INSERTIONS_FILE_NAME = "insertions.csv"

_MIN_DIAMETER_MM = 3
_MAX_DIAMETER_MM = 40
_MIN_PATIENT_COUNT = 2  # One with a polyp, and one without.
_ACQUISITION_KEYWORDS = ("KVP", "ConvolutionKernel", "RescaleSlope", "BitsStored")
_COPIED_KEYWORDS = (
    "Manufacturer",
    "ManufacturerModelName",
    "PatientPosition",
    "PatientSex",
    "PatientAge",
)
# Used only to reject the images that training would reject.
_GENERIC_PREPROCESSING = Preprocessing(size=256, spacing_mm=2)

# The scanner and the values of _ACQUISITION_KEYWORDS. Images with the same acquisition are assumed
# to store the same pixel value for 1 mm of tissue.
_Acquisition = tuple[str, ...]


class _Measurements(NamedTuple):
    acquisitions: dict[Example, _Acquisition]  # For each usable image.
    values_per_mm: dict[_Acquisition, float]  # The pixel value of 1 mm of tissue.
    exclusions: list[Exclusion]


@dataclass(frozen=True)
class _Target:
    """A source image, and the position at which a polyp can be inserted."""

    source: Example
    position: Position
    values_per_mm: float


class _Insertion(NamedTuple):
    output: Example
    target: _Target
    diameter_mm: float  # 0 for a patient who receives no polyp.


def insert_polyps(
    source_directory: Path,
    output_directory: Path,
    diameter_mm: float,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> DatasetSummary:
    """Copy the polyp-free patients of a data set, and insert a polyp into a random half of them.

    Both halves go through the same steps, so the polyp is the only difference between them.
    """
    if not _MIN_DIAMETER_MM <= diameter_mm <= _MAX_DIAMETER_MM:
        raise DatasetError(
            f"--diameter is {diameter_mm:g}. Pass a value from {_MIN_DIAMETER_MM} to "
            f"{_MAX_DIAMETER_MM} mm."
        )
    check_output_directory(output_directory)
    rng = np.random.default_rng(seed)
    sources = [example for example in read_dataset(source_directory) if example.label is Label.NONE]
    measurements = _measure_attenuation(sources, progress)
    patient_targets, images_without_gas = _choose_targets(measurements, diameter_mm, rng, progress)
    exclusions = [*measurements.exclusions, *images_without_gas]
    patient_count = len(patient_targets)
    _check_patient_count(source_directory, patient_count, exclusions)
    receives_polyp = rng.permutation(patient_count) < patient_count // 2
    diameters_mm = np.where(receives_polyp, diameter_mm, 0).tolist()
    with create_images_directory(output_directory, mode=0o700) as images_directory:
        insertions = list(_write_images(images_directory, patient_targets, diameters_mm, progress))
        _write_insertion_table(output_directory / INSERTIONS_FILE_NAME, insertions)
        examples = [insertion.output for insertion in insertions]
        write_dataset(output_directory, examples)
    notes = [
        f"{', '.join(filter(None, acquisition))}: {scale:.3g} stored values for each mm of tissue."
        for acquisition, scale in measurements.values_per_mm.items()
    ]
    return DatasetSummary(examples=examples, exclusions=exclusions, notes=notes)


def _read_source(example: Example) -> tuple[Dataset, Topogram]:
    """Decode `example`. Raise ImageError unless it is a frontal view of the whole colon."""
    dicom_dataset = read_dicom(example.file)
    topogram = read_topogram(dicom_dataset)
    if topogram.view is not View.FRONTAL:
        raise ImageError(f"The view is {topogram.view}, and only frontal views are used.")
    if rejection_reason := get_rejection_reason(topogram, _GENERIC_PREPROCESSING):
        raise ImageError(rejection_reason)
    if not Anatomy(topogram).contains_colon(0, topogram.extent[0]):
        raise ImageError("The scan may not cover the whole colon.")
    return dicom_dataset, topogram


def _measure_attenuation(examples: Sequence[Example], progress: Progress) -> _Measurements:
    """Estimate the pixel value of 1 mm of tissue for each acquisition among `examples`.

    The median over the acquisition's images is used, which reduces the effect of body shape.
    """
    acquisitions = {}
    estimates = defaultdict(list)
    exclusions = []
    pixel_hashes = set()
    for done_count, example in enumerate(examples, 1):
        try:
            header, topogram = _read_source(example)
            pixel_hash = hash(topogram.pixels.tobytes())
            if pixel_hash in pixel_hashes:
                raise ImageError("The image has the same pixels as another image in the data set.")
        except ImageError as error:
            exclusions.append(Exclusion("file", str(example.file), str(error)))
        else:
            pixel_hashes.add(pixel_hash)
            acquisition = (
                get_scanner_name(header),
                *(get_text(header, keyword) for keyword in _ACQUISITION_KEYWORDS),
            )
            acquisitions[example] = acquisition
            estimates[acquisition].append(Trunk(topogram).estimate_values_per_mm())
        progress("Measuring attenuation", done_count, len(examples))
    medians = {acquisition: statistics.median(values) for acquisition, values in estimates.items()}
    return _Measurements(acquisitions, medians, exclusions)


def _choose_targets(
    measurements: _Measurements, diameter_mm: float, rng: np.random.Generator, progress: Progress
) -> tuple[list[list[_Target]], list[Exclusion]]:
    """Draw a position in each image. Return each patient's targets, and the images with none."""
    targets_by_patient: dict[str, list[_Target]] = defaultdict(list)
    exclusions = []
    for done_count, (example, acquisition) in enumerate(measurements.acquisitions.items(), 1):
        _, topogram = _read_source(example)
        values_per_mm = measurements.values_per_mm[acquisition]
        if positions := Trunk(topogram).find_polyp_positions(diameter_mm, values_per_mm):
            target = _Target(example, positions[rng.integers(len(positions))], values_per_mm)
            targets_by_patient[example.patient.casefold()].append(target)
        else:
            reason = f"The image has no gas that can contain a polyp of {diameter_mm:g} mm."
            exclusions.append(Exclusion("file", str(example.file), reason))
        progress("Finding gas", done_count, len(measurements.acquisitions))
    return list(targets_by_patient.values()), exclusions


def _check_patient_count(
    source_directory: Path, patient_count: int, exclusions: Sequence[Exclusion]
) -> None:
    if patient_count >= _MIN_PATIENT_COUNT:
        return
    message = (
        f"{source_directory} has {format_count(patient_count, 'patient')} labeled none with a "
        f"suitable frontal topogram, and at least {_MIN_PATIENT_COUNT} are required. Add "
        "colonographies that are labeled none, or pass a smaller --diameter."
    )
    if exclusions:
        message += f" The first excluded file is {exclusions[0].identifier}: {exclusions[0].reason}"
    raise DatasetError(message)


def _write_images(
    images_directory: Path,
    patient_targets: Sequence[Sequence[_Target]],
    diameters_mm: Sequence[float],
    progress: Progress,
) -> Iterator[_Insertion]:
    """Write each patient's images as one new study under a new Patient ID."""
    patients = zip(patient_targets, diameters_mm, strict=True)
    for patient_number, (targets, diameter_mm) in enumerate(patients, 1):
        study_uid = generate_uid(None)
        source_digest = hashlib.sha256(targets[0].source.file.read_bytes()).hexdigest()[:8]
        patient_id = f"INSERTED-{source_digest}-{patient_number:05d}"
        for image_number, target in enumerate(targets, 1):
            image = _build_image(target, diameter_mm)
            image.PatientName = "Inserted^Polyps"
            image.PatientID = patient_id
            image.StudyInstanceUID = study_uid
            path = images_directory / f"{patient_number:05d}-{image_number}.dcm"
            image.save_as(path, enforce_file_format=True)
            example = Example(patient_id, path, View.FRONTAL, _get_label(diameter_mm))
            yield _Insertion(example, target, diameter_mm)
        progress("Writing images", patient_number, len(patient_targets))


def _build_image(target: _Target, diameter_mm: float) -> Dataset:
    """Build an upright image with the polyp, in the source's gray scale, without identifiers."""
    source, topogram = _read_source(target.source)
    polyp_values = target.values_per_mm * project_sphere(topogram, target.position, diameter_mm)
    pixel_values = topogram.pixels * topogram.value_range + polyp_values
    image = Dataset()
    for keyword in _COPIED_KEYWORDS:
        if get_text(source, keyword):
            image.add(source[keyword])
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SpecificCharacterSet = "ISO_IR 192"
    image.SOPClassUID = CTImageStorage
    image.SOPInstanceUID = generate_uid(None)
    image.SeriesInstanceUID = generate_uid(None)
    image.Modality = "CT"
    image.ImageType = ["DERIVED", "SECONDARY", "LOCALIZER", SYNTHETIC_IMAGE_TYPE]
    image.StudyDescription = "CT colonography (synthetic polyps)"
    image.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    image.PixelSpacing = [f"{spacing_mm:.8g}" for spacing_mm in topogram.spacing]
    image.RescaleSlope = 1
    image.RescaleIntercept = 0
    stored_values = np.rint(pixel_values).clip(0, 0xFFFF).astype(np.uint16)
    image.set_pixel_data(stored_values, "MONOCHROME2", 16, generate_instance_uid=False)
    return image


def _get_label(diameter_mm: float) -> Label:
    if diameter_mm == 0:
        return Label.NONE
    if diameter_mm < MIN_SMALL_POLYP_MM:
        return Label.POLYP  # The polyp is too small for a size class.
    return Label.SMALL if diameter_mm < MIN_LARGE_POLYP_MM else Label.LARGE


def _write_insertion_table(path: Path, insertions: Sequence[_Insertion]) -> None:
    header = ("file", "source", "diameter mm", "mm from top", "mm from left", "values per mm")
    rows = (
        (
            output.file.name,
            target.source.file.resolve(),
            diameter_mm,
            round(target.position.from_top_mm, 1),
            round(target.position.from_left_mm, 1),
            round(target.values_per_mm, 4),
        )
        for output, target, diameter_mm in insertions
    )
    write_csv(path, header, rows)
