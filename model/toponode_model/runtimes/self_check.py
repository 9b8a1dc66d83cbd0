"""The self-check: an input stored in the bundle, with each runtime's outputs at training time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from toponode_model.bundle import SELF_CHECK_FILE_NAME, Bundle
from toponode_model.errors import BundleError
from toponode_model.runtimes import Runtime
from toponode_model.utils.arrays import Floats

_FP32_TOLERANCE = 1e-3  # Relative to the largest magnitude of an output.


def write_self_check(
    path: Path,
    input_tensors: Floats,
    reference_runtime: Runtime,
    reduced_precision_runtimes: Iterable[Runtime],
) -> None:
    """Write `input_tensors` and the runtimes' outputs for them to the .npz file at `path`."""
    stored_tensors = input_tensors.astype(np.float16)
    rounded_tensors = stored_tensors.astype(np.float32)
    reference_outputs = reference_runtime.run(rounded_tensors)
    arrays: dict[str, Any] = {
        "pictures": stored_tensors,
        "logits": reference_outputs.logits,
        "features": reference_outputs.features,
    }
    for runtime in reduced_precision_runtimes:
        arrays[f"{runtime.name} logits"] = runtime.run(rounded_tensors).logits
    np.savez_compressed(path, allow_pickle=False, **arrays)


def verify_runtime(bundle: Bundle, runtime: Runtime) -> None:
    """Raise `BundleError` unless `runtime` reproduces the outputs that `bundle` stores.

    A reduced-precision runtime rounds differently on each processor, so its logits need only stay
    within its margins. Raise `ValueError` if the manifest does not match the stored arrays.
    """
    manifest = bundle.manifest
    with np.load(bundle.get_verified_path(SELF_CHECK_FILE_NAME), allow_pickle=False) as archive:
        arrays = dict(archive)
    size = manifest.preprocessing.size
    class_count = len(manifest.classes)
    if arrays["pictures"].shape[1:] != (size, size) or arrays["logits"].shape[1] != class_count:
        raise ValueError(
            f"the manifest's size ({size}) or class count ({class_count}) "
            "differs from the network's"
        )

    outputs = runtime.run(arrays["pictures"].astype(np.float32))
    precision_check = manifest.trials.get(runtime.name)
    if precision_check and precision_check.margins:
        # An equal shift of all logits changes no probability, so only the spread is an error.
        error = np.ptp(outputs.logits - arrays[f"{runtime.name} logits"])
        tolerance = max(precision_check.margins.score, precision_check.margins.size)
    else:
        error = np.maximum(
            _compute_relative_error(outputs.logits, arrays["logits"]),
            _compute_relative_error(outputs.features, arrays["features"]),
        )
        tolerance = _FP32_TOLERANCE
    if np.isnan(error) or error > tolerance:
        raise BundleError(
            f"The bundle in {bundle.directory} failed its self-check on the "
            f'"{runtime.name}" runtime: '
            f"an output differs by {error:.2g}, and the tolerance is {tolerance:.2g}. "
            "Use another runtime, or train the bundle again."
        )


def _compute_relative_error(actual: Floats, expected: Floats) -> float:
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))
