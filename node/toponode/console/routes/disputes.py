"""Routes for the page on which an operator compares the parties of a dispute and resolves it.

A party is one of the studies that share a UID or identical pixels, together with its jobs. If one
SOP Instance UID arrived with different pixels within a study, each party has some of its jobs.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Query, Request, Response

from toponode.admin.dispute_parties import DisputeParty
from toponode.admin.preconditions import find_unmet_precondition, get_mergeable_disputes
from toponode.console.dependencies import CSRF_PROTECTION, OperatorContext, ViewerContext
from toponode.console.query_parameters import RowId
from toponode.console.routes.jobs import add_result_messages
from toponode.console.state import FlashLevel, add_flash_messages
from toponode.console.templating import render_page
from toponode.console.urls import redirect_to
from toponode_db.queue import job_queries
from toponode_db.records import IdentityStatus, Job

router = APIRouter()

_MAX_OTHER_PARTIES = 20


class _ActionTarget(NamedTuple):
    """A party, and the job through which an action is applied to it."""

    party: DisputeParty
    job: Job


@router.get("/jobs/{job_id}/dispute")
def show_dispute_page(
    request: Request,
    context: ViewerContext,
    job_id: int,
    other_job_ids: Annotated[
        list[RowId],
        Query(alias="was_with", default_factory=list, max_length=_MAX_OTHER_PARTIES + 1),
    ],
) -> Response:
    """Show each party of the job's dispute, and the actions that would resolve it.

    A resolved dispute no longer links its jobs. `other_job_ids` then identifies the other parties,
    so that the operator sees the outcome for all of them.
    """
    parties = context.queries.load_dispute_parties(job_id, other_job_ids)
    disputed_targets = list(_iter_disputed_targets(parties))
    disputed_job = disputed_targets[0].job if disputed_targets else None
    other_parties = parties[1 : 1 + _MAX_OTHER_PARTIES]
    return render_page(
        request,
        "dispute.html",
        job_id=job_id,
        parties=parties,
        other_job_ids=[party.jobs[0].id for party in other_parties if party.jobs],
        disputed_job=disputed_job,
        retraction_targets=list(_iter_retraction_targets(parties)),
        is_merge_allowed=bool(
            len(parties) == 2 and disputed_job and get_mergeable_disputes(disputed_job)
        ),
        # `find_unmet_precondition` returns None if the action is allowed.
        release_targets=[
            target
            for target in disputed_targets
            if not find_unmet_precondition("release", target.job)
        ],
    )


def _iter_disputed_targets(parties: Sequence[DisputeParty]) -> Iterator[_ActionTarget]:
    """Yield each party's first job whose status is "disputed"."""
    for party in parties:
        if disputed_jobs := [
            job for job in party.jobs if job.identity_status is IdentityStatus.DISPUTED
        ]:
            yield _ActionTarget(party, disputed_jobs[0])


def _iter_retraction_targets(parties: Sequence[DisputeParty]) -> Iterator[_ActionTarget]:
    """Yield each party's first job that has a dispute, even if an operator has released the job."""
    for party in parties:
        if involved_jobs := [job for job in party.jobs if job.disputes]:
            yield _ActionTarget(party, involved_jobs[0])


@router.post("/jobs/{job_id}/dispute", dependencies=CSRF_PROTECTION)
def resolve_dispute(
    request: Request,
    context: OperatorContext,
    job_id: int,
    action: Annotated[Literal["release", "retract", "merge"], Form()],
    target_job_id: Annotated[RowId, Form(alias="side")],
    other_job_ids: Annotated[
        list[RowId], Form(alias="was_with", default_factory=list, max_length=_MAX_OTHER_PARTIES + 1)
    ],
    kept_study_id: Annotated[RowId | None, Form(alias="kept")] = None,
) -> Response:
    """Apply `action` to `target_job_id`, and return to the dispute page of `job_id`.

    For a merge, `kept_study_id` is the study whose patient is kept.
    """
    if job_queries.get_job(context.database, target_job_id).disputes:
        results = context.actions.run_bulk_action(
            action, [target_job_id], kept_study_id=kept_study_id
        )
        add_result_messages(request, [target_job_id], list(results))
    else:
        message = "The dispute had already been resolved, so nothing was changed."
        add_flash_messages(request, FlashLevel.WARNING, message)
    query_string = urlencode({"was_with": other_job_ids}, doseq=True)
    return redirect_to(f"/jobs/{job_id}/dispute?{query_string}")
