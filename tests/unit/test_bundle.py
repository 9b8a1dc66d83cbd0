"""The loading of bundles, and the behavior of the demo bundle."""

import shutil
import sys

import numpy as np
import pytest

from tests.support import images
from tests.support.bundles import edit_manifest
from tests.support.markers import mark_slow
from tests.support.subprocesses import run_program
from toponode_model.bundle import (
    GRAPH_FILE_NAME,
    OOD_FILE_NAME,
    SELF_CHECK_FILE_NAME,
    open_bundle,
    write_manifest,
)
from toponode_model.classifier import Classifier
from toponode_model.dicom import read_dicom
from toponode_model.enums import LABELS_BY_CLASS_COUNT, Label, Verdict
from toponode_model.errors import BundleError
from toponode_model.topogram import read_topogram


@pytest.fixture
def bundle_directory(tmp_path):
    """A writable copy of the demo bundle."""
    return shutil.copytree(open_bundle().directory, tmp_path / "bundle")


def assess_images(classifier, *datasets):
    return classifier.assess([read_topogram(dataset) for dataset in datasets])


def test_demo_bundle_is_at_most_5_mb():
    assert sum(path.stat().st_size for path in open_bundle().directory.iterdir()) <= 5_000_000


def test_demo_bundle_is_synthetic_and_unvalidated():
    manifest = open_bundle().manifest
    assert manifest.training.synthetic
    assert not manifest.validated


@pytest.mark.parametrize("patient_count", [15, mark_slow(150)])
def test_demo_bundle_classifies_unseen_phantoms_correctly(demo_classifier, patient_count):
    is_correct = []
    for number in range(patient_count):
        label = LABELS_BY_CLASS_COUNT[3][number % 3]
        for assessment in assess_images(
            demo_classifier, *images.create_phantom_study(label, number).scan_topograms()
        ):
            is_assessed = assessment.verdict is not Verdict.NOT_ASSESSED
            is_correct.append(is_assessed and (assessment.size or Label.NONE) == label)
    assert np.mean(is_correct) >= 0.9


def test_onnx_runtime_agrees_with_keras_runtime(demo_classifier):
    datasets = [images.create_topogram(label) for label in LABELS_BY_CLASS_COUNT[3] * 2]

    onnx_assessments = assess_images(demo_classifier, *datasets)
    keras_assessments = assess_images(Classifier(open_bundle(), "keras"), *datasets)

    for actual, expected in zip(onnx_assessments, keras_assessments, strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert actual.distance == pytest.approx(expected.distance, abs=1e-2)


def test_demo_bundle_rejects_real_topograms_by_wide_margin(demo_classifier, samples_directory):
    assessments = assess_images(
        demo_classifier, *map(read_dicom, (samples_directory / "topograms").iterdir())
    )

    assert {assessment.verdict for assessment in assessments} == {Verdict.NOT_ASSESSED}
    distances = [assessment.distance for assessment in assessments if assessment.probabilities]
    assert len(distances) == 4
    assert min(distances) > 1.4


@pytest.mark.parametrize("transform", images.STORAGE_TRANSFORMS)
def test_scores_of_real_topograms_are_independent_of_storage(
    demo_classifier, samples_directory, transform
):
    for path in (samples_directory / "topograms").glob("*frontal.dcm"):
        expected, actual = assess_images(
            demo_classifier, read_dicom(path), transform(read_dicom(path))
        )
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.02)


def test_classifier_does_not_assess_noise_or_inverted_body(demo_classifier):
    image = images.create_topogram(number=0)
    upside_down_image = images.copy_with_attributes(image, image.pixel_array[::-1, ::-1])

    for assessment in assess_images(
        demo_classifier, images.create_noise_image(image), upside_down_image
    ):
        assert assessment.verdict is Verdict.NOT_ASSESSED
        assert "unlike" in assessment.reason
        assert assessment.probabilities
        assert assessment.attention is None


@pytest.mark.parametrize("file_name", [GRAPH_FILE_NAME, OOD_FILE_NAME, SELF_CHECK_FILE_NAME])
def test_classifier_rejects_modified_bundle_file(bundle_directory, file_name):
    with (bundle_directory / file_name).open("ab") as stream:
        stream.write(b"\0")
    with pytest.raises(BundleError, match="checksum"):
        Classifier(open_bundle(bundle_directory), "onnx")


@pytest.mark.parametrize("output_name", ["logits", "features"])
@pytest.mark.parametrize("shift", [0.5, np.nan])
def test_classifier_rejects_network_that_fails_self_check(bundle_directory, output_name, shift):
    arrays = dict(np.load(bundle_directory / SELF_CHECK_FILE_NAME))
    arrays[output_name] += shift
    np.savez(bundle_directory / SELF_CHECK_FILE_NAME, **arrays)
    write_manifest(
        bundle_directory, open_bundle(bundle_directory).with_files(SELF_CHECK_FILE_NAME).manifest
    )

    with pytest.raises(BundleError, match="self-check"):
        Classifier(open_bundle(bundle_directory), "onnx")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"format": 99}, "Upgrade Toponode"),
        ({"threshold": 2}, "invalid at threshold"),
        ({"classes": ["large", "none"]}, "classes must be"),
        ({"classes": ["none", "polyp"]}, r"class count \(2\) differs from the network's"),
    ],
)
def test_invalid_manifest_error_names_cause(bundle_directory, fields, expected_message):
    edit_manifest(bundle_directory, **fields)
    with pytest.raises(BundleError, match=expected_message):
        Classifier(open_bundle(bundle_directory), "onnx")


def test_onnx_runtime_loads_without_telemetry_or_tensorflow():
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
class ImportMonitor:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, ImportMonitor())
from toponode_model.bundle import open_bundle
from toponode_model.classifier import Classifier
Classifier(open_bundle(), "onnx")
print("tensorflow" in sys.modules)
"""
    is_telemetry_disabled, is_tensorflow_loaded = run_program(
        sys.executable, "-c", script
    ).stdout.split()

    assert is_telemetry_disabled == "1"
    assert is_tensorflow_loaded == "False"
