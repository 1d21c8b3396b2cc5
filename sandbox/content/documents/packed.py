"""Unpacking gzip data, which may swell a thousandfold."""

import gzip
import io
import zlib

import anyio

from sandbox.workers import run_in_worker

GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW_BITS = 31
_TIMEOUT = 60


async def gunzip(data: bytes, max_bytes: int) -> bytes:
    """Return the content, or just over `max_bytes` of it. Damaged data raises BadGzipFile."""
    first_member = zlib.decompressobj(_GZIP_WINDOW_BITS)
    try:
        content = await anyio.to_thread.run_sync(first_member.decompress, data, max_bytes + 1)
    except zlib.error:
        raise gzip.BadGzipFile from None
    if len(content) > max_bytes:
        return content
    intact = first_member.eof or not data
    if first_member.unused_data:  # millions of members would keep a thread busy for long
        intact, content = await run_in_worker(
            _unpack_members,
            data,
            max_bytes,
            returns=tuple[bool, bytes],
            max_bytes=max_bytes + 100,
            timeout=_TIMEOUT,
            doing="Unpacking the gzip data",
        )
    if not intact:
        raise gzip.BadGzipFile
    return content


def _unpack_members(data: bytes, max_bytes: int) -> tuple[bool, bytes]:
    try:
        return True, gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False, b""
