"""The gateway's hold on a zygote: starting it, asking it for boxes, and replacing it."""

import select
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import anyio
from anyio import TaskHandle
from anyio.abc import UNIXSocketStream

from sandbox.boxes.bundle import LOADER_ARGV, bundle, imported_ahead, with_all_imports
from sandbox.boxes.layers.ids import IdRange
from sandbox.boxes.layers.in_box import runtime, zygote
from sandbox.boxes.linux.local_process import run_locally
from sandbox.concurrency.background import Background
from schemas.errors import Unavailable

_START_TIMEOUT = 60


class _MountWatch:
    """Notices changes to the gateway's mounts that a zygote misses. Making one blocks.

    A zygote has a copy of them, which follows only those that are shared, as all are under systemd.
    """

    def __init__(self) -> None:
        self._table = open("/proc/self/mountinfo", "rb")  # noqa: SIM115 (until `close`)
        self._changes = select.poll()
        if not all(b" shared:" in line for line in self._table):
            self._changes.register(self._table, select.POLLPRI)

    def has_changed(self) -> bool:
        return bool(self._changes.poll(0))

    def close(self) -> None:
        self._table.close()


class Zygote:
    """The process that forks boxes. It runs from the first of them on.

    Args:
        system: Whose programs its boxes have: "host" or "images".
    """

    _holding: TaskHandle[None]
    _mounts: _MountWatch

    def __init__(self, system: str, ids: IdRange, folder: Path, background: Background) -> None:
        #: The in-box modules that it has imported.
        self.loaded = frozenset[str]()
        self._system, self._ids, self._background = system, ids, background
        self._template = folder / f"dev-{system}"
        self._stream: UNIXSocketStream | None = None
        #: Set once the latest start has succeeded or failed.
        self._start_ended: anyio.Event | None = None
        self._failure = ""
        self._lock = anyio.Lock(fast_acquire=True)

    async def fork(self, descriptors: list[int], *, has_mounts: bool) -> None:
        """Ask for a box. A zygote that has been killed, or is out of date for it, is replaced."""
        async with self._lock:
            if self._stream:
                if not (has_mounts and self._mounts.has_changed()):
                    with suppress(anyio.BrokenResourceError):
                        await self._stream.send_fds(b"\n", descriptors)
                        return
                self._holding.cancel()
                self._stream = None
            stream = await self._wait_for_start()
            with suppress(anyio.BrokenResourceError):  # the caller finds that no box answers
                await stream.send_fds(b"\n", descriptors)

    async def _wait_for_start(self) -> UNIXSocketStream:
        """A start outlives a caller who leaves, as two at once would garble the template."""
        if self._start_ended is None or self._start_ended.is_set():
            self._start_ended = anyio.Event()
            self._failure = "The zygote could not start. See the gateway's log."
            self._holding = self._background.start(self._hold, self._start_ended)
        await self._start_ended.wait()
        if self._stream is None:
            raise Unavailable(self._failure)
        return self._stream

    async def _hold(self, start_ended: anyio.Event) -> None:
        """Start a zygote, and keep it until cancelled."""
        arguments = str(self._template), self._system, *LOADER_ARGV[1:], "towline-supervisor"
        argv = [*self._ids.prefix, *LOADER_ARGV, *arguments]
        async with AsyncExitStack() as stack:
            stack.callback(start_ended.set)
            mounts = stack.enter_context(closing(await anyio.to_thread.run_sync(_MountWatch)))
            programs = await anyio.to_thread.run_sync(self._bundles)
            process = await stack.enter_async_context(run_locally(argv, exit_timeout=1))
            stream = await UNIXSocketStream.from_socket(process.stream.dup())
            await stack.enter_async_context(stream)
            try:
                with anyio.fail_after(_START_TIMEOUT):
                    await stream.send(programs)
                    await stream.receive()
            except TimeoutError:
                self._failure = f"The zygote did not start within {_START_TIMEOUT} s."
                return
            except (anyio.EndOfStream, anyio.BrokenResourceError):
                self._failure = f"Boxes can't be forked: {await process.startup_error()}"
                return
            self._stream, self._mounts = stream, mounts
            start_ended.set()
            await anyio.sleep_forever()

    def _bundles(self) -> bytes:
        ahead = tuple(imported_ahead())
        self.loaded = with_all_imports([zygote.__name__, *ahead])
        return bundle(runtime.main) + bundle(zygote.main, also=ahead)
