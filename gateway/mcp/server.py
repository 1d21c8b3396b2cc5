"""A session's tools, as an MCP server."""

import itertools
import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import anyio
import msgspec
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from gateway import __version__
from gateway.client import Event, OverLimit, RpcError, Session
from gateway.client.images import replace_images
from sandbox.content.text import Excerpt

#: MCP can only return a file in one piece.
MAX_DOWNLOAD_BYTES = 8 * 1024 * 1024
_PROGRESS_CHARS = 2000
_PROGRESS_SECONDS = 0.1

Context = ServerRequestContext[Any, Any]


async def serve_stdio(session: Session) -> None:
    """Serve until the host closes stdin."""
    for_models: dict[str, bool] = {}

    async def is_withheld(name: str) -> bool:
        if name not in for_models:  # backends may add tools at any time
            with suppress(ConnectionError):  # which the call itself then reports
                for tool in (await session.call("tools:list"))["tools"]:
                    for_models[tool["name"].replace(":", "_")] = tool["traits"]["for_models"]
        # The gateway's own methods, such as `ticket:create`, are no tools.
        return ":" in name or "." in name or not for_models.get(name, True)

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        tools = (await session.call("tools:list", format="anthropic"))["tools"]
        return types.ListToolsResult(tools=[types.Tool(**tool) for tool in tools])

    async def call_tool(
        context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if await is_withheld(params.name):
            return _failure(f"No tool is named {params.name!r}.")
        streamed = _Streamed()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(streamed.report_progress, context)
            result = await _call(session, params, streamed)
            tasks.cancel_scope.cancel()
        return result

    server = Server(
        "towline", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _failure(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


async def _call(
    session: Session, params: types.CallToolRequestParams, streamed: "_Streamed"
) -> types.CallToolResult:
    try:
        async with session.stream(params.name, **params.arguments or {}) as call:
            while event := await call.next_event():
                streamed.add(event)
            return types.CallToolResult(content=streamed.content(await call.result()))
    except RpcError as error:
        return _failure(str(error))
    except ConnectionError as error:
        return _failure(f"The session has ended; restart this MCP server for another. {error}")


class _Streamed:
    """What a call has streamed: output that its result may lack, and progress yet to report."""

    def __init__(self) -> None:
        self._output = Excerpt()
        self._blob = bytearray()
        self._last_image: Any = None
        self._progress = ""

    def add(self, event: Event) -> None:
        data = event.data
        if event.type == "chunk" and isinstance(data, str):
            self._blob += msgspec.convert(data, bytes)
            if len(self._blob) > MAX_DOWNLOAD_BYTES:
                raise OverLimit(f"A download over MCP may be {MAX_DOWNLOAD_BYTES} bytes.")
        elif event.type == "image":
            self._last_image = data
        elif event.type in ("stdout", "stderr"):
            self._output.add(str(data))
            self._progress = (self._progress + str(data))[-_PROGRESS_CHARS:]
        else:
            message = data.get("message", data) if isinstance(data, dict) else data
            self._progress = str(message)[-_PROGRESS_CHARS:]

    async def report_progress(self, context: Context) -> None:
        """Report progress at intervals, as a notification for each event would slow the call."""
        for count in itertools.count(1):
            await anyio.sleep(_PROGRESS_SECONDS)
            if self._progress:
                message, self._progress = self._progress, ""
                await context.session.report_progress(count, message=message)

    def content(self, result: Any) -> list[types.ContentBlock]:
        attachments: list[types.ContentBlock] = []

        def attach(mime: str, data: str) -> str:
            attachments.append(types.ImageContent(mime_type=mime, data=data))
            return f"attachment {len(attachments)}"

        result = replace_images(result, attach)
        if not attachments:
            replace_images(self._last_image, attach)
        fields = result if isinstance(result, dict) else {}
        if self._blob:
            uri = "file://" + quote(str(fields.get("path", "/download")))
            blob = types.BlobResourceContents(uri=uri, blob=msgspec.to_builtins(self._blob))
            attachments.append(types.EmbeddedResource(resource=blob))
        if "stdout" not in fields and (output := str(self._output)):
            attachments.append(types.TextContent(text=output))
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return [types.TextContent(text=text), *attachments]
