"""A command's output as a result gives it: readable, and saved in the box if it has to be cut."""

from collections import deque
from contextlib import suppress

import anyio

from sandbox.boxes.box import Box
from sandbox.content.in_box import escapes, saved_output
from sandbox.content.text import Output, omission
from sandbox.context import Emit
from schemas.errors import ToolError

#: Of longer output, half of this is kept from its start and half from its end.
KEPT_CHARS = 1_000_000
#: Small writes are joined into blocks of this size. More than one block is resolved in a thread.
_BLOCK_CHARS = 32 * 1024


class CommandOutput(Output):
    """A stream that is emitted exactly, and kept without colour codes and redrawn lines.

    Its text is ready after `finish`. Until then nothing looks at most of it, so it costs little.

    Args:
        raw: Keep the text as it is, too.
    """

    def __init__(self, type: str, emit: Emit | None, limit: int, raw: bool = False) -> None:
        super().__init__(type, emit, limit)
        self._raw = raw
        self._first: list[str] = []
        self._last: deque[str] = deque()
        self._block = ""
        #: The first character of the line that the next block continues, if it has begun.
        self._line_start = ""
        self._first_chars = self._last_chars = self._dropped = 0

    def add(self, text: str) -> None:
        self._block += text
        if len(self._block) < _BLOCK_CHARS:
            return
        block, self._block = self._block, ""
        if not self._raw:
            start, last_line = self._line_start or block[0], block.rfind("\n") + 1
            self._line_start = block[last_line : last_line + 1] if last_line else start
            block = escapes.drop_redraws(block, start)
        if self._first_chars < KEPT_CHARS // 2:
            self._first.append(block)
            self._first_chars += len(block)
            return
        self._last.append(block)
        self._last_chars += len(block)
        while self._last_chars - len(self._last[0]) >= KEPT_CHARS // 2:
            oldest = len(self._last.popleft())
            self._last_chars -= oldest
            self._dropped += oldest

    async def finish(self, box: Box) -> None:
        """End the stream, and make the result's text."""
        await self.write(b"", final=True)
        first, last = "".join(self._first), "".join(self._last) + self._block
        if self._dropped:
            first, last = await self._resolve(first), await self._resolve(last)
        else:
            first, last = await self._resolve(first + last), ""
        super().add(first)
        super().add(last)
        self._length += self._dropped
        if self.truncated:
            whole = first + omission(self._dropped) + last if self._dropped else first
            if path := await self._save(box, whole.encode()):
                self._advice = f"; {'more' if self._dropped else 'all'} of it is in {path}"

    async def _save(self, box: Box, data: bytes) -> str | None:
        with (
            suppress(ToolError),  # a full disk or a lost box must not cost the result too
            await box.open(saved_output.save, self._type, len(data)) as channel,
        ):
            with suppress(anyio.BrokenResourceError):  # it has no room
                await channel.send(data)
                await channel.send_eof()
            return await channel.result()
        return None

    async def _resolve(self, text: str) -> str:
        if self._raw or not escapes.has_controls(text):
            return text
        if len(text) > _BLOCK_CHARS:
            return await anyio.to_thread.run_sync(escapes.resolve, text)
        return escapes.resolve(text)
