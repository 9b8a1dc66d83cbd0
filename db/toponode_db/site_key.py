"""The site's secret key, from which pseudonyms and opt-out digests are derived.

Without the key, a derived value can be neither reversed nor predicted.
"""

import hmac
import json
import secrets
import uuid
from dataclasses import dataclass, field

from sqlalchemy import Connection, insert, select

from toponode_db import schema
from toponode_db.database import Database

_SELECT_SECRET = select(schema.site_keys.c.secret)
_SECRET_BYTES = 32

_UUID_UID_PREFIX = "2.25."  # PS3.5 B.2 defines UIDs that are derived from a UUID.
_UUID_BYTES = 16
_MAX_UUID_DIGITS = 39
_UID_PAYLOAD_BYTES = 10  # The remaining 6 bytes of the UUID are a signature of the payload.


@dataclass(frozen=True)
class SiteKey:
    """An HMAC key. Never change its derivations, because that changes every site's pseudonyms."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(_SECRET_BYTES), repr=False)

    def compute_digest(self, *parts: str) -> bytes:
        """Return the HMAC-SHA-256 of `parts`, encoded as a JSON array."""
        return hmac.digest(self.secret, json.dumps(parts).encode(), "sha256")

    def derive_uid(self, *parts: str) -> str:
        """Return a DICOM UID that is derived from `parts` and carries this key's signature."""
        derived_uuid = uuid.UUID(bytes=self.compute_digest("uid", *parts)[:_UUID_BYTES], version=4)
        signed_bytes = self._append_signature(derived_uuid.bytes[:_UID_PAYLOAD_BYTES])
        return f"{_UUID_UID_PREFIX}{int.from_bytes(signed_bytes)}"

    def has_signed(self, uid: str) -> bool:
        """Return True if `uid` carries this key's signature, so it is a pseudonym of this site."""
        digits = uid.removeprefix(_UUID_UID_PREFIX)
        if not (digits.isascii() and digits.isdigit() and len(digits) <= _MAX_UUID_DIGITS):
            return False
        # A number of 39 digits can exceed 16 bytes, so convert with one more byte and drop it.
        uuid_bytes = int(digits).to_bytes(_UUID_BYTES + 1)[1:]
        return uuid_bytes == self._append_signature(uuid_bytes[:_UID_PAYLOAD_BYTES])

    def _append_signature(self, payload: bytes) -> bytes:
        return (payload + self.compute_digest("signature", payload.hex()))[:_UUID_BYTES]


def load_site_key(connection: Connection) -> SiteKey | None:
    """Return the site key, or None if it has not been created yet."""
    secret = connection.scalar(_SELECT_SECRET)
    return SiteKey(secret) if secret else None


def get_or_create_site_key(database: Database) -> SiteKey:
    """Return the site key, creating and storing it on first use."""
    with database.read() as connection:
        if key := load_site_key(connection):
            return key
    with database.write() as transaction:
        # Another process may have created the key since the read transaction ended.
        if key := load_site_key(transaction.connection):
            return key
        key = SiteKey()
        transaction.connection.execute(insert(schema.site_keys), {"secret": key.secret})
        return key
