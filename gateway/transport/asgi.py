"""Letting an ASGI application, such as the MCP SDK's, answer a request."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from gateway.transport.http import ClientGone, Exchange, Request

Message = MutableMapping[str, Any]
Application = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]],
    Awaitable[None],
]


async def run_application(
    application: Application,
    request: Request,
    body: bytes,
    exchange: Exchange,
    extra_headers: Mapping[str, str],
) -> int:
    """Stream the application's response, and return its status."""
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": request.version.removeprefix("HTTP/"),
        "method": request.method,
        "path": request.path,
        "query_string": b"",  # it may hold the token
        "headers": [
            (name.lower().encode(), value.encode("latin-1"))
            for name, value in request.headers.raw_items()
        ],
    }
    unread = [body]
    status: int | None = None

    async def receive() -> Message:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        await exchange.connection.wait_for_eof()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal status
        with suppress(ClientGone):  # which the application learns from `receive`
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [(name.decode(), value.decode()) for name, value in message["headers"]]
                await exchange.send_head(status, [*headers, *extra_headers.items()])
            else:
                await exchange.send_piece(message.get("body", b""))

    await application(scope, receive, send)
    if status is None:
        raise ClientGone
    return status
