"""Long text, made to fit a result: read in parts, or cut down to its head and tail."""

import codecs
from typing import Annotated, NamedTuple

from msgspec import Meta

from sandbox.context import Emit
from schemas.errors import InvalidParams

RESULT_CHARS = 30_000
#: At the upper bound, two such texts fit a frame even if JSON escapes every character.
ResultChars = Annotated[int, Meta(ge=100, le=80_000)]

_BREAKS = ("\n\n", "\n", ". ", "。", " ")  # where a part may end, best first
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Part(NamedTuple):
    """A piece of a long text, and where the next piece starts, if there is one."""

    text: str
    next_offset: int | None


def part_of(text: str, offset: int, limit: int) -> Part:
    """Up to `limit` characters from `offset`, ending at the best break in their second half."""
    if offset > len(text):
        raise InvalidParams(f"`offset` is past the end, which is at {len(text)}.")
    end = offset + limit
    if end >= len(text):
        return Part(text[offset:], None)
    for mark in _BREAKS:
        if (found := text.rfind(mark, offset + limit // 2, end)) >= 0:
            end = found + len(mark)
            break
    return Part(text[offset:end], end)


class Excerpt:
    """The head and tail of a text of any length, in bounded memory."""

    def __init__(self, limit: int = RESULT_CHARS) -> None:
        self._limit = limit
        self._head = self._tail = ""
        self._length = 0
        #: Where to find what was cut.
        self._advice = ""

    @property
    def truncated(self) -> bool:
        return self._length > self._limit

    def add(self, text: str) -> None:
        self._length += len(text)
        half = self._limit // 2
        room = self._limit - half - len(self._head)
        self._head += text[:room]
        if len(text) > room:
            self._tail = (self._tail + text[max(room, len(text) - half) :])[-half:]

    def __str__(self) -> str:
        if not self.truncated:
            return self._head + self._tail
        return self._head + omission(self._length - self._limit, self._advice) + self._tail


def omission(characters: int, advice: str = "") -> str:
    """The line that stands where text was cut."""
    return f"\n[… {characters} characters omitted{advice} …]\n"


def shorten(text: str, limit: int = RESULT_CHARS) -> str:
    """The text, or its head and tail if it is over `limit` characters."""
    excerpt = Excerpt(limit)
    excerpt.add(text)
    return str(excerpt)


class Output(Excerpt):
    """A process's stream, emitted whole and kept as an excerpt. Split characters are joined."""

    def __init__(self, type: str, emit: Emit | None, limit: int = RESULT_CHARS) -> None:
        super().__init__(limit)
        self._type = type
        self._emit = emit
        self._decoder = _Utf8Decoder(errors="replace")

    async def write(self, data: bytes, *, final: bool = False) -> None:
        if text := self._decoder.decode(data, final):
            self.add(text)
            if self._emit:
                await self._emit(self._type, text)
