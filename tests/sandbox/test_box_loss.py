"""Whenever a box dies, every backend says that it was lost."""

import time

import pytest

from tests.harness import BOX_PARENTS, RpcFailure, run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.chromium import browser_config
from tests.sandbox.rag.helpers import serving

#: Where in a first call the box dies, as shares of the time that the call takes.
MOMENTS = (0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
FIRST_CALLS = {
    "bash": ("bash:run", {"command": "sleep 0.05"}),
    "job": ("bash:start", {"pty": True}),
    "code": ("code:run", {"code": "1"}),
    "file": ("file:write", {"path": "a.txt", "content": "a" * 900_000}),
    "vm": ("vm:screenshot", {}),
    "browser": ("browser:navigate", {"url": "http://localhost:8000/"}),
    "rag": ("rag:index", {"paths": ["a.txt"], "collection": "session"}),
}


def config_for(backend):
    if backend == "vm":
        needs.program("Xtigervnc", "tigervnc-standalone-server")
        needs.program("openbox", "openbox")
    config = {"browser": browser_config, "rag": serving}.get(backend, dict)()
    resources = {"bash": {}, "bash" if backend == "job" else backend: {}}
    return config | {
        "resources": resources | config.get("resources", {}),
        "box": config.get("box", {}) | {"spares": 0},
    }


def prepare(client, backend):
    client.call("session:open", resource="box")
    if backend == "rag":
        client.sh("echo The tide is high. > a.txt")
    elif backend == "browser":
        client.sh("python3 -m http.server 8000 >/dev/null 2>&1 &")
        wait_for(lambda: client.bash(": </dev/tcp/127.0.0.1/8000")["exit_code"] == 0)


def supervisors(gateway):
    return gateway.find(
        lambda p: p.name() not in BOX_PARENTS and "towline-supervisor" in p.cmdline()
    )


@pytest.mark.parametrize("backend", FIRST_CALLS)
@pytest.mark.slow
def test_the_box_dies_during_a_first_call(backend, tmp_path):
    method, params = FIRST_CALLS[backend]
    with run_gateway(tmp_path, config_for(backend)) as gateway:
        for _ in range(2):  # the gateway's own first call is slower
            with gateway.connect() as client:
                prepare(client, backend)
                began = time.monotonic()
                client.call(method, **params)
                duration = time.monotonic() - began
        failures = []
        for moment in MOMENTS:
            wait_for(lambda: not supervisors(gateway))
            with gateway.connect() as client:
                prepare(client, backend)
                supervisor = supervisors(gateway)[0]
                call = client.start(method, **params)
                time.sleep(moment * duration)
                supervisor.kill()
                try:
                    client.finish(call)  # it may have been quicker
                except RpcFailure as failure:
                    failures.append((moment, failure))
                failures.append(("afterwards", client.error(method, **params)))
        assert [each for each in failures if "box was lost" not in each[1].message] == []
