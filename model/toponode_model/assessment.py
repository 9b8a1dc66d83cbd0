"""The result of classifying one topogram."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from toponode_model.enums import Label, Verdict
from toponode_model.utils.arrays import Floats


@overload
def compute_polyp_score(probabilities: Mapping[Label, float] | Mapping[str, float]) -> float: ...
@overload
def compute_polyp_score[T: np.floating](probabilities: NDArray[T]) -> NDArray[T]: ...
def compute_polyp_score(probabilities: Any) -> Any:
    """Return the probability of a polyp of any size, which is 1 minus that of the class "none".

    `probabilities` is a mapping from label to probability, or an array whose last axis has the
    classes in the order of `LABELS_BY_CLASS_COUNT`.
    """
    if isinstance(probabilities, Mapping):
        return 1 - float(probabilities[Label.NONE])
    return 1 - probabilities[..., 0]


@dataclass(frozen=True, eq=False)
class Attention:
    """The class activation map of "polyp" against "none", over the network's field of view.

    Lengths are millimeters from the topogram's top left corner. The square field of view can
    extend beyond the topogram's edges.
    """

    heat: Floats  # A coarse square grid of values from 0 to 1.
    top: float
    left: float
    side: float  # The side length of the field of view.

    def as_json(self) -> dict[str, Any]:
        """Return the JSON object that the database stores."""
        return {
            "heat": self.heat.astype(float).round(3).tolist(),
            "top": self.top,
            "left": self.left,
            "side": self.side,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse a JSON object that `as_json` returned."""
        heat = np.array(stored["heat"], np.float32)
        return cls(heat, stored["top"], stored["left"], stored["side"])


@dataclass(frozen=True, eq=False)
class Assessment:
    """The verdict on one topogram, and the values on which it is based."""

    verdict: Verdict
    reason: str | None = None  # A sentence that explains the verdict `not_assessed`.
    size: Label | None = None  # Small or large, if a three-class model finds a polyp.
    # Also set for an out-of-distribution image, whose probabilities no report may show.
    probabilities: dict[Label, float] | None = None
    # The distance from the training images, divided by the bundle's out-of-distribution threshold.
    distance: float | None = None
    attention: Attention | None = None  # None if the verdict is `not_assessed`.
    is_partial: bool = False  # Part of the colon is outside the scan or the field of view.
    runtime: str | None = None  # The runtime that gave the verdict; None if no network was run.

    @property
    def score(self) -> float | None:
        """The probability of a polyp of any size, or None if there are no probabilities."""
        if self.probabilities is None:
            return None
        return compute_polyp_score(self.probabilities)
