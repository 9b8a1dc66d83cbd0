"""The rules that plan deliveries, derive the routing context, and find retracted reports."""

from dataclasses import replace

import pytest

from tests.support.row_factories import FIXED_TIME, create_report_set, create_study_delivery
from toponode_db.reasons import Reason, ReasonCode
from toponode_db.records import (
    DeidentifiedCopies,
    DeliveryState,
    IdentityStatus,
    JobState,
    ReportSetState,
    Route,
)
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import DeliveryRow, RoutingJobRow
from toponode_db.rules.delivery_planning import PlanMode, build_delivery_plan, needs_new_revision
from toponode_db.rules.retracted_reports import select_retracted_reports
from toponode_db.rules.routing_context import RoutingRows, build_routing_context

AUTOMATIC = PlanMode.AUTOMATIC
RETRY = PlanMode.RETRY
RESEND = PlanMode.RESEND
ALL_MODES = [AUTOMATIC, RETRY, RESEND]


def create_route(withhold_code=None):
    reason = Reason(withhold_code, "The wording does not matter.") if withhold_code else None
    return Route("pacs", ReportKind.SR, reason)


def create_delivery(state, reason_code=None):
    return DeliveryRow(
        id=7,
        destination="pacs",
        kind=ReportKind.SR,
        state=DeliveryState(state),
        reason_code=reason_code,
    )


@pytest.mark.parametrize("mode", PlanMode)
@pytest.mark.parametrize("withhold_code", [None, ReasonCode.UNVALIDATED])
def test_plan_creates_delivery_for_new_route(mode, withhold_code):
    route = create_route(withhold_code)

    plan = build_delivery_plan([route], [], [ReportKind.SR], mode)

    assert plan.changes == [(route, None)]


@pytest.mark.parametrize(
    ("state", "stored_code", "withhold_code", "expected_modes"),
    [
        ("pending", None, None, [RETRY, RESEND]),
        ("pending", None, ReasonCode.UNVALIDATED, [RETRY, RESEND]),
        ("failed", ReasonCode.REFUSED, None, [RETRY, RESEND]),
        ("sent", None, None, [RESEND]),
        ("committed", None, None, [RESEND]),
        ("sent", None, ReasonCode.UNVALIDATED, []),
        ("withheld", ReasonCode.DISPUTED, None, ALL_MODES),
        ("withheld", ReasonCode.OUTDATED, None, ALL_MODES),
        ("withheld", ReasonCode.FORMER_PATIENT, None, ALL_MODES),
        ("withheld", ReasonCode.DISPUTED, ReasonCode.UNVALIDATED, ALL_MODES),
        ("withheld", ReasonCode.DISPUTED, ReasonCode.DISPUTED, []),
        ("withheld", ReasonCode.UNVALIDATED, None, [RETRY, RESEND]),
        ("withheld", ReasonCode.UNVALIDATED, ReasonCode.UNVALIDATED, []),
    ],
)
def test_plan_restarts_delivery_in_expected_modes(
    state, stored_code, withhold_code, expected_modes
):
    route = create_route(withhold_code)
    delivery = create_delivery(state, stored_code)

    for mode in PlanMode:
        plan = build_delivery_plan([route], [delivery], [ReportKind.SR], mode)
        assert plan.changes == ([(route, delivery.id)] if mode in expected_modes else []), mode


def test_plan_ignores_route_whose_report_was_removed():
    plan = build_delivery_plan([create_route()], [create_delivery("failed")], [], RETRY)

    assert plan == ([], [])


@pytest.mark.parametrize(
    ("state", "mode", "expected_ids"),
    [
        ("pending", RETRY, [7]),
        ("failed", RESEND, [7]),
        ("pending", AUTOMATIC, []),
        ("sent", RETRY, []),
        ("withheld", RETRY, []),
    ],
)
def test_plan_lists_unsent_delivery_without_route_on_request(state, mode, expected_ids):
    plan = build_delivery_plan([], [create_delivery(state)], [ReportKind.SR], mode)

    assert plan.unrouted_delivery_ids == expected_ids


