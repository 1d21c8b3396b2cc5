"""What all sessions share: the tools, their backends and the source of boxes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from sandbox.boxes.box import Box
from sandbox.boxes.manager import BoxManager
from sandbox.concurrency.background import Background, open_background
from sandbox.concurrency.readiness import Readiness
from sandbox.config import ConfigFile
from sandbox.owner import MAIN_TOKEN_NAME, Owner
from sandbox.server.core.loader import load_registry
from sandbox.server.core.registry import RegisteredTool


class Runtime:
    """The running backends and box manager. Making one checks the whole configuration."""

    #: Where sessions run `initialize` and `cleanup`. Set while running.
    hooks: Background

    def __init__(self, file: ConfigFile) -> None:
        self.registry = load_registry(file)
        self.boxes = BoxManager(file)
        self.cleanup_timeout = file.config.server.cleanup_timeout
        hosts = self.registry.hosts.values()
        self.warming = [self.boxes.readiness, *(host.readiness for host in hosts)]
        self.boxes.spares.preparers += [
            host.backend.prepare_box for host in hosts if not host.readiness.problem
        ]

    @property
    def settled(self) -> bool:
        return all(readiness.settled.is_set() for readiness in self.warming)

    def problem(self, entry: RegisteredTool) -> str | None:
        """Say why a tool is known to be unavailable."""
        if (host := entry.host) is None:
            return entry.problem
        box_problem = self.boxes.readiness.problem if host.backend.needs_box else None
        return host.readiness.problem or box_problem

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warm up side by side, without waiting. End every session before leaving the block."""
        hosts = self.registry.hosts.values()
        async with self.boxes.running(), open_background() as backend_tasks:
            try:
                async with open_background() as warmups, open_background() as self.hooks:
                    for host in hosts:
                        host.backend.host_limits = self.boxes.host_limits
                        host.backend.temporary_box = self._temporary_box
                        warmups.start(host.warm_up, backend_tasks)
                    for readiness in self.warming:
                        warmups.start(self._note_settling, readiness)
                    yield
                    with anyio.move_on_after(self.cleanup_timeout):
                        await self.hooks.wait_until_idle()
            finally:
                for host in reversed(hosts):
                    if host.readiness.attempted and not host.readiness.problem:
                        await host.finish("shutdown", timeout=self.cleanup_timeout)

    async def _note_settling(self, readiness: Readiness) -> None:
        await readiness.settled.wait()
        self.registry.note_change()

    @asynccontextmanager
    async def _temporary_box(self) -> AsyncIterator[Box]:
        box = self.boxes.new_box(Owner.new_anonymous(MAIN_TOKEN_NAME))
        try:
            yield box
        finally:
            with anyio.CancelScope(shield=True):
                await box.destroy()
