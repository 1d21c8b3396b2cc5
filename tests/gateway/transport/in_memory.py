"""The listener's layers over a transport in memory, where a test decides how bytes are cut up."""

import asyncio
import itertools

from websockets import Frame
from websockets.client import ClientProtocol
from websockets.protocol import State
from websockets.uri import parse_uri

from gateway.transport import handshake
from gateway.transport.connection import Connection
from gateway.transport.http import Response, StreamedResponse, serve_http
from schemas.config import ServerConfig

MAX_BODY = 1000
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


class MemoryTransport(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self.written = bytearray()
        self.reading = True
        self._protocol, self._closing, self._eof = protocol, False, False

    def write(self, data):
        assert not self._eof
        self.written += data

    def write_eof(self):
        self._eof = True

    def can_write_eof(self):
        return True

    def set_write_buffer_limits(self, high):
        pass

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def is_closing(self):
        return self._closing

    def close(self):
        if not self._closing:
            self._closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close


async def echo(request):
    """A route that sends back a request's body, or each message of a WebSocket."""
    if handshake.wants_websocket(request):
        return handshake.Handshake(request).accept("towline", ServerConfig(), _echo_messages)
    if request.path == "/unread":
        return Response(200, b"", {})
    body = await request.read_body(MAX_BODY)

    async def byte_by_byte(exchange):
        await exchange.send_head(200, [])
        for byte in body:
            await exchange.send_piece(bytes([byte]))
            await exchange.send_piece(b"")

    return StreamedResponse(byte_by_byte) if request.path == "/stream" else Response(200, body, {})


async def _echo_messages(socket):
    while (message := await socket.receive_frame()) is not None:
        await socket.send_frame(message.hex().encode())
    await socket.close(1000, "")


def open_connection():
    connection = Connection(lambda _: None)
    connection.connection_made(MemoryTransport(connection))
    return connection


def answer_to(data, sizes=(2**30,)):
    """Send bytes to `echo`, in pieces of these sizes, then EOF. Return all that comes back."""

    async def talk():
        connection = open_connection()
        server = asyncio.create_task(serve_http(connection, echo))
        offset, size = 0, itertools.cycle(sizes)
        while offset < len(data) and not connection.transport.is_closing():
            connection.data_received(data[offset : (offset := offset + next(size))])
            await asyncio.sleep(0)
        for _ in range(5):  # time to answer, as EOF ends a WebSocket
            await asyncio.sleep(0)
        if not connection.eof_received():
            connection.transport.close()
        await asyncio.wait_for(server, 30)
        return bytes(connection.transport.written)

    return asyncio.run(talk())


def masked(opcode, payload=b"", fin=True):
    return Frame(opcode, payload, fin).serialize(mask=True)


def frames_in(answer):
    """Return the frames that follow a 101 response."""
    head, _, rest = answer.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 101 "), head
    client = ClientProtocol(parse_uri("ws://h"), state=State.OPEN, max_size=None)
    client.receive_data(rest)
    assert client.parser_exc is None
    return client.events_received()
