"""Runs the Keras weights, in batches on a GPU if there is one."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from toponode_model.manifest import NetworkSpec
from toponode_model.networks.network import build_network, build_serving_model, use_dtype_policy
from toponode_model.runtimes import Outputs
from toponode_model.utils.arrays import Floats
from toponode_model.utils.gpu import can_keras_use_gpu

type _PredictFunction = Callable[[Floats], Sequence[Floats]]

# The fp32 batch is small because it mostly receives the few borderline images of an fp16 batch,
# and padding costs as much time as images do.
_GPU_BATCH_SIZES = {"keras": 8, "keras-fp16": 32}


class KerasRuntime:
    """The runtimes "keras" and "keras-fp16"."""

    def __init__(
        self,
        weights_path: Path,
        spec: NetworkSpec,
        input_size: int,
        class_count: int,
        name: str = "keras",
    ) -> None:
        self.name = name
        self.batch_size = _GPU_BATCH_SIZES[name] if can_keras_use_gpu() else 1
        # The network is built from `spec`, so that loading a bundle cannot execute code from it.
        with use_dtype_policy("mixed_float16" if name == "keras-fp16" else "float32"):
            self.network = build_network(spec, input_size, class_count)
        self.network.load_weights(weights_path)
        self._predict = _build_predict_function(build_serving_model(self.network))

    def run(self, input_tensors: Floats) -> Outputs:
        """Run the network on batches that are padded to one shape, so that it compiles once."""
        image_count = len(input_tensors)
        if padding_count := -image_count % self.batch_size:
            input_tensors = np.pad(input_tensors, ((0, padding_count), (0, 0), (0, 0)))
        batches = np.split(input_tensors, len(input_tensors) // self.batch_size)
        batches_by_output = zip(*map(self._predict, batches), strict=True)
        return Outputs(*(np.concatenate(arrays)[:image_count] for arrays in batches_by_output))


def _build_predict_function(model: keras.Model) -> _PredictFunction:
    """Return a function that runs `model` on one batch, on the active Keras backend.

    TF32, the default on a GPU, is disabled because its 10-bit mantissa would fail the self-check.
    """
    if keras.backend.backend() == "jax":
        return _build_jax_predict_function(model)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(enabled=False)
        model.jit_compile = can_keras_use_gpu()  # XLA is slower on a CPU.
    predict: _PredictFunction = model.predict_on_batch
    return predict


def _build_jax_predict_function(model: keras.Model) -> _PredictFunction:
    """Compile `model` with JAX directly.

    `predict_on_batch` would collect the weights for each batch, and would wait for each batch
    before it starts the next.
    """
    import jax

    def predict(trainable_weights: Any, non_trainable_weights: Any, input_tensors: Floats) -> Any:
        outputs, _ = model.stateless_call(trainable_weights, non_trainable_weights, input_tensors)
        return outputs

    jax.config.update("jax_default_matmul_precision", "highest")
    return partial(
        jax.jit(predict),
        [variable.value for variable in model.trainable_variables],
        [variable.value for variable in model.non_trainable_variables],
    )
