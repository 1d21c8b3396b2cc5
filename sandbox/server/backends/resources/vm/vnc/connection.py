"""A connection to a VNC server: input goes out, and pixels come in when they are asked for."""

import struct
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from anyio.abc import ByteStream

from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends import Background, TimedOut, ToolError, Unavailable
from sandbox.server.backends.resources.vm.errors import (
    DesktopLost,
    ProtocolError,
    raise_if_box_lost,
)
from sandbox.server.backends.resources.vm.vnc.clipboard import MAX_MESSAGE_BYTES, Clipboard
from sandbox.server.backends.resources.vm.vnc.frame import PIXEL_BYTES, Frame, Patch
from sandbox.server.backends.resources.vm.vnc.handshake import Reader, handshake

TIMEOUT = 30
_CLOSE_TIMEOUT = 1
_MAX_UNSENT_BYTES = 4 * MAX_MESSAGE_BYTES
_MAX_UPDATE_ROWS = 1 << 20  # the largest screen, in strips 16 pixels wide
_STREAM_ENDED = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)

# Messages to the server, from it, and both ways
_SET_PIXEL_FORMAT, _SET_ENCODINGS, _UPDATE_REQUEST, _KEY, _POINTER = 0, 2, 3, 4, 5
_UPDATE, _BELL, _CUT_TEXT = 0, 2, 3
_FENCE = 248

_RAW, _DESKTOP_SIZE, _LED_STATE, _FENCES, _EXTENDED_CLIPBOARD = 0, -223, -261, -312, -0x3F5E1A32
_ENCODINGS = (_RAW, _DESKTOP_SIZE, _LED_STATE, _FENCES, _EXTENDED_CLIPBOARD)
_PIXEL_FORMAT = struct.pack(">4B3H3B3x", 32, 24, False, True, 255, 255, 255, 16, 8, 0)
_BLOCK_BEFORE, _BLOCK_AFTER, _FENCE_REQUEST = 1, 2, 1 << 31
_CAPS_LOCK_LED = 4


