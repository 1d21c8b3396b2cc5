"""Runs a converter in another process, where it can hang, crash or swell without harm."""

import math
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.to_process

from sandbox.documents.document import Document
from sandbox.workers import run_in_worker
from schemas.errors import OverLimit, TimedOut, ToolError

MAX_DOCUMENT_BYTES = 100 * 2**20
MAX_TEXT_CHARS = 50_000_000
MAX_MEMORY_BYTES = 4 * 2**30

_Source = TypeVar("_Source", bound=str | bytes)


async def convert_in_worker(
    convert: Callable[[_Source], Document], source: _Source, timeout: float
) -> Document:
    """Return `convert(source)`. Time spent waiting for a free worker doesn't count."""
    if len(source) > MAX_DOCUMENT_BYTES:
        raise OverLimit(f"The document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
    async with anyio.to_process.current_default_process_limiter():
        with anyio.move_on_after(timeout):
            try:
                return await run_in_worker(_confined, convert, source, timeout)
            except (anyio.BrokenWorkerProcess, MemoryError) as error:
                raise ToolError(
                    "The document crashed its reader: it is damaged, or needs more than "
                    f"{MAX_MEMORY_BYTES >> 30} GiB of memory."
                ) from error
    raise TimedOut(f"Reading the document took longer than {timeout:g} s.")


def _confined(convert: Callable[[_Source], Document], source: _Source, timeout: float) -> Document:
    """Runs in the worker. Plugins share the pool, so the limits are lifted afterwards."""
    memory = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, ValueError):  # already stricter, or not supported
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, memory[1]))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 5)  # interactive calls come first
    signal.alarm(math.ceil(timeout) + 5)  # ends a stuck worker whose gateway was killed
    try:
        document = convert(source)
    except (ToolError, MemoryError):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        raise ToolError(f"The document could not be read: {error!s:.200}") from None
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, memory)
    if len(document.text) + len(document.title) > MAX_TEXT_CHARS:
        raise OverLimit(f"The document's text is over the limit of {MAX_TEXT_CHARS:,} characters.")
    return document
