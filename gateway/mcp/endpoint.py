"""`/mcp`: finding or opening the session that a request of MCP's streamable HTTP is for.

Up to revision 2025-11-25 a handshake opens a session, and `Mcp-Session-Id` names it. 2026-07-28 has
neither, so nothing in a request tells one host from another with the same token. Rather than put
them all in one box, it is served only where the URL names a session. Elsewhere hosts are told to
use the handshake, which those that speak both then do by themselves.
"""

import secrets
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import anyio
import msgspec

from gateway.auth.admission import authenticate, check_replica, enter
from gateway.auth.credentials import Grant, digest
from gateway.rpc import jsonrpc
from gateway.state import GatewayState
from gateway.transport import handshake
from gateway.transport.http import Exchange, Rejection, Request, Response, StreamedResponse
from sandbox.concurrency.background import Background, import_off_loop
from schemas.errors import InvalidRequest

if TYPE_CHECKING:
    from gateway.mcp.http_session import HttpSession

#: For a request that comes before its session, and so counts against no session's limits.
MAX_OPENING_BYTES = 256 * 1024
_SESSION_HEADER = "Mcp-Session-Id"
_METHODS = ("GET", "POST", "DELETE")
_HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_UNSUPPORTED_VERSION = -32022
_NO_SESSION = (
    f"Start with `initialize`, and send its {_SESSION_HEADER} from then on. Or name a session in "
    "the URL, as in /mcp?name=NAME, which revision 2026-07-28 needs."
)


class _Opening(msgspec.Struct):
    method: str = ""


class McpEndpoint:
    """The route, and the sessions that it has opened."""

    #: Where the sessions run. Set before the first request.
    background: Background

    def __init__(self, state: GatewayState) -> None:
        self._state = state
        #: By a digest of the credential with the session's id or URL, so that each needs both.
        self._sessions: dict[bytes, HttpSession] = {}
        self._opening = WeakValueDictionary[bytes, anyio.Lock]()
        self._is_imported = False

    async def answer(self, request: Request) -> Response | StreamedResponse:
        """Answer a request, or raise Rejection."""
        # The gateway's own pages don't use MCP. A page that merely claims to be one, by rebinding
        # its name to our address, is what MCP asks servers to refuse.
        handshake.check_origin(request, self._state.config.allowed_origins, own_pages=False)
        headers = _cors_headers(request)
        if request.method == "OPTIONS":
            return Response(HTTPStatus.OK, b"", headers)
        try:
            return await self._answer(request, headers)
        except Rejection as rejection:
            rejection.response.headers |= headers
            raise

    async def _answer(
        self, request: Request, headers: dict[str, str]
    ) -> Response | StreamedResponse:
        state, query = self._state, request.query
        if request.method not in _METHODS:
            allowed = ", ".join(_METHODS)
            raise Rejection(HTTPStatus.METHOD_NOT_ALLOWED, f"Use {allowed}.", {"Allow": allowed})
        check_replica(state, request)
        is_named = "name" in query or "session" in query
        if is_named and state.config.replica and "replica" not in query:
            raise Rejection(
                HTTPStatus.BAD_REQUEST,
                "Each replica would open a session of that name. Choose one in the URL, "
                f"as with &replica={state.config.replica}.",
            )
        id = "".join(request.headers.get_all(_SESSION_HEADER))
        address = sorted(item for item in query.items() if item[0] != "token") if is_named else id
        key = _key(request, address)

        def find(secret: str) -> Grant | None:  # a ticket is spent, but keeps its own session
            session = self._find(key)
            return session.grant if session else state.credentials.find(secret)

        await authenticate(state, request, find)
        session = self._find(key)
        if session and request.method == "DELETE":
            await session.end()
            return Response(HTTPStatus.OK, b"", headers)
        if is_named and request.method == "GET":
            message = "A named session has no stream of its own."
            raise Rejection(HTTPStatus.METHOD_NOT_ALLOWED, message, {"Allow": "POST, DELETE"})
        body = None
        if not session:
            if (id and not is_named) or request.method == "DELETE":
                raise Rejection(HTTPStatus.NOT_FOUND, "The session has ended. Start a new one.")
            if not is_named:
                body = await request.read_body(MAX_OPENING_BYTES)
                if refusal := _refuse_unless_initialize(request, body, headers):
                    return refusal
                id = _new_id(state.config.replica)
                key = _key(request, id)
            if not self._is_imported:  # it takes a second, which most gateways never need to spend
                await import_off_loop("gateway.mcp.http_session")
                self._is_imported = True
            async with self._opening.setdefault(key, anyio.Lock()):
                grant = await authenticate(state, request, find)  # another may have used the ticket
                session = self._find(key) or await self._open(
                    request, grant, key, None if is_named else id
                )
        return StreamedResponse(partial(_respond, session, request, body, headers))

    def _find(self, key: bytes) -> "HttpSession | None":
        session = self._sessions.get(key)
        return session if session and not session.ending else None

    async def _open(
        self, request: Request, grant: Grant, key: bytes, id: str | None
    ) -> "HttpSession":
        from gateway.mcp.http_session import HttpSession

        request.query.setdefault("label", request.query.get("name", "mcp"))
        serve = await enter(self._state, request, grant)
        session = self._sessions[key] = HttpSession(id, grant, request.peer, self._state.config)

        async def run() -> None:
            try:
                await session.run(serve, is_new=not grant.views and "session" not in request.query)
            finally:
                if self._sessions.get(key) is session:
                    del self._sessions[key]

        self.background.start(run)
        return session


