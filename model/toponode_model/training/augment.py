"""Data augmentation: the six copies of each training image that the paper uses (section 3.1)."""

from enum import IntEnum

import numpy as np
from PIL import Image

from toponode_model.preprocessing import AIR_VALUE
from toponode_model.utils.arrays import Floats

_MAX_ROTATION_DEGREES = 10.0
# The paper gives the shift as "0.5", which would move half of the colon out of view.
_MAX_SHIFT_FRACTION = 0.05
_MAX_CROP_FRACTION = 0.08  # Applies to each edge.


class Augmentation(IntEnum):
    """The transformation that produces one copy of an image.

    A bundle's `split.csv` stores the values, and an evaluation's `splits.csv` stores the names.
    """

    ORIGINAL = 0
    TURNED_LEFT = 1
    TURNED_RIGHT = 2
    SHIFTED_UP_RIGHT = 3
    SHIFTED_DOWN_LEFT = 4
    CROPPED = 5


_ROTATION_SIGNS = {Augmentation.TURNED_LEFT: 1, Augmentation.TURNED_RIGHT: -1}
_SHIFT_SIGNS = {Augmentation.SHIFTED_UP_RIGHT: 1, Augmentation.SHIFTED_DOWN_LEFT: -1}


def augment_tensor(
    input_tensor: Floats, augmentation: Augmentation, rng: np.random.Generator
) -> Floats:
    """Apply `augmentation` to the square `input_tensor`, with a magnitude drawn from `rng`."""
    if augmentation is Augmentation.ORIGINAL:
        return input_tensor
    size = len(input_tensor)
    if augmentation is Augmentation.CROPPED:
        # The crop is padded and not enlarged, because the classes are sizes in millimeters.
        margin = 1 + int(rng.uniform(0, _MAX_CROP_FRACTION) * size)
        return np.pad(
            input_tensor[margin:-margin, margin:-margin], margin, constant_values=AIR_VALUE
        )
    angle_degrees = rng.uniform(0, _MAX_ROTATION_DEGREES) * _ROTATION_SIGNS.get(augmentation, 0)
    shift_pixels = rng.uniform(0, _MAX_SHIFT_FRACTION * size, 2)
    right_pixels, up_pixels = shift_pixels * _SHIFT_SIGNS.get(augmentation, 0)
    transformed_image = Image.fromarray(input_tensor).rotate(
        angle_degrees,
        Image.Resampling.BILINEAR,
        translate=(right_pixels, -up_pixels),
        fillcolor=AIR_VALUE,
    )
    return np.asarray(transformed_image)
