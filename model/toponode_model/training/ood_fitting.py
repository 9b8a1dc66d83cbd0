"""Fits a bundle's out-of-distribution (OOD) detector to the bundle's training images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toponode_model.ood import OodDetector, build_ood_descriptors
from toponode_model.runtimes import Runtime
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.split import Sample, Split
from toponode_model.utils.arrays import Floats
from toponode_model.utils.progress import Progress

_MAX_FITTING_IMAGE_COUNT = 2000


class SampleOutputs(NamedTuple):
    """The network's outputs, with one row for each sample."""

    logits: Floats
    descriptors: Floats  # The vectors on which the OOD detector measures distances.


class OodFit(NamedTuple):
    """A fitted detector, with the validation outputs that calibration reuses."""

    detector: OodDetector
    validation_logits: Floats
    validation_distances: Floats


def fit_ood_detector(
    runtime: Runtime, loader: BatchLoader, split: Split, progress: Progress
) -> OodFit:
    """Fit the detector to the unaugmented training images.

    The distance limit, beyond which an image is OOD, is fitted to the validation samples.
    """
    original_samples = list(dict.fromkeys(Sample(sample.record) for sample in split.train))
    stride = 1 + len(original_samples) // _MAX_FITTING_IMAGE_COUNT
    training_outputs = compute_outputs(
        runtime, loader, original_samples[::stride], f"Measuring on {runtime.name}", progress
    )
    validation_outputs = compute_outputs(
        runtime, loader, split.validation, f"Validating on {runtime.name}", progress
    )
    detector = OodDetector.fit(training_outputs.descriptors, validation_outputs.descriptors)
    validation_distances = detector.compute_distances(validation_outputs.descriptors)
    return OodFit(detector, validation_outputs.logits, validation_distances)


def compute_outputs(
    runtime: Runtime,
    loader: BatchLoader,
    samples: Sequence[Sample],
    task_name: str,
    progress: Progress,
) -> SampleOutputs:
    """Run `samples` through `runtime`, and report the progress as `task_name`."""
    logits: list[Floats] = []
    descriptors: list[Floats] = []
    for batch_samples in loader.iter_sample_batches(samples):
        input_tensors = loader.load_tensors(batch_samples)
        outputs = runtime.run(input_tensors)
        logits.extend(outputs.logits)
        descriptors.extend(build_ood_descriptors(input_tensors, outputs.features))
        progress(task_name, len(logits), len(samples))
    return SampleOutputs(np.array(logits), np.array(descriptors))
