"""The rules that open disputes, and that decide what an operator's resolution covers."""

from dataclasses import replace

import pytest

from tests.support.queue import NEGATIVE_RESULT
from tests.support.row_factories import (
    FIXED_TIME,
    create_dispute_row,
    create_job_row,
    create_report_set,
)
from toponode_db.reasons import ReasonCode
from toponode_db.records import (
    Conflict,
    DisputeStatus,
    IdentityStatus,
    Job,
    JobState,
    ReportSetState,
    Study,
)
from toponode_db.row_types import Party
from toponode_db.rules.dispute_status import (
    decide_identity_status,
    decide_image_dispute_statuses,
    decide_state_change,
    decide_study_dispute_statuses,
    needs_hold,
    select_job_disputes,
)
from toponode_db.rules.identity_conflicts import (
    MAX_CONFLICTING_PARTIES,
    find_conflict,
    select_conflicting_jobs,
)
from toponode_db.rules.resolution_scope import (
    find_job_lost_by_merge,
    needs_withdrawal,
    select_disputes_to_vouch,
    select_jobs_to_retract,
    select_resolved_disputes,
)

OPEN = DisputeStatus.OPEN
VOUCHED = DisputeStatus.VOUCHED
UPHELD = DisputeStatus.UPHELD
RETRACTED = DisputeStatus.RETRACTED

# The job under test, and attributes that relate another job to it.
JOB = create_job_row(5)
SAME_UID = {"sop_instance_uid": JOB.sop_instance_uid}
SAME_PIXELS = {"pixel_digest": JOB.pixel_digest}
UNDECODED = {"pixel_digest": None, "has_identifying_pixels": None}
OTHER_PATIENT = {"patient_id": "OTHER", "study_id": 2, "study_instance_uid": "1.2"}
IS_RETRACTED = {"identity_status": IdentityStatus.RETRACTED}
IS_DONE = {"state": JobState.DONE}

CONFLICT_CASES = {
    "unrelated image of the same patient": ({}, None),
    "unrelated image of another patient": (OTHER_PATIENT, None),
    "identical image": (SAME_UID | SAME_PIXELS, None),
    "same pixels under a new UID": (SAME_PIXELS, None),
    "same UID with other pixels": (SAME_UID, Conflict.OTHER_PIXELS),
    "same UID with unknown pixels": (SAME_UID | UNDECODED, None),
    "same UID under another patient": (OTHER_PATIENT | SAME_UID | UNDECODED, Conflict.IMAGE_UID),
    "same pixels under another patient": (OTHER_PATIENT | SAME_PIXELS, Conflict.PIXELS),
    "same pixels, not known to identify": (
        OTHER_PATIENT | SAME_PIXELS | {"has_identifying_pixels": None},
        Conflict.PIXELS,
    ),
    "same pixels in a de-identified copy": (
        OTHER_PATIENT | SAME_PIXELS | {"has_identifying_pixels": False},
        None,
    ),
    "covered by the dispute about the study UID": (
        OTHER_PATIENT | SAME_UID | {"study_instance_uid": JOB.study.study_instance_uid},
        None,
    ),
    "retracted pixels": (IS_RETRACTED | SAME_PIXELS, Conflict.RETURN),
    "retracted UID with unknown pixels": (IS_RETRACTED | SAME_UID | UNDECODED, Conflict.RETURN),
    "retracted UID with other pixels": (IS_RETRACTED | SAME_UID, None),
    "retracted under another patient": (IS_RETRACTED | OTHER_PATIENT | SAME_PIXELS, None),
    "retracted later job": (IS_RETRACTED | SAME_PIXELS | {"id": 9}, None),
    "merged job": ({"identity_status": IdentityStatus.MERGED} | SAME_UID | SAME_PIXELS, None),
}


@pytest.mark.parametrize(("other_fields", "expected"), CONFLICT_CASES.values(), ids=CONFLICT_CASES)
def test_find_conflict_returns_expected_conflict(other_fields, expected):
    assert find_conflict(JOB, create_job_row(1, **other_fields)) == expected


