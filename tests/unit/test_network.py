"""Xception-Swish is the network that the paper describes."""

import keras
import numpy as np
import pytest
from keras import layers

from toponode_model.manifest import NetworkSpec
from toponode_model.networks.network import build_network, build_serving_model
from toponode_model.networks.swish import Swish
from toponode_model.networks.xception import build_xception

NARROW_SPEC = NetworkSpec(width=0.06, depth=1)


def find_layers(model, *layer_types):
    return [layer for layer in model.layers if isinstance(layer, layer_types)]


@pytest.mark.slow
def test_build_xception_matches_keras_application():
    keras.utils.set_random_seed(0)
    reference_model = keras.applications.Xception(
        include_top=False, weights=None, input_shape=(299, 299, 3)
    )
    model = build_xception(299)
    rng = np.random.default_rng(0)
    # With its initial weights, a batch normalization is the identity and would not be tested.
    for layer in find_layers(reference_model, layers.BatchNormalization):
        shape = layer.gamma.shape
        gamma = rng.uniform(1.5, 2.5, shape)
        beta, moving_mean = rng.normal(0, 0.1, (2, *shape))
        layer.set_weights([gamma, beta, moving_mean, np.ones(shape)])
    model.set_weights(reference_model.get_weights())
    image = rng.uniform(-1, 1, (1, 299, 299, 3))

    expected = np.asarray(reference_model(image))

    assert expected.std() > 0.01
    np.testing.assert_allclose(model(image), expected, rtol=1e-5, atol=1e-6)


def test_build_network_defaults_to_published_network():
    network = build_network(NetworkSpec())

    names = [layer.name for layer in find_layers(network, layers.Conv2D, layers.SeparableConv2D)]
    block_names = {name.split("_")[0] for name in names}
    assert network.input_shape == (None, 299, 299, 3)
    assert len([name for name in names if "shortcut" not in name]) == 36
    assert len(block_names) == 14
    assert find_layers(network, layers.ReLU, layers.Activation) == []
    assert len(find_layers(network, Swish)) == 35 + 1  # 35 in the backbone and 1 in the head.
    assert [type(layer) for layer in network.layers[-3:-1]] == [
        layers.GlobalAveragePooling2D,
        Swish,
    ]
    assert round(network.count_params() / 1e5) == 209


@pytest.mark.parametrize("class_count", [2, 3])
def test_build_network_accepts_input_size_and_class_count(class_count):
    network = build_network(NARROW_SPEC, 80, class_count)
    assert network(np.zeros((2, 80, 80, 3))).shape == (2, class_count)


def test_swish_applies_one_beta_per_channel():
    x = np.array([[1.0, -2.0, 3.0]], np.float32)
    beta = np.array([0.5, 1.0, 2.0], np.float32)
    layer = Swish()
    layer.build(x.shape)
    layer.beta.assign(beta)

    np.testing.assert_allclose(layer(x), x / (1 + np.exp(-beta * x)), rtol=1e-6)


def test_training_step_updates_every_swish_layer():
    keras.utils.set_random_seed(0)
    network = build_network(NARROW_SPEC, 80)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)

    network.train_on_batch(np.random.default_rng(0).normal(size=(6, 80, 80, 3)), np.arange(6) % 3)

    for layer in find_layers(network, Swish):
        assert np.any(np.asarray(layer.beta) != 1), layer.name


@pytest.mark.parametrize("activation", ["swish", "relu"])
def test_activation_map_mean_equals_logit(activation):
    """The logit is the map's mean plus the bias, whose initial value is 0."""
    keras.utils.set_random_seed(0)
    network = build_network(NARROW_SPEC.model_copy(update={"activation": activation}), 96)
    for layer in find_layers(network, layers.BatchNormalization):
        layer.beta.assign(np.random.default_rng(0).normal(size=layer.beta.shape))
    input_tensors = np.random.default_rng(0).normal(size=(2, 96, 96)).astype(np.float32)

    logits, _, maps = build_serving_model(network)(input_tensors)

    assert np.abs(logits).max() > 0.01
    np.testing.assert_allclose(np.mean(maps, axis=(1, 2)), logits, atol=1e-5)
