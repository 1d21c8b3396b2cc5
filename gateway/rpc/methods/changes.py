"""`tools:watch`, which says when `tools:list` is worth calling again."""

import anyio

from gateway.rpc.call import Call, Caller

#: A backend adds its tools one by one. Changes this close together make one event.
_SETTLE_SECONDS = 0.1


async def watch_tools(caller: Caller, call: Call) -> None:
    """Stream `changed` with `{warming_up}`: at once, and whenever the tools may have changed."""
    runtime = caller.state.runtime
    registry, seen = runtime.registry, None
    while True:
        while seen == registry.version:
            await registry.changed.wait()
        seen = registry.version
        await call("changed", {"warming_up": not runtime.settled})
        await anyio.sleep(_SETTLE_SECONDS)
