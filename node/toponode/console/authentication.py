"""Checks passwords under rate limits, and starts sessions."""

import threading
import time
from datetime import timedelta
from enum import Enum, auto
from typing import NamedTuple

from fastapi import Request
from limits import RateLimitItem, RateLimitItemPerMinute

from toponode.admin import accounts
from toponode.console.state import get_app_state
from toponode_db import accounts as account_store
from toponode_db import audit
from toponode_db.accounts import KeyKind

LOCKOUT_MINUTES = 15

_MAX_SESSION_LIFETIME = timedelta(hours=12)
# Failed logins are limited by user name, by client address, and by both together. The combined
# limit is the lowest, so that an attacker at another address cannot easily lock a user out.
_NAME_AND_ADDRESS_LIMIT = RateLimitItemPerMinute(5, LOCKOUT_MINUTES)
_NAME_LIMIT = RateLimitItemPerMinute(50, LOCKOUT_MINUTES)
_ADDRESS_LIMIT = RateLimitItemPerMinute(30, LOCKOUT_MINUTES)
# Password checks are serialized, because each hash computation allocates 64 MB, and because
# concurrent requests could otherwise exceed the rate limits.
_password_check_lock = threading.Lock()


class PasswordCheck(Enum):
    """The outcome of `check_credentials`."""

    ACCEPTED = auto()
    REJECTED = auto()
    RATE_LIMITED = auto()


class _FailureCounter(NamedTuple):
    """Identifies one count of failed logins. The fields are the rate limiter's arguments."""

    limit: RateLimitItem
    scope: str
    user_name: str = ""
    address: str = ""


def get_client_address(request: Request) -> str:
    """Return the client's IP address, or the forwarded address if `console.proxy` is set."""
    return request.client.host if request.client else ""


def check_credentials(request: Request, user_name: str, password: str) -> PasswordCheck:
    """Check `password` unless too many checks have failed, and count and audit a failure."""
    app_state = get_app_state(request)
    database, rate_limiter = app_state.database, app_state.rate_limiter
    address = get_client_address(request)
    user_counters = [
        _FailureCounter(_NAME_AND_ADDRESS_LIMIT, "name and address", user_name, address),
        _FailureCounter(_NAME_LIMIT, "name", user_name),
    ]
    counters = [*user_counters, _FailureCounter(_ADDRESS_LIMIT, "address", address=address)]

    def is_rate_limited() -> bool:
        return not all(rate_limiter.test(*counter) for counter in counters)

    with _password_check_lock:
        if is_rate_limited():
            return PasswordCheck.RATE_LIMITED
        password_hash = account_store.load_password_hash(database, user_name)
        if accounts.check_password(password_hash, password):
            # The address counter is not cleared, because an attacker could then reset it by logging
            # in to their own account between guesses at other accounts.
            for counter in user_counters:
                rate_limiter.clear(*counter)
            return PasswordCheck.ACCEPTED
        for counter in counters:
            rate_limiter.hit(*counter)
        # An unknown name is not recorded, because it may be a password typed in the wrong field.
        audited_name = user_name if password_hash else None
        actor = f"as:{user_name}" if password_hash else "console"
        audit.record_standalone_event(
            database, actor, "login.failed", user=audited_name, address=address
        )
        if is_rate_limited():
            audit.record_standalone_event(
                database, actor, "login.locked", user=audited_name, address=address
            )
        return PasswordCheck.REJECTED


def start_session(request: Request, user_name: str, **audit_detail: object) -> None:
    """Log `user_name` in. The cookie's earlier contents, including its CSRF token, are dropped."""
    session_key = accounts.issue_key(
        get_app_state(request).database,
        f"user:{user_name}",
        user_name,
        KeyKind.SESSION,
        _MAX_SESSION_LIFETIME,
        address=get_client_address(request),
        **audit_detail,
    )
    request.session.clear()
    request.session.update(key=session_key, last_activity_time=time.time())
