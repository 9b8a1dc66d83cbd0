"""Converts between SQL result rows and the dataclasses of `records` and `row_types`.

Every column is named explicitly, so that renaming a field cannot change a stored format.
"""

from typing import Any

from sqlalchemy import Row

from toponode_db.patient_identity import normalize_name
from toponode_db.reasons import Reason, ReasonCode, create_reason
from toponode_db.records import (
    CLOSED_STATUSES,
    Conflict,
    DeidentifiedCopies,
    Delivery,
    DeliveryState,
    DisputeStatus,
    IdentityStatus,
    Job,
    JobState,
    OfferedReport,
    Pseudonyms,
    Report,
    ReportSet,
    ReportSetState,
    Result,
    Study,
)
from toponode_db.report_kind import ReportKind
from toponode_db.row_types import (
    DeliveryRow,
    DisputeRow,
    JobRow,
    Party,
    RoutingJobRow,
    StudyDeliveryRow,
    StudyRow,
)

type SqlRow = Row[*tuple[Any, ...]]
type ColumnValues = dict[str, object]


def build_study(row: SqlRow) -> Study:
    """Convert the patient and study columns, which the tables `studies` and `jobs` both have."""
    return Study(
        sender=row.sender,
        study_instance_uid=row.study_instance_uid,
        patient_id=row.patient_id,
        issuer_of_patient_id=row.issuer_of_patient_id,
        patient_name=row.patient_name,
        accession_number=row.accession_number,
        study_date=row.study_date,
        study_description=row.study_description,
    )


def serialize_study(study: Study) -> ColumnValues:
    """Return the values of the columns that `build_study` reads, and of the name's search key."""
    return serialize_patient_details(study) | {
        "sender": study.sender,
        "study_instance_uid": study.study_instance_uid,
        "study_date": study.study_date,
        "study_description": study.study_description,
    }


def serialize_patient_details(study: Study) -> ColumnValues:
    """Return the values of the study columns that a correction or a merge can change."""
    return {
        "patient_id": study.patient_id,
        "issuer_of_patient_id": study.issuer_of_patient_id,
        "patient_name": study.patient_name,
        "name_key": normalize_name(study.patient_name),
        "accession_number": study.accession_number,
    }


def serialize_reason(reason: Reason | None) -> ColumnValues:
    """Return the reason columns of a job or a delivery. Audit details use the same keys."""
    if reason is None:
        return {"reason": None, "reason_code": None}
    return {"reason": reason.text, "reason_code": reason.code}


def build_study_row(row: SqlRow) -> StudyRow:
    """Convert a row that has every column of the table `studies`."""
    return StudyRow(
        id=row.id,
        study=build_study(row),
        topogram_count=row.topograms,
        repeat_count=row.repeats,
        other_object_count=row.others,
        last_seen_at=row.last_seen_at,
        former_detail_digests=frozenset(row.former_details or ()),
        merged_into=row.merged_into,
        version=row.version,
        due_at=row.due_at,
        wait_from=None if row.no_wait else row.wait_from,
        attempt_count=row.attempts,
        lease_holder=row.lease_holder,
    )


def build_job_row(row: SqlRow) -> JobRow:
    """Convert a row that has every column of the table `jobs`."""
    return JobRow(
        id=row.id,
        study_id=row.study_id,
        study=build_study(row),
        state=JobState(row.state),
        reason_code=row.reason_code,
        identity_status=IdentityStatus(row.trust),
        needs_approval=_parse_approval_code(row.needs_approval),
        sop_instance_uid=row.sop_instance_uid,
        scanner=row.scanner,
        pixel_digest=row.pixel_digest,
        has_identifying_pixels=row.has_telling_pixels,
        blob_id=row.blob_id,
        repeat_count=row.repeats,
        repeated_by=tuple(row.repeated_by or ()),
        lease_token=row.lease_token,
    )


def build_job(row: SqlRow) -> Job:
    """Convert a row of `jobs` that also has the columns `reports_due_at` and `undecided_job`.

    The caller adds the results, reports, deliveries and disputes. A dispute, a retraction or a
    merge takes precedence over the stored reason.
    """
    identity_status = IdentityStatus(row.trust)
    reason, reason_code = row.reason, row.reason_code
    if row.dispute:
        reason, reason_code = row.dispute, ReasonCode.DISPUTED
    elif identity_status in CLOSED_STATUSES:
        reason, reason_code = create_reason(ReasonCode(identity_status)).text, row.trust
    return Job(
        id=row.id,
        state=JobState(row.state),
        reason=reason,
        reason_code=reason_code,
        study=build_study(row),
        study_id=row.study_id,
        sop_instance_uid=row.sop_instance_uid,
        scanner=row.scanner,
        identity_status=identity_status,
        needs_approval=_parse_approval_code(row.needs_approval),
        has_image=row.blob_id is not None,
        pixel_digest=row.pixel_digest,
        view=row.view,
        attempts=row.attempts,
        repeats=row.repeats,
        received_at=row.received_at,
        updated_at=row.updated_at,
        reports_due_at=row.reports_due_at,
        undecided_job=row.undecided_job,
    )


def build_routing_job_row(row: SqlRow) -> RoutingJobRow:
    """Convert a job's routing columns and the column `is_covered`."""
    return RoutingJobRow(
        id=row.id,
        state=JobState(row.state),
        senders=frozenset((row.sender, *(row.repeated_by or ()))),
        identity_status=IdentityStatus(row.trust),
        needs_approval=_parse_approval_code(row.needs_approval),
        pixel_digest=row.pixel_digest,
        received_at=row.received_at,
        is_covered=row.is_covered is not None,
    )


