import os
import socket
import ssl
import threading
import tracemalloc

import anyio
import httpx2
import pytest
import trustme
from anyio.abc import SocketAttribute, SocketListener
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.stapled import StapledObjectStream
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.net.egress import Egress, Response, serve_proxy, streams
from schemas.config import NetworkConfig
from schemas.errors import NotPermitted
from tests.sandbox.egress.origin import certify


class Proxy:
    """`serve_proxy` on a loopback port."""

    def __init__(self, port):
        self.port = port
        self.route = None
        self.open_connections = 0

    async def serve(self, client):
        self.open_connections += 1
        await serve_proxy(client, Egress(NetworkConfig(allow=("127.0.0.1",))).connect, self.route)
        self.open_connections -= 1

    def client(self, **options):
        return httpx2.AsyncClient(proxy=f"http://127.0.0.1:{self.port}", timeout=60, **options)

    async def send(self, text):
        stream = BufferedByteStream(await anyio.connect_tcp("127.0.0.1", self.port))
        await stream.send(text.encode())
        return stream

    async def idle(self):
        with anyio.fail_after(30):
            while self.open_connections:
                await anyio.sleep(0.01)


@pytest.fixture
async def proxy(dns):
    listener = await SocketListener.from_socket(socket.create_server(("127.0.0.1", 0)))
    async with listener, anyio.create_task_group() as group:
        proxy = Proxy(listener.extra(SocketAttribute.local_port))
        group.start_soon(listener.serve, proxy.serve)
        yield proxy
        await proxy.idle()
        group.cancel_scope.cancel()


async def head(stream):
    return (await stream.receive_until(b"\r\n\r\n", 10_000)).decode()


async def rest(stream):
    async with stream:
        return b"".join([data async for data in stream])


def echo(request):
    request.reply(request.body())


async def test_one_connection_serves_several_hosts(proxy, serve):
    a, b = serve(lambda r: r.reply(b"A")), serve(lambda r: r.reply(b"B"))
    request = "GET {}?q=%20 HTTP/1.1\r\nHost: wrong\r\n\r\n"
    async with await proxy.send("".join(request.format(o.url) for o in (a, a, b, a))) as stream:
        for expected in b"A", b"A", b"B", b"A":
            assert (await head(stream)).startswith("HTTP/1.1 200")
            assert await stream.receive_exactly(1) == expected
    assert {(seen.path, seen.headers["Host"]) for seen in a.seen} == {("/?q=%20", a.authority)}
    assert a.seen[0].client_port == a.seen[1].client_port


async def test_hop_headers_stop_here_and_framing_is_unambiguous(proxy, serve):
    origin = serve(echo)
    stream = await proxy.send(
        f"POST {origin.url}/ HTTP/1.1\r\nHost: x\r\nProxy-Authorization: secret\r\nX-Hop: 1\r\n"
        "Connection: close, x-hop, transfer-encoding\r\nX-Kept: 1\r\n"
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n"
    )
    assert (await rest(stream)).endswith(b"\r\n\r\nabc")
    assert origin.seen[0].headers.keys() == ["Host", "X-Kept", "Transfer-Encoding"]


