"""Encoding the screen as an image that fits a WebSocket frame."""

import struct
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
from msgspec import Meta, Struct

from sandbox.content.images import compress, limits
from sandbox.server.backends import Emit, Image, InvalidParams
from sandbox.server.backends.resources.vm.vnc.frame import PIXEL_BYTES, Frame

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Format = Literal["png", "jpeg"]
Scale = Annotated[float, Meta(ge=0.05, le=4)]
Coordinate = Annotated[int, Meta(ge=0, le=65535)]

_MAX_ENLARGED_SIDE = 4096
#: Bounds memory, as each encoding thread holds a copy of the screen.
_encoders = anyio.CapacityLimiter(4)


class Region(Struct, forbid_unknown_fields=True):
    x: Coordinate
    y: Coordinate
    width: Annotated[int, Meta(ge=1)]
    height: Annotated[int, Meta(ge=1)]


class Screenshot(Image):
    """The image's pixel (i, j) is the screen's (region.x + i / scale, region.y + j / scale)."""

    scale: float
    region: Region


async def take(
    frame: Frame,
    emit: Emit,
    region: Region | None = None,
    scale: float = 1,
    format: Format = "png",
) -> Screenshot:
    """Crop, scale and encode the screen, in a thread."""
    region = region or Region(0, 0, frame.width, frame.height)
    if region.x + region.width > frame.width or region.y + region.height > frame.height:
        raise InvalidParams(
            f"The region goes off the screen, which is {frame.width}x{frame.height}."
        )
    size = max(1, round(region.width * scale)), max(1, round(region.height * scale))
    if scale > 1 and max(size) > _MAX_ENLARGED_SIDE:
        raise InvalidParams(
            f"An image can be enlarged to {_MAX_ENLARGED_SIDE} pixels a side. "
            "Choose a smaller region or scale."
        )
    room, max_side = limits(emit.max_frame, emit.for_model)
    if max(size) > max_side:
        scale = max_side / max(region.width, region.height)
        size = max(1, round(region.width * scale)), max(1, round(region.height * scale))
    image = await anyio.to_thread.run_sync(
        _encode, frame, region, size, format, room, limiter=_encoders
    )
    if (image.width, image.height) != size:
        scale = image.width / region.width
    return Screenshot(image.mime, image.width, image.height, image.data, scale, region)


def _encode(
    frame: Frame, region: Region, size: tuple[int, int], format: Format, room: int
) -> Image:
    import PIL.Image

    start = (region.y * frame.width + region.x) * PIXEL_BYTES
    picture = PIL.Image.frombytes(
        "RGB",
        (region.width, region.height),
        memoryview(frame.pixels)[start:],
        *("raw", "BGRX", frame.width * PIXEL_BYTES),
    )
    if size != picture.size:
        picture = picture.resize(size, PIL.Image.Resampling.HAMMING, reducing_gap=2)
    if format == "png" and len(png := _png(picture)) <= room:
        return Image("image/png", *size, png)
    return compress(picture, room)


def _png(picture: "Picture") -> bytes:
    """Encode a PNG without row filters, which suits windows and text. Pillow would try each."""
    from isal import isal_zlib as zlib  # the same format, several times as fast

    # Each row is led by a zero, for "no filter". Padding each row's end gives all but the first.
    rows = b"\0" + picture.tobytes("raw", "RGB", 3 * picture.width + 1)
    chunks = (
        b"IHDR" + struct.pack(">II5B", *picture.size, 8, 2, 0, 0, 0),  # 8 bits each of RGB
        b"IDAT" + zlib.compress(memoryview(rows)[:-1], 1),
        b"IEND",
    )
    framed = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
