"""What a WebSocket close frame means for a session that lingers.

A proxy that reloads sends close frames of its own to both sides, and those must not end a session.
The Python and JavaScript clients each have the rule for their own end.
"""

#: The reason that tells the gateway's own 1001 from a proxy's.
STOPPING = "The gateway is stopping."

_NORMAL, _NO_CODE = 1000, 1005


def client_ends_session(code: int) -> bool:
    """Whether a close frame that the gateway receives is the client's decision to leave."""
    return code in (_NORMAL, _NO_CODE)
