"""Converts records to the JSON documents of the `--json` options and the HTTP API.

Every key is a string literal, so that renaming a record's field cannot change a documented format.
"""

import json
from typing import TYPE_CHECKING, Any

from toponode.admin.audited_queries import NO_TOPOGRAM_MESSAGE, JobDetail
from toponode.admin.job_display import get_current_report_set
from toponode_db.records import (
    AuditEvent,
    Delivery,
    Dispute,
    Job,
    LoadedModel,
    OfferedReport,
    Result,
    Study,
)

# Importing these at run time would load the model package for every command that lists jobs.
if TYPE_CHECKING:
    from toponode.admin import api_schemas
    from toponode.admin.accuracy import SiteAccuracy, VerdictCounts
    from toponode.admin.action_results import ActionResult
    from toponode.admin.drift import ModelStatus, ShadowAgreement
    from toponode.admin.health import DestinationStatus, Health, Overview
    from toponode_db.accounts import User
    from toponode_db.audit.chain import Verification
    from toponode_db.queue.studies import StudyCounts
    from toponode_db.stats.backlog import Backlog
    from toponode_db.stats.refusals import Refusal

type JsonObject = dict[str, Any]


def serialize_job(job: Job) -> JsonObject:
    """Return the JSON object for one item of `queue list --json`."""
    report_set = get_current_report_set(job)
    reports_due_at = job.reports_due_at if job.counts_toward_study else None
    shadow = {"reason": job.shadow.reason, **_serialize_result(job.shadow)} if job.shadow else None
    return {
        "id": job.id,
        "state": job.state,
        "reason": job.reason,
        "reason_code": job.reason_code,
        **_serialize_result(job.result),
        "study_verdict": report_set.coded_result if report_set else None,
        "study_headline": report_set.headline if report_set else None,
        "reports_due_at": reports_due_at.isoformat() if reports_due_at else None,
        "sop_instance_uid": job.sop_instance_uid,
        **_serialize_study(job.study),
        "scanner": job.scanner,
        "identity": job.identity_status,
        "has_image": job.has_image,
        "shadow": shadow,
        "attempts": job.attempts,
        "repeats": job.repeats,
        "received_at": job.received_at.isoformat(),
        "updated_at": job.updated_at.isoformat(),
        "deliveries": [_serialize_delivery(delivery) for delivery in job.deliveries],
    }


def serialize_job_detail(detail: JobDetail) -> JsonObject:
    """Return the JSON object of `queue show --json`, which extends that of `serialize_job`."""
    return serialize_job(detail.job) | {
        "study_counts": {
            "topograms": detail.counts.topograms,
            "repeats": detail.counts.repeats,
            "others": detail.counts.others,
        },
        "disputes": [_serialize_dispute(dispute) for dispute in detail.job.disputes],
        "feedback": detail.feedback.label if detail.feedback else None,
        "events": [serialize_event(event) for event in detail.events],
    }


def serialize_dropped_study(counts: StudyCounts) -> JsonObject:
    """Return the JSON object for a study that arrived without a topogram."""
    return _serialize_study(counts.study) | {
        "objects": counts.others,
        "last_seen_at": counts.last_seen_at.isoformat(),
        "reason": NO_TOPOGRAM_MESSAGE,
    }


def serialize_action_result(result: ActionResult) -> JsonObject:
    """Return the API's response to an action that was not refused."""
    assert result.job
    return {
        "id": result.job.id,
        "state": result.job.state,
        "did": result.message,
        "changed": result.changed_job_ids,
        "problems": result.problems,
    }


def serialize_offered_report(report: OfferedReport) -> JsonObject:
    """Return the JSON object for one item of `queue retract --json`."""
    return {
        "job_id": report.job_id,
        "destination": report.destination,
        "state": report.state,
        "kind": report.kind,
        "sop_class_uid": report.sop_class_uid,
        "sop_instance_uid": report.sop_instance_uid,
        "series_instance_uid": report.series_instance_uid,
    }


def serialize_refusal(refusal: Refusal) -> api_schemas.Refusal:
    """Return the JSON object for one item of `queue refused --json`."""
    return {
        "what": refusal.what,
        "sender": refusal.sender,
        "address": refusal.address,
        "reason": refusal.reason,
        "count": refusal.count,
        "first_at": refusal.first_at,
        "at": refusal.at,
    }


def serialize_event(event: AuditEvent) -> JsonObject:
    """Return the JSON object for one audit event, with its detail decoded."""
    return {
        "id": event.id,
        "at": format_event_time(event),
        "actor": event.actor,
        "action": event.action,
        "job_id": event.job_id,
        "detail": json.loads(event.detail),
        "hash": event.hash,
    }


def format_event_time(event: AuditEvent) -> str:
    """Return the time of `event` in the exact form from which its hash was computed."""
    return event.at.isoformat(timespec="microseconds")


def serialize_verification(verification: Verification) -> JsonObject:
    """Return the JSON object of `audit verify --json`."""
    return {
        "events": verification.events,
        "head": verification.head,
        "problem": verification.problem,
    }


def serialize_user(user: User) -> JsonObject:
    """Return the JSON object for one item of `users list --json`."""
    return {"name": user.name, "role": user.role, "created_at": user.created_at}


