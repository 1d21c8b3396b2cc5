"""No confinement at all: processes run on the host, as the gateway's user. For trusted code."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from sandbox.boxes.bundle import SUPERVISOR_ARGV
from sandbox.boxes.linux.local_process import run_locally
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.boxes.supervisor.scratch import new_scratch_path, sweep_scratch
from sandbox.concurrency.background import Background
from sandbox.in_box import SYSTEM_PATH


class UnconfinedProvider(Provider):
    try_at_start = True

    async def prepare(self, background: Background) -> None:
        await anyio.to_thread.run_sync(sweep_scratch, tempfile.gettempdir())

    def describe(self) -> list[str]:
        return ["boxes are not confined, and no limits apply"]

    @asynccontextmanager
    async def open(self, options: BoxOptions) -> AsyncIterator[Place]:
        scratch = new_scratch_path(tempfile.gettempdir())
        path = os.environ.get("PATH", SYSTEM_PATH)
        argv = ["env", f"PATH={path}", "LANG=C.UTF-8", *SUPERVISOR_ARGV]
        try:
            async with run_locally(argv, exit_timeout=30) as process:
                yield Place.unconfined(process.stream, scratch, process.startup_error)
        finally:
            with anyio.CancelScope(shield=True):
                if await anyio.Path(scratch).exists():  # its supervisor was killed
                    await anyio.to_thread.run_sync(sweep_scratch, tempfile.gettempdir())


PROVIDER = UnconfinedProvider
