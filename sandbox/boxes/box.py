"""A session's box, as tools see it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import anyio

from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.limits import LimitName
from sandbox.boxes.link import Channel
from sandbox.boxes.supervisor import wire
from sandbox.net.egress import Egress
from schemas.errors import OverLimit, ToolError


class Process:
    """Closing it, as a `with` block does, kills the program and all that it started."""

    def __init__(self, channel: Channel, pid: int) -> None:
        #: Its number inside the box.
        self.pid = pid
        #: `send` and `send_eof` reach its stdin; `receive` reads its stdout and skips its stderr.
        self.stream = channel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stream.close()

    async def signal(self, number: int) -> None:
        """Signal its process group, if it still runs."""
        if not self.stream.ended:
            await self.stream.tell(int(number))

    async def output(self) -> AsyncIterator[tuple[Literal["stdout", "stderr"], bytes]]:
        """Yield what it prints, until it exits. While nobody reads, it waits."""
        while frame := await self.stream.next_frame():
            yield "stderr" if frame[0] == wire.STDERR else "stdout", frame[1]

    async def wait(self) -> int:
        """Return its exit code, 128 + N for signal N, skipping output that is still unread."""
        return await self.stream.result(int)


T = TypeVar("T")

DEFAULT_MAX_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: bytes
    stderr: bytes


class Box:
    """A private filesystem, process tree and network, made when one of these methods needs it.

    Relative paths start at the workspace. A refusal by the box's kernel raises BoxError, and a
    box that has gone raises BoxLost.
    """

    def __init__(
        self, obtain: Callable[[dict[str, Any]], Awaitable[RunningBox]], egress: Egress
    ) -> None:
        #: The operator's network policy. Using it starts no box.
        self.egress = egress
        self._obtain = obtain
        self._running: RunningBox | None = None
        self._options: dict[str, Any] = {}
        self._destroyed = False
        self._starting = anyio.Lock(fast_acquire=True)

    @property
    def started(self) -> bool:
        return self._running is not None

    async def start(self, options: dict[str, Any] | None = None) -> RunningBox:
        """Start the box if need be. One that fails to start is tried anew by the next call."""
        running = self._running
        if running and running.ready and not options and not self._starting.locked():
            return running
        async with self._starting:
            if self._destroyed:
                raise BoxLost("its session has ended")
            if self._running is None:
                wanted = options or self._options
                self._running, self._options = await self._obtain(wanted), wanted
            elif options and options != self._options:
                raise ToolError(
                    "The box already runs with other options. Call session:reset first."
                )
            running = self._running
            try:
                await running.wait_until_ready()
            except Exception:
                self._running = None
                raise
            return running

    async def destroy(self) -> None:
        self._destroyed = True
        if self._running:
            await self._running.destroy()

    async def workspace(self) -> str:
        """The workspace's absolute path: `/workspace`, unless the box is unconfined."""
        return (await self.start()).place.workspace

    async def open(self, service: str, **arguments: object) -> Channel:
        """Start a service of the supervisor. Arguments are plain values, as `marshal` takes."""
        running = await self.start()
        if (disk := running.place.limits.checked_disk) and disk.full:
            await disk.before_call()
        return running.link.open(service, arguments)

    async def ask(self, service: str, shape: type[T], /, **arguments: object) -> T:
        """Run a service for its result alone."""
        with self.naming_limits(), await self.open(service, **arguments) as channel:
            return await channel.result(shape)

    async def limit_reached(self, output: str = "") -> LimitName | None:
        """Name a limit that the box has met since this was last asked.

        It costs a round trip, so ask only about work that went wrong.

        Args:
            output: What the work said of its failure.
        """
        running = await self.start()
        return await running.place.limits.reached(running.link, output)

    @contextmanager
    def naming_limits(self) -> Iterator[None]:
        """Turn a refusal by the box's kernel into OverLimit, if it is due to a limit."""
        try:
            yield
        except BoxError as error:
            if self._running and (reason := self._running.place.limits.explain(error.errno)):
                raise OverLimit(reason) from None
            raise

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> Process:
        """Start a program. `env` adds to the box's environment."""
        channel = await self.open("process.spawn", argv=list(argv), env=dict(env or {}), cwd=cwd)
        with self.naming_limits():
            return Process(channel, await _first_message(channel, int))

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", max_bytes: int = DEFAULT_MAX_BYTES
    ) -> Completed:
        """Run a program to its end. More output than `max_bytes` raises OverLimit."""
        output = {"stdout": bytearray(), "stderr": bytearray()}
        failure: ToolError | None = None
        with await self.spawn(argv) as process:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_feed, process.stream, stdin)
                try:
                    async for name, data in process.output():
                        output[name] += data
                        if len(output[name]) > max_bytes:
                            raise OverLimit(f"{argv[0]} printed more than {max_bytes} bytes.")
                except ToolError as error:
                    failure = error  # raised outside, where no exception group wraps it
                tasks.cancel_scope.cancel()
            if failure:
                raise failure
            return Completed(await process.wait(), bytes(output["stdout"]), bytes(output["stderr"]))

    async def connect(self, address: int | str) -> Channel:
        """Connect to a port on the box's `localhost`, or to a Unix socket in it."""
        channel = await self.open("relay.connect", address=address)
        await _first_message(channel, str)
        return channel

    async def read_file(self, path: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
        """Return a file's content. A larger one than `max_bytes` raises OverLimit."""
        content = bytearray()
        with await self.open("storage.read", path=path) as channel:
            size = await channel.message(int)
            while size <= max_bytes and (frame := await channel.next_frame()):
                content += frame[1]
                size = max(size, len(content))
        if size > max_bytes:
            raise OverLimit(f"{path} is larger than the limit of {max_bytes} bytes.")
        return bytes(content)

    async def write_file(self, path: str, content: bytes, *, offset: int = 0) -> str:
        """Replace a file atomically, keeping its mode, and return its absolute path.

        Given an `offset`, write there in the file as it is instead.
        """
        opening = (
            self.open("storage.write_at", path=path, offset=offset)
            if offset
            else self.open("storage.write", path=path)
        )
        with self.naming_limits(), await opening as channel:
            await _feed(channel, content)
            return await channel.result(str)


async def _first_message(channel: Channel, shape: type[T]) -> T:
    try:
        return await channel.message(shape)
    except BaseException:
        channel.close()
        raise


async def _feed(channel: Channel, data: bytes) -> None:
    with suppress(anyio.BrokenResourceError):  # whoever reads the channel is told why
        await channel.send(data)
        await channel.send_eof()
