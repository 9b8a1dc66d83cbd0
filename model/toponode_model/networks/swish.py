"""The trainable Swish activation (equation 6 of the paper), and its substitution for ReLU."""

from typing import Any

import keras
from keras import ops


class Swish(keras.layers.Layer):
    """x·sigmoid(βx), with a trainable β for each channel."""

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Create one β for each channel, with the initial value 1."""
        self.beta = self.add_weight(name="beta", shape=(input_shape[-1],), initializer="ones")

    def call(self, x: Any) -> Any:
        """Apply the activation to each element of `x`."""
        return x * ops.sigmoid(self.beta * x)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Return `input_shape`, because the activation is element-wise."""
        return input_shape


def replace_relu_with_swish(model: keras.Model) -> keras.Model:
    """Return a model with a Swish for each ReLU, which shares all other layers with `model`.

    Keras expresses ReLU in three ways: as a ReLU layer (with or without a cap), as an Activation
    layer, and as the `activation` of another layer. A layer of the third kind is modified in place:
    its `activation` becomes linear, which also changes `model`.
    """

    def call_layer(layer: keras.Layer, *inputs: Any, **options: Any) -> Any:
        if not _has_relu(layer):
            return layer(*inputs, **options)
        if isinstance(layer, keras.layers.ReLU | keras.layers.Activation):
            return Swish(name=layer.name)(*inputs)
        layer.activation = keras.activations.linear
        return Swish(name=f"{layer.name}_act")(layer(*inputs, **options))

    return keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_layer
    )


def _has_relu(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.ReLU):
        return True
    return getattr(layer, "activation", None) in (keras.activations.relu, keras.activations.relu6)
