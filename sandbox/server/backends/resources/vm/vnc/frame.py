"""The screen's pixels at one moment."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from sandbox.server.backends.resources.vm.errors import ProtocolError

PIXEL_BYTES = 4  # blue, green, red and one unused: as X keeps them
MAX_PIXELS = 4096 * 4096


class Patch(NamedTuple):
    """A rectangle of new pixels."""

    x: int
    y: int
    width: int
    height: int
    pixels: bytearray


@dataclass(frozen=True, eq=False)
class Frame:
    """An immutable copy of the screen, so a thread may encode one while the next is being made."""

    width: int
    height: int
    pixels: bytearray

    @classmethod
    def blank(cls, width: int, height: int) -> Self:
        if not 0 < width * height <= MAX_PIXELS:
            raise ProtocolError(
                f"a screen of {width}x{height}, where the limit is {MAX_PIXELS} pixels"
            )
        return cls(width, height, bytearray(width * height * PIXEL_BYTES))

    def patched(self, patches: list[Patch]) -> "Frame":
        """Return a frame with the patches applied, or this same one if they change nothing."""
        pixels = self.pixels
        for x, y, width, height, new in patches:
            start = (y * self.width + x) * PIXEL_BYTES
            run = width * PIXEL_BYTES * (height if width == self.width else 1)
            source = memoryview(new)
            for offset in range(0, len(new), run):
                row = source[offset : offset + run]
                if pixels is self.pixels and not pixels.startswith(row, start):
                    pixels = pixels.copy()
                if pixels is not self.pixels:
                    memoryview(pixels)[start : start + run] = row
                start += self.width * PIXEL_BYTES
        return self if pixels is self.pixels else Frame(self.width, self.height, pixels)
