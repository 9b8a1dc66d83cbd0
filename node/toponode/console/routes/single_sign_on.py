"""Routes for logging in through an OpenID Connect provider, by authorization code with PKCE."""

from typing import Annotated

import structlog
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from toponode.admin.accounts import SINGLE_SIGN_ON_PREFIX, normalize_user_name
from toponode.admin.oidc import create_oidc_client, fetch_claims, get_user_role
from toponode.console.authentication import get_client_address, start_session
from toponode.console.dependencies import AppStateDependency
from toponode.console.routes.login import render_login_page
from toponode.console.state import AppState
from toponode.console.urls import redirect_to, sanitize_next_url
from toponode.errors import USER_FACING_ERRORS
from toponode.settings.schema import OidcSettings
from toponode_db import accounts, audit

log = structlog.get_logger()
router = APIRouter()

_CALLBACK_ROUTE_NAME = "single_sign_on_callback"
_MAX_NEXT_URL_LENGTH = 1000  # The URL is stored in the session cookie.
_MAX_USER_NAME_LENGTH = 128
_MAX_LOGGED_CAUSE_LENGTH = 300
_FAILURE_MESSAGE = (
    "Single sign-on failed. See the node's log for the cause. A local account still works."
)
_NO_ROLE_MESSAGE = (
    "None of your groups has a role on this node. Ask the node's administrator for access."
)


@router.get("/login/sso")
async def start_single_sign_on(
    request: Request,
    app_state: AppStateDependency,
    next_url: Annotated[str, Query(alias="then")] = "/",
) -> Response:
    """Redirect the browser to the provider's login page."""
    oidc_settings = _get_oidc_settings(app_state)
    request.session["next_url"] = sanitize_next_url(next_url)[:_MAX_NEXT_URL_LENGTH]
    callback_url = request.url_for(_CALLBACK_ROUTE_NAME)
    try:
        client = await create_oidc_client(oidc_settings)
        response: Response = await client.authorize_redirect(request, callback_url)
    except Exception as error:  # The errors of Authlib and of its HTTP client share no base class.
        _log_failure(error)
        return await _render_error(request, 502, _FAILURE_MESSAGE)
    return response


@router.get("/login/sso/callback", name=_CALLBACK_ROUTE_NAME)
async def finish_single_sign_on(request: Request, app_state: AppStateDependency) -> Response:
    """Validate the provider's response, and log the user in with the role of their groups."""
    oidc_settings = _get_oidc_settings(app_state)
    try:
        claims = await fetch_claims(request, oidc_settings)
    except Exception as error:  # This also covers each failed check of the ID token.
        _log_failure(error)
        return await _render_error(request, 401, _FAILURE_MESSAGE)
    claimed_name = str(claims.get("preferred_username") or claims.get("email") or claims["sub"])
    user_name = SINGLE_SIGN_ON_PREFIX + normalize_user_name(claimed_name)[:_MAX_USER_NAME_LENGTH]
    role = get_user_role(claims, oidc_settings)
    await run_in_threadpool(accounts.sync_single_sign_on_user, app_state.database, user_name, role)
    if not role:
        await run_in_threadpool(
            audit.record_standalone_event,
            app_state.database,
            f"as:{user_name}",
            "login.failed",
            user=user_name,
            address=get_client_address(request),
            reason="They have no role.",
        )
        return await _render_error(request, 403, _NO_ROLE_MESSAGE)
    next_url = request.session.get("next_url", "/")  # `start_session` clears the session.
    await run_in_threadpool(start_session, request, user_name, subject=claims["sub"])
    return redirect_to(next_url)


def _get_oidc_settings(app_state: AppState) -> OidcSettings:
    oidc_settings = app_state.settings.console.oidc
    if not oidc_settings:
        raise HTTPException(
            404, "Single sign-on is not configured. To enable it, set console.oidc."
        )
    return oidc_settings


def _log_failure(error: Exception) -> None:
    cause = (
        str(error) if isinstance(error, USER_FACING_ERRORS) else f"{type(error).__name__}: {error}"
    )
    log.warning("single sign-on failed", reason=cause[:_MAX_LOGGED_CAUSE_LENGTH])


async def _render_error(request: Request, status_code: int, message: str) -> Response:
    """Show the login form again with `message`."""
    next_url = request.session.get("next_url", "/")
    return await run_in_threadpool(
        render_login_page, request, next_url, status_code=status_code, error_message=message
    )
