"""A localizer gives the same input tensor however it was stored, or an error with the cause."""

import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, get_frame
from scipy import ndimage

from tests.support import images
from tests.support.images import copy_with_attributes, create_topogram, encode_dicom_file
from tests.support.subprocesses import run_dcmtk
from toponode_model.dicom import read_dicom
from toponode_model.enums import View
from toponode_model.errors import ImageError
from toponode_model.manifest import Preprocessing
from toponode_model.phantom.scanner import SCANNERS
from toponode_model.pixels import decoder_process, decoding
from toponode_model.preprocessing import extract_input_tensor, get_rejection_reason
from toponode_model.topogram import read_topogram

PREPROCESSING = Preprocessing(size=299, spacing_mm=1.5)
UPRIGHT_ORIENTATION = [1, 0, 0, 0, 0, -1]
BASE_IMAGE = create_topogram()


def read_input_tensor(image):
    return extract_input_tensor(read_topogram(image), PREPROCESSING)


def read_pixel_digest(image):
    return read_topogram(image).pixel_digest


def assert_same_input_tensor(actual_image, expected_image):
    np.testing.assert_allclose(
        read_input_tensor(actual_image), read_input_tensor(expected_image), atol=1e-5
    )


def create_upright_image():
    """Create a topogram with a large polyp, stored upright with 1 mm pixels and no padding."""
    pixels = read_topogram(
        images.create_phantom_study("large", 1, scanner=SCANNERS[1]).scan_topogram()
    ).pixels
    stored_values = np.rint(pixels * 900 + np.random.default_rng(0).integers(0, 4, pixels.shape))
    return copy_with_attributes(
        create_topogram(),
        stored_values.astype(np.int16),
        ImageOrientationPatient=UPRIGHT_ORIENTATION,
        PixelSpacing=[1, 1],
    )


def modify_compressed_frame(image, modify_frame):
    frame = get_frame(image.PixelData, 0, number_of_frames=1)
    return copy_with_attributes(image, PixelData=encapsulate([modify_frame(frame)]))


@settings(max_examples=40)
@given(
    st.integers(0, 1000),
    st.lists(st.sampled_from(images.STORAGE_TRANSFORMS), min_size=1, max_size=4),
)
def test_input_tensor_is_invariant_under_storage_transforms(number, transforms):
    original = create_topogram("small", number)
    transformed = original
    for transform in transforms:
        transformed = transform(transformed)
    assert_same_input_tensor(transformed, original)


@pytest.mark.parametrize("padding_value", [-32768, -2048, 0, 500, 32767])
def test_read_topogram_trims_padding_of_any_value(padding_value):
    original = create_topogram("large")
    padded = images.pad_image(original, padding_value)
    np.testing.assert_array_equal(read_input_tensor(padded), read_input_tensor(original))


def test_read_topogram_inverts_monochrome1():
    original = create_upright_image()
    assert_same_input_tensor(images.convert_to_monochrome1(original), original)


def test_read_topogram_inverts_negative_rescale_slope():
    original = create_upright_image()
    assert_same_input_tensor(
        copy_with_attributes(original, -original.pixel_array, RescaleSlope=-1), original
    )


def test_read_topogram_applies_modality_lut():
    original = create_upright_image()
    inverting_lut = Dataset()
    inverting_lut.add_new("LUTDescriptor", "US", [2048, 0, 16])
    inverting_lut.add_new("LUTData", "US", list(range(2047, -1, -1)))
    inverted_pixels = (2047 - original.pixel_array).astype(np.uint16)

    inverted = copy_with_attributes(original, inverted_pixels, ModalityLUTSequence=[inverting_lut])

    assert_same_input_tensor(inverted, original)


def test_read_topogram_ignores_burned_in_text_in_padding():
    original = create_upright_image()
    pixels = images.pad_image(original, -2048).pixel_array.copy()
    pixels[5:15, 20:200:3] = 32767
    assert_same_input_tensor(copy_with_attributes(original, pixels), original)


@pytest.mark.parametrize("declared_padding_value", [None, -1500])
def test_normalization_ignores_padding_in_corner(declared_padding_value):
    original = create_upright_image()
    pixels = original.pixel_array.copy()
    pixels[:150, :20] = -1500

    actual = read_input_tensor(
        copy_with_attributes(original, pixels, PixelPaddingValue=declared_padding_value)
    )

    np.testing.assert_allclose(actual[:, 20:], read_input_tensor(original)[:, 20:], atol=0.01)


