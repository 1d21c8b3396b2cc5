"""A terminal job's screen, brought up to date only when somebody asks for it."""

import signal

import anyio

from sandbox.boxes.errors import BoxLost
from sandbox.boxes.supervisor import wire
from sandbox.server.backends import Box, ToolError
from sandbox.text import shorten
from sandbox.workers import run_in_worker

MAX_COLS, MAX_ROWS = 500, 200
#: Of more output than this since the last look, only the end is drawn.
MAX_REPLAY_CHARS = 200_000
_DRAWING_SECONDS = 30
_MAX_STATE_BYTES = 2**20

_workers = anyio.CapacityLimiter(4)

_Step = str | tuple[int, int]


class Screen:
    def __init__(self, box: Box, job: int, rows: int, cols: int) -> None:
        #: The terminal's present size, as (rows, columns).
        self.size = (rows, cols)
        self._box = box
        self._job = job
        self._position = 0
        self._state = b""  # made and read by workers alone
        self._first_size = self.size
        self._turn = anyio.Lock(fast_acquire=True)

    async def text(self) -> str:
        async with self._turn:
            steps, end = await self._fetch()
            try:
                async with _workers:
                    state, text = await run_in_worker(_draw, self._state, steps)
            except anyio.BrokenWorkerProcess:
                self._state, self._position, self._first_size = b"", end, self.size
                raise ToolError(
                    f"The terminal's output could not be drawn in {_DRAWING_SECONDS} s. "
                    "The screen starts again from blank."
                ) from None
            self._position, self._first_size = end, self.size
            self._state = state if len(state) <= _MAX_STATE_BYTES else b""
            return shorten(text, (MAX_COLS + 1) * MAX_ROWS)

    async def _fetch(self) -> tuple[list[_Step], int]:
        steps: list[_Step] = []
        length = 0
        with await self._box.open(
            "job_reading.replay", job=self._job, position=self._position, limit=MAX_REPLAY_CHARS
        ) as channel:
            while frame := await channel.next_frame():
                text = frame[1].decode(errors="replace")
                length += len(text) or 1
                if length > MAX_REPLAY_CHARS:
                    raise BoxLost("its supervisor sent more than was asked for")
                steps += [text] if frame[0] == wire.DATA else _last_size(text)
            start, end = await channel.result(tuple[int, int])
        skipped = start > self._position  # and with it, perhaps, a change of size
        size = self.size if skipped else None if self._state else self._first_size
        return [size, *steps] if size else steps, end


def _last_size(lines: str) -> list[tuple[int, int]]:
    try:
        rows, cols = map(int, lines.rsplit(maxsplit=2)[-2:])
    except ValueError:  # the replay began in the middle of it
        return []
    return [(rows, cols)] if 0 < rows <= MAX_ROWS and 0 < cols <= MAX_COLS else []


def _draw(state: bytes, steps: list[_Step]) -> tuple[bytes, str]:
    """Runs in the worker, which the alarm ends even if the gateway has been killed."""
    from sandbox.server.backends.resources.bash.emulator import advance

    signal.alarm(_DRAWING_SECONDS)
    try:
        return advance(state, steps)
    finally:
        signal.alarm(0)
