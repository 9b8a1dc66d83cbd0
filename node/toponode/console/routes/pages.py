"""Routes for the read-only pages: the overview, the lists, the model and the site's accuracy."""

from dataclasses import replace
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from toponode.admin.accuracy import EXCLUDED_GROUPS, compute_site_accuracy
from toponode.admin.audited_queries import NO_TOPOGRAM_MESSAGE, EventFilter
from toponode.admin.drift import load_model_status
from toponode.admin.health import load_overview
from toponode.console.chart_data import build_drift_charts, build_overview_charts
from toponode.console.dependencies import ViewerContext
from toponode.console.query_parameters import JobParameters, SearchParameters
from toponode.console.state import get_session_state, is_auto_refresh
from toponode.console.templating import render_page
from toponode.console.urls import build_local_url
from toponode_db.pagination import PageCursor
from toponode_db.queue.search import JobFilter, count_jobs, find_study_matches
from toponode_db.records import DeliveryState, IdentityStatus, JobState, LoadedModel
from toponode_db.stats.loaded_models import get_loaded_model
from toponode_model.bundle import MODEL_CARD_FILE_NAME
from toponode_model.enums import Verdict

router = APIRouter()

_SHORT_LIST_CURSOR = PageCursor(10)  # Selects the ten newest rows, for a secondary list on a page.
# A bundle can come from a third party, so its model card gets no scripts and a separate origin.
_MODEL_CARD_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox"
)


@router.get("/")
def show_overview_page(request: Request, context: ViewerContext) -> Response:
    """Show the node's health, its backlogs, its destinations and its recent volume."""
    node_overview = load_overview(context.database, context.settings)
    return render_page(
        request,
        "overview.html",
        node_overview=node_overview,
        charts=build_overview_charts(node_overview.days),
        disputed_job_count=count_jobs(
            context.database, JobFilter(identity_status=IdentityStatus.DISPUTED)
        ),
    )


@router.get("/queue")
def show_queue_page(request: Request, context: ViewerContext, query: JobParameters) -> Response:
    """Show one page of jobs.

    A search also explains a missing job: it counts the matches that the other filters hide, and
    lists the matching refusals and the matching studies that had no topogram.
    """
    database, queries, settings = context.database, context.queries, context.settings
    if not is_auto_refresh(request):
        get_session_state(request).last_queue_url = build_local_url("/queue", request.url.query)
    search_text = (query.search or "").strip()
    # The text search is the slow part, so the queries below share one result.
    matches = find_study_matches(database, search_text) if search_text else None
    job_page = queries.load_job_page(
        replace(query.build_filter(database), matches=matches), query.cursor
    )

    hidden_job_count = 0
    dropped_studies, refusals = [], []
    if search_text:
        if len(query.active_filters) > 1:
            match_count = count_jobs(database, JobFilter(search=search_text, matches=matches))
            hidden_job_count = match_count - job_page.total
        study_page = queries.load_dropped_study_page(search_text, _SHORT_LIST_CURSOR, matches)
        dropped_studies = list(study_page.items)
        refusals = list(queries.load_refusal_page(search_text, _SHORT_LIST_CURSOR).items)

    sender_titles = {sender.ae_title for sender in settings.senders}
    source_titles = {source.ae_title for source in settings.sources}
    return render_page(
        request,
        "queue.html",
        query=query,
        job_page=job_page,
        hidden_job_count=hidden_job_count,
        dropped_studies=dropped_studies,
        refusals=refusals,
        sender_options=sorted(sender_titles | source_titles),
        state_options=[*JobState, IdentityStatus.DISPUTED, IdentityStatus.RETRACTED],
        verdict_options=list(Verdict),
        delivery_options=list(DeliveryState),
        exclusion_descriptions=EXCLUDED_GROUPS,
        no_topogram_reason=NO_TOPOGRAM_MESSAGE,
        listen_settings=settings.listen,
    )


@router.get("/dropped")
def show_dropped_studies_page(
    request: Request, context: ViewerContext, query: SearchParameters
) -> Response:
    """Show one page of the studies that arrived without a topogram."""
    return render_page(
        request,
        "dropped.html",
        query=query,
        study_page=context.queries.load_dropped_study_page(query.search, query.cursor),
        no_topogram_reason=NO_TOPOGRAM_MESSAGE,
    )


@router.get("/refused")
def show_refusals_page(
    request: Request, context: ViewerContext, query: SearchParameters
) -> Response:
    """Show one page of refused senders, refused images and failed connections."""
    refusal_page = context.queries.load_refusal_page(query.search, query.cursor)
    return render_page(request, "refused.html", query=query, refusal_page=refusal_page)


@router.get("/model")
def show_model_page(request: Request, context: ViewerContext) -> Response:
    """Show the bundle in service, its drift, and its agreement with the shadow bundle."""
    model_status = load_model_status(context.database)
    return render_page(
        request,
        "model.html",
        model_status=model_status,
        charts=build_drift_charts(model_status),
        has_model_card=bool(model_status.manifest and _find_model_card(model_status.loaded)),
    )


@router.get("/model/card")
def show_model_card(context: ViewerContext) -> Response:
    """Serve the HTML model card of the bundle in service."""
    card_path = _find_model_card(get_loaded_model(context.database))
    if not card_path:
        raise HTTPException(
            404, "The bundle in service has no model card. Create one with `toponode evaluate`."
        )
    headers = {"Content-Security-Policy": _MODEL_CARD_SECURITY_POLICY}
    return HTMLResponse(card_path.read_bytes(), headers=headers)


def _find_model_card(model: LoadedModel | None) -> Path | None:
    if not model:
        return None
    card_path = Path(model.directory, MODEL_CARD_FILE_NAME)
    return card_path if card_path.exists() else None


@router.get("/feedback")
def show_feedback_page(request: Request, context: ViewerContext) -> Response:
    """Show the site's sensitivity and specificity, and the latest feedback."""
    event_page = context.queries.load_event_page(EventFilter(action="feedback"), _SHORT_LIST_CURSOR)
    return render_page(
        request,
        "feedback.html",
        accuracy=compute_site_accuracy(context.database),
        exclusion_descriptions=EXCLUDED_GROUPS,
        feedback_events=event_page.items,
    )
