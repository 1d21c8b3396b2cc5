"""Very many sessions on one machine."""

import resource
import time
from contextlib import ExitStack

from tests.benchmarks.bench_shell import fresh_session_ms
from tests.benchmarks.measure import Session, memory_mb
from tests.harness import alive, run_gateway, wait_for

SHELL = {"box": {"spares": 0}, "resources": {"bash": {}}}


def echo_in_all(sessions, at_once=20):
    for start in range(0, len(sessions), at_once):
        group = sessions[start : start + at_once]
        calls = [session.start("bash:run", command="echo hi") for session in group]
        for session, call in zip(group, calls, strict=True):
            assert session.finish(call)["stdout"] == "hi\n"


def run(report, directory):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    with run_gateway(directory / "shells", SHELL) as gateway:
        with ExitStack() as stack:
            began = time.perf_counter()
            sessions = [stack.enter_context(Session(gateway)) for _ in range(1000)]
            echo_in_all(sessions)
            report("1,000 shell sessions: opening", time.perf_counter() - began, "s")
            began = time.perf_counter()
            echo_in_all(sessions, at_once=1000)
            report("1,000 shell sessions: all answering at once", time.perf_counter() - began, "s")
            report("1,000 shell sessions: memory (PSS)", memory_mb(gateway), "MB", at_most=6000)
            processes = gateway.descendants()
            began = time.perf_counter()
        for process in processes:
            wait_for(lambda: not alive([process]))  # noqa: B023
        report("1,000 shell sessions: all gone", time.perf_counter() - began, "s", at_most=10)

    with run_gateway(directory / "idle", SHELL) as gateway, ExitStack() as stack:
        before = memory_mb(gateway)
        for _ in range(10_000):
            stack.enter_context(Session(gateway)).call("session:info")
        report("10,000 idle sockets, each", (memory_mb(gateway) - before) / 10, "kB", at_most=50)

    with run_gateway(directory / "cold", SHELL) as gateway:
        fresh = fresh_session_ms(gateway, "bash:run", command="echo hi")
        report("connect to first result with no spare, p50", fresh, "ms", at_most=21)
