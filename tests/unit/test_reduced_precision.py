"""A reduced-precision graph gives the verdicts of fp32, on any processor."""

import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.benchmarks import gpu_check
from tests.support import images
from tests.support.bundles import copy_demo_bundle, edit_manifest
from tests.support.perturbations import perturb_tensor
from tests.support.subprocesses import find_system_program, run_program
from toponode_model.assessment import compute_polyp_score
from toponode_model.bundle import (
    MODEL_CARD_FILE_NAME,
    SELF_CHECK_FILE_NAME,
    open_bundle,
    write_manifest,
)
from toponode_model.classifier import Classifier, compute_softmax
from toponode_model.datasets.phantoms import write_phantoms
from toponode_model.decision_margins import are_outside_margins
from toponode_model.dicom import read_dicom
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.evaluation.evaluate import EvaluationRequest, evaluate_bundle
from toponode_model.manifest import Calibration, NetworkSpec
from toponode_model.networks.export import convert_to_onnx
from toponode_model.networks.folding import fold_operations
from toponode_model.networks.network import build_network
from toponode_model.networks.quantize import quantize_graph
from toponode_model.networks.swish import Swish
from toponode_model.preprocessing import Frame, extract_input_tensor
from toponode_model.runtimes import keras_runtime, selection, self_check
from toponode_model.runtimes.openvino_runtime import OpenVinoRuntime
from toponode_model.topogram import read_topogram
from toponode_model.training import precision_check
from toponode_model.training.batch_loader import BatchLoader
from toponode_model.training.config import restore_training_config
from toponode_model.training.image_store import open_image_store
from toponode_model.training.split import Sample, Split
from toponode_model.utils import gpu
from toponode_model.utils.progress import ignore_progress

INT8 = "onnx-int8"


def build_reduced_precision_bundle(directory, monkeypatch):
    """Add reduced-precision graphs to a copy of the demo bundle.

    A high temperature and a threshold among the scores make some images borderline.
    """
    monkeypatch.setattr(precision_check, "_MIN_QUANTIZED_GRAPH_BYTES", 0)
    monkeypatch.setattr(precision_check, "_MAX_FALLBACK_FRACTION", 1)
    bundle = open_bundle(copy_demo_bundle(directory / "bundle"))
    dataset_directory = directory / "data"
    write_phantoms(dataset_directory, 18)
    config = restore_training_config(bundle.manifest)
    reference_runtime = selection.open_runtime(bundle, "onnx")
    calibration = Calibration(temperature=8)
    with open_image_store(dataset_directory, config, ignore_progress, dataset_directory) as store:
        samples = list(map(Sample, store.records))
        loader = BatchLoader(store, config)
        input_tensors = loader.load_tensors(samples)
        logits = reference_runtime.run(input_tensors).logits
        scores = compute_polyp_score(compute_softmax(logits / calibration.temperature))
        overrides = {"calibration": calibration, "threshold": float(np.quantile(scores, 0.17))}
        bundle = write_manifest(bundle.directory, bundle.manifest.model_copy(update=overrides))
        bundle, runtimes = precision_check.add_reduced_precision_graphs(
            bundle, reference_runtime, loader, Split(samples, samples, []), ignore_progress
        )
    self_check.write_self_check(
        bundle.directory / SELF_CHECK_FILE_NAME, input_tensors[:1], reference_runtime, runtimes
    )
    return write_manifest(bundle.directory, bundle.with_files(SELF_CHECK_FILE_NAME).manifest)


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return build_reduced_precision_bundle(tmp_path_factory.mktemp("int8"), monkeypatch)


@pytest.fixture
def bundle_directory(int8_bundle, tmp_path, monkeypatch):
    """A writable copy of the int8 bundle. The processor is patched to report fast int8."""
    monkeypatch.setattr(selection, "_has_fast_int8", lambda: True)
    return shutil.copytree(int8_bundle.directory, tmp_path / "bundle")


def create_topograms(labels):
    return [read_topogram(images.create_topogram(label)) for label in labels]


def get_decisions(assessments):
    return [(assessment.verdict, assessment.size) for assessment in assessments]