class Vnc:
    """A VNC client, which keeps a copy of the screen.

    Sending only queues, so a cancelled call can't cut a message short or fail to release a key.
    """

    def __init__(self, stream: ByteStream, reader: Reader, frame: Frame) -> None:
        #: The screen as last seen. A new object means new pixels.
        self.frame = frame
        self.caps_lock = False
        self.clipboard = Clipboard(self._send)
        self._stream, self._reader = stream, reader
        self._unsent = bytearray()
        self._queued, self._received = Notifier(), Notifier()
        self._lost: str | None = None
        self._stream_error: Exception | None = None
        self._unpainted = frame.width * frame.height
        self._updates_allowed = self._updates = self._pixel_updates = 0
        self._has_fences = False
        self._fences_sent = self._fences_back = 0
        self._send(struct.pack(">B3x", _SET_PIXEL_FORMAT) + _PIXEL_FORMAT)
        self._send(
            struct.pack(f">BxH{len(_ENCODINGS)}i", _SET_ENCODINGS, len(_ENCODINGS), *_ENCODINGS)
        )

    def key(self, keysym: int, down: bool) -> None:
        self._send(struct.pack(">BBxxI", _KEY, down, keysym))

    def pointer(self, x: int, y: int, buttons: int) -> None:
        self._send(struct.pack(">BBHH", _POINTER, buttons, x, y))

    async def flush(self) -> None:
        """Wait until the server has acted on all that it was sent."""
        with self._deadline():
            if not self._has_fences:
                await self._fetch()
                return
            self._fences_sent = number = self._fences_sent + 1
            self._send_fence(_FENCE_REQUEST | _BLOCK_BEFORE, number.to_bytes(8))
            await self._until(lambda: self._fences_back >= number)

    async def refresh(self) -> Frame:
        """Fetch the screen as it is now, and return it."""
        await self.flush()  # an update already on its way may be older than that
        with self._deadline():
            await self._fetch()
        return self.frame

    async def wait_for_change(self, frame: Frame) -> Frame:
        """Wait, for however long, until the screen differs from `frame`."""
        while self.frame is frame or self._unpainted:
            await self._update()
        return self.frame

    async def read_clipboard(self) -> str:
        await self.flush()
        if self.clipboard.stale:
            self.clipboard.request()
            with self._deadline():
                await self._until(lambda: not self.clipboard.stale)
        return self.clipboard.text

    async def _fetch(self) -> None:
        """Get what has changed. Asking for one pixel outright forces an answer if nothing has."""
        before = self._pixel_updates
        while self._pixel_updates == before or self._unpainted:
            self._request_update(1, 1, changes_only=False)
            await self._update()

    async def _update(self) -> None:
        before = self._updates
        self._request_update(self.frame.width, self.frame.height, changes_only=not self._unpainted)
        await self._until(lambda: self._updates > before)

    def _request_update(self, width: int, height: int, *, changes_only: bool) -> None:
        self._updates_allowed += 1
        self._send(struct.pack(">BB4H", _UPDATE_REQUEST, changes_only, 0, 0, width, height))

    def _send_fence(self, flags: int, payload: bytes | bytearray) -> None:
        self._send(struct.pack(">B3xIB", _FENCE, flags, len(payload)) + payload)

    def _send(self, message: bytes) -> None:
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            self._mark_lost("its VNC server has stopped reading")
        if not self._lost:
            self._unsent += message
            self._queued.notify()

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        with anyio.move_on_after(TIMEOUT) as deadline:
            yield
        if deadline.cancelled_caught:
            raise TimedOut(f"The desktop did not answer in {TIMEOUT} s.")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._lost:
                raise_if_box_lost(self._stream_error)
                raise DesktopLost(self._lost)
            await self._received.wait()

    def _mark_lost(self, cause: str) -> None:
        self._lost = self._lost or cause
        self._received.notify()

    async def keep_sending(self) -> None:
        with suppress(*_STREAM_ENDED):  # the receiving task reports it
            while True:
                while not self._unsent:
                    await self._queued.wait()
                data, self._unsent = bytes(self._unsent), bytearray()
                await self._stream.send(data)

    async def keep_receiving(self) -> None:
        try:
            while not self._lost:
                await self._receive_message()
                self._received.notify()
                await anyio.lowlevel.checkpoint()
        except ProtocolError as error:
            self._mark_lost(f"its VNC server sent {error}")
        except _STREAM_ENDED as error:
            self._stream_error = error
        finally:
            self._mark_lost("the connection to its VNC server has ended")

    async def _receive_message(self) -> None:
        (kind,) = await self._reader.fields("B")
        if kind == _UPDATE:
            await self._receive_update()
        elif kind == _CUT_TEXT:
            await self._receive_clipboard()
        elif kind == _FENCE:
            await self._receive_fence()
        elif kind != _BELL:
            raise ProtocolError(f"a message of the unknown type {kind}")

    async def _receive_update(self) -> None:
        if self._updates >= self._updates_allowed:
            raise ProtocolError("an update that was not asked for")
        frame, patches, resized = self.frame, [], None
        area = rows = 0
        for _ in range(*await self._reader.fields("xH")):
            x, y, width, height, encoding = await self._reader.fields("4Hi")
            if encoding == _RAW:
                area, rows = area + width * height, rows + height
                if x + width > frame.width or y + height > frame.height:
                    raise ProtocolError("pixels outside the screen")
                if area > 2 * frame.width * frame.height:
                    raise ProtocolError("an update of more than twice the screen")
                if rows > _MAX_UPDATE_ROWS:
                    raise ProtocolError("an update cut into too many slivers")
                if pixels := await self._reader.exactly(width * height * PIXEL_BYTES):
                    patches.append(Patch(x, y, width, height, pixels))
            elif encoding == _DESKTOP_SIZE:
                resized = width, height
            elif encoding == _LED_STATE:
                self.caps_lock = bool((await self._reader.exactly(1))[0] & _CAPS_LOCK_LED)
            else:
                raise ProtocolError(f"pixels in the encoding {encoding}, which was not asked for")
            await anyio.lowlevel.checkpoint()
        if resized:
            self.frame = await anyio.to_thread.run_sync(Frame.blank, *resized)
            self._unpainted = self.frame.width * self.frame.height
        elif patches:
            self.frame = await anyio.to_thread.run_sync(frame.patched, patches)
            self._unpainted = max(0, self._unpainted - area)
            self._pixel_updates += 1
        self._updates += 1

    async def _receive_clipboard(self) -> None:
        (size,) = await self._reader.fields("3xi")
        if abs(size) > MAX_MESSAGE_BYTES:
            await self._reader.skip(abs(size))
            self.clipboard.on_too_long()
        elif size < 0:
            self.clipboard.on_extended(await self._reader.exactly(-size))
        else:
            self.clipboard.on_plain(await self._reader.exactly(size))

    async def _receive_fence(self) -> None:
        flags, size = await self._reader.fields("3xIB")
        payload = await self._reader.exactly(size)
        if flags & _FENCE_REQUEST:
            self._has_fences = True
            self._send_fence(flags & (_BLOCK_BEFORE | _BLOCK_AFTER), payload)
        else:
            self._fences_back = int.from_bytes(payload)


@asynccontextmanager
async def open_vnc(
    stream: ByteStream, background: Background, password: str | None = None
) -> AsyncIterator[Vnc]:
    """Speak VNC over `stream`, and close it at the end."""
    async with stream:
        reader = Reader(stream)
        try:
            with anyio.fail_after(TIMEOUT):
                size = await handshake(stream, reader, password)
            vnc = Vnc(stream, reader, await anyio.to_thread.run_sync(Frame.blank, *size))
        except ProtocolError as error:
            raise Unavailable(f"The VNC server sent {error}.") from None
        except (TimeoutError, *_STREAM_ENDED) as error:
            raise_if_box_lost(error)
            raise Unavailable("The VNC server hung up, or did not greet us in time.") from None
        tasks = [background.start(vnc.keep_sending), background.start(vnc.keep_receiving)]
        try:
            await vnc.flush()  # by then the server has said what it can do
            yield vnc
        finally:
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True), suppress(ToolError):
                await vnc.flush()  # the last input is what lets go of keys and buttons
            for task in tasks:
                task.cancel()
