"""What all sessions share: the tools, their backends and the source of boxes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from sandbox.boxes.manager import Boxes
from sandbox.concurrency.background import Background, open_background
from sandbox.config import ConfigFile
from sandbox.server.core.loader import load_registry
from sandbox.server.core.registry import Entry


class Runtime:
    """Making one checks the whole configuration, and raises ConfigError at any mistake."""

    #: Where sessions run `initialize` and `cleanup`. Set while running.
    hooks: Background

    def __init__(self, file: ConfigFile) -> None:
        self.registry = load_registry(file)
        self.boxes = Boxes(file)
        self.cleanup_timeout = file.config.server.cleanup_timeout
        self.warming = [
            self.boxes.readiness,
            *(s.readiness for s in self.registry.services.values()),
        ]

    @property
    def settled(self) -> bool:
        return all(readiness.settled.is_set() for readiness in self.warming)

    def problem(self, entry: Entry) -> str | None:
        """Say why a tool is known to be unavailable."""
        if (service := entry.service) is None:
            return entry.problem
        box_problem = self.boxes.readiness.problem if service.backend.needs_box else None
        return service.readiness.problem or box_problem

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warm up side by side, without waiting. End every session before leaving the block."""
        services = self.registry.services.values()
        async with self.boxes.running(), open_background() as backend_tasks:
            try:
                async with open_background() as warmups, open_background() as self.hooks:
                    for service in services:
                        service.backend.host_limits = self.boxes.host_limits
                        warmups.start(service.warm_up, backend_tasks)
                    yield
                    with anyio.move_on_after(self.cleanup_timeout):
                        await self.hooks.wait_until_idle()
            finally:
                for service in reversed(services):
                    if service.readiness.attempted and not service.readiness.problem:
                        await service.finish("shutdown", timeout=self.cleanup_timeout)
