"""The gateway's end of the program in `in_box/`. All that it answers is untrusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self, TypeVar

import anyio
import msgspec
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox.boxes.bundle import LOADER_ARGV, bundle
from sandbox.server.backends.resources.vm.errors import DesktopLost, raise_if_box_lost
from schemas.errors import TimedOut, ToolError

T = TypeVar("T")

_LONGEST_REPLY = 128 * 1024
_TIMEOUT = 150
_CLOSE_TIMEOUT = 2

HELPER_ARGV = (*LOADER_ARGV, "towline-desktop")


class _Reply(msgspec.Struct):
    id: int
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class Helper:
    """Takes one request at a time. Leaving its block ends it, and all that it started.

    Args:
        stream: The stdin and stdout of a process that runs `ATTENDANT_ARGV`.
    """

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._lines = BufferedByteReceiveStream(stream)
        self._asked = 0

    async def __aenter__(self) -> Self:
        with _naming_loss():
            await self._stream.send(await anyio.to_thread.run_sync(_bundle))
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            try:
                await self._stream.send_eof()
                async for _reply in self._stream:
                    pass
            except (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                pass  # it has gone already

    async def ask(self, request: str, shape: type[T], /, **arguments: object) -> T:
        self._asked += 1
        message = msgspec.json.encode([self._asked, request, arguments])
        try:
            with anyio.fail_after(_TIMEOUT), _naming_loss():
                await self._stream.send(b"%9d%s" % (len(message), message))
                while (reply := await self._next_reply()).id != self._asked:
                    pass  # the answer to a call that was cancelled
            if reply.error is not None:
                raise ToolError(reply.error)
            return msgspec.json.decode(reply.result, type=shape)
        except TimeoutError:
            raise TimedOut(f"The desktop did not answer in {_TIMEOUT} s.") from None
        except (anyio.DelimiterNotFound, ValueError, RecursionError):
            raise DesktopLost("its helper sent nonsense") from None

    async def _next_reply(self) -> _Reply:
        line = await self._lines.receive_until(b"\n", _LONGEST_REPLY)
        return msgspec.json.decode(line, type=_Reply)


@contextmanager
def _naming_loss() -> Iterator[None]:
    try:
        yield
    except (anyio.BrokenResourceError, anyio.IncompleteRead) as error:
        raise_if_box_lost(error)
        raise DesktopLost("its helper, which runs on python3, has ended") from None


@cache
def _bundle() -> bytes:
    from sandbox.server.backends.resources.vm.in_box.main import main

    return bundle(main)
