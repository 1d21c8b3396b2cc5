"""Methods that mint tickets: for a new session, a view of a live one, or a fork."""

from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from gateway.auth.credentials import MAX_LABEL_CHARS, ForkBudget
from gateway.rpc.call import Caller
from sandbox.boxes.options import Name, OpeningOptions
from sandbox.owner import Owner, OwnerName
from schemas.errors import InvalidParams, NotPermitted

Pattern = Annotated[str, Meta(max_length=64)]
#: Seconds, which are enough to wait for room in a full gateway.
_FORK_TTL = 600


class Ticket(Struct):
    ticket: str
    expires_in: float
    replica: str | None


async def create_ticket(
    watch: str | None = None,
    tools: Annotated[list[Pattern], Meta(max_length=256)] | None = None,
    ttl: Annotated[float, Meta(gt=0, le=3600)] = 60,
    label: Annotated[str, Meta(max_length=MAX_LABEL_CHARS)] | None = None,
    owner: OwnerName | None = None,
    inherit_owner: bool = False,
    history: bool = False,
    forks: Annotated[int, Meta(ge=0)] = 0,
    box: dict[str, Any] | None = None,
    *,
    caller: Caller,
) -> Ticket:
    """Mint a credential that opens one socket, once: a new session, or a view of a live one.

    Args:
        watch: The id of a session to view, read-only.
        tools: Patterns such as `browser:*`, to allow fewer tools than this token has.
        ttl: Seconds in which it must be used. The socket may then stay open.
        label: A name for the new session in `session:list`.
        owner: A name under this token, such as a customer's id. The session reaches what
            sessions with that name have stored, and nothing of this token's own.
        inherit_owner: Let the session reach what this token has stored. With neither this nor
            `owner`, it can store nothing that outlives it.
        history: With `watch`, let the view also see the calls that ended before now.
        forks: How many more sessions the session and its forks may open, with ticket:fork.
        box: The options of the session's box, as for session:open. It can then choose no others.
    """
    state, grant = caller.state, caller.grant
    if grant.is_ticket:
        raise NotPermitted("A ticket can't mint tickets.")
    if (watch is not None) + (owner is not None) + inherit_owner > 1:
        raise InvalidParams("Give at most one of `watch`, `owner` and `inherit_owner`.")
    history_from = 0
    if watch is not None:
        if not ((live := state.find_session(watch)) and grant.reaches(live.grant)):
            raise InvalidParams("`watch` must be the id of a live session that this token reaches.")
        history_from = 0 if history else state.histories.of(live).cursor
    narrowed = grant.tools if tools is None else (*grant.tools, tuple(tools))
    if inherit_owner:
        session_owner = grant.session_owner
    elif owner is not None:
        session_owner = Owner(grant.token, owner)
    else:
        session_owner = Owner.new_anonymous(grant.token)
    opening = OpeningOptions.parse(box or {})  # not those of the URL that this socket came by
    box_options, secrets = opening.without_secrets(), opening.secrets or {}
    grant.require_choice(box_options)
    state.runtime.boxes.new_box(session_owner, box_options).add_secrets(secrets)  # as a check
    ticket = replace(
        grant,
        session_owner=session_owner,
        admin=False,
        is_ticket=True,
        tools=narrowed,
        views=watch,
        history_from=history_from,
        label=label,
        forks=ForkBudget(forks),
        box_options=box_options,
        secrets=secrets,
        box_is_fixed=box is not None,
    )
    return Ticket(state.credentials.mint(ticket, ttl), ttl, state.config.replica)


async def create_fork_ticket(checkpoint: Name, *, caller: Caller) -> Ticket:
    """Mint a ticket that opens a fork, with this session's owner and no more than its rights.

    It is for a socket that came with a ticket or joined. A token just connects with `?checkpoint=`.

    Args:
        checkpoint: The id or name of the checkpoint that the fork starts from.
    """
    state, live, grant = caller.state, caller.live, caller.grant
    grant.require("session:restore")
    found, _ = await live.storage.load(checkpoint)
    budget = grant.forks
    if budget and not budget.left:
        raise NotPermitted("This ticket has no forks left. ticket:create gives them, as `forks`.")
    network = live.session.network if grant.is_ticket else None
    ticket = replace(
        grant,
        session_owner=live.session.owner,
        max_sessions=live.grant.max_sessions,
        admin=False,
        is_ticket=True,
        forks=budget or ForkBudget(0),
        box_options=structs.replace(
            grant.box_options, checkpoint=found.id, workspace=None, network=network
        ),
    )
    secret = state.credentials.mint(ticket, _FORK_TTL)
    if budget:
        budget.left -= 1
    return Ticket(secret, _FORK_TTL, state.config.replica)
