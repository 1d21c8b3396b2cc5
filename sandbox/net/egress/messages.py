"""How the proxy reads a request's target, and rewrites the heads that it passes on."""

import re
from dataclasses import dataclass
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
    host: str
    port: int


def read_tunnel_target(request: h11.Request) -> Destination:
    if not (match := _TUNNEL_TARGET.fullmatch(request.target)):
        raise InvalidParams("CONNECT takes host:port.")
    return _target(match)


def rewrite_request(request: h11.Request) -> tuple[Destination, h11.Request]:
    """Turn `GET http://host/path` into where to connect and the `GET /path` to send there."""
    if not (match := _URL_TARGET.fullmatch(request.target)):
        raise InvalidParams(
            "This is a proxy: send a whole http:// URL, or CONNECT host:port for anything else."
        )
    path = match["path"] or b""
    return _target(match), h11.Request(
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
    headers = end_to_end(response) + _upgrade(response)
    return type(response)(status_code=response.status_code, reason=response.reason, headers=headers)


def error_response(error: ToolError) -> tuple[h11.Response, h11.Data]:
    """The message is the reason phrase too: of a failed tunnel, that is all that pip shows."""
    body = f"{error}\n".encode()
    head = h11.Response(
        status_code=_STATUSES.get(type(error), HTTPStatus.BAD_GATEWAY),
        reason=re.sub(r"[^ -~]", "?", str(error)),
        headers=[
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("X-Content-Type-Options", "nosniff"),
            ("Connection", "close"),
        ],
    )
    return head, h11.Data(body)


def _target(match: re.Match[bytes]) -> Destination:
    return Destination(match["host"].decode().strip("[]").lower(), int(match["port"] or 80))


def end_to_end(head: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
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
