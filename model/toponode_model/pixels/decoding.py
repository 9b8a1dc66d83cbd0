"""Validates and decodes the pixel data of a topogram."""

from typing import Any

from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import UID, ExplicitVRBigEndian, JPEGLossless

from toponode_model.dicom import get_numbers, get_text
from toponode_model.errors import ImageError
from toponode_model.pixels.decoder_process import DecoderProcess
from toponode_model.pixels.frame_decoder import FrameDecodingError, decode_frame

_MAX_PIXEL_COUNT = 32_000_000  # Ten times the largest localizer in the Imaging Data Commons.
_PIXEL_FORMAT_KEYWORDS = ("Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation")
_TRANSFER_SYNTAX_SUBSTITUTES = {
    # In this private syntax of GE, only the pixel data is big-endian.
    UID("1.2.840.113619.5.2"): ExplicitVRBigEndian,
    # pydicom does not pass 12-bit lossy JPEG to GDCM under these three syntaxes. GDCM reads the
    # JPEG process from the stream itself, so JPEGLossless, which pydicom passes on, works too.
    UID("1.2.840.10008.1.2.4.51"): JPEGLossless,
    UID("1.2.840.10008.1.2.4.53"): JPEGLossless,
    UID("1.2.840.10008.1.2.4.55"): JPEGLossless,
}

_decoder_process = DecoderProcess()


def decode_pixel_data(dataset: Dataset) -> NDArray[Any]:
    """Return the stored values of the single grayscale frame in `dataset`, or raise `ImageError`.

    Compressed data is decoded in a child process, because a native decoder can abort.
    """
    _validate_pixel_attributes(dataset)
    syntax = UID(get_text(dataset.file_meta, "TransferSyntaxUID"))
    pixel_dataset = _build_pixel_dataset(dataset, _TRANSFER_SYNTAX_SUBSTITUTES.get(syntax, syntax))
    try:
        if syntax.is_transfer_syntax and syntax.is_compressed:
            return _decoder_process.decode(pixel_dataset)
        return decode_frame(pixel_dataset)
    except FrameDecodingError as error:
        raise ImageError(
            f"The pixel data ({syntax.name}) cannot be decoded: {error}. "
            "Send the image again, uncompressed if possible."
        ) from error


def _build_pixel_dataset(dataset: Dataset, syntax: UID) -> Dataset:
    """Copy the pixel data and its format, with defaults for what a grayscale frame implies."""
    pixel_dataset = Dataset()
    pixel_dataset.file_meta = FileMetaDataset()
    pixel_dataset.file_meta.TransferSyntaxUID = syntax
    pixel_dataset.add(dataset["PixelData"])
    pixel_dataset.PhotometricInterpretation = "MONOCHROME2"  # The caller inverts MONOCHROME1.
    pixel_dataset.SamplesPerPixel = 1
    for keyword in _PIXEL_FORMAT_KEYWORDS:
        values = get_numbers(dataset, keyword)
        if not values and keyword == "BitsStored":
            values = get_numbers(dataset, "BitsAllocated")
        if values:
            setattr(pixel_dataset, keyword, int(values[-1]))
    return pixel_dataset


def _validate_pixel_attributes(dataset: Dataset) -> None:
    if "PixelData" not in dataset:
        raise ImageError("The image has no Pixel Data. Send the whole image again.")
    shape = get_numbers(dataset, "Rows") + get_numbers(dataset, "Columns")
    if len(shape) != 2 or not 0 < shape[0] * shape[1] <= _MAX_PIXEL_COUNT:
        raise ImageError(
            f"Rows and Columns are {get_text(dataset, 'Rows')!r} and "
            f"{get_text(dataset, 'Columns')!r}, "
            f"but a topogram must have 1 to {_MAX_PIXEL_COUNT:,} pixels. "
            "Check the sender's export settings."
        )
    for keyword in ("SamplesPerPixel", "NumberOfFrames"):
        if max(get_numbers(dataset, keyword), default=1) > 1:
            raise ImageError(
                f"{keyword} is {get_text(dataset, keyword)}, but a topogram must be one grayscale "
                "frame. Send the scanner's original image."
            )
