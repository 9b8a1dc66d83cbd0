"""Tests that each study's result stays correct under random sequences of events.

The mutation tests verify the state machine itself: it must detect defects that are injected.
"""

from dataclasses import replace

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.support.bundles import copy_demo_bundle
from tests.support.markers import mark_slow
from tests.support.state_machine import (
    DEMO_BUNDLE,
    FORWARDER_ONLY,
    VALIDATED_BUNDLE,
    NodeStateMachine,
    Variant,
)
from tests.support.stepped_node import SENDER_AE_TITLES
from toponode.worker import study_reporter
from toponode_db.queue import delivery_planning, rejection_notes
from toponode_model.manifest import Calibration


@pytest.fixture
def validated_bundle(tmp_path):
    """Return a validated bundle that never finds a polyp, and so disagrees with the demo bundle."""
    return copy_demo_bundle(
        tmp_path / VALIDATED_BUNDLE,
        validated=True,
        threshold=0.999,
        calibration=Calibration(temperature=20),
    )


def run_random_scenarios(create_machine, scenario_count):
    run_settings = settings(
        max_examples=scenario_count,
        stateful_step_count=20,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(create_machine, settings=run_settings)


@pytest.mark.parametrize("scenario_count", [5, mark_slow(60)])
def test_node_keeps_invariants_on_sqlite(validated_bundle, scenario_count):
    run_random_scenarios(lambda: NodeStateMachine(validated_bundle), scenario_count)


@pytest.mark.slow
def test_node_keeps_invariants_on_postgresql(validated_bundle, postgres):
    run_random_scenarios(
        lambda: NodeStateMachine(validated_bundle, postgres.create_database()), scenario_count=15
    )


# Defects to inject


class _MatchingFingerprint:
    """A bundle fingerprint that never differs from another."""

    def __ne__(self, other):
        return False


def ignore_bundle_changes(monkeypatch):
    monkeypatch.setattr(
        study_reporter, "get_bundle_fingerprint", lambda job: _MatchingFingerprint()
    )


def skip_report_withdrawal(monkeypatch):
    monkeypatch.setattr(rejection_notes, "withdraw_reports", lambda *_: None)


def ignore_second_sender(monkeypatch):
    build_row = delivery_planning.build_routing_job_row

    def build_row_with_first_sender(row):
        return replace(build_row(row), senders=frozenset([row.sender]))

    monkeypatch.setattr(delivery_planning, "build_routing_job_row", build_row_with_first_sender)


def ignore_name_corrections(monkeypatch):
    monkeypatch.setattr(delivery_planning, "mark_reports_outdated", lambda *_: None)


# Scenarios that expose those defects


def change_bundle_between_images(machine):
    machine.start_node(bundle_name=VALIDATED_BUNDLE, image_indexes=[0], should_deliver=False)
    machine.change_environment("bundle")
    machine.send_images([1])


def retract_delivered_job(machine):
    machine.start_node(bundle_name=DEMO_BUNDLE, image_indexes=[0, 1], should_deliver=True)
    machine.apply_actions(["retract"], job_index=0)


def resend_from_second_sender(machine):
    machine.start_node(
        bundle_name=DEMO_BUNDLE,
        image_indexes=[0, 1],
        should_deliver=True,
        research_senders=FORWARDER_ONLY,
    )
    machine.send_images([0, 1], sender=SENDER_AE_TITLES[1])


def correct_name_before_delivery(machine):
    machine.start_node(bundle_name=DEMO_BUNDLE, image_indexes=[0, 1], should_deliver=False)
    machine.send_images([0], variant=Variant.CORRECTED_NAME)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_defect", "apply_events", "expected_violation"),
    [
        (ignore_bundle_changes, change_bundle_between_images, "quotes another bundle's result"),
        (skip_report_withdrawal, retract_delivered_job, "has no rejection note"),
        (ignore_second_sender, resend_from_second_sender, "did not reach a destination"),
        (ignore_name_corrections, correct_name_before_delivery, "outdated patient name"),
    ],
)
def test_state_machine_detects_injected_defect(
    validated_bundle, monkeypatch, inject_defect, apply_events, expected_violation
):
    def run_scenario():
        machine = NodeStateMachine(validated_bundle)
        apply_events(machine)
        machine.teardown()

    run_scenario()  # The scenario must pass without the defect.
    inject_defect(monkeypatch)

    with pytest.raises(AssertionError, match=expected_violation):
        run_scenario()