@pytest.mark.parametrize("degrees", [-20, 10, 100])
def test_read_topogram_corrects_tilt(degrees):
    original = create_upright_image()
    pixels = ndimage.rotate(original.pixel_array, degrees, order=1, cval=-2048, mode="constant")
    cos = np.cos(np.radians(degrees)).round(6)
    sin = np.sin(np.radians(degrees)).round(6)

    tilted = copy_with_attributes(
        original, pixels, ImageOrientationPatient=[cos, 0, -sin, -sin, 0, -cos]
    )

    assert np.abs(read_input_tensor(tilted) - read_input_tensor(original)).mean() < 0.02


def test_read_topogram_puts_left_shoulder_at_top_right():
    pixels = np.random.default_rng(0).integers(0, 9, (300, 300)).astype(np.int16)
    pixels[-60:, :60] += 50  # In this orientation, the left shoulder is at the bottom left.
    image = copy_with_attributes(
        create_upright_image(), pixels, ImageOrientationPatient=[-1, 0, 0, 0, 0, 1]
    )
    assert read_topogram(image).pixels[:60, -60:].mean() > 0.8


def test_polyp_area_is_independent_of_pixel_spacing():
    def count_polyp_pixels(image):
        return (read_input_tensor(image) > 1.3).sum()

    fine = create_upright_image()
    coarse = copy_with_attributes(fine, fine.pixel_array[:, ::2], PixelSpacing=[1, 2])
    assert count_polyp_pixels(coarse) == pytest.approx(count_polyp_pixels(fine), rel=0.15)


@pytest.mark.parametrize(
    ("cosines", "expected_view"),
    [
        ([-1, 0, 0, 0, 0, -1], View.FRONTAL),
        ([0, 1, 0, 0, 0, -1], View.LATERAL),
        ([0, -1, 0, 0, 0, -1], View.LATERAL),
        ([0, 0, -1, 0, 1, 0], View.LATERAL),
        ([0.7071, 0.7071, 0, 0, 0, -1], View.OBLIQUE),
        ([1, 0, 0, 0, 1, 0], View.OBLIQUE),
    ],
)
def test_read_topogram_derives_view_from_orientation(cosines, expected_view):
    assert read_topogram(create_topogram(ImageOrientationPatient=cosines)).view is expected_view


