"""How the proxy reads a request's target, and rewrites the heads that it passes on."""

import re
from dataclasses import dataclass, field
from http import HTTPStatus

import h11

from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError

Headers = list[tuple[bytes, bytes]]

_HOST = rb"(?P<host>\[[^\]/]+\]|[^:/?#@\[\]]+)"
_TUNNEL_TARGET = re.compile(_HOST + rb":(?P<port>[0-9]{1,5})")
_URL_TARGET = re.compile(
    rb"(?:http|ws)://(?:[^/?#@]*@)?(?P<authority>" + _HOST + rb"(?::(?P<port>[0-9]{0,5}))?)"
    rb"(?P<path>[/?].*)?",
    re.IGNORECASE,
)
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_FRAMING = {b"content-length", b"transfer-encoding"}
_STATUSES: dict[type[ToolError], HTTPStatus] = {
    InvalidParams: HTTPStatus.BAD_REQUEST,
    NotPermitted: HTTPStatus.FORBIDDEN,
    OverLimit: HTTPStatus.SERVICE_UNAVAILABLE,
    TimedOut: HTTPStatus.GATEWAY_TIMEOUT,
}


@dataclass(frozen=True, slots=True)
class Destination:
    """The server that a request is for. An IPv6 host has no brackets."""

    host: str
    port: int


@dataclass(frozen=True, slots=True)
class Response:
    """An answer that the proxy gives itself, after which it closes the connection."""

    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: dict[str, str] = field(default_factory=dict)
    reason: str = ""

    @classmethod
    def for_error(cls, error: ToolError) -> "Response":
        """Report an error, in the reason phrase too: of a failed tunnel, pip shows only that."""
        return cls(
            _STATUSES.get(type(error), HTTPStatus.BAD_GATEWAY),
            f"{error}\n".encode(),
            headers={"X-Content-Type-Options": "nosniff"},
            reason=re.sub(r"[^ -~]", "?", str(error)),
        )

    def events(self, method: bytes) -> list[h11.Event]:
        """The h11 events that send it in answer to a request with this method."""
        framing = {"Content-Length": str(len(self.body)), "Connection": "close"}
        headers = {"Content-Type": self.content_type} | framing | self.headers
        head = h11.Response(status_code=self.status, reason=self.reason, headers=[*headers.items()])
        return [head, *([] if method == b"HEAD" else [h11.Data(self.body)]), h11.EndOfMessage()]


def tunnel_destination(request: h11.Request) -> Destination:
    """Read the `host:port` of a CONNECT request."""
    if not (match := _TUNNEL_TARGET.fullmatch(request.target)):
        raise InvalidParams("CONNECT takes host:port.")
    return _destination(match)


def rewrite_request(request: h11.Request, base: bytes = b"") -> tuple[Destination, h11.Request]:
    """Turn `GET http://host/path` into where to connect and the `GET /path` to send there.

    Inside a tunnel a request has only the path, and `base` is the `http://host` before it.
    """
    match = _URL_TARGET.fullmatch(base + request.target)
    if not match or (base and not request.target.startswith(b"/")):
        raise InvalidParams(
            "This is a proxy: send a whole http:// URL, or CONNECT host:port for anything else."
        )
    path = match["path"] or b""
    return _destination(match), h11.Request(
        method=request.method,
        target=path if path.startswith(b"/") else b"/" + path,
        headers=headers_for(match["authority"], request) + _upgrade(request),
    )


def headers_for(host: bytes, request: h11.Request) -> Headers:
    """A request's headers for the next hop, whatever host they named."""
    return [(b"Host", host), *(h for h in end_to_end(request) if h[0].lower() != b"host")]


def rewrite_response(
    response: h11.Response | h11.InformationalResponse,
) -> h11.Response | h11.InformationalResponse:
    """A server's response head, as it is passed to the client."""
    headers = headers_to_forward(response)
    return type(response)(status_code=response.status_code, reason=response.reason, headers=headers)


def headers_to_forward(head: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers that a proxy passes on, an offer or an acceptance of an upgrade included."""
    return end_to_end(head) + _upgrade(head)


def _destination(match: re.Match[bytes]) -> Destination:
    return Destination(match["host"].decode().strip("[]").lower(), int(match["port"] or 80))


def end_to_end(head: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers that a proxy passes on: all but the hop-by-hop ones."""
    dropped = _HOP_BY_HOP | {
        token.strip().lower()
        for name, value in head.headers
        if name == b"connection"
        for token in value.split(b",")
    }
    # The next hop must find the end of the body exactly where we do.
    dropped -= _FRAMING
    if any(name == b"transfer-encoding" for name, _ in head.headers):
        dropped.add(b"content-length")
    return [header for header in head.headers.raw_items() if header[0].lower() not in dropped]


def _upgrade(head: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    offers = [(b"Upgrade", value) for name, value in head.headers if name == b"upgrade"]
    return [(b"Connection", b"Upgrade"), *offers] if offers else []
