"""The start of a VNC connection: reading fields, agreeing on a version and logging in."""

import re
import struct
from typing import Any

import anyio
from anyio.abc import ByteStream

from sandbox.server.backends import Unavailable
from sandbox.server.backends.resources.vm.errors import ProtocolError

_RECEIVE_BYTES = 1024 * 1024


class Reader:
    """Reads the protocol's big-endian fields. Raises EndOfStream if the server hangs up."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._unread = memoryview(b"")

    async def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f">{layout}", await self.exactly(struct.calcsize(f">{layout}")))

    async def exactly(self, size: int) -> bytearray:
        """Read `size` bytes. The buffer grows as they come, so a false size costs no memory."""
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
            raise ProtocolError(f"a name or message of {size} bytes")
        return (await self.exactly(size)).decode(errors="replace")

    async def _some(self, most: int) -> memoryview:
        if not self._unread:
            self._unread = memoryview(await self._stream.receive(_RECEIVE_BYTES))
        some, self._unread = self._unread[:most], self._unread[most:]
        return some


_OPEN, _PASSWORD = 1, 2
_SHARED = b"\x01"  # whoever else is looking stays connected


async def handshake(stream: ByteStream, reader: Reader, password: str | None) -> tuple[int, int]:
    """Log in, and return the screen's width and height."""
    greeting = re.fullmatch(rb"RFB (\d{3})\.(\d{3})\n", await reader.exactly(12))
    if not greeting:
        raise ProtocolError("a greeting that is not VNC's")
    if (int(greeting[1]), int(greeting[2])) < (3, 8):
        raise Unavailable("The VNC server is too old: it must speak version 3.8 of the protocol.")
    await stream.send(b"RFB 003.008\n")

    offered = await reader.exactly(*await reader.fields("B"))
    if not offered:
        raise Unavailable(f"The VNC server refused the connection: {await reader.text()}")
    if _OPEN in offered:
        await stream.send(bytes([_OPEN]))
    elif _PASSWORD not in offered:
        raise Unavailable("The VNC server must offer the security type None or VncAuth.")
    elif password is None:
        raise Unavailable("The VNC server wants a password. Set `vnc_password`.")
    else:
        await stream.send(bytes([_PASSWORD]))
        challenge = bytes(await reader.exactly(16))
        await stream.send(await anyio.to_thread.run_sync(_answer, challenge, password))
    if await reader.fields("I") != (0,):
        raise Unavailable("The VNC server refused the login. Check `vnc_password`.")

    await stream.send(_SHARED)
    width, height = await reader.fields("HH16x")
    await reader.text()  # the desktop's name
    return width, height


def _answer(challenge: bytes, password: str) -> bytes:
    """Encrypt with DES, keyed by the password's first eight bytes, each with its bits reversed."""
    from cryptography.hazmat.decrepit.ciphers.algorithms import TripleDES
    from cryptography.hazmat.primitives.ciphers import Cipher, modes

    key = bytes(int(f"{byte:08b}"[::-1], 2) for byte in password.encode()[:8].ljust(8, b"\0"))
    return Cipher(TripleDES(key * 3), modes.ECB()).encryptor().update(challenge)
