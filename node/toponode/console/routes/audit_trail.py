"""Routes for browsing the audit trail and for verifying its hash chain."""

import threading
from functools import partial

from fastapi import APIRouter, Request, Response

from toponode.admin.audit_messages import ACTION_CATEGORIES
from toponode.console.dependencies import CSRF_PROTECTION, AppStateDependency, ViewerContext
from toponode.console.query_parameters import EventParameters
from toponode.console.templating import render_page
from toponode.console.urls import redirect_to
from toponode.system.logging_setup import call_and_log_errors
from toponode_db import audit
from toponode_db.database import Database
from toponode_db.errors import NoSuchPatientError

router = APIRouter()

_VERIFICATION_WAIT_SECONDS = 2.0


@router.get("/audit")
def show_audit_page(
    request: Request, app_state: AppStateDependency, context: ViewerContext, query: EventParameters
) -> Response:
    """Show one page of audit events, and the outcome of the last verification."""
    try:
        event_page = context.queries.load_event_page(query.build_filter(), query.cursor)
    except NoSuchPatientError:
        event_page = None
    return render_page(
        request,
        "audit.html",
        query=query,
        event_page=event_page,
        withdrawn_job_ids=context.queries.find_closed_job_ids(
            event_page.items if event_page else []
        ),
        action_categories=list(ACTION_CATEGORIES),
        last_verification=audit.load_last_verification(context.database),
        is_verifying=app_state.is_verifying_audit_chain,
    )


@router.post("/audit/verify", dependencies=CSRF_PROTECTION)
def start_verification(app_state: AppStateDependency) -> Response:
    """Verify the hash chain in a background thread, unless a verification is already running.

    The response waits briefly, so that the next page shows the outcome for a short chain.
    """
    thread = app_state.verification_thread
    if thread is None or not thread.is_alive():
        task = partial(_verify_chain, app_state.database)
        thread = threading.Thread(
            target=call_and_log_errors, args=[task, "not verified"], daemon=True
        )
        thread.start()
        app_state.verification_thread = thread
    thread.join(_VERIFICATION_WAIT_SECONDS)
    return redirect_to("/audit")


def _verify_chain(database: Database) -> None:
    verifier = audit.ChainVerifier(database)
    verifier.store_result(verifier.verify_remaining())
