"""Exports a network's serving model to ONNX."""

from pathlib import Path

import keras
import onnx
import tensorflow as tf
import tf2onnx

from toponode_model.manifest import ONNX_INPUT_NAME, ONNX_OUTPUT_NAMES
from toponode_model.networks.folding import fold_operations
from toponode_model.networks.network import build_serving_model

_OPSET_VERSION = 17


def export_onnx(network: keras.Model, path: Path) -> None:
    """Write the optimized ONNX graph of `network` to `path`."""
    model = convert_to_onnx(network)
    fold_operations(model)
    path.write_bytes(model.SerializeToString())


def convert_to_onnx(network: keras.Model) -> onnx.ModelProto:
    """Convert the serving model of `network` to ONNX, with only the converter's optimizations."""
    serving_model = build_serving_model(network)
    input_size = network.input_shape[1]
    signature = [tf.TensorSpec((None, input_size, input_size), tf.float32, name=ONNX_INPUT_NAME)]
    function = tf.function(lambda input_tensors: serving_model(input_tensors), autograph=False)
    model: onnx.ModelProto
    model, _ = tf2onnx.convert.from_function(function, signature, opset=_OPSET_VERSION)
    _shorten_names(model.graph)
    return model


def _shorten_names(graph: onnx.GraphProto) -> None:
    """Give the outputs their fixed names, and number all other tensors.

    The converter names each tensor by its whole call path. In a narrow network, those names take
    more space than the weights.
    """
    new_names = {"": "", ONNX_INPUT_NAME: ONNX_INPUT_NAME}  # "" is an omitted optional input.
    for output, name in zip(graph.output, ONNX_OUTPUT_NAMES, strict=True):
        new_names[output.name] = name

    def get_new_name(name: str) -> str:
        return new_names.setdefault(name, f"v{len(new_names)}")

    for node in graph.node:
        node.name = ""
        node.input[:] = [get_new_name(name) for name in node.input]
        node.output[:] = [get_new_name(name) for name in node.output]
    for tensor in (*graph.initializer, *graph.output, *graph.value_info):
        tensor.name = get_new_name(tensor.name)
