"""The full-size bundle that the benchmarks serve, and its unmodified ONNX export."""

import subprocess
import sys
from pathlib import Path

from toponode_model.bundle import GRAPH_FILE_NAME, MANIFEST_FILE_NAME, open_bundle
from toponode_model.runtimes.selection import open_runtime

_CACHE_DIRECTORY = Path("build/bench").absolute()


def open_full_size_bundle():
    """Return the benchmarks' bundle. The first call trains it with `make bench-bundle`."""
    bundle_directory = _CACHE_DIRECTORY / "full"
    if not (bundle_directory / MANIFEST_FILE_NAME).exists():
        subprocess.run(["make", "bench-bundle"], check=True, stdout=sys.stderr)
    return open_bundle(bundle_directory)


def export_unmodified_graph():
    """Return the path of the bundle's network as the exporter writes it, without optimizations."""
    bundle = open_full_size_bundle()
    path = _CACHE_DIRECTORY / "stock.onnx"
    if (
        not path.exists()
        or path.stat().st_mtime < (bundle.directory / GRAPH_FILE_NAME).stat().st_mtime
    ):
        from toponode_model.networks.export import convert_to_onnx

        network = open_runtime(bundle, "keras").network
        path.write_bytes(convert_to_onnx(network).SerializeToString())
    return path
