"""Writes a data set of synthetic phantom patients."""

from pathlib import Path

import numpy as np

from toponode_model.datasets.dataset_manifest import Example, create_images_directory, write_dataset
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, View
from toponode_model.phantom.labeling import Labeling
from toponode_model.phantom.scanner import SCANNERS, PhantomStudy, ScanRange
from toponode_model.utils.progress import Progress, ignore_progress

# With the labeling mode "scanner", the probability that a patient's scanner predicts the label.
_SCANNER_AGREEMENT_PROBABILITY = 0.9


def write_phantoms(
    directory: Path,
    patient_count: int,
    seed: int = 0,
    progress: Progress = ignore_progress,
    labels: str = "anatomy",
) -> list[Example]:
    """Write a new data set with a supine and a prone topogram for each patient.

    `labels` is the labeling mode: "anatomy", "none", "coin-flip" or "scanner".
    """
    labeling_mode = Labeling(labels)
    examples = []
    with create_images_directory(directory) as images_directory:
        for patient_index in range(patient_count):
            study, label = _create_labeled_study(labeling_mode, patient_index, seed)
            images = study.scan_topograms(_draw_scan_range(patient_index, seed))
            for position, image in zip(("supine", "prone"), images, strict=True):
                path = images_directory / f"{study.patient_id}-{position}.dcm"
                image.save_as(path, enforce_file_format=True)
                examples.append(Example(study.patient_id, path, View.FRONTAL, label))
            progress("Writing phantoms", patient_index + 1, patient_count)
        write_dataset(directory, examples)
    return examples


def _draw_scan_range(patient_index: int, seed: int) -> ScanRange | None:
    """Draw a long scan (40%), a short scan (10%), or None for the default range (50%).

    A long scan may extend from the neck to the thighs. A short scan omits the rectum.
    """
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[patient_index, 1]))
    long_range_mm = (rng.uniform(0, 300), rng.uniform(420, 620))
    short_range_mm = (rng.uniform(-30, 150), rng.uniform(300, 420))
    scan_ranges = (long_range_mm, short_range_mm, None)
    return scan_ranges[rng.choice(len(scan_ranges), p=(0.4, 0.1, 0.5))]


def _create_labeled_study(
    labeling_mode: Labeling, patient_index: int, seed: int
) -> tuple[PhantomStudy, Label]:
    """Return one patient's study, and the label that the manifest gives it."""
    if labeling_mode is Labeling.ANATOMY:
        label = LABELS_BY_CLASS_COUNT[3][patient_index % 3]
        return PhantomStudy(label, patient_index, seed), label
    if labeling_mode is Labeling.NONE:
        return PhantomStudy(Label.NONE, patient_index, seed), Label.NONE
    # A separate random stream keeps the label independent of the body.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[patient_index]))
    class_index = int(rng.integers(2))
    scanner = None
    if labeling_mode is Labeling.SCANNER:
        scanner_agrees = rng.random() < _SCANNER_AGREEMENT_PROBABILITY
        scanner = SCANNERS[class_index if scanner_agrees else 1 - class_index]
    label = LABELS_BY_CLASS_COUNT[2][class_index]
    return PhantomStudy(Label.NONE, patient_index, seed, scanner), label
