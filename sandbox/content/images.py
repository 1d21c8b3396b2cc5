"""Making a picture fit a frame. Image files are decoded in worker processes only."""

import importlib
import io
import math
from typing import TYPE_CHECKING

from sandbox.content.image_headers import read_header
from sandbox.workers import run_in_worker
from schemas.content import Image
from schemas.errors import OverLimit, ToolError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 80_000_000
#: The longest side of any picture. No model API takes more.
MAX_SIDE = 8000
#: What Anthropic's API takes of each picture once a conversation has over 20: 5 MB, as base64.
MODEL_MAX_SIDE, _MODEL_MAX_BYTES = 2000, 3_750_000
#: Left free for the JSON around the content: the envelope, the call's id and a few short fields.
ENVELOPE_BYTES = 16 * 1024

_PASSED_AS_THEY_ARE = ("PNG", "JPEG", "GIF", "WEBP")
_READABLE = (*_PASSED_AS_THEY_ARE, "BMP", "TIFF")
_JPEG_QUALITIES = (85, 60)
_TIMEOUT = 60


def room_in(frame_bytes: int) -> int:
    """How many bytes of pictures fit, as base64, in so many bytes of a frame."""
    return (frame_bytes - ENVELOPE_BYTES) * 3 // 4


def limits(max_frame: int, for_model: bool) -> tuple[int, int]:
    """The most bytes that one picture may have, and the most pixels on a side."""
    if for_model:
        return min(room_in(max_frame), _MODEL_MAX_BYTES), MODEL_MAX_SIDE
    return room_in(max_frame), MAX_SIDE


async def fit_image(data: bytes, max_frame: int, for_model: bool = False) -> Image:
    """Return the content of an image file, which may be untrusted, as an Image that fits a frame.

    A PNG, JPEG, GIF or WebP that fits keeps its bytes. Any other loses quality first and pixels
    last. Raises ToolError if it is no picture, and OverLimit past MAX_PIXELS or the memory
    that a worker may have.
    """
    return await _fit_in(data, *limits(max_frame, for_model))


async def fit_together(images: list[Image], max_frame: int) -> list[Image]:
    """Shrink the largest of some images until all fit one frame. The order is kept."""
    fitted = list(images)
    room = room_in(max_frame)
    smallest_first = sorted(range(len(images)), key=lambda index: len(images[index].data))
    for done, index in enumerate(smallest_first):
        share = room // (len(images) - done)
        if len(images[index].data) > share:
            fitted[index] = await _fit_in(images[index].data, share, MAX_SIDE)
        room -= len(fitted[index].data)
    return fitted


def compress(picture: "Picture", room: int, max_side: int = MAX_SIDE) -> Image:
    """Encode as a JPEG of at most `room` bytes, at full size if it can be.

    This blocks, and may close the picture.
    """
    picture = _on_white(picture)
    scale = min(1.0, max_side / max(picture.size))
    while True:
        size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
        scaled = picture if size == picture.size else picture.resize(size, reducing_gap=2)
        for quality in _JPEG_QUALITIES:
            file = io.BytesIO()
            scaled.save(file, "JPEG", quality=quality, comment=b"")
            if len(data := file.getvalue()) <= room:
                return Image("image/jpeg", *size, data)
        if size == (1, 1):
            raise OverLimit("The frame has no room for the image. Connect with ?max_frame=BYTES.")
        scale *= 0.9 * math.sqrt(max(room, 0) / len(data))


async def _fit_in(data: bytes, room: int, max_side: int) -> Image:
    header = read_header(data) if len(data) <= room else None
    if header and max(header.width, header.height) <= max_side:
        return Image(header.mime, header.width, header.height, data)
    image = await run_in_worker(
        _fit,
        data,
        room,
        max_side,
        returns=Image,
        max_bytes=max(room, 0) + 100,
        timeout=_TIMEOUT,
        doing="Decoding the image",
        preload=_preload,
    )
    if image.mime not in [f"image/{kind.lower()}" for kind in _PASSED_AS_THEY_ARE]:
        raise ToolError("The image is damaged.")
    return image


def _preload() -> None:
    plugins = [
        f"{kind}ImagePlugin" for kind in ("Bmp", "Gif", "Jpeg", "Mpo", "Png", "Tiff", "WebP")
    ]
    for name in "ImageColor", "ImageMath", "ImageOps", *plugins:
        importlib.import_module(f"PIL.{name}")
    importlib.import_module("PIL.Image").preinit()


def _fit(data: bytes, room: int, max_side: int) -> Image:
    """Fit an image, in a worker. Decoders' errors aren't caught: they may mean a lack of memory."""
    import PIL.Image
    import PIL.ImageOps

    too_large = OverLimit(f"The image is over the limit of {MAX_PIXELS:,} pixels.")
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_READABLE) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            kind = "JPEG" if picture.format == "MPO" else str(picture.format)  # a phone's JPEG
            if kind in _PASSED_AS_THEY_ARE and len(data) <= room and max(picture.size) <= max_side:
                return Image(f"image/{kind.lower()}", *picture.size, data)
            PIL.ImageOps.exif_transpose(picture, in_place=True)
            return compress(picture, room, max_side)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise ToolError(f"The image is damaged, or is none of {', '.join(_READABLE)}.") from None


def _on_white(picture: "Picture") -> "Picture":
    """Convert to what JPEG can hold. Dropping alpha instead would leave black text on black."""
    import PIL.Image

    if picture.mode.startswith("I;16"):  # a plain conversion clips it to white
        picture = picture.convert("I").point(lambda level: level / 256).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
    if picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    page = PIL.Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    picture.close()  # its pixels are freed before scaling needs room
    return page
