"""Perturbs an input tensor with realistic artifacts that a small validation set can lack."""

from toponode_model.topogram import MAX_NORMALIZED_VALUE

_MAX_IMPLANT_FRACTION = 0.12  # Of the tensor's side length.
_MAX_SPECK_COUNT = 40
_MAX_NOISE_DEVIATION = 0.08


def perturb_tensor(input_tensor, rng):
    """Return a copy with an implant, specks of contrast agent, or noise, of random strength."""
    perturbed = input_tensor.copy()
    size = len(perturbed)
    strength = rng.uniform(0.05, 1)

    def add_bright_rectangle(max_side_length):
        top, left = rng.integers(size // 5, 4 * size // 5, 2)
        height, width = 1 + (max_side_length * rng.uniform(0.3, 1, 2)).astype(int)
        perturbed[top : top + height, left : left + width] = 2 * MAX_NORMALIZED_VALUE - 1

    match rng.integers(3):
        case 0:
            add_bright_rectangle(strength * _MAX_IMPLANT_FRACTION * size)
        case 1:
            for _ in range(round(strength * _MAX_SPECK_COUNT)):
                add_bright_rectangle(3)
        case _:
            perturbed += rng.normal(0, strength * _MAX_NOISE_DEVIATION, perturbed.shape)
    return perturbed
