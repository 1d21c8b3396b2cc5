"""Coverage-guided fuzzing of what strangers write: HTTP, frames, patches and a box's stream.

Usage: python -m tests.benchmarks.fuzz http|frames|patch|supervisor [SECONDS]
"""

import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
import atheris
import msgspec

with atheris.instrument_imports(include=["gateway", "sandbox", "h11", "websockets"]):
    from websockets import Opcode

    from gateway.rpc import jsonrpc
    from gateway.rpc.methods import METHODS
    from sandbox.in_box import wire
    from sandbox.server.backends.resources.files.in_box import hunks, patch_format
    from schemas.config import ServerConfig
    from schemas.errors import InvalidParams, ToolError
    from tests.gateway.transport.in_memory import UPGRADE, answer_to, masked
    from tests.sandbox.boxes.test_wire import encode, outcome_of

REQUEST = (
    b'{"jsonrpc":"2.0","id":"\\ud83d\\ude00","method":"m","params":{"id":1.5e3,"tools":["a"]}}'
)
SEEDS = {
    "http": [
        b"\x07HEAD /?a=%41 HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\n\r\nxGET / HTTP/1.0\r\n\r\n",
        b"\x20PUT /stream HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        b"\x03POST /stream HTTP/1.0\r\nContent-Length: 2\r\n\r\nxy",
        b"\xffPOST /unread HTTP/1.1\r\nHost: h\r\nContent-Length: 1001\r\n\r\nx",
        b"\xff"
        + UPGRADE
        + masked(Opcode.TEXT, b"a", fin=False)
        + masked(Opcode.PING)
        + masked(Opcode.CONT)
        + masked(Opcode.CLOSE),
    ],
    "frames": [REQUEST, b"[%s,7]" % REQUEST, b'{"jsonrpc":"2.0","method":"m","params":[null,{}]}'],
    "patch": [
        b'a\r\nb\0diff --git a/f b/g\nrename to g\n--- a/f\n+++ "b/\\303\\251"\n'
        b"@@ -1,2 +1,2 @@\n a\n-b\n\\ No newline\n+c\n",
        b"a\nb\n\0*** Begin Patch\n*** Update File: f\n*** Move to: g\n@@ a\n-b\n+c\n"
        b"*** End of File\n*** Add File: h\n+a\n*** Delete File: i\n*** End Patch\n",
    ],
    "supervisor": [
        encode([(0, wire.DATA, b"a"), (0, wire.CREDIT, bytes(4)), (0, wire.RESULT, wire.pack(1))]),
        encode([(0, wire.FAILURE, wire.pack({"errno": 2, "message": "m"}))]),
    ],
}


class RaiseErrors(logging.Handler):
    def emit(self, record):
        raise SystemExit(self.format(record))  # which no `except Exception` hides


def http(data):
    """Any bytes lead to a response and a close, with no error. The first sets the pieces' size."""
    if len(data) > 1:
        assert answer_to(data[1:], [data[0] + 1]).startswith(b"HTTP/1.1 ")


def frames(data):
    """Every frame leads to a response that can be sent."""
    jsonrpc.success(jsonrpc.peek_id(data), None)
    parsed, _ = jsonrpc.parse(data, ServerConfig())
    for member in parsed if isinstance(parsed, list) else [parsed]:
        if isinstance(member, jsonrpc.Refusal):
            msgspec.json.decode(jsonrpc.failure(member.id, member.error))
            continue
        for method in METHODS.values():
            try:
                method.check(member.params)
            except InvalidParams as error:
                jsonrpc.failure(member.id or None, error)


def patch(data):
    """Every patch leads to a text or a ToolError. What comes before a NUL is the file."""
    text, _, source = data.decode(errors="replace").partition("\0")
    with suppress(ToolError):
        for change in patch_format.parse(source):
            assert change.source or change.target
            hunks.apply_hunks(text, change, "file")


def supervisor(data):
    """Every stream leads to a result or a ToolError."""
    anyio.run(outcome_of, data)


def main(target, seconds="60"):
    corpus = tempfile.mkdtemp(prefix="towline-fuzz-")
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}/", corpus]
    logging.getLogger().addHandler(RaiseErrors(logging.ERROR))
    targets = {"http": http, "frames": frames, "patch": patch, "supervisor": supervisor}
    atheris.Setup([sys.argv[0], *options], targets[target])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
