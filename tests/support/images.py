"""Creates phantom topograms, and copies that store the same image in other ways."""

import copy
import itertools
from io import BytesIO

import numpy as np
from pydicom import dcmread, dcmwrite, uid

from tests.support.subprocesses import run_dcmtk
from toponode_model.enums import Label
from toponode_model.phantom.scanner import PhantomStudy

# The lossless transfer syntaxes other than Explicit VR Little Endian.
COMPRESSED_SYNTAXES = (
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.RLELossless,
)
LOSSLESS_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    *COMPRESSED_SYNTAXES,
)

_DCMTK_ENCODER_COMMANDS = {
    uid.ImplicitVRLittleEndian: ("dcmconv", "+ti"),
    uid.ExplicitVRBigEndian: ("dcmconv", "+tb"),
    uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td"),
    uid.JPEGLossless: ("dcmcjpeg", "+el"),
    uid.JPEGLosslessSV1: ("dcmcjpeg", "+e1"),
    uid.JPEGLSLossless: ("dcmcjpls",),
    uid.RLELossless: ("dcmcrle",),
}
UNSEEN_SEED = 7  # No bundle was trained on phantoms with this seed.
# The patients from 300 to 480 that the demo bundle misclassifies under some label, or whose colon
# is partly outside its field of view.
_EXCLUDED_PATIENT_NUMBERS = {
    316, 331, 335, 358, 361, 369, 370, 371, 374, 384, 393, 394, 398, 404, 428, 429, 432, 453, 455,
    476,
}  # fmt: skip
_patient_numbers = itertools.count()


def reset_patient_numbers(first_number):
    """Restart the automatic patient numbers at `first_number`."""
    global _patient_numbers
    _patient_numbers = (
        number
        for number in itertools.count(first_number)
        if number not in _EXCLUDED_PATIENT_NUMBERS
    )


def create_phantom_study(label="none", number=None, **phantom_options):
    """Create the phantom study of patient `number`, or by default of the next unused patient."""
    if number is None:
        number = next(_patient_numbers)
    return PhantomStudy(Label(label), number, UNSEEN_SEED, **phantom_options)


def create_topogram(label="none", number=None, **attributes):
    """Create a supine frontal topogram of a new study, with `attributes` overridden."""
    return copy_with_attributes(create_phantom_study(label, number).scan_topogram(), **attributes)


def copy_with_attributes(image, pixels=None, **attributes):
    """Return a copy of `image` with other `pixels` or `attributes`. None deletes an attribute."""
    image = copy.deepcopy(image)
    if pixels is not None:
        image.set_pixel_data(
            np.ascontiguousarray(pixels), "MONOCHROME2", 16, generate_instance_uid=False
        )
    for keyword, value in attributes.items():
        if value is None:
            image.pop(keyword, None)
        else:
            setattr(image, keyword, value)
    return image


def copy_for_patient(image, number):
    """Return a copy of `image` that belongs to the patient and the study `number`.

    The bits of `number` are added to 24 pixels, because identical pixels would start a dispute.
    """
    pixels = image.pixel_array.copy()
    row, column = pixels.shape[0] // 2, pixels.shape[1] // 2
    bits = np.array([number >> bit & 1 for bit in range(24)], pixels.dtype)
    pixels[row, column : column + len(bits)] += bits
    return copy_with_attributes(
        image,
        pixels,
        PatientID=f"P{number}",
        StudyInstanceUID=f"2.25.1{number:06d}",
        SOPInstanceUID=f"2.25.2{number:06d}",
    )


def encode_dicom_file(image):
    """Return the bytes of `image` as a DICOM file."""
    stream = BytesIO()
    dcmwrite(stream, image, enforce_file_format=True)
    return stream.getvalue()


def save_dicom_file(image, path):
    """Write `image` to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_dicom_file(image))
    return path


def _get_cosines(image):
    return np.reshape(np.array(image.ImageOrientationPatient, float), (2, 3))


def mirror_image(image):
    """Return a copy that is stored mirrored, with the matching orientation."""
    row, column = _get_cosines(image)
    return copy_with_attributes(
        image, image.pixel_array[:, ::-1], ImageOrientationPatient=[*-row, *column]
    )


def rotate_image(image):
    """Return a copy that is stored rotated by 90 degrees, with the matching orientation."""
    row, column = _get_cosines(image)
    return copy_with_attributes(
        image,
        np.rot90(image.pixel_array),
        ImageOrientationPatient=[*column, *-row],
        PixelSpacing=list(image.PixelSpacing)[::-1],
    )


def pad_image(image, value=None):
    """Return a copy with an uneven, undeclared border of `value`, or of the minimum value."""
    pixels = image.pixel_array.astype(np.int16)
    value = pixels.min() if value is None else value
    return copy_with_attributes(image, np.pad(pixels, ((30, 110), (70, 3)), constant_values=value))


def shift_stored_values(image, shift=1000):
    """Return a signed copy with `shift` added to the pixels, and subtracted from the intercept."""
    attributes = {"RescaleIntercept": image.RescaleIntercept - shift}
    if "PixelPaddingValue" in image:
        attributes["PixelPaddingValue"] = image.PixelPaddingValue + shift
    return copy_with_attributes(
        image, image.pixel_array.astype(np.int16) + np.int16(shift), **attributes
    )


def convert_to_monochrome1(image):
    """Return a copy with negated pixels and the Photometric Interpretation MONOCHROME1."""
    return copy_with_attributes(
        image,
        -image.pixel_array.astype(np.int16),
        PixelPaddingValue=None,
        PhotometricInterpretation="MONOCHROME1",
    )


# None of these changes the topogram that is read from an image.
STORAGE_TRANSFORMS = (mirror_image, rotate_image, pad_image, shift_stored_values)


def create_noise_image(image):
    """Return a copy of `image` whose pixels are uniform noise."""
    rng = np.random.default_rng(0)
    return copy_with_attributes(image, rng.integers(0, 999, image.pixel_array.shape, np.int16))


def transcode_image(image, syntax, directory):
    """Return `image` in the transfer syntax `syntax`, with temporary files in `directory`.

    DCMTK encodes where it can, so that the encoder is independent of the product's decoder.
    """
    if syntax not in _DCMTK_ENCODER_COMMANDS:
        image = copy_with_attributes(image)
        image.compress(syntax, generate_instance_uid=False)
        return dcmread(BytesIO(encode_dicom_file(image)))
    output_path = directory / "transcoded.dcm"
    run_dcmtk(
        *_DCMTK_ENCODER_COMMANDS[syntax],
        save_dicom_file(image, directory / "plain.dcm"),
        output_path,
    )
    return dcmread(output_path)


def split_file_meta(file_bytes):
    """Return a DICOM file's preamble with its file meta information, and then its data set."""
    data_set_offset = 144 + int.from_bytes(file_bytes[140:144], "little")
    return file_bytes[:data_set_offset], file_bytes[data_set_offset:]


def strip_file_meta(file_bytes):
    """Return the data set of a DICOM file, without the file meta that each receiver rewrites."""
    _, data_set = split_file_meta(file_bytes)
    return data_set
