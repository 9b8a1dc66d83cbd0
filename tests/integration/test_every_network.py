"""Tests the paper's eight architectures, each with ReLU and with Swish."""

from itertools import product

import keras
import numpy as np
import pytest

from tests.support.images import create_topogram
from tests.support.markers import mark_slow
from toponode_model.architectures import PUBLISHED_SETTINGS, Architecture
from toponode_model.classifier import Classifier
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.errors import ModelError
from toponode_model.manifest import NetworkSpec
from toponode_model.networks.backbones import build_backbone
from toponode_model.networks.network import build_network
from toponode_model.networks.swish import Swish, replace_relu_with_swish
from toponode_model.topogram import read_topogram
from toponode_model.training.config import create_training_config
from toponode_model.training.train import train_model

ALL_NETWORK_NAMES = [
    f"{architecture}-{activation}"
    for architecture, activation in product(Architecture, ("relu", "swish"))
]
VGG16_SPEC = NetworkSpec(architecture="vgg16")


def count_relus(model):
    """Count the ReLUs in the layers' configurations, independently of the code under test."""
    return sum(
        type(layer).__name__ == "ReLU" or "relu" in str(layer.get_config().get("activation"))
        for layer in model.layers
    )


def get_weight_ids(model):
    return {id(weight) for weight in model.weights}


def get_backbone_kernels(model):
    return [
        weight for weight in model.weights if "kernel" in weight.name and "head" not in weight.path
    ]


@pytest.mark.parametrize(
    "architecture", [name if name == "vgg16" else mark_slow(name) for name in Architecture]
)
def test_replace_relu_with_swish_replaces_every_relu(architecture):
    original = build_backbone(
        NetworkSpec(architecture=architecture), PUBLISHED_SETTINGS[architecture].size
    )
    original_relu_count = count_relus(original)

    converted = replace_relu_with_swish(original)

    swish_layers = [layer for layer in converted.layers if isinstance(layer, Swish)]
    beta_ids = {id(layer.beta) for layer in swish_layers}
    assert original_relu_count > 0
    assert len(swish_layers) == original_relu_count
    assert count_relus(converted) == 0
    assert get_weight_ids(converted) - beta_ids == get_weight_ids(original)
    assert converted.output_shape == original.output_shape


@pytest.mark.parametrize_thorough("architecture", ["xception", "vgg16"], list(Architecture))
@pytest.mark.slow
def test_build_network_keeps_pretrained_weights_with_swish(architecture, tmp_path):
    settings = PUBLISHED_SETTINGS[architecture]
    pretrained_model = getattr(keras.applications, settings.name)(
        include_top=False, weights=None, input_shape=(settings.size, settings.size, 3)
    )
    weights_path = tmp_path / "notop.weights.h5"
    pretrained_model.save_weights(weights_path)

    network = build_network(NetworkSpec(architecture=architecture), 96, 2, str(weights_path))

    expected_kernels = get_backbone_kernels(pretrained_model)
    assert expected_kernels
    for actual, expected in zip(get_backbone_kernels(network), expected_kernels, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("spec", "weights", "expected_message"),
    [
        (VGG16_SPEC, "imagenet", "URL fetch failure.*--weights FILE"),
        (VGG16_SPEC, "invalid.h5", "cannot be loaded"),
        (VGG16_SPEC, "missing.h5", "no weights file"),
        (NetworkSpec(width=0.5), "imagenet", "only the full width"),
    ],
)
def test_build_network_rejects_unavailable_weights(
    spec, weights, expected_message, tmp_path, monkeypatch
):
    def fail_download(*_, **__):
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", fail_download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "invalid.h5").write_text("not HDF5")

    with pytest.raises(ModelError, match=expected_message):
        build_network(spec, 64, 2, weights)


@pytest.mark.parametrize(
    ("architecture", "size", "batch_size", "optimizer", "learning_rate"),
    [
        ("vgg16", 224, 18, "sgd", 0.01),
        ("resnet50", 224, 24, "sgd", 0.01),
        ("inceptionv3", 299, 24, "rmsprop", 0.045),
        ("inceptionresnetv2", 299, 12, "rmsprop", 0.045),
        ("nasnetlarge", 331, 4, "sgd", 0.01),
        ("nasnetmobile", 224, 24, "sgd", 0.01),
        ("mobilenetv2", 224, 48, "rmsprop", 0.045),
        ("xception", 299, 12, "sgd", 0.045),
    ],
)
def test_training_defaults_match_table_2_of_paper(
    architecture, size, batch_size, optimizer, learning_rate
):
    config = create_training_config(architecture=architecture)

    assert config.size == size
    assert config.batch_size == batch_size
    assert config.optimizer == optimizer
    assert config.learning_rate == learning_rate
    assert config.epochs == 50


@pytest.mark.timeout(1800)
@pytest.mark.parametrize_thorough(
    "network_name", ["vgg16-swish", "mobilenetv2-relu"], ALL_NETWORK_NAMES
)
@pytest.mark.slow
def test_trained_network_classifies_on_onnx_runtime(network_name, tmp_path):
    architecture, activation = network_name.split("-")
    write_phantoms(tmp_path / "data", 9)
    # The padding depends on whether the size is odd, so the test keeps the published parity.
    size = 76 - PUBLISHED_SETTINGS[architecture].size % 2
    config = create_training_config(
        architecture=architecture, activation=activation, size=size, epochs=1
    )

    result = train_model(tmp_path / "data", tmp_path / "bundle", config)
    (assessment,) = Classifier(result.bundle, "onnx").assess([read_topogram(create_topogram())])

    assert np.isfinite(result.history[0].loss)
    assert sum(assessment.probabilities.values()) == pytest.approx(1, abs=1e-5)
