"""The listener through real sockets: a gateway's routes, and the limits on waiting."""

import asyncio
import http.client
import socket
import ssl
from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme
from websockets import Close, ConnectionClosed, Headers, Opcode

from gateway.auth.admission import admit
from gateway.state import GatewayState
from gateway.transport import http as gateway_http
from gateway.transport.http import Rejection, Response
from gateway.transport.listener import Listener
from sandbox.config import ConfigFile
from schemas.config import Config, ServerConfig
from tests.gateway.transport.in_memory import UPGRADE, echo, frames_in, masked
from tests.harness import TIMEOUT, TOKEN, wait_for

COOKIE = {"Cookie": "sso=" + "c" * 100_000}
GET = b"GET / HTTP/1.1\r\nHost: h\r\n"


@pytest.fixture(scope="module")
def config():
    return {"resources": {}, "server": {"dead_peer_timeout": 3}}


def test_one_connection_serves_get_head_and_refusals(gateway):
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:

        def ask(method, path):
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

        page = ask("GET", "/")[2]
        first_socket = connection.sock
        status, headers, body = ask("HEAD", "/")
        assert (status, int(headers["Content-Length"]), body) == (200, len(page), b"")
        status, headers, _ = ask("DELETE", "/healthz")
        assert (status, headers["Allow"]) == (405, "GET, HEAD")
        assert [ask("GET", path)[0] for path in ("/metrics", "/no", "/healthz")] == [401, 404, 200]
        assert first_socket and connection.sock is first_socket


def test_an_offer_of_http2_is_ignored(gateway):
    assert gateway.get("/healthz", {"Upgrade": "h2c", "HTTP2-Settings": ""}) == (200, "ok\n")


def test_a_sign_on_proxys_cookies_fit(gateway):
    assert gateway.get("/healthz", COOKIE)[0] == 200
    with gateway.connect(f"token={TOKEN}", additional_headers=COOKIE) as client:
        assert client.call("session:info")["id"]


def test_a_refusal_reaches_a_client_that_is_still_sending(gateway):
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:
        connection.request("POST", "/", bytes(20_000_000))
        assert connection.getresponse().status == 405


def test_a_text_that_is_not_utf8_closes_with_1007(client):
    client.socket.send(b'"\xff"', text=True)
    with pytest.raises(ConnectionClosed) as closed:
        client.socket.recv(TIMEOUT)
    assert closed.value.rcvd.code == 1007


def dial(gateway, request, token=TOKEN):
    tcp = socket.create_connection(("127.0.0.1", gateway.port), TIMEOUT)
    tcp.sendall(request.replace(b"GET /", f"GET /?token={token}".encode()))
    return tcp


def test_a_faulty_handshake_spends_no_ticket(gateway, client):
    ticket = client.call("ticket:create")["ticket"]
    with dial(gateway, UPGRADE.replace(b"Version: 13", b"Version: 8"), ticket) as tcp:
        assert tcp.recv(12) == b"HTTP/1.1 400"
    with gateway.connect(token=ticket) as holder:
        assert holder.call("session:info")["id"]


def test_an_idle_socket_is_pinged_again_though_it_never_answers(gateway):
    with dial(gateway, UPGRADE) as tcp:
        answer = tcp.recv(1000)
        while len(frames_in(answer)) < 2:
            answer += tcp.recv(1000)
    assert {frame.opcode for frame in frames_in(answer)} == {Opcode.PING}


def test_a_close_frame_ends_the_session_though_tcp_stays_open(gateway, client):
    wait_for(lambda: client.call("session:list")["total"] == 1)
    with dial(gateway, UPGRADE) as tcp:
        wait_for(lambda: client.call("session:list")["total"] == 2)
        tcp.sendall(masked(Opcode.CLOSE, Close(1000, "").serialize()))
        wait_for(lambda: client.call("session:list")["total"] == 1)


@pytest.mark.anyio
async def test_a_place_is_taken_before_its_session_starts():
    file = ConfigFile(Path("config.json"), Config(server=ServerConfig(max_sessions=1)))
    state = GatewayState(file, TOKEN)
    request = SimpleNamespace(
        peer="127.0.0.1", headers=Headers(), query={"token": TOKEN}, header_list=lambda _: []
    )
    request.host = "localhost"
    await admit(state, request)
    with pytest.raises(Rejection, match="max_sessions"):
        await admit(state, request)


