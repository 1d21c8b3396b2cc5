"""What a box costs in a container and over SSH."""

import time
from functools import partial

import pytest

from tests.benchmarks.bench_shell import fresh_session_ms
from tests.benchmarks.measure import Session, p50, timings
from tests.harness import run_gateway
from tests.rigs.dockerd import IMAGE, dockerd
from tests.rigs.sshd import sshd

STREAMED_MB = 50


def run(report, directory):
    for bench in bench_ssh, bench_docker:
        try:
            bench(report, directory)
        except pytest.skip.Exception as reason:
            print(f"  skipped: {reason}")


def bench_ssh(report, directory):
    with sshd(directory / "sshd") as server:
        measure(report, directory, "ssh", {"hosts": [server.target]})


def bench_docker(report, directory):
    with dockerd() as engine:
        measure(report, directory, "docker", {"url": engine.url, "image": IMAGE})
        api = engine.client
        api.start(container := api.create_container(IMAGE, ["cat"], stdin_open=True))
        attached = api.attach_socket(container, {"stdin": 1, "stdout": 1, "stream": 1})

        def bounce():
            attached._sock.send(b"x")
            assert attached.read(100)

        report(
            "docker: the engine's part (a byte through `cat`), p50",
            p50(timings(bounce, 1000)),
            "ms",
        )

        def docker_exec():
            assert api.exec_start(api.exec_create(container, ["bash", "-c", "echo hi"])) == b"hi\n"

        report("docker: the same by `docker exec`, p50", p50(timings(docker_exec, 20)), "ms")
        api.remove_container(container, force=True)


def measure(report, directory, provider, settings):
    box = {"provider": provider, "providers": {provider: settings}}
    config = {"box": box, "resources": {"bash": {}}}
    with run_gateway(directory / provider, config) as gateway, Session(gateway) as session:

        def echo():
            assert session.call("bash:run", command="echo hi")["stdout"] == "hi\n"

        starts = []
        for _ in range(7):
            session.call("session:reset")
            starts += timings(echo, 1, warmup=0)
        report(f"{provider}: a new box's first command, p50", p50(starts), "ms")

        flood = partial(session.call, "bash:run", command=f"yes | head -c {STREAMED_MB}000000")
        speed = STREAMED_MB * 1000 / p50(timings(flood, 3, warmup=0))
        report(f"{provider}: streamed output", speed, "MB/s")
        report(f"{provider}: echo hi, p50", p50(timings(echo, 1000, warmup=50)), "ms", at_most=1)

    with run_gateway(directory / provider, config | {"box": box | {"spares": 2}}) as gateway:
        time.sleep(2)  # for the spares to be made
        fresh = fresh_session_ms(gateway, "bash:run", pause=0.5, command="echo hi")
        target = 10 if provider == "docker" else None
        report(
            f"{provider}: connect to first result with a spare, p50", fresh, "ms", at_most=target
        )
