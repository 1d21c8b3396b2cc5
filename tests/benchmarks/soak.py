"""Mixed use and abuse of the backends, after which the gateway must hold what it held before.

The last quarter of the time goes to bad neighbours beside bystanders.

Usage: python -m tests.benchmarks.soak [SECONDS]
"""

import base64
import json
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.benchmarks import neighbours, visitors
from tests.harness import RpcFailure, alive, run_gateway, towline
from tests.rigs import chromium, images

CLIENTS = 4
WORKSPACES = ["first", "second"]
#: What sessions connect with.
QUERIES = ["", "", "", "linger=0.2", "image=debian"]
QUERIES += [f"workspace={name}&if_held=take_over" for name in WORKSPACES]
NOTEBOOK = {"nbformat": 4, "cells": [{"cell_type": "markdown", "source": "# Ropes"}]}
PATCH = "--- /dev/null\n+++ b/patched\n@@ -0,0 +1 @@\n+line\n"
PROBE = """
import asyncio, gc
from sandbox.server.backends.tools import register_api_tool

@register_api_tool("probe")
async def probe():
    gc.collect()
    return {"tasks": len(asyncio.all_tasks()), "objects": len(gc.get_objects())}
"""
#: How far each may end above its start. Allocators keep some of what is freed.
SLACK = {"gateway MB": 25, "all processes MB": 150, "objects": 3000, "disk kB": 200}


def calls(url):
    document = {"id": "a", "text": "A towline is a rope for towing a boat."}
    return [
        ("bash:run", {"command": "echo hi; setsid sleep 999 &"}),
        ("bash:run", {"command": "yes", "timeout": 0.2}),
        ("bash:run", {"command": f"curl -s {url}"}),
        ("bash:run", {"command": f"curl -s --noproxy '*' {url}"}),
        ("bash:exec", {"argv": ["cat"], "stdin": "text"}),
        ("bash:start", {"command": "seq 100000; cat", "pty": True}),
        ("bash:read", {"job": 1, "screen": True, "timeout": 0.2}),
        ("file:upload", {"path": "data", "data": base64.b64encode(bytes(500_000)).decode()}),
        ("file:download", {"path": "data"}),
        ("file:search", {"pattern": "x+"}),
        ("file:patch", {"patch": PATCH}),
        ("file:write", {"path": "notes.ipynb", "content": json.dumps(NOTEBOOK)}),
        ("file:read", {"path": "notes.ipynb"}),
        ("code:run", {"code": "print(sum(range(10**5)))"}),
        ("code:run", {"code": "while (true);", "language": "javascript", "timeout": 0.3}),
        ("browser:navigate", {"url": url}),
        ("browser:screenshot", {}),
        ("browser:watch", {}),
        ("vm:screenshot", {}),
        ("vm:watch", {}),
        ("rag:index", {"documents": [document], "collection": "session"}),
        ("rag:search", {"query": "rope", "collection": "session"}),
        ("visit", {"url": url}),
        ("session:close", {"resource": "browser"}),
        ("session:history", {}),
        ("session:checkpoint", {"wait": 0.2}),
        ("session:network", {"mode": "none"}),
        ("session:reset", {}),
    ]


def kill_a_box(gateway, chance):
    boxes = []
    for process in gateway.processes():
        with suppress(psutil.Error):
            if process.name() == "python3" and process.cmdline()[-1:] == ["towline-supervisor"]:
                boxes.append(process)
    with suppress(psutil.Error):
        if boxes:
            chance.choice(boxes).kill()


def one_session(gateway, menu, chance, outcomes):
    query = chance.choice(QUERIES)
    # Only a workspace's session may be ended or kept out, by the next that wants it.
    with suppress(*[ConnectionClosed, InvalidStatus] * ("workspace" in query)):
        client = gateway.connect(query, close_timeout=1)
        try:
            make_calls(gateway, client, menu, chance, outcomes)
        finally:
            visitors.leave(client, chance)
    outcomes["sessions"] += 1


