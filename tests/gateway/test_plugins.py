import json

import jsonschema
import pytest

from tests.gateway.sample import API_KEY, journal, sample_config, session_id
from tests.harness import run_gateway, towline, wait_for


@pytest.fixture(scope="module")
def config():
    return sample_config()


def listed(client, **params):
    return {tool["name"]: tool for tool in client.call("tools:list", **params)["tools"]}


def test_state_is_per_session_and_calls_keep_their_order(gateway, client):
    calls = [client.start("counter:add", amount=1, pause=0.02 * (n % 2)) for n in range(10)]
    assert [client.finish(call)["total"] for call in calls] == list(range(1, 11))
    with gateway.connect() as other:
        assert other.call("counter_add", amount=1) == {"total": 1}


def test_a_concurrent_tool_holds_up_nothing(client):
    client.next_event(client.start("counter:hang"))
    assert client.call("counter:add", amount=1) == {"total": 1}


def test_a_context_variable_stays_within_its_call(client):
    calls = [client.start("mark", value=str(n), pause=0.01 * (n % 3 == 2)) for n in range(9)]
    assert [client.finish(call) for call in calls] == [[None, str(n)] for n in range(9)]


def test_every_kind_of_annotation_works(client):
    params = {"table": {"a": [1]}, "point": {"x": 1}, "pair": [2, "b"], "data": "AAE="}
    params |= {"tree": {"children": [{}]}, "anything": [None]}
    jsonschema.validate(params, listed(client)["shapes"]["input_schema"])
    tree = {"children": [{"children": []}]}
    expected = [{"a": [1]}, 1, [2, "b"], tree, 2, [None], ["default"]]
    assert client.call("shapes", **params) == expected
    assert "$.point.x" in client.error("shapes", table={}, point={"x": "1"}).message


def test_schemas_come_from_signatures_and_docstrings(client):
    tool = listed(client)["counter:add"]
    assert tool["description"] == "Add to the total."
    assert tool["input_schema"] == {
        "type": "object",
        "properties": {
            "amount": {"type": "integer", "description": "How much."},
            "pause": {"type": "number", "default": 0},
        },
        "required": ["amount"],
        "additionalProperties": False,
    }


def test_definitions_for_model_apis(client):
    anthropic = listed(client, format="anthropic")
    assert set(anthropic["bash_run"]) == {"name", "description", "input_schema"}
    assert "broken_use" not in anthropic and "$ref" not in json.dumps(anthropic)
    assert "bash:attach" in listed(client) and "bash_attach" not in anthropic  # it never returns
    openai = client.call("tools:list", format="openai")["tools"]
    assert [tool["function"]["name"] for tool in openai] == list(anthropic)


@pytest.mark.parametrize("name", ["session_info", "worker_id", "emit", "box", "api_key", "units"])
def test_a_caller_cannot_set_what_is_supplied(client, name):
    assert client.error("weather", city="Oslo", **{name: "x"}).code == -32602
    assert client.error("counter:add", amount=1, **{name: "x"}).code == -32602


def test_settings_reach_the_tool_and_no_schema(client):
    assert client.call("weather", city="Oslo") == {
        "city": "Oslo",
        "units": "C",
        "settings": ["api_key"],
    }
    assert API_KEY not in json.dumps([client.call("tools:list"), client.call("rpc.discover")])


@pytest.mark.parametrize(
    ("how", "code"), [("tool", -32001), ("bug", -32603), ("exit", -32603), ("cancel", -32603)]
)
@pytest.mark.expect_traceback("failed with")
def test_failures_are_answered_without_secrets(gateway, client, how, code):
    failure = client.error("leak", how=how)
    assert failure.code == code
    assert ("failed with [secret]" in failure.message) == (how == "tool")
    if how == "bug":
        wait_for(lambda: "ValueError: failed with [secret]" in gateway.log)
    assert API_KEY not in gateway.log


def test_a_plain_function_runs_in_a_thread_and_can_be_cancelled(client):
    assert client.call("blocking", seconds=0) is True
    call = client.start("blocking", seconds=600)
    assert client.next_event(call)["data"] == "started"
    client.call("call:cancel", id=call)
    assert client.failure(call).code == -32800


@pytest.mark.parametrize(
    ("name", "cause"), [("broken:use", "no such device"), ("keyed", "VARIABLE_NOBODY_SETS")]
)
def test_an_unavailable_tool_says_why(client, name, cause):
    failure = client.error(name)
    assert failure.code == -32003 and cause in failure.message
    assert not listed(client)[name]["available"] and cause in listed(client)[name]["reason"]


@pytest.mark.expect_traceback("a plugin gives up")
def test_a_hook_that_exits_ends_only_its_call(client):
    assert client.error("session:open", resource="counter", options={"start": 666}).code == -32603
    assert client.call("counter:add", amount=1) == {"total": 1}


