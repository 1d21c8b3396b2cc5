"""The latest output of a long-lived program, kept in the box until somebody asks for it."""

from __future__ import annotations

import codecs
import os
import time

from sandbox.in_box import loop, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.in_box import Channel

KEPT_CHARS = 1_000_000
#: Counted beside a piece's text, so that tiny pieces are bounded in number too.
_PIECE_COST = 16
_SMALL_PIECE = 4096
#: While nobody follows, reads are rationed, and so a program that floods mostly sleeps.
_READS_PER_SECOND, _READS_AT_ONCE = 100, 1000

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Transcript:
    """Recent output, as (kind of frame, text) pieces. A position counts all earlier characters.

    Args:
        sources: Descriptors to record and close, each with the kind of its pieces.
    """

    def __init__(self, sources: dict[int, int]) -> None:
        self.start = self.end = 0
        self.followers: list[Follower] = []
        self._pieces: list[tuple[int, str]] = []
        self._sources = {fd: (kind, _Utf8Decoder("replace")) for fd, kind in sources.items()}
        for fd in sources:
            os.set_blocking(fd, False)
        self._recording = self._record()
        loop.start(self._recording)

    def close(self) -> None:
        loop.cancel(self._recording)
        while self._sources:
            os.close(self._sources.popitem()[0])

    def add(self, kind: int, text: str) -> None:
        pieces = self._pieces
        self.end += len(text)
        if pieces and pieces[-1][0] == kind and len(pieces[-1][1]) < _SMALL_PIECE:
            text = pieces.pop()[1] + text
        pieces.append((kind, text))
        needed = min([follower.position for follower in self.followers], default=self.end)
        while (after := self.start + len(pieces[0][1])) <= needed and (
            self.end - after + len(pieces) * _PIECE_COST >= KEPT_CHARS
        ):
            del pieces[0]
            self.start = after

    def since(self, position: int) -> list[tuple[int, str]]:
        """The pieces from a position on, as far as they are kept."""
        wanted = self.end - position
        found = []
        for kind, text in reversed(self._pieces):
            if wanted <= 0:
                break
            found.append((kind, text[-wanted:]))
            wanted -= len(text)
        return found[::-1]

    def catch_up(self) -> None:
        """Record all that has been written by now, and little more: writers may never stop."""
        for fd in self._sources:
            goal = self.end + wire.MAX_PAYLOAD
            while self.end < goal and self._read(fd):
                pass

    async def _record(self) -> None:
        rested = 0.0  # when the ration of reads will be whole again
        while self._sources:
            while self._is_held():
                await loop.wait(lambda: not self._is_held())
            if not self.followers:
                now = time.monotonic()
                rested = max(rested, now) + 1 / _READS_PER_SECOND
                if (pause := rested - now - _READS_AT_ONCE / _READS_PER_SECOND) > 0:
                    await loop.wait(lambda: self.followers, timeout=pause)
            for fd in await loop.wait(read=list(self._sources)):
                if self._read(fd) == b"":
                    del self._sources[fd]
                    os.close(fd)

    def _is_held(self) -> bool:
        return any(self.end - follower.position > follower.slack for follower in self.followers)

    def _read(self, fd: int) -> bytes | None:
        kind, decoder = self._sources[fd]
        data = loop.read_now(fd, wire.CHUNK_BYTES)
        if data is not None and (text := decoder.decode(data, not data)):
            self.add(kind, text)
        return data


class Follower:
    """A reader of a transcript. In its `with` block it misses nothing: the program waits for it."""

    def __init__(self, transcript: Transcript, position: int) -> None:
        self.position = max(position, transcript.start)
        #: How many characters it was too late for.
        self.missed = self.position - position
        #: How far it may fall behind.
        self.slack = wire.WINDOW
        self._transcript = transcript

    def __enter__(self) -> Follower:
        self._transcript.followers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._transcript.followers.remove(self)

    def is_behind(self) -> bool:
        return self.position < self._transcript.end

    def take(self) -> list[tuple[int, str]]:
        pieces = self._transcript.since(self.position)
        self.position = self._transcript.end
        return pieces

    async def relay(self, channel: Channel, is_over: Callable[[], bool]) -> None:
        """Send the pieces as they come, up to the moment when `is_over()`."""
        while True:
            last = is_over()
            await send_pieces(channel, self.take())
            if last:
                return
            await loop.wait(lambda: self.is_behind() or is_over())


async def send_pieces(channel: Channel, pieces: list[tuple[int, str]]) -> None:
    """Send a frame of UTF-8 for each piece, or several if it is long. None splits a character."""
    for kind, text in pieces:
        for start in range(0, len(text), wire.CHUNK_BYTES):
            await channel.send(text[start : start + wire.CHUNK_BYTES].encode(), kind)
