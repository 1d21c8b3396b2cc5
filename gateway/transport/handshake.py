"""What a client's opening request says: its token, its origin and its wishes."""

import ipaddress
import re
from collections.abc import Collection, Mapping
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote, urlsplit

from websockets import Subprotocol
from websockets.datastructures import Headers

SUBPROTOCOL = Subprotocol("towline")
#: A page can't see an HTTP refusal. One that offers this is told "not now" over a socket instead.
BUSY_SUBPROTOCOL = Subprotocol("towline.busy")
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
    for offer in offered_subprotocols(headers):
        if offer.startswith("bearer."):
            return offer.removeprefix("bearer.")
        if offer.startswith("bearer-escaped."):  # a subprotocol can't hold `/` or `=`
            return unquote(offer.removeprefix("bearer-escaped."))
    return query.get("token")


def offered_subprotocols(headers: Headers) -> list[str]:
    offers = ",".join(headers.get_all("Sec-WebSocket-Protocol"))
    return [offer.strip() for offer in offers.split(",")]


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    for origin in headers.get_all("Origin"):
        if not _is_welcome(origin.lower(), headers.get_all("Host"), allowed):
            raise Rejection(
                HTTPStatus.FORBIDDEN,
                "This page's origin may not connect. Add it to server.allowed_origins.",
            )


def wanted_max_frame(query: Mapping[str, str]) -> int:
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
