"""Runtime names, views, class labels and verdicts. This module imports no third-party library."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, TypeGuard, get_args

# The runtimes that compute in fp32.
ReferenceRuntimeName = Literal["onnx", "keras"]
# The runtimes that fall back to fp32 for an image within a decision margin.
ReducedPrecisionRuntimeName = Literal["onnx-int8", "keras-fp16"]
RuntimeName = Literal["auto", ReferenceRuntimeName, ReducedPrecisionRuntimeName]

PHANTOM_MANUFACTURER = "Toponode"  # The value of Manufacturer in every phantom image.


def are_phantoms(scanner_names: Iterable[str]) -> bool:
    """Return True if all of `scanner_names` belong to simulated phantom scanners."""
    return all(name.startswith(PHANTOM_MANUFACTURER) for name in scanner_names)


def is_reduced_precision(runtime_name: str) -> TypeGuard[ReducedPrecisionRuntimeName]:
    """Return True if the runtime `runtime_name` computes with less precision than fp32."""
    return runtime_name in get_args(ReducedPrecisionRuntimeName)


class View(StrEnum):
    """The projection of a topogram. An upright image has the head at the top."""

    FRONTAL = "frontal"  # Upright, the patient's left is on the right of the image.
    LATERAL = "lateral"  # Upright, the patient's back is on the right of the image.
    OBLIQUE = "oblique"


class Label(StrEnum):
    """A class that a model predicts, or that a data set assigns to an image."""

    NONE = "none"
    POLYP = "polyp"  # A polyp of either size.
    SMALL = "small"  # 6 to 9 mm.
    LARGE = "large"  # 10 mm or more.


# The order of the network's outputs for each class count. "none" is always first.
LABELS_BY_CLASS_COUNT = {2: (Label.NONE, Label.POLYP), 3: (Label.NONE, Label.SMALL, Label.LARGE)}


def get_class_index(label: Label, class_count: int) -> int:
    """Return the output index of `label` in a model with two or three classes."""
    if class_count == 2:
        return 0 if label is Label.NONE else 1
    return LABELS_BY_CLASS_COUNT[3].index(label)


class Verdict(StrEnum):
    """The result of classifying a topogram or a study."""

    POLYP_FOUND = "polyp_found"
    NO_POLYP_FOUND = "no_polyp_found"
    NOT_ASSESSED = "not_assessed"
