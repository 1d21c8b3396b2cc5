"""The one place through which every outgoing connection of a box passes."""

import re
from collections.abc import Callable

import anyio
from anyio.abc import ByteStream

from sandbox.boxes.link import Channel, Link
from sandbox.boxes.network.capture import Capture
from sandbox.boxes.network.interceptor import Interceptor
from sandbox.boxes.supervisor import relay, trust
from sandbox.concurrency.background import Background
from sandbox.net.egress import Egress, serve_proxy
from sandbox.net.egress.addresses import GATEWAY_HOST
from sandbox.net.secrets.placeholders import Secrets
from schemas.errors import ToolError

#: Further ones wait their turn.
MAX_CONNECTIONS = 256
_MAX_FAILURES_KEPT = 3
_OWN_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|::1)\W{1,3}(?:port |-p ?)?([0-9]{1,5})\b")


class Outgoing:
    """Serves a box's proxy and its captured connections, and remembers why any failed.

    Args:
        egress: Returns the box's present `Egress`, which changes when a session takes a spare.
    """

    _background: Background  # set by `start_capture`

    def __init__(self, egress: Callable[[], Egress]) -> None:
        self._egress = egress
        self._room = anyio.Semaphore(MAX_CONNECTIONS)
        self._room_to_intercept = anyio.Semaphore(MAX_CONNECTIONS)
        self._failures: list[str] = []
        self._secrets = Secrets()

    async def use_secrets(self, secrets: Secrets, link: Link) -> None:
        """Give the box its placeholders, and open its TLS to the hosts that get the values."""
        if secrets:
            authority, public = await anyio.to_thread.run_sync(_load_authority)
            await link.call(trust.trust, authority, public, secrets.variables)
            self._secrets = secrets

    async def connect(self, host: str, port: int) -> ByteStream:
        """Connect for a program in the box, to the host by the name that the program used."""
        egress = self._egress()
        try:
            if self._secrets:
                from sandbox.net.secrets.interception import Interception

                parsed = egress.check_host(host, port)
                if values := self._secrets.for_host(parsed, port):
                    interception = Interception(egress.connect, parsed, port, values)
                    return await interception.start(self._background, self._room_to_intercept)
            return await egress.connect(host, port)
        except ToolError as error:
            self._remember(error)
            raise

    def take_failures(self, failed_work: str) -> list[str]:
        """Say why connections have failed since this was last asked. See `Box.network_errors`."""
        failures, self._failures = self._failures, []
        for port in list(dict.fromkeys(_OWN_PORT.findall(failed_work)))[:_MAX_FAILURES_KEPT]:
            if self._egress().opens_gateway_port(int(port)):
                failures.append(
                    f"localhost:{port} is the box's own. "
                    f"The gateway's host is at {GATEWAY_HOST}:{port}."
                )
        return failures

    async def serve_proxy(self, link: Link, background: Background) -> None:
        """Serve the clients that the supervisor accepts, until the box has gone."""
        while True:
            await self._room.acquire()
            try:
                client = link.open(relay.accept)
                await client.message(str)
            except ToolError:
                return
            background.start(self._serve_proxy_client, client)

    def start_capture(self, capture: Capture | None, background: Background) -> anyio.Event:
        """Serve the programs that ignore the proxy. They may start once the event is set."""
        self._background, settled = background, anyio.Event()
        if capture:
            background.start(self._intercept, capture, settled)
        else:
            settled.set()
        return settled

    async def _intercept(self, capture: Capture, settled: anyio.Event) -> None:
        async with capture() as network:
            settled.set()
            if network:
                await Interceptor(network, self.connect, self._is_allowed, self._room).serve()

    async def _serve_proxy_client(self, client: Channel) -> None:
        try:
            await serve_proxy(client, self.connect)
        finally:
            self._room.release()

    def _is_allowed(self, name: str) -> bool:
        try:
            self._egress().check_host(name)
        except ToolError as error:
            self._remember(error)
            return False
        return True

    def _remember(self, error: ToolError) -> None:
        earlier = [text for text in self._failures if text != str(error)]
        self._failures = [*earlier, str(error)][-_MAX_FAILURES_KEPT:]


def _load_authority() -> tuple[bytes, bytes]:
    """Import what opens TLS, which most gateways never need, and return its certificates."""
    from sandbox.net.secrets import authority, interception  # noqa: F401

    return authority.certificates()
