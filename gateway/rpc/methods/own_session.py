"""Methods that act on the socket's own session."""

from typing import Any, Literal

from msgspec import Struct

from gateway.rpc.call import Call, Caller
from sandbox.boxes.options import OpeningOptions
from sandbox.net.egress import NetworkPolicy
from schemas.errors import NotPermitted
from schemas.rpc import Id


class SessionInfo(Struct):
    id: str
    resources: list[str]
    box: bool
    #: Whether the box has gone, so that only `session:reset` helps.
    box_lost: bool
    #: The id of the image that its box runs on, if the provider tells it.
    image_id: str | None
    max_frame: int
    replica: str | None
    linger: float
    resume_key: str | None
    read_only: bool
    #: Whether a fork needs `ticket:fork`, as this socket came with a ticket or joined.
    forks_by_ticket: bool


async def cancel_call(id: Id, call: Call) -> dict[str, bool]:
    """Stop a call, which then answers -32800. `cancelled` is false if it had already ended.

    Args:
        id: The id of the call.
    """
    matches = [
        other
        for other in call.connection.flow.calls
        if other.id == id and other.answered and not other.ended and other.number < call.number
    ]
    for match in matches:
        match.cancel()
    return {"cancelled": bool(matches)}


async def describe(caller: Caller) -> SessionInfo:
    """Return the session's id, the resources that it has open, and how to resume it."""
    session = caller.live.session
    box, resumable = session.box.running, caller.resumable
    return SessionInfo(
        id=session.id,
        resources=session.open_resources,
        box=session.box.started,
        box_lost=bool(box and box.ready and box.link.loss),
        image_id=box.place.image if box and box.ready else None,
        max_frame=caller.max_frame,
        replica=caller.state.config.replica,
        linger=resumable.linger if resumable else 0,
        resume_key=resumable.key if resumable else None,
        read_only=caller.grant.views is not None,
        forks_by_ticket=caller.grant.is_ticket or not caller.is_owner,
    )


async def open_resource(
    resource: str, options: dict[str, Any] | None = None, *, caller: Caller, call: Call
) -> SessionInfo:
    """Initialize a resource now rather than at its first call.

    Args:
        resource: A backend's name, such as `browser`, or `box`.
        options: What that resource lets a caller choose, such as a screen size.
    """
    _require_use_of(resource, caller)
    if resource == "box" and options:
        caller.grant.require_choice(OpeningOptions.parse(options))
    await caller.live.session.open_resource(resource, options or {}, call)
    return await describe(caller)


async def close_resource(resource: str, caller: Caller, call: Call) -> SessionInfo:
    """Clean up a resource now. Its next call opens it afresh.

    Args:
        resource: A backend's name, such as `browser`.
    """
    _require_use_of(resource, caller)
    await caller.live.session.close_resource(resource, call)
    return await describe(caller)


async def reset(keep_network: bool = False, *, caller: Caller, call: Call) -> SessionInfo:
    """Cancel every call, clean everything up, and start a fresh session on the same socket.

    Args:
        keep_network: Keep a network policy that has been narrowed, as a ticket's session does.
    """
    if not caller.is_owner:
        raise NotPermitted("Only the socket that opened a session may reset it.")
    await caller.live.reset(call, keep_network)
    return await describe(caller)


async def set_network(
    mode: Literal["none", "public", "allowlist"] | None = None,
    allow: list[str] | None = None,
    *,
    caller: Caller,
) -> NetworkPolicy:
    """Change what the session may reach, and end its connections that are no longer allowed.

    It never opens more than the operator's `box.network`, and a ticket can only narrow it.
    With no parameters it changes nothing, and returns the present policy.

    Args:
        mode: As in `box.network`. With only `allow`, it is `allowlist`.
        allow: Entries as in `box.network.allow`. By default, the operator's own.
    """
    if caller.grant.views:
        raise NotPermitted("A read-only view may not call session:network.")
    egress = caller.live.session.box.egress
    if mode is not None or allow is not None:
        egress.set_policy(mode, allow, may_widen=not caller.grant.is_ticket)
        await egress.close_forbidden()
    return egress.policy


def _require_use_of(resource: str, caller: Caller) -> None:
    """Raise NotPermitted unless one of the credential's tools would open the resource anyway."""
    grant = caller.grant
    users = [
        entry.tool
        for entry in caller.state.runtime.registry.entries
        if (host := entry.host)
        and (host.name == resource or (resource == "box" and host.backend.needs_box))
    ]
    if grant.views or (grant.tools and not any(map(grant.allows, users))):
        raise NotPermitted(f"This credential may not open or close {resource!r}.")
