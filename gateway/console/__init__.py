"""The files that the gateway serves over plain HTTP."""

from websockets import Response


def console_response(path: str) -> Response | None:
    """Return the file at this path, if there is one."""
    return None
