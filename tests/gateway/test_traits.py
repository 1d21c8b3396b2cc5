"""Policy reads a tool's traits and never its name. Tools can be made from schemas at any time."""

import json
import select
import socket

import anyio
import pytest
from mcp import Client, StdioServerParameters
from websockets import ConnectionClosed

from tests.gateway.sample import sample_gateway, session_id
from tests.gateway.traits_plugin import ORDER
from tests.harness import towline, towline_command, towline_environment, wait_for


@pytest.fixture(scope="module")
def config():
    shop = {"backend_class": "tests.gateway.traits_plugin.Shop", "description": "Our shop"}
    return {"server": {"audit_log": "audit.jsonl"}, "resources": {"shop": shop}}


def listed(client, **params):
    return {tool["name"]: tool for tool in client.call("tools:list", **params)["tools"]}


def test_traits_and_resources_are_listed(client):
    assert listed(client)["shop:camera"]["traits"] == {
        "read_only": False,
        "endless": True,
        "waits": False,
        "viewable": True,
        "secret_input": False,
        "for_models": False,
        "audited": True,
    }
    assert client.call("tools:list")["resources"] == [
        {"name": "shop", "description": "Our shop", "version": "2.1"}
    ]
    offered = listed(client, format="anthropic")
    assert "shop_watch" in offered and not {"shop_camera", "maintain"} & offered.keys()


def test_a_viewer_may_call_what_is_viewable_and_eight_at_once(gateway, client):
    ticket = client.call("ticket:create", watch=session_id(client))["ticket"]
    with gateway.connect(token=ticket) as viewer:
        assert list(listed(viewer)) == ["shop:camera"]
        assert viewer.error("shop:camera").code == -32005  # it would open the resource
        client.call("shop:watch")
        assert viewer.error("shop:watch").code == -32005
        for _ in range(8):
            viewer.next_event(viewer.start("shop:camera"))
        assert viewer.error("shop_camera").code == -32004
        assert client.call("shop:watch") == "sold a watch"  # the views hold no turn
        assert client.call("session:list")["sessions"][-1]["running"] == [
            "session:list",
            "shop:camera",
        ]


def test_a_viewer_does_not_keep_an_idle_session_alive(tmp_path):
    with sample_gateway(tmp_path, idle_timeout=1) as gateway, gateway.connect() as owner:
        ticket = owner.call("ticket:create", watch=session_id(owner))["ticket"]
        with gateway.connect(token=ticket) as viewer, pytest.raises(ConnectionClosed):
            wait_for(lambda: not viewer.call("session:info"), timeout=10)


def test_secret_input_is_kept_from_watchers_and_the_audit_log(gateway, client):
    watch = client.start("session:watch")
    client.next_event(watch)
    with gateway.connect(f"session={session_id(client)}") as guest:
        assert "8642-x" in guest.error("shop:pay", amount=5, pin="8642-x").message
        guest.call("maintain")
        assert guest.call("login", password="8642-x") == {"field": "8642-x"}
    frames = [client.next_event(watch)["data"]["frame"] for _ in range(6)]
    assert frames[0]["params"] == {"amount": 5, "pin": "[hidden]"} and frames[4]["params"] == {}
    assert frames[5]["result"] == {}
    path = gateway.directory / "audit.jsonl"
    log = wait_for(lambda: '"login"' in (text := path.read_text()) and text)
    assert "8642-x" not in json.dumps(frames) + log and "maintain" not in log


def test_the_mcp_bridge_follows_traits(gateway, tmp_path):
    command, *args = towline_command("mcp", "--url", gateway.url)
    bridge = StdioServerParameters(command=command, args=args, env=towline_environment(tmp_path))

    async def main():
        async with Client(bridge) as host:
            names = ("shop_watch", "shop_camera", "maintain")
            return [(await host.call_tool(name, {})).is_error for name in names]

    assert anyio.run(main) == [False, True, True]


