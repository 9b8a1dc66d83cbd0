"""Xception (Chollet, 2017) up to its last feature map, at any width and depth."""

from typing import Any

import keras
from keras import layers


def build_xception(input_size: int, width: float = 1.0, depth: int = 8) -> keras.Model:
    """Build Xception with `depth` middle modules, and channel counts multiplied by `width`.

    The defaults give 36 convolutions in 14 modules, as in `keras.applications.Xception`.
    """

    def scale_channels(channel_count: int) -> int:
        return max(8, round(channel_count * width / 8) * 8)

    image = keras.Input((input_size, input_size, 3), name="image")

    # Entry flow
    x = _apply_convolution(image, scale_channels(32), "block1_conv1", kernel_size=3, strides=2)
    x = _apply_relu(x, "block1_conv1")
    x = _apply_convolution(x, scale_channels(64), "block1_conv2", kernel_size=3)
    x = _apply_relu(x, "block1_conv2")
    for block_number, channel_count in ((2, 128), (3, 256), (4, 728)):
        channels = scale_channels(channel_count)
        x = _apply_downsampling_block(x, block_number, channels, channels)

    # Middle flow
    for block_number in range(5, 5 + depth):
        residual = x
        for index in (1, 2, 3):
            name = f"block{block_number}_sepconv{index}"
            x = _apply_relu(x, name)
            x = _apply_separable_convolution(x, scale_channels(728), name)
        x = layers.Add(name=f"block{block_number}_add")([x, residual])

    # Exit flow
    x = _apply_downsampling_block(x, 5 + depth, scale_channels(728), scale_channels(1024))
    for index, channel_count in ((1, 1536), (2, 2048)):
        name = f"block{6 + depth}_sepconv{index}"
        x = _apply_separable_convolution(x, scale_channels(channel_count), name)
        x = _apply_relu(x, name)

    return keras.Model(image, x, name="xception")


def _apply_downsampling_block(
    x: Any, block_number: int, hidden_channels: int, output_channels: int
) -> Any:
    """Apply a residual module that halves the height and the width."""
    block = f"block{block_number}"
    residual = _apply_convolution(
        x, output_channels, f"{block}_shortcut", kernel_size=1, strides=2, padding="same"
    )
    if block_number > 2:  # Block 1 already ends with a ReLU.
        x = _apply_relu(x, f"{block}_sepconv1")
    x = _apply_separable_convolution(x, hidden_channels, f"{block}_sepconv1")
    x = _apply_relu(x, f"{block}_sepconv2")
    x = _apply_separable_convolution(x, output_channels, f"{block}_sepconv2")
    x = layers.MaxPooling2D(3, strides=2, padding="same", name=f"{block}_pool")(x)
    return layers.Add(name=f"{block}_add")([x, residual])


def _apply_convolution(x: Any, channel_count: int, name: str, **options: Any) -> Any:
    """Apply a convolution with the `options` of `Conv2D`, and then batch normalization."""
    x = layers.Conv2D(channel_count, use_bias=False, name=name, **options)(x)
    return layers.BatchNormalization(name=f"{name}_bn")(x)


def _apply_separable_convolution(x: Any, channel_count: int, name: str) -> Any:
    """Apply a 3 by 3 depthwise separable convolution, and then batch normalization."""
    x = layers.SeparableConv2D(channel_count, 3, padding="same", use_bias=False, name=name)(x)
    return layers.BatchNormalization(name=f"{name}_bn")(x)


def _apply_relu(x: Any, convolution_name: str) -> Any:
    return layers.ReLU(name=f"{convolution_name}_act")(x)
