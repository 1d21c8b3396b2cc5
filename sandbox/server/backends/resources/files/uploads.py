"""A session's unfinished uploads. Each is a draft in the box, kept while its channel is open."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio

from sandbox.server.backends import (
    Box,
    Channel,
    Connection,
    InvalidParams,
    OverLimit,
    ToolError,
)
from sandbox.server.backends.resources.files.in_box.upload import write_pieces

#: Each holds a descriptor of the box's supervisor.
MAX_UNFINISHED = 128
#: The clients' pieces fit in this, so the box writes one while the gateway decodes the next.
_WINDOW = 1280 * 1024


class Upload(NamedTuple):
    """What the pieces of one upload have in common."""

    connection: Connection
    path: str
    size: int
    id: str | None


@dataclass(eq=False)
class _Draft:
    channel: Channel[str]
    #: Drops it. The connection calls this when it closes.
    drop: partial[None]
    received: int = 0


class _Finished(NamedTuple):
    path: str
    #: Its offset and digest.
    last_piece: tuple[int, bytes]


class Uploads:
    """Gathers the pieces of a session's uploads."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._drafts: dict[Upload, _Draft] = {}
        #: The latest few, for a client that missed the last piece's answer and sends it again.
        self._finished: dict[Upload, _Finished] = {}

    async def add(
        self, box: Box, upload: Upload, offset: int, data: bytes, mode: int | None
    ) -> str:
        """Take a piece, and return the file's absolute path. The last piece replaces the file.

        A piece that is out of place changes nothing. Any other failure drops the upload.
        """
        end = offset + len(data)
        if end > upload.size:
            raise InvalidParams(f"This piece ends at byte {end}, and `size` is {upload.size}.")
        if not offset:
            self._finished.pop(upload, None)
        if finished := self._finished.get(upload):
            if finished.last_piece == (offset, _digest(data)):
                return finished.path
            del self._finished[upload]  # this is another upload, whose last piece must fail too
            raise ToolError(
                f"The upload to {finished.path} has finished, and this piece changed nothing. "
                "To send the file again, start at `offset` 0."
            )
        if len(data) == upload.size:
            self.drop(upload)
            return await box.write_file(upload.path, data, mode=mode)
        draft = self._drafts.get(upload)
        if not offset and (not draft or draft.channel.ended):
            draft = await self._start(box, upload, mode)
        if not draft:
            raise ToolError(
                f"This socket has no unfinished upload to {upload.path} with this `size` and "
                "`id`. It may have failed. Start again at `offset` 0."
            )
        if offset > draft.received and not draft.channel.ended:
            raise ToolError(
                f"{draft.received} bytes have come, so the next `offset` is {draft.received}."
            )
        try:
            path = await _send_piece(draft.channel, offset, data, is_last=end == upload.size)
        except anyio.ClosedResourceError:
            raise ToolError(f"The upload to {upload.path} was dropped meanwhile.") from None
        except BaseException:
            self.drop(upload)
            raise
        draft.received = max(draft.received, end)
        if end == upload.size:
            self.drop(upload)
            self._finished[upload] = _Finished(path, (offset, _digest(data)))
            if len(self._finished) > MAX_UNFINISHED:
                del self._finished[next(iter(self._finished))]
        return path

    def drop(self, upload: Upload) -> None:
        """Forget an upload, and free its draft if it has one."""
        if draft := self._drafts.pop(upload, None):
            upload.connection.on_close.discard(draft.drop)
            draft.channel.close()

    @property
    def unfinished_paths(self) -> list[str]:
        return [upload.path for upload, draft in self._drafts.items() if not draft.channel.ended]

    def close(self) -> None:
        for upload in list(self._drafts):
            self.drop(upload)

    async def _start(self, box: Box, upload: Upload, mode: int | None) -> _Draft:
        for other, draft in list(self._drafts.items()):
            if draft.channel.ended:  # it timed out
                self.drop(other)
        if len(self._drafts) >= MAX_UNFINISHED:
            raise OverLimit(
                f"A session may have {MAX_UNFINISHED} unfinished uploads. Finish or cancel one."
            )
        channel = await box.open(write_pieces, upload.path, upload.size, mode, self._timeout)
        channel.widen(_WINDOW)
        draft = self._drafts[upload] = _Draft(channel, partial(self.drop, upload))
        upload.connection.on_close.add(draft.drop)
        return draft


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


async def _send_piece(channel: Channel[str], offset: int, data: bytes, *, is_last: bool) -> str:
    with suppress(anyio.BrokenResourceError):  # the answer says why
        await channel.tell((offset, len(data)))
        await channel.send(data)
    return await (channel.result() if is_last else channel.message(str))