def test_find_conflict_ignores_blank_pixels_of_checked_job():
    blank_job = replace(JOB, has_identifying_pixels=False)

    assert find_conflict(blank_job, create_job_row(1, **OTHER_PATIENT, **SAME_PIXELS)) is None


@pytest.mark.parametrize(
    ("copy_fields", "expected_job_ids"),
    [(IS_DONE, []), ({}, [2]), (IS_DONE | {"identity_status": IdentityStatus.MERGED}, [2])],
    ids=["classified copy", "queued copy", "closed copy"],
)
def test_select_conflicting_jobs_skips_repeat_of_classified_job(copy_fields, expected_job_ids):
    candidates = [
        create_job_row(1, **SAME_UID, **SAME_PIXELS, **copy_fields),
        create_job_row(2, **OTHER_PATIENT, **SAME_UID),
    ]

    conflicting_jobs = select_conflicting_jobs(JOB, candidates)

    assert [conflicting.job.id for conflicting in conflicting_jobs] == expected_job_ids


def test_select_conflicting_jobs_keeps_vouched_job_within_limit():
    candidates = [create_job_row(job_id, **OTHER_PATIENT, **SAME_UID) for job_id in range(10, 40)]
    candidates[-1] = replace(candidates[-1], identity_status=IdentityStatus.VOUCHED)

    conflicting_jobs = select_conflicting_jobs(JOB, candidates)

    assert len(conflicting_jobs) == MAX_CONFLICTING_PARTIES
    assert conflicting_jobs[0].job == candidates[-1]


@pytest.mark.parametrize(
    ("earlier_statuses", "later_statuses", "expected"),
    [
        (["unquestioned"], ["unquestioned"], (OPEN, OPEN)),
        ([], [], (OPEN, OPEN)),
        (["retracted"], ["unquestioned"], (RETRACTED, UPHELD)),
        (["retracted"], [], (RETRACTED, UPHELD)),
        (["unquestioned"], ["retracted"], (UPHELD, RETRACTED)),
        (["retracted"], ["retracted"], (UPHELD, RETRACTED)),
        (["retracted", "unquestioned"], ["unquestioned"], (OPEN, OPEN)),
    ],
)
def test_study_dispute_starts_as_retracted_for_retracted_study(
    earlier_statuses, later_statuses, expected
):
    earlier_jobs = [
        create_job_row(1, identity_status=IdentityStatus(status)) for status in earlier_statuses
    ]
    later_jobs = [
        create_job_row(2, identity_status=IdentityStatus(status)) for status in later_statuses
    ]

    assert decide_study_dispute_statuses(earlier_jobs, later_jobs) == expected


@pytest.mark.parametrize(
    ("existing_disputes", "expected"),
    [
        ([], (OPEN, OPEN)),
        ([(1, 2, OPEN), (2, 1, OPEN)], (OPEN, OPEN)),
        ([(1, 2, VOUCHED), (2, 1, OPEN)], (VOUCHED, OPEN)),
        ([(1, 2, RETRACTED), (2, 1, UPHELD)], (OPEN, UPHELD)),
        ([(1, 2, UPHELD), (1, 2, VOUCHED)], (VOUCHED, OPEN)),
        ([(1, 2, VOUCHED), (2, 1, UPHELD)], (OPEN, OPEN)),
        ([(1, 3, VOUCHED)], (OPEN, OPEN)),
    ],
)
def test_image_dispute_inherits_decision_between_same_studies(existing_disputes, expected):
    rows = [
        create_dispute_row(Party(study_id, 7), Party(other_study_id, 8), status)
        for study_id, other_study_id, status in existing_disputes
    ]

    statuses = decide_image_dispute_statuses(Conflict.PIXELS, Party(1, 1), Party(2, 2), rows)

    assert statuses == expected


@pytest.mark.parametrize(
    ("conflict", "expected"),
    [(Conflict.OTHER_PIXELS, (OPEN, OPEN)), (Conflict.RETURN, (RETRACTED, OPEN))],
)
def test_image_dispute_within_study_inherits_no_decision(conflict, expected):
    rows = [create_dispute_row(Party(1, 7), Party(1, 8), VOUCHED)]

    assert decide_image_dispute_statuses(conflict, Party(1, 1), Party(1, 2), rows) == expected


