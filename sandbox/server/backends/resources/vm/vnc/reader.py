"""Reading the protocol's big-endian fields."""

import struct
from typing import Any

from anyio.abc import ByteStream

from sandbox.server.backends.resources.vm.errors import Nonsense

_RECEIVE_BYTES = 1024 * 1024


class Reader:
    """Raises EndOfStream if the server hangs up."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._unread = memoryview(b"")

    async def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f">{layout}", await self.exactly(struct.calcsize(f">{layout}")))

    async def exactly(self, size: int) -> bytearray:
        """Memory is taken as the bytes come, not as they are promised."""
        data = bytearray()
        while len(data) < size:
            data += await self._some(size - len(data))
        return data

    async def skip(self, size: int) -> None:
        while size:
            size -= len(await self._some(size))

    async def text(self, longest: int = 4096) -> str:
        (size,) = await self.fields("I")
        if size > longest:
            raise Nonsense(f"a name or message of {size} bytes")
        return (await self.exactly(size)).decode(errors="replace")

    async def _some(self, most: int) -> memoryview:
        if not self._unread:
            self._unread = memoryview(await self._stream.receive(_RECEIVE_BYTES))
        some, self._unread = self._unread[:most], self._unread[most:]
        return some
