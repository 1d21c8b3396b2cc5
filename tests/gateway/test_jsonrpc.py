import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets import ConnectionClosed

from gateway.rpc import jsonrpc
from schemas.config import ServerConfig
from schemas.rpc import Request
from tests.gateway.sample import sample_config


@pytest.fixture(scope="module")
def config():
    return sample_config(max_batch_size=20, max_calls_in_flight=25, max_frame_bytes=2_000_000)


@pytest.fixture
def client(client):
    yield client
    assert client.call("echo", value="ok") == "ok"


def request(method, params=None, **id):
    return {"jsonrpc": "2.0", "method": method, **({"params": params} if params else {}), **id}


@pytest.mark.parametrize("id", [0, -1, "", "x", None, 1.5, 2**80])
def test_every_id_is_answered(client, id):
    response = client.exchange(json.dumps(request("echo", ["hi", 2], id=id)))
    assert response == {"jsonrpc": "2.0", "id": id, "result": "hihi"}


def test_notifications_run_and_get_nothing(client):
    for method, params in ("count", [3]), ("nope", None), ("echo", {"x": 1}), ("counter:add", [5]):
        client.socket.send(json.dumps(request(method, params)))
    client.socket.send(json.dumps([request("echo"), request("nope")]))
    assert client.exchange(json.dumps(request("counter:add", [1], id=1)))["result"] == {"total": 6}


def test_a_batch_answers_each_member(client):
    batch = [request("counter:add", [1], id=1), 7, request("echo"), request("nope", id="n"), {}]
    responses = client.exchange(json.dumps([*batch, request("counter:add", [1], id=2)]))
    outcomes = [(r["id"], r["error"]["code"] if "error" in r else r["result"]) for r in responses]
    expected = [(1, {"total": 1}), (2, {"total": 2}), ("n", -32601), (None, -32600), (None, -32600)]
    assert sorted(outcomes, key=str) == sorted(expected, key=str)


def test_a_batch_runs_before_the_next_frame(client):
    client.socket.send(json.dumps([request("counter:add", [1]), request("counter:add", [1])]))
    assert client.call("counter:add", amount=0) == {"total": 2}


def test_a_batch_that_outgrows_its_frame_loses_only_what_does_not_fit(client):
    responses = client.exchange(
        json.dumps([request("echo", ["x", 400_000], id=n) for n in range(3)])
    )
    assert [r.get("error", {}).get("code") for r in responses] == [None, None, -32004]


@pytest.mark.parametrize(
    ("frame", "id", "code", "words"),
    [
        ("echo hi", None, -32700, '"jsonrpc":"2.0"'),
        ("", None, -32700, "not JSON"),
        (b"\xff", None, -32700, "not JSON"),
        ('{"jsonrpc":1,"id":1,', None, -32700, "not JSON"),
        ('{"jsonrpc":"2.0","id":1,"method":"echo","params":[NaN]}', None, -32700, "not JSON"),
        ("[" * 100_000 + "]" * 100_000, None, -32700, "nested"),
        ('{"jsonrpc":"2.0","id":4,"method":"echo","params":["\\ud83d"]}', 4, -32700, "surrogate"),
        ("[]", None, -32600, "empty"),
        ("7", None, -32600, '"jsonrpc":"2.0"'),
        ('{"id":3,"method":"echo"}', 3, -32600, "jsonrpc"),
        ('{"jsonrpc":"2.0","id":3,"method":"echo","params":null}', 3, -32600, "params"),
        ('{"jsonrpc":"2.0","id":true,"method":"echo"}', None, -32600, "id"),
        (json.dumps(request("echo", id="x" * 2000)), None, -32600, "1024"),
        (json.dumps(request("bash:rnu", id=1)), 1, -32601, "bash:run?"),
        (json.dumps(request("tools/list", id=1)), 1, -32601, "tools:list?"),
        (json.dumps(request("bash:run", id=1)), 1, -32602, "command: string"),
        (json.dumps(request("bash:run", ["x", -1], id=1)), 1, -32602, "$.timeout"),
        (json.dumps(request("echo", [1, 2, 3], id=1)), 1, -32602, "3 values"),
        (json.dumps(request("echo", {"x" * 1_500_000: 1}, id=1)), 1, -32602, "unknown field"),
        (json.dumps([request("echo", id=1)] * 21), None, -32004, "max_batch_size"),
        (json.dumps(request("echo", ["x" * 2_000_000], id=9)), 9, -32004, "max_frame_bytes"),
        (json.dumps(request("echo", ["x", 1_100_000], id=9)), 9, -32004, "max_frame="),
        (json.dumps(request("count", [1, 1_100_000], id=9)), 9, -32004, "number event"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_frame_is_refused_and_the_session_lives(client, frame, id, code, words):
    response = client.exchange(frame)
    assert (response["id"], response["error"]["code"]) == (id, code)
    assert words in response["error"]["message"]


def test_the_promised_depth_works(client):
    frame = '{"jsonrpc":"2.0","id":1,"method":"echo","params":[%s]}' % ("[" * 498 + "]" * 498)
    assert "result" in client.exchange(frame)


def test_a_frame_far_over_the_limit_closes_the_socket(gateway):
    with gateway.connect() as client, pytest.raises(ConnectionClosed) as closed:
        client.exchange("x" * 8_000_001)
    assert closed.value.rcvd is None or closed.value.rcvd.code == 1009


def test_a_client_may_ask_for_larger_frames(gateway):
    with gateway.connect("max_frame=3000000", max_size=3_000_000) as client:
        assert len(client.call("echo", value="x", repeat=2_000_000)) == 2_000_000


def test_cancelling_works_at_the_limit_of_calls(client):
    calls = [client.start("counter:hang") for _ in range(25)]
    assert "max_calls_in_flight" in client.error("echo").message
    for call in calls:
        assert client.call("call:cancel", id=call) == {"cancelled": True}
        assert client.failure(call).code == -32800
    assert client.call("call:cancel", id=calls[0]) == {"cancelled": False}


def test_a_cancel_reaches_its_own_call_and_no_other(client):
    """Quick calls run in the task that reads, and share a cancel scope with the next slow one."""

    @given(st.lists(st.sampled_from(["quick", "slow"]) | st.integers(0, 9), max_size=12))
    def cancel_some(steps):
        calls, hanging, cancels = {}, set(), {}
        for step in steps:
            if step == "quick":
                calls[client.start("echo", value="quick")] = step
            elif step == "slow":
                calls[id := client.start("counter:hang")] = step
                hanging.add(id)
            elif step < len(calls) and (id := list(calls)[step]) not in cancels.values():
                cancels[client.start("call:cancel", id=id)] = id
        for cancel, id in cancels.items():
            assert client.finish(cancel) == {"cancelled": id in hanging}
        for id in hanging - set(cancels.values()):
            assert client.call("call:cancel", id=id) == {"cancelled": True}
        for id, kind in calls.items():
            assert (
                client.failure(id).code == -32800 if kind == "slow" else client.finish(id) == kind
            )

    cancel_some()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["jsonrpc", "id", "method", "params"]), inner)
    ),
)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_frame_parses_to_something_answerable(frame):
    parsed, _ = jsonrpc.parse(frame, ServerConfig())
    for member in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(member, Request):
            assert json.loads(jsonrpc.failure(member.id, member.error))["error"]["code"] < 0


@given(st.integers() | st.text(max_size=20), st.text(), st.lists(st.integers() | st.text()))
def test_a_request_survives_the_wire(id, method, params):
    frame = json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
    assert jsonrpc.parse(frame.encode(), ServerConfig())[0] == Request("2.0", method, params, id)
