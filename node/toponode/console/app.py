"""Assembles the console's routes, error handlers and middleware into a FastAPI application."""

import json
import re
import secrets
from pathlib import Path
from typing import Any, override

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.middleware.sessions import SessionMiddleware
from starlette.types import ASGIApp

from toponode import __version__
from toponode.admin.api_schemas import MODEL_SCHEMA_NAMES
from toponode.console.error_handlers import register_error_handlers
from toponode.console.middleware import SecurityMiddleware
from toponode.console.routes import (
    api,
    audit_trail,
    disputes,
    downloads,
    erasure,
    jobs,
    login,
    monitoring,
    pages,
    single_sign_on,
)
from toponode.console.state import AppState
from toponode.settings.schema import Settings
from toponode_db.database import Database

_BROWSER_ROUTERS = (
    login.router,
    single_sign_on.router,
    pages.router,
    audit_trail.router,
    jobs.router,
    disputes.router,
    erasure.router,
    downloads.router,
)


class _ConsoleApp(FastAPI):
    @override
    def build_middleware_stack(self) -> ASGIApp:
        """Wrap the whole stack, because `add_middleware` does not cover HTTP 500 responses."""
        https_only = self.state.console.settings.console.is_secure
        return SecurityMiddleware(super().build_middleware_stack(), https_only=https_only)

    @override
    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, with the published names of the model's schemas."""
        document = json.dumps(super().openapi())
        for class_name, schema_name in MODEL_SCHEMA_NAMES.items():
            document = re.sub(rf'(?<=["/]){class_name}(?=")', schema_name, document)
        renamed_document: dict[str, Any] = json.loads(document)
        return renamed_document


def create_app(settings: Settings, database: Database) -> FastAPI:
    """Create the application that serves the pages, the JSON API and the monitoring routes."""
    app = _ConsoleApp(
        title="Toponode",
        version=__version__,
        description="Create an API token with `toponode users token NAME`.",
        openapi_url="/api/openapi.json",
        # Both interactive documentation pages would load scripts from another host.
        docs_url=None,
        redoc_url=None,
    )
    app.state.console = AppState(settings, database)
    for router in _BROWSER_ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.include_router(api.router, prefix="/api")
    app.include_router(downloads.router, prefix="/api")
    app.include_router(monitoring.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    register_error_handlers(app)
    app.add_middleware(
        SessionMiddleware,
        # The key is never stored, so a restart ends every session.
        secret_key=secrets.token_urlsafe(32),
        session_cookie=f"toponode-{settings.console.port}",
        max_age=None,
        same_site="lax",
        https_only=settings.console.is_secure,
    )
    return app
