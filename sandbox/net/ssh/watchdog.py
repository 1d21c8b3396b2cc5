"""The gateway's side of the watchdog: a remote program's parent, which ends it with the link."""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox.concurrency.background import Background
from sandbox.net.ssh.in_box import watchdog
from sandbox.net.ssh.login import ChannelStream, SshTarget
from sandbox.net.tail import Tail
from schemas.errors import Unavailable

if TYPE_CHECKING:
    from asyncssh import SSHClientConnection, SSHClientProcess

_SOURCE = inspect.getsource(watchdog).encode()
# One plain line, not `python_command`, because the account's shell may be any.
_COMMAND = f"exec python3 -I -S -c 'import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))'"
#: Small enough that a slow link still delivers frames often, which is what shows it to be alive.
_FRAME_BYTES = 65536
_HEARTBEATS_PER_TIMEOUT = 4
_LONGEST_ANSWER = 1024 * 1024
_CLOSE_SECONDS = 3


class Watchdog(ChannelStream):
    """A running watchdog. After `run`, this is its program's stdin and stdout."""

    #: What the query of `open_watchdog` returned, as JSON.
    answer: bytes

    def __init__(self, process: "SSHClientProcess[bytes]") -> None:
        super().__init__(process.stdout, process.stdin)
        self._process = process

    async def start(self, query: bytes) -> None:
        await super().send(_SOURCE)
        await self.send(query)
        # Nothing follows the answer until we speak again, so the buffer can be dropped.
        output = BufferedByteReceiveStream(self)
        await output.receive_until(watchdog.GREETING, _LONGEST_ANSWER)  # what ~/.bashrc printed
        self.answer = await output.receive_until(b"\n", _LONGEST_ANSWER)

    async def run(
        self,
        argv: Sequence[str],
        *,
        env: dict[str, str] | None = None,
        ids: tuple[int, int] | None = None,
        scratch: str | None = None,
        seccomp: bytes | None = None,
    ) -> None:
        """Start the program, by default with the account's own environment and ids.

        The directory `scratch` is deleted when it ends. With `seccomp`, the program must be
        bubblewrap, which is given that filter.
        """
        order = {"argv": argv, "env": env, "ids": ids, "scratch": scratch, "seccomp": seccomp}
        with suppress(anyio.BrokenResourceError):  # whoever reads the stream finds it ended
            await self.send(msgspec.json.encode(order))

    async def send(self, item: bytes) -> None:
        pieces = (item[at : at + _FRAME_BYTES] for at in range(0, len(item) or 1, _FRAME_BYTES))
        # One write, so that a heartbeat can't land inside a frame.
        await super().send(b"".join(len(piece).to_bytes(4, "big") + piece for piece in pieces))

    async def send_heartbeats(self, interval: float) -> None:
        with suppress(anyio.BrokenResourceError):
            while True:
                await anyio.sleep(interval)
                await self.send(b"")

    async def startup_error(self) -> str:
        stderr = ChannelStream(self._process.stderr, self._process.stdin)
        tail = Tail()
        with anyio.move_on_after(1), suppress(anyio.BrokenResourceError):
            async for data in stderr:
                tail.add(data)
        return await tail.text()

    async def aclose(self) -> None:
        """End the program, and wait briefly until it has gone, as another may take its place."""
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(OSError):
            await self.send_eof()
            with suppress(anyio.BrokenResourceError):
                async for _ in self:
                    pass


def query(function: Callable[..., object], *arguments: object) -> bytes:
    """Pack a call for `open_watchdog`. Its module may import only the standard library."""
    source = Path(inspect.getfile(function)).read_text(encoding="utf-8")
    return msgspec.json.encode([source, function.__name__, arguments])


@asynccontextmanager
async def open_watchdog(
    connection: "SSHClientConnection",
    target: SshTarget,
    background: Background,
    query: bytes = b"null",
) -> AsyncIterator[Watchdog]:
    """Start a watchdog on the far side of a connection, and have it answer a `query` there."""
    import asyncssh

    try:
        with anyio.fail_after(target.connect_timeout):
            command = f"{_COMMAND} {target.silence_timeout}"
            remote = Watchdog(await connection.create_process(command))
            try:
                await remote.start(query)
            except (anyio.IncompleteRead, anyio.BrokenResourceError):
                cause = await remote.startup_error() or "the connection closed"
                raise Unavailable(
                    f"{target} can't run python3, which must be installed: {cause}"
                ) from None
    except (asyncssh.Error, OSError, anyio.DelimiterNotFound) as error:
        raise Unavailable(f"{target} can't start a process: {str(error) or 'no answer'}") from None
    heartbeat = background.start(
        remote.send_heartbeats, target.silence_timeout / _HEARTBEATS_PER_TIMEOUT
    )
    try:
        yield remote
    finally:
        heartbeat.cancel()
        await remote.aclose()
