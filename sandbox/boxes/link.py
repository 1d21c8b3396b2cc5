"""Many channels over the one stream to a supervisor."""

import itertools
import marshal
from collections.abc import Callable
from functools import partial
from socket import socket
from typing import Any, cast

from anyio.abc import ByteStream

from sandbox.boxes.carriers import SocketCarrier, StreamCarrier
from sandbox.boxes.channel import Channel
from sandbox.boxes.errors import BoxLost
from sandbox.boxes.supervisor import wire


class Link:
    """The gateway's end of a box's stream.

    Args:
        greeting: The first bytes to send.
        explain_end: Says why the stream has ended, if the provider knows.
    """

    def __init__(
        self,
        stream: ByteStream | socket,
        greeting: bytes = b"",
        explain_end: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._explain_end = explain_end
        #: Why the link has ended, once it has.
        self.loss: str | None = None
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._parser = wire.Parser(wire.MAX_PAYLOAD)
        self._carrier = (
            SocketCarrier(stream, self._deliver)
            if isinstance(stream, socket)
            else StreamCarrier(stream, self._deliver)
        )
        self._carrier.write(greeting)

    def open(self, service: str, arguments: dict[str, Any]) -> Channel:
        if self.loss:
            raise BoxLost(self.loss)
        request = marshal.dumps((service, arguments), 4)
        number = next(self._numbers) & 0xFFFFFFFF
        self._post(number, wire.OPEN, request)
        channel = Channel(partial(self._post, number), partial(self._channels.pop, number, None))
        self._channels[number] = channel
        return channel

    async def run(self) -> None:
        """Carry frames until the stream ends or misbehaves. Then every open channel fails."""
        try:
            await self._carrier.run()
            self.loss = self.loss or self._explain_end() or "its supervisor has gone"
        except* BoxLost as losses:  # a provider's stream may know why it ended
            self.loss = cast(BoxLost, losses.exceptions[0]).cause
        finally:
            self.loss = self.loss or "it was destroyed"
            for channel in list(self._channels.values()):
                channel.abort(BoxLost(self.loss))

    def _deliver(self, data: bytes) -> bool:
        try:
            for number, kind, payload in self._parser.feed(data):
                # A channel that we closed may still have frames on their way.
                if channel := self._channels.get(number):
                    channel.deliver(kind, payload)
        except BoxLost as error:
            self.loss = error.cause
        except ValueError as error:
            self.loss = f"its supervisor sent {error}"
        return self.loss is None

    def _post(self, number: int, kind: int, payload: bytes) -> None:
        self._carrier.write(wire.header(number, kind, len(payload)) + payload)
