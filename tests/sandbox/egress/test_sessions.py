"""A session's own network policy, and `host.internal`."""

import threading

import pytest

from sandbox.net.egress import Egress
from schemas.config import NetworkConfig
from schemas.errors import NotPermitted
from tests.harness import wait_for
from tests.sandbox.egress.origin import Origin


def greet(request):
    request.reply(b"ahoy", headers={"Content-Type": "text/plain"})


@pytest.fixture(scope="module")
def origins():
    with Origin(greet) as one, Origin(greet) as two:
        yield [f"host.internal:{server.port}" for server in (one, two)]


@pytest.fixture(scope="module")
def config(origins):
    allow = [origins[0], origins[1].replace("host.internal", "localhost"), "127.0.0.2"]
    network = {"mode": "allowlist", "allow": allow}
    return {
        "resources": {"bash": {}, "browser": {}},
        "apis": {"visit": {}},
        "box": {"network": network},
    }


def get(client, host):
    return client.sh(f"curl -s http://{host}/")


def test_set_up_has_the_network_and_the_agent_does_not(gateway, client, origins):
    assert [get(client, host) for host in origins] == ["ahoy", "ahoy"]
    assert "ahoy" in str(client.call("visit", url=f"http://{origins[0]}/"))
    assert client.call("session:network", mode="none") == {"mode": "none", "allow": None}
    assert "this session has no network" in get(client, origins[0])
    assert (
        "this session has no network" in client.error("visit", url=f"http://{origins[0]}/").message
    )
    with gateway.connect() as other:
        assert get(other, origins[0]) == "ahoy"
    assert client.call("session:network")["mode"] == "none"
    client.call("session:network", mode="allowlist")
    assert get(client, origins[0]) == "ahoy"


def test_the_browser_reaches_the_gateways_host_while_the_session_may(client, origins):
    url = f"http://{origins[0]}/"
    assert "ahoy" in str(client.call("browser:navigate", url=url))
    mistaken = url.replace("host.internal", "localhost")
    assert origins[0] in client.error("browser:navigate", url=mistaken).message
    client.call("session:network", mode="none")
    assert "no network" in client.error("browser:navigate", url=f"{url}again").message


def test_a_box_opens_with_a_narrower_network(client, origins):
    client.call("session:open", resource="box", options={"network": {"allow": origins[:1]}})
    assert get(client, origins[0]) == "ahoy"
    assert "not on this session's allowlist" in get(client, origins[1])


@pytest.mark.parametrize("curl", ["curl", "curl --proxytunnel"])
def test_narrowing_ends_only_the_connections_that_it_forbids(client, serve, curl):
    release = threading.Event()
    kept, cut = (serve(lambda r: release.wait(60) and greet(r), host="127.0.0.2") for _ in "12")
    calls = [
        client.start("bash:run", command=f"{curl} -fs {server.url}", shell=server.url)
        for server in (kept, cut)
    ]
    wait_for(lambda: kept.seen and cut.seen)
    client.call("session:network", allow=[kept.authority])
    assert client.finish(calls[1])["exit_code"] != 0
    release.set()
    assert client.finish(calls[0])["stdout"] == "ahoy"


def test_a_bad_policy_is_refused_and_changes_nothing(client):
    assert "operator's box.network" in client.error("session:network", mode="public").message
    assert '"a.test"' in client.error("session:network", allow=["a.test"]).message
    assert "allow[0]" in client.error("session:network", allow=["https://a.test"]).message
    assert "256" in client.error("session:network", allow=["127.0.0.2"] * 257).message
    assert client.call("session:network") == {"mode": "allowlist", "allow": None}


def test_a_ticket_only_narrows_and_a_viewer_does_nothing(gateway, client):
    with gateway.connect(token=client.call("ticket:create")["ticket"]) as guest:
        guest.call("session:network", mode="none")
        assert "Only a token" in guest.error("session:network", mode="allowlist").message
        wider = {"network": {"mode": "allowlist"}}
        assert "Only a token" in guest.error("session:open", resource="box", options=wider).message
    view = client.call("ticket:create", watch=client.call("session:info")["id"])["ticket"]
    with gateway.connect(token=view) as viewer:
        assert "read-only" in viewer.error("session:network", mode="none").message


def test_a_reset_gives_the_network_back_only_to_a_token_that_wants_it(gateway, client, origins):
    with gateway.connect(token=client.call("ticket:create")["ticket"]) as holder:
        for session, params in (holder, {}), (client, {"keep_network": True}):
            session.call("session:network", mode="none")
            session.call("session:reset", **params)
            assert "this session has no network" in get(session, origins[0])
    client.call("session:reset")
    assert client.call("session:network") == {"mode": "allowlist", "allow": None}


def test_a_tickets_own_policy_outlasts_a_reset(gateway, client, origins):
    ticket = client.call("ticket:create", box={"network": {"mode": "none"}})["ticket"]
    with gateway.connect(token=ticket) as guest:
        guest.call("session:reset")
        assert "this session has no network" in get(guest, origins[0])
    too_wide = {"network": {"mode": "public"}}
    assert "operator's" in client.error("ticket:create", box=too_wide).message


@pytest.mark.parametrize(
    ("operators", "sessions", "is_within"),
    [
        ("a.test", "a.test:443", True),
        ("a.test:443", "a.test", False),
        ("*.a.test", "b.a.test", True),
        ("*.a.test", "*.b.a.test", True),
        ("*.a.test", "*.a.test", True),
        ("*.a.test", "a.test", False),
        ("*.b.a.test", "*.a.test", False),
        ("a.test", "*.a.test", False),
        ("10.0.0.0/8", "10.1.0.0/16:22", True),
        ("10.0.0.0/16", "10.0.0.0/8", False),
        ("::/0", "10.0.0.1", False),
        ("127.0.0.1:80", "host.internal:80", True),
    ],
)
def test_a_sessions_entries_stay_within_the_operators(operators, sessions, is_within):
    egress = Egress(NetworkConfig(mode="allowlist", allow=(operators,)))
    if is_within:
        egress.set_policy(None, [sessions], may_widen=True)
        assert egress.policy.allow == (sessions,)
    else:
        with pytest.raises(NotPermitted):
            egress.set_policy(None, [sessions], may_widen=True)


@pytest.mark.parametrize("entry", ["host.internal:80", "localhost", "127.0.0.1:80", "[::1]:80"])
def test_host_internal_is_opened_by_any_name_for_it(entry):
    assert Egress(NetworkConfig(allow=(entry,))).opens_gateway_port(80)


@pytest.mark.parametrize("entry", ["host.internal:81", "*.internal", "*.localhost", "10.0.0.0/8"])
def test_host_internal_is_opened_by_nothing_else_not_even_the_session(entry):
    egress = Egress(NetworkConfig(allow=(entry,)))
    egress.set_policy("public", ["host.internal"], may_widen=True)
    assert not egress.opens_gateway_port(80)
