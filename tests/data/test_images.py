import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from yolo_jax.data.images import decode_image, upright_size
from yolo_jax.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def encode(file_format, orientation=1, mode="RGB"):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).convert(mode).save(buffer, file_format, exif=exif, subsampling=0)
    return buffer.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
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
