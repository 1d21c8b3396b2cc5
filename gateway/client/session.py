"""A session, for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from ssl import SSLContext
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast, overload

from . import folders, transfers
from .calls import Dispatcher, Stream
from .connector import Connector
from .errors import ConnectionFailed, ToolError
from .programs import Completed, ExecOptions, execute
from .transport import FrameTransport

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

DEFAULT_WAIT = 60
#: Seconds for the answer to `session:info`, which every session starts with.
GREETING_TIMEOUT = 15
#: The options of the box that a URL can't carry.
_OPENING_OPTIONS = ("env", "limits", "network", "mounts", "secrets")
_INHERITED_BY_FORKS = ("linger", "max_frame", "wait", "secrets")

LocalPath = str | PathLike[str]


class Options(TypedDict, total=False):
    #: Seconds for which the session outlives a drop. The client then resumes it by itself.
    linger: float
    #: The id of a live session to join, in place of opening one.
    session: str | None
    #: The replica that holds that session, or that minted the ticket.
    replica: str | None
    #: The image that the box starts from.
    image: str | None
    #: Where programs and relative paths start.
    cwd: str | None
    #: Whom they run as: a name or a number, with an optional `:group`.
    user: str | None
    #: Variables for them.
    env: dict[str, str] | None
    #: Lower limits than the operator's: `memory_mb`, `disk_mb`, `processes` and `cpu_weight`.
    limits: dict[str, int] | None
    #: A narrower policy than the operator's: `mode` and `allow`.
    network: dict[str, Any] | None
    #: Which of the operator's named mounts the box gets.
    mounts: list[str] | None
    #: By name, a `value` that the box never sees, and the `hosts` that its requests take it to.
    secrets: dict[str, dict[str, Any]] | None
    #: The id or name of a checkpoint, to open a fork of it.
    checkpoint: str | None
    #: The name under which the session's files are kept, for later sessions.
    workspace: str | None
    #: What to do if another session holds that workspace. The default is to refuse.
    if_held: Literal["refuse", "join", "take_over"] | None
    label: str
    max_frame: int
    #: Seconds to keep trying while the gateway is full.
    wait: float
    ssl: SSLContext


class Session:
    """An open session. Calls may overlap, from any number of tasks."""

    #: What `connect(session=…)` and `--session` take to join it.
    id: str
    #: What `session:info` returned on connecting.
    _info: dict[str, Any]

    def __init__(self, transport: FrameTransport, connector: Connector, options: Options) -> None:
        self._connector, self._options = connector, options
        self._transport = transport
        self._dispatcher = Dispatcher(transport)
        self._tasks = [
            asyncio.create_task(self._dispatcher.read()),
            asyncio.create_task(transport.monitor_peer()),
        ]
        self._closing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the session, or leave a joined one. Calls in flight raise ConnectionLost."""
        # In a task of its own, as a cancelled caller would otherwise leave the socket open.
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def wait_closed(self) -> None:
        """Wait until the session has ended, whoever ends it."""
        await asyncio.wait(self._tasks[:1])

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._transport.close()

    async def call(self, method: str, /, **params: Any) -> Any:
        """Return a tool's result. Cancelling the awaiting task cancels the call."""
        result = await Stream(self._dispatcher, method, params).result()
        if method == "session:reset":
            self.id = result["id"]
            # A ticket's session always keeps its network.
            await self._open_box(params.get("keep_network") or result["forks_by_ticket"])
        return result

    async def _open_box(self, keep_network: bool = False) -> None:
        options = {k: v for k, v in self._options.items() if k in _OPENING_OPTIONS and v}
        if keep_network:
            options.pop("network", None)
        if options:
            await self.call("session:open", resource="box", options=options)

    async def exec(self, command: Sequence[str] | str, **options: Unpack[ExecOptions]) -> Completed:
        """Run a program to its end, apart from the session's shells. A string is run by `bash -c`.

        Cancelling kills it, with all that it started.
        """
        return await execute(self._dispatcher, command, options)

    def stream(self, method: str, /, **params: Any) -> Stream:
        """Return a call to iterate over. It starts at first use."""
        return Stream(self._dispatcher, method, params)

    async def checkpoint(self, name: str | None = None) -> str:
        """Save the session, and return the checkpoint's id. With a name, it stays until deleted."""
        return str((await self.call("session:checkpoint", name=name))["checkpoint"])

    async def restore(self, checkpoint: str) -> None:
        """Go back to a checkpoint, by its id or name."""
        await self.call("session:restore", checkpoint=checkpoint)

    def fork(self, checkpoint: str | None = None, /, **options: Unpack[Options]) -> Connecting:
        """Open a new session from a checkpoint, by default one made now. Use it like `connect`.

        It has this session's `linger`, `max_frame`, `wait` and `secrets`, unless `options` differ.
        """
        _check_names("fork", options)
        return Connecting(partial(self._prepare_fork, checkpoint, options))

    async def _prepare_fork(
        self, checkpoint: str | None, options: Options
    ) -> tuple[Connector, Options]:
        """Do this session's part of `fork`, and return how to connect."""
        checkpoint = checkpoint or options.get("checkpoint") or await self.checkpoint()
        inherited = {k: v for k, v in self._options.items() if k in _INHERITED_BY_FORKS}
        options = cast(Options, inherited) | {"replica": self._info["replica"]} | options
        if self._info["forks_by_ticket"]:
            ticket = (await self.call("ticket:fork", checkpoint=checkpoint))["ticket"]
            return self._connector.for_fork(ticket), options | {"checkpoint": None}
        return self._connector.for_fork(self._connector.token), options | {"checkpoint": checkpoint}

    async def upload(
        self, source: LocalPath | bytes, target: str, *, copy_mode: bool = False
    ) -> dict[str, Any]:
        """Copy bytes, a local file or a folder into the box. Each file arrives whole or not at all.

        Returns `{path, size}`, and for a folder also `files` and `skipped`. A folder's files always
        get their source's mode, and a single file does with `copy_mode`.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            return await transfers.upload_bytes(self._dispatcher, bytes(source), target)
        if await asyncio.to_thread(Path(source).is_dir):
            return await folders.upload(self._dispatcher, Path(source), target)
        return await transfers.upload(self._dispatcher, Path(source), target, copy_mode=copy_mode)

    @overload
    async def download(self, source: str) -> bytes: ...

    @overload
    async def download(
        self, source: str, target: LocalPath, *, copy_mode: bool = False
    ) -> dict[str, Any]: ...

    async def download(
        self, source: str, target: LocalPath | None = None, *, copy_mode: bool = False
    ) -> bytes | dict[str, Any]:
        """Copy a file or a folder out of the box, as `upload` does into it.

        Returns `{path, size, sha256, mode}` for a file, `{path, size, files, skipped}` for a
        folder, and with no `target` the file's bytes.
        """
        if target is None:
            return await transfers.download_bytes(self._dispatcher, source)
        try:
            return await transfers.download(
                self._dispatcher, source, Path(target), copy_mode=copy_mode
            )
        except ConnectionError:
            raise
        except (ToolError, OSError):  # asking first would cost every file a round trip
            if not await self.is_folder(source):
                raise
        return await folders.download(self._dispatcher, source, Path(target))

    async def is_folder(self, path: str) -> bool:
        """Whether the box has a folder there that can be listed."""
        return await folders.is_folder(self._dispatcher, path)


class Connecting:
    """What `connect` returns. Await it for a session to close yourself, or use `async with`.

    Args:
        prepare: Says where to connect, and with which options.
    """

    _session: Session

    def __init__(self, prepare: Callable[[], Awaitable[tuple[Connector, Options]]]) -> None:
        self._prepare = prepare

    def __await__(self) -> Generator[Any, None, Session]:
        return self._open().__await__()

    async def __aenter__(self) -> Session:
        self._session = await self._open()
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def prepared(self) -> Connecting:
        """Do the preparing now, so that another event loop can do the rest."""
        target = await self._prepare()
        return Connecting(lambda: asyncio.sleep(0, target))

    async def _open(self) -> Session:
        connector, options = await self._prepare()
        query = {k: v for k, v in options.items() if k not in ("ssl", "wait", *_OPENING_OPTIONS)}
        timeout = options.get("wait", DEFAULT_WAIT)
        socket = await connector.connect(connector.token, query, timeout)
        transport = FrameTransport(connector, socket)
        session = Session(transport, connector, options)
        try:
            info = await _first_info(session)
            await session._open_box()
        except BaseException:
            await session.close()
            raise
        session.id, session._info = info["id"], info
        if query.get("linger"):
            transport.enable_resume(info)
        return session


async def _first_info(session: Session) -> Any:
    """Call `session:info`, which shows that a gateway is at the other end."""
    call = session.stream("session:info")
    late = ConnectionFailed("The gateway accepted, and then didn't answer.")
    timer = asyncio.get_running_loop().call_later(GREETING_TIMEOUT, call.end, None, late)
    try:
        return await call.result()
    finally:
        timer.cancel()


def connect(
    url: str | None = None, token: str | None = None, **options: Unpack[Options]
) -> Connecting:
    """Open a session: `async with connect() as session`, or `session = await connect()`.

    The URL defaults to `TOWLINE_URL`, then the local gateway. The token defaults to one in the URL,
    then `TOWLINE_TOKEN`.
    """
    _check_names("connect", options)

    async def prepare() -> tuple[Connector, Options]:
        return Connector(url, token, options.get("ssl")), options

    return Connecting(prepare)


def _check_names(function: str, options: Options) -> None:
    for unknown in options.keys() - Options.__optional_keys__:
        raise TypeError(f"{function}() has no option {unknown!r}")
