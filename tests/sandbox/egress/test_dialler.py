import socket
import ssl
import subprocess
import sys
import threading
from functools import partial

import anyio
import pytest
import trustme

from sandbox.net.egress import Egress, dialler
from sandbox.net.egress.upstream import _system_trust
from schemas.config import NetworkConfig
from schemas.errors import InvalidParams, NotPermitted, TimedOut, ToolError
from tests.rigs import needs
from tests.sandbox.egress.origin import certify

pytestmark = pytest.mark.usefixtures("dns")


def egress(*allow, **settings):
    return Egress(NetworkConfig(allow=allow, **settings))


async def get(stream):
    async with stream:
        await stream.send(b"GET / HTTP/1.0\r\n\r\n")
        return b"".join([data async for data in stream])


async def test_a_name_is_looked_up_once(serve, dns):
    origin = serve(lambda request: request.reply(b"hello"))
    dns["app.test"] = ["127.0.0.1"]
    stream = await egress(origin.authority).connect("app.test", origin.port)
    assert (await get(stream)).endswith(b"hello")
    assert dns.asked == ["app.test"]


@pytest.mark.parametrize("host", ["127.0.0.1", "0x7f.1", "::ffff:127.0.0.1", "app.test"])
async def test_the_default_refuses_a_server_on_this_host(serve, dns, host):
    dns["app.test"] = ["127.0.0.1"]
    with pytest.raises(NotPermitted, match="own host"):
        await egress().connect(host, serve(print).port)


OWN_PUBLIC_ADDRESS = """
import anyio, socket, subprocess
from sandbox.net.egress import Egress
from schemas.errors import NotPermitted
from schemas.config import NetworkConfig

default, allowing = Egress(NetworkConfig()), Egress(NetworkConfig(allow=("11.0.0.2",)))
subprocess.run("ip link set lo up && ip addr add 11.0.0.2/32 dev lo", shell=True, check=True)
port = (server := socket.create_server(("11.0.0.2", 0))).getsockname()[1]

async def main():
    await (await allowing.connect("11.0.0.2", port)).aclose()
    try:
        await default.connect("11.0.0.2", port)
    except NotPermitted as refusal:
        print(refusal)

anyio.run(main)
"""


def test_a_public_address_of_this_host_is_refused_even_if_it_came_later(pytestconfig):
    needs.program("ip", "iproute2")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", OWN_PUBLIC_ADDRESS]
    assert "own host" in subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)


@pytest.mark.parametrize("mode", ["none", "allowlist"])
async def test_an_unlisted_name_is_not_even_looked_up(dns, mode):
    with pytest.raises(NotPermitted):
        await egress("10.0.0.0/8", mode=mode).connect("secret-data.test", 443)
    assert dns.asked == []


async def test_failures_name_their_cause(dns):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with pytest.raises(ToolError, match=f"127.0.0.1:{port}: connection refused"):
            await egress("127.0.0.1").connect("127.0.0.1", port)
    with pytest.raises(ToolError, match=r"missing.test:80: .* resolve"):
        await egress().connect("missing.test", 80)
    with pytest.raises(InvalidParams, match="not a host name"):
        await egress().connect("a\r\nb", 80)
    with pytest.raises(InvalidParams, match="not a port"):
        await egress().connect("a.test", 65536)


async def test_a_silent_name_server_runs_out_of_time(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait(60) and [])
    with pytest.raises(TimedOut, match="connect_timeout"):
        await egress(connect_timeout=0.05).connect("slow.test", 80)
    released.set()


async def test_a_dead_or_silent_address_gives_way_to_the_next(serve):
    async def refused():
        raise ConnectionRefusedError

    origin = serve(lambda request: request.reply(b"hello"))
    live = partial(anyio.connect_tcp, "127.0.0.1", origin.port)
    assert (await get(await dialler._race([anyio.sleep_forever, refused, live]))).endswith(b"hello")


@pytest.fixture
def upstream(serve, monkeypatch):
    """A company's proxy, whose tunnels all end at a server that speaks first."""

    def respond(request):
        if request.headers["Proxy-Authorization"] != "Basic bWU6cEBzcw==":
            return request.reply(status=407)
        request.close_connection = True
        return request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nSSH-2.0")

    proxy = serve(respond)
    monkeypatch.setenv("https_proxy", f"http://me:p%40ss@{proxy.authority}")
    return proxy


async def test_the_upstream_proxy_is_given_the_judged_address(upstream, dns):
    dns.update({"git.test": ["192.0.2.1"], "inner.test": ["192.0.2.2"]})
    async with await egress("192.0.2.1").connect("git.test", 22) as stream:
        assert await stream.receive() == b"SSH-2.0"
    with pytest.raises(NotPermitted):
        await egress().connect("inner.test", 22)
    with pytest.raises(ToolError, match="proxy_resolves_names"):
        await egress().connect("unknown.test", 22)
    assert [seen.path for seen in upstream.seen] == ["192.0.2.1:22"]


async def test_the_upstream_proxy_can_be_trusted_with_names(upstream, dns):
    dns["inner.test"] = ["192.0.2.2"]
    trusting = egress(proxy_resolves_names=True)
    await (await trusting.connect("unknown.test", 443)).aclose()
    with pytest.raises(NotPermitted):
        await trusting.connect("inner.test", 443)
    assert [seen.path for seen in upstream.seen] == ["unknown.test:443"]


async def test_a_wrong_proxy_password_is_reported_but_not_shown(upstream, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:hunter2@{upstream.authority}")
    with pytest.raises(ToolError, match=r"https_proxy .*407") as error:
        await egress("192.0.2.1").connect("192.0.2.1", 443)
    assert "hunter2" not in str(error.value)


async def test_an_https_proxy_must_be_trusted(upstream, serve, monkeypatch, tmp_path):
    proxy = serve(upstream.respond, tls=certify(authority := trustme.CA()))
    monkeypatch.setenv("https_proxy", f"https://me:p%40ss@{proxy.authority}")
    monkeypatch.setattr("sandbox.net.egress.upstream._system_trust", _system_trust.__wrapped__)
    with pytest.raises(ToolError, match="failed TLS"):
        await egress("192.0.2.1").connect("192.0.2.1", 22)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with await egress("192.0.2.1").connect("192.0.2.1", 22) as stream:
        assert await stream.receive() == b"SSH-2.0"


def test_a_proxys_certificate_is_not_held_to_python_3_13s_strict_form(monkeypatch):
    strict = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda **_: strict)
    assert not _system_trust.__wrapped__().verify_flags & ssl.VERIFY_X509_STRICT


async def test_plain_http_is_forwarded_by_name_only_to_a_trusted_proxy(serve, dns, monkeypatch):
    proxy = serve(lambda r: r.reply(r.path.encode(), 403 if r.command == "CONNECT" else 200))
    monkeypatch.setenv("http_proxy", proxy.url)
    dns["app.test"] = ["192.0.2.1"]
    with pytest.raises(ToolError, match=r"plain HTTP.*proxy_resolves_names"):
        await egress("192.0.2.1").connect("app.test", 80)
    stream = await egress("192.0.2.1", proxy_resolves_names=True).connect("app.test", 80)
    assert (await get(stream)).endswith(b"\r\n\r\nhttp://app.test/")
