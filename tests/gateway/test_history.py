"""A session's history, catching up from it, stopping a session or its calls, and what it uses."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gateway.history.record import abridge
from gateway.rpc import jsonrpc
from tests.gateway.sample import sample_config, session_id
from tests.harness import run_gateway, towline, wait_for

LARGE_FRAMES = f"max_frame={16 * 2**20}"


@pytest.fixture(scope="module")
def config():
    config = sample_config(tokens={"other": {"token": "secret-of-other"}}, max_calls_in_flight=8)
    config["resources"]["code"] = {}
    return config | {"history": {"max_calls": 50}}


def history(client, **params):
    calls, after = [], 0
    while after is not None:
        page = client.call("session:history", after=after, **params)
        calls, after = calls + page["calls"], page["next"]
    return calls


def replayed(client, **params):
    """What a new watch sends before anything else happens."""
    watch = client.start("session:watch", **params)
    last, events = client.next_event(watch)["data"]["cursor"], []
    while not events or events[-1]["data"].get("cursor") != last:
        events.append(client.next_event(watch))
    client.call("call:cancel", id=watch)
    return events


def test_calls_are_kept_with_their_results_events_and_times(client):
    before = time.time()
    client.sh("sleep 0.1; echo hi")
    after = time.time()
    running = client.start("counter:hang")
    client.next_event(running)
    ended, midway = history(client, limit=1)
    assert ended["params"] == {"command": "sleep 0.1; echo hi"}
    assert ended["result"]["stdout"] == "hi\n"
    assert ended["events"] == [{"type": "stdout", "data": "hi\n"}]
    assert before < ended["started"] < ended["started"] + ended["seconds"] < after
    assert ended["seconds"] > 0.1
    assert midway["seconds"] is None and "result" not in midway
    assert midway["events"] == [{"type": "progress", "data": "hanging"}]


def test_every_kind_of_refusal_is_kept(gateway, client):
    ticket = client.call("ticket:create", tools=["counter:*"])["ticket"]
    with gateway.connect(token=ticket) as limited:
        limited.error("bash:run", command="true")
        limited.error("bash:inptu", job=1, data="a password")
        limited.error("counter:add")
        limited.exchange("{")
        hanging = [limited.start("counter:hang") for _ in range(9)]
        limited.failure(hanging[-1])
        newest = client.call("session:list")["sessions"][-1]["id"]  # it has no room to ask itself
        calls = [call for call in history(client, session=newest) if "error" in call]
    assert [(call["method"], call["params"], call["error"]["code"]) for call in calls] == [
        ("bash:run", {"command": "true"}, -32005),
        ("bash:inptu", {"job": 1, "data": "[hidden]"}, -32601),
        ("counter:add", {}, -32602),
        ("", {}, -32700),
        ("counter:hang", {}, -32004),
    ]


def test_secret_input_is_left_out(gateway, client):
    job = client.call("bash:start", command="cat > /dev/null")["job"]
    client.call("bash:input", job=job, data="hunter2")
    client.bash("cat > /dev/null", stdin="hunter2")
    client.error("bash:input", job=job, hunter2=True)
    client.exchange('{"jsonrpc":"2.0","id":"x","method":"echo","auth":"hunter2"}')
    client.exchange('[{"jsonrpc":"2.0","id":"y","method":"bash:input","params":[1,"hunter2"]}]')
    with gateway.connect(f"session={session_id(client)}") as guest:
        guest.call("bash:input", job=job, data="hunter2")
    calls = history(client)
    assert calls[1]["params"] == {"job": job, "data": "[hidden]"}
    assert calls[2]["params"]["stdin"] == "[hidden]" and calls[2]["result"]["exit_code"] == 0
    assert calls[3]["error"] == {"code": -32602, "message": "The call failed."}
    assert calls[-1]["guest"] and len(calls) == 7
    shown = json.dumps([calls, replayed(client, after=0)]).replace('"hunter2": true', "")
    assert "hunter2" not in shown


def test_a_watcher_catches_up_without_gaps_or_repeats(gateway, client):
    client.call("count", to=2)
    hanging = client.start("counter:hang")
    client.next_event(hanging)
    with gateway.connect(f"session={session_id(client)}") as watcher:
        first = replayed(watcher, after=0)
    client.call("echo", value="while away")
    client.call("call:cancel", id=hanging)
    client.failure(hanging)
    with gateway.connect(f"session={session_id(client)}") as watcher:
        second = replayed(watcher, after=first[-1]["data"]["cursor"])
    assert [event["data"]["cursor"] for event in first + second] == list(range(1, 10))
    assert [(event["type"], event["data"]["call"]) for event in second] == [
        ("request", 3),
        ("response", 3),
        ("response", 2),
    ]
    cancelled = history(client)[1]
    assert (second[-1]["data"]["started"], second[-1]["data"]["seconds"]) == (
        cancelled["started"],
        cancelled["seconds"],
    )


def test_the_oldest_calls_go_and_that_is_said(gateway, client):
    client.next_event(client.start("counter:hang"))
    for number in range(60):
        client.call("echo", value=number)
    with gateway.connect(f"session={session_id(client)}") as guest:
        for _ in range(60):
            guest.call("echo", value="a key")
    page = client.call("session:history", limit=1000)
    owners = [call for call in page["calls"] if "guest" not in call]
    assert [call.get("result") for call in owners] == [None, *range(10, 60)]
    assert page["dropped"] == 20
    assert replayed(client, after=0)[0] == {"type": "gap", "data": {"missed": 40}}


def test_a_flood_of_events_keeps_its_end(client):
    client.call("count", to=100, padding=50_000)
    [call] = history(client)
    assert call["events"][-1]["data"][0] == 99
    assert call["omitted_events"] + len(call["events"]) == 100 and len(call["events"]) == 10


def test_a_result_too_large_for_the_reader_still_shows_that_it_failed(gateway, client):
    with gateway.connect(LARGE_FRAMES, max_size=None) as agent:
        failed = {"stdout": "\x01é" * 400_000, "exit_code": 3}
        agent.call("echo", value=failed)
        agent.call("bulky", size=5_000_000)
        whole, too_large = history(agent)
        assert whole["result"] == failed and len(whole["params"]["value"]["stdout"]) < 20_000
        assert too_large["abridged"] and "characters cut" in too_large["result"]
        assert history(client, session=session_id(agent))[0]["result"]["exit_code"] == 3
        with gateway.connect(f"session={session_id(agent)}") as watcher:
            response = replayed(watcher, after=0)[1]["data"]
    assert response["omitted"] > 2**20 and response["abridged"]["result"]["exit_code"] == 3


def test_several_pictures_are_kept(client):
    code = """
