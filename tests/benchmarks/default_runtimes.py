"""Inference runtimes with their default settings, as baselines.

Each loader takes the path of a model file, and returns a function from input tensors to logits.
"""

import os
import sys

INPUT_SIZE_PIXELS = 299

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # Importing this module would send telemetry.


def load_onnx_runtime(model_path):
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)
    return lambda tensors: session.run(["logits"], {"pictures": tensors})[0]


def load_openvino(model_path):
    import openvino

    model = openvino.Core().read_model(model_path)
    model.reshape([1, INPUT_SIZE_PIXELS, INPUT_SIZE_PIXELS])
    compiled_model = openvino.Core().compile_model(model, "CPU")
    return lambda tensors: compiled_model(tensors)[0]


def load_keras(weights_path):
    from toponode_model.manifest import NetworkSpec
    from toponode_model.networks.network import build_network

    network = build_network(NetworkSpec())
    network.load_weights(weights_path)
    return lambda tensors: network.predict(tensors[..., None].repeat(3, -1), verbose=0)


RUNTIME_LOADERS = {
    "ONNX Runtime": load_onnx_runtime,
    "OpenVINO": load_openvino,
    "Keras": load_keras,
}
