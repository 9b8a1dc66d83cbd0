"""An indexed view of an ONNX graph, for rewriting it."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from toponode_model.utils.arrays import Floats


class EditableGraph:
    """The nodes and constants of a graph, indexed by tensor name.

    `producers` and `consumers` describe the original graph, and are not updated by edits.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self.output_names = {output.name for output in graph.output}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def find_producer(self, tensor_name: str, op_type: str) -> NodeProto | None:
        """Return the node that outputs `tensor_name` if it has `op_type`, or else None."""
        node = self.producers.get(tensor_name)
        return node if node and node.op_type == op_type else None

    def replace_constant_input(self, node: NodeProto, input_index: int, values: Floats) -> None:
        """Point an input of `node` at a new constant with `values`.

        The old constant is not modified, because the converter shares equal constants.
        """
        node.input[input_index] = self.add_constant(values.astype(np.float32))

    def add_constant(self, values: Any) -> str:
        """Add a constant with `values`, and return its unique name."""
        number = len(self.constants)
        while f"f{number}" in self.constants:
            number += 1
        name = f"f{number}"
        self.constants[name] = np.asarray(values)
        return name

    def write_to(self, graph: onnx.GraphProto) -> None:
        """Replace the content of `graph`, omitting nodes and constants that no output needs."""
        required_names = set(self.output_names)
        required_nodes = []
        for node in reversed(self.nodes):
            if required_names.intersection(node.output):
                required_names.update(node.input)
                required_nodes.append(node)
        required_nodes.reverse()
        initializers = [
            numpy_helper.from_array(values, name)
            for name, values in self.constants.items()
            if name in required_names
        ]
        graph.CopyFrom(
            helper.make_graph(required_nodes, graph.name, graph.input, graph.output, initializers)
        )
