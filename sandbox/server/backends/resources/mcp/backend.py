"""The backend: it learns a server's tools, serves them, and gives each session its connection."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct

from sandbox.concurrency.background import import_off_loop
from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends import Backend, Box, Emit, ToolError
from schemas.errors import ConfigError

from .settings import McpSettings

if TYPE_CHECKING:
    from mcp import types

    from .connection import Connection

logger = logging.getLogger(__name__)

#: Seconds that the gateway's readiness waits for a server's tools. They may still come later.
_WARM_UP_WAIT = 10
_LONGEST_RETRY_DELAY = 30
_LONGEST_NAME = 64


class Media(Struct, omit_defaults=True):
    """A picture, a sound or a file. `data` is base64."""

    mime: str | None = None
    uri: str | None = None
    data: str | None = None
    text: str | None = None


class Result(Struct, omit_defaults=True):
    """What a server's tool returned."""

    text: str
    #: The same for programs, if the server gives it.
    structured: Any = None
    images: list[Media] = []
    attachments: list[Media] = []


class McpBackend(Backend):
    """One MCP server. Its tools are those of a connection that no session has touched.

    So nothing that a session makes its own server say becomes a tool for the others.
    """

    Settings = McpSettings
    settings: McpSettings

    def __init__(self) -> None:
        self.needs_box = self.settings.scope == "box"
        self._shared: Connection | None = None
        self._served: dict[str, types.Tool] = {}
        self._listed = anyio.Event()
        self._is_stale = True
        self._became_stale = Notifier()

    async def warmup(self) -> None:
        await import_off_loop(f"{__package__}.connection")
        if self.settings.scope == "shared":
            self._shared = self._connection(on_change=self._note_change)
        self._listing = self.background.keep_running(self._keep_tools_listed)
        with anyio.move_on_after(_WARM_UP_WAIT):
            await self._listed.wait()

    async def shutdown(self) -> None:
        self._listing.cancel()
        if self._shared:
            await self._shared.close()

    async def initialize(self, worker_id: str, config: dict[str, Any], box: Box) -> dict[str, Any]:
        return {"connection": self._shared or self._connection(box if self.needs_box else None)}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        if not self._shared:
            await session_info["connection"].close()

    def _connection(
        self, box: Box | None = None, on_change: Callable[[], None] | None = None
    ) -> "Connection":
        from .connection import Connection

        return Connection(
            self.name,
            self.settings,
            self.config_directory,
            self.host_limits,
            self.background,
            box,
            on_change,
        )

    def _note_change(self) -> None:
        self._is_stale = True
        self._became_stale.notify()

    async def _keep_tools_listed(self) -> None:
        delay = 1
        while True:
            while not self._is_stale:
                await self._became_stale.wait()
            self._is_stale = False
            try:
                await self._serve(await self._fetch_tools())
                delay = 1
            except ToolError as error:
                logger.warning("%s Trying again in %d s.", error, delay)
                self._is_stale = True
            self._listed.set()
            await anyio.sleep(delay)
            delay = min(delay * 2, _LONGEST_RETRY_DELAY)

    async def _fetch_tools(self) -> "list[types.Tool]":
        if self._shared:
            return await self._shared.list_tools()
        async with AsyncExitStack() as stack:
            box = await stack.enter_async_context(self.temporary_box()) if self.needs_box else None
            connection = self._connection(box)
            stack.push_async_callback(connection.close)
            return await connection.list_tools()

    async def _serve(self, tools: "list[types.Tool]") -> None:
        """Make the backend's tools match the server's. One that can't be served is left out."""
        uses = Counter(map(_as_action, {tool.name for tool in tools}))
        wanted = {self._name_for(tool.name, uses): tool for tool in tools}
        for name, tool in list(self._served.items()):
            if wanted.get(name) != tool:
                self.remove_tool(name)
                del self._served[name]
        for name, tool in wanted.items():
            if name not in self._served:
                try:
                    await self._add(name, tool)
                    self._served[name] = tool
                except ConfigError as error:
                    logger.warning("A tool of the MCP server %s is left out: %s", self.name, error)

    def _name_for(self, original: str, uses: Counter[str]) -> str:
        """Return a tool's name here. A digest ends one that is too long, or would be another's."""
        action = _as_action(original)
        name = f"{self.name}:{action}"
        if len(name) > _LONGEST_NAME or (action != original and uses[action] > 1):
            digest = hashlib.sha256(original.encode()).hexdigest()[:6]
            return f"{name[: _LONGEST_NAME - 7]}_{digest}"
        return name

    async def _add(self, name: str, tool: "types.Tool") -> None:
        async def call(
            arguments: dict[str, Any], session_info: dict[str, Any], emit: Emit
        ) -> Result:
            return _convert(await session_info["connection"].call(tool.name, arguments, emit))

        await self.add_tool(
            name,
            call,
            input_schema=tool.input_schema,
            description=tool.description or tool.title or tool.name,
            concurrent=True,
            read_only=bool(tool.annotations and tool.annotations.read_only_hint),
        )


def _as_action(name: str) -> str:
    """A name in the form that model APIs accept. MCP also allows dots, and any first character."""
    action = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return action if action[:1].isalpha() else f"tool_{action}"


def _convert(answer: "types.CallToolResult") -> Result:
    texts, images, attachments = [], [], []
    for block in answer.content:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "image":
            images.append(Media(block.mime_type, data=block.data))
        elif block.type == "audio":
            attachments.append(Media(block.mime_type, data=block.data))
        elif block.type == "resource":
            file = block.resource
            data, text = getattr(file, "blob", None), getattr(file, "text", None)
            attachments.append(Media(file.mime_type, file.uri, data, text))
        else:
            texts.append(f"{block.name}: {block.uri}")
    if answer.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and gave no reason.")
    return Result("\n".join(texts), answer.structured_content, images, attachments)
