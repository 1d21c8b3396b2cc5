"""Standing between a box and a host that gets secrets: TLS is opened, and HTTP is rewritten."""

import base64
import socket
import ssl
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream, BufferedByteStream
from anyio.streams.tls import TLSStream

from sandbox.concurrency.background import Background
from sandbox.net.egress import Connect, Destination, messages
from sandbox.net.egress.addresses import Host, authority
from sandbox.net.egress.messages import Response
from sandbox.net.egress.proxy import ProxyConnection
from sandbox.net.egress.streams import STREAM_ERRORS, HttpPeer, close_now, splice
from sandbox.net.secrets.authority import server_context
from sandbox.net.secrets.placeholders import fill_in
from sandbox.net.secrets.ranges import ByteRange
from sandbox.net.secrets.scrubbing import Scrubber, spellings
from sandbox.net.tls import public_context
from schemas.errors import InvalidParams, ToolError

_TLS_HANDSHAKE = b"\x16"
_HANDSHAKE_TIMEOUT = 30
_PIECE_BYTES = 256 * 1024
_ENDINGS = (anyio.EndOfStream, anyio.IncompleteRead, TimeoutError, *STREAM_ERRORS)
#: Offers to compress, which would hide a secret from the scrubber.
_COMPRESSION_HEADERS = (b"accept-encoding", b"sec-websocket-extensions")
_ABOUT_PACKING = (b"content-encoding", b"content-length")
_BODILESS = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
_EITHER_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
#: The parts of a WebSocket frame's first byte. A message's later frames have the opcode 0.
_FINAL, _EXTENSIONS, _CONTROL, _OPCODE = 0x80, 0x70, 0x08, 0x0F


class Interception:
    """One connection to a host that gets secrets. Its requests can go nowhere else.

    Args:
        values: The secrets, by their placeholders.
    """

    def __init__(self, connect: Connect, host: Host, port: int, values: Mapping[bytes, bytes]):
        self.host, self.port, self.values = host, port, values
        self._connect = connect
        self._unused: ByteStream | None = None

    async def start(self, background: Background, room: anyio.Semaphore) -> ByteStream:
        """Connect, and return the stream that the client is to take for the host's.

        Args:
            room: Is held until the host's connection closes, which may be after the client's.
        """
        await room.acquire()
        try:
            origin = self._unused = await self._connect(str(self.host), self.port)
            with anyio.CancelScope(shield=True):  # until a task has taken the streams over
                near, far = [await UNIXSocketStream.from_socket(end) for end in socket.socketpair()]
        except BaseException:
            room.release()
            raise
        background.start(self._serve, BufferedByteStream(far), origin, room)
        return near

    async def _serve(
        self, client: BufferedByteStream, origin: ByteStream, room: anyio.Semaphore
    ) -> None:
        try:
            with suppress(*_ENDINGS):
                if not await _begins_with_tls(client, origin):
                    await splice(client, origin)  # such as SSH, or plain HTTP. It gets no secret.
                    return
                context = await anyio.to_thread.run_sync(server_context, self.host)
                with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                    opened = await TLSStream.wrap(
                        client, server_side=True, ssl_context=context, standard_compatible=False
                    )
                await _OpenedConnection(opened, self._connect_with_tls, self).run()
        finally:
            room.release()
            await close_now(client, origin)

    async def _connect_with_tls(self, host: str, port: int) -> ByteStream:
        context = await anyio.to_thread.run_sync(public_context)
        stream, self._unused = self._unused or await self._connect(host, port), None
        try:
            with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                return await TLSStream.wrap(
                    stream, hostname=host, ssl_context=context, standard_compatible=False
                )
        except BaseException as error:
            await close_now(stream)
            if not isinstance(error, _ENDINGS):
                raise
            verifying = isinstance(error, ssl.SSLCertVerificationError)
            cause = getattr(error, "verify_message", "") if verifying else "its handshake failed"
            raise ToolError(f"{host} gets secrets only over verified TLS: {cause}.") from None


async def _begins_with_tls(client: BufferedByteStream, origin: ByteStream) -> bool:
    """Wait until either side speaks. What it said is passed on, or left to be read."""
    said = {}

    async def listen(stream: ByteStream) -> None:
        with suppress(*_ENDINGS):
            said[stream] = await stream.receive()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listen, client)
        tasks.start_soon(listen, origin)
    client.feed_data(said.get(client, b""))
    if origin in said:
        await client.send(said[origin])
    return origin not in said and client.buffer.startswith(_TLS_HANDSHAKE)