async def _respond(
    session: "HttpSession",
    request: Request,
    opening: bytes | None,
    headers: dict[str, str],
    exchange: Exchange,
) -> None:
    """Stream a response. `opening` is the body of a handshake that has just opened the session."""
    status = None
    try:
        status = await session.answer(request, opening, headers, exchange)
    except Rejection as rejection:
        rejection.response.headers |= headers
        raise
    finally:
        if opening and status != HTTPStatus.OK:  # nobody has learned its id
            await session.end()


def _key(request: Request, address: object) -> bytes:
    return digest(repr((handshake.presented_token(request), address)))


def _new_id(replica: str | None) -> str:
    """Hosts send the id back, but add nothing to their URL. So routers find the replica in it."""
    return f"{replica or ''}~{secrets.token_urlsafe(24)}".removeprefix("~")


def _cors_headers(request: Request) -> dict[str, str]:
    """Return what lets a page, whose origin has been allowed, send requests and read responses."""
    origins = request.headers.get_all("Origin")
    if not origins:
        return {}
    return {
        "Access-Control-Allow-Origin": origins[0],
        "Access-Control-Allow-Methods": ", ".join(_METHODS),
        "Access-Control-Allow-Headers": "Authorization, *",
        "Access-Control-Expose-Headers": _SESSION_HEADER,
        "Vary": "Origin",
    }


def _refuse_unless_initialize(
    request: Request, body: bytes, headers: dict[str, str]
) -> Response | None:
    """Return the answer to a request without a session, or None if it may open one."""
    version = "".join(request.headers.get_all("MCP-Protocol-Version"))
    error: dict[str, Any] = {"code": InvalidRequest.code, "message": _NO_SESSION}
    if version and version not in _HANDSHAKE_VERSIONS:
        versions = {"supported": _HANDSHAKE_VERSIONS, "requested": version}
        error |= {"code": _UNSUPPORTED_VERSION, "data": versions}
    with suppress(msgspec.DecodeError, RecursionError):
        if msgspec.json.decode(body, type=_Opening).method == "initialize":
            return None
    answer = jsonrpc.encode({"jsonrpc": "2.0", "id": jsonrpc.peek_id(body), "error": error})
    return Response(HTTPStatus.BAD_REQUEST, answer, headers | {"Content-Type": "application/json"})
