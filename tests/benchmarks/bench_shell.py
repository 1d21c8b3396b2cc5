"""The socket and the shell, beside the bare libraries."""

import multiprocessing
import selectors
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from tests.benchmarks import bare_server
from tests.benchmarks.measure import Session, memory_mb, p50, p99, timings
from tests.harness import BOX_PARENTS, alive, run_gateway, wait_for

EMPTY_TOOL = """
from sandbox.server.backends.tools import register_api_tool

@register_api_tool("nothing")
async def nothing() -> dict:
    return {}
"""
CONFIG = {"plugins": ["empty_tool"], "resources": {"bash": {}}}
FIFTY_MB = "yes 'a line of output, as a build or a test run prints them' | head -c 50000000"


@contextmanager
def shell_gateway(directory):
    directory.mkdir(exist_ok=True)
    (directory / "empty_tool.py").write_text(EMPTY_TOOL)
    with run_gateway(directory, CONFIG) as gateway:
        yield gateway


@contextmanager
def bare_gateway():
    with subprocess.Popen(
        [sys.executable, bare_server.__file__], stdout=subprocess.PIPE
    ) as process:
        try:
            yield SimpleNamespace(url=f"ws://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


def calls_per_second(sockets, request, in_flight, seconds=2):
    """Keep `in_flight` calls going on each socket. Those that one read ends, one write renews."""
    selector = selectors.DefaultSelector()
    for socket in sockets:
        selector.register(socket, selectors.EVENT_READ)
        socket.send(*[request] * in_flight)
    answered, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for key, _ in selector.select(1):
            answers = key.fileobj.receive_ready()
            assert not any("error" in answer for answer in answers), answers
            answered += len(answers)
            key.fileobj.send(*[request] * len(answers))
    return answered / elapsed


def empty_calls_per_second(gateway, in_flight):
    request = {"jsonrpc": "2.0", "id": 1, "method": "nothing", "params": {}}
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(gateway)) for _ in range(32)]
        return calls_per_second(sessions, request, in_flight)


def fresh_session_ms(gateway, method, pause=0.1, **params):
    taken = []
    for _ in range(30):
        began = time.perf_counter()
        with Session(gateway) as session:
            session.call(method, **params)
            taken.append((time.perf_counter() - began) * 1000)
        time.sleep(pause)  # the last box's teardown is no part of this one's start
    return p50(taken)


def echo_beside_yes_ms(gateway):
    def shout():
        with Session(gateway) as neighbour:
            neighbour.call("bash:run", command="yes", timeout=30)

    neighbour = multiprocessing.get_context("fork").Process(target=shout)
    neighbour.start()
    try:
        time.sleep(0.3)
        with Session(gateway) as session:
            return timings(lambda: session.call("bash:run", command="echo hi"), 1000)
    finally:
        neighbour.kill()
        neighbour.join()


def first_byte_ms(session):
    began = time.perf_counter()
    call = session.start("bash:run", command="echo a; sleep 0.02")
    session.receive()
    taken = (time.perf_counter() - began) * 1000
    session.finish(call)
    return taken


def cleanup_ms(gateway, end):
    """From `end(session)` until none of its processes is left."""
    with Session(gateway) as session:
        session.call("bash:run", command="sleep 999 & nohup sleep 999 & setsid sleep 999 &")
        sleeper = wait_for(lambda: gateway.named("sleep"))[0]
        box = next(process for process in sleeper.parents() if process.name() in BOX_PARENTS)
        processes = [box, *box.children(recursive=True)]
        began = time.perf_counter()
        end(session)
        wait_for(lambda: not alive(processes))
        return (time.perf_counter() - began) * 1000


def run(report, directory):
    with bare_gateway() as bare, Session(bare) as session:
        report(
            "bare libraries: empty call, p50", p50(timings(lambda: session.call("x"), 3000)), "ms"
        )
        output = p50(timings(lambda: session.call("x", chunks=763), 5, warmup=1))
        report("bare libraries: output", 50_000 / output, "MB/s")
        for depth in (1, 16):
            rate = empty_calls_per_second(bare, depth)
            report(f"bare libraries: empty calls, 32 sessions, {depth} in flight", rate, "/s")

    with shell_gateway(directory) as gateway:
        report("cleanup after a drop", cleanup_ms(gateway, Session.close), "ms", at_most=1000)
        with Session(gateway) as session:
            report("empty call, p50", p50(timings(lambda: session.call("nothing"), 3000)), "ms")
            echo = timings(lambda: session.call("bash:run", command="echo hi"), 3000)
            report("`echo hi`, p50", p50(echo), "ms", at_most=0.4)
            report("`echo hi`, p99", p99(echo), "ms")
            first = p50([first_byte_ms(session) for _ in range(30)])
            report("first byte of `echo a; sleep`, p50", first, "ms", at_most=2)
            output = p50(timings(lambda: session.call("bash:run", command=FIFTY_MB), 5, warmup=1))
            report("50 MB of output", 50_000 / output, "MB/s", at_least=250)
        for depth in (1, 16):
            rate = empty_calls_per_second(gateway, depth)
            report(f"empty calls, 32 sessions, {depth} in flight", rate, "/s")
        fresh = fresh_session_ms(gateway, "bash:run", command="echo hi")
        report("connect to first result, p50", fresh, "ms", at_most=25)
        report("`echo hi` beside `yes`, p99", p99(echo_beside_yes_ms(gateway)), "ms", at_most=5)

        with ExitStack() as stack:
            time.sleep(0.5)
            before = memory_mb(gateway)
            for _ in range(100):
                stack.enter_context(Session(gateway)).call("bash:run", command="echo hi")
            each = (memory_mb(gateway) - before) / 100
            report("memory of an idle shell session (PSS, 100 sessions)", each, "MB", at_most=6)

    with shell_gateway(directory) as gateway:
        killed = cleanup_ms(gateway, lambda _: gateway.process.kill())
        report("cleanup after the gateway is killed", killed, "ms", at_most=2000)