import base64
class Dot:
    def _repr_png_(self):
        return base64.b64decode(
            "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
        )
for _ in range(3):
    display(Dot())
"""
    images = client.call("code:run", code=code)["images"]
    assert len(images) == 3 and history(client)[0]["result"]["images"] == images


def test_deep_nesting_and_odd_frames_harm_no_reader(client):
    for depth in (500, 900, 5000):
        nest = "[" * depth + "]" * depth
        client.socket.send(f'{{"jsonrpc":"2.0","method":"echo","params":[{nest}]}}')
    client.socket.send(b'{"jsonrpc":"2.0",\n"method":"echo","x":"\xff"}')
    client.socket.send('{"jsonrpc":"2.0","id":"h","method":"session:history"}')
    while '"id":"h"' not in (frame := client.socket.recv(60))[:30]:
        pass
    assert frame.count('"call":') == 4


values = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.text(max_size=5).map(lambda text: text * 3000),
    lambda inner: st.lists(inner).map(lambda x: x * 20) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(values)
def test_anything_abridged_is_small(value):
    assert len(jsonrpc.encode(abridge(value))) < 128 * 1024


def test_a_view_sees_the_past_only_if_it_is_given_it(gateway, client):
    client.call("echo", value="before")
    session = session_id(client)
    tickets = [client.call("ticket:create", watch=session, history=h) for h in (False, True)]
    client.call("echo", value="after")
    for ticket, expected in zip(tickets, (["after"], ["before", "after"]), strict=True):
        with gateway.connect(token=ticket["ticket"]) as viewer:
            viewer.error("echo")  # which must not get into the history
            assert [call["result"] for call in history(viewer)] == expected
            assert len(replayed(viewer, after=0)) == 2 * len(expected)
            for method in ("session:end", "session:cancel", "recording:read"):
                assert viewer.error(method, session=session).code == -32005


def test_a_view_resumes_after_a_drop_and_is_still_only_a_view(gateway, client):
    ticket = client.call("ticket:create", watch=session_id(client))["ticket"]
    with gateway.connect("linger=60", ticket) as viewer:
        key = viewer.call("session:info")["resume_key"]
        watch = viewer.start("session:watch")
        viewer.next_event(watch)
        viewer.drop()
    client.call("echo", value="while away")
    with gateway.connect("received=2", key) as viewer:
        assert json.loads(viewer.socket.recv(60))["method"] == "session:resumed"
        _, response = viewer.next_event(watch), viewer.next_event(watch)
        assert response["data"]["frame"]["result"] == "while away"
        assert viewer.error("echo").code == -32005

    def is_gone():
        with pytest.raises(InvalidStatus) as refusal:
            gateway.connect("received=99", key)
        return refusal.value.response.status_code == 410

    wait_for(is_gone)
    assert client.call("echo", value="still here") == "still here"


def test_going_back_is_part_of_the_history(client):
    checkpoint = client.call("session:checkpoint")["checkpoint"]
    client.sh("touch undone")
    client.call("session:restore", checkpoint=checkpoint)
    client.call("ticket:create")
    saved, _, restored = history(client)
    assert (saved["method"], restored["method"]) == ("session:checkpoint", "session:restore")
    assert saved["result"]["checkpoint"] == restored["params"]["checkpoint"] == checkpoint


def test_a_reset_starts_the_history_over(client):
    client.call("echo", value="the last customer's")
    client.next_event(client.start("counter:hang"))
    client.call("session:reset")
    client.call("echo", value="the next one's")
    assert [call["result"] for call in history(client)] == ["the next one's"]
    assert [event["type"] for event in replayed(client, after=0)] == ["request", "response"]


def test_other_tokens_and_tickets_reach_no_session(gateway, client):
    ticket = client.call("ticket:create", inherit_owner=True)["ticket"]
    for credential in ("secret-of-other", ticket):
        with gateway.connect(token=credential) as stranger:
            for method in ("session:history", "session:end", "session:cancel"):
                assert stranger.error(method, session=session_id(client)).code == -32602


def test_busy_sessions_give_way_and_a_quiet_one_loses_nothing(tmp_path):
    config = sample_config() | {"history": {"session_mb": 1, "total_mb": 2}}
    with run_gateway(tmp_path, config, ready=False) as gateway, gateway.connect() as quiet:
        for _ in range(4):
            quiet.call("bulky", size=100_000)
        with gateway.connect() as first, gateway.connect() as second:
            for _ in range(30):
                first.call("bulky", size=100_000)
            assert len(history(first)) == 10
            for _ in range(30):
                second.call("bulky", size=100_000)
            kept = [len(history(client)) for client in (quiet, first, second)]
    assert kept[0] == 4 and min(kept[1:]) >= 7 and sum(kept) <= 20


def test_another_socket_s_call_is_cancelled_and_its_session_goes_on(gateway, client):
    with gateway.connect() as agent:
        calls = [agent.start("counter:hang") for _ in range(3)]
        for call in calls:
            agent.next_event(call)
        session = session_id(agent)
        assert client.call("session:cancel", session=session, number=2) == {"cancelled": [2]}
        assert agent.failure(calls[1]).code == -32800
        assert client.call("session:cancel", session=session) == {"cancelled": [1, 3]}
        assert agent.sh("echo on") == "on\n"


@pytest.mark.parametrize("lingering", [False, True])
def test_a_session_is_ended(gateway, client, lingering):
    with gateway.connect("linger=300") as agent:
        agent.sh("sleep 31337 &")
        session = session_id(agent)
        if lingering:
            agent.drop()
        client.call("session:end", session=session)
        if not lingering:
            with pytest.raises(ConnectionClosed, match=r"1008.*session:end"):
                agent.finish(0)
    wait_for(lambda: not gateway.find(lambda process: "31337" in process.cmdline()))
    assert client.error("session:end", session=session).code == -32602


def test_the_list_gives_memory_cpu_and_disk(gateway, client):
    def usage():
        return next(s for s in client.call("session:list")["sessions"] if s["id"] == id)["usage"]

    id = session_id(client)
    assert usage() is None
    client.sh("head -c 30M /dev/zero > big")
    work = "import time\nheld = b'x' * 60 * 2**20\nwhile time.process_time() < 0.3: pass"
    client.call("code:run", code=work)
    found = wait_for(lambda: (now := usage()) and now["disk_mb"] and now)
    assert 60 < found["memory_mb"] < 150 and 30 <= found["disk_mb"] < 35
    assert 0.28 <= found["cpu_seconds"] < 5


def test_the_command_line(gateway, client, tmp_path):
    def run(*words):
        done = towline(tmp_path, *words, "--url", gateway.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    client.bash("echo \x1b[2J; (exit 3)")
    hanging, session = client.start("counter:hang"), session_id(client)
    _, failed, running = run("history", session).splitlines()
    assert "exit 3" in failed and "\x1b" not in failed and "running" in running
    assert run("cancel", session, "2") == "Cancelled call 2.\n"
    assert client.failure(hanging).code == -32800
    run("end", session)
    with pytest.raises(ConnectionClosed):
        client.finish(0)
