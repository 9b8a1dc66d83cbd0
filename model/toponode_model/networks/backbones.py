"""Builds each architecture as published, with ReLU, up to its last feature map."""

from pathlib import Path

import keras

from toponode_model.architectures import (
    IMAGENET_WEIGHTS,
    NO_PRETRAINED_WEIGHTS,
    PUBLISHED_SETTINGS,
    Architecture,
)
from toponode_model.errors import ModelError
from toponode_model.manifest import NetworkSpec
from toponode_model.networks.xception import build_xception

# These were pretrained on values from 0 to 255, minus ImageNet's mean blue, green and red.
_CAFFE_STYLE_ARCHITECTURES = (Architecture.VGG16, Architecture.RESNET50)
_IMAGENET_BGR_MEANS = (103.939, 116.779, 123.68)
_FROM_SCRATCH_HINT = "To train from scratch instead, pass --weights none."


def build_backbone(
    spec: NetworkSpec, input_size: int, weights: str = NO_PRETRAINED_WEIGHTS
) -> keras.Model:
    """Build the backbone that `spec` describes, and initialize it from `weights`.

    `weights` is "none", "imagenet", or the path of a Keras weights file without the top layers.
    Raise `ModelError` if the weights cannot be loaded.
    """
    if spec.architecture is Architecture.XCEPTION:
        backbone = build_xception(input_size, spec.width, spec.depth)
    else:
        backbone = _build_keras_application(spec.architecture, input_size, weights=None)
    if weights != NO_PRETRAINED_WEIGHTS:
        backbone.set_weights(_load_pretrained_model(spec, weights).get_weights())
    return backbone


def build_input_scaling(spec: NetworkSpec) -> keras.Layer | None:
    """Return a layer that maps inputs from [-1, 1] to the pretrained range, or None if equal."""
    if spec.architecture not in _CAFFE_STYLE_ARCHITECTURES:
        return None
    offsets = [127.5 - mean for mean in _IMAGENET_BGR_MEANS]
    return keras.layers.Rescaling(127.5, offsets, name="scaling")


def _build_keras_application(
    architecture: Architecture, input_size: int, weights: str | None
) -> keras.Model:
    build_model = getattr(keras.applications, PUBLISHED_SETTINGS[architecture].name)
    return build_model(include_top=False, weights=weights, input_shape=(input_size, input_size, 3))


def _load_pretrained_model(spec: NetworkSpec, weights: str) -> keras.Model:
    settings = PUBLISHED_SETTINGS[spec.architecture]
    if not spec.is_full_size:
        raise ModelError(
            f"Pretrained weights fit only the full width and depth, not width {spec.width:g} and "
            f"depth {spec.depth}. {_FROM_SCRATCH_HINT}"
        )
    if weights != IMAGENET_WEIGHTS and not Path(weights).is_file():
        raise ModelError(
            f'There is no weights file {weights}. Set --weights to a file, "imagenet" or "none".'
        )
    try:
        # Some architectures load weights only at the published size. The weights fit any size.
        return _build_keras_application(spec.architecture, settings.size, weights)
    except Exception as error:  # Keras raises a bare Exception if a download fails.
        cause = " ".join(str(error).split())[:200]
        raise ModelError(
            f"The weights ({weights}) for {settings.name} cannot be loaded: {cause}. Pass Keras's "
            f'"notop" file for {settings.name} with --weights FILE. {_FROM_SCRATCH_HINT}'
        ) from error
