"""Every way to call a tool. Each is `time(tool, params)`, which gives milliseconds or raises.

They all work in one session, so the box, the page and the collection are the same for each.
"""

import asyncio
import json
import subprocess
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager

import msgspec

from gateway.client import connect, connect_sync
from tests.benchmarks.measure import Session
from tests.gateway.console.node import Node
from tests.harness import towline, towline_command, towline_environment

#: What the clients have as methods of their own. The params are `source` and `target`.
TRANSFERS = ("upload", "download")
#: No tool either: a new session from the `checkpoint` in the params, until its first result.
FORK = "fork"

IN_NODE = """
import { readFile, writeFile } from "node:fs/promises";
import { createInterface } from "node:readline";
const session = await open();
const others = {
    upload: async ({ source, target }) => session.upload(target, await readFile(source)),
    download: async ({ source, target }) => writeFile(target, await session.download(source)),
    fork: async ({ checkpoint }) => {
        const fork = await open({ checkpoint }, url.split("?")[0]);
        await fork.call("bash:run", { command: "echo hi" });
        await fork.close();
    },
};
for await (const line of createInterface({ input: process.stdin })) {
    const [tool, params] = JSON.parse(line);
    const began = performance.now();
    await (others[tool]?.(params) ?? session.call(tool, params, { onEvent() {} }));
    console.log(performance.now() - began);
}
await session.close();
"""


@contextmanager
def open_interfaces(gateway, raw, directory):
    """Join the session of `raw` in every other way."""
    url = f"{gateway.url}/?token={gateway.token}&session={raw.call('session:info')['id']}"

    def call(tool, params):
        if tool == FORK:
            with Session(gateway, f"checkpoint={params['checkpoint']}") as fork:
                fork.call("bash:run", command="echo hi")
        else:
            raw.call(tool, **params)

    with ExitStack() as stack:
        yield {
            "raw": timed(call),
            "async": stack.enter_context(in_asyncio(url)),
            "sync": stack.enter_context(blocking(url)),
            "js": stack.enter_context(in_node(gateway, url, directory)),
            "mcp": stack.enter_context(over_mcp(url, directory)),
            "cli": from_the_shell(url, directory),
        }


def forking(url, checkpoint):
    return f"{url.partition('&')[0]}&checkpoint={checkpoint}"


def timed(call):
    def time_it(tool, params):
        began = time.perf_counter()
        call(tool, params)
        return (time.perf_counter() - began) * 1000

    return time_it


@contextmanager
def in_asyncio(url):
    async def time_it(tool, params):
        began = time.perf_counter()
        if tool in TRANSFERS:
            await getattr(session, tool)(**params)
        elif tool == FORK:
            async with connect(forking(url, **params)) as fork:
                await fork.call("bash:run", command="echo hi")
        else:
            async for _ in session.stream(tool, **params):
                pass
        return (time.perf_counter() - began) * 1000

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        session = runner.run(stack.enter_async_context(connect(url)))
        try:
            yield lambda tool, params: runner.get_loop().run_until_complete(time_it(tool, params))
        finally:
            runner.run(stack.aclose())


@contextmanager
def blocking(url):
    def call(tool, params):
        if tool in TRANSFERS:
            getattr(session, tool)(**params)
        elif tool == FORK:
            with connect_sync(forking(url, **params)) as fork:
                fork.call("bash:run", command="echo hi")
        else:
            for _ in session.stream(tool, **params):
                pass

    with connect_sync(url) as session:
        yield timed(call)


@contextmanager
def in_node(gateway, url, directory):
    with Node(gateway, directory).start(IN_NODE, url) as node:

        def time_it(tool, params):
            print(json.dumps([tool, params]), file=node.stdin, flush=True)
            taken = node.stdout.readline()
            assert taken, node.stderr.read()
            return float(taken)

        yield time_it


@contextmanager
def over_mcp(url, directory):
    """Speaks to the bridge by hand, so that the figure holds no MCP client's time."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 2**20}
    env = towline_environment(directory)
    with subprocess.Popen(towline_command("mcp", "--url", url), env=env, **pipes) as bridge:

        def send(method, params, **id):
            frame = {"jsonrpc": "2.0", "method": method, "params": params, **id}
            bridge.stdin.write(msgspec.json.encode(frame) + b"\n")
            bridge.stdin.flush()

        def ask(method, **params):
            send(method, params, id=1)
            while "id" not in (answer := msgspec.json.decode(bridge.stdout.readline())):
                pass  # progress
            assert "result" in answer and not answer["result"].get("isError"), answer

        def call(tool, params):
            name = tool.replace(":", "_")
            ask("tools/call", name=name, arguments=params, _meta={"progressToken": 1})

        host = {"name": "bench", "version": "1"}
        ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=host)
        send("notifications/initialized", {})
        yield timed(call)


def from_the_shell(url, directory):
    def call(tool, params):
        at = url
        if tool == FORK:
            at, tool, params = forking(url, **params), "bash:run", {"command": "echo hi"}
        words = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in params.items()]
        done = towline(
            directory,
            *("call", tool, *words, "--url", at),
            env={"PYTHONDONTWRITEBYTECODE": None, "PYTHONUNBUFFERED": None},
            capture_output=False,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        # It exits with the command's code, which for `bash:stop` is that of a signal.
        assert done.returncode == 0 or done.returncode > 128, (tool, done.stderr)

    return timed(call)
