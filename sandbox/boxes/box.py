"""A session's box, as tools see it."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, ParamSpec, Self, TypeVar, overload

import anyio

from sandbox.boxes.bundle import compile_in_thread
from sandbox.boxes.checkpoints.box_files import Origin
from sandbox.boxes.errors import BoxLost
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.limits import LimitName
from sandbox.boxes.link import AsyncFunction, Channel
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.supervisor import relay
from sandbox.boxes.supervisor.process import spawn
from sandbox.in_box import files, wire
from sandbox.in_box.failures import ForkKilled
from sandbox.net.egress import Egress
from sandbox.net.secrets.placeholders import Secrets
from sandbox.owner import Owner
from schemas.config import SecretsByName
from schemas.errors import OverLimit, ToolError

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_MAX_BYTES = 64 * 1024 * 1024


class Process:
    """A program running in a box. Closing it, as `with` does, kills it and all that it started."""

    def __init__(self, channel: Channel[int], pid: int) -> None:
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
        return await self.stream.result()


@dataclass(frozen=True)
class Completed:
    """A program that has run to its end."""

    exit_code: int
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class StreamedFile:
    """What `Box.stream_file` has read."""

    path: str
    size: int
    sha256: str
    mode: int


class Box:
    """A private filesystem, process tree and network, made when one of these methods needs it.

    Relative paths start at the workspace. A refusal by the box's kernel raises OverLimit if one
    of the box's limits caused it, and otherwise BoxError. A box that has gone raises BoxLost.
    """

    def __init__(self, running: Callable[[], Awaitable[RunningBox]], egress: Egress) -> None:
        #: The session's network policy. Using it starts no box.
        self.egress = egress
        #: What runs for the session on the gateway's host, which `session:list` counts as its use.
        self.host_groups: set[ResourceGroup] = set()
        #: Where the main shell was after its last command. Relative paths don't follow it.
        self.shell_directory: str | None = None
        self._get_running = running

    async def workspace(self) -> str:
        """The absolute path where programs start: the session's `cwd`, by default `/workspace`."""
        return (await self._get_running()).cwd

    @overload
    async def call(
        self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function of an `in_box` package inside the box, and return its result.

        Arguments are plain values, and the result is checked against the function's annotation.
        A plain function runs in a process of its own. An `async` one runs in the supervisor, and
        takes a channel first. Cancelling ends either.
        """
        try:
            with await self.open(function, *args, **kwargs) as channel:
                return await channel.result()
        except ForkKilled:
            if await self.limit_reached() == "memory":
                raise OverLimit("It ran out of memory (box.limits.memory_mb).") from None
            raise

    async def open(
        self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Channel[T]:
        """Start an `async` function as `call` does, and return the channel to stream through."""
        running = await self._get_running()
        if running.files.lock.locked():
            async with running.files.lock:
                pass
        if (disk := running.place.limits.checked_disk) and disk.full:
            await disk.before_call()
        await compile_in_thread(function.__module__)
        return running.link.open(function, *args, **kwargs)

    async def limit_reached(self, output: str = "") -> LimitName | None:
        """Name a limit that the box has met since this was last asked.

        It costs a round trip, so ask only about work that went wrong.

        Args:
            output: What the work said of its failure.
        """
        running = await self._get_running()
        return await running.place.limits.reached(running.link, output)

    async def network_errors(self, failed_work: str = "") -> list[str]:
        """Say why the last few connections of its programs failed, since this was last asked.

        A program itself sees little more than "connection refused". It costs no round trip.

        Args:
            failed_work: The code and the output of work that went wrong. If they name a port of
                `localhost` that is open on the gateway's host, that mix-up is explained too.
        """
        return (await self._get_running()).outgoing.take_failures(failed_work)

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> Process:
        """Start a program. `env` adds to the box's environment."""
        channel = await self.open(spawn, list(argv), dict(env or {}), cwd)
        return Process(channel, await channel.first_message(int))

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
        channel = await self.open(relay.connect, address)
        await channel.first_message(str)
        return channel

    async def read_file(self, path: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
        """Return a file's content. A larger one than `max_bytes` raises OverLimit."""
        chunks: list[bytes] = []

        async def keep(chunk: bytes) -> None:
            chunks.append(chunk)

        await self.stream_file(path, keep, max_bytes=max_bytes)
        return b"".join(chunks)

    async def stream_file(
        self, path: str, consume: Callable[[bytes], Awaitable[object]], *, max_bytes: float = inf
    ) -> StreamedFile:
        """Pass a file to `consume` in chunks. They are one whole version of it, or this raises.

        A file that is being appended to comes as it was at the start.
        """
        size, digest = 0, hashlib.sha256()
        with await self.open(files.read, path, may_grow=True) as channel:
            claimed = await channel.message(int)
            while max(claimed, size) <= max_bytes and (frame := await channel.next_frame()):
                size += len(frame[1])
                digest.update(frame[1])
                await consume(frame[1])
            if max(claimed, size) > max_bytes:
                raise OverLimit(f"{path} is larger than the limit of {max_bytes} bytes.")
            path, mode, second_reading = await channel.result()
        if second_reading not in (None, digest.hexdigest()):
            raise files.changed(path)
        return StreamedFile(path, size, digest.hexdigest(), mode)

    async def write_file(
        self, path: str, content: bytes, *, offset: int = 0, mode: int | None = None
    ) -> str:
        """Replace a file atomically, and return its absolute path. It keeps its mode by default.

        Given an `offset`, write there in the file as it is instead.
        """
        opening = (
            self.open(files.write_at, path, offset)
            if offset
            else self.open(files.write, path, mode)
        )
        with await opening as channel:
            await _feed(channel, content)
            return await channel.result()


class SessionBox(Box):
    """A box as its session holds it, with the right to start and destroy it.

    Args:
        options: What was chosen as the session opened. `start` may add to it.
    """

    def __init__(
        self,
        obtain: Callable[["SessionBox", BoxOptions], Awaitable[RunningBox]],
        egress: Egress,
        owner: Owner,
        options: BoxOptions,
    ) -> None:
        super().__init__(self.start, egress)
        self.owner = owner
        #: What the box runs with, or will start with.
        self.options = self._initial_options = options
        #: The stored files that it starts with, which the session holds. Set it before the start.
        self.origin: Origin | None = None
        #: They are not among `options`, which checkpoints store.
        self.secrets = Secrets()
        self._obtain = obtain
        self._running: RunningBox | None = None
        self._destroyed = False
        self._starting = anyio.Lock(fast_acquire=True)
        self._narrow_network(options)

    @property
    def running(self) -> RunningBox | None:
        return self._running

    @property
    def started(self) -> bool:
        return self._running is not None

    async def start(self, options: BoxOptions | None = None) -> RunningBox:
        """Start the box if need be. One that fails to start is tried anew by the next call."""
        running = self._running
        if running and running.ready and not options and not self._starting.locked():
            return running
        async with self._starting:
            if self._destroyed:
                raise BoxLost("its session has ended")
            if self._running is None:
                wanted = self._initial_options.merge(options) if options else self.options
                if options and options.network:
                    self._narrow_network(options)
                    await self.egress.close_forbidden()
                self.options = wanted  # even if refused: no call may get a box without them
                self._running = await self._obtain(self, wanted)
                if self._destroyed:  # meanwhile, when there was no box to destroy
                    self._running.discard()
                    raise BoxLost("its session has ended")
            elif options and not options.chosen.items() <= self.options.chosen.items():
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

    def add_secrets(self, secrets: SecretsByName) -> None:
        if self.started or self._starting.locked():
            raise ToolError("The box already runs without these secrets. Call session:reset first.")
        self.secrets = self.secrets.plus(secrets)

    async def destroy(self) -> None:
        self._destroyed = True
        if self._running:
            await self._running.destroy()
        await self.egress.close_all()

    def _narrow_network(self, options: BoxOptions) -> None:
        if network := options.network:
            self.egress.set_policy(network.mode, network.allow, may_widen=False)


async def _feed(channel: Channel, data: bytes) -> None:
    with suppress(anyio.BrokenResourceError):  # whoever reads the channel is told why
        await channel.send(data)
        await channel.send_eof()
