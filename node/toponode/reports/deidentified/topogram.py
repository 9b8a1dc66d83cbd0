"""Builds a de-identified copy of a topogram from a new header and the decoded pixels."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from pydicom import Dataset

from toponode.reports.deidentified.header import build_deidentified_header, derive_pseudonym
from toponode.reports.encoding import build_dataset, encode_instance
from toponode_db.records import Report
from toponode_db.report_kind import ReportKind
from toponode_db.site_key import SiteKey
from toponode_model.dicom import get_numbers, get_text, read_dicom
from toponode_model.errors import ImageError
from toponode_model.pixels.burned_in_text import detect_burned_in_text
from toponode_model.pixels.decoding import decode_pixel_data
from toponode_model.topogram import compute_attenuation


def has_burned_in_text(source: Dataset) -> bool:
    """Return True if `source` declares burned-in annotation, or its pixels appear to have text."""
    is_declared = get_text(source, "BurnedInAnnotation").upper() == "YES"
    return is_declared or detect_burned_in_text(
        compute_attenuation(decode_pixel_data(source), source)
    )


def build_deidentified_topogram(source: Dataset, header: Dataset) -> Report:
    """Encode the pixels of `source` with the de-identified `header`.

    The pixels are decompressed, because a compressed stream can contain comments. Raise ImageError
    if they cannot be decoded or copied.
    """
    pixels = decode_pixel_data(source)
    if "ModalityLUTSequence" in source or pixels.dtype.itemsize > 2:
        raise ImageError(
            "The image cannot be de-identified, because it has a Modality LUT Sequence or more "
            "than 16 bits for each pixel."
        )
    is_signed = pixels.dtype.kind == "i"
    instance = build_dataset(
        PhotometricInterpretation="MONOCHROME2",  # The default, which `header` overrides.
        Rows=pixels.shape[0],
        Columns=pixels.shape[1],
        SamplesPerPixel=1,
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=int(is_signed),
    )
    instance.update(header)
    instance.add_new("PixelData", "OW", pixels.astype("<i2" if is_signed else "<u2").tobytes())
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        with suppress(ValueError, OverflowError):  # Absent, multi-valued or out of range.
            (value,) = np.array(list(map(int, get_numbers(source, keyword))), pixels.dtype).tolist()
            instance.add_new(keyword, "SS" if is_signed else "US", value)
    return encode_instance(ReportKind.TOPOGRAM, instance)


def deidentify_file(path: Path, key: SiteKey) -> tuple[str, bytes]:
    """Return the patient's pseudonym and the de-identified file. Raise ImageError on failure."""
    source = read_dicom(path)
    if has_burned_in_text(source):
        raise ImageError("The image cannot be de-identified, because it has text in its pixels.")
    pseudonym = derive_pseudonym(source, key)
    header = build_deidentified_header(source, key, pseudonym)
    return pseudonym, build_deidentified_topogram(source, header).data
