"""Runs the int8 graph with OpenVINO. ONNX Runtime would take three times as long.

The operations that are not quantized run in bf16 if the processor supports it.
"""

import sys
from pathlib import Path

import numpy as np

from toponode_model.runtimes import Outputs
from toponode_model.utils.arrays import Floats

# OpenVINO imports its model converter if it can, and the converter sends telemetry to Intel.
# A None entry in `sys.modules` makes that import fail.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
import openvino  # noqa: E402

_INT8_MAX = np.iinfo(np.int8).max


class OpenVinoRuntime:
    """The runtime "onnx-int8"."""

    batch_size = 1

    def __init__(self, graph_path: Path, input_size: int, name: str) -> None:
        self.name = name
        core = openvino.Core()
        model = core.read_model(graph_path)
        model.reshape([1, input_size, input_size])
        # Pinned threads could not move away from a core that intake is using.
        compiled_model = core.compile_model(model, "CPU", {"ENABLE_CPU_PINNING": False})
        self._infer_request = compiled_model.create_infer_request()

    def run(self, input_tensors: Floats) -> Outputs:
        """Run the graph on each of `input_tensors` in turn. This method is not thread-safe."""
        images_by_output = zip(*map(self._run_single_image, input_tensors), strict=True)
        return Outputs(*map(np.concatenate, images_by_output))

    def _run_single_image(self, input_tensor: Floats) -> Outputs:
        """Run the graph, and return NaN features if any int8 value saturated.

        Metal can saturate int8, and the error is then unbounded. NaN features give a NaN
        out-of-distribution distance, which defers the image to fp32.
        """
        logits, features, maps, int8_peaks = self._infer_request.infer(
            input_tensor[None]
        ).to_tuple()
        if int8_peaks.max() >= _INT8_MAX:
            features = np.full_like(features, np.nan)
        return Outputs(logits=logits, features=features, maps=maps)
