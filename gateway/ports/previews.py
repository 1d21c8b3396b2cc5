"""Previews: unguessable host names, each of which leads to one port of one session's box."""

import base64
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio

from gateway.auth.credentials import digest
from gateway.ports.idle import IdleConnection
from gateway.transport.http import Rejection
from schemas.config import ServerConfig
from schemas.errors import OverLimit, Unavailable

if TYPE_CHECKING:
    from gateway.sessions.live import LiveSession

MAX_PREVIEWS = 64
#: For each session, through its previews and forwarded ports together.
MAX_CONNECTIONS = 512

#: A DNS label has 63 characters: 26 for the secret, a dash, and the rest for the replica's name.
_REPLICA = "[a-z0-9-]{0,35}[a-z0-9]"
_LABEL = rf"[a-z2-7]{{26}}(?:-{_REPLICA})?"
_LOOPBACK_HOST = re.compile(r"(?:(?:[^:]+\.)?localhost|127\.[0-9.]+|\[::1\])(:[0-9]{1,5})?", re.I)


@dataclass(eq=False)
class Preview:
    """One exposed port."""

    live: "LiveSession"
    #: The session that exposed it. After `session:reset`, `live` holds another.
    session_id: str
    port: int
    #: The first label of its host name.
    label: str
    url: str
    keep_host: bool
    #: The requests that are being relayed.
    scopes: set[anyio.CancelScope] = field(default_factory=set)
    idle: IdleConnection = field(default_factory=IdleConnection)

    @property
    def is_current(self) -> bool:
        return not self.live.ending and self.live.session.id == self.session_id


class Previews:
    """A gateway's open previews, and the count of each session's connections."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        # Another gateway on this machine may have given out a name under `localhost`.
        domains = ["localhost"]
        if config.preview_url:
            domains.append(re.escape(config.preview_url.partition("*.")[2].partition(":")[0]))
        self._name = re.compile(rf"(?:\w+://)?({_LABEL})\.(?:{'|'.join(domains)})\.?(?:[:/]|$)")
        self._by_label: dict[bytes, Preview] = {}
        self._by_session: dict[LiveSession, dict[int, Preview]] = {}
        self._connections: Counter[LiveSession] = Counter()

    def label_in(self, address: str) -> str | None:
        """Return the first label of a host or a URL, if it has the form of a preview's."""
        return match[1] if (match := self._name.match(address.lower())) else None

    def find(self, address: str) -> Preview | None:
        """Return the open preview that a host or a URL names."""
        preview = self._by_label.get(digest(self.label_in(address) or ""))
        return preview if preview and preview.is_current else None

    def of(self, live: "LiveSession") -> dict[int, Preview]:
        """A session's open previews, by port."""
        for preview in list(self._by_session.get(live, {}).values()):
            if not preview.is_current:
                self.close(preview)
        return self._by_session.get(live, {})

    def expose(
        self, live: "LiveSession", port: int, *, keep_host: bool, gateway_host: str
    ) -> Preview:
        """Return the port's preview, making it if need be.

        Args:
            gateway_host: The Host header with which the caller reached the gateway.
        """
        exposed = self.of(live)
        if preview := exposed.get(port):
            preview.keep_host = keep_host
            return preview
        if len(exposed) >= MAX_PREVIEWS:
            raise OverLimit(f"A session may expose {MAX_PREVIEWS} ports. Use port:close.")
        label = self._new_label()
        url = self.url_pattern(gateway_host).replace("*", label)
        preview = Preview(live, live.session.id, port, label, url, keep_host)
        self._by_label[digest(label)] = self._by_session.setdefault(live, {})[port] = preview
        return preview

    def close(self, preview: Preview) -> None:
        """End a preview, and the requests that it is serving."""
        del self._by_label[digest(preview.label)], self._by_session[preview.live][preview.port]
        preview.idle.close()
        for scope in preview.scopes:
            scope.cancel()

    def forget(self, live: "LiveSession") -> None:
        """Close the previews of a session that has ended."""
        for preview in list(self._by_session.get(live, {}).values()):
            self.close(preview)
        self._by_session.pop(live, None)

    @contextmanager
    def connection_to(self, live: "LiveSession") -> Iterator[None]:
        """Count one connection to a session's box, or raise Rejection if it has too many."""
        if self._connections[live] >= MAX_CONNECTIONS:
            message = f"This session's ports have {MAX_CONNECTIONS} connections already."
            raise Rejection(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})
        self._connections[live] += 1
        try:
            yield
        finally:
            self._connections[live] -= 1
            if not self._connections[live]:
                del self._connections[live]

    def _new_label(self) -> str:
        secret = base64.b32encode(secrets.token_bytes(17))[:26].decode().lower()
        if not (replica := self._config.replica):
            return secret
        if not re.fullmatch(_REPLICA, replica):
            raise Unavailable(
                "A preview's host name holds server.replica, which must then be at most 36 "
                "lower-case letters, digits and dashes."
            )
        return f"{secret}-{replica}"

    def url_pattern(self, gateway_host: str) -> str:
        """A preview's URL with `*` for its label. Raises Unavailable if there can be none."""
        if self._config.preview_url:
            return self._config.preview_url
        if not (match := _LOOPBACK_HOST.fullmatch(gateway_host)):
            raise Unavailable(
                "This gateway is on another machine, where no name under `localhost` leads. The "
                "operator can set server.preview_url. `towline forward` needs no set-up."
            )
        return f"{'https' if self._config.tls else 'http'}://*.localhost{match[1] or ''}"
