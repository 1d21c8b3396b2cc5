"""A terminal job's screen, brought up to date only when somebody asks for it."""

import anyio

from sandbox.content.text import shorten
from sandbox.in_box import wire
from sandbox.server.backends import Box, BoxLost, OverLimit, TimedOut, ToolError
from sandbox.server.backends.resources.bash.in_box import job_output
from sandbox.workers import WorkerCrashed, run_in_worker

MAX_COLS, MAX_ROWS = 500, 200
#: Of more output than this since the last look, only the end is drawn.
MAX_REPLAY_CHARS = 200_000
_DRAWING_SECONDS = 30
_MAX_STATE_BYTES = 2**20
_MAX_SCREEN_CHARS = (MAX_COLS + 1) * MAX_ROWS

_Step = str | tuple[int, int]


class Screen:
    """The screen of one terminal. A worker draws it, as the output is not to be trusted."""

    def __init__(self, box: Box, job: int, rows: int, cols: int) -> None:
        #: The terminal's present size, as (rows, columns).
        self.size = (rows, cols)
        self._box = box
        self._job = job
        self._position = 0
        self._state = b""  # made and read by workers alone
        self._first_size = self.size
        self._lock = anyio.Lock(fast_acquire=True)

    async def text(self) -> str:
        async with self._lock:
            steps, end = await self._fetch()
            try:
                state, text = await run_in_worker(
                    _draw,
                    self._state,
                    steps,
                    returns=tuple[bytes, str],
                    max_bytes=_MAX_STATE_BYTES + 5 * _MAX_SCREEN_CHARS,
                    timeout=_DRAWING_SECONDS,
                    doing="Drawing the terminal's output",
                    preload=_preload,
                )
            except (OverLimit, TimedOut, WorkerCrashed) as error:
                self._state, self._position, self._first_size = b"", end, self.size
                raise ToolError(f"{error} The screen starts again from blank.") from None
            self._state, self._position, self._first_size = state, end, self.size
            return text

    async def _fetch(self) -> tuple[list[_Step], int]:
        steps: list[_Step] = []
        length = 0
        with await self._box.open(
            job_output.replay, self._job, self._position, limit=MAX_REPLAY_CHARS
        ) as channel:
            while frame := await channel.next_frame():
                text = frame[1].decode(errors="replace")
                length += len(text) or 1
                if length > MAX_REPLAY_CHARS:
                    raise BoxLost("its supervisor sent more than was asked for")
                steps += [text] if frame[0] == wire.DATA else _last_size(text)
            start, end = await channel.result()
        skipped = start > self._position  # and with it, perhaps, a change of size
        size = self.size if skipped else None if self._state else self._first_size
        return [size, *steps] if size else steps, end


def _last_size(lines: str) -> list[tuple[int, int]]:
    try:
        rows, cols = map(int, lines.rsplit(maxsplit=2)[-2:])
    except ValueError:  # the replay began in the middle of it
        return []
    return [(rows, cols)] if 0 < rows <= MAX_ROWS and 0 < cols <= MAX_COLS else []


def _preload() -> None:
    _draw(b"", ["a wide character, \u6d77, and a combining one, e\u0301"])


def _draw(state: bytes, steps: list[_Step]) -> tuple[bytes, str]:
    from sandbox.server.backends.resources.bash.emulator import advance

    state, text = advance(state, steps)
    return state if len(state) <= _MAX_STATE_BYTES else b"", shorten(text, _MAX_SCREEN_CHARS)
