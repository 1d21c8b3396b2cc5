"""Moves files from the workspace into a page's file input.

Playwright would send them as one message, which holds up the gateway and every session's browser.
"""

from __future__ import annotations

import base64
import mimetypes
import posixpath
from dataclasses import dataclass

from sandbox.server.backends import Box, OverLimit
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.scripts import ADD_PIECE, CHOOSE_FILES

MAX_UPLOAD_MB = 50
_PIECE_BYTES = 256 * 1024


@dataclass(frozen=True)
class File:
    name: str
    mime: str
    content: bytes


async def read_files(box: Box, paths: list[str]) -> list[File]:
    files = []
    room = MAX_UPLOAD_MB * 2**20
    for path in paths:
        try:
            content = await box.read_file(path, max_bytes=room)
        except OverLimit:
            raise OverLimit(f"The files of one upload may be {MAX_UPLOAD_MB} MiB in all.") from None
        room -= len(content)
        mime = mimetypes.guess_type(path)[0] or "application/octet-stream"
        files.append(File(posixpath.basename(path), mime, content))
    return files


async def choose_files(field: pw.ElementHandle, files: list[File]) -> None:
    pieces = await field.evaluate_handle("[]")
    try:
        for file in files:
            for start in range(0, len(file.content), _PIECE_BYTES):
                piece = file.content[start : start + _PIECE_BYTES]
                await pieces.evaluate(ADD_PIECE, base64.b64encode(piece).decode())
        listing = [[file.name, file.mime, len(file.content)] for file in files]
        await field.evaluate(CHOOSE_FILES, [pieces, listing])
    finally:
        await pieces.dispose()