def test_select_job_disputes_includes_disputes_of_whole_study():
    rows = [create_dispute_row(Party(1, job_id), Party(2)) for job_id in (None, 1, 2)]

    assert select_job_disputes(1, rows) == rows[:2]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([], IdentityStatus.UNQUESTIONED),
        ([OPEN], IdentityStatus.DISPUTED),
        ([RETRACTED], IdentityStatus.DISPUTED),
        ([VOUCHED], IdentityStatus.VOUCHED),
        ([UPHELD], IdentityStatus.UNQUESTIONED),
        ([UPHELD, VOUCHED], IdentityStatus.VOUCHED),
        ([VOUCHED, OPEN], IdentityStatus.DISPUTED),
    ],
)
def test_identity_status_follows_dispute_statuses(statuses, expected):
    rows = [create_dispute_row(Party(1), Party(2), status) for status in statuses]

    assert decide_identity_status(rows) is expected


@pytest.mark.parametrize(
    ("status", "came_later", "expected"),
    [
        (OPEN, False, False),
        (OPEN, True, True),
        (RETRACTED, False, True),
        (VOUCHED, True, False),
        (UPHELD, True, False),
    ],
)
def test_needs_hold_only_for_later_or_retracted_party(status, came_later, expected):
    row = create_dispute_row(Party(1), Party(2), status, came_later=came_later)

    assert needs_hold([row]) is expected


@pytest.mark.parametrize(
    ("state", "reason_code", "status", "expected"),
    [
        (JobState.QUEUED, None, OPEN, JobState.HELD),
        (JobState.QUEUED, None, VOUCHED, None),
        (JobState.RUNNING, None, OPEN, None),
        (JobState.DONE, None, OPEN, None),
        (JobState.HELD, ReasonCode.DISPUTED, OPEN, None),
        (JobState.HELD, ReasonCode.DISPUTED, UPHELD, JobState.QUEUED),
        (JobState.HELD, ReasonCode.NOT_COLONOGRAPHY, UPHELD, None),
    ],
)
def test_state_change_holds_or_releases_later_job(state, reason_code, status, expected):
    job = create_job_row(1, state=state, reason_code=reason_code)
    row = create_dispute_row(Party(1), Party(2), status, came_later=True)

    assert decide_state_change(job, [row]) is expected


# Jobs 1 and 2 have the same pixels, and job 5 is closed.
STUDY_JOBS = [
    create_job_row(1),
    create_job_row(2, pixel_digest="pixels 1"),
    create_job_row(3),
    create_job_row(4),
    create_job_row(5, identity_status=IdentityStatus.RETRACTED),
]


def create_study_disputes(*disputes):
    """Return rows of study 1, each from a job ID, the other study's ID and a status."""
    return [
        create_dispute_row(Party(1, job_id), Party(other_study_id), status)
        for job_id, other_study_id, status in disputes
    ]


RETRACTION_CASES = {
    "no dispute": ([], [], [1, 2]),
    "dispute of the whole study": ([(None, 2, OPEN)], [2], [1, 2, 3, 4]),
    "jobs against the same study": ([(1, 2, OPEN), (3, 2, OPEN)], [2], [1, 2, 3]),
    "dispute of a duplicate": ([(2, 2, OPEN), (3, 2, OPEN)], [], [1, 2, 3]),
    "jobs against different studies": ([(1, 2, OPEN), (3, 7, OPEN)], [2], [1, 2]),
    "disputes within the study": ([(1, 1, OPEN), (3, 1, OPEN)], [1], [1, 2]),
    "vouched and still contested": ([(None, 2, VOUCHED)], [2], [1, 2, 3, 4]),
    "vouched and no longer contested": ([(None, 2, VOUCHED)], [], [1, 2]),
    "upheld": ([(None, 2, UPHELD)], [2], [1, 2]),
}


@pytest.mark.parametrize(
    ("disputes", "contesting_study_ids", "expected_job_ids"),
    RETRACTION_CASES.values(),
    ids=RETRACTION_CASES,
)
def test_retraction_covers_whole_party(disputes, contesting_study_ids, expected_job_ids):
    rows = create_study_disputes(*disputes)

    jobs = select_jobs_to_retract(STUDY_JOBS[0], STUDY_JOBS, rows, contesting_study_ids)

    assert [job.id for job in jobs] == expected_job_ids