def test_a_schemas_parameters_are_the_callers_whatever_their_names(client):
    assert listed(client)["shop:order"]["input_schema"] == ORDER
    arguments = {"box": "small", "emit": True, "gift-note": "Hi"}
    calls = [client.start("shop:order", **arguments) for _ in range(5)]
    assert [client.finish(call) for call in calls] == [
        {"got": arguments, "number": number} for number in range(1, 6)
    ]
    assert client.events(calls[0]) == [{"type": "progress", "data": "packing"}]
    assert "shop:order" in [method["name"] for method in client.call("rpc.discover")["methods"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "'box' is a required"), ({"box": "huge"}, "$.box"), ({"box": "small", "x": 1}, "'x'")],
)
def test_arguments_are_checked_against_the_schema(client, arguments, cause):
    failure = client.error("shop:order", **arguments)
    assert failure.code == -32602 and cause in failure.message
    assert "emit?: boolean | null" in failure.message


def test_tools_come_and_go_after_warm_up(client):
    client.call("shop:add", name="shop:any", schema={"type": "object"})
    client.call("shop:add", name="shop:typed")
    assert client.call("shop_any", a=1) == {"a": 1} and client.call("shop:typed", number=2) == 2
    assert listed(client)["shop:any"]["traits"]["read_only"]
    for name in "shop:any", "shop:typed", "login":
        client.call("shop:remove", name=name)
    assert client.error("shop_any").code == -32601 and "shop:any" not in listed(client)
    assert "login" in listed(client)  # which is not the shop's to remove


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("shop:order", {"type": "object"}, "Two tools"),
        ("bash:x", {"type": "object"}, "'shop:ACTION'"),
        ("shop:x", {"type": "string"}, '"type": "object"'),
        ("shop:x", {"type": "object", "required": 5}, "is invalid"),
        ("shop:x", {"type": "object", "$schema": []}, "is invalid"),
    ],
)
def test_a_bad_name_or_schema_is_refused(client, name, schema, cause):
    assert cause in client.error("shop:add", name=name, schema=schema).message


def test_a_pattern_that_never_ends_holds_up_nobody(gateway, client):
    schema = {"type": "object", "properties": {"name": {"pattern": "^(a+)+$"}}}
    client.call("shop:add", name="shop:slow", schema=schema)
    assert client.call("shop:slow", name="aa") == {"name": "aa"}
    stuck = client.start("shop:slow", name="a" * 60 + "!")
    with gateway.connect() as other:
        assert other.finish(other.start("shop:slow", name="a"), timeout=10) == {"name": "a"}
    assert client.call("call:cancel", id=stuck) == {"cancelled": True}
    assert client.failure(stuck).code == -32800


def test_a_schema_that_refers_to_itself_for_ever_is_named(client):
    client.call("shop:add", name="shop:loop", schema={"type": "object", "$ref": "#"})
    assert "nested too deeply" in client.error("shop:loop").message


def test_a_reference_is_never_downloaded(client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"type": "object", "$ref": f"http://127.0.0.1:{server.getsockname()[1]}/"}
        client.call("shop:add", name="shop:far", schema=schema)
        assert "is never downloaded" in client.error("shop:far").message
        assert not select.select([server], [], [], 0)[0]


def test_an_api_tools_state_lasts_as_long_as_its_session(gateway, client):
    assert [client.call("visits") for _ in range(2)] == [1, 2]
    with gateway.connect() as other:
        assert other.call("visits") == 1
    client.call("session:reset")
    assert client.call("visits") == 1


def test_the_command_line_takes_any_schema(gateway, client):
    def cli(*words):
        done = towline(gateway.directory, *words, "--url", gateway.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    ordered = cli("call", "shop:order", "box=small", "emit=true", "gift-note=1", "--json")
    assert json.loads(ordered)["got"] == {"box": "small", "emit": True, "gift-note": 1}
    schema = {"type": "object", "properties": {"thing": True}}
    client.call("shop:add", name="shop:any", schema=schema)
    try:
        assert cli("tools", "shop:any").split() == ["thing?", "any"]
    finally:
        client.call("shop:remove", name="shop:any")
