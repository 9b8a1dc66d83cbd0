"""FastAPI dependencies that authenticate a request, check the user's role and prevent CSRF."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Form, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from limits import RateLimitItemPerMinute

from toponode.admin import accounts
from toponode.admin.audited_queries import AuditedQueries
from toponode.admin.context import AdminContext
from toponode.console.state import AppState, get_app_state, get_csrf_token, is_auto_refresh
from toponode_db import audit
from toponode_db.accounts import KeyKind, User, UserRole

# An automatic refresh that shows the same data is audited once in 30 minutes.
_REPEATED_VIEW_LIMIT = RateLimitItemPerMinute(1, 30)
_bearer_scheme = HTTPBearer(auto_error=False)

AppStateDependency = Annotated[AppState, Depends(get_app_state)]


class LoginRequiredError(Exception):
    """A browser requested a page without a valid session."""


@dataclass(frozen=True)
class RequestContext(AdminContext):
    """The authenticated user of a request, with the queries and actions audited as that user."""

    user: User


def is_api_request(request: Request) -> bool:
    """Return whether `request` is for the JSON API rather than for a page."""
    return request.url.path.startswith("/api/")


def _authenticate_request(
    request: Request,
    app_state: AppStateDependency,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)],
) -> RequestContext:
    """Authenticate an API request by its bearer token, and any other by its session cookie.

    The API never accepts a cookie, so it needs no CSRF protection.
    """
    if is_api_request(request):
        user = _authenticate_token(app_state, credentials)
        actor = f"token:{user.name}"
    else:
        user = _authenticate_session(request, app_state)
        actor = f"user:{user.name}"
    request.state.user = user

    def record_access(
        action: str, resource: str, job_ids: Collection[int], **detail: object
    ) -> None:
        """Audit an access to patient data, unless a refresh only repeats a recent view."""
        rate_limiter = app_state.rate_limiter
        view_key = str(hash((resource, tuple(job_ids), repr(detail))))
        is_refreshed_view = is_auto_refresh(request) and action == "viewed"
        if is_refreshed_view and not rate_limiter.test(_REPEATED_VIEW_LIMIT, actor, view_key):
            return
        audit.record_access(app_state.database, actor, action, resource, job_ids, **detail)
        rate_limiter.hit(_REPEATED_VIEW_LIMIT, actor, view_key)

    queries = AuditedQueries(app_state.database, record_access)
    return RequestContext(app_state.database, app_state.settings, actor, queries, user)


def _authenticate_token(
    app_state: AppState, credentials: HTTPAuthorizationCredentials | None
) -> User:
    user = None
    if credentials:
        user = accounts.find_user_by_key(app_state.database, KeyKind.TOKEN, credentials.credentials)
    if not user:
        raise HTTPException(
            401,
            "The Authorization header has no valid bearer token. "
            "Create one with `toponode users token NAME`.",
            {"WWW-Authenticate": "Bearer"},
        )
    return user


def _authenticate_session(request: Request, app_state: AppState) -> User:
    """Return the session's user, and restart the idle timeout if the user caused the request."""
    now = time.time()
    idle_seconds = now - request.session.get("last_activity_time", 0)
    if idle_seconds > 60 * app_state.settings.console.idle_minutes:
        raise LoginRequiredError
    user = accounts.find_user_by_key(
        app_state.database, KeyKind.SESSION, request.session.get("key", "")
    )
    if not user:
        raise LoginRequiredError
    if not is_auto_refresh(request):
        request.session["last_activity_time"] = now
    return user


# A route with a parameter of this type requires a user of any role.
ViewerContext = Annotated[RequestContext, Depends(_authenticate_request)]


def _require_operator(context: ViewerContext) -> RequestContext:
    if context.user.role is not UserRole.OPERATOR:
        raise HTTPException(403, "This action requires an account with the operator role.")
    return context


OperatorContext = Annotated[RequestContext, Depends(_require_operator)]


def is_same_origin_form(
    request: Request, submitted_token: Annotated[str, Form(alias="csrf")] = ""
) -> bool:
    """Return whether a console page submitted the form, by its CSRF token or Sec-Fetch-Site.

    Sec-Fetch-Site is accepted without a valid token, because a restart or a login in another tab
    can replace the token while a form is still open.
    """
    if request.headers.get("Sec-Fetch-Site") == "same-origin":
        return True
    return secrets.compare_digest(submitted_token.encode(), get_csrf_token(request).encode())


def _require_same_origin_form(
    _context: ViewerContext, *, is_same_origin: Annotated[bool, Depends(is_same_origin_form)]
) -> None:
    if not is_same_origin:
        raise HTTPException(
            403, "The form has expired or came from another site. Reload the page and try again."
        )


# The dependencies of every route that accepts a form from a logged-in user.
CSRF_PROTECTION = [Depends(_require_same_origin_form)]
