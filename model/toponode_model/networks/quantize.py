"""Quantizes a graph's pointwise convolutions, which dominate its computation, to int8."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, helper

from toponode_model.manifest import ONNX_INPUT_NAME
from toponode_model.networks.graph import EditableGraph
from toponode_model.utils.arrays import Floats

_INT8_MAX = 127
_RANGE_HEADROOM = 1.25  # The quantized range, as a multiple of the peak in calibration.
_EPSILON = 1e-12
_INT8_PEAKS_OUTPUT_NAME = "levels"


def quantize_graph(
    source_path: Path, output_path: Path, calibration_tensors: Sequence[Floats]
) -> None:
    """Write an int8 version of the graph at `source_path` to `output_path`.

    `calibration_tensors` determine the range of each activation. The new graph has a fourth output
    with the peak magnitude of each quantized channel, from which the runtime detects saturation.
    Raise `ValueError` if the network has no separable convolutions.
    """
    model = onnx.load(source_path)
    graph = EditableGraph(model.graph)
    convolutions = [node for node in graph.nodes if _is_pointwise_after_depthwise(graph, node)]
    if not convolutions:
        raise ValueError("the network has no separable convolutions")
    input_names = [convolution.input[0] for convolution in convolutions]
    peaks_by_convolution = _measure_channel_peaks(model, input_names, calibration_tensors)

    int8_peak_names = []
    for convolution, channel_peaks in zip(convolutions, peaks_by_convolution, strict=True):
        input_peak = _equalize_channel_ranges(graph, convolution, channel_peaks)
        int8_peak_names.append(_quantize_convolution(graph, convolution, input_peak))
    graph.nodes.append(
        helper.make_node("Concat", int8_peak_names, [_INT8_PEAKS_OUTPUT_NAME], axis=1)
    )
    graph.output_names.add(_INT8_PEAKS_OUTPUT_NAME)
    model.graph.output.append(helper.make_empty_tensor_value_info(_INT8_PEAKS_OUTPUT_NAME))
    graph.write_to(model.graph)

    # Most of the quantization error is the same for every image, so a bias cancels it.
    reference_logits = _compute_mean_logits(onnx.load(source_path), calibration_tensors)
    _add_logit_bias(model, reference_logits - _compute_mean_logits(model, calibration_tensors))
    output_path.write_bytes(model.SerializeToString())


def _compute_mean_logits(model: onnx.ModelProto, input_tensors: Sequence[Floats]) -> Floats:
    """Return the mean logits over `input_tensors`.

    The int8 operators are disabled, because their results depend on the processor.
    """
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    logits = []
    for tensor in input_tensors:
        (batch_logits,) = session.run(["logits"], {ONNX_INPUT_NAME: tensor[None]})
        logits.append(batch_logits[0])
    return np.asarray(np.mean(logits, axis=0), np.float32)


def _add_logit_bias(model: onnx.ModelProto, bias: Floats) -> None:
    graph = EditableGraph(model.graph)
    graph.producers["logits"].output[0] = "unshifted"
    graph.nodes.append(helper.make_node("Add", ["unshifted", graph.add_constant(bias)], ["logits"]))
    graph.write_to(model.graph)


def _is_pointwise_after_depthwise(graph: EditableGraph, node: NodeProto) -> bool:
    """Return True if `node` is a 1 by 1 convolution, and the only consumer of a depthwise one."""
    if node.op_type != "Conv":
        return False
    preceding_convolution = graph.find_producer(node.input[0], "Conv")
    if not preceding_convolution or len(graph.consumers[node.input[0]]) != 1:
        return False
    # A kernel's shape is (output channels, input channels per group, height, width).
    preceding_shape = graph.constants[preceding_convolution.input[1]].shape
    shape = graph.constants[node.input[1]].shape
    return bool(preceding_shape[1] == 1 and shape[1:] == (preceding_shape[0], 1, 1))


def _measure_channel_peaks(
    model: onnx.ModelProto, tensor_names: list[str], input_tensors: Sequence[Floats]
) -> list[Floats]:
    """Return, for each of `tensor_names`, each channel's peak magnitude over `input_tensors`."""
    instrumented_model = onnx.ModelProto()
    instrumented_model.CopyFrom(model)
    instrumented_model.graph.output.extend(map(helper.make_empty_tensor_value_info, tensor_names))
    session = onnxruntime.InferenceSession(instrumented_model.SerializeToString())
    peaks_by_image = []
    for tensor in input_tensors:
        activations = session.run(tensor_names, {ONNX_INPUT_NAME: tensor[None]})
        peaks_by_image.append([np.abs(values).max(axis=(0, 2, 3)) for values in activations])
    return [np.max(peaks, axis=0) for peaks in zip(*peaks_by_image, strict=True)]


