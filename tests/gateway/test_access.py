import json
import ssl
import time

import pytest
import trustme
from websockets import ConnectionClosed, InvalidStatus

from tests.gateway.sample import sample_config, session_id
from tests.harness import TOKEN, run_gateway, wait_for

TOKENS = {
    "shop": {"token": "shop+secret/1=", "tools": ["counter:*", "echo"]},
    "lab": {"token": "lab-secret"},
    # One test has this to itself, so that no other's sessions count against it.
    "quota": {"token": "quota-secret", "tools": ["counter:*", "echo"], "max_sessions": 2},
}
SHOP, LAB, QUOTA = (entry["token"] for entry in TOKENS.values())


@pytest.fixture(scope="module")
def config():
    log = {"level": "debug", "format": "json"}
    return sample_config(tokens=TOKENS, allowed_origins=["https://app.example/"], log=log)


def refusal(gateway, *args, **options):
    with pytest.raises(InvalidStatus) as refused:
        gateway.connect(*args, **options)
    return refused.value.response


def test_three_ways_to_present_a_token_and_none_is_logged(gateway):
    protocols = ["towline", f"bearer.{TOKEN}"]
    for way in (
        {},
        {"query": f"token={SHOP}", "token": None},
        {"subprotocols": protocols, "token": None},
    ):
        with gateway.connect(**way) as client:
            id = session_id(client)
    assert client.socket.subprotocol == "towline"
    assert refusal(gateway, f"token={TOKEN}x", token=None).status_code == 401
    wait_for(lambda: "Refused" in gateway.log)
    lines = [json.loads(line) for line in gateway.log.splitlines()]
    assert any(line.get("session") == id and line.get("call") == 1 for line in lines)
    assert TOKEN not in gateway.log + gateway.banner and SHOP not in gateway.log


@pytest.mark.parametrize("query", ["", "token=", "token=%ff", "token=é"])
def test_no_token_no_session(gateway, query):
    assert refusal(gateway, query, token=None).status_code == 401


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://[::1]", "https://app.example"])
def test_welcome_origins(gateway, origin):
    with gateway.connect(origin=origin) as client:
        assert session_id(client)


@pytest.mark.parametrize(
    "origin",
    [
        "https://evil.example",
        "null",
        "http://localhost.evil.example",
        "http://app.example",
        "http://[",
    ],
)
def test_other_origins(gateway, origin):
    response = refusal(gateway, origin=origin)
    assert response.status_code == 403 and b"allowed_origins" in response.body


@pytest.mark.parametrize("query", ["max_frame=5", "max_frame=x", "linger=nan", "received=-1"])
def test_a_bad_query_is_named(gateway, query):
    response = refusal(gateway, query)
    assert response.status_code == 400 and query.partition("=")[0].encode() in response.body


def test_a_named_token_has_its_tools_and_its_quota(gateway):
    with gateway.connect(token=QUOTA) as client, gateway.connect(token=QUOTA):
        assert client.call("counter_add", amount=1) == {"total": 1}
        for method in "bash:run", "bash_run":
            assert client.error(method, command="true").code == -32005
        for resource in "bash", "box":
            assert client.error("session:open", resource=resource).code == -32005
        names = {tool["name"] for tool in client.call("tools:list")["tools"]}
        assert names == {"counter:add", "counter:hang", "echo"}
        response = refusal(gateway, token=QUOTA)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")


def test_only_an_admin_reaches_another_tokens_sessions(gateway, client):
    with gateway.connect("label=mine", token=LAB) as lab:
        assert [s["label"] for s in lab.call("session:list")["sessions"]] == ["mine"]
        assert refusal(gateway, f"session={session_id(client)}", token=LAB).status_code == 404
        assert lab.error("ticket:create", watch=session_id(client)).code == -32602
        lab.sh("v=7")
        with gateway.connect(f"session={session_id(lab)}") as guest:
            assert guest.sh("echo $v") == "7\n"
            assert guest.error("session:reset").code == -32005
        assert lab.sh("echo $v") == "7\n"


