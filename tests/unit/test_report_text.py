"""Tests the text of the reports."""

import pytest

from tests.support.report_factories import (
    make_manifest,
    make_report_input,
    make_source,
    make_supine_image,
)
from toponode.reports import report_text
from toponode_model.enums import Label, Verdict


@pytest.mark.parametrize(
    ("verdict", "size", "expected"),
    [
        (Verdict.POLYP_FOUND, None, "Polyp found"),
        (Verdict.POLYP_FOUND, Label.SMALL, "Polyp found, small (6 to 9 mm)"),
        (Verdict.POLYP_FOUND, Label.LARGE, "Polyp found, large (10 mm or more)"),
        (Verdict.NO_POLYP_FOUND, None, "No polyp found"),
        (Verdict.NOT_ASSESSED, Label.LARGE, "Not assessed"),
    ],
)
def test_headline_gives_size_only_for_a_polyp(verdict, size, expected):
    assert report_text.format_headline(verdict, size) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "prone, 08:27:03"),
        ({"PatientPosition": "hfs", "AcquisitionTime": "11:42:43.3"}, "supine, 11:42:43"),
        ({"PatientPosition": "HFDL", "AcquisitionTime": "1142"}, "left decubitus, 11:42"),
        ({"AcquisitionTime": "256199", "ContentTime": "091500"}, "prone, 09:15:00"),
        ({"AcquisitionTime": "", "AcquisitionDateTime": "20200101101112-0500"}, "prone, 10:11:12"),
        ({"PatientPosition": "?", "AcquisitionTime": None}, "position unknown, time unknown"),
    ],
)
def test_source_label_gives_position_and_time(changes, expected):
    assert report_text.format_source_label(make_source(**changes)) == expected


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, "under 1%"), (0.004, "under 1%"), (0.874, "87%"), (0.996, "over 99%"), (1, "over 99%")],
)
def test_percentage_is_never_0_or_100(fraction, expected):
    assert report_text.format_percentage(fraction) == expected


@pytest.mark.parametrize(
    ("score", "threshold", "expected"),
    [
        (0.3, 0.2, "30%, at or above this model's threshold of 20%"),
        (0.6, 0.8, "60%, below this model's threshold of 80%"),
        (0.349, 0.35, "34.9%, below this model's threshold of 35.0%"),
        (0.002, 0.004, "0.2%, below this model's threshold of 0.4%"),
    ],
)
def test_score_explanation_compares_with_threshold(score, threshold, expected):
    report_input = make_report_input(score, manifest=make_manifest(threshold=threshold))
    assert expected in report_text.format_score_explanation(report_input.images[0], threshold)[0]


BLANK_IMAGE = {"reason": "The image is blank."}


@pytest.mark.parametrize(
    ("prone_changes", "supine_changes", "headline", "basis"),
    [
        ({}, [{}], "No polyp found", "Based on 2 topograms: supine and prone."),
        ({}, [], "Incomplete: prone only, no polyp found", "Only prone is covered."),
        (
            {},
            [BLANK_IMAGE],
            "Incomplete: prone only, no polyp found",
            "1 topogram gave no verdict.",
        ),
        (
            {},
            [{}, BLANK_IMAGE],
            "Incomplete: 2 of 3 topograms, no polyp found",
            "1 topogram gave no verdict.",
        ),
        (
            {"score": 0.9, "size": "small"},
            [],
            "Polyp found, small (6 to 9 mm)",
            "Found in 1 of 1 topogram.",
        ),
        (
            {"score": 0.9, "size": "small"},
            [{"score": 0.5}, BLANK_IMAGE],
            "Polyp found, large (10 mm or more)",
            "Found in 2 of 3 topograms.",
        ),
        (
            BLANK_IMAGE,
            [BLANK_IMAGE],
            "Not assessed",
            "No verdict on 2 topograms. The image is blank.",
        ),
    ],
)
def test_study_text_summarizes_all_images(prone_changes, supine_changes, headline, basis):
    others = [
        make_supine_image(classes=3, number=number, **changes)
        for number, changes in enumerate(supine_changes)
    ]
    study = make_report_input(**{"score": 0.1, "classes": 3} | prone_changes, others=others).study
    assert report_text.format_study_headline(study) == headline
    assert report_text.format_result_basis(study) == basis


def test_accuracy_of_validated_model_gives_metrics():
    assert report_text.format_accuracy(make_manifest(validated=True)) == (
        "Measured on 100 patients: sensitivity 82% (95% CI 70% to 91%), "
        "specificity 77% (65% to 86%)."
    )


@pytest.mark.parametrize("synthetic", [False, True])
def test_accuracy_of_other_models_says_unvalidated(synthetic):
    text = report_text.format_accuracy(make_manifest(synthetic=synthetic))
    assert "unvalidated" in text
    assert ("synthetic phantoms" in text) == synthetic
