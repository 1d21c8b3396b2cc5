"""Values that several tools return."""

from msgspec import Struct


class Image(Struct):
    """A picture. `data` is base64 on the wire."""

    mime: str
    width: int
    height: int
    data: bytes
