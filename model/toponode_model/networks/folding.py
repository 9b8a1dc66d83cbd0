"""Folds operations of an exported graph into its convolutions, without changing the outputs.

The converter has already folded the batch normalizations. A subgraph that does not match an
expected pattern is left unchanged.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, helper

from toponode_model.networks.graph import EditableGraph
from toponode_model.utils.arrays import Floats

_MIN_BETA_MAGNITUDE = 0.05  # Division by a smaller β would amplify rounding errors.
_LAYOUT_OPERATIONS = {"Unsqueeze", "Tile", "Reshape", "Transpose"}


class _SwishNodes(NamedTuple):
    """The three nodes that compute x·σ(βx), with their inputs."""

    scaling: NodeProto  # Computes βx.
    sigmoid: NodeProto
    product: NodeProto  # Multiplies x by the sigmoid.
    input_name: str  # The name of x.
    beta: Floats  # One value for each channel.


def fold_operations(model: onnx.ModelProto) -> None:
    """Fold each Swish's β, and the replication of the grayscale input, into `model` in place."""
    graph = EditableGraph(model.graph)
    for sigmoid in [node for node in graph.nodes if node.op_type == "Sigmoid"]:
        swish = _match_swish(graph, sigmoid)
        if swish and _can_fold_beta(graph, swish):
            _fold_beta(graph, swish)
    _fold_channel_replication(graph)
    graph.write_to(model.graph)


def _match_swish(graph: EditableGraph, sigmoid: NodeProto) -> _SwishNodes | None:
    """Return the Swish with a constant β to which `sigmoid` belongs, or None."""
    scaling = graph.find_producer(sigmoid.input[0], "Mul")
    product, *other_consumers = graph.consumers[sigmoid.output[0]]
    if not scaling or other_consumers or product.op_type != "Mul":
        return None
    input_name, beta_name = scaling.input
    if input_name in graph.constants:
        input_name, beta_name = beta_name, input_name
    if beta_name not in graph.constants or input_name not in product.input:
        return None
    return _SwishNodes(scaling, sigmoid, product, input_name, graph.constants[beta_name].ravel())


def _can_fold_beta(graph: EditableGraph, swish: _SwishNodes) -> bool:
    """Return True if only convolutions read the Swish's output, and no β is near zero."""
    output_name = swish.product.output[0]
    return (
        output_name not in graph.output_names
        and all(node.op_type == "Conv" for node in graph.consumers[output_name])
        and np.abs(swish.beta).min() >= _MIN_BETA_MAGNITUDE
    )


def _fold_beta(graph: EditableGraph, swish: _SwishNodes) -> None:
    """Rewrite x·σ(βx) as z·σ(z)/β, where z = βx.

    The following convolutions absorb the division by β. The preceding convolution absorbs the
    multiplication, if nothing but this Swish reads its output.
    """
    for convolution in graph.consumers[swish.product.output[0]]:
        kernel = graph.constants[convolution.input[1]]
        beta_by_group = swish.beta.reshape(-1, 1, kernel.shape[1], 1, 1)
        kernel_by_group = kernel.reshape(len(beta_by_group), -1, *kernel.shape[1:])
        scaled_kernel = (kernel_by_group / beta_by_group).reshape(kernel.shape)
        graph.replace_constant_input(convolution, 1, scaled_kernel)

    z_name = swish.scaling.output[0]
    preceding_convolution = graph.find_producer(swish.input_name, "Conv")
    if preceding_convolution and len(graph.consumers[swish.input_name]) == 2:
        for index, name in enumerate(preceding_convolution.input[1:], 1):  # The kernel and bias.
            scaled_weights = (graph.constants[name].T * swish.beta).T
            graph.replace_constant_input(preceding_convolution, index, scaled_weights)
        z_name = swish.input_name
    swish.sigmoid.input[0] = z_name
    swish.product.input[:] = [z_name, swish.sigmoid.output[0]]


def _fold_channel_replication(graph: EditableGraph) -> None:
    """Feed one channel to the first convolution, and sum its kernel over the input channels."""
    convolution = next(node for node in graph.nodes if node.op_type == "Conv")
    source_name = convolution.input[0]
    while producer := graph.producers.get(source_name):
        if producer.op_type not in _LAYOUT_OPERATIONS:
            return  # The channels can differ, for example after a per-channel offset.
        source_name = producer.input[0]
    graph.constants["channel"] = np.array([1])
    graph.nodes.insert(0, helper.make_node("Unsqueeze", [source_name, "channel"], ["grey"]))
    convolution.input[0] = "grey"
    summed_kernel = graph.constants[convolution.input[1]].sum(axis=1, keepdims=True)
    graph.replace_constant_input(convolution, 1, summed_kernel)
