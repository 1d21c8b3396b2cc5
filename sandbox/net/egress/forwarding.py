"""Plain HTTP through a company's proxy that refuses to tunnel it."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import h11
from anyio.abc import ByteStream

from sandbox.net.egress import messages
from sandbox.net.egress.streams import MAX_HEAD_BYTES, HttpPeer
from schemas.errors import ToolError

_CLOSE = (b"Connection", b"close")
_ABOUT_THE_BODY = (b"content-", b"transfer-encoding")


class ForwardedStream(ByteStream):
    """A connection to a web server that carries one request, by way of a company's proxy.

    It is a stream because `Egress.connect` returns one, to HTTP clients and tunnels alike. Its
    writer is untrusted, and the company's proxy would connect anywhere for us. So every byte is
    parsed, and what follows the first request is dropped.

    Args:
        site: The host that the policy has judged, as a URL spells it.
        login: The headers that the proxy wants, which must never come back to the writer.
    """

    def __init__(self, proxy: ByteStream, site: str, login: messages.Headers) -> None:
        self._proxy = HttpPeer(proxy, h11.CLIENT)
        self._client = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._site = site
        self._login = login
        self._method = b""
        self._unread = b""

    async def send(self, item: bytes) -> None:
        if item and self._is_request_unfinished():
            self._client.receive_data(item)
        with _protocol_errors_as_broken():
            while self._is_request_unfinished() and isinstance(
                event := self._client.next_event(), h11.Event
            ):
                await self._proxy.send(
                    self._for_proxy(event) if isinstance(event, h11.Request) else event
                )

    async def send_eof(self) -> None:
        # After a whole request, a proxy would take it for a hang-up.
        if self._is_request_unfinished():
            await self._proxy.stream.send_eof()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        with _protocol_errors_as_broken():
            while not self._unread:
                if self._client.our_state not in (h11.IDLE, h11.SEND_RESPONSE, h11.SEND_BODY):
                    raise anyio.EndOfStream
                events = self._for_client(await self._proxy.receive())
                self._unread = b"".join(self._client.send(event) or b"" for event in events)
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def aclose(self) -> None:
        await self._proxy.stream.aclose()

    def _is_request_unfinished(self) -> bool:
        return self._client.their_state in (h11.IDLE, h11.SEND_BODY)

    def _for_proxy(self, request: h11.Request) -> h11.Request:
        self._method = request.method
        # The proxy itself may answer TRACE, with a copy of the request and so of our login.
        if request.method.upper() in (b"CONNECT", b"TRACE") or not request.target.startswith(b"/"):
            raise anyio.BrokenResourceError("only requests for pages can be forwarded")
        site = self._site.encode()
        headers = [*messages.headers_for(site, request), *self._login, _CLOSE]
        target = b"http://" + site + request.target
        return h11.Request(method=request.method, target=target, headers=headers)

    def _for_client(self, event: h11.Event) -> list[h11.Event]:
        if isinstance(event, h11.Response):
            return self._answer(event)
        if self._client.their_http_version != b"1.1" and not isinstance(event, h11.Data):
            # HTTP/1.0 has neither interim responses nor trailers.
            return [] if isinstance(event, h11.InformationalResponse) else [h11.EndOfMessage()]
        return [event]

    def _answer(self, response: h11.Response) -> list[h11.Event]:
        status, received = response.status_code, dict(response.headers)
        if status == 407 or b"x-squid-error" in received:
            cause = f"The gateway's proxy answered {status} for {self._site}."
            return messages.Response.for_error(ToolError(cause)).events(self._method)
        headers = [*messages.end_to_end(response), _CLOSE]
        ending: list[h11.Event] = []
        # Squid's error pages quote the request, login and all, and may look like any site's.
        if self._login and status >= 400 and b"html" in received.get(b"content-type", b"").lower():
            headers = [h for h in headers if not h[0].lower().startswith(_ABOUT_THE_BODY)]
            headers.append((b"Content-Length", b"0"))
            ending.append(h11.EndOfMessage())
        return [h11.Response(status_code=status, reason=response.reason, headers=headers), *ending]


@contextmanager
def _protocol_errors_as_broken() -> Iterator[None]:
    try:
        yield
    except h11.ProtocolError as error:
        raise anyio.BrokenResourceError("only HTTP can be forwarded") from error
