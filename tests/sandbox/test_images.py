import io
import random

import msgspec
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.content.image_headers import read_header
from sandbox.content.images import ENVELOPE_BYTES, fit_image, fit_together
from schemas.errors import OverLimit, ToolError

FRAME = 2**20


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def noise(width, height):
    return PIL.Image.frombytes(
        "RGB", (width, height), random.Random(0).randbytes(width * height * 3)
    )


def opened(image):
    picture = PIL.Image.open(io.BytesIO(image.data))
    assert (picture.get_format_mimetype(), *picture.size) == (image.mime, image.width, image.height)
    return picture


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
async def test_a_picture_that_fits_keeps_its_bytes(kind):
    data = saved(noise(30, 20), kind)
    image = await fit_image(data, FRAME)
    assert (image.data, opened(image).size) == (data, (30, 20))


async def test_quality_goes_before_pixels():
    image = await fit_image(saved(noise(1280, 720)), FRAME)
    assert opened(image).size == (1280, 720)
    assert len(msgspec.json.encode(image)) < FRAME


async def test_pixels_go_last_and_the_shape_stays():
    image = await fit_image(saved(noise(3000, 1500), "BMP"), FRAME)
    assert opened(image).width < 3000
    assert image.width / image.height == pytest.approx(2, abs=0.01)
    assert len(msgspec.json.encode(image)) < FRAME


@pytest.mark.parametrize(
    ("mode", "colour", "grey"), [("RGBA", (0, 0, 0, 0), 255), ("I;16", 0x8000, 128), ("1", 0, 0)]
)
async def test_other_modes_look_as_they_did(mode, colour, grey):
    image = await fit_image(saved(PIL.Image.new(mode, (8, 8), colour), "TIFF"), FRAME)
    assert opened(image).convert("L").getpixel((4, 4)) == pytest.approx(grey, abs=2)


async def test_a_photo_stays_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Orientation: turned a quarter
    image = await fit_image(saved(noise(400, 200), "JPEG", exif=exif), 40_000)
    assert image.height > image.width


async def test_several_share_a_frame_and_small_ones_are_spared():
    large = await fit_image(saved(noise(500, 500)), FRAME)
    small = await fit_image(saved(noise(9, 9)), FRAME)
    images = await fit_together([large, small, *[large] * 8], FRAME)
    assert (len(images), images[1]) == (10, small)
    assert len(msgspec.json.encode(images)) < FRAME


@pytest.mark.parametrize("data", [b"", b"text", saved(noise(900, 900))[:2_000_000]], ids=len)
async def test_what_is_no_picture_is_refused(data):
    with pytest.raises(ToolError, match="damaged"):
        await fit_image(data, FRAME)


async def test_too_many_pixels_are_refused():
    with pytest.raises(OverLimit, match="pixels"):
        await fit_image(saved(PIL.Image.new("1", (9000, 9000))), FRAME)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
async def test_a_worker_has_all_that_each_format_needs(kind, mode):
    picture = noise(300, 200).convert("RGB" if (kind, mode) == ("JPEG", "P") else mode)
    options = {"compression": "tiff_lzw"} if kind == "TIFF" else {}
    image = await fit_image(saved(picture, kind, **options), ENVELOPE_BYTES + 8000)
    assert opened(image).format == "JPEG"


@given(st.sampled_from(["PNG", "JPEG"]), st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_a_header_gives_the_size(kind, width, height, progressive):
    data = saved(PIL.Image.new("L", (width, height)), kind, progressive=progressive)
    assert read_header(data) == (f"image/{kind.lower()}", width, height)


@given(st.sampled_from(["PNG", "JPEG"]), st.integers(0, 200), st.binary(max_size=40))
def test_a_damaged_header_raises_nothing(kind, length, rest):
    header = read_header(saved(noise(3, 2), kind)[:length] + rest)
    assert header is None or (header.width > 0 and header.height > 0)
