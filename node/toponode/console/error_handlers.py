"""Converts exceptions to responses: an error page for a browser, and JSON for the API."""

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from toponode.console.dependencies import LoginRequiredError, is_api_request
from toponode.console.routes.login import build_login_url
from toponode.console.templating import render_page
from toponode.console.urls import redirect_to
from toponode.errors import USER_FACING_ERRORS
from toponode.system.redaction import describe_error
from toponode_db.errors import NoSuchJobError, NoSuchPatientError, StorageError

log = structlog.get_logger()


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with a message that contains no patient data."""
    app.add_exception_handler(LoginRequiredError, _redirect_to_login)
    for error_class in (HTTPException, RequestValidationError, *USER_FACING_ERRORS, Exception):
        app.add_exception_handler(error_class, _build_error_response)


def _redirect_to_login(request: Request, _error: Exception) -> Response:
    return redirect_to(build_login_url(request))


def _build_error_response(request: Request, error: Exception) -> Response:
    status_code, message = _get_status_and_message(request, error)
    if status_code >= 500:
        log.error("console request failed", reason=message)
        # Only an authenticated user may read the details of a server error.
        if not hasattr(request.state, "user"):
            message = "The console could not process the request. See the node's log for the cause."
    if is_api_request(request):
        headers = error.headers if isinstance(error, HTTPException) else None
        return JSONResponse({"detail": message}, status_code, headers)
    return render_page(request, "error.html", status_code, message=message)


def _get_status_and_message(request: Request, error: Exception) -> tuple[int, str]:
    match error:
        # The router raises these two itself, with only the HTTP reason phrase as the detail.
        case HTTPException(status_code=404, detail="Not Found") | HTTPException(status_code=405):
            return error.status_code, "There is no page at this URL."
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            return 422, _format_validation_error(request, error)
        case NoSuchJobError() | NoSuchPatientError():
            return 404, describe_error(error)
        case StorageError():
            return 503, describe_error(error)
        case _ if isinstance(error, USER_FACING_ERRORS):
            return 409, describe_error(error)
        case _:
            return 500, f"Unexpected {describe_error(error)}."


def _format_validation_error(request: Request, error: RequestValidationError) -> str:
    """Name the invalid parameters. Only an API client also gets pydantic's messages."""
    errors_by_parameter = {}
    for detail in error.errors():
        # A location is ("query", "since"), for example, or only ("body",) for a whole body.
        location = detail["loc"]
        parameter_name = location[1] if len(location) > 1 else location[0]
        errors_by_parameter[str(parameter_name)] = detail
    if is_api_request(request):
        return " ".join(f"{name}: {detail['msg']}." for name, detail in errors_by_parameter.items())
    if any(detail["type"].startswith("date") for detail in errors_by_parameter.values()):
        return "The date is not valid. Enter it as year, month and day, such as 2030-01-31."
    names = " and ".join(name.replace("_", " ") for name in errors_by_parameter)
    return f"The {names} in the URL or form is not valid. Go back, and select it on the page."
