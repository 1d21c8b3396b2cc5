"""Moves what a page downloads into the workspace."""

from __future__ import annotations

import errno
import os
import posixpath
from collections import deque
from contextlib import suppress
from itertools import count

import anyio

from sandbox.concurrency.notifier import Notifier
from sandbox.in_box import files
from sandbox.server.backends import Box, BoxError, OverLimit, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.instance import Chromium
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import Download

FOLDER = "downloads"
MAX_LISTED = 100
MAX_RUNNING = 16
_MAX_STEM_BYTES = 200
_CHUNK_BYTES = 256 * 1024
_DISK_CHECK_INTERVAL = 0.1


class Downloader:
    """A session's downloads: saves each in the workspace, and lists the latest."""

    def __init__(self, box: Box, max_mb: int, disk_mb: int) -> None:
        self.listed: deque[Download] = deque(maxlen=MAX_LISTED)
        self._box = box
        self._max_mb = max_mb
        self._disk_mb = disk_mb
        self._running = 0
        self._finished = Notifier()
        self._naming = anyio.Lock()

    async def wait(self) -> None:
        while self._running:
            await self._finished.wait()

    async def save(self, source: pw.Download, entry: Download, chromium: Chromium) -> None:
        """Wait for a download, copy it into the workspace, and record the outcome in `entry`."""
        self.listed.append(entry)
        self._running += 1
        try:
            if self._running > MAX_RUNNING:
                await source.cancel()
                raise ToolError(f"A session may have {MAX_RUNNING} downloads under way at once.")
            too_large = f"the limit of {self._max_mb} MiB (max_download_mb)"
            if chromium.downloads is None:
                await self._limit_disk_use(source, chromium)
            if await source.failure():
                raise ToolError(f"It was cut off, or is larger than {too_large}.")
            with open(chromium.take_download(await source.path()), "rb") as file:  # noqa: ASYNC230
                if os.fstat(file.fileno()).st_size > self._max_mb * 2**20:
                    raise ToolError(f"It is larger than {too_large}.")
                async with self._naming:
                    path = await self._free_path(source.suggested_filename)
                    entry.path = await self._copy(anyio.wrap_file(file), path)
        except (ToolError, pw.Error, OSError) as error:
            entry.error = str(error)
        finally:
            entry.state = "saved" if entry.path else "failed"
            self._running -= 1
            self._finished.notify()

    async def _limit_disk_use(self, source: pw.Download, chromium: Chromium) -> None:
        """Wait for a download to the host's disk, and cancel it if all of them pass `disk_mb`."""
        measure = chromium.processes.download_bytes
        while await anyio.to_thread.run_sync(measure) <= self._disk_mb * 2**20:
            with anyio.move_on_after(_DISK_CHECK_INTERVAL):
                await source.failure()
                return
        await source.cancel()
        with suppress(pw.Error):  # there is a file only if it had just finished
            await source.delete()
        raise OverLimit(f"Downloads under way may hold {self._disk_mb} MB (box.limits.disk_mb).")

    async def _free_path(self, suggestion: str) -> str:
        stem, suffix = posixpath.splitext(posixpath.basename(clean(suggestion)))
        stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore").lstrip(".") or "download"
        numbers = count(2)
        path = f"{FOLDER}/{stem}{suffix[:12]}"
        while await self._exists(path):
            path = f"{FOLDER}/{stem}-{next(numbers)}{suffix[:12]}"
        return path

    async def _exists(self, path: str) -> bool:
        try:
            with await self._box.open(files.read, path) as channel:
                await channel.message(int)
        except BoxError as error:
            if error.errno == errno.ENOENT:
                return False
            if error.errno not in (errno.EISDIR, errno.EINVAL):
                raise
        return True

    async def _copy(self, file: anyio.AsyncFile[bytes], path: str) -> str:
        with await self._box.open(files.write, path) as channel:
            with suppress(anyio.BrokenResourceError):  # the result says why
                while data := await file.read(_CHUNK_BYTES):
                    await channel.send(data)
                await channel.send_eof()
            return await channel.result()
