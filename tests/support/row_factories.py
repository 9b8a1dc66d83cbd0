"""Builds the typed rows on which the queue's rules operate, with neutral default values."""

from dataclasses import replace
from datetime import UTC, datetime

from toponode_db.records import (
    Conflict,
    DeliveryState,
    DisputeStatus,
    IdentityStatus,
    JobState,
    ReportSet,
    ReportSetState,
    Study,
)
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import DisputeRow, JobRow, StudyDeliveryRow

FIXED_TIME = datetime(2030, 1, 1, tzinfo=UTC)


def create_job_row(job_id, *, patient_id="P", study_instance_uid="1.1", **fields):
    """Return a queued job of study 1, whose UID and pixels are unique to `job_id`."""
    row = JobRow(
        id=job_id,
        study_id=1,
        study=Study("CT", study_instance_uid, patient_id),
        state=JobState.QUEUED,
        reason_code=None,
        identity_status=IdentityStatus.UNQUESTIONED,
        needs_approval=None,
        sop_instance_uid=f"2.{job_id}",
        scanner="scanner",
        pixel_digest=f"pixels {job_id}",
        has_identifying_pixels=True,
        blob_id=job_id,
        repeat_count=0,
        repeated_by=(),
        lease_token=None,
    )
    return replace(row, **fields)


def create_dispute_row(party, other_party, status=DisputeStatus.OPEN, *, came_later=False):
    """Return the row of `party` in a dispute. The rules do not read its ID or its conflict."""
    return DisputeRow(
        id=1,
        party=party,
        other_party=other_party,
        conflict=Conflict.PIXELS,
        status=status,
        came_later=came_later,
    )


def create_report_set(**fields):
    """Return the current, first revision of a negative result."""
    report_set = ReportSet(
        id=1,
        number=1,
        state=ReportSetState.CURRENT,
        verdict="no_polyp_found",
        size=None,
        is_incomplete=False,
        headline="No polyp found",
        is_outdated=False,
    )
    return replace(report_set, **fields)


def create_study_delivery(**fields):
    """Return the delivery of an SR of the current report set 1, which was sent to "pacs"."""
    delivery = StudyDeliveryRow(
        destination="pacs",
        kind=ReportKind.SR,
        state=DeliveryState.SENT,
        reason_code=None,
        is_offered=True,
        is_barred=False,
        set_id=1,
        set_state=ReportSetState.CURRENT,
    )
    return replace(delivery, **fields)