@pytest.mark.parametrize("syntax", images.LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_read_topogram_gives_same_pixels_for_lossless_syntax(syntax, tmp_path):
    original = images.create_phantom_study("small", scanner=SCANNERS[0]).scan_topogram()
    expected = read_topogram(original)

    actual = read_topogram(
        read_dicom(encode_dicom_file(images.transcode_image(original, syntax, tmp_path)))
    )

    assert actual.pixel_digest == expected.pixel_digest
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def truncate_frame(frame):
    return frame[: len(frame) // 2]


def replace_frame_body(frame):
    return frame[:4] + bytes(99) + frame[-4:]


@pytest.mark.parametrize("syntax", images.COMPRESSED_SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("corrupt_frame", [truncate_frame, replace_frame_body])
def test_decoder_recovers_after_rejecting_corrupt_stream(syntax, corrupt_frame, tmp_path):
    image = images.transcode_image(
        images.create_phantom_study(scanner=SCANNERS[0]).scan_topogram(), syntax, tmp_path
    )
    corrupt_image = modify_compressed_frame(image, corrupt_frame)

    with pytest.raises(ImageError, match="cannot be decoded"):
        read_topogram(corrupt_image)

    assert not read_topogram(image).is_blank


@pytest.mark.parametrize("dcmcjpeg_option", ["+ee", "+ep"], ids=["extended", "progressive"])
def test_decoder_matches_dcmtk_for_12_bit_lossy_jpeg(dcmcjpeg_option, tmp_path):
    image = images.create_phantom_study(scanner=SCANNERS[0]).scan_topogram()
    image.set_pixel_data(image.pixel_array, "MONOCHROME2", 12)
    lossy_path = tmp_path / "lossy.dcm"
    decoded_path = tmp_path / "decoded.dcm"
    run_dcmtk(
        "dcmcjpeg",
        dcmcjpeg_option,
        images.save_dicom_file(image, tmp_path / "plain.dcm"),
        lossy_path,
    )
    run_dcmtk("dcmdjpeg", lossy_path, decoded_path)

    assert read_pixel_digest(read_dicom(lossy_path)) == read_pixel_digest(read_dicom(decoded_path))


def test_decoder_reads_private_big_endian_syntax_of_ge():
    image = copy_with_attributes(BASE_IMAGE, PixelData=BASE_IMAGE.pixel_array.byteswap().tobytes())
    image.file_meta.TransferSyntaxUID = "1.2.840.113619.5.2"
    assert read_pixel_digest(image) == read_pixel_digest(BASE_IMAGE)


def test_decoder_ignores_trailing_zero_bytes():
    image = copy_with_attributes(BASE_IMAGE, PixelData=BASE_IMAGE.PixelData + bytes(5000))
    assert read_pixel_digest(image) == read_pixel_digest(BASE_IMAGE)


def test_decoder_supplies_missing_pixel_format_attributes():
    image = copy_with_attributes(
        BASE_IMAGE, SamplesPerPixel=None, BitsStored=None, PhotometricInterpretation=None
    )
    assert read_pixel_digest(image) == read_pixel_digest(BASE_IMAGE)


def test_decoder_rejects_truncated_stream_with_end_marker(tmp_path):
    image = images.transcode_image(create_topogram(), uid.JPEGLosslessSV1, tmp_path)
    image = modify_compressed_frame(
        image, lambda frame: frame[: len(frame) * 9 // 10] + b"\xff\xd9"
    )
    with pytest.raises(ImageError, match="corrupt"):
        read_topogram(image)


def test_decoder_process_is_replaced_after_timeout(tmp_path, monkeypatch):
    # The request must fit into the pipe's buffer, because a stopped process does not read it.
    small_image = copy_with_attributes(BASE_IMAGE, BASE_IMAGE.pixel_array[::8, ::8])
    image = images.transcode_image(small_image, uid.RLELossless, tmp_path)
    read_topogram(image)
    decoding._decoder_process._child.send_signal(signal.SIGSTOP)

    with monkeypatch.context() as patch:
        patch.setattr(decoder_process, "_DECODER_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(ImageError, match="crashed or timed out"):
            read_topogram(image)

    assert not read_topogram(image).is_blank


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"PixelData": None}, "no Pixel Data"),
        ({"PixelData": bytes(100)}, "cannot be decoded"),
        ({"Rows": 200}, "longer than Rows and Columns specify"),
        ({"Rows": 0}, "Rows and Columns"),
        ({"Rows": 65535, "Columns": 65535}, "32,000,000 pixels"),
        ({"NumberOfFrames": 2}, "one grayscale frame"),
        ({"ImageOrientationPatient": None}, "Image Orientation"),
        ({"ImageOrientationPatient": [0] * 6}, "Image Orientation"),
        ({"PixelSpacing": None}, "Pixel Spacing"),
        ({"PixelSpacing": [0, 0]}, "Pixel Spacing"),
    ],
)
def test_read_topogram_error_names_invalid_attribute(attributes, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        read_topogram(create_topogram(**attributes))


@pytest.mark.parametrize(
    ("modify_pixels", "spacing_mm", "expected_reason"),
    [
        (lambda pixels: np.full_like(pixels, 7), 1, "blank"),
        (lambda pixels: pixels[:1, :1], 1, "blank"),
        (lambda pixels: pixels[:150], 1, "too short"),
        (lambda pixels: pixels[:, 200:300], 1, "too narrow"),
        (lambda pixels: pixels[::12, ::12], 12, "too coarse"),
    ],
)
def test_preprocessing_rejects_blank_or_small_image(modify_pixels, spacing_mm, expected_reason):
    image = create_upright_image()
    image = copy_with_attributes(
        image, modify_pixels(image.pixel_array), PixelSpacing=[spacing_mm, spacing_mm]
    )
    assert expected_reason in get_rejection_reason(read_topogram(image), PREPROCESSING)


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    values=st.lists(
        st.sampled_from([-32768, -2048, 0, 1, 2, 900, 32767]), min_size=25, max_size=25
    ),
    padding_value=st.none() | st.just(0),
)
def test_read_topogram_gives_finite_values_for_tiny_image(shape, values, padding_value):
    pixels = np.resize(np.array(values, np.int16), shape)

    result = read_topogram(
        copy_with_attributes(BASE_IMAGE, pixels, PixelPaddingValue=padding_value)
    )

    assert np.isfinite(result.pixels).all()
    assert np.isfinite(result.center).all()
