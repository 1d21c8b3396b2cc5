"""The result of `code:run`, built from a cell's output so that it fits one frame."""

import msgspec
from msgspec import UNSET, Struct, UnsetType

from sandbox.content.command_output import CommandOutput
from sandbox.content.images import fit_image, fit_together
from sandbox.content.text import Excerpt
from sandbox.in_box import MESSAGE, STDERR
from sandbox.server.backends import Emit, Image, LimitName, ToolError
from sandbox.server.backends.resources.code_executor.side_channel import MAX_NOTE_BYTES, NoteParser

MAX_IMAGES = 20
#: Images are shrunk as they come once they exceed this many frames, to bound a call's memory.
_HELD_FRAMES = 2
_NAME_CHARS, _MESSAGE_CHARS = 200, 4000


class CodeError(Struct):
    name: str
    message: str
    traceback: str


class CodeResult(Struct):
    stdout: str
    stderr: str
    value: str | None
    images: list[Image]
    error: CodeError | None
    timed_out: bool
    truncated: bool
    restarted: bool
    limit: LimitName | None
    #: Why connections out of the box have failed. Absent if none has.
    network_errors: list[str] | UnsetType = UNSET


class _NoteText(Excerpt):
    """A text from the side channel, whose length counts what the runner has already cut."""

    def __init__(self, field: bytes, limit: int) -> None:
        super().__init__(limit)
        omitted, _, text = field.partition(b" ")
        self.add(text.decode(errors="replace"))
        self._length += int(omitted[:18]) if omitted.isdigit() else 0


class ResultBuilder:
    """Collects a cell's output, value, error and images, and streams them if asked to."""

    def __init__(self, emit: Emit, stream: bool, result_chars: int) -> None:
        self.stdout = CommandOutput("stdout", emit if stream else None, result_chars)
        self.stderr = CommandOutput("stderr", emit if stream else None, result_chars)
        self.error: CodeError | None = None
        self.truncated = False
        self._emit = emit
        self._stream = stream
        self._result_chars = result_chars
        self._notes = NoteParser()
        self._value: str | None = None
        self._images: list[Image] = []

    async def take(self, kind: int, data: bytes) -> None:
        """Take a frame from the supervisor."""
        if kind != MESSAGE:
            await (self.stderr if kind == STDERR else self.stdout).write(data)
            return
        for note, content in self._notes.feed(data):
            if note == b"image":
                await self._add_image(content)
            elif note == b"value":
                self._value = self._shorten(content, self._result_chars)
            elif note == b"error":
                name, message, traceback, *_ = [*content.split(b"\0", 2), b"", b""]
                self.error = CodeError(
                    self._shorten(name, _NAME_CHARS),
                    self._shorten(message, _MESSAGE_CHARS),
                    self._shorten(traceback, self._result_chars),
                )
        if self._notes.overflowed:
            self._notes.overflowed = False
            await self._leave_out(f"It is over the limit of {MAX_NOTE_BYTES >> 20} MiB.")

    async def result(
        self,
        *,
        timed_out: bool,
        restarted: bool,
        limit: LimitName | None,
        network_errors: list[str],
    ) -> CodeResult:
        result = CodeResult(
            stdout=str(self.stdout),
            stderr=str(self.stderr),
            value=None if self.error else self._value,
            images=[],
            error=self.error,
            timed_out=timed_out,
            truncated=self.truncated or self.stdout.truncated or self.stderr.truncated,
            restarted=restarted,
            limit=limit,
            network_errors=network_errors or UNSET,
        )
        if self._images:
            room = self._emit.max_frame - len(msgspec.json.encode(result))
            result.images = await fit_together(self._images, room)
        return result

    async def _add_image(self, data: bytes) -> None:
        if len(self._images) >= MAX_IMAGES and not self._stream:
            self.truncated = True
            return
        try:
            image = await fit_image(data, self._emit.max_frame, self._emit.for_model)
        except ToolError as error:
            await self._leave_out(str(error))
            return
        if len(self._images) < MAX_IMAGES:
            self._images.append(image)
            if sum(len(each.data) for each in self._images) > _HELD_FRAMES * self._emit.max_frame:
                self._images = await fit_together(self._images, self._emit.max_frame)
        else:
            self.truncated = True
        if self._stream:
            await self._emit("image", image)

    async def _leave_out(self, why: str) -> None:
        self.truncated = True
        await self.stderr.write(f"[An image was left out. {why}]\n".encode())

    def _shorten(self, content: bytes, limit: int) -> str:
        excerpt = _NoteText(content, limit)
        self.truncated |= excerpt.truncated
        return str(excerpt)
