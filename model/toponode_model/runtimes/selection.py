"""Selects and loads runtimes. The default is the fastest runtime that passes its self-check."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from toponode_model.bundle import RUNTIME_FILES, Bundle
from toponode_model.enums import (
    ReducedPrecisionRuntimeName,
    ReferenceRuntimeName,
    RuntimeName,
    is_reduced_precision,
)
from toponode_model.errors import BundleError, ModelError
from toponode_model.manifest import MIN_PRECISION_CHECK_IMAGES
from toponode_model.runtimes import Runtime, self_check
from toponode_model.utils.extras import require_extra
from toponode_model.utils.gpu import count_gpus, get_gpu_unavailable_reason

# A CPU without one of these flags is no faster in int8 than in fp32. The flag "vaes" identifies
# Zen 3, which has no VNNI, but has twice the integer multipliers of Zen 2.
_FAST_INT8_CPU_FLAGS = {"avx512_vnni", "avx_vnni", "amx_int8", "vaes"}
_BUILD_CONDITIONS: dict[ReducedPrecisionRuntimeName, str] = {
    "onnx-int8": "for a large network on x86-64",
    "keras-fp16": "on a GPU",
}


@dataclass(frozen=True)
class RuntimeSelection:
    """A loaded fp32 runtime, and the matching reduced-precision runtime if one is usable."""

    reference: Runtime
    reduced_precision: Runtime | None = None
    fallback_reason: str | None = None  # Why a faster runtime was not selected.

    @property
    def primary(self) -> Runtime:
        """The runtime that processes each image first."""
        return self.reduced_precision or self.reference


def select_runtimes(bundle: Bundle, name: RuntimeName = "auto") -> RuntimeSelection:
    """Open the runtime `name`, together with its fp32 runtime if it has reduced precision.

    An unusable reduced-precision runtime is not an error, because fp32 gives the same verdicts.
    """
    if name == "auto":
        return _select_fastest_runtimes(bundle)
    if is_reduced_precision(name):
        return _open_with_reference(bundle, name)
    return RuntimeSelection(open_runtime(bundle, name))


def _select_fastest_runtimes(bundle: Bundle) -> RuntimeSelection:
    """Select the GPU if the network runs there, and otherwise the CPU."""
    fallback_reasons = []
    if gpu_reason := get_gpu_unavailable_reason():
        if count_gpus():
            fallback_reasons.append(f"The GPU is not used. {gpu_reason}")
    else:
        try:
            return _open_with_reference(bundle, "keras-fp16")
        except ModelError as error:
            fallback_reasons.append(str(error))

    selection = _select_cpu_runtimes(bundle)
    if selection.fallback_reason:
        fallback_reasons.append(selection.fallback_reason)
    return replace(selection, fallback_reason=" ".join(fallback_reasons) or None)


def _select_cpu_runtimes(bundle: Bundle) -> RuntimeSelection:
    if not bundle.has_graph:
        return RuntimeSelection(open_runtime(bundle, "keras"))
    if _has_fast_int8():
        return _open_with_reference(bundle, "onnx-int8")
    return RuntimeSelection(
        open_runtime(bundle, "onnx"),
        fallback_reason="onnx-int8 is not used: this processor is no faster in int8 than in fp32.",
    )


def _open_with_reference(bundle: Bundle, name: ReducedPrecisionRuntimeName) -> RuntimeSelection:
    """Open the runtime `name` and its fp32 runtime. Raise `ModelError` only if fp32 fails."""
    reference_name: ReferenceRuntimeName = "onnx" if name == "onnx-int8" else "keras"
    thread_count = 2 if reference_name == "onnx" else 1  # Keras builds one network at a time.
    with ThreadPoolExecutor(thread_count) as executor:
        reference_future = executor.submit(open_runtime, bundle, reference_name)
        reduced_precision_future = executor.submit(open_runtime, bundle, name)
    reference = reference_future.result()
    try:
        return RuntimeSelection(reference, reduced_precision_future.result())
    except ModelError as error:
        return RuntimeSelection(reference, fallback_reason=str(error))


def open_runtime(
    bundle: Bundle, name: ReferenceRuntimeName | ReducedPrecisionRuntimeName
) -> Runtime:
    """Load the runtime `name` and run its self-check. Raise `ModelError` if it is unusable."""
    if is_reduced_precision(name):
        _require_passed_precision_check(bundle, name)
    try:
        runtime = load_runtime(bundle, name)
        self_check.verify_runtime(bundle, runtime)
    except ModelError:
        raise
    except Exception as error:  # Each engine raises its own exception types.
        raise BundleError(
            f'The network in {bundle.directory} cannot be run on the "{name}" runtime: '
            f"{str(error).strip()[:200]}. Check that the runtime is installed correctly, and "
            "that the manifest is the one that training wrote."
        ) from error
    return runtime


def load_runtime(
    bundle: Bundle, name: ReferenceRuntimeName | ReducedPrecisionRuntimeName
) -> Runtime:
    """Load the runtime `name` without a precision check or a self-check.

    Training uses this for a bundle that is still incomplete. Each engine is imported on demand,
    because the imports are slow.
    """
    if name == "onnx" and not bundle.has_graph:
        raise BundleError(
            f"{bundle.directory} has no ONNX graph, because it was trained without TensorFlow. "
            'Use the "keras" runtime.'
        )
    path = bundle.get_verified_path(RUNTIME_FILES[name])
    manifest = bundle.manifest
    input_size = manifest.preprocessing.size
    if name == "onnx-int8":
        from toponode_model.runtimes.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(path, input_size, name)
    if name == "onnx":
        from toponode_model.runtimes.onnx_runtime import OnnxRuntime

        return OnnxRuntime(path)
    with require_extra("train", f'The "{name}" runtime'):
        from toponode_model.runtimes.keras_runtime import KerasRuntime
    return KerasRuntime(path, manifest.network, input_size, len(manifest.classes), name)


def _require_passed_precision_check(bundle: Bundle, name: ReducedPrecisionRuntimeName) -> None:
    precision_check = bundle.manifest.trials.get(name)
    if precision_check is None:
        raise BundleError(
            f"The bundle {bundle.manifest.name} has no {name} graph with a measured error. "
            f"Training builds one only {_BUILD_CONDITIONS[name]}, "
            f"with {MIN_PRECISION_CHECK_IMAGES} or more validation images."
        )
    if not precision_check.is_used:
        raise BundleError(
            f"The {name} graph of the bundle {bundle.manifest.name} {precision_check.summary}."
        )


def _has_fast_int8() -> bool:
    cpu_info_path = Path("/proc/cpuinfo")
    if not cpu_info_path.exists():
        return False
    return not _FAST_INT8_CPU_FLAGS.isdisjoint(cpu_info_path.read_text().split())
