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

from .calls import Dispatcher, Stream
from .errors import ToolError
from .local_files import AtomicWriter, UploadSource

_CHUNK_BYTES = 1024 * 1024
_CHUNKS_IN_FLIGHT = 4

File = TypeVar("File", UploadSource, AtomicWriter)
Result = dict[str, Any]


async def upload(dispatcher: Dispatcher, source: Path, target: str, *, copy_mode: bool) -> Result:
    async with _opened(lambda: UploadSource(source)) as file:
        params = {"path": target, "size": file.size, "mode": file.mode if copy_mode else None}
        return await _send(dispatcher, params, lambda _: asyncio.to_thread(file.read, _CHUNK_BYTES))


async def upload_bytes(dispatcher: Dispatcher, data: bytes, target: str) -> Result:
    async def read(offset: int) -> bytes:
        return data[offset : offset + _CHUNK_BYTES]

    return await _send(dispatcher, {"path": target, "size": len(data)}, read)


async def download(dispatcher: Dispatcher, source: str, target: Path, *, copy_mode: bool) -> Result:
    async with _opened(lambda: AtomicWriter(target, copy_mode=copy_mode)) as writer:
        result = await _receive(dispatcher, source, writer.write)
        await asyncio.to_thread(writer.commit, result["mode"])
    return result


async def download_bytes(dispatcher: Dispatcher, source: str) -> bytes:
    chunks: list[bytes] = []
    await _receive(dispatcher, source, chunks.append)
    return b"".join(chunks)


async def _send(
    dispatcher: Dispatcher, params: dict[str, Any], read: Callable[[int], Awaitable[bytes]]
) -> Result:
    """Upload in chunks. Given `size`, the gateway replaces the file only after the last."""
    params = params | {"id": os.urandom(6).hex()}
    chunks: deque[Stream] = deque()
    try:
        for offset in range(0, params["size"] or 1, _CHUNK_BYTES):
            chunk = {"data": await read(offset), "offset": offset}
            if len(chunks) == _CHUNKS_IN_FLIGHT:
                await chunks.popleft().result()
            chunks.append(Stream(dispatcher, "file:upload", params | chunk))
            await chunks[-1].start()
        results: list[Result] = [await each.result() for each in chunks]
        return results[-1]
    except BaseException:
        for each in chunks:
            each.cancel()
        dispatcher.notify("file:upload", params | {"data": b"", "cancel": True})
        raise


async def _receive(dispatcher: Dispatcher, source: str, write: Callable[[bytes], object]) -> Result:
    digest = hashlib.sha256()

    def take(chunks: list[str]) -> None:
        for chunk in chunks:
            data = msgspec.convert(chunk, bytes)
            digest.update(data)
            write(data)

    async with Stream(dispatcher, "file:download", {"path": source}) as call:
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
