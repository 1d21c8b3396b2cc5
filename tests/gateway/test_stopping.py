"""Ends at awkward moments. The gateway runs in the test's process, to hit them exactly."""

import asyncio
import json

import anyio
import pytest

from gateway.client import ConnectionLost, connect
from gateway.server import Server
from gateway.sessions.lifecycle import serve_guest
from gateway.transport.pipe import Pipe
from sandbox.config import load_config
from schemas.config import MIB


@pytest.fixture
def server(tmp_path):
    config = {
        "server": {"port": 0, "audit_log": "audit.log"},
        "box": {"provider": "none", "spares": 0},
        "storage": {"path": "storage", "reserve_mb": 0},
        "history": {"record": True},
    }
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    return Server(load_config(path), "token")


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_ctrl_c_loses_no_line_of_a_recording_or_the_audit_log(server, tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.history.recorder._GATHER_SECONDS", 1)  # longer than stopping takes

    async def serve():
        async with (
            server.listening() as port,
            connect(f"ws://127.0.0.1:{port}", "token") as session,
        ):
            await session.call("session:network")
            asyncio.current_task().cancel()  # as asyncio does at Ctrl-C, under `towline mcp`
            await anyio.sleep_forever()

    await asyncio.wait([serving := asyncio.create_task(serve())])
    assert serving.cancelled()
    [recording] = tmp_path.glob("storage/recordings/*/*/*.jsonl")
    assert [line["type"] for line in lines_of(recording)] == ["session", "call", "end"]
    last = lines_of(tmp_path / "audit.log")[-1]
    assert (last["method"], last["event"]) == ("session:network", "end")


async def test_a_guest_that_was_admitted_just_before_the_end_is_not_served(server):
    async with server.listening() as port:
        async with connect(f"ws://127.0.0.1:{port}", "token"):
            [live] = server.state.sessions
        await live.ended.wait()
        guest = Pipe("127.0.0.1")
        with anyio.fail_after(10):
            await serve_guest(server.state, live.grant, live, MIB, 0, guest)
        with pytest.raises(ConnectionLost, match="has ended"):
            await guest.receive()
