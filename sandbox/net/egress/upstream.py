"""The proxy that the gateway's own host must use, as its environment describes it."""

import re
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
import h11
from anyio.abc import ByteStream

from sandbox.net.egress.addresses import Address, Host, authority
from sandbox.net.egress.forwarding import ForwardedStream
from sandbox.net.egress.messages import Headers
from sandbox.net.egress.policy import Rule
from sandbox.net.egress.streams import HttpPeer
from sandbox.net.tls import client_context
from schemas.errors import Unavailable

# A tunnel has no scheme, so its port stands in for one.
_VARIABLES_BY_PORT = {80: ("http_proxy", "all_proxy"), 443: ("https_proxy", "all_proxy")}
_VARIABLES = ("https_proxy", "http_proxy", "all_proxy")
#: How proxies say that they don't tunnel to a port.
_REFUSALS = (400, 403, 405, 501)

_system_trust = cache(client_context)  # slow: it reads every certificate


class Upstream:
    """Chooses a proxy by `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        def read(name: str) -> str:
            return environ.get(name, environ.get(name.upper(), "")).strip()

        exempt = re.split(r"[,\s]+", read("no_proxy"))
        self._urls = {} if "*" in exempt else {name: read(name) for name in _VARIABLES}
        self._exempt = list(_exemptions(exempt))

    def proxy_for(self, host: Host, port: int, addresses: Sequence[Address]) -> "Proxy | None":
        """Return the proxy that leads to `host`, or None if it is reached directly."""
        names = [name for name in _VARIABLES_BY_PORT.get(port, _VARIABLES) if self._urls.get(name)]
        if (
            not names
            or any(address.is_loopback for address in addresses)  # the proxy's is another one
            or any(rule.matches(one, port) for rule in self._exempt for one in (host, *addresses))
        ):
            return None
        return Proxy.parse(names[0], self._urls[names[0]])


@dataclass(frozen=True, slots=True, repr=False)
class Proxy:
    """An HTTP proxy. Its URL can hold a password, so messages name only its variable."""

    variable: str
    host: str
    port: int
    tls: bool
    credentials: bytes | None

    @classmethod
    def parse(cls, variable: str, url: str) -> "Proxy":
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.hostname and parts.scheme in ("http", "https"):
                tls = parts.scheme == "https"
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                credentials = b64encode(login) if parts.username else None
                port = parts.port or (443 if tls else 80)
                return cls(variable, parts.hostname, port, tls, credentials)
        raise Unavailable(f"The gateway's {variable} must be an http:// or https:// URL.")

    async def reach(self, host: Host, port: int, *, as_asked: bool) -> ByteStream:
        """Open a tunnel or, if that is refused for port 80, a way for plain HTTP. Raises OSError.

        Args:
            as_asked: Whether `host` is what the client named, and not an address found for it.
                A proxy tells a web server the host that it was given, so only that will do.
        """
        async with AsyncExitStack() as unless_open:
            stream = await self._connect()
            unless_open.push_async_callback(anyio.aclose_forcefully, stream)
            status = await self._ask_for_tunnel(stream, authority(host, port))
            if status < 300:
                unless_open.pop_all()
                return stream
        if as_asked and port == 80 and status in _REFUSALS:
            site = authority(host, port).removesuffix(":80")
            return ForwardedStream(await self._connect(), site, self._login)
        if status == 407:
            raise OSError(f"{self} wants a valid user name and password (407)")
        raise OSError(
            f"{self} answered {status}; if it admits names but not addresses, or won't tunnel "
            "plain HTTP, the operator can set box.network.proxy_resolves_names"
        )

    def __str__(self) -> str:
        return f"the proxy in the gateway's {self.variable}"

    @property
    def _login(self) -> Headers:
        return [(b"Proxy-Authorization", b"Basic " + self.credentials)] if self.credentials else []

    async def _connect(self) -> ByteStream:
        try:
            if not self.tls:
                return await anyio.connect_tcp(self.host, self.port)
            trust = await anyio.to_thread.run_sync(_system_trust)
            return await anyio.connect_tcp(
                self.host, self.port, ssl_context=trust, tls_standard_compatible=False
            )
        except (OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
            fault = "failed TLS" if isinstance(error, ssl.SSLError) else "is unreachable"
            raise OSError(f"{self} {fault}") from error

    async def _ask_for_tunnel(self, stream: ByteStream, target: str) -> int:
        """Return the status of the answer."""
        proxy = HttpPeer(stream, h11.CLIENT)
        headers = [(b"Host", target.encode()), *self._login]
        request = h11.Request(method="CONNECT", target=target, headers=headers)
        try:
            await proxy.send(request, h11.EndOfMessage())
            while not isinstance(reply := proxy.http.next_event(), h11.Response):
                if reply is h11.NEED_DATA:
                    # Byte by byte: what follows the head is the tunnel's, such as an SSH banner.
                    proxy.http.receive_data(await stream.receive(1))
        except (h11.ProtocolError, anyio.EndOfStream, anyio.BrokenResourceError) as error:
            raise OSError(f"{self} did not answer in HTTP") from error
        return reply.status_code


def _exemptions(entries: Sequence[str]) -> Iterator[Rule]:
    for entry in entries:
        with suppress(ValueError):  # other programs read no_proxy too, each in its own dialect
            rule = Rule.parse(entry.lstrip("*."))
            yield from (rule, replace(rule, subdomains=True))
