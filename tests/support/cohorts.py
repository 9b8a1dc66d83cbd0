"""Phantom data sets whose headers look like those of real patients, optionally with a shortcut.

A shortcut is an image feature that predicts the label but is unrelated to polyps.
Pixel transforms work on `water_mm`: the upright image in millimeters of water equivalent.
"""

import numpy as np
from scipy import ndimage

from tests.support import images
from toponode_model.datasets.dataset_manifest import Example, write_dataset
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, View
from toponode_model.phantom.scanner import SCANNERS, PhantomStudy
from toponode_model.pixels.orientation import normalize_orientation, read_cosines

_SCANNER = SCANNERS[0]
_STORED_UNITS_PER_MM = 0.7
# These replace the attributes by which Toponode recognizes a phantom.
_REAL_SCANNER_ATTRIBUTES = {
    "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"],
    "Manufacturer": "Acme",
    "ManufacturerModelName": "One",
    "ImageOrientationPatient": [1, 0, 0, 0, 0, -1],
}


def _add_burned_in_text(water_mm, rng):
    water_mm = water_mm.copy()
    water_mm[20:26, 4:14] = 200
    return water_mm


def _add_arm(water_mm, rng):
    water_mm = water_mm.copy()
    water_mm[60:200, 3:20] += 60
    return water_mm


def _add_horizontal_gradient(water_mm, rng):
    return water_mm * (1 + 0.25 * np.linspace(-1, 1, water_mm.shape[1]))


def _add_stripes(water_mm, rng):
    return water_mm + 6 * np.sin(np.arange(len(water_mm)) / 2.5)[:, None]


def _rotate_image(water_mm, rng):
    return ndimage.rotate(water_mm, 6, reshape=False, order=0, mode="nearest")


def _crop_or_extend(water_mm, rng):
    if rng.random() < 0.5:
        return water_mm[:170]
    return np.vstack([water_mm, water_mm[:-80:-1]])


# Each transform is applied only to the images that are labeled positive.
SHORTCUT_TRANSFORMS = {
    "shorter": lambda water_mm, rng: water_mm[: rng.integers(150, 200)],
    "noisier": lambda water_mm, rng: water_mm + rng.normal(0, 6, water_mm.shape),
    "blurred": lambda water_mm, rng: ndimage.gaussian_filter(water_mm, 1.5),
    "wider": lambda water_mm, rng: ndimage.zoom(water_mm, (1, 1.5), order=0),
    "tilted": _rotate_image,
    "shaded": _add_horizontal_gradient,
    "gamma": lambda water_mm, rng: 230 * (water_mm.clip(0) / 230) ** 1.8,
    "striped": _add_stripes,
    "quantized": lambda water_mm, rng: np.round(water_mm / 12) * 12,
    "text": _add_burned_in_text,
    "arm": _add_arm,
    "short-or-long": _crop_or_extend,
}


def write_cohort(directory, patient_count, seed, shortcut=None, **attributes):
    """Write a data set with `attributes` in every header, and return its examples.

    Without a `shortcut`, two thirds of the patients have a polyp. A `shortcut` is a key of
    SHORTCUT_TRANSFORMS: no patient has a polyp, but half are labeled positive and transformed.
    """
    rng = np.random.default_rng(seed)
    examples = []
    for patient_index in range(patient_count):
        label = (
            LABELS_BY_CLASS_COUNT[2][patient_index % 2]
            if shortcut
            else LABELS_BY_CLASS_COUNT[3][patient_index % 3]
        )
        study = PhantomStudy(Label.NONE if shortcut else label, patient_index, seed, _SCANNER)
        for image_index, phantom in enumerate(study.scan_topograms()):
            water_mm = _convert_to_water_mm(phantom)
            if shortcut and label is Label.POLYP:
                water_mm = SHORTCUT_TRANSFORMS[shortcut](water_mm, rng)
            pixels = np.rint(_SCANNER.air_value + _STORED_UNITS_PER_MM * water_mm).clip(1)
            image = images.copy_with_attributes(
                phantom, pixels.astype(np.uint16), **_REAL_SCANNER_ATTRIBUTES | attributes
            )
            path = images.save_dicom_file(
                image, directory / f"images/{patient_index}-{image_index}.dcm"
            )
            examples.append(Example(study.patient_id, path, View.FRONTAL, label))
    write_dataset(directory, examples)
    return examples


def _convert_to_water_mm(image):
    pixels, _ = normalize_orientation(
        image.pixel_array.astype(np.float32), (2, 2), read_cosines(image)
    )
    unpadded_pixels = pixels[pixels.any(axis=1)][:, pixels.any(axis=0)]
    return (unpadded_pixels - _SCANNER.air_value) / _STORED_UNITS_PER_MM
