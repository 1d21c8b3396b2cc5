"""The request that opens a WebSocket: checking it, reading its token and options, accepting it."""

import ipaddress
import re
from collections.abc import Collection, Mapping
from http import HTTPStatus
from urllib.parse import unquote, urlsplit

import websockets
from websockets.server import ServerProtocol

from gateway.transport.http import Rejection, Request, Upgrade
from gateway.transport.websocket import SocketHandler, WebSocket
from schemas.config import ServerConfig

SUBPROTOCOL = "towline"
#: A page can't see an HTTP refusal. One that offers this is told "not now" over a socket instead.
BUSY_SUBPROTOCOL = "towline.busy"
DEFAULT_MAX_FRAME = 1024 * 1024
LARGEST_MAX_FRAME = 256 * 1024 * 1024
#: A frame up to this many times the limit is refused with an error, and the session lives on.
_OVERSIZE_TOLERANCE = 4
#: Seconds. Proxies commonly end a connection that is silent for 30 or 60.
_MAX_PING_INTERVAL = 20


def wants_websocket(request: Request) -> bool:
    """Whether a request asks for a WebSocket. Other upgrades, such as `h2c`, may be ignored."""
    return "websocket" in map(str.lower, request.header_list("Upgrade"))


class Handshake:
    """A valid request for a WebSocket, not yet answered. An invalid one raises Rejection."""

    def __init__(self, request: Request) -> None:
        if request.has_body:
            raise Rejection(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "A handshake may have no body.")
        self.subprotocols = request.header_list("Sec-WebSocket-Protocol")
        self._response = response = ServerProtocol().accept(
            websockets.Request(request.path, request.headers, request.method, request.version)
        )
        if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            # Its message is left out, as it quotes a faulty header, which may hold the token.
            raise Rejection(
                response.status_code,
                "This is not a valid WebSocket handshake. It needs GET, HTTP/1.1, "
                "`Connection: Upgrade`, a Sec-WebSocket-Key, version 13, and subprotocols "
                "without `/`, `=` or spaces (send such a token as `bearer-escaped.`).",
                {"Sec-WebSocket-Version": "13"}
                | {k: v for k, v in response.headers.raw_items() if k in ("Allow", "Upgrade")},
            )

    def accept(self, subprotocol: str, config: ServerConfig, serve: SocketHandler) -> Upgrade:
        """Return the answer that gives `serve` the socket. It names `subprotocol`, if offered."""
        if subprotocol in self.subprotocols:
            self._response.headers["Sec-WebSocket-Protocol"] = subprotocol
        max_size = config.max_frame_bytes * _OVERSIZE_TOLERANCE
        ping_interval = min(_MAX_PING_INTERVAL, config.dead_peer_timeout / 3)
        return Upgrade(
            self._response.serialize(),
            lambda connection: serve(WebSocket(connection, max_size, ping_interval)),
        )


def presented_token(request: Request) -> str:
    """Return the token from a header, a subprotocol or the query. It is empty if there is none."""
    for value in request.headers.get_all("Authorization"):
        scheme, _, token = value.partition(" ")
        if scheme.lower() == "bearer":
            return token.strip()
    for offer in request.header_list("Sec-WebSocket-Protocol"):
        if offer.startswith("bearer."):
            return offer.removeprefix("bearer.")
        if offer.startswith("bearer-escaped."):  # a subprotocol can't hold `/` or `=`
            return unquote(offer.removeprefix("bearer-escaped."))
    return request.query.get("token", "")


def check_origin(request: Request, allowed: Collection[str], *, own_pages: bool = True) -> None:
    """Refuse a web page, unless it is on loopback, is the gateway's own or is in `allowed`."""
    own_hosts = request.headers.get_all("Host") if own_pages else []
    for origin in request.headers.get_all("Origin"):
        if not _is_allowed(origin.lower(), own_hosts, allowed):
            raise Rejection(
                HTTPStatus.FORBIDDEN,
                "This page's origin may not connect. Add it to server.allowed_origins.",
            )


def wanted_max_frame(query: Mapping[str, str]) -> int:
    """Return the size in bytes of the largest frame that the client will take."""
    if "max_frame" not in query:
        return DEFAULT_MAX_FRAME
    return min(whole_number(query, "max_frame", at_least=DEFAULT_MAX_FRAME), LARGEST_MAX_FRAME)


def whole_number(query: Mapping[str, str], name: str, *, at_least: int) -> int:
    if re.fullmatch("[0-9]{1,18}", query[name]) and int(query[name]) >= at_least:
        return int(query[name])
    raise Rejection(HTTPStatus.BAD_REQUEST, f"{name} must be a whole number, {at_least} or more.")


def seconds(query: Mapping[str, str], name: str) -> float:
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", text := query.get(name, "0")):
        return float(text)
    raise Rejection(HTTPStatus.BAD_REQUEST, f"{name} must be a number of seconds.")


def _is_allowed(origin: str, hosts: list[str], allowed: Collection[str]) -> bool:
    if any(entry == "*" or entry.lower().rstrip("/") == origin for entry in allowed):
        return True
    try:
        parts = urlsplit(origin)
        name = parts.hostname or ""
        if name == "localhost" or name.endswith(".localhost"):
            return True
        own = bool(name) and parts.netloc in (host.lower() for host in hosts)
        return own or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
