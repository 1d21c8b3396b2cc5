"""The gateway's side of the watchdog, which holds a box or a desktop's attendant over SSH."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox.boxes.linux import survey
from sandbox.boxes.linux.jail import SYSTEM_PATTERNS, HostFacts
from sandbox.boxes.providers.ssh.in_box import watchdog
from sandbox.concurrency.background import Background
from sandbox.net.ssh import ChannelStream, SshTarget
from schemas.errors import Unavailable

if TYPE_CHECKING:
    from asyncssh import SSHClientConnection, SSHClientProcess

_SOURCE = Path(watchdog.__file__).read_bytes()
_SURVEY_SOURCE = Path(survey.__file__).read_text(encoding="utf-8")
# One plain line, because the account's shell may be any.
_COMMAND = f"exec python3 -I -S -c 'import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))'"
#: Small enough that a slow link still delivers frames often, which is what shows it to be alive.
_FRAME_BYTES = 65536
_HEARTBEATS_PER_TIMEOUT = 4
_LONGEST_ANSWER = 1024 * 1024
_FAREWELL_SECONDS = 3


class Watchdog(ChannelStream):
    """After `run`, this is the supervisor's stream."""

    def __init__(self, process: "SSHClientProcess[bytes]") -> None:
        super().__init__(process.stdout, process.stdin)
        self._process = process

    async def introduce(self, user: str) -> HostFacts:
        await super().send(_SOURCE)
        await self.send(msgspec.json.encode([_SURVEY_SOURCE, SYSTEM_PATTERNS, user]))
        # Nothing follows the answer until we speak again, so the buffer can be dropped.
        output = BufferedByteReceiveStream(self)
        await output.receive_until(watchdog.GREETING, _LONGEST_ANSWER)  # what ~/.bashrc printed
        return msgspec.json.decode(
            await output.receive_until(b"\n", _LONGEST_ANSWER), type=HostFacts
        )

    async def run(
        self,
        argv: Sequence[str],
        *,
        env: dict[str, str] | None = None,
        ids: tuple[int, int] | None = None,
        scratch: str | None = None,
        seccomp: bytes | None = None,
    ) -> None:
        """Start the supervisor's command, by default with the account's own environment and ids.

        With `seccomp`, the command must be bubblewrap, which is given that filter.
        """
        order = {"argv": argv, "env": env, "ids": ids, "scratch": scratch, "seccomp": seccomp}
        with suppress(anyio.BrokenResourceError):  # whoever reads the stream finds it ended
            await self.send(msgspec.json.encode(order))

    async def send(self, item: bytes) -> None:
        pieces = (item[at : at + _FRAME_BYTES] for at in range(0, len(item) or 1, _FRAME_BYTES))
        # One write, so that a heartbeat can't land inside a frame.
        await super().send(b"".join(len(piece).to_bytes(4, "big") + piece for piece in pieces))

    async def beat(self, interval: float) -> None:
        with suppress(anyio.BrokenResourceError):
            while True:
                await anyio.sleep(interval)
                await self.send(b"")

    async def startup_error(self) -> str:
        stderr = ChannelStream(self._process.stderr, self._process.stdin)
        words = b""
        with anyio.move_on_after(1), suppress(anyio.BrokenResourceError):
            async for data in stderr:
                words = (words + data)[-2000:]
        return words.decode(errors="replace").strip()

    async def aclose(self) -> None:
        """End the box, and give it a moment to go: its host's capacity is about to be reused."""
        with anyio.move_on_after(_FAREWELL_SECONDS, shield=True), suppress(OSError):
            await self.send_eof()
            with suppress(anyio.BrokenResourceError):
                async for _ in self:
                    pass


@asynccontextmanager
async def open_watchdog(
    connection: "SSHClientConnection",
    target: SshTarget,
    background: Background,
    *,
    user: str = "",
) -> AsyncIterator[tuple[Watchdog, HostFacts]]:
    """Start a watchdog, and have it survey its host and look up `user` there."""
    import asyncssh

    try:
        with anyio.fail_after(target.connect_timeout):
            command = f"{_COMMAND} {target.silence_timeout}"
            remote = Watchdog(await connection.create_process(command))
            try:
                facts = await remote.introduce(user)
            except (anyio.IncompleteRead, anyio.BrokenResourceError):
                words = await remote.startup_error() or "the connection closed"
                raise Unavailable(
                    f"{target} can't run python3, which must be installed: {words}"
                ) from None
    except (asyncssh.Error, OSError, anyio.DelimiterNotFound, msgspec.DecodeError) as error:
        raise Unavailable(f"{target} can't start a process: {str(error) or 'no answer'}") from None
    heartbeat = background.start(remote.beat, target.silence_timeout / _HEARTBEATS_PER_TIMEOUT)
    try:
        yield remote, facts
    finally:
        heartbeat.cancel()
        await remote.aclose()
