"""The one use of the `docker` package's internals: taking over the socket of an `attach`."""

import os
import socket
from contextlib import closing
from typing import Any


def attach(api: Any, container: str) -> socket.socket:
    """Return the only descriptor of a connection to a container's standard streams. This blocks."""
    raw = api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
    # Closing `raw` would leave the response's copy open, and so the container's stdin.
    with closing(raw._response):
        return socket.socket(fileno=os.dup(raw.fileno()))