def _equalize_channel_ranges(
    graph: EditableGraph, pointwise: NodeProto, channel_peaks: Floats
) -> float:
    """Give each input channel and its weights the same range, and return the input's new peak.

    The depthwise and the pointwise kernel absorb the scaling, so it adds no operation.
    """
    kernel = graph.constants[pointwise.input[1]]
    kernel_peaks = np.abs(kernel).max(axis=(0, 2, 3))
    scales = np.sqrt((channel_peaks + _EPSILON) / (kernel_peaks + _EPSILON))
    depthwise = graph.producers[pointwise.input[0]]
    for index, name in enumerate(depthwise.input[1:], 1):  # The kernel and the bias.
        graph.replace_constant_input(depthwise, index, (graph.constants[name].T / scales).T)
    graph.replace_constant_input(pointwise, 1, kernel * scales[:, None, None])
    return float((channel_peaks / scales).max())


def _quantize_convolution(graph: EditableGraph, convolution: NodeProto, input_peak: float) -> str:
    """Insert QuantizeLinear and DequantizeLinear nodes, which a runtime fuses with `convolution`.

    Return the name of a new tensor that has the peak magnitude of each quantized input channel.
    """
    kernel = graph.constants[convolution.input[1]]
    kernel_scales = np.abs(kernel).max(axis=(1, 2, 3)) / _INT8_MAX + _EPSILON
    int8_kernel = np.rint(kernel / kernel_scales[:, None, None, None]).astype(np.int8)
    input_scale = np.float32(_RANGE_HEADROOM * input_peak / _INT8_MAX + _EPSILON)
    scale_and_zero_point = [graph.add_constant(input_scale), graph.add_constant(np.int8(0))]
    kernel_inputs = [
        graph.add_constant(int8_kernel),
        graph.add_constant(kernel_scales.astype(np.float32)),
        graph.add_constant(np.zeros(len(kernel_scales), np.int8)),
    ]

    prefix = convolution.output[0]
    int8_input = f"{prefix}q"
    dequantized_input = f"{prefix}v"
    dequantized_kernel = f"{prefix}w"
    int8_magnitudes = f"{prefix}s"
    int8_peaks = f"{prefix}l"
    node_index = next(index for index, node in enumerate(graph.nodes) if node is convolution)
    graph.nodes[node_index:node_index] = [
        helper.make_node(
            "QuantizeLinear", [convolution.input[0], *scale_and_zero_point], [int8_input]
        ),
        helper.make_node(
            "DequantizeLinear", [int8_input, *scale_and_zero_point], [dequantized_input]
        ),
        helper.make_node("DequantizeLinear", kernel_inputs, [dequantized_kernel], axis=0),
        helper.make_node("Abs", [int8_input], [int8_magnitudes]),
        helper.make_node("ReduceMax", [int8_magnitudes], [int8_peaks], axes=[2, 3]),
    ]
    convolution.input[0] = dequantized_input
    convolution.input[1] = dequantized_kernel
    return int8_peaks