def test_a_ticket_opens_one_session_and_no_more(gateway, client):
    ticket = client.call("ticket:create", tools=["echo"])["ticket"]
    assert gateway.get(f"/metrics?token={ticket}")[0] == 403
    assert refusal(gateway, f"session={session_id(client)}", token=ticket).status_code == 404
    with gateway.connect(token=ticket) as holder:
        assert holder.call("echo", value=1) == 1
        assert holder.error("bash:run", command="true").code == -32005
        assert holder.error("ticket:create").code == -32005
        assert holder.call("session:list")["total"] == 1
        assert refusal(gateway, token=ticket).status_code == 401


def test_a_ticket_expires_and_cannot_widen_its_token(gateway):
    with gateway.connect(token=SHOP) as shop:
        brief = shop.call("ticket:create", ttl=0.05)["ticket"]
        time.sleep(0.1)
        assert refusal(gateway, token=brief).status_code == 401
        with gateway.connect(token=shop.call("ticket:create", tools=["*"])["ticket"]) as holder:
            assert holder.error("bash:run", command="true").code == -32005


def test_a_view_follows_calls_and_can_do_nothing(gateway):
    with gateway.connect("linger=30") as owner:
        owner.call("echo")
        running = owner.start("counter:hang")  # with an id that the viewer isn't using
        owner.next_event(running)
        ticket = owner.call("ticket:create", watch=session_id(owner))["ticket"]
        viewer = gateway.connect(token=ticket)
        watch = viewer.start("session:watch")
        assert viewer.next_event(watch)["type"] == "ready"
        assert viewer.next_event(watch)["data"]["frame"]["method"] == "counter:hang"
        owner.call("session:info")  # holds the resume key, and must go unseen
        owner.sh("echo hi")
        seen = [viewer.next_event(watch) for _ in range(3)]
        assert [event["type"] for event in seen] == ["request", "event", "response"]
        assert seen[2]["data"]["frame"]["result"]["stdout"] == "hi\n"

        assert viewer.call("session:info")["resume_key"] is None
        assert viewer.call("call:cancel", id=running) == {"cancelled": False}
        assert viewer.error("bash:run", command="true").code == -32005
        assert viewer.error("session:close", resource="bash").code == -32005
    with viewer, pytest.raises(ConnectionClosed, match="session has ended"):
        viewer.finish(0)


def test_a_view_is_bounded_and_ends_at_a_reset(gateway, client):
    ticket = client.call("ticket:create", watch=session_id(client))["ticket"]
    with gateway.connect(token=ticket) as viewer:
        watches = [viewer.start("session:watch") for _ in range(9)]
        assert viewer.failure(watches[-1]).code == -32004
        client.call("session:reset")
        with pytest.raises(ConnectionClosed, match="session has ended"):
            viewer.finish(watches[0])


def test_what_a_guest_types_is_shown_to_no_other_socket(gateway, client):
    job = client.call("bash:start", command="cat > /dev/null")["job"]
    with gateway.connect(f"session={session_id(client)}") as guest:
        watches = {socket: socket.start("session:watch") for socket in (client, guest)}
        for socket, watch in watches.items():
            socket.next_event(watch)
        guest.call("bash:input", job=job, data="a password")
        others, own = (socket.next_event(watch)["data"] for socket, watch in watches.items())
    assert (others["own"], others["method"], others["frame"]["params"]) == (False, "bash:input", {})
    assert own["own"] and own["frame"]["params"]["data"] == "a password"


def test_a_stalled_watcher_misses_frames_and_slows_nobody(gateway, client):
    with gateway.connect(f"session={session_id(client)}", max_queue=1, close_timeout=0) as watcher:
        watch = watcher.start("session:watch")
        watcher.next_event(watch)
        assert client.call("count", to=500, padding=100_000) == 500
        seen = 0
        while (event := watcher.next_event(watch))["type"] != "gap":
            seen += 1
        assert event["data"]["missed"] > 0 and seen < 500


def test_tls(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    config = sample_config(tls={"certificate": "cert.pem", "key": "key.pem"})
    with (
        run_gateway(tmp_path, config, ready=False) as gateway,
        gateway.connect(ssl=context) as client,
    ):
        assert gateway.url.startswith("wss://") and client.sh("echo hi") == "hi\n"
