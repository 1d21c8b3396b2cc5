"""The README, the tutorial and the guides work as they are written, and print what they show."""

import asyncio
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from playwright.sync_api import expect

import gateway.client as python_client
from tests.gateway.client.model_api import message, model_api, tool_uses
from tests.gateway.console.conftest import chromium, new_page, page  # noqa: F401
from tests.gateway.console.driving import button, point_at, screen, switch_to, take_over
from tests.gateway.mcp.hosts import text_of
from tests.harness import ROOT, run_gateway, wait_for
from tests.reader import Reader
from tests.rigs import rootfs
from tests.rigs.daemon import free_port
from tests.test_docs import blocks

pytestmark = pytest.mark.timeout(300)
ADDRESS = "127.0.0.1:8765"


def already_done():
    """Stands in for a step that the test's environment has behind it, such as an install."""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """As after `make run`, it has made up its token."""
    config = {"resources": {"bash": {}, "file": {}, "code": {}, "browser": {}}}
    directory = tmp_path_factory.mktemp("gateway")
    with run_gateway(directory, config, env={"TOWLINE_TOKEN": None}) as running:
        yield running


@pytest.fixture
def reader(gateway, tmp_path, monkeypatch):
    """Someone who has pasted the `export` command that the gateway printed."""
    words = shlex.split(re.search("export (.*)", gateway.banner)[1])
    exported = dict(word.split("=", 1) for word in words)
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "towline", python_client)
    env = exported | {"XDG_DATA_HOME": str(gateway.directory / "data")}
    return Reader(tmp_path, env, {ADDRESS: f"127.0.0.1:{gateway.port}"})


def illustrate(tab, name):
    """With REDRAW=1, take the manual's picture anew."""
    if os.environ.get("REDRAW"):
        tab.screenshot(path=ROOT / "docs/images" / name)


def test_every_guide_is_followed():
    for guide in (ROOT / "docs/guides").iterdir():
        assert f"test_{guide.stem.replace('-', '_')}" in globals()


def test_readme(reader):
    commands = blocks(ROOT / "README.md", "sh")[0].splitlines()
    assert [line.split()[:2] for line in commands] == [["make", "run"], ["make", "test"]]
    reader.follow(reader.read("README.md"), dict.fromkeys(commands, already_done))


def test_tutorial(reader, gateway, page):  # noqa: F811
    steps, last_step = reader.read("docs/tutorial.md").split("## Finish")
    instead = {
        "make run": lambda: gateway.banner,
        "source .venv/bin/activate": already_done,
        "pip install ./clients/python": already_done,
        "export TOWLINE_URL=… TOWLINE_TOKEN=…": already_done,
    }
    reader.follow(steps, instead)
    session = reader.variables["session"]

    page.goto(re.search(r"console is at (\S+)", gateway.banner)[1])
    switch_to(page, session)
    button(page, "Browser").click()
    expect(screen(page)).to_have_attribute("width", "1280")
    expect(page.locator(".card:visible", has_text="browser:click")).to_be_visible()
    illustrate(page, "tutorial.png")
    take_over(page)
    find = "document.querySelector('button').getBoundingClientRect().toJSON()"
    place = session.call("browser:evaluate", expression=find)["value"]
    page.mouse.click(*point_at(page, place["x"] + 20, place["y"] + 10))
    wait_for(lambda: "Boats: 2" in session.call("browser:snapshot")["snapshot"])

    reader.follow(last_step)
    wait_for(lambda: not gateway.find(lambda process: "http.server" in process.cmdline()))


@pytest.mark.slow
def test_evaluation(reader):
    def import_debian():
        reader.run(f"towline image import {rootfs.tarball()} python:3.13-slim")

    instead = {"towline image pull python:3.13-slim": import_debian}
    reader.follow(reader.read("docs/guides/evaluation.md"), instead)


def test_rollouts(reader):
    reader.env["GIT_DIR"] = str(ROOT / ".git")  # the example packs the clone that it is in
    reader.follow(reader.read("docs/guides/rollouts.md"))


def test_long_lived_agent(reader):
    reader.follow(reader.read("docs/guides/long-lived-agent.md"))


def test_ui(reader, page):  # noqa: F811
    port = reader.replacements["8000"] = str(free_port())
    guide = reader.read("docs/guides/ui.md")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(port))) == 0

    with ExitStack() as stack:

        def serve():
            command = [sys.executable, "ui_server.py"]
            server = subprocess.Popen(command, cwd=reader.directory, env=reader.env)
            stack.enter_context(server)
            stack.callback(server.terminate)
            wait_for(is_listening)

        reader.follow(guide, {"python ui_server.py": serve})
        page.set_viewport_size({"width": 900, "height": 860})
        page.goto(re.search("Open <(.*?)>", guide)[1])
        page.get_by_label("Command").fill(re.search("Run the command `(.*?)`", guide)[1])
        button(page, "Run").click()
        expect(page.locator("pre")).to_contain_text("Serving HTTP")
        button(page, "Show this port").click()
        expect(page.frame_locator("iframe").locator("h1")).to_have_text("Directory listing for /")
        illustrate(page, "ui.png")


COUNT_PRIMES = """
sieve = bytearray([1]) * 10**6
for n in range(2, 1000):
    sieve[n * n :: n] = bytes(len(sieve[n * n :: n]))
sum(sieve[2:])
"""


def test_model(reader):
    call = message("tool_use", *tool_uses(("code_run", {"code": COUNT_PRIMES})))
    answer = message("end_turn", {"type": "text", "text": "There are 78,498."})
    with model_api(call, answer) as api:
        reader.env = {k: v for k, v in (reader.env | api.env).items() if v is not None}
        instead = dict.fromkeys(
            ["pip install anthropic", "export ANTHROPIC_API_KEY=…"], already_done
        )
        reader.follow(reader.read("docs/guides/model.md"), instead)
    assert "78498" in json.dumps(api.requests[-1]["messages"][-1])


@pytest.mark.slow
def test_mcp_hosts(reader, gateway):
    started, running = (
        json.loads(
            block.replace("/PATH/TO/CLONE", str(reader.directory))
            .replace("TOKEN", reader.env["TOWLINE_TOKEN"])
            .replace(ADDRESS, reader.replacements[ADDRESS])
        )["mcpServers"]["towline"]
        for block in blocks(ROOT / "docs/guides/model.md", "json")
    )
    (reader.directory / "config.json").write_text('{"resources": {"bash": {}}}')  # to start sooner
    env = {k: v for k, v in reader.env.items() if not k.startswith("TOWLINE_")}

    async def ask_both():
        async with httpx2.AsyncClient(headers=running["headers"], trust_env=False) as http:
            for server in (
                StdioServerParameters(**started, env=env, cwd=reader.directory),
                streamable_http_client(running["url"], http_client=http),
            ):
                async with Client(server) as host:
                    assert "\nagent\n" in await text_of(host, "bash_run", command="whoami")

    with ThreadPoolExecutor(1) as thread:  # Playwright may have this thread's event loop
        thread.submit(asyncio.run, ask_both()).result()


def test_add_a_tool(reader):
    with ExitStack() as stack:

        def serve():
            env = {"TOWLINE_TOKEN": reader.env["TOWLINE_TOKEN"]}
            gateway = stack.enter_context(run_gateway(reader.directory, None, env=env))
            reader.env["TOWLINE_URL"] = gateway.url

        instead = {"towline serve &": serve, "pip install pytest": already_done}
        reader.follow(reader.read("docs/guides/add-a-tool.md"), instead)