USABLE = {"has_files": True, "is_outdated": False}
OUTDATED = {"has_files": True, "is_outdated": True}
REMOVED = {"has_files": False, "is_outdated": False}
REVISION_CASES = {
    "usable reports": (USABLE, None, [], []),
    "no de-identified copies": (USABLE, ReasonCode.IDENTIFIED, [], [RETRY, RESEND]),
    "hidden by a withdrawal notice": (USABLE, ReasonCode.OUTDATED, [], ALL_MODES),
    "outdated and unsent": (
        OUTDATED,
        ReasonCode.OUTDATED,
        [("withheld", ReasonCode.OUTDATED)],
        ALL_MODES,
    ),
    "outdated and sent": (OUTDATED, ReasonCode.OUTDATED, [("sent",)], [RESEND]),
    "outdated and barred": (OUTDATED, ReasonCode.UNVALIDATED, [("withheld",)], [AUTOMATIC]),
    "removed, with a new route": (REMOVED, None, [], ALL_MODES),
    "removed and sent": (REMOVED, None, [("sent",)], [RESEND]),
    "removed and failed": (REMOVED, None, [("failed",)], [RETRY, RESEND]),
    "removed and barred": (REMOVED, ReasonCode.UNVALIDATED, [], []),
}


@pytest.mark.parametrize(
    ("set_properties", "withhold_code", "stored_deliveries", "expected_modes"),
    REVISION_CASES.values(),
    ids=REVISION_CASES,
)
def test_new_revision_is_needed_in_expected_modes(
    set_properties, withhold_code, stored_deliveries, expected_modes
):
    routes = [create_route(withhold_code)]
    deliveries = [create_delivery(*arguments) for arguments in stored_deliveries]

    modes = [
        mode for mode in PlanMode if needs_new_revision(routes, deliveries, mode, **set_properties)
    ]

    assert modes == expected_modes


COVERED_JOB = RoutingJobRow(
    id=1,
    state=JobState.DONE,
    senders=frozenset(["CT1"]),
    identity_status=IdentityStatus.UNQUESTIONED,
    needs_approval=None,
    pixel_digest="pixels 1",
    received_at=FIXED_TIME,
    is_covered=True,
)
UNCOVERED_JOB = replace(
    COVERED_JOB, id=2, senders=frozenset(["CT2"]), pixel_digest="pixels 2", is_covered=False
)


def create_context(*, other_job=UNCOVERED_JOB, deliveries=(), **set_fields):
    """Return the routing context of a report set that covers `COVERED_JOB`."""
    rows = RoutingRows(
        report_set=create_report_set(**set_fields),
        patient_id="P",
        is_validated=True,
        may_quote=False,
        deidentified_copies=DeidentifiedCopies.NOT_REQUESTED,
        study_jobs=[COVERED_JOB, other_job],
        study_deliveries=deliveries,
    )
    return build_routing_context(rows)


@pytest.mark.parametrize(
    ("job_fields", "expected_senders"),
    [
        ({}, {"CT1"}),
        ({"is_covered": True}, {"CT1", "CT2"}),
        ({"pixel_digest": "pixels 1"}, {"CT1", "CT2"}),
        ({"pixel_digest": "pixels 1", "identity_status": IdentityStatus.RETRACTED}, {"CT1"}),
    ],
)
def test_routing_context_includes_senders_of_duplicates(job_fields, expected_senders):
    context = create_context(other_job=replace(UNCOVERED_JOB, **job_fields))

    assert context.senders == expected_senders


@pytest.mark.parametrize(
    ("revision_number", "job_state", "expected"),
    [(0, JobState.DONE, True), (0, JobState.HELD, False), (1, JobState.DONE, False)],
)
def test_uncovered_disputed_job_affects_only_legacy_set(revision_number, job_state, expected):
    disputed_job = replace(UNCOVERED_JOB, state=job_state, identity_status=IdentityStatus.DISPUTED)

    context = create_context(other_job=disputed_job, number=revision_number)

    assert (IdentityStatus.DISPUTED in context.identity_statuses) is expected


@pytest.mark.parametrize(("is_covered", "expected"), [(True, ReasonCode.RESTORED), (False, None)])
def test_routing_context_needs_approval_only_for_covered_job(is_covered, expected):
    other_job = replace(UNCOVERED_JOB, needs_approval=ReasonCode.RESTORED, is_covered=is_covered)

    assert create_context(other_job=other_job).needs_approval is expected


