"""A session's state as the first release with checkpoints stored it. The file must never change."""

from pathlib import Path

import msgspec
import pytest

from tests.gateway.forks.helpers import refusal, save
from tests.rigs.chromium import browser_config

STORED = Path(__file__).with_name("state_1.msgpack")


@pytest.fixture(scope="module")
def config():
    config = browser_config(spare_contexts=1)
    config["resources"]["rag"] = {"config": {"embedder": None}}
    return config


def install(gateway, client, name, state):
    """Make a named checkpoint, and put this state in the place of its own."""
    store = gateway.directory / "data/towline/checkpoints"
    before = set(store.glob("*/items/*/state"))
    save(client, name=name)
    [path] = set(store.glob("*/items/*/state")) - before
    path.write_bytes(state)


def test_format_1_opens_whole(gateway, client):
    install(gateway, client, "old", STORED.read_bytes())
    with gateway.connect("checkpoint=old") as child:
        assert child.sh("greet; echo $PWD ${list[1]} $CHOSEN") == "hello\n/tmp b yes\n"
        assert child.call("bash:read", job=1, pattern="\n")["stdout"] == "started\n"
        assert child.call("session:network")["mode"] == "none"
        assert child.call("rag:get", id="1", collection="session")["text"] == "Slack tide."
        [tab] = child.call("browser:tabs")["tabs"]
        assert tab["title"] == "Kept"
        state = child.call("browser:export_state")["state"]
        assert [cookie["value"] for cookie in state["cookies"]] == ["crumb"]
        assert state["origins"][0]["localStorage"] == [{"name": "key", "value": "value"}]
        assert child.call("browser:evaluate", expression="innerWidth")["value"] == 700


def test_a_later_format_and_a_damaged_state_are_named(gateway, client):
    install(gateway, client, "later", msgspec.msgpack.encode({"format": 2}))
    install(gateway, client, "damaged", STORED.read_bytes()[:100])
    assert "Upgrade Towline" in refusal(gateway, "checkpoint=later")[1]
    assert "damaged" in client.error("session:restore", checkpoint="damaged").message
