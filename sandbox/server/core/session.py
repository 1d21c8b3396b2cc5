"""A session: one box, and the resources that its calls have opened."""

import secrets
from collections.abc import Awaitable
from typing import Any

from sandbox.context import Emit, current_session_id
from sandbox.owner import Owner
from sandbox.server.core.registry import Entry
from sandbox.server.core.resource import Resource
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.service import Service
from schemas.errors import InvalidParams, Unavailable
from schemas.rpc import Params


class Session:
    """Making one costs nothing: the box and each resource start at first need."""

    def __init__(self, runtime: Runtime, owner: Owner) -> None:
        self.id = secrets.token_hex(8)
        self.owner = owner
        self.box = runtime.boxes.new_box()
        self._runtime = runtime
        self._resources: dict[str, Resource] = {}

    @property
    def open_resources(self) -> list[str]:
        return [name for name, resource in self._resources.items() if resource.info is not None]

    def call(self, entry: Entry, params: Params, emit: Emit) -> Awaitable[Any]:
        tool = entry.tool
        arguments = tool.check(params)
        context = {
            "worker_id": self.id,
            "box": self.box,
            "emit": emit,
            "session_info": {},
            "session_owner": self.owner,
        }
        if entry.service:
            return self._resource(entry.service).call(tool, arguments, context)
        if entry.problem:
            raise Unavailable(f"{tool.name} is unavailable: {entry.problem}")
        return tool.run(arguments, context)

    async def open_resource(self, name: str, options: dict[str, Any], emit: Emit) -> None:
        if name == "box":
            await self.box.start(options)
        else:
            await self._resource(self._runtime.registry.find_service(name)).open(emit, options)

    async def close_resource(self, name: str) -> None:
        if name == "box":
            raise InvalidParams(
                "The box lasts as long as its session. session:reset gives a new one."
            )
        await self._resource(self._runtime.registry.find_service(name)).close()

    async def end(self) -> None:
        """Clean up every resource, newest first, and then the box. Cancel its calls before this."""
        current_session_id.set(self.id)
        for resource in sorted(self._resources.values(), key=lambda r: -r.opened_at):
            await resource.end()
        await self.box.destroy()

    def _resource(self, service: Service) -> Resource:
        if service.name not in self._resources:
            runtime = self._runtime
            self._resources[service.name] = Resource(
                service, self.id, self.owner, self.box, runtime.hooks, runtime.cleanup_timeout
            )
        return self._resources[service.name]
