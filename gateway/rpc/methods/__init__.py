"""The gateway's own methods. Like tools, they are described by signatures and docstrings."""

from functools import partial

from gateway.rpc.methods import (
    checkpoints,
    discovery,
    oversight,
    own_session,
    ports,
    recordings,
    tickets,
)
from sandbox.server.core.tool import Tool

_method = partial(Tool, supplied={"caller", "call"}, for_models=False)

METHODS = {
    method.name: method
    for method in (
        _method("tools:list", discovery.list_tools, read_only=True),
        _method(
            "tools:watch",
            discovery.watch_tools,
            read_only=True,
            endless=True,
            viewable=True,
            audited=False,
        ),
        _method("rpc.discover", discovery.discover, read_only=True),
        _method("call:cancel", own_session.cancel_call),
        _method("session:info", own_session.describe, read_only=True),
        _method("session:open", own_session.open_resource, secret_input=True),
        _method("session:close", own_session.close_resource),
        _method("session:reset", own_session.reset),
        _method("session:network", own_session.set_network),
        _method("session:checkpoint", checkpoints.checkpoint),
        _method("session:restore", checkpoints.restore),
        _method("checkpoint:list", checkpoints.list_checkpoints, read_only=True),
        _method("checkpoint:delete", checkpoints.delete_checkpoint),
        _method("workspace:list", checkpoints.list_workspaces, read_only=True),
        _method("workspace:delete", checkpoints.delete_workspace),
        _method("session:list", oversight.list_sessions, read_only=True, audited=False),
        _method("session:watch", oversight.watch, read_only=True, endless=True, viewable=True),
        _method("session:history", oversight.read_history, read_only=True),
        _method("session:cancel", oversight.cancel_calls),
        _method("session:end", oversight.end_session),
        _method("recording:list", recordings.list_recordings, read_only=True),
        _method("recording:read", recordings.read_recording, read_only=True),
        _method("recording:delete", recordings.delete_recording),
        _method("ticket:create", tickets.create_ticket, secret_input=("box",)),
        _method("ticket:fork", tickets.create_fork_ticket),
        _method("port:expose", ports.expose),
        _method("port:list", ports.list_ports, read_only=True),
        _method("port:close", ports.close),
    )
}
