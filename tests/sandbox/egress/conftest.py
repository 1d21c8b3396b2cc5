import os
import socket
from contextlib import ExitStack
from ipaddress import ip_address

import anyio
import pytest

from tests.sandbox.egress.origin import Origin


@pytest.fixture
def serve():
    """Start an `Origin` that lasts until the end of the test."""
    with ExitStack() as stack:
        yield lambda respond, **options: stack.enter_context(Origin(respond, **options))


@pytest.fixture
def dns(monkeypatch):
    """Answer lookups from a dict, and keep even a broken policy from dialling beyond loopback."""

    class Zone(dict):
        asked: list[str]

    zone = Zone()
    zone.asked = []
    connect_tcp = anyio.connect_tcp

    def getaddrinfo(name, port, *_, **__):
        zone.asked.append(name)
        if name not in zone:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, socket.SOCK_STREAM, 0, "", (address, port)) for address in zone[name]]

    async def connect_to_loopback(remote_host, remote_port, **options):
        assert ip_address(remote_host).is_loopback, f"dialled {remote_host}"
        return await connect_tcp(remote_host, remote_port, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(anyio, "connect_tcp", connect_to_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return zone
