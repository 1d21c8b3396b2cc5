"""Methods for recorded sessions."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import anyio
from msgspec import Meta, Struct

from gateway.history import recordings
from gateway.history.recordings import Summary
from gateway.rpc.call import Caller
from gateway.rpc.methods.oversight import PAGE_WRAPPING_BYTES, PageSize, Position
from sandbox.owner import Owner, OwnerName
from schemas.errors import InvalidParams, NotPermitted, ToolError

SessionId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]

#: Searches of a large folder take turns, and leave the other threads to other work.
_threads = anyio.CapacityLimiter(2)


class RecordingList(Struct):
    recordings: list[Summary]
    total: int
    #: Whether this gateway records sessions now.
    recording: bool
    #: The calls that it has failed to record since it started. A ticket is told 0.
    missed: int


class RecordingPage(Struct):
    lines: list[Any]
    #: The `offset` of the next page, or None if this is the last.
    next: int | None


async def list_recordings(
    owner: OwnerName | None = None,
    offset: Position = 0,
    limit: Annotated[int, Meta(ge=1, le=250)] = 100,
    *,
    caller: Caller,
) -> RecordingList:
    """List recorded sessions, the last written first.

    A ticket reaches its owner's, a token also those of the owners under it, and an admin all.

    Args:
        owner: Only those of this owner under the token.
        offset: How many to skip.
        limit: How many to return.
    """
    grant, histories = caller.grant, caller.state.histories
    grant.require("recording:list")
    folders = _reachable_folders(caller)
    if owner is not None and Owner(grant.token, owner) != grant.session_owner:
        if grant.is_ticket:
            raise NotPermitted("A ticket reaches only its own owner's recordings.")
        folders = str(recordings.owner_directory(Path(), Owner(grant.token, owner)))

    def read() -> tuple[list[Summary], int]:
        found = list(recordings.stat_all(histories.recordings, f"{folders}/*.jsonl"))
        found.sort(key=lambda file: (-file[1].st_mtime_ns, file[0].name))
        page = (recordings.summarize(path) for path, _ in found[offset : offset + limit])
        return list(filter(None, page)), len(found)

    page, total = await anyio.to_thread.run_sync(read, limiter=_threads)
    missed = 0
    if (recorder := histories.recorder) and not grant.is_ticket:
        missed = recorder.missed.total() if grant.admin else recorder.missed[grant.token]
    return RecordingList(page, total, recorder is not None, missed)


async def read_recording(
    session: SessionId, offset: Position = 0, limit: PageSize = 100, *, caller: Caller
) -> RecordingPage:
    """Return lines of a recording. One that can't fit a frame is abridged.

    Args:
        session: The id that the session had.
        offset: A page's `next`, to read on.
        limit: The most lines to return. A page also ends where the frame is full.
    """
    caller.grant.require("recording:read")
    path, room = await _find(session, caller), caller.max_frame - PAGE_WRAPPING_BYTES
    try:
        return RecordingPage(
            *await anyio.to_thread.run_sync(
                recordings.read_lines, path, offset, limit, room, limiter=_threads
            )
        )
    except OSError as error:
        raise ToolError(f"The recording could not be read: {error.strerror}.") from None


async def delete_recording(session: SessionId, caller: Caller) -> dict[str, bool]:
    """Delete a recording.

    Args:
        session: The id that the session had. It must have ended.
    """
    caller.grant.require("recording:delete")
    path = anyio.Path(await _find(session, caller))
    if caller.state.find_session(session):
        raise InvalidParams("That session is still being recorded. End it first.")
    try:
        await path.unlink(missing_ok=True)
    except OSError as error:
        raise ToolError(f"The recording could not be deleted: {error.strerror}.") from None
    with suppress(OSError):  # the owner has others
        await path.parent.rmdir()
    return {"deleted": True}


def _reachable_folders(caller: Caller) -> str:
    """A glob of the owners' folders that a socket reaches."""
    grant = caller.grant
    if grant.is_ticket:
        return str(recordings.owner_directory(Path(), grant.session_owner))
    return "*/*" if grant.admin else f"{recordings.token_directory(Path(), grant.token)}/*"


async def _find(session: str, caller: Caller) -> Path:
    found = caller.state.histories.recordings.glob(f"{_reachable_folders(caller)}/{session}.jsonl")
    if path := await anyio.to_thread.run_sync(lambda: next(found, None), limiter=_threads):
        return path
    raise InvalidParams("No recording has that `session`. recording:list names them.")
