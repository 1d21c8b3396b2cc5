"""What a client's opening request says: its token, its origin and its wishes."""

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from websockets import Subprotocol
from websockets.datastructures import Headers

SUBPROTOCOL = Subprotocol("towline")
DEFAULT_MAX_FRAME = 1024 * 1024
LARGEST_MAX_FRAME = 256 * 1024 * 1024


class Rejection(Exception):
    """An HTTP answer in place of a session."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def split_target(target: str) -> tuple[str, dict[str, str]]:
    """Return the path and the query. A `+` stays one, as base64 tokens are pasted unescaped."""
    path, _, query = target.partition("?")
    return path, dict(parse_qsl(query.replace("+", "%2B")))


def presented_token(headers: Headers, query: Mapping[str, str]) -> str | None:
    for value in headers.get_all("Authorization"):
        scheme, _, token = value.partition(" ")
        if scheme.lower() == "bearer":
            return token.strip()
    for offer in ",".join(headers.get_all("Sec-WebSocket-Protocol")).split(","):
        if offer.strip().startswith("bearer."):
            return offer.strip().removeprefix("bearer.")
    return query.get("token")


def select_subprotocol(_: object, offers: Sequence[Subprotocol]) -> Subprotocol | None:
    return SUBPROTOCOL if SUBPROTOCOL in offers else None


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    for origin in headers.get_all("Origin"):
        if not _is_welcome(origin.lower(), headers.get_all("Host"), allowed):
            raise Rejection(
                HTTPStatus.FORBIDDEN,
                "This page's origin may not connect. Add it to server.allowed_origins.",
            )


def wanted_max_frame(query: Mapping[str, str]) -> int:
    text = query.get("max_frame", str(DEFAULT_MAX_FRAME))
    if text.isdecimal() and len(text) < 20 and int(text) >= DEFAULT_MAX_FRAME:
        return min(int(text), LARGEST_MAX_FRAME)
    raise Rejection(
        HTTPStatus.BAD_REQUEST, f"max_frame must be a number of bytes, {DEFAULT_MAX_FRAME} or more."
    )


def _is_welcome(origin: str, hosts: list[str], allowed: Collection[str]) -> bool:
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
