"""What a call streams and returns, as MCP content of a size that hosts accept."""

from typing import Any
from urllib.parse import quote

import msgspec
from mcp import types

from gateway.client import Event, OverLimit
from gateway.client.results import render
from sandbox.content.text import Excerpt, shorten

#: Of UTF-8. Claude Code takes 25,000 tokens, and a token of dense text is about 2.5 bytes.
MAX_TEXT_BYTES = 60_000
#: Claude Desktop and the Python SDK take 1 MiB. This leaves room for the message around it.
MAX_RESULT_BYTES = 1024 * 1024 - 2048
#: MCP can only return a file in one piece, as base64.
MAX_DOWNLOAD_BYTES = 750_000


class Transcript:
    """What a call has streamed that its result may lack."""

    def __init__(self) -> None:
        self._output = Excerpt()
        self._download = bytearray()
        self._last_image: Any = None

    def add(self, event: Event) -> None:
        if event.type == "chunk" and isinstance(event.data, str):
            self._download += msgspec.convert(event.data, bytes)
            if len(self._download) > MAX_DOWNLOAD_BYTES:
                raise OverLimit(
                    f"A download over MCP may be {MAX_DOWNLOAD_BYTES} bytes. "
                    "Compress the file or split it."
                )
        elif event.type == "image":
            self._last_image = event.data
        elif event.type in ("stdout", "stderr"):
            self._output.add(str(event.data))

    def content(self, result: Any) -> list[types.ContentBlock]:
        """Return the result's text, and then its pictures, sounds and files."""
        fields = result if isinstance(result, dict) else {}
        attachments = _take_attachments(fields)
        text, pictures = render(result)
        if "stdout" not in fields and (output := str(self._output)):
            text += "\n" + render({"output": output}).text
        attachments[:0] = [
            types.ImageContent(mime_type=mime, data=data)
            for mime, data in pictures or render(self._last_image).pictures
        ]
        if self._download:
            uri = "file://" + quote(str(fields.get("path", "/download")))
            blob = types.BlobResourceContents(uri=uri, blob=msgspec.to_builtins(self._download))
            attachments.append(types.EmbeddedResource(resource=blob))
        return _fit([text_block(text), *attachments])


def text_block(text: str) -> types.TextContent:
    """Return the text, or its head and tail if hosts would refuse it whole."""
    whole, length = text, len(text)
    while (size := len(text.encode())) > MAX_TEXT_BYTES:
        length = length * (MAX_TEXT_BYTES - 200) // size
        text = shorten(whole, length) + "\n[This was too long to show whole. Ask for less.]"
    return types.TextContent(text=text)


class _Attachment(msgspec.Struct):
    """A sound or a file, as in the result of an MCP server's tool."""

    mime: str | None = None
    uri: str | None = None
    data: str | None = None
    text: str | None = None

    def block(self) -> types.ContentBlock | None:
        uri, mime = self.uri, self.mime
        if uri and self.text is not None:
            text = text_block(self.text).text
            return types.EmbeddedResource(
                resource=types.TextResourceContents(uri=uri, mime_type=mime, text=text)
            )
        if uri and self.data is not None:
            return types.EmbeddedResource(
                resource=types.BlobResourceContents(uri=uri, mime_type=mime, blob=self.data)
            )
        if mime and mime.startswith("audio/") and self.data:
            return types.AudioContent(mime_type=mime, data=self.data)
        return None


def _take_attachments(fields: dict[str, Any]) -> list[types.ContentBlock]:
    """Remove a result's `attachments`, if MCP has a form for each, and return those forms."""
    try:
        found = msgspec.convert(fields.get("attachments"), list[_Attachment])
    except msgspec.ValidationError:
        return []
    blocks = [block for attachment in found if (block := attachment.block())]
    if len(blocks) < len(found):
        return []
    del fields["attachments"]
    return blocks


def _fit(blocks: list[types.ContentBlock]) -> list[types.ContentBlock]:
    """Leave out the blocks for which there is no room, and say so."""
    kept, room = [], MAX_RESULT_BYTES
    for block in blocks:
        if (size := len(block.model_dump_json(exclude_none=True).encode())) <= room:
            kept.append(block)
            room -= size
    if left_out := len(blocks) - len(kept):
        kept.append(text_block(f"[{left_out} of the attachments didn't fit in this result.]"))
    return kept
