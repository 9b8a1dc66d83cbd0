"""Renders the console's Jinja templates. Every value is HTML-escaped."""

from functools import partial

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from toponode import __version__
from toponode.admin import job_display
from toponode.admin.audit_messages import format_event_message
from toponode.console import formatting, remedies
from toponode.console.state import (
    get_app_state,
    get_csrf_token,
    is_auto_refresh,
    pop_flash_messages,
)
from toponode.console.urls import build_list_url
from toponode.reports import report_text
from toponode_db import pagination
from toponode_db.stats import backlog
from toponode_model.confidence_intervals import format_auc, format_proportion

_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,  # A misspelled name raises an error instead of rendering as "".
    trim_blocks=True,
    auto_reload=False,
)
# Templates reach Python functions only through these two tables, and never through a module.
_environment.globals |= {
    "RESEARCH_NOTICE": report_text.RESEARCH_NOTICE,
    "UNTRUSTED_SCORES_HEADING": report_text.UNTRUSTED_SCORES_HEADING,
    "VERSION": __version__,
    "build_list_url": build_list_url,
    "get_current_report_set": job_display.get_current_report_set,
    "get_delivery_states": job_display.get_delivery_states,
    "format_job_state": job_display.format_job_state,
    "get_waiting_reason": job_display.get_waiting_reason,
    "summarize_reason": job_display.summarize_reason,
}
_environment.filters |= {
    "format_accuracy": report_text.format_accuracy,
    "format_age": formatting.format_age,
    "format_auc": format_auc,
    "format_event": format_event_message,
    "format_identifier": formatting.format_identifier,
    "format_inline_code": formatting.format_inline_code,
    "format_list_total": partial(formatting.format_capped_count, cap=pagination.MAX_TOTAL_COUNT),
    "format_backlog_count": partial(formatting.format_capped_count, cap=backlog.MAX_BACKLOG_COUNT),
    "format_number": "{:,}".format,
    "format_person_name": formatting.format_person_name,
    "format_proportion": format_proportion,
    "format_quantity": formatting.format_quantity,
    "format_reason": remedies.format_reason,
    "format_report_kind": formatting.format_report_kind,
    "format_result_headline": formatting.format_result_headline,
    "format_scope": report_text.format_scope,
    "format_timestamp": formatting.format_timestamp,
    "remove_command_remedies": remedies.remove_command_remedies,
}


def render_page(
    request: Request, template_name: str, status_code: int = 200, /, **variables: object
) -> HTMLResponse:
    """Render a page with `variables` and with the variables that base.html needs."""
    # The handler of unexpected errors can run without the session middleware.
    has_session = "session" in request.scope
    # An automatic refresh replaces only part of the page, and would discard the flash messages.
    shows_flash_messages = has_session and not is_auto_refresh(request)
    html = _environment.get_template(template_name).render(
        request=request,
        user=getattr(request.state, "user", None),
        csrf_token=get_csrf_token(request) if has_session else "",
        idle_timeout_minutes=get_app_state(request).settings.console.idle_minutes,
        flash_messages=pop_flash_messages(request) if shows_flash_messages else [],
        **variables,
    )
    return HTMLResponse(html, status_code)
