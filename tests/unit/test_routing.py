"""Tests the rules that route and withhold reports."""

from dataclasses import replace

import pytest

from toponode.delivery.routing import check_retraction, create_router, get_withhold_reason
from toponode.settings.schema import DicomDestination
from toponode_db.reasons import ReasonCode
from toponode_db.records import DeidentifiedCopies, IdentityStatus, ReportSetState, RoutingContext
from toponode_db.report_kind import RETRACTION_KINDS, ReportKind

SENDABLE_CONTEXT = RoutingContext(senders=frozenset(["CT1"]), patient_id="P", validated=True)

# Destination settings.
RESEARCH = {"research_archive": True}
DEIDENTIFYING = {"research_archive": True, "deidentify": True}
# Changes to SENDABLE_CONTEXT.
UNCLEARED = {"cleared_for": frozenset(["other"])}
RETRACTED = {"identity_statuses": frozenset([IdentityStatus.RETRACTED])}
MERGED = {"identity_statuses": frozenset([IdentityStatus.MERGED])}
DISPUTED = {"identity_statuses": frozenset([IdentityStatus.DISPUTED])}
UNAPPROVED = {"needs_approval": ReasonCode.RECLASSIFIED}


def create_destination(**settings):
    return DicomDestination(name="pacs", ae_title="PACS", host="127.0.0.1", port=104, **settings)


def get_reason_code(reason):
    return reason.code if reason else None


def get_sr_withhold_code(settings, context_changes):
    context = replace(SENDABLE_CONTEXT, **context_changes)
    return get_reason_code(
        get_withhold_reason(create_destination(**settings), ReportKind.SR, context)
    )


@pytest.mark.parametrize(
    ("settings", "context_changes", "expected_code"),
    [
        ({}, {}, None),
        ({}, {"state": ReportSetState.WITHDRAWN}, ReasonCode.RETRACTED),
        ({}, RETRACTED, ReasonCode.RETRACTED),
        ({}, MERGED, ReasonCode.MERGED),
        ({}, {"state": ReportSetState.REPLACED}, ReasonCode.REPLACED),
        ({}, DISPUTED, ReasonCode.DISPUTED),
        ({"reports": ["sc"]}, {}, ReasonCode.UNROUTED),
        ({"senders": ["CT2"]}, {}, ReasonCode.UNROUTED),
        ({"senders": ["CT1", "CT2"]}, {}, None),
        ({}, {"validated": False}, ReasonCode.UNVALIDATED),
        ({}, {"patient_id": ""}, ReasonCode.NO_PATIENT_ID),
        (RESEARCH, {"validated": False, "patient_id": "", "may_quote": True}, None),
        (RESEARCH, UNCLEARED | {"validated": False}, ReasonCode.WAS_CLINICAL),
        (RESEARCH, UNCLEARED | {"patient_id": ""}, ReasonCode.WAS_CLINICAL),
        (RESEARCH, UNCLEARED, None),
        (RESEARCH, {"cleared_for": frozenset(["pacs"]), "validated": False}, None),
        ({}, UNAPPROVED, ReasonCode.RECLASSIFIED),
        ({}, {"may_quote": True}, ReasonCode.MAY_QUOTE),
        ({}, {"is_outdated": True}, ReasonCode.OUTDATED),
        ({}, {"superseded_routes": frozenset([("pacs", ReportKind.SR)])}, ReasonCode.OUTDATED),
        ({}, {"superseded_routes": frozenset([("pacs", ReportKind.SC)])}, None),
        (DEIDENTIFYING, {}, ReasonCode.IDENTIFIED),
        (
            DEIDENTIFYING,
            {"deidentified_copies": DeidentifiedCopies.IMPOSSIBLE},
            ReasonCode.BURNED_IN,
        ),
        (DEIDENTIFYING, {"deidentified_copies": DeidentifiedCopies.AVAILABLE}, ReasonCode.UNROUTED),
    ],
)
def test_withhold_rule_gives_its_reason_code(settings, context_changes, expected_code):
    assert get_sr_withhold_code(settings, context_changes) == expected_code


@pytest.mark.parametrize(
    ("settings", "context_changes", "expected_code"),
    [
        ({}, MERGED | {"state": ReportSetState.WITHDRAWN}, ReasonCode.RETRACTED),
        ({}, MERGED | {"state": ReportSetState.REPLACED}, ReasonCode.MERGED),
        ({}, DISPUTED | {"state": ReportSetState.REPLACED}, ReasonCode.REPLACED),
        ({"reports": ["sc"]}, DISPUTED, ReasonCode.DISPUTED),
        ({"reports": ["sc"]}, {"validated": False}, ReasonCode.UNROUTED),
        ({}, {"validated": False, "patient_id": ""}, ReasonCode.UNVALIDATED),
        ({}, UNCLEARED | {"patient_id": ""}, ReasonCode.NO_PATIENT_ID),
        (RESEARCH, UNCLEARED | UNAPPROVED | {"validated": False}, ReasonCode.WAS_CLINICAL),
        ({}, UNAPPROVED | {"may_quote": True}, ReasonCode.RECLASSIFIED),
        ({}, {"may_quote": True, "is_outdated": True}, ReasonCode.MAY_QUOTE),
        (DEIDENTIFYING, {"is_outdated": True}, ReasonCode.OUTDATED),
    ],
)
def test_earlier_withhold_rule_takes_precedence(settings, context_changes, expected_code):
    assert get_sr_withhold_code(settings, context_changes) == expected_code


@pytest.mark.parametrize("kind", RETRACTION_KINDS)
def test_retraction_is_never_withheld(kind):
    context = replace(SENDABLE_CONTEXT, state=ReportSetState.WITHDRAWN, validated=False)
    assert get_withhold_reason(create_destination(), kind, context) is None


@pytest.mark.parametrize(
    ("settings", "kind", "expected_code"),
    [
        (DEIDENTIFYING, ReportKind.KO, ReasonCode.REFUSED),
        (DEIDENTIFYING, ReportKind.SR_WITHDRAWAL, ReasonCode.REFUSED),
        (DEIDENTIFYING, ReportKind.KO_DEIDENTIFIED, None),
        (DEIDENTIFYING, ReportKind.SC_WITHDRAWAL_DEIDENTIFIED, None),
        (DEIDENTIFYING, ReportKind.SR, None),
        ({}, ReportKind.KO, None),
    ],
)
def test_identified_retraction_fails_at_deidentifying_destination(settings, kind, expected_code):
    assert get_reason_code(check_retraction(create_destination(**settings), kind)) == expected_code


@pytest.mark.parametrize(
    ("settings", "context_changes", "expected_codes_by_kind"),
    [
        ({}, {}, {"sr": None, "sc": None}),
        ({"reports": ["sc"]}, {"validated": False}, {"sc": ReasonCode.UNVALIDATED}),
        ({"reports": ["sc"]}, {"patient_id": ""}, {"sc": ReasonCode.NO_PATIENT_ID}),
        (RESEARCH | {"reports": ["sr"]}, {"validated": False, "patient_id": ""}, {"sr": None}),
        ({"senders": ["CT2"]}, {}, {}),
    ],
)
def test_router_lists_configured_kinds(settings, context_changes, expected_codes_by_kind):
    list_routes = create_router([create_destination(**settings)])
    routes = list_routes(replace(SENDABLE_CONTEXT, **context_changes))
    codes_by_kind = {route.report: get_reason_code(route.withheld) for route in routes}
    assert codes_by_kind == expected_codes_by_kind