def make_calls(gateway, client, menu, chance, outcomes):
    for method, params in chance.choices(menu, k=chance.randint(1, 12)):
        call, fate = client.start(method, **params), chance.random()
        time.sleep(chance.random() * 0.05)
        if fate < 0.08:
            break
        if fate < 0.1:
            kill_a_box(gateway, chance)
        if fate < 0.25 or method.endswith(":watch"):
            client.call("call:cancel", id=call)
        try:
            if fate > 0.85:
                outcomes[visitors.visit(gateway, client, chance)] += 1
            client.finish(call)
            outcomes["answered"] += 1
        except RpcFailure as failure:
            outcomes[failure.code] += 1


def use(gateway, menu, seconds, seed):
    outcomes, deadline = Counter(), time.monotonic() + seconds

    def work(chance):
        while time.monotonic() < deadline:
            one_session(gateway, menu, chance, outcomes)
        outcomes["workers finished"] += 1

    workers = [
        threading.Thread(target=work, args=[random.Random(seed + n)]) for n in range(CLIENTS)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return outcomes


def holdings(gateway):
    with gateway.connect() as client:
        time.sleep(2)  # for the workspaces' last sessions to end
        for name in WORKSPACES:
            with suppress(RpcFailure):  # it wasn't made again
                client.call("workspace:delete", name=name)
    time.sleep(20)  # for idle threads and kept connections to time out
    with gateway.connect() as client:
        inside = client.call("probe")
    process, others = psutil.Process(gateway.process.pid), alive(gateway.processes())
    files = [p for p in gateway.directory.rglob("*") if p.is_file() and p.name != "gateway.log"]
    return inside | {
        "descriptors": process.num_fds(),
        "processes": len(others),
        "gateway MB": round(process.memory_full_info().pss / 1e6),
        "all processes MB": round(sum(p.memory_full_info().pss for p in [process, *others]) / 1e6),
        "files": len(files),
        "disk kB": sum(path.stat().st_size for path in files) // 1000,
    }


def main(seconds=600):
    logging.getLogger("websockets").setLevel(logging.CRITICAL)  # our own drops upset our client
    config = {
        "server": {"mcp_idle_timeout": 2},
        "box": {
            "network": {"allow": [chromium.SITE_ADDRESS]},
            "limits": neighbours.LIMITS,
            "mounts": [{"source": "pictures", "target": "/pictures"}],
        },
        "plugins": ["probe"],
        "resources": {name: {} for name in ("bash", "file", "code", "browser", "vm", "rag")},
        "apis": {"visit": {}},
    }
    with tempfile.TemporaryDirectory() as name, chromium.serve_site() as site:
        directory = Path(name)
        (directory / "probe.py").write_text(PROBE)
        (directory / "tmp").mkdir()
        neighbours.make_pictures(directory / "pictures")
        menu = calls(site.add("<h1>Hello</h1><marquee>moving</marquee>"))
        towline(directory, "image", "import", images.debian_for_tasks(), "debian", check=True)
        # A socket or file that is left to the garbage collector then logs a traceback.
        env = {"TMPDIR": f"{name}/tmp", "PYTHONWARNINGS": "error::ResourceWarning"}
        with run_gateway(directory, config, env=env) as gateway:
            use(gateway, menu, min(60, seconds), seed=0)  # so that all is loaded before we count
            before = holdings(gateway)
            outcomes = use(gateway, menu, seconds * 3 / 4, seed=100)
            unharmed = neighbours.run(gateway, seconds / 4)
            after = holdings(gateway)
            print(dict(outcomes))
            leaks = [what for what in before if after[what] > before[what] + SLACK.get(what, 0)]
            for what in before:
                verdict = "LEAKED" * (what in leaks)
                print(f"  {what:24} {before[what]:8} -> {after[what]:8} {verdict}")
    # A traceback in the log has been raised by now.
    return bool(leaks) or outcomes["workers finished"] != CLIENTS or not unharmed


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
