"""Methods for checkpoints and workspaces: saving a session, going back, listing and deleting."""

from typing import Annotated

from msgspec import Meta, Struct

from gateway.rpc.call import Call, Caller
from sandbox.boxes.options import Name
from schemas.errors import NotPermitted

Wait = Annotated[float, Meta(ge=0, le=604_800)]
Offset = Annotated[int, Meta(ge=0)]
PAGE = 200


class Saved(Struct):
    checkpoint: str
    name: str | None
    #: What the session has now and a fork won't.
    not_saved: list[str]


class Restored(Struct):
    checkpoint: str


class CheckpointSummary(Struct):
    checkpoint: str
    name: str | None
    #: In seconds since 1970.
    created: float
    size: int
    image: str | None


class CheckpointList(Struct):
    checkpoints: list[CheckpointSummary]
    total: int


class WorkspaceSummary(Struct):
    name: str
    created: float
    size: int
    image: str | None
    #: The session that holds it.
    session: str | None


class WorkspaceList(Struct):
    workspaces: list[WorkspaceSummary]
    total: int


async def checkpoint(
    name: Name | None = None, wait: Wait = 10, *, caller: Caller, call: Call
) -> Saved:
    """Save the session's files, shells, browser and options, and leave it running.

    Connect with `?checkpoint=ID` to fork it, or go back with session:restore. `not_saved` names
    what won't come back.

    Args:
        name: Keep it under this name until it is deleted. Without one, it goes when this session
            and all its forks have ended.
        wait: Seconds to wait for earlier calls to end. Later calls wait for the checkpoint.
    """
    caller.grant.require("session:checkpoint")
    saved, not_saved = await caller.live.checkpoint(call, name, wait)
    return Saved(saved.id, saved.name, not_saved)


async def restore(checkpoint: Name, wait: Wait = 10, *, caller: Caller, call: Call) -> Restored:
    """Go back to a checkpoint, on the same socket. If that fails, the session is as it was.

    Args:
        checkpoint: Its id or name.
        wait: Seconds to wait for earlier calls to end, after which they are cancelled. Later
            calls wait, and run in the restored session.
    """
    caller.grant.require("session:restore")
    if not caller.is_owner:
        raise NotPermitted("Only the socket that opened a session may restore it.")
    return Restored((await caller.live.restore(call, checkpoint, wait)).id)


async def list_checkpoints(offset: Offset = 0, *, caller: Caller) -> CheckpointList:
    """List the checkpoints of this session's owner, oldest first, 200 at a time.

    Args:
        offset: How many to skip.
    """
    caller.grant.require("checkpoint:list")
    found = sorted(await caller.live.storage.holder.checkpoints(), key=lambda each: each.created)
    page = [
        CheckpointSummary(each.id, each.name, each.created, each.size, each.image)
        for each in found[offset : offset + PAGE]
    ]
    return CheckpointList(page, len(found))


async def delete_checkpoint(checkpoint: Name, *, caller: Caller) -> dict[str, None]:
    """Delete a checkpoint. The sessions and checkpoints that came from it go on working.

    Args:
        checkpoint: Its id or name.
    """
    caller.grant.require("checkpoint:delete")
    await caller.live.storage.holder.delete(checkpoint)
    return {}


async def list_workspaces(offset: Offset = 0, *, caller: Caller) -> WorkspaceList:
    """List the workspaces of this session's owner, oldest first, 200 at a time.

    Args:
        offset: How many to skip.
    """
    caller.grant.require("workspace:list")
    found = sorted(await caller.live.storage.holder.workspaces(), key=lambda each: each.created)
    page = []
    for each in found[offset : offset + PAGE]:
        holder = caller.state.find_holder(caller.live.session.owner, each.name)
        session = holder.session.id if holder else each.holder
        page.append(WorkspaceSummary(each.name, each.created, each.size, each.image, session))
    return WorkspaceList(page, len(found))


async def delete_workspace(name: Name, *, caller: Caller) -> dict[str, None]:
    """Delete a workspace and its files. No session may hold it.

    Args:
        name: Its name.
    """
    caller.grant.require("workspace:delete")
    holder = caller.state.find_holder(caller.live.session.owner, name)
    if holder and holder.ending:
        await holder.ended.wait()
    await caller.live.storage.holder.delete_workspace(name)
    return {}
