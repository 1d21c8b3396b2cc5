"""Configuration for `notes_server`."""

from pathlib import Path

from tests.harness import wait_for

SOURCE = Path(__file__).with_name("notes_server.py").read_text()


def notes(**settings):
    return {"mcp": {"command": ["python3", "-Sc", SOURCE], **settings}}


def tools_of(client):
    return {tool["name"]: tool for tool in client.call("tools:list")["tools"]}


def wait_for_tools(gateway, *names):
    """On a busy machine, a server may outlast the wait of its warm-up."""
    with gateway.connect() as client:
        wait_for(lambda: tools_of(client).keys() >= set(names))
