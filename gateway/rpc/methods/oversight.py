"""Methods for overseeing live sessions: listing them, following their calls, and stopping them."""

import logging
import time
from typing import TYPE_CHECKING, Annotated, cast

from msgspec import Meta, Raw, Struct
from websockets import CloseCode

from gateway.history.record import Entry, fit_entry, to_entry
from gateway.history.watchers import Watcher
from gateway.rpc.call import Call, Caller
from gateway.sessions.live import LiveSession
from sandbox.boxes.usage.meter import Usage
from schemas.errors import InvalidParams, NotPermitted

if TYPE_CHECKING:
    from gateway.state import GatewayState

logger = logging.getLogger(__name__)

Position = Annotated[int, Meta(ge=0, le=2**53)]
PageSize = Annotated[int, Meta(ge=1, le=1000)]
#: Room for the response around a page's items.
PAGE_WRAPPING_BYTES = 8192


class SessionSummary(Struct):
    id: str
    token: str
    owner: str | None
    label: str | None
    age: float
    idle: float
    resources: list[str]
    running: list[str]
    connected: bool
    #: Those that have previews.
    ports: list[int]
    #: Of its box and its browser. None if neither has been measured.
    usage: Usage | None


class SessionList(Struct):
    sessions: list[SessionSummary]
    total: int


class HistoryPage(Struct):
    calls: list[Entry]
    #: The `after` of the next page, or None if this is the last.
    next: int | None
    #: How many of the session's calls are no longer kept.
    dropped: int
    #: The `after` with which `session:watch` carries on from this moment.
    cursor: int


async def list_sessions(
    offset: Annotated[int, Meta(ge=0)] = 0,
    limit: Annotated[int, Meta(ge=1, le=500)] = 500,
    *,
    caller: Caller,
) -> SessionList:
    """List this token's live sessions, or for an admin everyone's, oldest first.

    Args:
        offset: How many to skip.
        limit: How many to return.
    """
    reachable = [
        live
        for live in caller.state.sessions
        if not live.ending and (live is caller.live or caller.grant.reaches(live.grant))
    ]
    page = reachable[offset : offset + limit]
    await caller.state.usage.refresh(
        (live.session.box for live in page), caller.state.runtime.hooks
    )
    summaries = [_summarize(live, caller.state) for live in page]
    return SessionList(summaries, len(reachable))


async def read_history(
    session: str | None = None, after: Position = 0, limit: PageSize = 100, *, caller: Caller
) -> HistoryPage:
    """Return a session's recent tool calls, oldest first, with their results and times.

    Args:
        session: The id of a live session that this token reaches. By default, this one.
        after: Start after the call with this number. Give a page's `next` to read on.
        limit: The most calls to return. A page also ends where the frame is full.
    """
    history = caller.state.histories.of(_find(session, caller))
    kept = history.records()
    dropped = history.calls_made - len(kept)
    wanted = [r for r in kept if r.number > after and r.is_since(caller.grant.history_from)]
    calls: list[Raw] = []
    room = whole_page = caller.max_frame - PAGE_WRAPPING_BYTES
    for record in wanted[:limit]:
        entry = fit_entry(to_entry(record, history.epoch), whole_page)
        room -= len(entry) + 1
        if calls and room < 0:
            break
        calls.append(Raw(entry))
    following = wanted[len(calls) - 1].number if len(calls) < len(wanted) else None
    return HistoryPage(cast("list[Entry]", calls), following, dropped, history.cursor)


async def watch(after: Position | None = None, *, caller: Caller, call: Call) -> None:
    """Follow the session's tool calls until cancelled. Meant for a socket that joined it.

    Streams `request`, `event` and `response` events, each `{call, method, own, guest, cursor,
    started, frame}`. A watcher that falls behind gets `gap` in place of what it missed.

    Args:
        after: Start with what the history holds after this `cursor`. 0 gives all of it. By
            default it starts with the requests of the calls that are running.
    """
    history = caller.state.histories.of(caller.live)
    watcher = Watcher(caller.guest, history.epoch)
    history.replay(watcher, after, caller.grant.history_from)
    history.watchers.add(watcher)
    try:
        now = history.epoch + time.monotonic()
        await call(
            "ready", {"session": caller.live.session.id, "cursor": history.cursor, "now": now}
        )
        await watcher.relay(call)
    finally:
        history.watchers.remove(watcher)


async def cancel_calls(
    session: str | None = None, number: Position | None = None, *, caller: Caller
) -> dict[str, list[int]]:
    """Cancel a session's running tool calls, whichever socket made them. Each answers -32800.

    Args:
        session: The id of a live session that this token reaches. By default, this one.
        number: The `call` that `session:history` or `session:watch` gave one of them. By default,
            all but those that stream without end.
    """
    history = caller.state.histories.of(_find_to_change(session, caller))
    matches = {
        call: record.number
        for call, record in history.running.items()
        if call.tool
        and caller.grant.allows(call.tool)
        and (not call.tool.traits["endless"] if number is None else record.number == number)
    }
    for call in matches:
        call.cancel()
    return {"cancelled": list(matches.values())}


async def end_session(session: str, caller: Caller) -> dict[str, bool]:
    """End a session: close its sockets, cancel its calls and clean it up.

    Args:
        session: The id of a live session that this token reaches. If it is this socket's own,
            the socket may close before the response comes.
    """
    live = _find_to_change(session, caller)
    logger.info("Ending the session %s, for the token %s", session, caller.grant.token)
    live.hang_up(CloseCode.POLICY_VIOLATION, "The session was ended with session:end.")
    return {"ended": True}


def _summarize(live: LiveSession, state: "GatewayState") -> SessionSummary:
    now, owner = time.monotonic(), live.session.owner
    return SessionSummary(
        id=live.session.id,
        token=owner.token,
        owner=owner.visible_name,
        label=live.label,
        age=round(now - live.opened_at, 1),
        idle=0 if live.busy else round(now - live.last_active, 1),
        resources=live.session.open_resources,
        running=sorted({call.tool.name for call in live.calls if call.tool})[:8],
        connected=live.resumable is None or live.resumable.socket is not None,
        ports=list(state.previews.of(live)),
        usage=state.usage.usage(live.session.box),
    )


def _find(session: str | None, caller: Caller) -> LiveSession:
    if session is None or session == caller.live.session.id:
        return caller.live
    if (live := caller.state.find_session(session)) and caller.grant.reaches(live.grant):
        return live
    raise InvalidParams("`session` must be the id of a live session that this token reaches.")


def _find_to_change(session: str | None, caller: Caller) -> LiveSession:
    if caller.grant.views:
        raise NotPermitted("A read-only view may not stop a session or its calls.")
    return _find(session, caller)
