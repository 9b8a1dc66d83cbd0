"""Parses as little of a received instance as intake needs, and never its pixel data.

The *summary* of an instance is the few attributes that identify its type, patient and study.
"""

import zlib
from collections.abc import Callable
from io import BytesIO

from pydicom import Dataset
from pydicom.datadict import keyword_for_tag
from pydicom.filereader import data_element_generator, read_dataset
from pydicom.tag import BaseTag, Tag
from pydicom.uid import UID

from toponode.dimse.limits import MAX_HEADER_BYTES
from toponode.study_attributes import STUDY_KEYWORDS
from toponode_model.dicom import MAX_TOPOGRAM_BYTES, get_sequence_items, inflate_dataset

MAX_SEQUENCE_DEPTH = 32  # Levels of nested sequences. Real headers have up to five.

_TYPE_TAGS = {int(Tag("ImageType")), int(Tag("SOPClassUID"))}
_SUMMARY_TAGS = [
    *_TYPE_TAGS,
    *(int(Tag(keyword)) for keyword in ("SpecificCharacterSet", *STUDY_KEYWORDS)),
]
_LAST_SUMMARY_TAG = max(_SUMMARY_TAGS)
_PIXEL_DATA_GROUP_TAG = 0x7FE00000
_MIN_ELEMENT_BYTES = 8
_NESTING_MESSAGE = f"Sequences are nested over {MAX_SEQUENCE_DEPTH} deep."


class HeaderError(Exception):
    """The bytes are not a readable data set. The message is a clause that gives the cause."""


class LimitError(Exception):
    """A topogram exceeds a size or nesting limit.

    The message is sent as the Error Comment, and so must not exceed 64 characters.
    """


def read_summary(data: bytes, transfer_syntax: UID) -> Dataset:
    """Parse the summary attributes of the encoded data set `data`."""
    stream = BytesIO(_inflate_if_deflated(data, transfer_syntax, MAX_HEADER_BYTES))
    return _parse_dataset(stream, transfer_syntax, _LAST_SUMMARY_TAG, [*_SUMMARY_TAGS])


def build_summary_key(data: bytes, transfer_syntax: UID) -> tuple[object, ...] | None:
    """Return the undecoded summary attributes as a cache key, which a whole series shares.

    Return None if `data` is deflated or malformed, has no element after the summary attributes, or
    lacks Image Type or SOP Class UID.
    """
    stream = BytesIO(data)
    try:
        if transfer_syntax.is_deflated:
            return None
        elements = data_element_generator(
            stream,
            transfer_syntax.is_implicit_VR,
            transfer_syntax.is_little_endian,
            _build_stop_condition(_LAST_SUMMARY_TAG),
            specific_tags=[*_SUMMARY_TAGS],
        )
        raw_values = {int(element.tag): (element.VR, element.value) for element in elements}
        key = (transfer_syntax, *raw_values.items())
        hash(key)  # Fails if a malformed attribute was parsed as a sequence.
    except Exception:  # pydicom raises many exception types for malformed input.
        return None
    has_later_element = stream.tell() + _MIN_ELEMENT_BYTES <= len(data)
    return key if has_later_element and raw_values.keys() >= _TYPE_TAGS else None


def read_full_header(data: bytes, transfer_syntax: UID, received_size: int) -> Dataset:
    """Parse every attribute before a topogram's pixel data, and enforce the limits.

    `received_size` is the size as sent, which exceeds `len(data)` if `data` is truncated.
    """
    plain_data = _inflate_if_deflated(data, transfer_syntax, MAX_TOPOGRAM_BYTES + 1)
    if received_size > len(data) or len(plain_data) > MAX_TOPOGRAM_BYTES:
        raise LimitError(
            f"The topogram is over {MAX_TOPOGRAM_BYTES >> 20} MB, as sent or inflated."
        )
    stream = BytesIO(plain_data[:MAX_HEADER_BYTES])
    try:
        header = _parse_dataset(stream, transfer_syntax, _PIXEL_DATA_GROUP_TAG)
    finally:
        # The LimitError replaces any parsing error that the truncation has caused.
        if stream.tell() >= MAX_HEADER_BYTES:
            raise LimitError(f"The topogram's header is over {MAX_HEADER_BYTES >> 20} MB.")
    _check_nesting(header, MAX_SEQUENCE_DEPTH)
    return header


def _inflate_if_deflated(data: bytes, transfer_syntax: UID, max_size: int) -> bytes:
    """Return up to `max_size` bytes of the uncompressed data set."""
    if not (transfer_syntax.is_transfer_syntax and transfer_syntax.is_deflated):
        return data[:max_size]
    try:
        return inflate_dataset(data, max_size)
    except zlib.error as error:
        raise HeaderError("the deflated data set cannot be inflated") from error


def _parse_dataset(
    stream: BytesIO,
    transfer_syntax: UID,
    last_tag: int,
    specific_tags: list[BaseTag | int] | None = None,
) -> Dataset:
    """Parse `stream` up to `last_tag`. A private syntax is read as Explicit VR Little Endian."""
    is_standard = transfer_syntax.is_transfer_syntax
    try:
        return read_dataset(
            stream,
            is_implicit_VR=is_standard and transfer_syntax.is_implicit_VR,
            is_little_endian=not is_standard or transfer_syntax.is_little_endian,
            stop_when=_build_stop_condition(last_tag),
            specific_tags=specific_tags,
        )
    except RecursionError:
        raise LimitError(_NESTING_MESSAGE) from None
    except Exception as error:  # pydicom raises many exception types for malformed input.
        raise HeaderError(f"the data set is malformed ({type(error).__name__})") from error


def _build_stop_condition(last_tag: int) -> Callable[[int, object, int], bool]:
    # `last_tag < tag` would call BaseTag's comparison, which is much slower than int's.
    return lambda tag, *_: last_tag.__lt__(tag)


def _check_nesting(dataset: Dataset, remaining_levels: int) -> None:
    for element in dataset.elements():
        keyword = keyword_for_tag(element.tag)
        if keyword.endswith("Sequence") and (children := get_sequence_items(dataset, keyword)):
            if not remaining_levels:
                raise LimitError(_NESTING_MESSAGE)
            for child in children:
                _check_nesting(child, remaining_levels - 1)
