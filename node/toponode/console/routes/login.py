"""Routes for logging in with a password, logging out, and changing the password."""

from typing import Annotated
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Depends, Form, Query, Request, Response

from toponode.admin import accounts
from toponode.console.authentication import (
    LOCKOUT_MINUTES,
    PasswordCheck,
    check_credentials,
    start_session,
)
from toponode.console.dependencies import (
    CSRF_PROTECTION,
    RequestContext,
    ViewerContext,
    is_same_origin_form,
)
from toponode.console.state import FlashLevel, add_flash_messages, get_app_state
from toponode.console.templating import render_page
from toponode.console.urls import build_local_url, redirect_to, sanitize_next_url
from toponode.errors import NodeError
from toponode_db import accounts as account_store

router = APIRouter()

_MAX_PASSWORD_LENGTH = 1000
_RATE_LIMIT_MESSAGE = f"Too many failed attempts. Try again in {LOCKOUT_MINUTES} minutes."
# The keys are the values of the login page's `lost` parameter, which names what was interrupted.
_MESSAGES_BEFORE_LOGIN = {
    "session": "Your session has ended.",
    "form": "The login form had expired. Log in again.",
    "feedback": "Your session had ended, so the feedback was not saved. Log in and enter it again.",
    "action": "Your session had ended, so the action was not performed. Log in and repeat it.",
}
_MESSAGES_AFTER_LOGIN = {
    "feedback": "Your session had ended, so the feedback was not saved. Enter it again.",
    "action": "Your session had ended, so the action was not performed. Repeat it.",
}


def build_login_url(request: Request) -> str:
    """Return the URL of the login page for `request`, which had no valid session.

    After the login, the browser returns to the requested page, or to the page that sent the form.
    """
    if request.method == "GET":
        parameters = {"then": build_local_url(request.url.path, request.url.query)}
    else:
        referrer = urlsplit(request.headers.get("Referer", "/"))
        parameters = {"then": build_local_url(referrer.path, referrer.query)}
        if request.url.path != "/logout":
            parameters["lost"] = "feedback" if request.url.path.endswith("/feedback") else "action"
    return "/login" if parameters == {"then": "/"} else f"/login?{urlencode(parameters)}"


def render_login_page(
    request: Request,
    next_url: str,
    *,
    status_code: int = 200,
    error_message: str = "",
    interruption: str = "",
) -> Response:
    """Render the login form, which explains how to create an account if there is none."""
    app_state = get_app_state(request)
    has_single_sign_on = bool(app_state.settings.console.oidc)
    can_log_in = has_single_sign_on or bool(account_store.list_users(app_state.database))
    return render_page(
        request,
        "login.html",
        status_code,
        next_url=sanitize_next_url(next_url),
        error_message=error_message,
        interruption=interruption,
        has_single_sign_on=has_single_sign_on,
        first_account_instructions="" if can_log_in else accounts.FIRST_USER_HINT,
    )


@router.get("/login")
def show_login_page(
    request: Request,
    next_url: Annotated[str, Query(alias="then")] = "/",
    interruption: Annotated[str, Query(alias="lost")] = "",
) -> Response:
    """Show the login form, with the reason why the user was sent to it."""
    error_message = _MESSAGES_BEFORE_LOGIN.get(interruption, "")
    return render_login_page(
        request, next_url, error_message=error_message, interruption=interruption
    )


@router.post("/login")
def log_in(
    request: Request,
    *,
    is_same_origin: Annotated[bool, Depends(is_same_origin_form)],
    user_name: Annotated[str, Form(alias="name", max_length=200)] = "",
    password: Annotated[str, Form(max_length=_MAX_PASSWORD_LENGTH)] = "",
    next_url: Annotated[str, Form(alias="then")] = "/",
    interruption: Annotated[str, Form(alias="lost")] = "",
) -> Response:
    """Start a session and redirect to `next_url`, or show the form again with an error."""
    if not is_same_origin:
        return redirect_to(f"/login?{urlencode({'then': next_url, 'lost': 'form'})}")
    user_name = accounts.normalize_user_name(user_name)
    match check_credentials(request, user_name, password):
        case PasswordCheck.ACCEPTED:
            start_session(request, user_name)
            if reminder := _MESSAGES_AFTER_LOGIN.get(interruption):
                add_flash_messages(request, FlashLevel.WARNING, reminder)
            return redirect_to(sanitize_next_url(next_url))
        case PasswordCheck.REJECTED:
            status_code, error_message = 401, "The user name or the password is incorrect."
        case PasswordCheck.RATE_LIMITED:
            status_code, error_message = 429, _RATE_LIMIT_MESSAGE
    return render_login_page(
        request,
        next_url,
        status_code=status_code,
        error_message=error_message,
        interruption=interruption,
    )


@router.get("/session", status_code=204)
def check_session(_context: ViewerContext) -> None:
    """Respond with 204 while the session is valid. Pages that do not refresh poll this route."""


@router.get("/account")
def show_account_page(request: Request, context: ViewerContext) -> Response:
    """Show the form for changing the password. A single sign-on user has no password here."""
    return render_page(
        request,
        "account.html",
        has_password=bool(account_store.load_password_hash(context.database, context.user.name)),
        min_password_length=accounts.MIN_PASSWORD_LENGTH,
    )


@router.post("/account", dependencies=CSRF_PROTECTION)
def change_password(
    request: Request,
    context: ViewerContext,
    current_password: Annotated[str, Form(alias="old", max_length=_MAX_PASSWORD_LENGTH)] = "",
    new_password: Annotated[str, Form(alias="new", max_length=_MAX_PASSWORD_LENGTH)] = "",
    repeated_password: Annotated[str, Form(alias="again", max_length=_MAX_PASSWORD_LENGTH)] = "",
) -> Response:
    """Change the user's own password, which ends their other sessions."""
    try:
        if new_password != repeated_password:
            raise NodeError("The new password and its repetition do not match.")
        _require_current_password(request, context, current_password)
        accounts.set_password(
            context.database, context.actor, context.user.name, new_password, request.session["key"]
        )
    except NodeError as error:
        add_flash_messages(request, FlashLevel.ERROR, f"{error} The password was not changed.")
    else:
        message = "Your password has been changed, and your other sessions have ended."
        add_flash_messages(request, FlashLevel.SUCCESS, message)
    return redirect_to("/account")


def _require_current_password(request: Request, context: RequestContext, password: str) -> None:
    """Raise NodeError unless `password` is the user's. A failure counts as a failed login."""
    match check_credentials(request, context.user.name, password):
        case PasswordCheck.REJECTED:
            raise NodeError("The current password is incorrect.")
        case PasswordCheck.RATE_LIMITED:
            raise NodeError(_RATE_LIMIT_MESSAGE)


@router.post("/logout", dependencies=CSRF_PROTECTION)
def log_out(request: Request, context: ViewerContext) -> Response:
    """End the session in the database too, so that a copy of the cookie stops working."""
    key_digest = accounts.compute_key_digest(request.session["key"])
    account_store.end_session(context.database, context.actor, key_digest)
    request.session.clear()
    return redirect_to("/login")
