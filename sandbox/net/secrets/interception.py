"""Standing between a box and a host that gets secrets: TLS is opened, and HTTP is rewritten."""

import socket
import ssl
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream, BufferedByteStream
from anyio.streams.tls import TLSStream

from sandbox.concurrency.background import Background
from sandbox.net.egress import Connect, Destination, messages
from sandbox.net.egress.addresses import Host, authority
from sandbox.net.egress.proxy import ProxyConnection
from sandbox.net.egress.streams import STREAM_ERRORS, HttpPeer, splice
from sandbox.net.secrets.authority import server_context
from sandbox.net.secrets.placeholders import fill_in
from sandbox.net.secrets.scrubbing import Scrubber, spellings
from sandbox.net.tls import public_context
from schemas.errors import InvalidParams, ToolError

_TLS_HANDSHAKE = b"\x16"
_HANDSHAKE_TIMEOUT = 30
_PIECE_BYTES = 256 * 1024
_ENDINGS = (anyio.EndOfStream, anyio.IncompleteRead, TimeoutError, *STREAM_ERRORS)
#: Offers to compress, which would hide a secret from the scrubber.
_COMPRESSION_HEADERS = (b"accept-encoding", b"sec-websocket-extensions")
_EITHER_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class Interception:
    """One connection to a host that gets secrets. Its requests can go nowhere else.

    Args:
        values: The secrets, by their placeholders.
    """

    def __init__(self, connect: Connect, host: Host, port: int, values: Mapping[bytes, bytes]):
        self.host, self.port, self.values = host, port, values
        self._connect = connect
        self._unused: ByteStream | None = None

    async def start(self, background: Background) -> ByteStream:
        """Connect, and return the stream that the client is to take for the host's."""
        origin = self._unused = await self._connect(str(self.host), self.port)
        with anyio.CancelScope(shield=True):  # until a task has taken the streams over
            near, far = [await UNIXSocketStream.from_socket(end) for end in socket.socketpair()]
        background.start(self._serve, BufferedByteStream(far), origin)
        return near

    async def _serve(self, client: BufferedByteStream, origin: ByteStream) -> None:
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
            await anyio.aclose_forcefully(client)
            await anyio.aclose_forcefully(origin)

    async def _connect_with_tls(self, host: str, port: int) -> ByteStream:
        context = await anyio.to_thread.run_sync(public_context)
        stream, self._unused = self._unused or await self._connect(host, port), None
        try:
            with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                return await TLSStream.wrap(
                    stream, hostname=host, ssl_context=context, standard_compatible=False
                )
        except BaseException as error:
            await anyio.aclose_forcefully(stream)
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

    def __init__(self, client: ByteStream, connect: Connect, target: Interception) -> None:
        super().__init__(client, connect)
        self._target = target
        self._spellings = [text for value in target.values.values() for text in spellings(value)]
        self._scrubber = Scrubber(self._spellings)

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
        headers, credentials = fill_in(headers, self._target.values)
        self._scrubber = Scrubber([*self._spellings, *credentials])
        outgoing = h11.Request(method=request.method, target=request.target, headers=headers)
        await self._forward(Destination(str(host), port), outgoing)

    async def _relay_response(self, origin: HttpPeer) -> None:
        scrubber, unpacker = self._scrubber, None
        while self._client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = await origin.receive()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                headers = messages.headers_to_forward(event)
                if unpacker := _unpacker_for(event):
                    about_packing = (b"content-encoding", b"content-length")
                    headers = [each for each in headers if each[0].lower() not in about_packing]
                headers = [(scrubber.scrub(name), scrubber.scrub(text)) for name, text in headers]
                reason = scrubber.scrub(event.reason)
                head = type(event)(status_code=event.status_code, reason=reason, headers=headers)
                await self._client.send(head)
            elif isinstance(event, h11.Data):
                for piece in unpacker.feed(event.data) if unpacker else [event.data]:
                    await self._client.send(h11.Data(scrubber.feed(piece)))
            elif isinstance(event, h11.EndOfMessage):  # its trailers are dropped
                await self._client.send(h11.Data(scrubber.finish()), h11.EndOfMessage())
            else:
                raise anyio.BrokenResourceError

    async def _splice(self, origin: HttpPeer) -> None:
        """Relay a WebSocket. A server's frames aren't masked, so each can be scrubbed in place."""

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
        head = await frames.receive_exactly(2)
        left = head[1] & 0x7F
        if more := {126: 2, 127: 8}.get(left):  # the length is in the next bytes
            head += await frames.receive_exactly(more)
            left = int.from_bytes(head[2:])
        while left:
            piece = await frames.receive(min(left, _PIECE_BYTES))
            left -= len(piece)
            await self._client.stream.send(head + self._scrubber.feed(piece))
            head = b""
        await self._client.stream.send(head + self._scrubber.finish())


class _Unpacker:
    """Undoes gzip or deflate, in pieces of bounded size."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_EITHER_ZLIB_OR_GZIP)

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._zlib.eof:  # gzip may have several members
                self._zlib = zlib.decompressobj(_EITHER_ZLIB_OR_GZIP)
            try:
                piece = self._zlib.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise anyio.BrokenResourceError from error
            yield piece
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if not data and (self._zlib.eof or len(piece) < _PIECE_BYTES):
                return


def _unpacker_for(response: h11.Response | h11.InformationalResponse) -> _Unpacker | None:
    """What undoes the compression of a server that used some unasked."""
    encodings = [text.lower() for name, text in response.headers if name == b"content-encoding"]
    if encodings in ([], [b"identity"]):
        return None
    if encodings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise anyio.BrokenResourceError("it could not be scrubbed")
    return _Unpacker()