def test_opening_with_options_and_closing(gateway, client):
    assert "start" in client.error("session:open", resource="counter", options={"step": 5}).message
    assert (
        "negative"
        in client.error("session:open", resource="counter", options={"start": -1}).message
    )
    assert client.call("session:open", resource="counter", options={"start": 5})["resources"] == [
        "counter"
    ]
    assert (
        "session:close"
        in client.error("session:open", resource="counter", options={"start": 6}).message
    )
    assert client.call("counter:add", amount=1) == {"total": 6}
    hanging = client.start("counter:hang")
    client.next_event(hanging)
    closing = client.start("session:close", resource="counter")
    assert client.call("counter:add", amount=1) == {"total": 1}
    client.finish(closing)
    assert client.failure(hanging).code == -32800
    hooks = [line.split()[1] for line in journal(gateway, session_id(client))]
    assert hooks[-5:] == ["cancelled", "cleaning", "cleaned", "initializing", "initialized"]
    assert "counter" in client.error("session:open", resource="nope").message


def test_a_slow_warmup_delays_only_its_own_backend(tmp_path):
    (tmp_path / "gate-counter-warmup").touch()
    with (
        run_gateway(tmp_path, sample_config(), ready=False) as gateway,
        gateway.connect() as client,
    ):
        waiting = client.start("counter:add", amount=1)
        assert client.call("second:touch") == "touched"
        assert (gateway.get("/healthz")[0], gateway.get("/readyz")[0]) == (200, 503)
        (tmp_path / "gate-counter-warmup").unlink()
        assert client.finish(waiting) == {"total": 1}
        gateway.wait_until_ready()


def test_nobody_gets_a_tool_they_did_not_list(tmp_path):
    config = {"resources": {"bash": {"enabled": False}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert client.call("tools:list") == {"tools": [], "resources": []}


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("@register_api_tool('a b')\ndef f(): ...", "no tool name"),
        ("@register_api_tool('a:b')\ndef f(): ...", "bare action"),
        ("@register_api_tool('a')\n@register_api_tool('a')\ndef f(): ...", "Two tools"),
        ("@register_api_tool('bash_run')\ndef f(): ...", "model APIs"),
        ("@register_api_tool\ndef f(): ...", "needs a name"),
        ("@register_api_tool('a')\ndef f(*args): ...", "by name"),
        ("@register_api_tool('a')\ndef f(x: 'Missing'): ...", "Missing"),
        ("class B(Backend):\n  @tool('other:x')\n  def f(self): ...", "'mine:ACTION'"),
        ("class B(Backend): name = 'session'", "gateway's own"),
        ("class B(Backend): name = 'bash'", "Two backends"),
        ("@register_api_tool('a', readonly=True)\ndef f(): ...", "The traits are"),
        ("@register_api_tool('a', secret_input=('pin',))\ndef f(pn): ...", "secret_input"),
        ("B = 1", "no Backend class"),
        ("1 / 0", "my_tools.py:5"),
    ],
)
def test_a_bad_plugin_stops_the_start(tmp_path, source, complaint):
    (tmp_path / "my_tools.py").write_text(
        "from sandbox.server.backends import Backend\n"
        "from sandbox.server.backends.tools import register_api_tool\n"
        "from sandbox.server.core.decorators import tool\n"
        f"class B(Backend): ...\n{source}\n"
    )
    resources = {"bash": {}, "mine": {"backend_class": "my_tools.B"}}
    (tmp_path / "other.json").write_text(json.dumps({"resources": resources}))
    done = towline(tmp_path, "serve", "--port=0", f"--config={tmp_path}/other.json", cwd="/")
    assert done.returncode == 2 and complaint in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("files", "clash"),
    [
        ({"mine.py": "from schemas import Order", "schemas.py": ""}, "schemas.py"),
        ({"mine.py": "def f():\n import gateway.pay", "gateway/pay.py": ""}, "gateway"),
        ({"mine.py": "from gateway import pay", "gateway/__init__.py": ""}, "gateway"),
        (
            {
                "mine/__init__.py": "from . import a",
                "mine/a.py": "import schemas",
                "schemas.py": "",
            },
            "schemas.py",
        ),
        # An application's own modules do no harm unless the plugin imports them.
        ({"mine.py": "import sandbox.server", "schemas.py": "", "sandbox/x.py": ""}, None),
    ],
)
def test_a_module_that_one_of_ours_would_hide_is_named(tmp_path, files, clash):
    for name, source in (files | {"config.json": '{"plugins": ["mine"]}'}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    if clash is None:
        with run_gateway(tmp_path, None) as gateway, gateway.connect() as client:
            assert client.call("session:info")["resources"] == []
        return
    done = towline(tmp_path, "serve", "--port=0", f"--config={tmp_path}/config.json", cwd="/")
    assert done.returncode == 2 and done.stderr.rstrip().endswith(f"rename {tmp_path / clash}")
