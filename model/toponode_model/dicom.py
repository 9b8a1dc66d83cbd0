"""Reads DICOM files and their attributes, tolerating the defects of real senders."""

import math
import re
import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, dcmread
from pydicom.charset import default_encoding, python_encoding
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue
from pydicom.uid import (
    UID,
    CTImageStorage,
    DeflatedExplicitVRLittleEndian,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
)

from toponode_model.errors import ImageError

# Value 4 of Image Type in phantoms and in images with inserted polyps. An image with this value
# never counts as a real patient's.
SYNTHETIC_IMAGE_TYPE = "SYNTHETIC"
MAX_TOPOGRAMS_PER_SERIES = 6  # A series of slices, in contrast, has hundreds of images.
# Ten times the size of the largest topogram in the Imaging Data Commons.
MAX_TOPOGRAM_BYTES = 64 << 20

# Senders use these values of Specific Character Set, and pydicom would decode them as Latin-1.
# Only the last two are in the DICOM standard.
python_encoding.update(
    {
        "ISO_IR 149": "euc_kr",
        "KSX1001": "euc_kr",
        "ISO_IR 58": "gb2312",
        "ISO_IR 87": "iso2022_jp",
        "ISO 2022 IR 192": "UTF8",
        "ISO_IR 203": "iso8859_15",
        "ISO 2022 IR 203": "iso8859_15",
    }
)


def read_dicom(source: Path | bytes, *, pixels: bool = True) -> Dataset:
    """Read a DICOM file from a path or from bytes, with or without a preamble.

    If `pixels` is False, stop before Pixel Data. Raise `ImageError` if the file is unreadable or
    is not DICOM.
    """
    try:
        with BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
            _check_inflated_size(stream)
            dataset = dcmread(stream, force=True, stop_before_pixels=not pixels)
    except ImageError:
        raise
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # pydicom raises many exception types for damaged input.
        raise ImageError(
            f"The file is damaged or is not DICOM ({type(error).__name__}). Export it again."
        ) from error
    if "SOPClassUID" not in dataset and "MediaStorageSOPClassUID" not in dataset.file_meta:
        raise ImageError("The file is not DICOM: it has no SOP Class UID.")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _infer_transfer_syntax(dataset)
    return dataset


def _infer_transfer_syntax(dataset: Dataset) -> UID:
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if is_implicit_vr:
        return ImplicitVRLittleEndian
    return ExplicitVRLittleEndian if is_little_endian else ExplicitVRBigEndian


def inflate_dataset(data: bytes, max_bytes: int) -> bytes:
    """Decompress at most `max_bytes` of a deflated data set. Raise `zlib.error` if invalid."""
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, max_bytes)


def _check_inflated_size(stream: BinaryIO) -> None:
    """Reject a deflated file that is too large when inflated, because pydicom sets no limit."""
    read_preamble(stream, force=True)
    file_meta = read_dataset(
        stream,
        is_implicit_VR=False,
        is_little_endian=True,
        stop_when=lambda tag, *_: tag.group != 2,
    )
    is_deflated = get_text(file_meta, "TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
    if (
        is_deflated
        and len(inflate_dataset(stream.read(MAX_TOPOGRAM_BYTES), MAX_TOPOGRAM_BYTES + 1))
        > MAX_TOPOGRAM_BYTES
    ):
        raise ImageError(
            f"The file inflates to over {MAX_TOPOGRAM_BYTES >> 20} MB, "
            "which is the limit for a topogram."
        )
    stream.seek(0)


def get_text_values(dataset: Dataset, keyword: str) -> list[str]:
    """Return the values of the attribute `keyword` as text, or [] if it is absent or invalid."""
    try:
        element_value = dataset.get(keyword)
        values = element_value if isinstance(element_value, MultiValue | list) else [element_value]
        return [
            _repair_encoding(str(value), dataset).strip(" \0")
            for value in values
            if value is not None
        ]
    except Exception:  # pydicom parses a value on access, and raises many exception types.
        return []


def _repair_encoding(value: str, dataset: Dataset) -> str:
    """Decode `value` again in the second character set of `dataset`, if that is possible.

    Some senders declare a second character set and use it without an escape sequence. pydicom
    then decodes those bytes as Latin-1.
    """
    if not value.isascii():
        match dataset.original_character_set:
            case [first_encoding, second_encoding] if first_encoding == default_encoding:
                with suppress(UnicodeError):
                    return value.encode(first_encoding).decode(second_encoding)
    return value


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the values of `keyword` joined by backslashes, or "" if it is absent or invalid."""
    return "\\".join(get_text_values(dataset, keyword))


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of `keyword` as floats, or [] if any of them is not a finite number."""
    try:
        values = [float(value) for value in get_text_values(dataset, keyword)]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []


def get_sequence_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of the sequence `keyword`, or [] if it is absent or invalid."""
    try:
        return [item for item in dataset.get(keyword) or [] if isinstance(item, Dataset)]
    except Exception:  # pydicom parses a value on access, and raises many exception types.
        return []


def get_image_type_values(dataset: Dataset) -> list[str]:
    """Return the values of Image Type in upper case, whatever its VR and its separators."""
    return re.findall(r"[A-Z_0-9]+", get_text(dataset, "ImageType").upper())


def is_localizer(dataset: Dataset) -> bool:
    """Return True if `dataset` is a CT topogram.

    PS3.3 C.8.2.1.1.1 defines LOCALIZER as value 3 of Image Type. Any index is accepted here.
    """
    image_type = get_image_type_values(dataset)
    is_ct = get_text(dataset, "SOPClassUID") == CTImageStorage
    return is_ct and "LOCALIZER" in image_type and "AXIAL" not in image_type


def is_synthetic(dataset: Dataset) -> bool:
    """Return True if Image Type marks `dataset` as a phantom or as having an inserted polyp."""
    return SYNTHETIC_IMAGE_TYPE in get_text_values(dataset, "ImageType")


def get_scanner_name(dataset: Dataset) -> str:
    """Return the scanner's manufacturer and model name, separated by a space."""
    return (
        f"{get_text(dataset, 'Manufacturer')} {get_text(dataset, 'ManufacturerModelName')}".strip()
    )


def list_visible_files(path: Path) -> list[Path]:
    """Return the sorted files below the directory `path`, or `[path]` if it is not a directory.

    Files whose names start with a dot are omitted.
    """
    if not path.is_dir():
        return [path]
    return sorted(entry for entry in path.rglob("[!.]*") if entry.is_file())