def get_runtime_names(assessments):
    return {assessment.runtime for assessment in assessments}


def count_operations(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


def test_fold_operations_preserves_outputs_for_any_betas():
    network = build_network(NetworkSpec(width=0.03, depth=1), 48)
    rng = np.random.default_rng(0)
    betas = [layer.beta for layer in network.layers if isinstance(layer, Swish)]
    for beta in betas:
        beta.assign(rng.uniform(0.5, 2, beta.shape) * rng.choice([-1, 1], beta.shape))
    betas[3].assign(np.r_[0, betas[3].numpy()[1:]])  # A β of 0 cannot be folded.
    inputs = {"pictures": rng.normal(0, 99, (2, 48, 48)).astype(np.float32)}
    model = convert_to_onnx(network)
    expected_outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    original_multiplication_count = count_operations(model, "Mul")

    fold_operations(model)

    assert count_operations(model, "Mul") <= original_multiplication_count - 8
    assert count_operations(model, "Tile") == 0
    actual_outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_int8_runtime_defers_borderline_images_to_fp32(bundle_directory):
    bundle = open_bundle(bundle_directory)
    topograms = create_topograms([*LABELS_BY_CLASS_COUNT[3], "none"] * 8)

    actual = Classifier(bundle, "auto").assess(topograms)

    assert get_runtime_names(actual) == {INT8, "onnx"}
    assert len(set(get_decisions(actual))) == 3
    assert get_decisions(actual) == get_decisions(Classifier(bundle, "onnx").assess(topograms))


def test_error_within_margins_changes_no_certain_decision():
    def compute_decisions(gaps):
        is_positive = gaps[:, 0] > 0
        is_large = is_positive & (gaps[:, 1] > 0)
        is_in_distribution = gaps[:, 2] > 0
        return np.column_stack([is_positive, is_large, is_in_distribution])

    rng = np.random.default_rng(0)
    reference_gaps = rng.normal((0, 0, 0.3), 0.5, (20_000, 3))
    noisy_gaps = reference_gaps + rng.uniform(-0.05, 0.05, reference_gaps.shape)
    margins = precision_check.compute_precision_check(
        reference_gaps[:100] + 1, noisy_gaps[:100] + 1
    ).margins

    is_certain = np.array(are_outside_margins(noisy_gaps, margins))

    assert 0.3 < is_certain.mean() < 0.9
    assert (compute_decisions(noisy_gaps) == compute_decisions(reference_gaps))[is_certain].all()


def test_precision_check_rejects_graph_with_large_error():
    rng = np.random.default_rng(0)
    reference_gaps = rng.normal((0, 0, 0.3), 0.5, (20_000, 3))
    noisy_gaps = reference_gaps + rng.normal(0, 1, reference_gaps.shape)
    assert precision_check.compute_precision_check(reference_gaps, noisy_gaps).margins is None


def test_int8_runtime_defers_out_of_distribution_images_to_fp32(
    bundle_directory, samples_directory
):
    datasets = [
        images.create_noise_image(images.create_topogram(number=0)),
        *map(read_dicom, samples_directory.glob("topograms/*frontal.dcm")),
    ]
    classifier = Classifier(open_bundle(bundle_directory), INT8)

    for assessment in classifier.assess(list(map(read_topogram, datasets))):
        assert "unlike" in assessment.reason
        assert assessment.runtime == "onnx"


def test_int8_runtime_defers_saturating_images_to_fp32(bundle_directory):
    """No calibration image had metal, contrast agent or this much noise."""
    bundle = open_bundle(bundle_directory)
    preprocessing = bundle.manifest.preprocessing
    tensors = [
        extract_input_tensor(topogram, preprocessing)
        for topogram in create_topograms(LABELS_BY_CLASS_COUNT[3] * 4)
    ]
    int8_runtime = selection.open_runtime(bundle, INT8)
    assert np.isnan(int8_runtime.run(9 * np.stack(tensors)).features).all()
    assert np.isfinite(int8_runtime.run(np.stack(tensors)).features).mean() > 0.8
    rng = np.random.default_rng(0)
    perturbed_tensors = np.stack([perturb_tensor(tensor, rng) for tensor in tensors * 15])
    frames = [Frame(0, 0, True)] * len(perturbed_tensors)

    actual = Classifier(bundle, INT8).classify_tensors(perturbed_tensors, frames)
    expected = Classifier(bundle, "onnx").classify_tensors(perturbed_tensors, frames)

    assert get_decisions(actual) == get_decisions(expected)
    assert get_runtime_names(actual) == {INT8, "onnx"}


@pytest.mark.parametrize(
    ("pixel_value", "is_saturated"), [(-9, True), (-1, False), (1, False), (9, True)]
)
def test_int8_runtime_detects_saturation_in_single_pixel(tmp_path, pixel_value, is_saturated):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        separable_convolution (float[N, 32, 32] pictures)
            => (float[N, 2] logits, float[N, 2] features, float[N, 2, 32, 32] maps)
        <
            int64[1] channel_axis = {1},
            float[2, 1, 1, 1] depthwise_kernel = {1, 1},
            float[2, 2, 1, 1] pointwise_kernel = {1, 2, 3, 4}
        >
        {
            channel = Unsqueeze(pictures, channel_axis)
            channels = Concat<axis = 1>(channel, channel)
            depthwise = Conv<group = 2>(channels, depthwise_kernel)
            maps = Conv(depthwise, pointwise_kernel)
            features = ReduceMean<axes = [2, 3], keepdims = 0>(maps)
            logits = Neg(features)
        }""")
    onnx.save(model, tmp_path / "fp32")
    quantize_graph(tmp_path / "fp32", tmp_path / "int8", [np.ones((32, 32), np.float32)])
    input_tensors = np.zeros((1, 32, 32), np.float32)
    input_tensors[0, 5, 7] = pixel_value

    outputs = OpenVinoRuntime(tmp_path / "int8", 32, INT8).run(input_tensors)

    assert np.isnan(outputs.features).all() == is_saturated


def test_bundle_checksum_depends_on_margins(bundle_directory):
    original_checksum = open_bundle(bundle_directory).manifest.checksum
    zero_margins = {"score": 0, "size": 0, "distance": 0}
    edit_manifest(bundle_directory, trials={INT8: {"margins": zero_margins}})
    assert open_bundle(bundle_directory).manifest.checksum != original_checksum


@pytest.mark.slow
def test_evaluation_disables_graph_that_differs_from_fp32(bundle_directory, tmp_path, monkeypatch):
    original_run = OpenVinoRuntime.run

    def run_with_negated_logits(runtime, input_tensors):
        outputs = original_run(runtime, input_tensors)
        return outputs._replace(logits=-outputs.logits)

    write_phantoms(tmp_path / "other", 6, seed=9)
    bundle = open_bundle(bundle_directory)
    with monkeypatch.context() as patch:
        patch.setattr(OpenVinoRuntime, "run", run_with_negated_logits)
        patch.setattr(self_check, "verify_runtime", lambda *_: None)
        evaluate_bundle(EvaluationRequest(bundle, tmp_path / "out", tmp_path / "other"))

    classifier = Classifier(open_bundle(bundle_directory))
    assert classifier.runtime.name == "onnx"
    assert "differed from fp32" in classifier.fallback_reason
    assert "differed from fp32" in (bundle_directory / MODEL_CARD_FILE_NAME).read_text()
    assert classifier.manifest.checksum == bundle.manifest.checksum


def reject_int8_graph(bundle_directory):
    edit_manifest(bundle_directory, trials={INT8: {"images": 9, "asked": 8}})


def remove_precision_checks(bundle_directory):
    edit_manifest(bundle_directory, trials={})


def change_int8_self_check_logits(bundle_directory):
    arrays = dict(np.load(bundle_directory / SELF_CHECK_FILE_NAME))
    arrays[f"{INT8} logits"] += [9, 0, 0]
    np.savez(bundle_directory / SELF_CHECK_FILE_NAME, **arrays)
    write_manifest(
        bundle_directory, open_bundle(bundle_directory).with_files(SELF_CHECK_FILE_NAME).manifest
    )


@pytest.mark.parametrize(
    ("modify_bundle", "expected_reason"),
    [
        (reject_int8_graph, "leaves 8 of 9"),
        (remove_precision_checks, "has no onnx-int8 graph"),
        (change_int8_self_check_logits, "failed its self-check"),
    ],
)
def test_classifier_falls_back_from_unusable_int8_graph(
    bundle_directory, modify_bundle, expected_reason
):
    modify_bundle(bundle_directory)
    for runtime_name in ("auto", INT8):
        classifier = Classifier(open_bundle(bundle_directory), runtime_name)
        assert classifier.runtime.name == "onnx"
        assert expected_reason in classifier.fallback_reason


def test_classifier_uses_fp32_on_processor_without_fast_int8(bundle_directory, monkeypatch):
    monkeypatch.setattr(selection, "_has_fast_int8", lambda: False)

    classifier = Classifier(open_bundle(bundle_directory))

    assert classifier.runtime.name == "onnx"
    assert "no faster in int8" in classifier.fallback_reason


def test_int8_runtime_sends_no_telemetry(bundle_directory, tmp_path):
    """OpenVINO's telemetry would resolve its server, and store an ID in the home directory."""
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    image_path = images.save_dicom_file(images.create_topogram("large"), tmp_path / "scout.dcm")
    trace_path = tmp_path / "calls"
    strace = [
        find_system_program("strace"),
        "-f",
        "-e",
        "trace=connect,sendto,openat",
        "-o",
        trace_path,
    ]
    arguments = ["classify", image_path, "--bundle", bundle_directory, "--runtime", INT8]

    result = run_program(
        *strace, sys.executable, "-m", "toponode", *arguments, env={"HOME": home_directory}
    )

    system_calls = trace_path.read_text()
    assert "Polyp found" in result.stdout
    assert "libopenvino_intel_cpu_plugin" in system_calls
    assert "AF_INET" not in system_calls
    assert "openvino_telemetry/" not in system_calls
    assert list(home_directory.iterdir()) == []


@pytest.mark.slow
def test_fp16_runtime_matches_fp32_in_padded_batches(tmp_path, monkeypatch, capsys):
    """The test simulates a GPU, because the batch size exceeds one only on a GPU."""
    for module in (precision_check, keras_runtime):
        monkeypatch.setattr(module, "can_keras_use_gpu", lambda: True)
    monkeypatch.setattr(keras_runtime, "_GPU_BATCH_SIZES", {"keras": 2, "keras-fp16": 5})
    bundle = build_reduced_precision_bundle(tmp_path, monkeypatch)
    topograms = create_topograms(LABELS_BY_CLASS_COUNT[3] * 3)

    actual = Classifier(bundle, "keras-fp16").assess(topograms)

    assert "keras-fp16" in get_runtime_names(actual)
    assert get_decisions(actual) == get_decisions(Classifier(bundle, "onnx").assess(topograms))
    gpu_check.check_half_precision(
        bundle, gpu_check.create_unseen_topograms(tmp_path / "unseen", 64)
    )
    assert "of 64 unseen topograms, and all are as fp32" in capsys.readouterr().out


def test_classifier_uses_cpu_if_keras_finds_no_gpu(monkeypatch):
    monkeypatch.setattr(selection, "count_gpus", lambda: 1)
    monkeypatch.setattr(gpu, "count_gpus", lambda: 1)
    # `__wrapped__` bypasses the function's cache.
    monkeypatch.setattr(
        selection, "get_gpu_unavailable_reason", gpu.get_gpu_unavailable_reason.__wrapped__
    )

    classifier = Classifier(open_bundle())

    assert classifier.runtime.name.startswith("onnx")
    assert "does not find the GPU" in classifier.fallback_reason


def test_classifier_uses_cpu_if_network_fails_on_gpu(monkeypatch):
    def raise_cudnn_error(*_):
        raise RuntimeError("cuDNN failed")

    monkeypatch.setattr(selection, "get_gpu_unavailable_reason", lambda: None)
    monkeypatch.setattr(keras_runtime.KerasRuntime, "__init__", raise_cudnn_error)

    classifier = Classifier(open_bundle())

    assert classifier.runtime.name.startswith("onnx")
    assert "cuDNN failed" in classifier.fallback_reason
