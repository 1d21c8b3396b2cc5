"""Tools as a model sees them."""

import base64
import io
import json
import re

import jsonschema
import PIL.Image
import pytest

from gateway.cli.config_option import PACKAGED_CONFIG
from sandbox.config import load_config
from sandbox.server.core.definitions import definitions
from sandbox.server.core.loader import load_registry
from schemas.errors import UnknownTool
from tests.harness import run_gateway


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}}}


@pytest.fixture(scope="module")
def registry():
    return load_registry(load_config(PACKAGED_CONFIG, environ={}))


@pytest.fixture(scope="module")
def built_in(registry):
    """The definitions of all built-in tools, even those that need a key."""
    tools = [entry.tool for entry in registry.entries if entry.tool.traits["for_models"]]
    keys = "name", "description", "input_schema"
    return [dict(zip(keys, each, strict=True)) for each in definitions(tools)]


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def listed(client, **params):
    return client.call("tools:list", **params)["tools"]


def test_the_definitions_are_short(client, built_in):
    assert len(compact(built_in)) <= 28_000
    assert len(compact(listed(client, format="anthropic"))) <= 7000


def test_they_are_plain_schemas_that_name_only_tools_in_the_list(registry, built_in):
    text = compact(built_in)
    assert not re.search(r'"null"|"pattern":"|maxLength|maxItems|x-for-models|"stream"', text)
    offered = {tool["name"] for tool in built_in}
    for tool in (entry.tool for entry in registry.entries):
        assert tool.name == tool.alias or tool.name not in text
        assert tool.alias in offered or tool.alias not in text
    for tool in built_in:
        jsonschema.Draft202012Validator.check_schema(schema := tool["input_schema"])
        assert schema["properties"].keys() >= set(registry.find(tool["name"]).tool.required)


def test_patterns_choose_tools_and_what_is_left_is_still_described(client):
    names = [tool["name"] for tool in listed(client, tools=["bash:r?n", "file_ed*"])]
    assert names == ["bash:run", "file:edit"]
    assert listed(client, tools=[]) == []
    (edit,) = listed(client, tools=["file:edit"], format="anthropic")
    assert "workspace" in edit["input_schema"]["properties"]["path"]["description"]


def test_the_responses_api_gets_its_flat_form(client):
    chat = listed(client, format="openai")
    flat = [{"type": "function", "strict": False} | tool["function"] for tool in chat]
    assert listed(client, format="openai-responses") == flat


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[("read_file", "file_read"), ("Read", "file_read"), ("grep", "file_search")],
        *[("ls", "file_list"), ("Bash", "bash_run"), ("run_terminal_cmd", "bash_run")],
        *[("str_replace_editor", "file_edit"), ("apply_patch", "file_patch")],
        *[("python", "code_run"), ("WebFetch", "visit"), ("web_search", "search")],
        *[("bash:rnu", "bash:run"), ("file:raed", "file:read"), ("zzz", None)],
    ],
)
def test_an_unknown_name_gets_the_tool_that_was_meant(registry, name, meant):
    with pytest.raises(UnknownTool) as error:
        registry.find(name)
    assert re.findall(r"Did you mean (\S+)\?", str(error.value)) == ([meant] if meant else [])


def test_a_built_in_that_is_left_out_is_told_how_to_add_it(client, tmp_path):
    for name in "code:run", "code_run":
        assert 'can add "code": {} to `resources`' in client.error(name).message
    assert 'add "vm": {}' in client.error("session:open", resource="vm").message
    assert "`apis.websearch`" in client.error("search").message
    assert "Did you mean file_search?" in client.error("search_files").message
    (path := tmp_path / "config.json").write_text('{"resources": {"code": {"enabled": false}}}')
    with pytest.raises(UnknownTool, match=r"can enable `resources\.code`"):
        load_registry(load_config(path, environ={})).find("code:run")


def test_errors_name_tools_as_their_caller_does_and_quote_files_exactly(client):
    assert "bash_jobs lists" in client.error("bash_read", job=9).message
    assert "bash:jobs lists" in client.error("bash:read", job=9).message
    assert "bash_run takes" in client.error("bash_run").message
    client.call("file_write", path="a", content="call bash:read now\n")
    message = client.error("file_edit", path="a", old="call bash:read soon", new="").message
    assert message.endswith("1: call bash:read now")


def test_pictures_stay_within_what_model_apis_accept(client):
    PIL.Image.new("RGB", (800, 9000)).save(file := io.BytesIO(), "PNG")
    client.call("file:upload", path="tall.png", data=base64.b64encode(file.getvalue()).decode())
    for name, side in ("file:read", 8000), ("file_read", 2000):
        data = base64.b64decode(client.call(name, path="tall.png")["image"]["data"])
        assert PIL.Image.open(io.BytesIO(data)).height == side


def test_a_plugins_tool_replaces_the_built_in_one_of_its_name(tmp_path):
    (tmp_path / "own_search.py").write_text(
        "from sandbox.server.backends import register_api_tool\n"
        "@register_api_tool('search', config_key='websearch')\n"
        "def search(query: str, **config): return [query, config['index']]\n"
    )
    config = {"resources": {}, "plugins": ["own_search"], "apis": {"websearch": {"index": "own"}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert client.call("search", query="tide") == ["tide", "own"]
        assert listed(client, tools=["visit"])
