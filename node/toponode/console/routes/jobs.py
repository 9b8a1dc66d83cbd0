"""Routes for a job's page, for the actions on selected jobs, and for feedback."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from toponode.admin.action_results import ActionResult
from toponode.admin.action_summary import summarize_results
from toponode.admin.preconditions import Action, get_available_actions
from toponode.console.dependencies import CSRF_PROTECTION, OperatorContext, ViewerContext
from toponode.console.query_parameters import RowId
from toponode.console.state import FlashLevel, add_flash_messages, get_session_state
from toponode.console.templating import render_page
from toponode.console.urls import redirect_to, sanitize_next_url
from toponode.reports.report_reader import extract_sr_text
from toponode_db import feedback
from toponode_db.errors import CorruptBlobError
from toponode_db.queue import job_queries
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind
from toponode_model.dicom import read_dicom
from toponode_model.enums import Label

router = APIRouter()

_MAX_SELECTED_JOBS = 1000


@router.get("/jobs/{job_id}")
def show_job_page(request: Request, context: ViewerContext, job_id: int) -> Response:
    """Show a job with its images, its report, its deliveries and its timeline."""
    job_detail = context.queries.load_job_detail(job_id)
    job = job_detail.job
    try:
        reports = job_queries.load_job_reports(context.database, job_id)
        report_error = None
    except CorruptBlobError as error:
        reports = []
        report_error = str(error)
    conflicting_studies = {dispute.other_study_id: dispute.other_study for dispute in job.disputes}
    return render_page(
        request,
        "job.html",
        job=job,
        job_detail=job_detail,
        available_actions=get_available_actions(job),
        conflicting_studies=list(conflicting_studies.values()),
        sr_lines=_extract_sr_lines(reports),
        report_error=report_error,
        retracted_reports=context.actions.load_withdrawn_reports(job),
        last_queue_url=get_session_state(request).last_queue_url,
    )


def _extract_sr_lines(reports: Iterable[Report]) -> list[str]:
    lines = []
    for report in reports:
        if report.kind == ReportKind.SR:
            lines += extract_sr_text(read_dicom(report.data)).splitlines()
    return lines


@router.post("/jobs", dependencies=CSRF_PROTECTION)
def change_jobs(
    request: Request,
    context: OperatorContext,
    *,
    action: Annotated[Action, Form()],
    job_ids: Annotated[
        list[RowId], Form(alias="ids", default_factory=list, max_length=_MAX_SELECTED_JOBS)
    ],
    next_url: Annotated[str, Form(alias="then")] = "/queue",
    is_confirmed: Annotated[bool, Form(alias="confirm")] = False,
) -> Response:
    """Apply `action` to the selected jobs, or first show a confirmation page if it needs one.

    This route does not resolve disputes. Only the dispute page does, because it shows every party.
    """
    next_url = sanitize_next_url(next_url)
    if not job_ids:
        add_flash_messages(request, FlashLevel.WARNING, "Select at least one job first.")
        return redirect_to(next_url)
    if not is_confirmed and (prompt := context.actions.get_confirmation_prompt(action, job_ids)):
        return render_page(
            request,
            "confirm.html",
            prompt=prompt,
            action=action,
            job_ids=job_ids,
            next_url=next_url,
        )
    job_actions = replace(context.actions, is_confirmed=is_confirmed)
    add_result_messages(request, job_ids, job_actions.run_selection_action(action, job_ids))
    return redirect_to(next_url)


def add_result_messages(
    request: Request, job_ids: Sequence[int], results: Sequence[ActionResult]
) -> None:
    """Queue flash messages for the changes and the warnings of an action on `job_ids`."""
    changes, warnings = summarize_results(job_ids, results)
    add_flash_messages(request, FlashLevel.SUCCESS, *changes)
    add_flash_messages(request, FlashLevel.WARNING, *warnings)


@router.post("/jobs/{job_id}/feedback", dependencies=CSRF_PROTECTION)
def record_feedback(
    request: Request,
    context: ViewerContext,
    job_id: int,
    label: Annotated[Label | Literal["remove"], Form()],
) -> Response:
    """Record or remove the finding of the full examination for the job's study."""
    if label == "remove":
        feedback.record_feedback(context.database, context.actor, job_id, None)
        add_flash_messages(request, FlashLevel.SUCCESS, "Feedback removed.")
    else:
        feedback.record_feedback(context.database, context.actor, job_id, label)
        add_flash_messages(request, FlashLevel.SUCCESS, "Feedback recorded.")
    return redirect_to(f"/jobs/{job_id}")
