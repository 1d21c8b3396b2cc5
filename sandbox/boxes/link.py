"""Many channels over the one stream to a supervisor."""

import itertools
import marshal
from functools import partial
from typing import Any

import anyio
from anyio.abc import ByteStream

from sandbox.boxes.channel import Channel
from sandbox.boxes.errors import BoxLost
from sandbox.boxes.supervisor import wire
from sandbox.change import Change

_STREAM_ERRORS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Link:
    """Writes are queued, so that a cancelled caller can't leave half a frame on the stream.

    The queue stays short because each channel's window bounds what it may add.
    """

    def __init__(self, stream: ByteStream, greeting: bytes = b"") -> None:
        #: Why the link has ended, once it has.
        self.loss: str | None = None
        self._stream = stream
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._outbox = [greeting]
        self._posted = Change()

    def open(self, service: str, arguments: dict[str, Any]) -> Channel:
        if self.loss:
            raise BoxLost(self.loss)
        request = marshal.dumps((service, arguments), 4)
        number = next(self._numbers) & 0xFFFFFFFF
        channel = Channel(partial(self._post, number), partial(self._channels.pop, number, None))
        self._channels[number] = channel
        self._post(number, wire.OPEN, request)
        return channel

    async def run(self) -> None:
        """Carry frames until the stream ends or misbehaves. Then every open channel fails."""
        loss = "it was destroyed"
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._write_frames)
                loss = await self._read_frames()
                tasks.cancel_scope.cancel()
        finally:
            self.loss = loss
            for channel in list(self._channels.values()):
                channel.abort(BoxLost(loss))

    async def _read_frames(self) -> str:
        parser = wire.Parser(wire.MAX_PAYLOAD)
        try:
            while True:
                for number, kind, payload in parser.feed(await self._stream.receive(wire.WINDOW)):
                    # A channel that we closed may still have frames on their way.
                    if channel := self._channels.get(number):
                        channel.deliver(kind, payload)
        except _STREAM_ERRORS:
            return "its supervisor has gone"
        except BoxLost as error:
            return error.cause
        except ValueError as error:
            return f"its supervisor sent {error}"

    async def _write_frames(self) -> None:
        while True:
            while data := b"".join(self._outbox):
                self._outbox.clear()
                try:
                    await self._stream.send(data)
                except _STREAM_ERRORS:
                    return  # the reader meets the end too, after the box's last words
            await self._posted.wait()

    def _post(self, number: int, kind: int, payload: bytes) -> None:
        self._outbox += wire.header(number, kind, len(payload)), payload
        self._posted.announce()
