"""What one socket can cost the gateway and its neighbours: memory, and time on the event loop."""

import json
import re
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.rpc import jsonrpc
from tests.benchmarks.measure import Session
from tests.gateway.sample import journal, sample_config, sample_gateway, session_id
from tests.harness import run_gateway, wait_for

MB = 1_000_000
#: A PNG of noise, 640 kB.
MAKE_PNG = """python3 - <<'END'
import random, struct, zlib
def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
rows = b"".join(b"\\0" + random.randbytes(462 * 3) for _ in range(462))
header = chunk(b"IHDR", struct.pack(">IIBBBBB", 462, 462, 8, 2, 0, 0, 0))
body = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
open("noise.png", "wb").write(b"\\x89PNG\\r\\n\\x1a\\n" + body)
END"""


@pytest.fixture(scope="module")
def config():
    config = sample_config()
    config["resources"]["file"] = {}
    return config


@pytest.fixture
def fresh(config, tmp_path):
    """A gateway whose peak memory is this test's alone."""
    with run_gateway(tmp_path, config) as running:
        yield running


def peak_memory(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def wait_until_quiet(gateway):
    """Wait until the gateway has done all that it will for a client that isn't reading."""
    process = psutil.Process(gateway.process.pid)

    def is_quiet():
        before = sum(process.cpu_times()[:2])
        time.sleep(0.4)
        return sum(process.cpu_times()[:2]) - before < 0.015

    wait_for(is_quiet)


def request(id, method, /, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def responses(session, count):
    """Read that many responses, and return each one's error code, or 0, by id."""
    codes = {}
    while len(codes) < count:
        frame = session.receive()
        for message in frame if isinstance(frame, list) else [frame]:
            if "id" in message:
                codes[message["id"]] = message.get("error", {}).get("code", 0)
    return codes


def test_a_thousand_unread_pictures_take_flat_memory(fresh):
    with Session(fresh) as session:  # which reads only when asked
        assert session.call("bash:run", command=MAKE_PNG)["exit_code"] == 0
        assert len(json.dumps(session.call("file:read", path="noise.png"))) > 640_000
        before = peak_memory(fresh)
        session.send(*(request(n, "file:read", path="noise.png") for n in range(1000)))
        wait_until_quiet(fresh)
        assert peak_memory(fresh) - before < 50 * MB
        assert set(responses(session, 40).values()) == {0}  # it goes on when the client reads


@pytest.mark.parametrize(
    "kind", ["concurrent", "at once", "events", "batches", "lingering", "guest"]
)
def test_unread_results_take_flat_memory_and_none_is_lost(fresh, kind):
    params = {"size": 640_000, "pause": 0.02, "event": kind == "events"}
    frames = [request(n, "bulky", **params) for n in range(400)]
    if kind == "at once":
        frames = [request(n, "echo", value="x", repeat=640_000) for n in range(400)]
    if kind == "batches":
        frames = [[frame] for frame in frames]
    with fresh.connect() as owner:
        queries = {"lingering": "linger=60", "guest": f"session={owner.call('session:info')['id']}"}
        with Session(fresh, queries.get(kind, "")) as session:
            before = peak_memory(fresh)
            session.send(*frames)
            wait_until_quiet(fresh)
            assert owner.call("echo", value="served") == "served"
            assert responses(session, 400) == dict.fromkeys(range(400), 0)
            assert peak_memory(fresh) - before < 100 * MB


def test_cancelling_gets_through_to_a_socket_that_is_behind_and_over_its_limit(gateway):
    with Session(gateway) as session:
        id = session.call("session:info")["id"]
        for call in "first", "second":
            session.send(request(call, "counter:hang"))
            session.receive()
        session.send(*(request(n, "echo", value="x", repeat=640_000) for n in range(50)))
        session.send(*(request(n, "echo") for n in range(50, 3000)))
        session.send(*(request(f"-{call}", "call:cancel", id=call) for call in ("first", "second")))
        wait_for(lambda: journal(gateway, id).count("counter cancelled") == 2)
        codes = responses(session, 3004)
    assert codes["first"] == codes["second"] == -32800
    assert {codes[n] for n in range(3000)} == {0}


def test_a_call_that_waits_to_start_can_be_cancelled_and_never_runs(gateway):
    with Session(gateway) as session:
        session.send(*(request(n, "echo", value="x", repeat=640_000) for n in range(50)))
        session.send(request("add", "counter:add", amount=5), request("-", "call:cancel", id="add"))
        wait_until_quiet(gateway)
        assert responses(session, 52)["add"] == -32800
        assert session.call("counter:add", amount=1) == {"total": 1}


def test_long_calls_hold_up_no_later_ones_and_order_is_kept(gateway):
    with Session(gateway) as session:
        session.send(*(request(f"long-{n}", "bulky", size=1, pause=600) for n in range(100)))
        session.send(*(request(n, "echo") for n in range(3000)))  # more than may be in flight
        assert list(responses(session, 3000).items()) == [(n, 0) for n in range(3000)]


@pytest.mark.parametrize("method", ["file:read", "file:download"])
def test_a_guest_that_does_not_read_holds_up_no_call_of_the_owners(gateway, client, method):
    client.sh("head -c 30000000 /dev/zero > big; " + MAKE_PNG)
    path = "noise.png" if method == "file:read" else "big"
    with Session(gateway, f"session={session_id(client)}") as guest:
        guest.send(*(request(n, method, path=path) for n in range(600)))
        wait_until_quiet(gateway)
        client.finish(client.start("file:write", path="x", content="y"), timeout=30)
        assert client.sh("cat x") == "y"


def test_a_guest_that_does_not_read_lets_go_of_the_shell(gateway, client):
    with Session(gateway, f"session={session_id(client)}") as guest:
        guest.send(request(1, "bash:run", command="yes", timeout=600))
        guest.receive()
        owners = client.start("bash:run", command="echo mine")
        assert client.finish(owners, timeout=20)["stdout"] == "mine\n"


def test_calls_with_small_results_soon_all_run_at_once(gateway):
    with Session(gateway) as session:
        session.send(*(request(n, "overlap", seconds=0.15) for n in range(1000)))
        assert max(session.receive()["result"] for _ in range(1000)) > 300


def test_small_results_of_one_tool_or_burst_say_nothing_of_the_next(fresh):
    with Session(fresh) as session:
        session.send([request(n, "bulky", size=1) for n in range(200)])
        session.receive()
        before = peak_memory(fresh)
        small = [request(f"small-{n}", "count", to=1, pause=0.01) for n in range(200)]
        session.send(*small, *(request(n, "bulky", size=640_000, pause=0.05) for n in range(400)))
        wait_until_quiet(fresh)
        assert peak_memory(fresh) - before < 100 * MB
        assert set(responses(session, 600).values()) == {0}


def test_a_cancel_overtakes_long_calls_that_wait_to_start(gateway):
    with Session(gateway) as session:
        session.send(*(request(n, "count", to=2, pause=600) for n in range(1100)))
        session.send(request("a", "call:cancel", id=0), [request("b", "call:cancel", id=1099)])
        started, answers = 0, []
        while len(answers) < 4:
            message = session.receive()
            if "params" in message:
                started += 1
            else:
                answers.append(message)
    assert started < 500
    assert {a["id"]: a["error"]["code"] for a in answers if "error" in a} == {
        0: -32800,
        1099: -32800,
    }


def test_reading_pauses_once_too_many_calls_wait(fresh):
    with Session(fresh) as session:
        session.send(*(request(n, "echo", value="x", repeat=640_000) for n in range(50)))
        wait_until_quiet(fresh)
        before = peak_memory(fresh)
        session.send(*(request(n, "echo") for n in range(50, 10_500)))
        session.send(request("late", "call:cancel", id=10_499))
        wait_until_quiet(fresh)
        assert peak_memory(fresh) - before < 30 * MB
        codes = responses(session, 10_501)
    assert list(codes).index("late") > 100  # it was not read until there was room


@pytest.mark.parametrize("shape", ["results", "events", "batches"])
@pytest.mark.slow
def test_past_the_limit_only_a_client_that_has_stopped_reading_loses_output(tmp_path, shape):
    calls = [
        request(n, "bulky", size=900_000, pause=0.3, event=shape == "events") for n in range(30)
    ]
    frames = [[call] for call in calls] if shape == "batches" else calls
    with sample_gateway(tmp_path, max_unsent_bytes=2 * MB) as gateway:
        with Session(gateway) as prompt:
            prompt.send(*frames)
            assert set(responses(prompt, 30).values()) == {0}
        # A new socket, as the kernel has grown the first one's buffer to hold all of this.
        with Session(gateway) as stalled:
            stalled.send(*frames)
            wait_for(lambda: "Dropped" in gateway.log)
            assert set(responses(stalled, 30).values()) == {0, -32004}
            assert len(stalled.call("bulky", size=900_000)) == 900_000


def test_a_prompt_reader_loses_none_of_many_large_results(fresh):
    with Session(fresh, "max_frame=16000000") as session:
        session.send(*(request(n, "bulky", size=10 * MB, pause=0.1) for n in range(32)))
        assert set(responses(session, 32).values()) == {0}


@pytest.mark.parametrize("batched", [False, True])
def test_a_busy_socket_takes_turns_with_the_others(tmp_path, batched):
    with (
        sample_gateway(tmp_path) as gateway,
        Session(gateway) as busy,
        gateway.connect() as neighbour,
    ):
        count = 200 if batched else 60
        calls = [request(n, "spin", seconds=1.5 / count) for n in range(count)]
        busy.send(*([calls] if batched else calls))
        wait_for(lambda: journal(gateway))
        neighbour.call("echo")
        assert len(journal(gateway)) < count * 0.8


MANY = "{}," * 5_000_000 + "{}"
HEAD = '{"jsonrpc":"2.0","id":7,"method":"echo","params":'
CROWDED_FRAMES = {
    "params": (lambda: f'{HEAD}{{"value":[{MANY}]}}}}', 7),
    "positional": (lambda: f"{HEAD}[{MANY}]}}", 7),
    "names": (lambda: HEAD + "{" + ",".join(f'"{n:x}":0' for n in range(1_400_000)) + "}}", 7),
    "no request": (lambda: f'{{"id":7,"x":[{MANY}]}}', 7),
    "batch": (lambda: f"[{MANY}]", None),
    "cut short": (lambda: f"{HEAD}[{MANY}", None),
    "lone surrogate": (lambda: f'{HEAD}["\\ud800",{MANY}]}}', None),
    "behind escapes": (lambda: f'{HEAD}["\\"","\\\\",{MANY}]}}', 7),
}


def test_a_frame_of_too_many_values_is_refused_unbuilt(fresh):
    with fresh.connect() as client:
        before = peak_memory(fresh)
        for name, (make, id) in CROWDED_FRAMES.items():
            response = client.exchange(make())
            assert (response["id"], response["error"]["code"]) == (id, -32004), name
            assert "max_frame_values" in response["error"]["message"], name
            assert peak_memory(fresh) - before < 120 * MB, name


@pytest.mark.parametrize("nested", [False, True])
def test_what_a_string_holds_is_not_counted(client, nested):
    text = '{"a":[1,2,3,4]},\\' * 500_000
    params = {"anything": [text] if nested else text}
    assert "missing required field `table`" in client.error("shapes", **params).message


def test_frames_of_many_values_count_as_the_memory_that_they_take(tmp_path):
    with sample_gateway(tmp_path, max_bytes_in_flight=5 * MB) as gateway, gateway.connect() as c:
        (tmp_path / "gate-counter-initialize").touch()
        c.start("counter:add", amount=1)
        assert len(c.call("echo", value="x" * 500_000)) == 500_000
        assert "max_bytes_in_flight" in c.error("echo", value=[{}] * 100_000).message
        (tmp_path / "gate-counter-initialize").unlink()


TEXT = st.text('"\\,[{}]a', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def true_count(value):
    if not isinstance(value, list | dict):
        return 1
    members = value.values() if isinstance(value, dict) else value
    return 1 + (sum(map(true_count, members)) or 1)


@given(JSON, st.integers(0, 12))
@example(["\\", '",', [], {"\\\\": ""}], 3)
def test_values_are_counted_wherever_a_chunk_ends(value, offset):
    padding = b" " * (64 * 1024 - offset)
    text = padding + json.dumps(value).encode()
    assert jsonrpc.count_values(text, 10**6) == true_count(value)
