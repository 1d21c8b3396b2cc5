"""What docs/troubleshooting.md quotes is what the product says."""

import json
import re
import socket

import pytest
from websockets import InvalidStatus

from gateway.client import ConnectionFailed, connect_sync
from sandbox.boxes.providers.bubblewrap import _NAMESPACE_ADVICE
from tests.harness import ROOT, TOKEN, run_gateway, towline
from tests.reader import pattern_of
from tests.test_docs import blocks

PAGE = ROOT / "docs/troubleshooting.md"
NARROW = "a-token-for-one-session"


@pytest.fixture(scope="module")
def config():
    return {
        "server": {"tokens": {"narrow": {"token": NARROW, "max_sessions": 1, "tools": []}}},
        "resources": {"bash": {}, "file": {}, "browser": {"config": {"spare_contexts": 0}}},
    }


def refusal(url, token=TOKEN, **options):
    with pytest.raises(ConnectionFailed) as failure:
        connect_sync(url, token, wait=0, **options)
    return str(failure.value)


def failed_starts(gateway, directory):
    yield towline(gateway.directory, "serve", "--port", gateway.port).stderr.split("towline: ")[1]
    (directory / "config.json").write_text('{"server": {"prot": 1}}')
    yield towline(directory, "serve", "--port", 0).stderr


def refused_connections(gateway):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield refusal(f"ws://127.0.0.1:{deaf.getsockname()[1]}")
    yield refusal(gateway.url, "")
    yield refusal(gateway.url, "wrong")
    yield refusal(gateway.url, checkpoint="absent")
    with pytest.raises(InvalidStatus) as failure:
        gateway.connect(origin="https://app.example")
    yield failure.value.response.body.decode()
    with gateway.connect(token=NARROW), gateway.connect("workspace=held"):
        yield refusal(gateway.url, NARROW)
        yield refusal(gateway.url, workspace="held")


def failed_calls(gateway, client):
    yield client.error("code:run", code="1").message
    yield client.error("file:read", path="absent").message
    yield client.error("file:write", path="/usr/new", content="").message
    yield from client.bash(f"curl http://host.internal:{gateway.port}")["network_errors"]
    client.sh("echo '<button onclick=\"this.remove()\">Once</button>' > page.html")
    client.call("browser:navigate", url="page.html")
    client.call("browser:click", ref="e1")
    yield client.error("browser:click", ref="e1").message
    with gateway.connect("image=absent") as imageless:
        yield imageless.error("bash:run", command="true").message
    ticket = client.call("ticket:create", tools=["file:*"])["ticket"]
    with gateway.connect(token=ticket) as narrow:
        yield narrow.error("bash:run", command="true").message


def lacks_of_a_bare_host(directory):
    config = {
        "box": {"provider": "bubblewrap"},
        "resources": {"bash": {}, "browser": {"config": {"executable": "/absent"}}},
        "apis": {"websearch": {"api_key": "${SERPER_API_KEY}"}},
    }
    env = {"PATH": "/absent", "SERPER_API_KEY": None}
    with run_gateway(directory, config, env=env, ready=False) as bare, bare.connect() as client:
        yield client.error("bash:run", command="true").message
        yield client.error("browser:snapshot").message
        yield client.error("search", query="tides").message
    yield _NAMESPACE_ADVICE  # which only a host that restricts them provokes


def test_each_quoted_message_is_real(gateway, client, tmp_path, monkeypatch):
    monkeypatch.delenv("TOWLINE_TOKEN", raising=False)
    messages = [
        *failed_starts(gateway, tmp_path),
        *refused_connections(gateway),
        *failed_calls(gateway, client),
        *lacks_of_a_bare_host(tmp_path),
    ]
    quoted = "".join(blocks(PAGE, "text")).splitlines()
    assert len(quoted) == len(messages)
    for line in quoted:
        assert any(pattern_of(line).fullmatch(each.strip()) for each in messages), (line, messages)


def test_each_quoted_field_is_real(client):
    quoted = re.findall(r'^\| `(".*?)`', PAGE.read_text(), re.M)
    results = [
        client.bash("sleep 60", timeout=0.1),
        client.bash("fallocate -l 100G big"),
        client.bash("exit"),
        client.bash("seq 20000"),
    ]
    for field, result in zip(quoted, results, strict=True):
        assert json.loads(f"{{{field}}}").items() <= result.items()
