"""Benchmark inputs of any count and size, derived quickly from a few phantoms."""

import itertools
import math
from collections import defaultdict
from datetime import date, timedelta
from functools import cache

import numpy as np
from PIL import Image
from pydicom.uid import generate_uid

from tests.support import images
from tests.support.sources import ScriptedSource, build_archived_study
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.dicom import get_text
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.phantom.scanner import SCANNERS

SLICES_PER_STUDY = 10
BACKFILL_PERIOD_OPTIONS = ("--since", "2023-01-01", "--until", "2023-12-31")

_TYPICAL_SCANNER = SCANNERS[1]  # Its topograms are about 0.5 MB, like real ones.
_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
_path_numbers = itertools.count()
_study_numbers = itertools.count()


def create_unique_path(directory):
    """Return a path in `directory` that no earlier call has returned."""
    return directory / f"new-{next(_path_numbers)}"


def create_topograms():
    """Return one topogram of each class."""
    return [
        images.create_phantom_study(label, 0, scanner=_TYPICAL_SCANNER).scan_topogram()
        for label in LABELS_BY_CLASS_COUNT[3]
    ]


def create_compressed_topograms(transfer_syntax, scratch_directory):
    return [
        images.transcode_image(image, transfer_syntax, scratch_directory)
        for image in create_topograms()
    ]


def create_topogram_of_size(megabytes):
    """Return a topogram that is resampled to have `megabytes` of pixel data."""
    image = images.create_phantom_study("large", 0, scanner=SCANNERS[2]).scan_topogram()
    scale = math.sqrt(megabytes * 1e6 / len(image.PixelData))
    size = round(image.Columns * scale), round(image.Rows * scale)
    pixels = Image.fromarray(image.pixel_array.astype(np.float32)).resize(size)
    spacing = [round(spacing_mm / scale, 6) for spacing_mm in image.PixelSpacing]
    return images.copy_with_attributes(
        image, np.rint(pixels).clip(0).astype(np.uint16), PixelSpacing=spacing
    )


def iter_topogram_pairs():
    """Yield the two topograms of a new study, indefinitely.

    Every call yields the same pixels under new UIDs, so that each program under test gets the same
    borderline images.
    """
    for first_phantom, second_phantom in itertools.cycle(_create_phantom_pairs()):
        study_number = next(_study_numbers)
        first_image = images.copy_for_patient(first_phantom, study_number)
        second_image = images.copy_for_patient(second_phantom, study_number)
        second_image.SOPInstanceUID += ".2"
        yield first_image, second_image


@cache
def _create_phantom_pairs():
    return [
        images.create_phantom_study(label, scanner=_TYPICAL_SCANNER).scan_topograms()
        for label in LABELS_BY_CLASS_COUNT[3] * 15
    ]


def write_copies(directory, originals, file_count):
    """Write `file_count` copies of `originals`, each for a different patient."""
    for index, image in zip(range(file_count), itertools.cycle(originals)):
        images.save_dicom_file(
            images.copy_for_patient(image, index), directory / f"{index:04d}.dcm"
        )
    return directory


def write_site_export(directory, patient_count):
    """Write studies and their label table, and return both paths. All slices are hard links."""
    study = images.create_phantom_study()
    topograms = study.scan_topograms()
    slice_path = images.save_dicom_file(study.scan_slices(1)[0], directory / "slice.dcm")
    studies_directory = directory / "studies"
    table_lines = ["patient ID,label\n"]
    for patient_number, label in zip(
        range(patient_count), itertools.cycle(LABELS_BY_CLASS_COUNT[3])
    ):
        patient_directory = studies_directory / str(patient_number)
        for index, topogram in enumerate(topograms):
            path = patient_directory / f"topogram-{index}.dcm"
            images.save_dicom_file(images.copy_for_patient(topogram, patient_number), path)
        for index in range(SLICES_PER_STUDY):
            (patient_directory / f"slice-{index}.dcm").hardlink_to(slice_path)
        table_lines.append(f"P{patient_number},{label}\n")
    table_path = directory / "labels.csv"
    table_path.write_text("".join(table_lines))
    return studies_directory, table_path


def write_unseen_phantoms(directory, patient_count):
    """Write a phantom data set with the seed `UNSEEN_SEED`, and return `directory`."""
    write_phantoms(directory, patient_count, images.UNSEEN_SEED)
    return directory


class IndexedSource(ScriptedSource):
    """An archive with studies spread over the backfill period.

    It indexes the images by study, so that its query time does not distort the measured scaling.
    """

    def __init__(self, study_count):
        super().__init__()
        self._images_by_study = defaultdict(list)
        originals = build_archived_study(slices=SLICES_PER_STUDY)
        for index in range(study_count):
            study_date = date(2023, 1, 1) + timedelta(days=index * 365 // study_count)
            for original in originals:
                uids = {
                    keyword: generate_uid(entropy_srcs=[original.get(keyword), str(index)])
                    for keyword in _UID_KEYWORDS
                }
                image = images.copy_with_attributes(
                    original, StudyDate=f"{study_date:%Y%m%d}", **uids
                )
                self._images_by_study[image.StudyInstanceUID].append(image)
        self._first_images = [study_images[0] for study_images in self._images_by_study.values()]

    def find_images(self, query):
        study_uid = get_text(query, "StudyInstanceUID")
        self.images = self._images_by_study[study_uid] if study_uid else self._first_images
        return super().find_images(query)
