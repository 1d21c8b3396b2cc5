"""Methods that give a box's servers an address outside it."""

from typing import Annotated

from msgspec import Meta, Struct

from gateway.rpc.call import Caller

Port = Annotated[int, Meta(ge=1, le=65535)]


class ExposedPort(Struct):
    port: int
    url: str


async def expose(port: Port, keep_host: bool = False, *, caller: Caller) -> ExposedPort:
    """Give a web server in the box a secret URL, until `port:close` or the end of the session.

    Whoever has the URL can use the server. Exposing a port again returns the same URL.

    Args:
        port: Where the server listens, or will, on the box's `localhost`.
        keep_host: Show the server the URL's own host name, in place of `localhost:PORT`.
    """
    caller.grant.require("port:expose")
    preview = caller.state.previews.expose(
        caller.live, port, keep_host=keep_host, gateway_host=caller.grant.gateway_host
    )
    return ExposedPort(port, preview.url)


async def list_ports(caller: Caller) -> dict[str, list[ExposedPort]]:
    """List the session's exposed ports."""
    caller.grant.require("port:list")
    exposed = caller.state.previews.of(caller.live)
    return {"ports": [ExposedPort(port, preview.url) for port, preview in exposed.items()]}


async def close(port: Port, caller: Caller) -> dict[str, bool]:
    """End a port's URL and its open connections. `closed` is false if it wasn't exposed.

    Args:
        port: What port:expose was given.
    """
    caller.grant.require("port:close")
    if preview := caller.state.previews.of(caller.live).get(port):
        caller.state.previews.close(preview)
    return {"closed": preview is not None}