@pytest.mark.parametrize(("is_barred", "expected"), [(False, None), (True, {"pacs"})])
def test_routing_context_clears_destinations_without_barred_delivery(is_barred, expected):
    deliveries = [
        create_study_delivery(),
        create_study_delivery(destination="clinic"),
        create_study_delivery(destination="clinic", is_barred=is_barred),
    ]

    assert create_context(deliveries=deliveries).cleared_for == expected


NOT_SENT = {"is_offered": False, "state": DeliveryState.WITHHELD}
PENDING = {"is_offered": False, "state": DeliveryState.PENDING}


@pytest.mark.parametrize(
    ("notice_fields", "expected"),
    [
        ({}, {("pacs", ReportKind.SR)}),
        (PENDING, {("pacs", ReportKind.SR)}),
        ({"state": DeliveryState.WITHHELD}, {("pacs", ReportKind.SR)}),
        (NOT_SENT, set()),
        ({"set_id": 1}, set()),
        ({"kind": ReportKind.SR}, set()),
    ],
)
def test_later_withdrawal_notice_supersedes_route(notice_fields, expected):
    notice = create_study_delivery(
        **{"kind": ReportKind.SR_WITHDRAWAL, "set_id": 3} | notice_fields
    )

    assert create_context(deliveries=[notice], id=2).superseded_routes == expected


WITHDRAWN = {"set_state": ReportSetState.WITHDRAWN}
REJECTION_NOTE = WITHDRAWN | {"kind": ReportKind.KO}
REVISION = {"set_id": 2}
NOTICE = REVISION | {
    "kind": ReportKind.SR_WITHDRAWAL,
    "set_state": ReportSetState.WITHDRAWAL_NOTICE,
}
# The deliveries, and `is_replacement_pending` of each expected retracted report.
RETRACTED_REPORT_CASES = {
    "no retraction": ([{}], []),
    "retracted after sending": ([WITHDRAWN], [False]),
    "retracted before sending": ([WITHDRAWN | NOT_SENT], []),
    "rejection note sent": ([WITHDRAWN, REJECTION_NOTE], [False]),
    "rejection note given up": (
        [WITHDRAWN, REJECTION_NOTE | {"reason_code": ReasonCode.ABANDONED}],
        [],
    ),
    "revision sent": ([WITHDRAWN, REVISION], []),
    "revision pending": ([WITHDRAWN, REVISION | PENDING], [True]),
    "revision withheld": ([WITHDRAWN, REVISION | NOT_SENT], [False]),
    "revision sent elsewhere": ([WITHDRAWN, REVISION | {"destination": "clinic"}], [False]),
    "revision of another kind": ([WITHDRAWN, REVISION | {"kind": ReportKind.SC}], [False]),
    "notice pending": ([WITHDRAWN, NOTICE | PENDING], []),
    "notice canceled by a merge": (
        [WITHDRAWN, NOTICE | {"reason_code": ReasonCode.MERGED}],
        [False],
    ),
    "retracted again": ([WITHDRAWN, NOTICE, WITHDRAWN | {"set_id": 3}], [False]),
}


@pytest.mark.parametrize(
    ("delivery_fields", "expected"), RETRACTED_REPORT_CASES.values(), ids=RETRACTED_REPORT_CASES
)
def test_retracted_report_is_selected_until_revision_follows(delivery_fields, expected):
    deliveries = [create_study_delivery(**fields) for fields in delivery_fields]

    reports = select_retracted_reports(deliveries)

    assert [report.is_replacement_pending for report in reports] == expected


@pytest.mark.parametrize(
    ("value", "base_kind", "series_kind", "is_retraction", "is_deidentified"),
    [
        ("sr", "sr", "sr", False, False),
        ("sc_deidentified", "sc", "sc_deidentified", False, True),
        ("ko", "ko", "ko", True, False),
        ("ko_deidentified", "ko", "ko_deidentified", True, True),
        ("sc_withdrawal", "sc", "sc", True, False),
        ("sr_withdrawal_deidentified", "sr", "sr_deidentified", True, True),
    ],
)
def test_report_kind_properties_follow_stored_value(
    value, base_kind, series_kind, is_retraction, is_deidentified
):
    kind = ReportKind(value)

    assert kind.base_kind == base_kind
    assert kind.series_kind == series_kind
    assert kind.is_retraction is is_retraction
    assert kind.is_deidentified is is_deidentified
