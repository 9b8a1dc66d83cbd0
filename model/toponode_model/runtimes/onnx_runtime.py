"""Runs the exported fp32 graph on the CPU, with ONNX Runtime."""

from pathlib import Path

import onnxruntime

from toponode_model.manifest import ONNX_INPUT_NAME, ONNX_OUTPUT_NAMES
from toponode_model.runtimes import Outputs
from toponode_model.utils.arrays import Floats

_LOG_SEVERITY_ERROR = 3


class OnnxRuntime:
    """The runtime "onnx"."""

    name = "onnx"
    batch_size = 1  # Larger batches are no faster on a CPU.

    def __init__(self, graph_path: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_SEVERITY_ERROR
        # Both options would retain private working memory. The shared heap is just as fast.
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = False
        # Threads that busy-wait between images would take CPU time from intake and reporting.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            graph_path, options, providers=["CPUExecutionProvider"]
        )

    def run(self, input_tensors: Floats) -> Outputs:
        """Run the graph on all of `input_tensors` as one batch."""
        logits, features, maps = self._session.run(
            list(ONNX_OUTPUT_NAMES), {ONNX_INPUT_NAME: input_tensors}
        )
        return Outputs(logits=logits, features=features, maps=maps)
