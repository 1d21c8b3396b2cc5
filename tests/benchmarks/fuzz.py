"""Coverage-guided fuzzing of the two things that strangers write: frames, and a box's stream.

Usage: python -m tests.benchmarks.fuzz frames|supervisor [SECONDS]
"""

import sys
import tempfile
from pathlib import Path

import anyio
import atheris
import msgspec

with atheris.instrument_imports(include=["gateway", "sandbox"]):
    from gateway.rpc import jsonrpc
    from gateway.rpc.methods import METHODS
    from sandbox.in_box import wire
    from schemas.config import ServerConfig
    from schemas.errors import InvalidParams
    from tests.sandbox.boxes.test_wire import encode, outcome_of

REQUEST = (
    b'{"jsonrpc":"2.0","id":"\\ud83d\\ude00","method":"m","params":{"id":1.5e3,"tools":["a"]}}'
)
SEEDS = {
    "frames": [REQUEST, b"[%s,7]" % REQUEST, b'{"jsonrpc":"2.0","method":"m","params":[null,{}]}'],
    "supervisor": [
        encode([(0, wire.DATA, b"a"), (0, wire.CREDIT, bytes(4)), (0, wire.RESULT, wire.pack(1))]),
        encode([(0, wire.FAILURE, wire.pack({"errno": 2, "message": "m"}))]),
    ],
}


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


def supervisor(data):
    """Every stream leads to a result or a ToolError."""
    anyio.run(outcome_of, data)


def main(target, seconds="60"):
    corpus = tempfile.mkdtemp(prefix="towline-fuzz-")
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}/", corpus]
    atheris.Setup([sys.argv[0], *options], {"frames": frames, "supervisor": supervisor}[target])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
