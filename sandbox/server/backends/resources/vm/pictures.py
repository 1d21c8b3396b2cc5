"""From a frame's pixels to an image that fits a WebSocket frame."""

import io
from typing import Annotated, Literal

import anyio
from msgspec import Meta, Struct

from sandbox.images import compress, room_in
from sandbox.server.backends.resources.vm.vnc.frame import PIXEL_BYTES, Frame
from schemas.content import Image
from schemas.errors import InvalidParams

Format = Literal["png", "jpeg"]
Scale = Annotated[float, Meta(ge=0.05, le=4)]
Coordinate = Annotated[int, Meta(ge=0, le=65535)]

_MAX_ENLARGED_SIDE = 4096
#: Each holds a copy of the screen.
_encoders = anyio.CapacityLimiter(4)


class Region(Struct, forbid_unknown_fields=True):
    """A rectangle of the screen, by its top left corner and its size."""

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
    max_frame: int,
    region: Region | None = None,
    scale: float = 1,
    format: Format = "png",
) -> Screenshot:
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
    image = await anyio.to_thread.run_sync(
        _encode, frame, region, size, format, room_in(max_frame), limiter=_encoders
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
    if format == "png":
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1)
        if file.tell() <= room:
            return Image("image/png", *size, file.getvalue())
    return compress(picture, room)
