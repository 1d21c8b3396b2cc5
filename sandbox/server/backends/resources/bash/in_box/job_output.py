"""Reading a job's output. A caller's pattern runs here, at the cost of the caller's own box."""

from __future__ import annotations

import re
import signal
import time

from sandbox.content.in_box import escapes
from sandbox.in_box import Channel, InvalidParams, Record, loop, wire
from sandbox.server.backends.resources.files.in_box import regexes

from .jobs import RESIZED, Job, jobs
from .transcript import Follower, send_pieces

#: How much older output is searched again with each new piece, and so the longest sure match.
LONGEST_MATCH = 8192
#: Searched by no match, so that the cut before it isn't taken for the start of a line.
_MARGIN = 64
_SEARCH_CPU_SECONDS = 1
_QUIET_SECONDS, _LONGEST_DRAWING = 0.03, 0.3


class Reading(Record):
    #: Where the next read starts.
    position: int
    dropped: int
    matched: bool
    exit_code: int | None


async def read(
    channel: Channel, job: int, position: int, pattern: str | None, timeout: float, settle: bool
) -> Reading:
    """Wait for a pattern, the job's end or the timeout. Then stream the output since a position.

    Args:
        settle: Whether to wait as well for the program to finish drawing.
    """
    source = jobs[job]
    transcript = source.transcript
    search = None if pattern is None else _Search(pattern, source.is_terminal)
    transcript.catch_up()
    with Follower(transcript, position) as follower:
        matched = await _wait(source, follower, search, time.monotonic() + timeout)
        deadline = time.monotonic() + _LONGEST_DRAWING
        while settle and not source.has_ended() and time.monotonic() < deadline:
            follower.take()
            await loop.wait(follower.is_behind, timeout=_QUIET_SECONDS)
            if not follower.is_behind():
                break
    pieces, end = transcript.since(position), transcript.end
    if source.is_terminal:
        text = "".join(text for kind, text in pieces if kind != RESIZED)
        whole = text if source.has_ended() else escapes.finished(text)
        end -= _unfinished_length(pieces, len(text) - len(whole))
        resolved = escapes.resolve(whole, source.cols, _column_at(source, position))
        pieces = [(wire.DATA, escapes.plain(resolved))]
    reading = Reading(end, max(0, transcript.start - position), matched, source.exit_code)
    await send_pieces(channel, pieces)
    return reading


async def replay(channel: Channel, job: int, position: int, limit: int) -> tuple[int, int]:
    """Stream a terminal's latest output as it is, and return the positions of its two ends."""
    transcript = jobs[job].transcript
    span = max(position, transcript.start, transcript.end - limit), transcript.end
    await send_pieces(channel, transcript.since(span[0]))
    return span


def _column_at(job: Job, position: int) -> int:
    """How much of its line a terminal had written by a position, such as a prompt."""
    start = max(position - LONGEST_MATCH, job.transcript.start)
    before = "".join(text for _, text in job.transcript.since(start))[: max(position - start, 0)]
    return len(escapes.resolve("\r" + before.rpartition("\n")[2], job.cols))


def _unfinished_length(pieces: list[tuple[int, str]], characters: int) -> int:
    """How far back the last so many characters of output begin, with resizes among them."""
    length = characters
    for kind, text in reversed(pieces):
        if characters <= 0:
            break
        if kind == RESIZED:
            length += len(text)
        else:
            characters -= len(text)
    return length


async def _wait(job: Job, follower: Follower, search: _Search | None, deadline: float) -> bool:
    while True:
        pieces = follower.take()
        if search and search.finds(pieces):
            return True
        if job.has_ended() or (left := deadline - time.monotonic()) <= 0:
            return False
        await loop.wait(lambda: follower.is_behind() or job.has_ended(), timeout=left)


class _Search:
    """A search for a pattern in output that comes piece by piece."""

    def __init__(self, pattern: str, is_terminal: bool) -> None:
        with _CpuLimit():
            self._pattern = regexes.for_finding(pattern, re.MULTILINE)
        self._is_terminal = is_terminal
        self._seen = {wire.DATA: "", wire.STDERR: ""}

    def finds(self, pieces: list[tuple[int, str]]) -> bool:
        """Search each stream that has grown."""
        for stream, seen in self._seen.items():
            if new := "".join(text for kind, text in pieces if kind == stream):
                text = seen + new
                self._seen[stream] = text[-(LONGEST_MATCH + _MARGIN) :]
                if self._is_terminal:
                    text = escapes.plain(escapes.finished(text))
                start = _MARGIN if len(seen) == LONGEST_MATCH + _MARGIN else 0
                with _CpuLimit():
                    if self._pattern.search(text, start):
                        return True
        return False


class _CpuLimit:
    """Ends a match that backtracks without end. `re` lets signal handlers run as it goes."""

    def __enter__(self) -> None:
        signal.signal(signal.SIGVTALRM, self._expire)
        signal.setitimer(signal.ITIMER_VIRTUAL, _SEARCH_CPU_SECONDS)

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _expire(self, *_: object) -> None:
        raise InvalidParams(
            f"`pattern` took over {_SEARCH_CPU_SECONDS} s to search the output. "
            "Leave out nested repeats, and begin it with plain text.",
        )