class _OpenedConnection(ProxyConnection):
    """HTTP inside opened TLS: requests get the secrets, and responses lose them."""

    # These belong to the present request.
    _method: bytes
    _scrubber: Scrubber
    _range: ByteRange

    def __init__(self, client: ByteStream, connect: Connect, target: Interception) -> None:
        super().__init__(client, connect)
        self._target = target
        self._spellings = {value: [*spellings(value)] for value in target.values.values()}

    async def _handle(self, request: h11.Request) -> None:
        host, port = self._target.host, self._target.port
        if request.method == b"CONNECT" or not request.target.startswith(b"/"):
            raise InvalidParams(f"A request to {host} must be for a path.")
        # With a Host of the client's choice, a CDN would give the secret to another of its tenants.
        headers = messages.headers_for(authority(host, port).removesuffix(":443").encode(), request)
        headers = [header for header in headers if header[0].lower() not in _COMPRESSION_HEADERS]
        headers.append((b"Accept-Encoding", b"identity"))
        if dict(request.headers).get(b"upgrade", b"").lower() == b"websocket":
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        headers, login = fill_in(headers, self._target.values)
        self._scrubber = Scrubber(
            [*texts, base64.b64encode(login)] if value in login else texts
            for value, texts in self._spellings.items()
        )
        self._method, self._range = request.method, ByteRange(self._scrubber.longest)
        if request.method == b"GET":
            headers = self._range.widen(headers)
        outgoing = h11.Request(method=request.method, target=request.target, headers=headers)
        await self._forward(Destination(str(host), port), outgoing)

    async def _relay_response(self, origin: HttpPeer) -> None:
        unpacker = None
        while self._client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = await origin.receive()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                unpacker = await self._relay_head(event)
            elif isinstance(event, h11.Data):
                for piece in unpacker.feed(event.data) if unpacker else [event.data]:
                    await self._client.send(h11.Data(self._range.cut(self._scrubber.feed(piece))))
            elif isinstance(event, h11.EndOfMessage) and not (unpacker and unpacker.is_midway):
                rest = self._range.cut(self._scrubber.feed(b"", is_last=True))
                await self._client.send(h11.Data(rest), h11.EndOfMessage())  # with no trailers
            else:
                raise anyio.BrokenResourceError

    async def _relay_head(
        self, head: h11.Response | h11.InformationalResponse
    ) -> "_Unpacker | None":
        """Send a response's head or a refusal of it, and return what its body must go through."""
        headers: messages.Headers | Response
        headers, unpacker, scrub = messages.headers_to_forward(head), None, self._scrubber.scrub
        has_body = self._method != b"HEAD" and head.status_code not in _BODILESS
        try:
            if has_body and isinstance(head, h11.Response):
                if unpacker := _unpacker_for(head):
                    headers = [each for each in headers if each[0].lower() not in _ABOUT_PACKING]
                elif head.status_code == HTTPStatus.PARTIAL_CONTENT:
                    headers = self._range.narrow(head, headers)
        except ToolError as cause:
            message = f"The answer of {self._target.host} can't be checked for secrets: {cause}."
            headers = Response.for_error(ToolError(message))
        if isinstance(headers, Response):
            await self._client.send(*headers.events(self._method))
            return None
        headers = [(scrub(name), scrub(text)) for name, text in headers]
        await self._client.send(
            type(head)(status_code=head.status_code, reason=scrub(head.reason), headers=headers)
        )
        return unpacker

    async def _splice(self, origin: HttpPeer) -> None:
        """Relay a WebSocket. A server's frames aren't masked, so they can be scrubbed."""

        async def to_origin() -> None:
            with suppress(*_ENDINGS):
                data = self._client.unread
                while True:
                    await origin.stream.send(data)
                    data = await self._client.stream.receive()
            tasks.cancel_scope.cancel()

        frames = BufferedByteReceiveStream(origin.stream)
        frames.feed_data(origin.unread)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(to_origin)
            with suppress(*_ENDINGS):
                while True:
                    await self._relay_frame(frames)
            tasks.cancel_scope.cancel()

    async def _relay_frame(self, frames: BufferedByteReceiveStream) -> None:
        """A secret may span a message's frames, so what waits for the next is moved into that."""
        first, left = await frames.receive_exactly(2)
        # Extensions weren't offered, a server may not mask, and a control frame is short.
        if first & _EXTENSIONS or left > (125 if first & _CONTROL else 127):
            raise anyio.BrokenResourceError
        if first & _CONTROL:  # it may come between the frames of a message
            await self._send_frame(first, self._scrubber.scrub(await frames.receive_exactly(left)))
            return
        if more := {126: 2, 127: 8}.get(left):  # the length is in the next bytes
            left = int.from_bytes(await frames.receive_exactly(more))
        opcode = first & _OPCODE
        for rest in range(left or 1, 0, -_PIECE_BYTES):
            piece = await frames.receive_exactly(min(rest, left, _PIECE_BYTES))
            final = first & _FINAL if rest <= _PIECE_BYTES else 0
            await self._send_frame(final | opcode, self._scrubber.feed(piece, is_last=bool(final)))
            opcode = 0

    async def _send_frame(self, first: int, data: bytes) -> None:
        size = len(data)
        mark, width = (size, 0) if size < 126 else (126, 2) if size < 2**16 else (127, 8)
        length = size.to_bytes(width) if width else b""
        await self._client.stream.send(bytes([first, mark]) + length + data)


class _Unpacker:
    """Undoes gzip or deflate, in pieces of bounded size."""

    def __init__(self) -> None:
        #: Whether the body would be cut short if it ended here.
        self.is_midway = False
        self._zlib = zlib.decompressobj(_EITHER_ZLIB_OR_GZIP)

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._zlib.eof:  # gzip may have several members
                self._zlib = zlib.decompressobj(_EITHER_ZLIB_OR_GZIP)
            try:
                piece = self._zlib.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise anyio.BrokenResourceError from error
            self.is_midway = not self._zlib.eof
            yield piece
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if not data and (self._zlib.eof or len(piece) < _PIECE_BYTES):
                return


def _unpacker_for(response: h11.Response) -> _Unpacker | None:
    """What undoes the compression of a server that used some unasked. Raises ToolError."""
    encodings = [text.lower() for name, text in response.headers if name == b"content-encoding"]
    if encodings in ([], [b"identity"]):
        return None
    is_part = response.status_code == HTTPStatus.PARTIAL_CONTENT
    if is_part or encodings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise ToolError("it is compressed, though it was asked not to be")
    return _Unpacker()
