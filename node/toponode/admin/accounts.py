"""Validates and hashes passwords, and issues the keys for console sessions and API tokens."""

import hashlib
import re
import secrets
from datetime import UTC, datetime, timedelta
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from toponode.errors import NodeError
from toponode_db import accounts
from toponode_db.accounts import KeyKind, User, UserRole
from toponode_db.database import Database

MIN_PASSWORD_LENGTH = 12
# Starts the name of every single sign-on user. No local name has a colon.
SINGLE_SIGN_ON_PREFIX = "sso:"
FIRST_USER_HINT = "To create one, run on this machine: toponode users add NAME --role operator"

_USER_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
_KEY_LENGTH_BYTES = 32

_password_hasher = PasswordHasher()


def normalize_user_name(name: str) -> str:
    """Return `name` as it is stored: in lower case, without surrounding whitespace."""
    return name.strip().lower()


def add_user(database: Database, actor: str, name: str, role: UserRole, password: str) -> None:
    """Create a local user, or raise `NodeError` if `name` or `password` is not acceptable."""
    user_name = normalize_user_name(name)
    if not _USER_NAME_PATTERN.fullmatch(user_name):
        raise NodeError(
            f"The user name {name!r} is invalid. Use 1 to 64 letters, digits or underscores; "
            "the characters . - and @ are also allowed after the first."
        )
    accounts.add_user(database, actor, user_name, role, _hash_password(password))


def set_password(
    database: Database, actor: str, name: str, password: str, current_session_key: str = ""
) -> None:
    """Change a local user's password, and end all their sessions except `current_session_key`."""
    _check_is_local_user(name)
    accounts.set_password(
        database,
        actor,
        normalize_user_name(name),
        _hash_password(password),
        compute_key_digest(current_session_key),
    )


def check_password(password_hash: str | None, password: str) -> bool:
    """Return True if `password` matches `password_hash`, which is None for an unknown user.

    An unknown user is checked against a dummy hash, so that timing does not reveal user names.
    """
    try:
        return _password_hasher.verify(password_hash or _get_dummy_hash(), password)
    except VerificationError:
        return False


def issue_key(
    database: Database,
    actor: str,
    name: str,
    kind: KeyKind,
    lifetime: timedelta,
    **audit_detail: object,
) -> str:
    """Create and return a session key or an API token for a user. Only its digest is stored."""
    if kind is KeyKind.TOKEN:
        _check_is_local_user(name)
    key = secrets.token_urlsafe(_KEY_LENGTH_BYTES)
    expires_at = datetime.now(UTC) + lifetime
    accounts.issue_key(
        database,
        actor,
        normalize_user_name(name),
        kind,
        compute_key_digest(key),
        expires_at,
        **audit_detail,
    )
    return key


def find_user_by_key(database: Database, kind: KeyKind, key: str) -> User | None:
    """Return the user to whom `key` was issued, or None if it is unknown or has expired."""
    return accounts.find_user_by_key(database, kind, compute_key_digest(key))


def compute_key_digest(key: str) -> str:
    """Return the stored form of `key`. A fast hash is enough, because keys are long and random."""
    return hashlib.sha256(key.encode()).hexdigest()


def _check_is_local_user(name: str) -> None:
    """Raise `NodeError` for a single sign-on user.

    With a password or a token, that user would keep access after the identity provider revoked it.
    """
    if normalize_user_name(name).startswith(SINGLE_SIGN_ON_PREFIX):
        raise NodeError(
            f"{name!r} is a single sign-on user, who cannot have a password or an API "
            "token. Create a local one with `toponode users add`."
        )


def _hash_password(password: str) -> str:
    if len(password) < MIN_PASSWORD_LENGTH:
        raise NodeError(
            f"The password is too short. Use at least {MIN_PASSWORD_LENGTH} characters."
        )
    return _password_hasher.hash(password)


@cache
def _get_dummy_hash() -> str:
    return _password_hasher.hash(secrets.token_urlsafe())
