"""Classifies topograms with a bundle, for the node, `toponode classify` and evaluation alike."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain

import numpy as np

from toponode_model.assessment import Assessment, Attention, compute_polyp_score
from toponode_model.bundle import RUNTIME_FILES, Bundle
from toponode_model.enums import RuntimeName, Verdict
from toponode_model.preprocessing import (
    Frame,
    extract_input_tensor,
    get_rejection_reason,
    locate_frame,
)
from toponode_model.runtimes.fallback import FallbackRuntime, Inference
from toponode_model.runtimes.selection import select_runtimes
from toponode_model.topogram import Topogram
from toponode_model.utils.arrays import Floats


def compute_softmax(logits: Floats) -> Floats:
    """Convert `logits` to probabilities along the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


class Classifier:
    """A loaded bundle whose runtime has passed its self-check.

    The constructor raises `ModelError` if the bundle cannot run on this machine.
    """

    def __init__(self, bundle: Bundle, runtime: RuntimeName = "auto") -> None:
        selection = select_runtimes(bundle, runtime)
        self.manifest = bundle.manifest
        self.runtime = selection.primary  # Classifies each image before any fp32 fallback.
        self.fallback_reason = selection.fallback_reason  # Why a faster runtime was not selected.
        self._fallback_runtime = FallbackRuntime(bundle, selection)
        self._reports_size = self.manifest.reports_size
        # One thread preprocesses a batch while the other runs the network.
        self._executor = ThreadPoolExecutor(2)

    @property
    def prefetch_count(self) -> int:
        """The number of topograms to submit at once to keep the network busy."""
        return max(8, 2 * self.runtime.batch_size)

    def get_graph_checksum(self, runtime_name: str) -> str:
        """Return the SHA-256 of the graph or weights file that `runtime_name` loads."""
        return self.manifest.checksums[RUNTIME_FILES[runtime_name]]

    def get_skip_reason(self, topogram: Topogram) -> str | None:
        """Return a reason if the model was not trained on the view of `topogram`, or else None."""
        if topogram.view in self.manifest.views:
            return None
        views = " and ".join(self.manifest.views)
        return f"The view is {topogram.view}, and the model was trained on {views} views only."

    def assess(self, topograms: Sequence[Topogram]) -> list[Assessment]:
        """Return one assessment for each of `topograms`, in the same order."""
        return list(self.iter_assessments(topograms))

    def iter_assessments(self, topograms: Sequence[Topogram]) -> Iterator[Assessment]:
        """Start to assess `topograms` in the background, and return an iterator of the results.

        The network continues with later topograms while the caller handles each assessment.
        """
        batches = batched(topograms, self.runtime.batch_size, strict=False)
        return chain.from_iterable(self._executor.map(self._assess_batch, batches))

    def classify_tensors(self, input_tensors: Floats, frames: Sequence[Frame]) -> list[Assessment]:
        """Classify preprocessed `input_tensors`, whose fields of view are `frames`."""
        inferences = self._fallback_runtime.infer(input_tensors)
        return list(map(self._build_assessment, inferences, frames, strict=True))

    def _assess_batch(self, topograms: Sequence[Topogram]) -> list[Assessment]:
        preprocessing = self.manifest.preprocessing
        assessments: dict[int, Assessment] = {}
        frames: dict[int, Frame] = {}
        input_tensors = []
        for index, topogram in enumerate(topograms):
            if reason := self.get_skip_reason(topogram) or get_rejection_reason(
                topogram, preprocessing
            ):
                assessments[index] = Assessment(Verdict.NOT_ASSESSED, reason)
            else:
                frames[index] = locate_frame(topogram, preprocessing)
                input_tensors.append(extract_input_tensor(topogram, preprocessing, frames[index]))
        if frames:
            network_assessments = self.classify_tensors(
                np.stack(input_tensors), list(frames.values())
            )
            assessments.update(zip(frames, network_assessments, strict=True))
        return [assessments[index] for index in range(len(topograms))]

    def _build_assessment(self, inference: Inference, frame: Frame) -> Assessment:
        """Apply the calibration, the out-of-distribution limit and the threshold to `inference`."""
        manifest = self.manifest
        if not (np.isfinite(inference.logits).all() and np.isfinite(inference.distance)):
            return Assessment(
                Verdict.NOT_ASSESSED,
                "The network gave no finite score.",
                runtime=inference.runtime_name,
            )

        calibrated = compute_softmax(inference.logits / manifest.calibration.temperature)
        probabilities = dict(zip(manifest.classes, calibrated.tolist(), strict=True))
        if inference.distance > 1:
            return Assessment(
                Verdict.NOT_ASSESSED,
                f"The image is unlike the {manifest.trained_on} that the model was trained on.",
                probabilities=probabilities,
                distance=inference.distance,
                runtime=inference.runtime_name,
            )

        score = compute_polyp_score(probabilities)
        is_positive = score >= manifest.threshold
        polyp_index = 1 + int(inference.logits[1:].argmax())  # The most likely polyp class.
        polyp_map = inference.maps[..., polyp_index] - inference.maps[..., 0]
        return Assessment(
            Verdict.POLYP_FOUND if is_positive else Verdict.NO_POLYP_FOUND,
            size=manifest.classes[polyp_index] if is_positive and self._reports_size else None,
            probabilities=probabilities,
            distance=inference.distance,
            attention=Attention(
                heat=_normalize_activation_map(polyp_map, score),
                top=frame.top,
                left=frame.left,
                side=manifest.preprocessing.field_mm,
            ),
            is_partial=not frame.contains_colon,
            runtime=inference.runtime_name,
        )


def _normalize_activation_map(activation_map: Floats, score: float) -> Floats:
    """Map the median of `activation_map` to 0 and its peak to `score`.

    A negative image has a low score, so all values of its normalized map are low.
    """
    above_median = np.maximum(activation_map - np.median(activation_map), 0)
    return np.asarray(above_median * score / max(above_median.max(), 1e-12), np.float32)