async def test_https_goes_through_a_tunnel(proxy, serve):
    server = certify(authority := trustme.CA())
    authority.configure_trust(trust := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    data = os.urandom(3_000_000)
    async with proxy.client(verify=trust) as client:
        assert (await client.post(serve(echo, tls=server).url, content=data)).content == data


async def test_a_tunnel_carries_early_bytes_and_a_half_close(proxy, serve):
    origin = serve(lambda request: request.reply(request.rfile.read().upper()))
    stream = await proxy.send(
        f"CONNECT {origin.authority} HTTP/1.0\r\n\r\nPUT / HTTP/1.0\r\n\r\nquiet"
    )
    await head(stream)
    await stream.send_eof()
    assert (await rest(stream)).endswith(b"QUIET")


async def test_upgrade(proxy, serve):
    def switch(request):
        request.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\nhi ")
        request.wfile.write(request.rfile.read(4).upper())
        request.close_connection = True

    stream = await proxy.send(
        f"GET {serve(switch).url} HTTP/1.1\r\nHost: x\r\n"
        "Connection: Upgrade\r\nUpgrade: shout\r\n\r\n"
    )
    assert "Upgrade: shout" in await head(stream)
    await stream.send(b"ping")
    assert await rest(stream) == b"hi PING"


async def test_expect_continue(proxy, serve):
    stream = await proxy.send(
        f"PUT {serve(echo).url} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
        "Content-Length: 2\r\nConnection: close\r\n\r\n"
    )
    assert (await head(stream)).startswith("HTTP/1.1 100")
    await stream.send(b"ok")
    assert (await rest(stream)).endswith(b"ok")


async def test_bodies_stream_in_flat_memory(proxy, serve):
    piece, count = bytes(100_000), 1000

    def swallow_then_pour(request):
        for _ in range(count):
            request.rfile.read(len(piece))
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for _ in range(count):
            request.wfile.write(piece)
        request.close_connection = True

    url = serve(swallow_then_pour).url
    tracemalloc.start()
    try:
        start = f"PUT {url} HTTP/1.0\r\nContent-Length: {len(piece) * count}\r\n\r\n"
        async with await proxy.send(start) as stream:
            for _ in range(count):
                await stream.send(piece)
            await head(stream)
            await anyio.sleep(0.3)  # a slow reader
            assert sum([len(data) async for data in stream]) == len(piece) * count
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


async def test_a_server_that_closes_between_requests_is_dialled_again(proxy, serve):
    def once(request):
        request.reply(b"ok")
        request.close_connection = True

    origin = serve(once)
    async with proxy.client() as client:
        assert (await client.get(origin.url)).text == "ok"
        await anyio.sleep(0.5)
        assert (await client.post(origin.url)).text == "ok"


async def test_broken_servers_never_look_like_success(proxy, serve):
    def broken(request):
        cut = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
        request.wfile.write(cut if request.path == "/cut" else b"SSH-2.0\r\n\r\n")
        request.close_connection = True

    origin = serve(broken)
    async with proxy.client() as client:
        assert (await client.get(origin.url)).status_code == 502
        with pytest.raises(httpx2.RemoteProtocolError):
            await client.get(f"{origin.url}/cut")


@pytest.mark.parametrize("start", ["", "CONNECT {} HTTP/1.0\r\n\r\n"], ids=["plain", "tunnel"])
async def test_a_client_that_leaves_frees_a_silent_server(proxy, serve, monkeypatch, start):
    monkeypatch.setattr(streams, "HALF_CLOSED_TIMEOUT", 0.05)
    released = threading.Event()
    origin = serve(lambda _: released.wait(60))
    request = start.format(origin.authority) + f"GET {origin.url} HTTP/1.0\r\n\r\n"
    async with await proxy.send(request) as stream:
        if start:
            await head(stream)
        while not origin.seen:
            await anyio.sleep(0.01)
    await proxy.idle()
    assert not released.is_set()
    released.set()


@pytest.mark.parametrize("line", ["CONNECT db.test:80", "GET http://db.test/"])
async def test_a_refusal_is_in_the_status_line_and_the_body(proxy, dns, line):
    dns["db.test"] = ["192.0.2.1"]
    stream = await proxy.send(f"{line} HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (await head(stream)).startswith("HTTP/1.1 403 db.test:80 is blocked")
    assert b"box.network.allow" in await rest(stream)


@pytest.mark.parametrize(
    "line",
    [
        "GET /",
        "GET ftp://a.test/",
        "GET http://a.test:99999/",
        "CONNECT a.test",
        "\x16\x03\x01",
        pytest.param("GET http://a.test/" + "a" * 500_000, id="huge"),
    ],
)
async def test_nonsense_gets_400(proxy, line):
    stream = await proxy.send(f"{line} HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (await rest(stream)).startswith(b"HTTP/1.1 400 ")


FRAGMENTS = [b"GET ", b"HEAD ", b"CONNECT ", b"http://", b"a:1", b"[", b" HTTP/1.1\r\nHost: a\r\n"]
FRAGMENTS += [b" HTTP/1.0\r\n", b"\r\n", b"Content-Length: 1\r\n", b"Upgrade: x\r\n"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(min_size=1, max_size=4), min_size=1))
async def test_any_bytes_are_answered_in_http(pieces):
    async def refuse(host, port):
        raise NotPermitted(f"{host} is blocked")

    to_proxy, from_client = anyio.create_memory_object_stream(len(pieces))
    to_client, from_proxy = anyio.create_memory_object_stream(1)
    with to_proxy:
        for piece in pieces:
            to_proxy.send_nowait(piece)
    await serve_proxy(StapledObjectStream(to_client, from_client), refuse)
    assert (await rest(from_proxy)).startswith((b"HTTP/1.1 400 ", b"HTTP/1.1 403 "))


@pytest.mark.parametrize("tunnelled", [False, True])
async def test_a_route_sees_every_request_and_may_answer_it(proxy, serve, tunnelled):
    async def route(destination, request):
        assert destination.host == "127.0.0.1"
        return Response(403, b"Closed.") if request.target.endswith(b"/private") else None

    proxy.route, origin = route, serve(lambda request: request.reply(b"Open."))
    tunnel = f"CONNECT {origin.authority} HTTP/1.1\r\nHost: a\r\n\r\n" if tunnelled else ""
    base = "" if tunnelled else origin.url
    requests = [f"GET {base}{path} HTTP/1.1\r\nHost: a\r\n\r\n" for path in ("/a", "/private")]
    async with await proxy.send(tunnel + "".join(requests)) as stream:
        answers = b"".join([data async for data in stream])
    assert b"Open.HTTP/1.1 403" in answers and answers.endswith(b"Closed.")
    assert [seen.path for seen in origin.seen] == ["/a"]


@pytest.mark.parametrize("line", ["GET {0.url}/", "CONNECT {0.authority}"])
async def test_a_cancelled_proxy_closes_both_of_its_connections(serve, line):
    origin, egress = serve(echo), Egress(NetworkConfig(allow=("127.0.0.1",)))
    opened = []  # kept, so that the garbage collector can't do the closing

    async def connect(host, port):
        opened.append(await egress.connect(host, port))
        return opened[-1]

    listener = await SocketListener.from_socket(socket.create_server(("127.0.0.1", 0)))
    request = f"{line.format(origin)} HTTP/1.1\r\nHost: a\r\n\r\n"
    async with (
        listener,
        await Proxy(listener.extra(SocketAttribute.local_port)).send(request) as client,
    ):
        opened.append(await listener.accept())
        async with anyio.create_task_group() as group:
            group.start_soon(serve_proxy, opened[0], connect)
            assert (await head(client)).startswith("HTTP/1.1 200")
            group.cancel_scope.cancel()
        assert len(opened) == 2
        for stream in opened:
            with pytest.raises(anyio.ClosedResourceError):
                await stream.send(b"x")
