"""What each Python interface adds to a raw socket, on small and large work."""

import asyncio
import json
import os
import subprocess
import time

import msgspec
from websockets.asyncio.client import connect as open_websocket

from gateway.client import connect, connect_sync
from tests.benchmarks.bench_shell import FIFTY_MB
from tests.benchmarks.measure import p50, timings
from tests.harness import run_gateway, towline, towline_command, towline_environment

ECHO = {"command": "echo hi"}


async def medians(actions, times):
    """They take turns, so that the machine's drift falls on all alike."""
    taken = [[] for _ in actions]
    for _ in range(times):
        for action, record in zip(actions, taken, strict=True):
            began = time.perf_counter()
            await action()
            record.append((time.perf_counter() - began) * 1000)
    return [*map(p50, taken)]


async def raw_and_async(url):
    async with open_websocket(url, compression=None, proxy=None) as socket, connect(url) as session:
        request = {"jsonrpc": "2.0", "id": 1, "method": "bash:run", "params": ECHO}

        async def raw():
            await socket.send(msgspec.json.encode(request), text=True)
            while "result" not in msgspec.json.decode(await socket.recv(decode=False)):
                pass

        async def read_output():
            async for _ in session.stream("bash:run", command=FIFTY_MB):
                pass

        echoes = await medians([raw, lambda: session.call("bash:run", **ECHO)], 3000)
        return *echoes, *await medians([read_output], 3)


def through_mcp(directory, url):
    """Speaks to the bridge by hand, so that the figure holds no MCP client's time."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = towline_environment(directory)
    with subprocess.Popen(towline_command("mcp", "--url", url), env=env, **pipes) as bridge:

        def ask(method, **params):
            print(
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
                file=bridge.stdin,
            )
            assert "result" in json.loads(bridge.stdout.readline())

        host = {"name": "bench", "version": "1"}
        ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=host)
        print('{"jsonrpc":"2.0","method":"notifications/initialized"}', file=bridge.stdin)
        return (
            p50(timings(lambda: ask("tools/call", name="bash_run", arguments=ECHO), 1000)),
            p50(
                timings(
                    lambda: ask("tools/call", name="bash_run", arguments={"command": FIFTY_MB}),
                    3,
                    0,
                )
            ),
        )


def run(report, directory):
    with run_gateway(directory, {"resources": {"bash": {}, "file": {}}}) as gateway:
        url = f"{gateway.url}/?token={gateway.token}"
        raw, awaited, output = asyncio.run(raw_and_async(url))
        report("`echo hi` on a raw asyncio socket, p50", raw, "ms")
        report("async client: adds", awaited - raw, "ms", at_most=0.1)
        report("async client: 50 MB of output", 50_000 / output, "MB/s")

        with connect_sync(url) as session:
            blocking = p50(timings(lambda: session.call("bash:run", **ECHO), 3000))
            report("sync client: adds", blocking - raw, "ms", at_most=0.2)
            output = p50(
                timings(lambda: [0 for _ in session.stream("bash:run", command=FIFTY_MB)], 3, 0)
            )
            report("sync client: 50 MB of output", 50_000 / output, "MB/s")
            for megabytes in 10, 100:
                (file := directory / "file").write_bytes(os.urandom(megabytes * 10**6))
                up = p50(timings(lambda: session.upload(file, "f"), 3, 0))
                down = p50(timings(lambda: session.download("f", file), 3, 0))
                report(f"sync client: upload of {megabytes} MB", megabytes * 1000 / up, "MB/s")
                report(f"sync client: download of {megabytes} MB", megabytes * 1000 / down, "MB/s")

        bridged, output = through_mcp(directory, url)
        report("MCP bridge: adds", bridged - raw, "ms", at_most=1)
        report("MCP bridge: 50 MB of output", 50_000 / output, "MB/s")

        def call(command):
            options = {"capture_output": False, "stdout": subprocess.DEVNULL, "check": True}
            env = {"PYTHONDONTWRITEBYTECODE": None}
            towline(
                directory,
                "call",
                "bash:run",
                f"command={command}",
                "--url",
                url,
                env=env,
                **options,
            )

        report("`towline call`, p50", p50(timings(lambda: call("echo hi"), 15)), "ms", at_most=200)
        report("`towline call`: 50 MB of output", p50(timings(lambda: call(FIFTY_MB), 3, 0)), "ms")
