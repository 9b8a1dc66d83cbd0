"""Repairs a nonconformant A-ASSOCIATE-RQ or A-ASSOCIATE-AC PDU that DCMTK would accept.

pynetdicom rejects the whole PDU for an error in any item, even in one that the node does not use.
The layouts are those of PS3.8 9.3.2 and 9.3.3.
"""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache

from pynetdicom.pdu_items import PDU_ITEM_TYPES

# The PDU's fixed fields.
_LENGTH_FIELD = slice(2, 6)
_PROTOCOL_VERSION_LOW_BYTE = 7
_AE_TITLE_FIELDS = slice(10, 26), slice(26, 42)
_AE_TITLE_LENGTH = 16
_FIXED_FIELDS_LENGTH = 74

_ITEM_HEADER = struct.Struct(">BxH")  # The item's type and the length of its value.
_APPLICATION_CONTEXT_ITEM = 0x10
_PROPOSED_CONTEXT_ITEM = 0x20
_CONTEXT_RESULT_ITEM = 0x21
_USER_INFORMATION_ITEM = 0x50
_MAXIMUM_LENGTH_ITEM = 0x51

_CONTEXT_FIXED_FIELDS_LENGTH = 4
_DEFAULT_MAXIMUM_LENGTH = (16 << 10).to_bytes(4)
_UID_PADDING = b"\0 "
_INVALID_AE_TITLE_CHARACTER = re.compile(rb"[^ -\[\]-~]")  # All but printable ASCII without "\".


def sanitize_association_pdu(pdu: bytes) -> bytes:
    """Return `pdu` with its AE titles and UIDs normalized, and its unreadable items removed."""
    fixed_fields = bytearray(pdu[:_FIXED_FIELDS_LENGTH])
    for field in _AE_TITLE_FIELDS:
        fixed_fields[field] = _sanitize_ae_title(pdu[field])
    items = b"".join(
        _encode_item(item_type, sanitized_value)
        for item_type, value in _iter_items(pdu[_FIXED_FIELDS_LENGTH:])
        if (sanitized_value := _sanitize_item(item_type, value))
    )
    fixed_fields[_PROTOCOL_VERSION_LOW_BYTE] &= 1  # A receiver must test only bit 0.
    pdu_length = _FIXED_FIELDS_LENGTH - _LENGTH_FIELD.stop + len(items)
    fixed_fields[_LENGTH_FIELD] = pdu_length.to_bytes(4)
    return bytes(fixed_fields) + items


def _sanitize_ae_title(field: bytes) -> bytes:
    ae_title, _, _ = field.partition(b"\0")
    ae_title = _INVALID_AE_TITLE_CHARACTER.sub(b"?", ae_title).strip()
    return (ae_title or b"(blank)").ljust(_AE_TITLE_LENGTH)


def _sanitize_item(item_type: int, value: bytes) -> bytes:
    """Return the item's repaired value, which is empty if the item must be removed."""
    if item_type == _APPLICATION_CONTEXT_ITEM:
        return value.strip(_UID_PADDING)
    if item_type in (_PROPOSED_CONTEXT_ITEM, _CONTEXT_RESULT_ITEM):
        return _sanitize_presentation_context(item_type, value)
    if item_type == _USER_INFORMATION_ITEM:
        return _sanitize_user_information(value)
    return b""


@lru_cache(256)  # A sender proposes the same contexts, often over 100, on every association.
def _sanitize_presentation_context(item_type: int, value: bytes) -> bytes:
    """Strip the padding from a context's UIDs. Return b"" for an unusable proposed context."""
    syntax_items = [
        (syntax_type, uid.strip(_UID_PADDING))
        for syntax_type, uid in _iter_items(value[_CONTEXT_FIXED_FIELDS_LENGTH:])
    ]
    context = value[:_CONTEXT_FIXED_FIELDS_LENGTH] + _encode_items(syntax_items)
    if item_type == _CONTEXT_RESULT_ITEM:
        return context
    # A proposal needs an abstract syntax and at least one transfer syntax.
    is_complete = len(syntax_items) > 1 and all(uid for _, uid in syntax_items)
    return context if is_complete and _is_decodable(item_type, context) else b""


def _sanitize_user_information(value: bytes) -> bytes:
    """Remove the unreadable sub-items, and add the mandatory Maximum Length if it is missing."""
    sub_items = [sub_item for sub_item in _iter_items(value) if _is_decodable(*sub_item)]
    if _MAXIMUM_LENGTH_ITEM not in dict(sub_items):
        sub_items.insert(0, (_MAXIMUM_LENGTH_ITEM, _DEFAULT_MAXIMUM_LENGTH))
    return _encode_items(sub_items)


def _is_decodable(item_type: int, value: bytes) -> bool:
    try:
        item = PDU_ITEM_TYPES[item_type]()
        item.decode(_encode_item(item_type, value))
        item.to_primitive()  # type: ignore[attr-defined]
    except Exception:  # Each item class raises its own exception types.
        return False
    return True


def _iter_items(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the value of each item in `data`."""
    offset = 0
    while offset + _ITEM_HEADER.size <= len(data):
        item_type, length = _ITEM_HEADER.unpack_from(data, offset)
        value_offset = offset + _ITEM_HEADER.size
        offset = value_offset + length
        yield item_type, data[value_offset:offset]


def _encode_item(item_type: int, value: bytes) -> bytes:
    return _ITEM_HEADER.pack(item_type, len(value)) + value


def _encode_items(items: list[tuple[int, bytes]]) -> bytes:
    return b"".join(_encode_item(item_type, value) for item_type, value in items)
