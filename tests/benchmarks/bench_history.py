"""What history and recording add to a call, and what it costs to list sessions with their usage."""

import time
from contextlib import ExitStack

from tests.benchmarks.bench_shell import CONFIG, EMPTY_TOOL, empty_calls_per_second
from tests.benchmarks.measure import Session, p50, timings
from tests.harness import run_gateway

#: History can't be turned off, as watchers need it. This plugin takes it out, to compare with.
WITHOUT_HISTORY = """
from gateway.rpc.connection import RpcConnection

construct = RpcConnection.__init__

def construct_without_history(self, caller, transport):
    construct(self, caller, transport)
    self.observers.remove(caller.state.histories.of(caller.live))

RpcConnection.__init__ = construct_without_history
"""
VARIANTS = {
    "none": {"plugins": ["empty_tool", "without_history"]},
    "history": {},
    "recording": {"history": {"record": True}},
}


def start(stack, directory, config):
    directory.mkdir()
    (directory / "empty_tool.py").write_text(EMPTY_TOOL)
    (directory / "without_history.py").write_text(WITHOUT_HISTORY)
    return stack.enter_context(run_gateway(directory, CONFIG | config))


def echo_ms(gateways, rounds):
    """The gateways take short turns, so that the machine's moods fall on all alike."""
    taken = {name: [] for name in gateways}
    for _ in range(rounds):
        for name, gateway in gateways.items():
            with Session(gateway) as session:
                taken[name] += timings(lambda: session.call("bash:run", command="echo hi"), 200)
    return {name: p50(times) for name, times in taken.items()}


def run(report, directory, rounds=15, boxes=200):
    with ExitStack() as stack:
        gateways = {name: start(stack, directory / name, c) for name, c in VARIANTS.items()}
        echo = echo_ms(gateways, rounds)
        report("`echo hi` without history", echo["none"], "ms")
        report("... history adds", 100 * (echo["history"] / echo["none"] - 1), "%", at_most=5)
        report("... history and recording add", 100 * (echo["recording"] / echo["none"] - 1), "%")
        for name, gateway in gateways.items():
            report(
                f"Empty calls, 32 sockets: {name}", empty_calls_per_second(gateway, 16), "a second"
            )

        sessions = [stack.enter_context(Session(gateways["history"])) for _ in range(boxes)]
        for session in sessions:
            session.call("bash:run", command="true")

        def list_ms():
            time.sleep(0.2)
            return timings(lambda: sessions[0].call("session:list"), 1, warmup=0)[0]

        report(f"session:list that measures {boxes} boxes", list_ms(), "ms")
        report("... and the next ones", p50([list_ms() for _ in range(10)]), "ms")
