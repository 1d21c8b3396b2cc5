"""What a checkpoint holds of a session beside its files, and the stored form of that.

Users keep named checkpoints. A change to these types, or to what a built-in backend's `checkpoint`
returns, needs a new FORMAT unless the old form still reads.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sandbox.boxes.options import BoxOptions
from schemas.errors import ToolError

FORMAT = 1


class SavedResource(Struct, frozen=True):
    """One resource: the options that it was opened with, and what its `checkpoint` returned."""

    options: dict[str, Any]
    #: As MessagePack. It is empty if there is none, or if it is in the attachment.
    state: bytes = b""
    #: A large state's SHA-256, which is the name of its file among the checkpoint's attachments.
    attachment: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")] | None = None


class _Versioned(Struct, frozen=True):
    format: int


class SavedSession(_Versioned, frozen=True):
    box_options: BoxOptions
    resources: dict[str, SavedResource]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, stored: bytes) -> "SavedSession":
        try:
            if (version := msgspec.msgpack.decode(stored, type=_Versioned).format) == FORMAT:
                return msgspec.msgpack.decode(stored, type=cls)
        except msgspec.DecodeError as error:
            raise ToolError(f"The checkpoint's saved state is damaged: {error}.") from None
        raise ToolError(
            f"The checkpoint's state is stored in format {version}, and this release of Towline "
            f"reads format {FORMAT}. Upgrade Towline."
        )
