"""What a WebSocket close frame means for a session that lingers.

A proxy that reloads sends close frames of its own to both sides, and those must not end a session.
gateway/console/static/client/line.js has the client's rule too.
"""

#: The reason that tells the gateway's own 1001 from a proxy's.
STOPPING = "The gateway is stopping."

_NORMAL, _GOING_AWAY, _NO_CODE = 1000, 1001, 1005
#: An internal error, a restart, "try again later" and "bad gateway".
_TEMPORARY = range(1011, 1015)


def client_ends_session(code: int) -> bool:
    """Whether a close frame that the gateway receives is the client's decision to leave."""
    return code in (_NORMAL, _NO_CODE)


def gateway_ends_session(code: int, reason: str) -> bool:
    """Whether a close frame that a client receives leaves nothing to resume."""
    return reason == STOPPING if code == _GOING_AWAY else code not in _TEMPORARY
