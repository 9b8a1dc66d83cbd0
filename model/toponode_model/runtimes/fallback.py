"""Runs a reduced-precision runtime, and repeats borderline images on the fp32 runtime.

An image is borderline if it is out of distribution, or within a margin of a decision boundary.
"""

import threading
from dataclasses import dataclass

import numpy as np

from toponode_model.bundle import OOD_FILE_NAME, Bundle
from toponode_model.decision_margins import are_outside_margins, compute_boundary_gaps
from toponode_model.manifest import Margins
from toponode_model.ood import OodDetector, build_ood_descriptors
from toponode_model.runtimes import Runtime
from toponode_model.runtimes.selection import RuntimeSelection
from toponode_model.utils.arrays import Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Inference:
    """The uncalibrated result of running the network on one image."""

    logits: Floats
    maps: Floats  # The class activation maps. Shape: (rows, columns, classes).
    distance: float  # From the training images, as a multiple of the out-of-distribution limit.
    runtime_name: str


class FallbackRuntime:
    """Produces the verdicts and sizes of fp32, while running most images in reduced precision.

    If `selection` has no reduced-precision runtime, every image runs in fp32.
    """

    def __init__(self, bundle: Bundle, selection: RuntimeSelection) -> None:
        self._manifest = bundle.manifest
        self._selection = selection
        self._margins: Margins | None = None
        if selection.reduced_precision:
            self._margins = bundle.manifest.trials[selection.reduced_precision.name].margins
        self._ood_detector = OodDetector.load(bundle.get_verified_path(OOD_FILE_NAME))
        # The busy-waiting threads of two concurrent runs would compete for the same cores.
        self._network_lock = threading.Lock()

    def infer(self, input_tensors: Floats) -> list[Inference]:
        """Return one inference for each of `input_tensors`. This method is thread-safe."""
        inferences = self._run_network(self._selection.primary, input_tensors)
        if indices := self._find_borderline_indices(inferences):
            reference_inferences = self._run_network(
                self._selection.reference, input_tensors[indices]
            )
            for index, inference in zip(indices, reference_inferences, strict=True):
                inferences[index] = inference
        return inferences

    def _find_borderline_indices(self, inferences: list[Inference]) -> list[int]:
        """Return the indices of the `inferences` that are within a margin of a boundary."""
        if self._margins is None:
            return []
        logits = np.array([inference.logits for inference in inferences])
        distances = np.array([inference.distance for inference in inferences])
        certainties = are_outside_margins(
            compute_boundary_gaps(self._manifest, logits, distances), self._margins
        )
        return [index for index, is_certain in enumerate(certainties) if not is_certain]

    def _run_network(self, runtime: Runtime, input_tensors: Floats) -> list[Inference]:
        with self._network_lock:
            outputs = runtime.run(input_tensors)
        descriptors = build_ood_descriptors(input_tensors, outputs.features)
        distances = self._ood_detector.compute_distances(descriptors).tolist()
        return [
            Inference(logits=logits, maps=maps, distance=distance, runtime_name=runtime.name)
            for logits, maps, distance in zip(outputs.logits, outputs.maps, distances, strict=True)
        ]
