"""The networks in Keras 3, and their export to ONNX. They use only backend-neutral operations."""

import os

from toponode_model.utils.gpu import count_gpus

# Without this variable, TensorFlow probes for a GPU and logs a spurious error.
if not count_gpus():
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
