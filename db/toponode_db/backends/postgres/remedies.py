"""Selects the advice that an operator gets for a PostgreSQL error."""

import re

import psycopg
from psycopg import errors

LOCK_REMEDY = "Find the session that holds the lock in pg_stat_activity."
_READ_ONLY_REMEDY = (
    "Point database_url at the primary server, or set default_transaction_read_only to off."
)
_DISK_FULL_REMEDY = "Free some space on the database server's disk."
_PERMISSION_REMEDY = "Make the user in database_url the database's owner."
_CORRUPTION_REMEDY = "Check the database server's disk, and restore a backup."
_DEFAULT_REMEDY = "Check that the server is running and that database_url is correct."

_REMEDIES_BY_SQLSTATE = {
    errors.ReadOnlySqlTransaction.sqlstate: _READ_ONLY_REMEDY,
    errors.DiskFull.sqlstate: _DISK_FULL_REMEDY,
    errors.IoError.sqlstate: "Check that the database server's disk works.",
    errors.LockNotAvailable.sqlstate: LOCK_REMEDY,
    errors.DeadlockDetected.sqlstate: LOCK_REMEDY,
    errors.InsufficientPrivilege.sqlstate: _PERMISSION_REMEDY,
    errors.DataCorrupted.sqlstate: _CORRUPTION_REMEDY,
    errors.IndexCorrupted.sqlstate: _CORRUPTION_REMEDY,
}

# libpq reports a failed connection attempt only as text. The first phrase that occurs is used.
_REMEDIES_BY_CONNECTION_ERROR = {
    "read-only": _READ_ONLY_REMEDY,
    "No space left": _DISK_FULL_REMEDY,
    "password": "Check the user in database_url, and the password in that URL or in PGPASSWORD.",
    "certificate": "Add ?sslrootcert=FILE to database_url, with the server's CA certificate.",
    "does not support SSL": (
        "Enable TLS on the server. On a trusted network, you can instead add ?sslmode=prefer to "
        "database_url."
    ),
    "does not exist": "Create it on the server, or correct database_url.",
    "permission denied": _PERMISSION_REMEDY,
}
_QUOTED_NAME_PATTERN = re.compile(r'"[^"]*"')


def get_remedy(error: Exception) -> str:
    """Return the advice for `error`, by its SQLSTATE or, if it has none, by its message."""
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return _REMEDIES_BY_SQLSTATE.get(error.sqlstate, _DEFAULT_REMEDY)
    # The quoted name of a host, a user or a database can contain any of the phrases.
    message = _QUOTED_NAME_PATTERN.sub("", str(error).partition("\n")[0])
    for phrase, remedy in _REMEDIES_BY_CONNECTION_ERROR.items():
        if phrase in message:
            return remedy
    return _DEFAULT_REMEDY
