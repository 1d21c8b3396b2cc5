"""A session, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path
from ssl import SSLContext
from typing import Any, TypedDict, Unpack

from gateway.client import transfers
from gateway.client.calls import Calls
from gateway.client.dialler import Dialler
from gateway.client.line import Line
from gateway.client.stream import Stream

DEFAULT_WAIT = 60


class Options(TypedDict, total=False):
    #: Seconds for which the session outlives a drop. The client then resumes it by itself.
    linger: float
    #: The id of a live session to join, in place of opening one.
    session: str | None
    #: The replica that holds that session, or that minted the ticket.
    replica: str | None
    label: str
    max_frame: int
    #: Seconds to keep trying while the gateway is full.
    wait: float
    ssl: SSLContext


class Session:
    """Calls may overlap, from any number of tasks."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def call(self, method: str, /, **params: Any) -> Any:
        """Return a tool's result. Cancelling the awaiting task cancels the call."""
        return await Stream(self._calls, method, params).result()

    def stream(self, method: str, /, **params: Any) -> Stream:
        """Return a call to iterate over. It starts at first use."""
        return Stream(self._calls, method, params)

    async def upload(self, source: str | PathLike[str], target: str) -> dict[str, Any]:
        """Copy a local file into the box, and return `{path, size}`."""
        return await transfers.upload(self.stream, Path(source), target)

    async def download(self, source: str, target: str | PathLike[str]) -> dict[str, Any]:
        """Copy a file out of the box, and return `{path, size, sha256}`."""
        return await transfers.download(self.stream, source, Path(target))


@asynccontextmanager
async def connect(
    url: str | None = None, token: str | None = None, **options: Unpack[Options]
) -> AsyncIterator[Session]:
    """Open a session, which ends with the block.

    The URL defaults to `TOWLINE_URL`, then the local gateway. The token defaults to one in the URL,
    then `TOWLINE_TOKEN`.
    """
    for unknown in options.keys() - Options.__optional_keys__:
        raise TypeError(f"connect() has no option {unknown!r}")
    dialler = Dialler(url, token, options.pop("ssl", None))
    patience = options.pop("wait", DEFAULT_WAIT)
    line = Line(dialler, await dialler.dial(dialler.token, options, patience))
    calls = Calls(line)
    tasks = [asyncio.create_task(calls.read()), asyncio.create_task(line.watch_for_silence())]
    try:
        session = Session(calls)
        if options.get("linger"):
            line.linger_as(await session.call("session:info"))
        yield session
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await line.close()
