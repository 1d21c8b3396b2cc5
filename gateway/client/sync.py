"""The same session, for code that doesn't await. Its event loop runs in a thread of its own."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from .calls import Event, Stream
from .errors import ConnectionLost
from .programs import Completed, ExecOptions
from .session import Connecting, LocalPath, Options, Session, connect

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

P = ParamSpec("P")
T = TypeVar("T")


class _LoopThread:
    """An event loop in a thread. Work that it is given around its end raises ConnectionLost."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may close the session
        self._stopping, self._stop = False, asyncio.Event()
        loops: SimpleQueue[asyncio.AbstractEventLoop] = SimpleQueue()

        async def serve() -> None:
            loops.put(asyncio.get_running_loop())
            await self._stop.wait()

        self._thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="towline-client", daemon=True
        )
        self._thread.start()
        self.loop = loops.get()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:  # a loop that is stopping would take the work and never run it
            if self._stopping:
                work.close()
                raise ConnectionLost("The session was closed.")
            future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        except CancelledError:
            raise ConnectionLost("The session was closed.") from None
        finally:
            future.cancel()  # Ctrl-C cancels the call

    def stop(self) -> None:
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class SyncStream:
    """A blocking `Stream`. Iterate over it for its events. Leaving it early cancels the call."""

    def __init__(self, thread: _LoopThread, stream: Stream) -> None:
        self._thread = thread
        self._stream = stream
        self._arrived: deque[Event] = deque()  # a trip to the loop costs more than an event does

    def __enter__(self) -> SyncStream:
        self._thread.run(self._stream.start())
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        try:
            while event := self.next_event():
                yield event
        finally:
            self.cancel()

    def next_event(self) -> Event | None:
        if not self._arrived:
            self._arrived += self._thread.run(self._stream.next_events())
        return self._arrived.popleft() if self._arrived else None

    def result(self) -> Any:
        self._arrived.clear()
        return self._thread.run(self._stream.result())

    def cancel(self) -> None:
        self._arrived.clear()
        with suppress(RuntimeError):  # the session has ended, and the call with it
            self._thread.loop.call_soon_threadsafe(self._stream.cancel)


class SyncSession:
    """A blocking `Session`, with the same methods. Any number of threads may use it."""

    def __init__(self, connecting: Connecting) -> None:
        self._thread = _LoopThread()
        try:
            self._session: Session = self._thread.run(connecting.__aenter__())
        except BaseException:
            self._thread.stop()
            raise

    @property
    def id(self) -> str:
        return self._session.id

    def __enter__(self) -> SyncSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            with suppress(ConnectionLost):  # it has been closed before
                self._thread.run(self._session.close())
        finally:
            self._thread.stop()

    def call(self, method: str, /, **params: Any) -> Any:
        return self._thread.run(self._session.call(method, **params))

    def stream(self, method: str, /, **params: Any) -> SyncStream:
        return SyncStream(self._thread, self._session.stream(method, **params))

    def exec(self, command: Sequence[str] | str, **options: Unpack[ExecOptions]) -> Completed:
        return self._thread.run(self._session.exec(command, **options))

    def checkpoint(self, name: str | None = None) -> str:
        return self._thread.run(self._session.checkpoint(name))

    def restore(self, checkpoint: str) -> None:
        self._thread.run(self._session.restore(checkpoint))

    def fork(self, checkpoint: str | None = None, /, **options: Unpack[Options]) -> SyncSession:
        # It gets a thread of its own, as it may outlive this session.
        return SyncSession(self._thread.run(self._session.fork(checkpoint, **options).prepared()))

    def upload(
        self, source: LocalPath | bytes, target: str, *, copy_mode: bool = False
    ) -> dict[str, Any]:
        return self._thread.run(self._session.upload(source, target, copy_mode=copy_mode))

    @overload
    def download(self, source: str) -> bytes: ...

    @overload
    def download(
        self, source: str, target: LocalPath, *, copy_mode: bool = False
    ) -> dict[str, Any]: ...

    def download(
        self, source: str, target: LocalPath | None = None, *, copy_mode: bool = False
    ) -> bytes | dict[str, Any]:
        if target is None:
            return self._thread.run(self._session.download(source))
        return self._thread.run(self._session.download(source, target, copy_mode=copy_mode))

    def is_folder(self, path: str) -> bool:
        return self._thread.run(self._session.is_folder(path))

    def run(
        self,
        function: Callable[Concatenate[Session, P], Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call an async function whose first argument is a `Session`."""
        return self._thread.run(function(self._session, *args, **kwargs))


def connect_sync(
    url: str | None = None, token: str | None = None, **options: Unpack[Options]
) -> SyncSession:
    """As `connect`: use it in a `with` block, or `close` it.

    It also works where an event loop is already running, as in a notebook.
    """
    return SyncSession(connect(url, token, **options))
