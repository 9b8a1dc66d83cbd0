"""Tests that the node's reports claim only what the bundle's validation supports."""

import shutil
from pathlib import Path

import pytest

from tests.support.bundles import copy_demo_bundle, edit_manifest
from tests.support.images import copy_with_attributes, create_phantom_study
from tests.support.report_factories import copy_with_evaluations, make_estimate
from tests.support.stepped_node import (
    LARGE_POLYP_HEADLINE,
    NO_POLYP_HEADLINE,
    create_topogram_pair,
    get_headlines,
)
from toponode.reports.report_reader import extract_sr_text
from toponode_model.bundle import open_bundle
from toponode_model.evaluation_record import SizeMetrics

FORMAT_1_BUNDLE_DIRECTORY = Path(__file__).parents[1] / "releases/0.1.0/bundle"
FORMAT_1_EVALUATION_KEYS = {
    "at",
    "dataset",
    "synthetic",
    "unseen",
    "with_polyps",
    "without_polyps",
    "sensitivity",
    "specificity",
    "auc",
}
PARTIAL_HEADLINE = "Incomplete: no polyp found in the part seen"


def configure_clinical_node(site, pacs, bundle_directory):
    site.configure(
        pacs.build_destination_settings(research_archive=False), model={"bundle": bundle_directory}
    )


def test_node_withholds_reports_for_scanner_out_of_scope(site, pacs, tmp_path):
    configure_clinical_node(site, pacs, copy_demo_bundle(tmp_path / "validated", validated=True))
    supine, prone = create_topogram_pair("large")

    site.send(
        supine, copy_with_attributes(prone, ManufacturerModelName="Other"), *create_topogram_pair()
    ).run_worker_and_deliver()

    assert get_headlines(pacs) == [NO_POLYP_HEADLINE]
    assert {delivery.reason_code for delivery in site.list_jobs()[0].deliveries} == {"unvalidated"}
    assert "validated on patients from this scanner" in site.run_command("queue", "show", 2).stdout


def test_node_omits_size_that_is_not_validated(site, pacs, tmp_path):
    second_cohort = {
        "size": SizeMetrics(auc=make_estimate(0.45), large_called_large=make_estimate(0.8))
    }
    evaluations = [second_cohort | {"held_out": True}, second_cohort]
    configure_clinical_node(
        site, pacs, copy_demo_bundle(tmp_path / "validated", validated=evaluations)
    )

    site.send(*create_topogram_pair("large", "large")).run_worker_and_deliver()

    assert get_headlines(pacs) == ["Polyp found"]
    assert site.run_json_command("queue", "show", 1)["size"] is None
    assert not any("10 mm" in str(report) for report in pacs.stored)
    assert "large" not in extract_sr_text(pacs.stored[0]).lower()


@pytest.mark.parametrize(
    ("label", "supine_range_mm", "prone_range_mm", "expected_headline"),
    [
        ("none", (60, 330), (60, 330), PARTIAL_HEADLINE),
        ("none", (60, 450), (60, 330), PARTIAL_HEADLINE),
        ("none", (250, 500), (20, 450), NO_POLYP_HEADLINE),
        ("large", (60, 330), (60, 330), LARGE_POLYP_HEADLINE),
    ],
)
def test_node_reports_negative_on_partial_colon_as_incomplete(
    site, pacs, label, supine_range_mm, prone_range_mm, expected_headline
):
    phantom = create_phantom_study(label, polyp_at=0.4)
    supine = phantom.scan_topogram(scan_range=supine_range_mm)
    prone = phantom.scan_topogram(prone=True, scan_range=prone_range_mm)

    site.configure(pacs.build_destination_settings()).send(supine, prone).run_worker_and_deliver()

    assert get_headlines(pacs) == [expected_headline]


def test_format_1_bundle_is_unvalidated_until_evaluated_again(site, pacs, tmp_path):
    bundle_directory = shutil.copytree(FORMAT_1_BUNDLE_DIRECTORY, tmp_path / "old")
    manifest = copy_with_evaluations(open_bundle(bundle_directory).manifest)
    evaluation = manifest.evaluations[0].model_dump(mode="json", include=FORMAT_1_EVALUATION_KEYS)
    evaluation["auc_over_headers"] = evaluation["auc"]
    training = manifest.training.model_dump(mode="json", exclude={"origin"})
    edit_manifest(bundle_directory, training=training, evaluations=[evaluation])
    configure_clinical_node(site, pacs, bundle_directory)

    doctor_output = site.run_command("doctor", expect_success=None).stdout

    assert not open_bundle(bundle_directory).manifest.validated
    assert "format 1" in doctor_output
    assert "toponode evaluate" in doctor_output
