"""For the soak: the ways of reaching a session other than its own socket.

Each visitor may leave at any point. The session's box may have been killed, or be restoring.
"""

import json
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus

from tests.harness import TIMEOUT

#: A box's server, with a file that is larger than the sockets' buffers.
SERVE = "head -c 20M /dev/zero > large; exec python3 -m http.server 3000"


def leave(client, chance):
    client.drop() if chance.random() < 0.5 else client.socket.close()


def fork(gateway, client, chance):
    checkpoint = client.call("session:checkpoint", wait=0.2)["checkpoint"]
    forked = gateway.connect(f"checkpoint={checkpoint}", close_timeout=1)
    try:
        forked.start("bash:run", command="echo forked > mark")
        forked.start("session:checkpoint")
        time.sleep(chance.random() * 0.1)
    finally:
        leave(forked, chance)
    restore = client.start("session:restore", checkpoint=checkpoint, wait=0.2)
    if chance.random() < 0.7:
        client.finish(restore)


def watch(gateway, client, chance):
    guest = gateway.connect(f"session={client.call('session:info')['id']}", close_timeout=1)
    try:
        guest.next_event(guest.start("session:watch", after=0))
        guest.start("bash:run", command="seq 100000")
        time.sleep(chance.random() * 0.05)
    finally:
        leave(guest, chance)


def preview(gateway, client, chance):
    job = client.call("bash:start", command=SERVE)["job"]
    client.call("bash:read", job=job, timeout=0.3, pattern="never")
    host = urlsplit(client.call("port:expose", port=3000)["url"]).netloc
    for path in "/", "/large":
        request(gateway, f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n", chance)


def mcp_host(gateway, client, chance):
    """A call in a session of the host's own, which is left to time out."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "soak", "version": "1"}
    call = {"name": "bash_run", "arguments": {"command": "seq 1000; sleep 0.1"}}
    path = f"/mcp?name=host{chance.randrange(1000)}"
    for method, params in ("initialize", hello), ("tools/call", call):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {gateway.token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        request(gateway, head + body, chance)


def request(gateway, text, chance):
    """Send a request, or part of one, and hang up without reading the whole answer."""
    with socket.create_connection(("127.0.0.1", gateway.port), TIMEOUT) as connection:
        if chance.random() < 0.1:
            connection.sendall(text[: chance.randrange(len(text))].encode())
            return
        connection.sendall(text.encode())
        if chance.random() < 0.8:
            assert connection.recv(1000).startswith(b"HTTP/1.1 ")


def visit(gateway, client, chance):
    """Let one visitor in. A refusal, such as of a session that has just ended, is no fault."""
    visitor = chance.choice([fork, fork, watch, preview, mcp_host])
    with suppress(InvalidStatus):
        visitor(gateway, client, chance)
    return visitor.__name__
