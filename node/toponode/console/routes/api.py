"""The JSON API, which offers the console's queries and actions to clients with a token."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Body

from toponode.admin import api_schemas, serializers
from toponode.admin.accuracy import compute_site_accuracy
from toponode.admin.drift import load_model_status
from toponode.admin.health import load_overview
from toponode.admin.preconditions import Action
from toponode.console.dependencies import OperatorContext, ViewerContext
from toponode.console.query_parameters import JobParameters, SearchParameters
from toponode_db import feedback
from toponode_model.enums import Label

router = APIRouter()

JsonObject = dict[str, Any]


@router.get("/overview")
def get_overview(context: ViewerContext) -> api_schemas.Overview:
    """Return the node's health, the bundle in service, and the volume of recent days."""
    return serializers.serialize_overview(load_overview(context.database, context.settings))


@router.get("/jobs")
def list_jobs(context: ViewerContext, query: JobParameters) -> list[JsonObject]:
    """List the matching jobs, newest first, with the keys of `toponode queue list --json`."""
    job_page = context.queries.load_job_page(query.build_filter(context.database), query.cursor)
    return [serializers.serialize_job(job) for job in job_page.items]


@router.get("/jobs/{job_id}")
def get_job(context: ViewerContext, job_id: int) -> JsonObject:
    """Return one job and its history, with the keys of `toponode queue show --json`."""
    return serializers.serialize_job_detail(context.queries.load_job_detail(job_id))


@router.put("/jobs/{job_id}/feedback", name="give_feedback", status_code=204)
def record_feedback(
    context: ViewerContext, job_id: int, label: Annotated[Label | None, Body(embed=True)]
) -> None:
    """Record the finding of the full examination for the job's study. A null `label` removes it."""
    feedback.record_feedback(context.database, context.actor, job_id, label)


@router.post("/jobs/{job_id}/{action}")
def change_job(
    context: OperatorContext,
    job_id: int,
    action: Action,
    *,
    patient: Annotated[str, Body(embed=True)] = "",
    confirm: Annotated[bool, Body(embed=True)] = False,
) -> JsonObject:
    """Apply `action`, and return the job's new state, what was done and any remaining problems.

    For a merge, `patient` is the Patient ID that is kept. `confirm` allows the action to send
    reports that were withheld from a destination while it was configured as clinical.
    """
    job_actions = replace(context.actions, is_confirmed=confirm)
    return serializers.serialize_action_result(
        job_actions.run_action(action, job_id, patient=patient)
    )


@router.get("/dropped")
def list_studies_without_topogram(
    context: ViewerContext, query: SearchParameters
) -> list[JsonObject]:
    """List the studies that arrived without a topogram, newest first."""
    study_page = context.queries.load_dropped_study_page(query.search, query.cursor)
    return [serializers.serialize_dropped_study(counts) for counts in study_page.items]


@router.get("/refused")
def list_refusals(context: ViewerContext, query: SearchParameters) -> list[api_schemas.Refusal]:
    """List refused senders, refused images and failed connections, newest first."""
    refusal_page = context.queries.load_refusal_page(query.search, query.cursor)
    return [serializers.serialize_refusal(refusal) for refusal in refusal_page.items]


@router.get("/model")
def get_model(context: ViewerContext) -> api_schemas.ModelView:
    """Return the bundle in service, its drift, and its agreement with the shadow bundle."""
    return serializers.serialize_model_status(load_model_status(context.database))


@router.get("/feedback")
def get_site_accuracy(context: ViewerContext) -> api_schemas.SiteAccuracy:
    """Return the sensitivity and specificity at this site, computed from readers' feedback."""
    return serializers.serialize_site_accuracy(compute_site_accuracy(context.database))
