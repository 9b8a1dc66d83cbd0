"""Decodes one frame with pydicom in the current process, and detects incomplete pixel data."""

from typing import Any

from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.encaps import get_frame
from pydicom.pixels.utils import pixel_array
from pydicom.uid import RLELossless

_END_OF_IMAGE_MARKER = b"\xff\xd9"  # The same in JPEG, JPEG-LS and JPEG 2000.


class FrameDecodingError(Exception):
    """A frame cannot be decoded. The message is a clause that states the cause."""


def decode_frame(dataset: Dataset) -> NDArray[Any]:
    """Return the first frame of `dataset`, or raise `FrameDecodingError`."""
    try:
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax.is_compressed and syntax != RLELossless:
            _check_end_of_image(dataset)
        pixels = pixel_array(dataset, index=0)
        if not syntax.is_compressed:
            _check_excess_data(dataset, pixels)
    except FrameDecodingError:
        raise
    except Exception as error:  # Each decoder raises its own exception types.
        raise FrameDecodingError(" ".join(str(error).split())[:300].rstrip(".")) from error
    return pixels


def _check_end_of_image(dataset: Dataset) -> None:
    """Reject a truncated stream, for which some decoders would fill in the missing rows."""
    frame = get_frame(dataset.PixelData, 0, number_of_frames=1)
    if _END_OF_IMAGE_MARKER not in frame.rstrip(b"\0")[-16:]:
        raise FrameDecodingError("the compressed stream is truncated")


def _check_excess_data(dataset: Dataset, pixels: NDArray[Any]) -> None:
    """Reject more than one row of data after `pixels`. Zeros are padding (PS3.5 section 8.1.1)."""
    excess = dataset.PixelData[pixels.nbytes :].strip(b"\0")
    if len(excess) > pixels[0].nbytes:
        raise FrameDecodingError("the data is longer than Rows and Columns specify")
