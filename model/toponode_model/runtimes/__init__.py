"""The inference engines that run a bundle's network, and their common interface."""

from typing import NamedTuple, Protocol

from toponode_model.utils.arrays import Floats


class Outputs(NamedTuple):
    """The network's outputs for a batch of images."""

    logits: Floats  # Shape: (images, classes).
    features: Floats  # The pooled features. Shape: (images, channels).
    maps: Floats  # The class activation maps. Shape: (images, rows, columns, classes).


class Runtime(Protocol):
    """An inference engine with a loaded network."""

    name: str
    batch_size: int  # The number of images that the engine processes most efficiently at once.

    def run(self, input_tensors: Floats) -> Outputs:
        """Run the network on `input_tensors`, whose shape is (images, size, size)."""
        ...
