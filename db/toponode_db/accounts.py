"""Console users, and their sessions and API tokens. Secrets are passed in only as hashes."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from sqlalchemy import Connection, RowMapping, delete, insert, select, update

from toponode_db import audit, schema
from toponode_db.database import Database, Transaction
from toponode_db.errors import StateError

_SINGLE_SIGN_ON_ACTOR = "console"


class UserRole(StrEnum):
    """What a user is permitted to do."""

    VIEWER = "viewer"  # May see everything and record feedback.
    OPERATOR = "operator"  # May also change jobs.


class KeyKind(StrEnum):
    """The kind of a key, which is a random secret that authenticates a user's requests."""

    SESSION = "session"
    TOKEN = "token"


@dataclass(frozen=True)
class User:
    """A console account, without its password hash."""

    name: str
    role: UserRole
    created_at: datetime


def add_user(database: Database, actor: str, name: str, role: UserRole, password_hash: str) -> None:
    """Create a user. Raises `StateError` if `name` is in use."""
    with database.write() as transaction:
        if _find_user_id(transaction.connection, name):
            raise StateError(
                f"The user {name} already exists. To change the password, run "
                "`toponode users password`."
            )
        _insert_user(transaction, actor, name, role, password_hash)


def sync_single_sign_on_user(database: Database, name: str, role: UserRole | None) -> None:
    """Give a single sign-on user the `role` that the identity provider grants.

    A `role` of None removes the user. A change of role ends the user's existing sessions.
    """
    role_query = select(schema.users.c.role).filter_by(name=name)
    with database.write() as transaction:
        current_role = transaction.connection.scalar(role_query)
        if current_role == role:
            return
        if current_role:
            _delete_user(transaction, _SINGLE_SIGN_ON_ACTOR, name)
        if role:
            _insert_user(transaction, _SINGLE_SIGN_ON_ACTOR, name, role, password_hash="")


def remove_user(database: Database, actor: str, name: str) -> None:
    """Delete a user, and revoke that user's sessions and API token."""
    with database.write() as transaction:
        _delete_user(transaction, actor, name)


def set_password(
    database: Database, actor: str, name: str, password_hash: str, retained_session_digest: str = ""
) -> None:
    """Replace a user's password hash, and end every session except `retained_session_digest`.

    The API token remains valid, because it does not depend on the password.
    """
    with database.write() as transaction:
        connection = transaction.connection
        user_id = _get_user_id(connection, name)
        connection.execute(
            delete(schema.keys)
            .filter_by(user_id=user_id, kind=KeyKind.SESSION)
            .where(schema.keys.c.digest != retained_session_digest)
        )
        connection.execute(
            update(schema.users).filter_by(id=user_id), {"password_hash": password_hash}
        )
        audit.record_event(transaction, actor, "user.password", user=name)


def list_users(database: Database) -> list[User]:
    """Return all users, ordered by name."""
    query = select(schema.users).order_by(schema.users.c.name)
    with database.read() as connection:
        return [_build_user(row) for row in connection.execute(query).mappings()]


def load_password_hash(database: Database, name: str) -> str | None:
    """Return a user's password hash: empty for a single sign-on user, None for an unknown one."""
    query = select(schema.users.c.password_hash).filter_by(name=name)
    with database.read() as connection:
        stored_hash: str | None = connection.scalar(query)
        return stored_hash


def issue_key(
    database: Database,
    actor: str,
    name: str,
    kind: KeyKind,
    digest: str,
    expires_at: datetime,
    **detail: object,
) -> None:
    """Store the digest of a new session or API token, and delete all expired keys.

    A user can have any number of sessions but only one token, so a new token revokes the old one.
    `detail` is added to the audit event.
    """
    with database.write() as transaction:
        connection = transaction.connection
        user_id = _get_user_id(connection, name)
        connection.execute(delete(schema.keys).where(schema.keys.c.expires_at <= transaction.now))
        if kind is KeyKind.TOKEN:
            connection.execute(delete(schema.keys).filter_by(user_id=user_id, kind=KeyKind.TOKEN))
        values = {"user_id": user_id, "kind": kind, "digest": digest, "expires_at": expires_at}
        connection.execute(insert(schema.keys), values)
        action = "login" if kind is KeyKind.SESSION else "token.issued"
        audit.record_event(transaction, actor, action, None, user=name, **detail)


def find_user_by_key(database: Database, kind: KeyKind, digest: str) -> User | None:
    """Return the user who owns the unexpired key with `digest`, or None if there is no such key."""
    query = (
        select(schema.users)
        .join(schema.keys)
        .where(
            schema.keys.c.digest == digest,
            schema.keys.c.kind == kind,
            schema.keys.c.expires_at > datetime.now(UTC),
        )
    )
    with database.read() as connection:
        row = connection.execute(query).mappings().first()
        return _build_user(row) if row else None


def end_session(database: Database, actor: str, digest: str) -> None:
    """Revoke the session with `digest`, and audit the logout."""
    with database.write() as transaction:
        transaction.connection.execute(delete(schema.keys).filter_by(digest=digest))
        audit.record_event(transaction, actor, "logout")


def _build_user(row: RowMapping) -> User:
    return User(name=row["name"], role=UserRole(row["role"]), created_at=row["created_at"])


def _insert_user(
    transaction: Transaction, actor: str, name: str, role: UserRole, password_hash: str
) -> None:
    transaction.connection.execute(
        insert(schema.users),
        {"name": name, "role": role, "password_hash": password_hash, "created_at": transaction.now},
    )
    audit.record_event(transaction, actor, "user.added", user=name, role=role)


def _delete_user(transaction: Transaction, actor: str, name: str) -> None:
    user_id = _get_user_id(transaction.connection, name)
    transaction.connection.execute(delete(schema.keys).filter_by(user_id=user_id))
    transaction.connection.execute(delete(schema.users).filter_by(id=user_id))
    audit.record_event(transaction, actor, "user.removed", user=name)


def _find_user_id(connection: Connection, name: str) -> int | None:
    user_id: int | None = connection.scalar(select(schema.users.c.id).filter_by(name=name))
    return user_id


def _get_user_id(connection: Connection, name: str) -> int:
    user_id = _find_user_id(connection, name)
    if user_id is None:
        raise StateError(f"There is no user {name}. Run `toponode users list` to see the users.")
    return user_id
