"""Image files, as cameras and screenshot tools save them."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from ropeway.core.errors import InvalidRequestError
from ropeway.models.vision.decoding import count_pixels, decode
from tests.support.random_vision import picture, saved

RED, WHITE, GREY = (200, 30, 30), (255, 255, 255), (128, 128, 128)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def on_its_side(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(halves("RGB", RED, WHITE).rotate(90, expand=True), format, exif=exif)


def with_palette(format):
    image = halves("P", 1, 0)
    image.putpalette([0, 0, 0, *RED])
    return saved(image, format, transparency=0)


def animated(format):
    later = [halves("RGB", GREY, GREY)]
    return saved(halves("RGB", RED, WHITE), format, save_all=True, append_images=later)


FILES = {
    "turned-jpeg": (lambda: on_its_side("JPEG"), RED),
    "turned-png": (lambda: on_its_side("PNG"), RED),
    "turned-webp": (lambda: on_its_side("WEBP"), RED),
    "palette-png": (lambda: with_palette("PNG"), RED),
    "palette-gif": (lambda: with_palette("GIF"), RED),
    "animated-gif": (lambda: animated("GIF"), RED),
    "animated-webp": (lambda: animated("WEBP"), RED),
    "camera-mpo": (lambda: animated("MPO"), RED),
    "alpha-png": (lambda: saved(halves("RGBA", RED, (0, 0, 0, 0))), RED),
    "alpha-webp": (lambda: saved(halves("RGBA", RED, (0, 0, 0, 0)), "WEBP"), RED),
    "keyed-png": (lambda: saved(halves("RGB", RED, (0, 0, 0)), transparency=(0, 0, 0)), RED),
    "grey-alpha": (lambda: saved(halves("LA", (0, 127), (0, 0))), GREY),
    "grey-jpeg": (lambda: saved(halves("L", 128, 255), "JPEG", progressive=True), GREY),
    "grey-16-bit": (lambda: saved(halves("I;16", 128 * 257, 65535)), GREY),
    "one-bit": (lambda: saved(halves("1", 0, 1)), (0, 0, 0)),
    "cmyk": (lambda: saved(halves("RGB", RED, WHITE).convert("CMYK"), "JPEG"), RED),
}


@pytest.mark.parametrize("case", FILES)
def test_a_file_gives_the_pixels_that_a_person_sees(case):
    make, left = FILES[case]
    pixels = np.asarray(decode(make(), "part"))
    assert pixels.shape == (16, 32, 3)
    np.testing.assert_allclose(pixels[8, [4, 28]], [left, WHITE], atol=6)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(picture(5, 3), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(file)))
    np.testing.assert_array_equal(decode(file, "part"), expected)


def test_a_tag_of_an_odd_type_does_not_spoil_a_photo():
    orientation, text_for_resolution = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, text_for_resolution))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode(saved(picture(5, 3), "JPEG", exif=exif), "part").size == (3, 5)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused_by_name(format):
    file = saved(Image.effect_mandelbrot((64, 64), (-2, -2, 2, 2), 99), format)
    for size in (0, 20, len(file) * 3 // 4):
        with pytest.raises(InvalidRequestError, match=r"`part` is (a damaged|not a PNG)"):
            decode(file[:size], "part")


def test_other_formats_are_refused():
    with pytest.raises(InvalidRequestError, match="not a PNG, JPEG, WebP or GIF"):
        count_pixels(saved(halves("L", 0, 0), "TIFF"), "part")


@pytest.mark.parametrize("size", [(8001, 8000), (40_000, 1), (30_000, 30_000)])
def test_size_is_checked_from_the_header(size):
    file = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    file = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(InvalidRequestError, match="pixels, and the most is 64 million"):
        count_pixels(file, "part")