def build_dispute_row(row: SqlRow) -> DisputeRow:
    """Convert a row that has every column of the table `disputes`."""
    return DisputeRow(
        id=row.id,
        party=Party(row.study_id, row.job_id),
        other_party=Party(row.rival_study_id, row.rival_job_id),
        conflict=Conflict(row.conflict),
        status=DisputeStatus(row.standing),
        came_later=row.came_later,
    )


def build_result(row: SqlRow) -> Result:
    """Convert a row of the table `results`."""
    return Result(
        verdict=row.verdict,
        reason=row.reason,
        size=row.size,
        probabilities=row.probabilities,
        distance=row.distance,
        image_label=row.image_label,
        bundle=row.bundle,
        bundle_checksum=row.bundle_checksum,
        graph_checksum=row.graph_checksum,
        runtime=row.runtime,
        validated=row.validated,
        position=row.position,
        attention=row.attention,
        is_partial=row.is_partial,
        fingerprint=row.stamp,
    )


def serialize_result(result: Result) -> ColumnValues:
    """Return the values of the columns that `build_result` reads. Audit details use these keys."""
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "size": result.size,
        "probabilities": result.probabilities,
        "distance": result.distance,
        "image_label": result.image_label,
        "bundle": result.bundle,
        "bundle_checksum": result.bundle_checksum,
        "graph_checksum": result.graph_checksum,
        "runtime": result.runtime,
        "validated": result.validated,
        "position": result.position,
        "attention": result.attention,
        "is_partial": result.is_partial,
        "stamp": result.fingerprint,
    }


def build_report_set(row: SqlRow) -> ReportSet:
    """Convert a row of the table `report_sets`."""
    pseudonyms = None
    if row.pseudonyms:
        pseudonyms = Pseudonyms(
            patient_id=row.pseudonyms["patient_id"],
            study_instance_uid=row.pseudonyms["study_instance_uid"],
            study_date=row.pseudonyms["study_date"],
            generation=row.pseudonyms["generation"],
            topograms=row.pseudonyms["topograms"],
        )
    return ReportSet(
        id=row.id,
        number=row.number,
        state=ReportSetState(row.state),
        verdict=row.verdict,
        size=row.size,
        is_incomplete=row.is_incomplete,
        headline=row.headline,
        is_outdated=row.is_outdated,
        pseudonyms=pseudonyms,
    )


def get_deidentified_copies(row: SqlRow) -> DeidentifiedCopies:
    """Return what the column `pseudonyms` of a report set implies about de-identified copies."""
    if row.pseudonyms is None:
        return DeidentifiedCopies.NOT_REQUESTED
    return DeidentifiedCopies.AVAILABLE if row.pseudonyms else DeidentifiedCopies.IMPOSSIBLE


def serialize_pseudonyms(
    copies: DeidentifiedCopies, pseudonyms: Pseudonyms | None
) -> dict[str, object] | None:
    """Return the JSON value of the column `pseudonyms`, which also encodes `copies`."""
    if pseudonyms is None:
        return {} if copies is DeidentifiedCopies.IMPOSSIBLE else None
    return {
        "patient_id": pseudonyms.patient_id,
        "study_instance_uid": pseudonyms.study_instance_uid,
        "study_date": pseudonyms.study_date,
        "generation": pseudonyms.generation,
        "topograms": pseudonyms.topograms,
    }


def build_report(row: SqlRow, data: bytes) -> Report:
    """Convert a row of the table `reports`, whose DICOM file is `data`."""
    return Report(
        kind=ReportKind(row.kind),
        sop_class_uid=row.sop_class_uid,
        sop_instance_uid=row.sop_instance_uid,
        series_instance_uid=row.series_instance_uid,
        data=data,
    )


def build_offered_report(row: SqlRow) -> OfferedReport:
    """Convert a delivery's destination and state, its report's columns, and a job ID."""
    return OfferedReport(
        job_id=row.job_id,
        destination=row.destination,
        state=DeliveryState(row.state),
        kind=ReportKind(row.kind),
        sop_class_uid=row.sop_class_uid,
        sop_instance_uid=row.sop_instance_uid,
        series_instance_uid=row.series_instance_uid,
    )


def build_delivery(row: SqlRow) -> Delivery:
    """Convert a row of `deliveries` that also has its report's `kind` and `sop_instance_uid`."""
    return Delivery(
        id=row.id,
        destination=row.destination,
        report=ReportKind(row.kind),
        sop_instance_uid=row.sop_instance_uid,
        state=DeliveryState(row.state),
        reason=row.reason,
        reason_code=row.reason_code,
        attempts=row.attempts,
        updated_at=row.updated_at,
    )


def build_delivery_row(row: SqlRow) -> DeliveryRow:
    """Convert a row of `deliveries` that also has its report's `kind`."""
    return DeliveryRow(
        id=row.id,
        destination=row.destination,
        kind=ReportKind(row.kind),
        state=DeliveryState(row.state),
        reason_code=row.reason_code,
    )


def build_study_delivery_row(row: SqlRow) -> StudyDeliveryRow:
    """Convert a delivery's columns, its report's `kind` and `set_id`, and the `set_state`."""
    return StudyDeliveryRow(
        destination=row.destination,
        kind=ReportKind(row.kind),
        state=DeliveryState(row.state),
        reason_code=row.reason_code,
        is_offered=row.offered,
        is_barred=bool(row.barred),
        set_id=row.set_id,
        set_state=ReportSetState(row.set_state),
    )


def _parse_approval_code(stored_code: str | None) -> ReasonCode | None:
    return ReasonCode(stored_code) if stored_code else None
