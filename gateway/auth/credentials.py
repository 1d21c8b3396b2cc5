"""Tokens and tickets, and what each lets its bearer do."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import anyio

from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.config import ConfigFile
from sandbox.owner import MAIN_OWNER, MAIN_TOKEN_NAME, Owner
from sandbox.server.core.tool import Tool
from schemas.config import SecretsByName
from schemas.errors import NotPermitted, OverLimit

MAX_TICKETS_PER_TOKEN = 10_000
MAX_LABEL_CHARS = 200


@dataclass
class ForkBudget:
    """How many more forks a ticket's session and all of its forks may open between them."""

    left: int


@dataclass(frozen=True)
class Grant:
    """What a socket may do."""

    #: The owner of the sessions that it opens.
    session_owner: Owner
    admin: bool = False
    max_sessions: int | None = None
    #: A tool must match a pattern in each of these lists.
    tools: tuple[tuple[str, ...], ...] = ()
    #: A ticket reaches no session but its own, and mints only its `forks`.
    is_ticket: bool = False
    #: The session that a ticket may view, read-only.
    views: str | None = None
    #: A view sees no call that had ended by this cursor of the session's history.
    history_from: int = 0
    label: str | None = None
    #: What its ticket and its URL chose for the session's box. `session:reset` keeps it.
    box_options: BoxOptions = NO_OPTIONS
    #: What its ticket gave the box, beside the operator's.
    secrets: SecretsByName = field(default_factory=dict)
    #: Whether its ticket chose for the box, so that it may add nothing.
    box_is_fixed: bool = False
    #: The Host header with which the socket reached the gateway.
    gateway_host: str = ""
    #: Only a ticket has one.
    forks: ForkBudget | None = None

    @property
    def token(self) -> str:
        """The name of the token, or of the one that minted the ticket."""
        return self.session_owner.token

    def allows(self, tool: Tool) -> bool:
        if self.views and not tool.traits["viewable"]:
            return False
        return not self.tools or self._matches(tool.name)

    def require(self, method: str) -> None:
        """Raise NotPermitted for a view, or if `tools` leaves out one of the gateway's methods."""
        if self.views:
            raise NotPermitted(f"A read-only view may not use {method}.")
        if not self._matches(method):
            raise NotPermitted(f"This credential may not use {method}: its `tools` leave it out.")

    def require_choice(self, options: BoxOptions) -> None:
        """Raise NotPermitted unless it may ask for a box with these options."""
        given = self.box_options.chosen
        for name, value in options.chosen.items():
            is_reserved = self.box_is_fixed or (self.is_ticket and name == "mounts")
            if is_reserved and value != given.get(name):
                raise NotPermitted(f"Only whoever created this ticket could choose its `{name}`.")
        if options.checkpoint not in (None, self.box_options.checkpoint):
            self.require("session:restore")
        if options.workspace not in (None, self.box_options.workspace):
            self.require("workspace:open")

    def _matches(self, name: str) -> bool:
        return all(any(fnmatchcase(name, each) for each in patterns) for patterns in self.tools)

    def reaches(self, other: "Grant") -> bool:
        """Whether it may list, watch and join the sessions that `other` opened."""
        return not self.is_ticket and (self.admin or self.token == other.token)


def digest(secret: str) -> bytes:
    """Hash a secret for use as a key, so that the time of a look-up says nothing about it."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Credentials:
    """The configured tokens, and the unused tickets that they have minted."""

    def __init__(self, file: ConfigFile, main_token: str) -> None:
        self._tokens = {digest(main_token): Grant(MAIN_OWNER, admin=True)}
        self._tickets: dict[str, dict[bytes, tuple[Grant, float]]] = {MAIN_TOKEN_NAME: {}}
        for name, entry in file.config.server.tokens.items():
            where = ("server", "tokens", name)
            if name == MAIN_TOKEN_NAME:
                raise file.error(where, "that is the name of server.token")
            if not entry.token.strip() or digest(entry.token.strip()) in self._tokens:
                raise file.error((*where, "token"), "must be neither empty nor another's")
            tools = () if entry.tools is None else (entry.tools,)
            self._tokens[digest(entry.token.strip())] = Grant(
                Owner(name), entry.admin, entry.max_sessions, tools
            )
            self._tickets[name] = {}

    def find(self, secret: str) -> Grant | None:
        """Look up a token, or a ticket that is neither spent nor expired."""
        key = digest(secret)
        if grant := self._tokens.get(key):
            return grant
        for tickets in self._tickets.values():
            if key in tickets and tickets[key][1] > anyio.current_time():
                return tickets[key][0]
        return None

    @contextmanager
    def spending(self, secret: str, grant: Grant) -> Iterator[None]:
        """Use a ticket up, and give it back if the block fails. A token is left as it is."""
        tickets, key = self._tickets[grant.token], digest(secret)
        ticket = tickets.pop(key, None)
        try:
            yield
        except BaseException:
            if ticket:
                tickets[key] = ticket
            raise

    def mint(self, grant: Grant, lifetime: float) -> str:
        tickets, now = self._tickets[grant.token], anyio.current_time()
        if len(tickets) >= MAX_TICKETS_PER_TOKEN:
            for key in [key for key, (_, expiry) in tickets.items() if expiry <= now]:
                del tickets[key]
        if len(tickets) >= MAX_TICKETS_PER_TOKEN:
            raise OverLimit(f"A token may have {MAX_TICKETS_PER_TOKEN} unused tickets.")
        ticket = f"ticket-{secrets.token_urlsafe(24)}"
        tickets[digest(ticket)] = (grant, now + lifetime)
        return ticket
