"""Builds the trainable network, and the serving model that shares its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import layers, ops

from toponode_model.architectures import NO_PRETRAINED_WEIGHTS
from toponode_model.manifest import NetworkSpec
from toponode_model.networks.backbones import build_backbone, build_input_scaling
from toponode_model.networks.swish import Swish, replace_relu_with_swish

# With Keras's defaults of 0.99 and more, the moving statistics lag far behind the weights after a
# short training.
_BATCH_NORM_MOMENTUM = 0.9


@contextmanager
def use_dtype_policy(policy: str) -> Iterator[None]:
    """Set Keras's global dtype `policy` for the layers that are created within the block."""
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def build_network(
    spec: NetworkSpec,
    input_size: int = 299,
    class_count: int = 3,
    weights: str = NO_PRETRAINED_WEIGHTS,
) -> keras.Model:
    """Build the backbone of `spec` with the paper's classification head.

    The network maps a square image with three channels to one logit for each class. `weights`
    initializes the backbone, as in `build_backbone`.
    """
    uses_swish = spec.activation == "swish"
    backbone = build_backbone(spec, input_size, weights)
    if uses_swish:
        backbone = replace_relu_with_swish(backbone)
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = _BATCH_NORM_MOMENTUM

    if scaling := build_input_scaling(spec):
        image = keras.Input((input_size, input_size, 3))
        x = backbone(scaling(image))
    else:
        image = backbone.input
        x = backbone.output
    x = layers.GlobalAveragePooling2D(name="head_pool", dtype="float32")(x)
    if uses_swish:
        x = Swish(name="head_act", dtype="float32")(x)
    logits = layers.Dense(class_count, name="head_logits", dtype="float32")(x)
    return keras.Model(image, logits, name=f"{spec.architecture}_{spec.activation}")


class _ServingModel(keras.Model):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(name="serving", dtype="float32")
        pooling = network.get_layer("head_pool")
        self.trunk = keras.Model(network.input, [pooling.input, pooling.output, network.output])
        self.built = True

    def call(self, input_tensors: Any) -> tuple[Any, Any, Any]:
        """Return the logits, the pooled features and the class activation maps."""
        images = ops.repeat(ops.expand_dims(input_tensors, -1), 3, axis=-1)
        feature_map, features, logits = self.trunk(images, training=False)
        # The head's Swish multiplies each pooled feature by a gate. With the same gate applied to
        # the feature map, each logit equals the mean of its class activation map plus its bias, so
        # the maps need no gradient computation.
        feature_map = ops.cast(feature_map, "float32")
        for layer in self.trunk.layers:
            if layer.name == "head_act":
                feature_map *= ops.sigmoid(layer.beta * features)[:, None, None, :]
        maps = ops.matmul(feature_map, self.trunk.get_layer("head_logits").kernel)
        return logits, features, maps


def build_serving_model(network: keras.Model) -> keras.Model:
    """Wrap `network` to map grayscale inputs to logits, features and activation maps at once."""
    return _ServingModel(network)
