"""Opening many sessions at once, beside release 0.2.0.

On default settings, every socket is opened, then each is sent `echo hi`, and the time runs until
the last has answered. To run this alone: `python -m tests.benchmarks.peers.burst [SESSIONS]`.
"""

import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks.bench_scale import echo_in_all
from tests.benchmarks.measure import Session, report
from tests.harness import ROOT, run_gateway
from tests.rigs import rootfs
from tests.rigs.pythons import environment

EARLIER, EARLIER_COMMIT = "Towline 0.2.0", "3c5397c"


def earlier_release():
    """What `run_gateway` needs to run it, from this repository's history and with its own pins."""

    def export(folder):
        folder.mkdir()
        script = 'git -C "$0" archive "$1" | tar -x -C "$2"'
        rootfs.run("sh", "-c", script, ROOT, EARLIER_COMMIT, folder)

    source = rootfs.cached("release", EARLIER_COMMIT, export)
    programs = environment("towline==0.2.0", str(source), "-c", str(source / "constraints.txt"))
    return {"command": [programs / "towline"], "env": {"PYTHONPATH": None}}


def opening_ms(directory, count, **release):
    with (
        run_gateway(directory, {"resources": {"bash": {}}}, **release) as gateway,
        ExitStack() as stack,
    ):
        began = time.perf_counter()
        echo_in_all([stack.enter_context(Session(gateway)) for _ in range(count)], at_once=count)
        return (time.perf_counter() - began) * 1000


def measure(directory, count=1000):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    earlier = opening_ms(directory / "earlier", count, **earlier_release())
    time.sleep(count / 200)  # the kernel takes namespaces apart after their processes have gone
    return {EARLIER: earlier, "Towline": opening_ms(directory / "ours", count)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        figures = measure(Path(temporary), *map(int, sys.argv[1:]))
    for name, ms in figures.items():
        report(name, ms, "ms")
    report("times faster", figures[EARLIER] / figures["Towline"], "", at_least=2)
