"""Runs the published network at its full size in a real node."""

import pytest

from tests.support.bundles import train_full_size
from tests.support.images import create_topogram
from tests.support.node import Node
from toponode_model.manifest import NetworkSpec

pytestmark = pytest.mark.slow


def test_full_size_bundle_gives_same_result_on_both_runtimes(tmp_path, pacs):
    bundle = train_full_size(tmp_path)
    assert bundle.manifest.network == NetworkSpec()
    assert bundle.manifest.preprocessing.size == 299
    image = create_topogram("large")

    probabilities = {}
    for runtime in ("onnx", "keras"):
        with Node(tmp_path / runtime) as node:
            node.configure(
                pacs.build_destination_settings(),
                model={"bundle": bundle.directory, "runtime": runtime},
            )
            node.start()
            node.send(image)
            [job] = node.wait_until_idle(1)
            assert job.result.runtime == runtime
            probabilities[runtime] = job.result.probabilities

    assert probabilities["onnx"] == pytest.approx(probabilities["keras"], abs=1e-4)
    assert [report.Modality for report in pacs.stored] == ["SR", "OT"] * 2