@asynccontextmanager
async def connected(handler=echo, tls=None):
    """Yield a reader and a writer that are connected to a listener in this process."""
    listener = Listener(handler)
    await listener.bind("127.0.0.1", 0, tls)
    reader, writer = await asyncio.open_connection("127.0.0.1", await listener.start())
    try:
        async with asyncio.timeout(8):  # under every limit that a test has not shortened
            yield reader, writer
    finally:
        writer.close()
        listener.stop_accepting()
        await listener.close_connections()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("limit", "sent", "answer"),
    [
        ("HEAD_TIMEOUT", b"", b""),
        ("HEAD_TIMEOUT", GET, b"HTTP/1.1 408"),
        ("BODY_TIMEOUT", GET + b"Content-Length: 2\r\n\r\nx", b"HTTP/1.1 408"),
        ("IDLE_TIMEOUT", GET + b"\r\n", b"HTTP/1.1 200"),
    ],
)
async def test_a_silent_client_is_closed_on(monkeypatch, limit, sent, answer):
    monkeypatch.setattr(gateway_http, limit, 0.2)
    async with connected() as (reader, writer):
        writer.write(sent)
        assert (await reader.read())[:12] == answer


@pytest.mark.anyio
async def test_dribbling_does_not_extend_a_heads_time(monkeypatch):
    monkeypatch.setattr(gateway_http, "HEAD_TIMEOUT", 0.2)
    async with connected() as (reader, writer):
        writer.write(GET + b"Slow: ")
        answer = asyncio.create_task(reader.read())
        while not (await asyncio.wait([answer], timeout=0.02))[0]:
            writer.write(b"x")
        assert answer.result().startswith(b"HTTP/1.1 408")


@pytest.mark.anyio
async def test_a_tls_handshake_that_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(gateway_http, "HEAD_TIMEOUT", 0.2)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with connected(tls=context) as (reader, _):
        assert await reader.read() == b""


@pytest.mark.anyio
async def test_a_client_that_reads_nothing_gets_no_more_and_is_dropped(monkeypatch):
    monkeypatch.setattr(gateway_http, "RESPONSE_TIMEOUT", 0.2)
    answering = asyncio.Queue()

    async def route(request):
        answering.put_nowait(asyncio.current_task())
        return Response(200, bytes(1_000_000), {})

    async with connected(route) as (_, writer):
        writer.write((GET + b"\r\n") * 200)
        await asyncio.wait([await answering.get()])
        assert answering.qsize() < 50


@pytest.mark.anyio
async def test_a_stream_waits_for_its_reader_and_then_gives_up(monkeypatch):
    monkeypatch.setattr(gateway_http, "RESPONSE_TIMEOUT", 0.2)
    produced = asyncio.get_running_loop().create_future()

    async def gigabyte(exchange):
        await exchange.send_head(200, [])
        try:
            for megabytes in range(1000):  # noqa: B007
                await exchange.send_piece(bytes(1_000_000))
        finally:
            produced.set_result(megabytes)

    async def route(request):
        return gateway_http.StreamedResponse(gigabyte)

    async with connected(route) as (_, writer):
        writer.write(GET + b"\r\n")
        assert await produced < 50


@pytest.mark.anyio
async def test_a_stream_that_fails_lacks_its_end(caplog):
    async def half(exchange):
        await exchange.send_head(200, [])
        await exchange.send_piece(b"half")
        raise KeyError

    async def route(request):
        return gateway_http.StreamedResponse(half)

    async with connected(route) as (reader, writer):
        writer.write(GET + b"\r\n")
        assert (await reader.read()).endswith(b"\r\nhalf\r\n")
    assert "KeyError" in caplog.text


@pytest.mark.anyio
async def test_a_route_that_fails_is_logged_and_answers_500(caplog):
    async def route(request):
        raise KeyError("a detail")

    async with connected(route) as (reader, writer):
        writer.write(GET + b"\r\n")
        writer.write_eof()
        answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 500") and b"a detail" not in answer
    assert "a detail" in caplog.text
