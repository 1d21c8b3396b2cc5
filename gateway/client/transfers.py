"""Moving one file to or from the box: all of it or nothing, in flat memory."""

import asyncio
import hashlib
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gateway.client.calls import Calls
from gateway.client.local_files import Draft, Source
from gateway.client.stream import Stream
from schemas.errors import ToolError

_PIECE_BYTES = 1024 * 1024
_PIECES_IN_FLIGHT = 4

File = TypeVar("File", Source, Draft)
Result = dict[str, Any]


async def upload(calls: Calls, source: Path, target: str, *, copy_mode: bool) -> Result:
    async with _opened(lambda: Source(source)) as file:

        def read(offset: int) -> Awaitable[bytes]:
            return asyncio.to_thread(file.read, _PIECE_BYTES)

        mode = file.mode if copy_mode else None
        return await _send(calls, {"path": target, "size": file.size, "mode": mode}, read)


async def upload_bytes(calls: Calls, data: bytes, target: str) -> Result:
    async def read(offset: int) -> bytes:
        return data[offset : offset + _PIECE_BYTES]

    return await _send(calls, {"path": target, "size": len(data)}, read)


async def download(calls: Calls, source: str, target: Path, *, copy_mode: bool) -> Result:
    async with _opened(lambda: Draft(target, copy_mode=copy_mode)) as draft:
        result = await _receive(calls, source, draft.write)
        await asyncio.to_thread(draft.commit, result["mode"])
    return result


async def download_bytes(calls: Calls, source: str) -> bytes:
    chunks: list[bytes] = []
    await _receive(calls, source, chunks.append)
    return b"".join(chunks)


async def _send(
    calls: Calls, params: dict[str, Any], read: Callable[[int], Awaitable[bytes]]
) -> Result:
    """Given `size`, the gateway replaces the file only when the last piece has come."""
    params = params | {"id": os.urandom(6).hex()}
    pieces: deque[Stream] = deque()
    try:
        for offset in range(0, params["size"] or 1, _PIECE_BYTES):
            piece = {"data": await read(offset), "offset": offset}
            if len(pieces) == _PIECES_IN_FLIGHT:
                await pieces.popleft().result()
            pieces.append(Stream(calls, "file:upload", params | piece))
            await pieces[-1].start()
        results: list[Result] = [await each.result() for each in pieces]
        return results[-1]
    except BaseException:
        for each in pieces:
            each.cancel()
        calls.notify("file:upload", params | {"data": b"", "cancel": True})
        raise


async def _receive(calls: Calls, source: str, write: Callable[[bytes], object]) -> Result:
    digest = hashlib.sha256()

    def take(chunks: list[str]) -> None:
        for chunk in chunks:
            data = msgspec.convert(chunk, bytes)
            digest.update(data)
            write(data)

    async with Stream(calls, "file:download", {"path": source}) as call:
        while events := await call.next_events():
            await asyncio.to_thread(take, [each.data for each in events if each.type == "chunk"])
        result: Result = await call.result()
    if result["sha256"] != digest.hexdigest():
        raise ToolError(f"{source} arrived damaged, and was not saved.")
    return result


@asynccontextmanager
async def _opened(open_file: Callable[[], File]) -> AsyncIterator[File]:
    """Open and close a file in a thread. It is closed even if we are cancelled while it opens."""
    loop = asyncio.get_running_loop()
    opening = loop.run_in_executor(None, open_file)
    try:
        file = await asyncio.shield(opening)
    except asyncio.CancelledError:
        opening.add_done_callback(_close_unwanted)
        raise
    try:
        yield file
    finally:
        await asyncio.shield(loop.run_in_executor(None, file.close))


def _close_unwanted(opening: asyncio.Future[File]) -> None:
    if not opening.exception():
        opening.result().close()
