import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from yolo_jax.data.fitting import letterbox
from yolo_jax.data.images import decode_image, decode_shrunk, read_picture, upright_boxes, upright_size
from yolo_jax.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def oddities(encoded):
    picture = read_picture(encoded, "a")
    return [*picture.warnings, *picture.oddities]


def encode(file_format, orientation=1, mode="RGB"):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).convert(mode).save(buffer, file_format, exif=exif, subsampling="4:4:4", lossless=True)
    return buffer.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright(file_format, orientation):
    encoded = encode(file_format, orientation)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))), int)
    np.testing.assert_allclose(decode_image(encoded, "a"), expected, atol=2)
    assert upright_size(encoded, "a") == expected.shape[:2]


def test_labels_made_on_the_stored_pixels_get_those():
    np.testing.assert_array_equal(decode_image(encode("PNG", 6), "a", (6, 10)), PIXELS)
    np.testing.assert_array_equal(decode_image(encode("PNG", 6), "a", (10, 6)), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_every_mode_becomes_rgb(mode):
    expected = Image.fromarray(PIXELS).convert(mode).convert("RGB")
    np.testing.assert_array_equal(decode_image(encode("PNG", mode=mode), "a"), expected)


@pytest.mark.parametrize("read", [decode_image, upright_size])
@pytest.mark.parametrize("encoded", [b"", b"<html>"])
def test_other_bytes_are_refused_by_name(read, encoded):
    with pytest.raises(UserError, match=r"a\.jpg: not a readable image"):
        read(encoded, "a.jpg")


@pytest.mark.parametrize("orientation", range(5, 9))
def test_boxes_turn_with_the_image(orientation):
    encoded = encode("PNG", orientation)
    [box] = upright_boxes(np.array([[0.1, 0.5, 0.3, 1]]), encoded) * [6, 10, 6, 10]
    x1, y1, x2, y2 = box.round().astype(int)
    assert sorted(decode_image(encoded, "a")[y1:y2, x1:x2].flat) == sorted(PIXELS[3:, 1:3].flat)


KINDS = {
    "bmp": (encode("BMP"), None),
    "cmyk tiff": (encode("TIFF", mode="CMYK"), "CMYK"),
    "cmyk jpeg": (encode("JPEG", mode="CMYK"), "CMYK"),
    "16-bit png": (cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes(), "16-bit"),
    "16-bit tiff": (cv2.imencode(".tiff", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes(), "16-bit"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_file(kind):
    encoded, oddity = KINDS[kind]
    expected = Image.open(io.BytesIO(encoded)).convert("RGB") if "jpeg" in kind else PIXELS
    np.testing.assert_allclose(decode_image(encoded, "a").astype(int), expected, atol=2)
    assert [each.split()[0] for each in oddities(encoded)] == [oddity] * bool(oddity)


def test_a_jpeg_with_no_end_marker_or_with_more_after_it():
    whole = encode("JPEG")
    for encoded, count in ((whole[:-2], 1), (whole + b"a camera's notes", 0)):
        np.testing.assert_array_equal(decode_image(encoded, "a"), decode_image(whole, "a"))
        assert len(oddities(encoded)) == count


@pytest.mark.parametrize("shape", [(1, 40_000), (40_000, 1), (9_000, 12_000)])
def test_thin_and_large_images_fit(shape):
    encoded = cv2.imencode(".png", np.full(shape, 7, np.uint8))[1].tobytes()
    pixels, placement = letterbox(decode_image(encoded, "a"), (64, 64))
    assert upright_size(encoded, "a") == shape == placement.original[::-1] and (pixels == 7).any()


def test_too_many_pixels_are_refused_from_the_header():
    header = b"IHDR" + struct.pack(">II", 25_000, 25_000) + encode("PNG")[24:29]
    with pytest.raises(UserError, match="25000 × 25000 is past the limit of 400,000,000 pixels"):
        decode_image(encode("PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode("PNG")[33:], "a")


@pytest.mark.parametrize("file_format", ["JPEG", "AVIF"])
def test_the_header_and_the_decoder_agree_where_opencv_turns_nothing(file_format):
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    encoded = buffer.getvalue() if file_format == "JPEG" else encode("AVIF", 6)
    assert upright_size(encoded, "a") == decode_image(encoded, "a").shape[:2]


@pytest.mark.parametrize(("shape", "factor"), [((240, 320), 4), ((240, 322), 2), ((241, 320), 1), ((90, 320), 1)])
@pytest.mark.parametrize("labelled_on_stored", [False, True])
def test_a_large_jpeg_is_shrunk_only_by_what_divides_its_sides(shape, factor, labelled_on_stored):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).resize(shape[::-1]).save(buffer, "JPEG", exif=exif, quality=95)
    encoded, size = buffer.getvalue(), shape if labelled_on_stored else None
    shrunk, used = decode_shrunk(encoded, "a", size, 24)
    expected = Image.fromarray(decode_image(encoded, "a", size)).reduce(factor)
    assert used == factor and np.abs(shrunk - np.array(expected, int)).mean() < 2
