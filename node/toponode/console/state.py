"""The in-memory state of the console process and of each browser session."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from fastapi import Request
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from toponode.settings.schema import Settings
from toponode_db.database import Database

_MAX_SESSION_COUNT = 2000
_AUTO_REFRESH_HEADER = "X-Live"  # console.js sets it.


class FlashLevel(StrEnum):
    """The severity of a flash message. Each value is a CSS class in console.css."""

    SUCCESS = "ok"
    WARNING = "warning"
    ERROR = "error"


class FlashMessage(NamedTuple):
    """A message that is shown once, on the next page that the user opens."""

    level: FlashLevel
    text: str


@dataclass
class SessionState:
    """The state of a browser session that is too large or too sensitive for its cookie.

    The cookie is signed but not encrypted, and these values can contain patient data.
    """

    flash_messages: list[FlashMessage] = field(default_factory=list)
    last_queue_url: str = "/queue"


class AppState:
    """The state that all requests share."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.database = database
        self.rate_limiter = MovingWindowRateLimiter(MemoryStorage())
        self.verification_thread: threading.Thread | None = None
        # The cache creates a state for each new CSRF token, and evicts the least recently used.
        self.get_session_state: Callable[[str], SessionState] = lru_cache(_MAX_SESSION_COUNT)(
            lambda _csrf_token: SessionState()
        )

    @property
    def is_verifying_audit_chain(self) -> bool:
        """Whether a verification that a user requested is still running."""
        return self.verification_thread is not None and self.verification_thread.is_alive()


def get_app_state(request: Request) -> AppState:
    """Return the state of the application that handles `request`."""
    app_state: AppState = request.app.state.console
    return app_state


def get_csrf_token(request: Request) -> str:
    """Return the session's CSRF token, which is created on first use."""
    if "csrf" not in request.session:
        request.session["csrf"] = secrets.token_urlsafe(24)
    return str(request.session["csrf"])


def get_session_state(request: Request) -> SessionState:
    """Return the in-memory state of the session that sent `request`."""
    return get_app_state(request).get_session_state(get_csrf_token(request))


def add_flash_messages(request: Request, level: FlashLevel, *texts: str) -> None:
    """Queue `texts` for display on the session's next page."""
    get_session_state(request).flash_messages += [FlashMessage(level, text) for text in texts]


def pop_flash_messages(request: Request) -> list[FlashMessage]:
    """Remove and return the session's queued flash messages."""
    session_state = get_session_state(request)
    flash_messages, session_state.flash_messages = session_state.flash_messages, []
    return flash_messages


def is_auto_refresh(request: Request) -> bool:
    """Return whether an open page sent `request` to update itself, without any user action."""
    return _AUTO_REFRESH_HEADER in request.headers
