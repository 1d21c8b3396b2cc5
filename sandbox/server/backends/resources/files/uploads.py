"""A session's unfinished uploads. Each is a draft in the box, kept while its channel is open."""

import errno
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio

from sandbox.boxes.errors import BoxError
from sandbox.boxes.link import Channel
from sandbox.context import Connection
from sandbox.server.backends import Box, InvalidParams, OverLimit, TimedOut, ToolError

#: Each holds a descriptor of the box's supervisor.
MAX_UNFINISHED = 128


class Upload(NamedTuple):
    """What the pieces of one upload have in common."""

    connection: Connection
    path: str
    size: int
    id: str | None


@dataclass(eq=False)
class _Draft:
    channel: Channel
    #: Drops it. The connection calls this when it closes.
    drop: partial[None]
    received: int = 0


class Uploads:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._drafts: dict[Upload, _Draft] = {}

    async def add(
        self, box: Box, upload: Upload, offset: int, data: bytes, mode: int | None
    ) -> str:
        """Take a piece, and return the file's absolute path. The last piece replaces the file.

        A piece that is out of place changes nothing. Any other failure drops the upload.
        """
        end = offset + len(data)
        if end > upload.size:
            raise InvalidParams(f"This piece ends at byte {end}, and `size` is {upload.size}.")
        if len(data) == upload.size:
            self.drop(upload)
            return await _write_whole(box, upload.path, data, mode)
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
            with box.naming_limits():
                path = await _send_piece(draft.channel, offset, data, is_last=end == upload.size)
        except BaseException as error:
            self.drop(upload)
            if isinstance(error, BoxError) and error.errno == errno.ETIMEDOUT:
                raise TimedOut(f"{error}, so the upload was dropped. Start again.") from None
            raise
        draft.received = max(draft.received, end)
        if end == upload.size:
            self.drop(upload)
        return path

    def drop(self, upload: Upload) -> None:
        """Forget an upload, and free its draft if it has one."""
        if draft := self._drafts.pop(upload, None):
            upload.connection.on_close.discard(draft.drop)
            draft.channel.close()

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
        channel = await box.open(
            "storage.write_pieces",
            path=upload.path,
            size=upload.size,
            mode=mode,
            timeout=self._timeout,
        )
        draft = self._drafts[upload] = _Draft(channel, partial(self.drop, upload))
        upload.connection.on_close.add(draft.drop)
        return draft


async def _send_piece(channel: Channel, offset: int, data: bytes, *, is_last: bool) -> str:
    with suppress(anyio.BrokenResourceError):  # the answer says why
        await channel.tell((offset, len(data)))
        await channel.send(data)
    return await (channel.result(str) if is_last else channel.message(str))


async def _write_whole(box: Box, path: str, data: bytes, mode: int | None) -> str:
    with box.naming_limits(), await box.open("storage.write", path=path, mode=mode) as channel:
        with suppress(anyio.BrokenResourceError):  # the result says why
            await channel.send(data)
            await channel.send_eof()
        return await channel.result(str)
