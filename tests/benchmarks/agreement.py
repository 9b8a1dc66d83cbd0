"""Compares int8 with fp32 verdicts on unseen phantoms, and counts the fallbacks to fp32."""

from collections import Counter

from tests.benchmarks.full_size_model import open_full_size_bundle
from tests.benchmarks.measure import format_header, format_row
from tests.support.images import create_phantom_study
from toponode_model.classifier import Classifier
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.topogram import read_topogram

TABLE_HEADER = format_header("Images", "fp32's verdicts", "Fell back to fp32", "Differ from fp32")

_STUDY_COUNT = 500


def run_benchmark(directory):
    classifier = Classifier(open_full_size_bundle(), "onnx-int8")
    reference_classifier = Classifier(open_full_size_bundle(), "onnx")
    verdict_counts = Counter()
    fallback_count = 0
    mismatch_count = 0
    for index in range(_STUDY_COUNT):
        phantom_study = create_phantom_study(LABELS_BY_CLASS_COUNT[3][index % 3], 1000 + index)
        topograms = list(map(read_topogram, phantom_study.scan_topograms()))
        for actual, expected in zip(
            classifier.assess(topograms), reference_classifier.assess(topograms), strict=True
        ):
            verdict_counts[str(expected.size or expected.verdict)] += 1
            if actual.runtime != classifier.runtime.name:
                fallback_count += 1
            if (actual.verdict, actual.size) != (expected.verdict, expected.size):
                mismatch_count += 1
    yield format_row(
        f"{verdict_counts.total():,}, on {classifier.runtime.name}",
        ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.most_common()),
        fallback_count,
        mismatch_count,
    )
