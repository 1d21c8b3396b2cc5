"""The audit log on a full disk, and what it leaves out."""

import json
import os
import resource
import time

import pytest

from tests.benchmarks.measure import Session
from tests.gateway.sample import journal, sample_config, sample_gateway, session_id
from tests.harness import run_gateway, wait_for

PASSWORD = "hunter2-hunter2"
#: Makes the audit log the gateway's largest file, so that a limit on file size fills it alone.
PADDING = json.dumps({"event": "padding", "text": "x" * 1_000_000}) + "\n"


def entries(path):
    return [json.loads(line) for line in path.read_text().removeprefix(PADDING).splitlines()]


@pytest.mark.parametrize("room", [0, 50])
def test_a_full_disk_refuses_calls_until_there_is_room(tmp_path, room):
    path = tmp_path / "audit.jsonl"
    path.write_text(PADDING)
    with sample_gateway(tmp_path, audit_log=path.name) as gateway, gateway.connect() as client:

        def limit_files_to(size):
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (size, -1))

        client.next_event(hanging := client.start("counter:hang"))
        limit_files_to(path.stat().st_size + room)
        for call in [client.start("counter:add", amount=1) for _ in range(5)]:
            assert client.failure(call).code == -32003
        assert "no call runs unrecorded" in client.error("echo", value=PASSWORD).message
        assert client.call("call:cancel", id=hanging) == {"cancelled": True}

        limit_files_to(-1)
        wait_for(lambda: "can be written again" in gateway.log)
        assert client.call("counter:add", amount=1) == {"total": 1}
    assert PASSWORD not in gateway.log and gateway.log.count("calls are refused") == 1
    assert sorted((entry["method"], entry["event"]) for entry in entries(path)) == [
        (method, event)
        for method in ("call:cancel", "counter:add", "counter:hang")
        for event in ("end", "start")
    ]


def test_calls_keep_their_order_and_session_and_the_file_can_be_rotated(tmp_path):
    path = tmp_path / "audit.jsonl"
    with sample_gateway(tmp_path, audit_log=path.name) as gateway, Session(gateway) as session:
        path.rename(tmp_path / "audit.1")
        reset = session.start("session:reset")
        calls = [session.start("counter:add", amount=1) for _ in range(1500)]
        results = {m["id"]: m["result"] for m in (session.receive() for _ in range(1501))}
    assert [results[call]["total"] for call in calls] == list(range(1, 1501))
    sessions = [entry["session"] for entry in entries(path) if entry["event"] == "start"]
    assert sessions[1:] == [results[reset]["id"]] * 1500


def test_pipelined_calls_share_writes(tmp_path):
    with sample_gateway(tmp_path, audit_log="audit.jsonl") as gateway, Session(gateway) as session:
        session.send([{"jsonrpc": "2.0", "id": n, "method": "echo"} for n in range(100)])
        session.receive()
    events = [entry["event"] for entry in entries(tmp_path / "audit.jsonl")]
    assert events == ["start"] * 100 + ["end"] * 100


@pytest.mark.slow
def test_a_hung_disk_refuses_all_waiting_calls_after_one_timeout(tmp_path):
    os.mkfifo(path := tmp_path / "audit.jsonl")
    with (
        open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as unread,
        sample_gateway(tmp_path, audit_log=path.name) as gateway,
        gateway.connect() as client,
    ):
        with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as filler:
            while filler.write(b"\n" * 4096):
                pass
        began = time.monotonic()
        calls = [client.start("counter:add", amount=1) for _ in range(600)]
        assert client.call("call:cancel", id=calls.pop()) == {"cancelled": True}
        assert {client.failure(call).code for call in calls} == {-32003}
        assert time.monotonic() - began < 20  # two timeouts
        unread.close()  # which fails the hung write, so that the gateway stops at once
    assert journal(gateway) == ["counter shutdown"]  # no call ran


def test_the_sessions_owner_is_named(tmp_path):
    tokens = {"shop": {"token": "token-of-the-shop"}}
    with (
        sample_gateway(tmp_path, audit_log="audit.jsonl", tokens=tokens) as gateway,
        gateway.connect(token="token-of-the-shop") as shop,
        gateway.connect(token=shop.call("ticket:create", owner="ann")["ticket"]) as ann,
        gateway.connect(f"session={session_id(ann)}") as admin,
    ):
        admin.call("session:list")  # which is not audited
        admin.call("echo")
    starts = [e for e in entries(tmp_path / "audit.jsonl") if e["event"] == "start"]
    assert [(e["token"], e["owner"]) for e in starts] == [
        ("shop", {"token": "shop", "name": None}),
        ("shop", {"token": "shop", "name": "ann"}),
        ("main", {"token": "shop", "name": "ann"}),
    ]


PRIVATE_CALLS = [
    ("bash:input", {"job": 1, "data": PASSWORD}),
    ("bash_input", [1, PASSWORD]),
    ("bash:run", {"command": "sudo -S true", "stdin": PASSWORD}),
    ("bash_run", ["sudo -S true", 5, PASSWORD]),
    ("bash:run", {"command": "sudo -S true", "stdn": PASSWORD}),
    ("browser:type", {"ref": "e5", "text": PASSWORD}),
    ("browser:type", {"txet": PASSWORD}),
    ("browser:press", {"key": PASSWORD}),
    ("browser:dialog", {"text": PASSWORD}),
    ("browser:import_state", {"state": {"cookies": [{"value": PASSWORD}], "x": PASSWORD}}),
    ("vm:type", {"text": PASSWORD}),
    ("vm:key", {"key": PASSWORD}),
    ("vm:key_down", {"key": PASSWORD}),
    ("vm:key_up", {"key": PASSWORD}),
    ("vm:clipboard", {"text": PASSWORD}),
    ("session:open", {"resource": "counter", "options": {"password": PASSWORD, "image": "debian"}}),
    ("session:open", ["counter", {"proxy": f"http://me:{PASSWORD}@proxy"}]),
]


@pytest.mark.parametrize("wanted", [False, True])
def test_what_is_typed_is_left_out_unless_the_operator_wants_it(tmp_path, wanted):
    config = sample_config(
        audit_log="audit.jsonl", **({"audit_private_params": True} if wanted else {})
    )
    config["resources"] |= {"browser": {}, "vm": {}}
    # With no tools allowed, each call is recorded and then refused, so nothing needs to start.
    config["server"]["tokens"] = {"none": {"token": "token-with-no-tools", "tools": []}}
    with (
        run_gateway(tmp_path, config, ready=False) as gateway,
        gateway.connect(token="token-with-no-tools") as owner,
        gateway.connect(
            f"session={owner.call('session:info')['id']}", token="token-with-no-tools"
        ) as guest,
    ):
        for client in owner, guest:
            for method, params in PRIVATE_CALLS:
                request = {"jsonrpc": "2.0", "id": 0, "method": method, "params": params}
                assert client.exchange(json.dumps(request))["error"]["code"] == -32005
    recorded = [e["params"] for e in entries(tmp_path / "audit.jsonl") if e["event"] == "start"][1:]
    assert [PASSWORD in str(params) for params in recorded] == [wanted] * 2 * len(PRIVATE_CALLS)
    assert PASSWORD not in gateway.log
    if not wanted:
        assert recorded[0] == recorded[1] == {"job": 1, "data": "[hidden]"}
        assert recorded[2] == {"command": "sudo -S true", "stdin": "[hidden]"}
        assert recorded[-2]["options"] == {"password": "[hidden]", "image": "debian"}