def serialize_overview(overview: Overview) -> api_schemas.Overview:
    """Return the JSON object of `status --json`."""
    return {
        "health": _serialize_health(overview.health),
        "model": _serialize_loaded_model(overview.model) if overview.model else None,
        "days": [
            {"day": activity.day, "received": activity.received, "turnaround": activity.turnaround}
            for activity in overview.days
        ],
    }


def serialize_model_status(status: ModelStatus) -> api_schemas.ModelView:
    """Return the JSON object of `drift --json`."""
    return {
        "loaded": _serialize_loaded_model(status.loaded) if status.loaded else None,
        "manifest": status.manifest,
        "here": status.site_distribution,
        "weeks": [{"monday": week.monday, "mix": week.distribution} for week in status.weeks],
        "shadow": _serialize_shadow_agreement(status.shadow) if status.shadow else None,
        "likeness": status.drift_summary,
    }


def serialize_site_accuracy(accuracy: SiteAccuracy) -> api_schemas.SiteAccuracy:
    """Return the JSON object of `feedback show --json`."""
    return {
        "bundle": accuracy.bundle,
        "with_polyps": _serialize_verdict_counts(accuracy.with_polyps),
        "without_polyps": _serialize_verdict_counts(accuracy.without_polyps),
        "sensitivity": accuracy.sensitivity,
        "specificity": accuracy.specificity,
        "left_out": accuracy.excluded_counts,
    }


def _serialize_result(result: Result | None) -> JsonObject:
    """Return the keys of a result. A job without a result has the same keys, with null values."""
    return {
        "verdict": result.verdict if result else None,
        "size": result.size if result else None,
        "probabilities": result.probabilities if result else None,
        "distance": result.distance if result else None,
        "image_label": result.image_label if result else None,
        "bundle": result.bundle if result else None,
        "bundle_checksum": result.bundle_checksum if result else None,
        "graph_checksum": result.graph_checksum if result else None,
        "runtime": result.runtime if result else None,
        "validated": result.validated if result else None,
        "is_partial": result.is_partial if result else None,
    }


def _serialize_study(study: Study) -> JsonObject:
    return {
        "sender": study.sender,
        "study_instance_uid": study.study_instance_uid,
        "patient_id": study.patient_id,
        "issuer_of_patient_id": study.issuer_of_patient_id,
        "patient_name": study.patient_name,
        "accession_number": study.accession_number,
        "study_date": study.study_date,
        "study_description": study.study_description,
    }


def _serialize_delivery(delivery: Delivery) -> JsonObject:
    return {
        "id": delivery.id,
        "destination": delivery.destination,
        "report": delivery.report,
        "sop_instance_uid": delivery.sop_instance_uid,
        "state": delivery.state,
        "reason": delivery.reason,
        "reason_code": delivery.reason_code,
        "attempts": delivery.attempts,
        "updated_at": delivery.updated_at.isoformat(),
    }


def _serialize_dispute(dispute: Dispute) -> JsonObject:
    return {
        "conflict": dispute.conflict,
        "standing": dispute.status,
        "other_standing": dispute.other_status,
        "other_jobs": list(dispute.other_job_ids),
        "other_patient_id": dispute.other_study.patient_id,
        "other_issuer_of_patient_id": dispute.other_study.issuer_of_patient_id,
        "other_patient_name": dispute.other_study.patient_name,
        "other_study_instance_uid": dispute.other_study.study_instance_uid,
    }


def _serialize_health(health: Health) -> api_schemas.Health:
    return {
        "status": health.status,
        "problems": health.problems,
        "conditions": health.conditions,
        "jobs": {state: _serialize_backlog(backlog) for state, backlog in health.jobs.items()},
        "destinations": [_serialize_destination(status) for status in health.destinations],
        "free_bytes": health.free_bytes,
    }


def _serialize_destination(status: DestinationStatus) -> api_schemas.DestinationView:
    return {
        "name": status.name,
        "research_archive": status.research_archive,
        "reachable": status.reachable,
        "problem": status.problem,
        "since": status.since,
        "deliveries": {
            state: _serialize_backlog(backlog) for state, backlog in status.deliveries.items()
        },
        "why_stuck": status.delay_reason,
    }


def _serialize_backlog(backlog: Backlog) -> api_schemas.Waiting:
    return {"count": backlog.count, "since": backlog.since}


def _serialize_loaded_model(model: LoadedModel) -> api_schemas.LoadedModel:
    return {
        "bundle": model.bundle,
        "checksum": model.checksum,
        "stamp": model.fingerprint,
        "validated": model.validated,
        "folder": model.directory,
        "since": model.since,
    }


def _serialize_shadow_agreement(shadow: ShadowAgreement) -> api_schemas.ShadowAgreement:
    return {"bundle": shadow.bundle, "agreement": shadow.agreement, "verdicts": shadow.verdicts}


def _serialize_verdict_counts(counts: VerdictCounts) -> api_schemas.Counts:
    return {
        "flagged": counts.flagged,
        "not_flagged": counts.not_flagged,
        "not_assessed": counts.not_assessed,
    }
