"""Loads stored DICOM files, and verifies each against its digest."""

import hashlib

from sqlalchemy import Connection, bindparam, select
from sqlalchemy.exc import DBAPIError

from toponode_db import schema
from toponode_db.backends.base import is_corruption_error
from toponode_db.errors import CorruptBlobError

_SELECT_DATA = select(schema.blobs.c.data).where(schema.blobs.c.id == bindparam("blob"))
# The position of the value of File Meta Information Group Length, which gives the length of the
# rest of the file meta information (DICOM PS3.10, section 7.1).
_GROUP_LENGTH_START = 140
_GROUP_LENGTH_END = 144


def load_report_file(connection: Connection, blob_id: int, digest: str) -> bytes:
    """Return a report's file, or raise `CorruptBlobError` if it does not match `digest`."""
    data = _load_blob(connection, blob_id, "report")
    _check_digest(data, digest, "report")
    return data


def load_image_file(connection: Connection, blob_id: int, digest: str) -> bytes:
    """Return an image's file, or raise `CorruptBlobError` if its data set does not match `digest`.

    The digest excludes the file meta information, which the node added after receiving the image.
    """
    data = _load_blob(connection, blob_id, "image")
    group_length = int.from_bytes(data[_GROUP_LENGTH_START:_GROUP_LENGTH_END], "little")
    _check_digest(memoryview(data)[_GROUP_LENGTH_END + group_length :], digest, "image")
    return data


def _load_blob(connection: Connection, blob_id: int, item_name: str) -> bytes:
    try:
        return connection.scalar(_SELECT_DATA, {"blob": blob_id}) or b""
    except DBAPIError as error:
        if is_corruption_error(error.orig):
            raise CorruptBlobError(
                f"The stored {item_name} is on a damaged page of the database. "
                "Check the database's disk."
            ) from error
        raise


def _check_digest(data: bytes | memoryview, expected_digest: str, item_name: str) -> None:
    if hashlib.sha256(data).hexdigest() != expected_digest:
        raise CorruptBlobError(
            f"The stored {item_name} is damaged: it does not match its digest. "
            "Check the database's disk."
        )