def test_retraction_does_not_treat_undecoded_images_as_duplicates():
    study_jobs = [create_job_row(1, **UNDECODED), create_job_row(2, **UNDECODED)]

    assert select_jobs_to_retract(study_jobs[0], study_jobs, [], []) == study_jobs[:1]


def test_vouching_covers_blocking_disputes_against_same_study():
    rows = create_study_disputes((1, 2, OPEN), (3, 2, RETRACTED), (4, 2, UPHELD), (4, 7, OPEN))

    assert select_disputes_to_vouch(STUDY_JOBS[0], STUDY_JOBS, rows) == rows[:2]


@pytest.mark.parametrize(
    ("retracted_job_ids", "expected_party_job_ids"), [([1, 2], [1]), ([1, 2, 3, 4], [None, 1, 3])]
)
def test_study_dispute_is_resolved_only_with_last_open_job(
    retracted_job_ids, expected_party_job_ids
):
    rows = create_study_disputes((None, 2, OPEN), (1, 7, OPEN), (3, 7, OPEN))

    resolved_rows = select_resolved_disputes(retracted_job_ids, STUDY_JOBS, rows)

    assert [row.party.job_id for row in resolved_rows] == expected_party_job_ids


@pytest.mark.parametrize(
    ("set_fields", "retracted_job_ids", "expected"),
    [
        ({}, [1], True),
        ({}, [2], False),
        ({"state": ReportSetState.REPLACED}, [1], True),
        ({"state": ReportSetState.WITHDRAWN}, [1], False),
        ({"state": ReportSetState.WITHDRAWAL_NOTICE}, [1], False),
        ({"number": 0}, [2], True),
        ({"number": 0}, [], False),
    ],
)
def test_needs_withdrawal_if_set_may_state_retracted_result(
    set_fields, retracted_job_ids, expected
):
    assert needs_withdrawal(create_report_set(**set_fields), {1}, retracted_job_ids) is expected


def create_job(job_id, **fields):
    """Return a done job with a positive result, whose UID and pixels are unique to `job_id`."""
    job = Job(
        id=job_id,
        state=JobState.DONE,
        reason=None,
        reason_code=None,
        study=Study("CT"),
        study_id=1,
        sop_instance_uid=f"2.{job_id}",
        scanner="scanner",
        identity_status=IdentityStatus.DISPUTED,
        needs_approval=None,
        has_image=True,
        pixel_digest=f"pixels {job_id}",
        view="frontal",
        attempts=1,
        repeats=0,
        received_at=FIXED_TIME,
        updated_at=FIXED_TIME,
        result=replace(NEGATIVE_RESULT, verdict="polyp_found"),
    )
    return replace(job, **fields)


SKIPPED = {"result": None, "state": JobState.SKIPPED}
MERGE_CASES = {
    "positive": ({}, True),
    "positive, with the same UID in the surviving study": ({"sop_instance_uid": "2.2"}, False),
    "positive, with the same pixels in the surviving study": ({"pixel_digest": "pixels 2"}, False),
    "negative": ({"result": NEGATIVE_RESULT}, False),
    "not yet decoded": ({"result": None, "state": JobState.HELD, "pixel_digest": None}, True),
    "lateral view": (SKIPPED | {"reason_code": ReasonCode.OTHER_VIEW}, False),
    "expired": (SKIPPED | {"reason_code": ReasonCode.EXPIRED}, True),
    "retracted": ({"result": None, "identity_status": IdentityStatus.RETRACTED}, False),
}


@pytest.mark.parametrize(("former_fields", "is_lost"), MERGE_CASES.values(), ids=MERGE_CASES)
def test_merge_loses_possibly_positive_image_without_copy(former_fields, is_lost):
    former_job = create_job(1, **former_fields)
    surviving_jobs = [create_job(2), create_job(3, pixel_digest=None)]

    lost_job = find_job_lost_by_merge([former_job], surviving_jobs)

    assert lost_job is (former_job if is_lost else None)
